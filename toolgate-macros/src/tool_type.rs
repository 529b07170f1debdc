//! `#[tool_type]`.

use proc_macro2::TokenStream;
use quote::quote;

use crate::runtime::Runtime;

pub(crate) fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    let error = (!options.is_empty()).then(|| {
        syn::Error::new_spanned(options, "`#[tool_type]` takes no options; remove these").into_compile_error()
    });
    let derive = Runtime::find().derive(&["Serialize", "Deserialize"]);
    quote!(#error #derive #item)
}
