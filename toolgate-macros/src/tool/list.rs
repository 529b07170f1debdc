//! `tools![..]`: tells functions, methods and whole types apart by the case of their names.

use std::hash::{DefaultHasher, Hash as _, Hasher as _};

use proc_macro2::{TokenStream, TokenTree};
use quote::{quote, quote_spanned};
use syn::ext::IdentExt as _;
use syn::parse::{ParseStream, Parser as _};
use syn::spanned::Spanned as _;
use syn::{Error, Ident, Path, PathSegment, Token};

/// The input is the crate's own path, and then the tools' paths.
pub(crate) fn expand(input: TokenStream) -> TokenStream {
    let parse = |input: ParseStream<'_>| {
        let toolgate: TokenTree = input.parse()?;
        let paths = input.parse_terminated(|input| input.parse::<Path>(), Token![,])?;
        let steps = paths.iter().map(step);
        Ok(quote!(<#toolgate::Tools as ::core::default::Default>::default() #(#steps)*))
    };
    parse
        .parse2(input)
        .unwrap_or_else(Error::into_compile_error)
}

fn step(path: &Path) -> TokenStream {
    let is_type = |segment: &PathSegment| segment.ident.to_string().starts_with(char::is_uppercase);
    let segments: Vec<_> = path.segments.iter().collect();
    match segments.as_slice() {
        [.., last] if is_type(last) => quote!(.with_all_of::<#path>()),
        [above @ .., method] if above.last().is_some_and(|owner| is_type(owner)) => {
            let root = &path.leading_colon;
            let key = method_key(&method.ident);
            quote_spanned!(path.span()=> .with_method::<#root #(#above)::*, #key>())
        }
        _ => quote!(.with::<#path>()),
    }
}

/// Stands for a method's name where only a number can, as a trait's parameter.
pub(super) fn method_key(name: &Ident) -> u64 {
    let mut hasher = DefaultHasher::new();
    name.unraw().to_string().hash(&mut hasher);
    hasher.finish()
}
