//! `#[trusted_http]`.

mod parse;

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{Error, Fields, ItemStruct};

use self::parse::Client;
use crate::runtime::Runtime;

pub(crate) fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    let misplaced = |token: &dyn ToTokens| {
        Error::new_spanned(
            token,
            "`#[trusted_http]` goes on a unit struct, which only names the client; write `struct Name;`",
        )
    };
    let Some(named) = syn::parse2::<ItemStruct>(item.clone())
        .ok()
        .filter(|named| named.generics.params.is_empty())
    else {
        return [misplaced(&item).into_compile_error(), item]
            .into_iter()
            .collect();
    };
    let parsed = match &named.fields {
        Fields::Unit => Client::parse(options),
        fields => Err(misplaced(fields)),
    };
    // After an error the type is still a client, so that its uses add no errors of their own.
    let (client, error) = match parsed {
        Ok(client) => (client, None),
        Err(error) => (Client::default(), Some(error.into_compile_error())),
    };
    let Client {
        endpoints,
        queries,
        settings,
        is_internal,
    } = client;
    let name = &named.ident;
    let runtime = Runtime::find();
    let toolgate = runtime.path();
    let checks = endpoints
        .iter()
        .chain(&queries)
        .map(|endpoint| runtime.check("check_endpoint", endpoint));
    quote! {
        #error
        #[allow(dead_code)]
        #named
        #(#checks)*

        impl #toolgate::http::TrustedHttp for #name {
            const INTERNAL: bool = #is_internal;

            fn config() -> #toolgate::http::ClientConfig {
                <#toolgate::http::ClientConfig as ::core::default::Default>::default()
                    .endpoints(&[#(#endpoints),*] as &[&str])
                    .queries(&[#(#queries),*] as &[&str])
                    #(#settings)*
            }
        }
    }
}
