//! `#[tool_type]`.

use proc_macro2::{Span, TokenStream};
use quote::quote;

use crate::runtime::Runtime;

pub(crate) fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    if syn::parse2::<syn::DeriveInput>(item.clone()).is_err() {
        let error = syn::Error::new(
            Span::call_site(),
            "`#[tool_type]` goes on a struct or an enum; move it to one",
        );
        return [error.into_compile_error(), item].into_iter().collect();
    }
    let error = (!options.is_empty()).then(|| {
        syn::Error::new_spanned(options, "`#[tool_type]` takes no options; remove these")
            .into_compile_error()
    });
    let derive = Runtime::find().derive(&["Serialize", "Deserialize"]);
    quote!(#error #derive #item)
}
