//! What a tool's signature may not have. Each error names the fix.

use std::collections::HashSet;

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens as _;
use syn::punctuated::Punctuated;
use syn::{
    Attribute, Error, Expr, ExprLit, FnArg, Ident, Lit, LitStr, Meta, Pat, PatType, Result, Safety,
    Signature, Token, Type,
};

use super::ast::{Tool, last_segment};

/// A function that has `self` or `Self` is in an `impl` block, where it cannot make itself a tool.
pub(super) fn free_function(signature: &Signature) -> Result<()> {
    fn find_self(tokens: TokenStream) -> Option<Ident> {
        tokens.into_iter().find_map(|token| match token {
            TokenTree::Group(group) => find_self(group.stream()),
            TokenTree::Ident(word) if word == "Self" => Some(word),
            _ => None,
        })
    }
    let problem = "for a tool in an `impl` block, also put `#[function_tools]` on the block";
    if let Some(receiver) = signature.receiver() {
        return Err(Error::new_spanned(receiver, problem));
    }
    match find_self(signature.to_token_stream()) {
        Some(word) => Err(Error::new(word.span(), problem)),
        None => Ok(()),
    }
}

pub(super) fn signature(signature: &Signature) -> Result<()> {
    if let Some(generic) = signature.generics.params.first() {
        return Err(Error::new_spanned(
            generic,
            "a tool has one schema, so it cannot be generic; use concrete types, and leave lifetimes out",
        ));
    }
    if let Safety::Unsafe(token) = &signature.safety {
        return Err(Error::new_spanned(
            token,
            "a model cannot uphold a safety contract; wrap this function in a safe one",
        ));
    }
    Ok(())
}

pub(super) fn receiver(input: &FnArg) -> Result<()> {
    let tokens: Vec<_> = input
        .to_token_stream()
        .into_iter()
        .map(|token| token.to_string())
        .collect();
    if tokens == ["&", "self"] {
        return Ok(());
    }
    Err(Error::new_spanned(
        input,
        "calls share one value and may run at once, so a tool takes `&self`; keep what it changes in a `Mutex`",
    ))
}

pub(super) fn injected(ty: &Type) -> Result<()> {
    match ty {
        Type::Reference(reference) => Err(Error::new_spanned(
            reference.and_token,
            "an injected parameter is taken by value; remove the `&`",
        )),
        _ => Ok(()),
    }
}

/// The name of a parameter that the model writes.
pub(super) fn argument(typed: &PatType) -> Result<&Ident> {
    let comes_from_runner = |last: &&syn::PathSegment| {
        last.ident == "CallInfo"
            || (["Http", "Dir", "Command", "State"]
                .iter()
                .any(|name| last.ident == name)
                && !last.arguments.is_empty())
    };
    if let Some(last) = last_segment(&typed.ty).filter(comes_from_runner) {
        return Err(Error::new_spanned(
            &typed.ty,
            format!(
                "`{}` comes from the runner, not from the model; put `#[inject]` before this parameter",
                last.ident
            ),
        ));
    }
    match &*typed.pat {
        Pat::Ident(plain) if plain.by_ref.is_none() && plain.subpat.is_none() => Ok(&plain.ident),
        pattern => Err(Error::new_spanned(
            pattern,
            "the model knows a parameter by its name; write `name: Type`, and take it apart in the body",
        )),
    }
}

/// Checks a type that arguments are decoded into.
pub(super) fn owned(ty: &Type) -> Result<()> {
    fn offender(tokens: TokenStream) -> Option<Error> {
        tokens.into_iter().find_map(|token| match &token {
            TokenTree::Group(group) => offender(group.stream()),
            TokenTree::Ident(word) if word == "impl" || word == "dyn" => {
                Some(Error::new(word.span(), "a tool has one schema; name a concrete type here"))
            }
            TokenTree::Punct(mark) if matches!(mark.as_char(), '&' | '\'') => Some(Error::new(
                mark.span(),
                "a tool can borrow only as `&T` or `Option<&T>`; use an owned type here, such as `String`",
            )),
            _ => None,
        })
    }
    match offender(ty.to_token_stream()) {
        Some(error) => Err(error),
        None => Ok(()),
    }
}

/// The value in `#[default(..)]`.
pub(super) fn default(attribute: &Attribute) -> Result<Expr> {
    attribute.parse_args().map_err(|_| {
        Error::new_spanned(
            attribute,
            "give the value in brackets, as in `#[default(10)]`",
        )
    })
}

/// What a parameter's serde attributes say.
#[derive(Default)]
pub(super) struct SerdeOptions {
    pub(super) name: Option<String>,
    pub(super) has_default: bool,
    pub(super) has_serializer: bool,
    pub(super) has_deserializer: bool,
}

/// Options that would hide a parameter from gates are refused.
pub(super) fn serde_options(attributes: &[Attribute]) -> Result<SerdeOptions> {
    let mut options = SerdeOptions::default();
    for attribute in attributes {
        let is_serde = attribute.path().is_ident("serde");
        for option in attribute.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated)? {
            match &option {
                Meta::NameValue(pair)
                    if is_serde
                        && pair.path.is_ident("rename")
                        && let Expr::Lit(ExprLit {
                            lit: Lit::Str(text),
                            ..
                        }) = &pair.value =>
                {
                    options.name = Some(text.value());
                }
                Meta::NameValue(pair)
                    if pair.path.is_ident("default")
                        && !matches!(
                            pair.value,
                            Expr::Lit(ExprLit {
                                lit: Lit::Str(_),
                                ..
                            })
                        ) =>
                {
                    let value = pair.value.to_token_stream();
                    return Err(Error::new_spanned(
                        attribute,
                        format!("for a default value, write `#[default({value})]`"),
                    ));
                }
                _ if option.path().is_ident("alias") || option.path().is_ident("rename") => {
                    return Err(Error::new_spanned(
                        option,
                        "gates and the tool must know a parameter by one name; use only `#[serde(rename = \"..\")]`",
                    ));
                }
                _ if is_serde => {
                    let is = |name| option.path().is_ident(name);
                    options.has_default |= is("default");
                    options.has_serializer |= is("with") || is("serialize_with");
                    options.has_deserializer |= is("with") || is("deserialize_with");
                }
                _ => {}
            }
        }
    }
    Ok(options)
}

pub(super) fn distinct_names(tool: &Tool) -> Result<()> {
    let mut seen = HashSet::new();
    for argument in tool.arguments() {
        if !seen.insert(&argument.name) {
            let problem = format!(
                "the model would know two parameters as `{}`; rename one",
                argument.name
            );
            return Err(Error::new(argument.ident.span(), problem));
        }
    }
    Ok(())
}

pub(super) fn paths(paths: Vec<LitStr>) -> Result<Vec<LitStr>> {
    match paths.iter().find(|path| !path.value().starts_with('$')) {
        Some(path) => Err(Error::new(
            path.span(),
            "a JSON path starts with `$`, as in \"$.items[*].id\"",
        )),
        None => Ok(paths),
    }
}
