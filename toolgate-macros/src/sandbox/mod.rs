//! `#[trusted_dir]` and `#[trusted_command]`.

pub(crate) mod command;
pub(crate) mod dir;

use proc_macro2::TokenStream;
use syn::{Error, Fields, ItemStruct};

/// The struct that an attribute is on, or else what to emit in its place.
fn unit_struct(attribute: &str, item: TokenStream) -> Result<ItemStruct, TokenStream> {
    match syn::parse2::<ItemStruct>(item.clone()) {
        Ok(named) if named.generics.params.is_empty() && matches!(named.fields, Fields::Unit) => {
            Ok(named)
        }
        _ => {
            let problem = format!(
                "`#[{attribute}]` goes on a unit struct, which is only a name; write `struct Name;`"
            );
            let error = Error::new_spanned(&item, problem).into_compile_error();
            Err([error, item].into_iter().collect())
        }
    }
}
