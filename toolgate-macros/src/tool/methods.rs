//! `#[function_tools]`: makes tools of the `#[function_tool]` methods of an `impl` block.

use proc_macro2::{Group, TokenStream, TokenTree};
use quote::{ToTokens as _, quote};
use syn::{Attribute, Error, ImplItem, ImplItemFn, ItemFn, ItemImpl, Meta, Result, Type};

use super::ast::Tool;
use super::{expand, valid};

pub(crate) fn expand_block(options: TokenStream, item: TokenStream) -> TokenStream {
    let Ok(mut block) = syn::parse2::<ItemImpl>(item.clone()) else {
        let error = Error::new_spanned(
            item.clone().into_iter().next(),
            "`#[function_tools]` goes on an `impl` block; on a function, write `#[function_tool]`",
        );
        return [error.into_compile_error(), item].into_iter().collect();
    };
    let checked = check(options, &block);
    let mut tools = TokenStream::new();
    for item in &mut block.items {
        let ImplItem::Fn(method) = item else { continue };
        let Some(place) = method.attrs.iter().position(is_tool_attribute) else {
            continue;
        };
        let attribute = method.attrs.remove(place);
        if checked.is_ok() {
            tools.extend(tool(&attribute, method, &block.self_ty));
        }
        expand::strip_parameter_attributes(&mut method.sig);
    }
    let error = checked.err().map(Error::into_compile_error);
    quote!(#error #block #tools)
}

fn check(options: TokenStream, block: &ItemImpl) -> Result<()> {
    if !options.is_empty() {
        let problem =
            "`#[function_tools]` takes no options; give them to each method's `#[function_tool]`";
        return Err(Error::new_spanned(options, problem));
    }
    if let Some(generic) = block.generics.params.first() {
        let problem = "a tool has one schema, so its `impl` cannot be generic; name the types, as in `impl Shop<Postgres>`";
        return Err(Error::new_spanned(generic, problem));
    }
    if let Some((name, _)) = &block.trait_ {
        let problem =
            "a trait's methods cannot be tools; call them from methods of a plain `impl` block";
        return Err(Error::new_spanned(name, problem));
    }
    let is_tool = |item: &ImplItem| matches!(item, ImplItem::Fn(method) if method.attrs.iter().any(is_tool_attribute));
    if !block.items.iter().any(is_tool) {
        let problem = "this block has no tool; put `#[function_tool(side_effects = [..])]` on each method that is one";
        return Err(Error::new_spanned(&block.self_ty, problem));
    }
    Ok(())
}

fn is_tool_attribute(attribute: &Attribute) -> bool {
    let last = attribute.path().segments.last();
    last.is_some_and(|last| last.ident == "function_tool")
}

/// The items that make one method a tool. They exist only if the method does.
fn tool(attribute: &Attribute, method: &ImplItemFn, owner: &Type) -> TokenStream {
    let options = match &attribute.meta {
        Meta::List(list) => list.tokens.clone(),
        _ => TokenStream::new(),
    };
    let parsed = as_function(method, owner).and_then(|function| {
        valid::signature(&function.sig)?;
        Ok((Tool::parse(options, &function)?, function))
    });
    let items = match parsed {
        Ok((tool, function)) => expand::method(&tool, &function, owner),
        Err(error) => expand::method_fallback(error, &method.sig.ident, owner),
    };
    let conditions = method
        .attrs
        .iter()
        .filter(|attribute| attribute.path().is_ident("cfg"));
    quote!(#(#conditions)* const _: () = { #items };)
}

/// The method's signature and docs, as they would be outside its block.
fn as_function(method: &ImplItemFn, owner: &Type) -> Result<ItemFn> {
    let attributes = &method.attrs;
    let signature = without_self_type(method.sig.to_token_stream(), owner);
    syn::parse2(quote!(#(#attributes)* #signature {}))
}

/// `Self` would mean something else within the items that a tool expands to.
fn without_self_type(tokens: TokenStream, owner: &Type) -> TokenStream {
    let replace = |token| match token {
        TokenTree::Ident(word) if word == "Self" => owner.to_token_stream(),
        TokenTree::Group(group) => {
            let mut replaced =
                Group::new(group.delimiter(), without_self_type(group.stream(), owner));
            replaced.set_span(group.span());
            replaced.into_token_stream()
        }
        other => other.into(),
    };
    tokens.into_iter().map(replace).collect()
}
