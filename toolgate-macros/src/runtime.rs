//! How generated code reaches the `toolgate` crate.

use proc_macro_crate::{FoundCrate, crate_name};
use proc_macro2::{Ident, Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::LitStr;

/// The name under which the user's crate depends on toolgate.
pub(crate) struct Runtime(String);

impl Runtime {
    pub(crate) fn find() -> Self {
        Self(match crate_name("toolgate") {
            Ok(FoundCrate::Name(name)) => name,
            Ok(FoundCrate::Itself) | Err(_) => "toolgate".into(),
        })
    }

    /// The crate's path. Errors in what follows it point at `span`.
    pub(crate) fn at(&self, span: Span) -> TokenStream {
        let name = Ident::new(&self.0, span);
        quote_spanned!(span=> ::#name)
    }

    pub(crate) fn path(&self) -> TokenStream {
        self.at(Span::call_site())
    }

    /// The attributes that derive `traits` from serde, and `JsonSchema`, through toolgate's own copies.
    pub(crate) fn derive(&self, traits: &[&str]) -> TokenStream {
        let toolgate = self.path();
        let traits = traits
            .iter()
            .map(|name| Ident::new(name, Span::call_site()));
        let serde = format!("::{}::serde", self.0);
        let schemars = format!("::{}::schemars", self.0);
        quote! {
            #[derive(#(#toolgate::serde::#traits,)* #toolgate::schemars::JsonSchema)]
            #[serde(crate = #serde)]
            #[schemars(crate = #schemars)]
        }
    }

    /// Runs one of the runtime's own checks on a literal at compile time, so that the rule is written only there.
    pub(crate) fn check(&self, function: &str, literal: &LitStr) -> TokenStream {
        let toolgate = self.at(literal.span());
        let function = Ident::new(function, literal.span());
        quote_spanned! {literal.span()=>
            const _: () = if let ::core::result::Result::Err(problem) = #toolgate::__private::#function(#literal) {
                ::core::panic!("{}", problem)
            };
        }
    }
}
