//! `#[trusted_dir]`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Error, LitStr, Result};

use crate::options;
use crate::runtime::Runtime;

const OPTIONS: &[&str] = &["path", "per_tenant"];

pub(crate) fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    let named = match super::unit_struct("trusted_dir", item) {
        Ok(named) => named,
        Err(fallback) => return fallback,
    };
    // After an error the type is still a folder, so that its uses add no errors of their own.
    let (settings, error) = match parse(options) {
        Ok(settings) => (settings, None),
        Err(error) => (Vec::new(), Some(error.into_compile_error())),
    };
    let name = &named.ident;
    let toolgate = Runtime::find().path();
    quote! {
        #error
        #[allow(dead_code)]
        #named

        impl #toolgate::sandbox::TrustedDir for #name {
            fn config() -> #toolgate::sandbox::DirConfig {
                <#toolgate::sandbox::DirConfig as ::core::default::Default>::default() #(#settings)*
            }
        }
    }
}

/// Calls on the runtime's `DirConfig`.
fn parse(tokens: TokenStream) -> Result<Vec<TokenStream>> {
    let mut settings = Vec::new();
    options::parse(tokens, OPTIONS, |name, given| {
        match name {
            "path" => {
                let path: LitStr = given.value("\"workspace\"")?;
                if path.value().is_empty() {
                    return Err(Error::new(
                        path.span(),
                        "name a folder, such as \"workspace\"",
                    ));
                }
                settings.push(quote!(.path(#path)));
            }
            "per_tenant" => settings.extend(given.flag()?.then(|| quote!(.per_tenant()))),
            _ => unreachable!("`{name}` is in OPTIONS, and has no arm"),
        }
        Ok(())
    })?;
    Ok(settings)
}
