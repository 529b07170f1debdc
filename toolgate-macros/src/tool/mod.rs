//! `#[function_tool]`: parse, validate, expand.

mod ast;
mod expand;
pub(crate) mod list;
mod marks;
pub(crate) mod methods;
mod valid;

use proc_macro2::TokenStream;
use syn::{Error, ItemFn};

use self::ast::Tool;

pub(crate) fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    let Ok(function) = syn::parse2::<ItemFn>(item.clone()) else {
        let error = Error::new_spanned(
            item.clone().into_iter().next(),
            "`#[function_tool]` goes on a function; move it to one",
        );
        return [error.into_compile_error(), item].into_iter().collect();
    };
    if let Err(error) = valid::free_function(&function.sig) {
        return expand::misplaced(error, &function);
    }
    match valid::signature(&function.sig).and_then(|()| Tool::parse(options, &function)) {
        Ok(tool) => expand::tool(&tool, &function),
        Err(error) => expand::fallback(error, &function),
    }
}
