//! Parses the `name = value` options that both macros take.

use std::time::Duration;

use proc_macro2::TokenStream;
use quote::quote;
use syn::meta::ParseNestedMeta;
use syn::parse::{Parse, Parser as _};
use syn::{Error, Lit, LitStr, Result, Token, bracketed};

/// Calls `read` with each option, after refusing unknown and repeated ones.
pub(crate) fn parse(
    tokens: TokenStream,
    known: &[&str],
    mut read: impl FnMut(&str, Given<'_, '_>) -> Result<()>,
) -> Result<()> {
    let mut seen = Vec::new();
    let parser = syn::meta::parser(|meta| {
        let name = meta.path.require_ident()?.to_string();
        if !known.contains(&name.as_str()) {
            let nearest = known
                .iter()
                .min_by_key(|known| strsim::damerau_levenshtein(known, &name))
                .filter(|known| strsim::jaro(known, &name) > 0.75);
            let fix = match nearest {
                Some(nearest) => format!("did you mean `{nearest}`?"),
                None => format!("the options are {}", known.join(", ")),
            };
            return Err(Error::new_spanned(
                &meta.path,
                format!("unknown option `{name}`; {fix}"),
            ));
        }
        if seen.contains(&name) {
            return Err(Error::new_spanned(
                &meta.path,
                format!("`{name}` is given twice; remove one"),
            ));
        }
        seen.push(name.clone());
        read(
            &name,
            Given {
                name: &name,
                meta: &meta,
            },
        )
    });
    parser.parse2(tokens)
}

/// One option, whose value is still to be read.
#[derive(Clone, Copy)]
pub(crate) struct Given<'a, 'b> {
    name: &'a str,
    meta: &'a ParseNestedMeta<'b>,
}

impl Given<'_, '_> {
    pub(crate) fn error(self, message: impl std::fmt::Display) -> Error {
        Error::new_spanned(&self.meta.path, message)
    }

    /// Reads `= value`. Whatever is wrong with it, the error shows `example`.
    fn read<T>(
        self,
        example: &str,
        read: impl FnOnce(syn::parse::ParseStream<'_>) -> Result<T>,
    ) -> Result<T> {
        let fix = format!("write `{} = {example}`", self.name);
        let input = self
            .meta
            .value()
            .map_err(|_| self.error(format!("this option needs a value; {fix}")))?;
        read(input).map_err(|error| Error::new(error.span(), format!("{error}; {fix}")))
    }

    pub(crate) fn value<T: Parse>(self, example: &str) -> Result<T> {
        self.read(example, T::parse)
    }

    pub(crate) fn list<T>(
        self,
        example: &str,
        item: fn(syn::parse::ParseStream<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.read(example, |input| {
            let items;
            bracketed!(items in input);
            Ok(items
                .parse_terminated(item, Token![,])?
                .into_iter()
                .collect())
        })
    }

    pub(crate) fn strings(self, example: &str) -> Result<Vec<LitStr>> {
        self.list(example, <LitStr as Parse>::parse)
    }

    /// Whether a list follows, for an option that may also be a flag.
    pub(crate) fn is_list(self) -> bool {
        self.meta.input.peek(Token![=]) && self.meta.input.peek2(syn::token::Bracket)
    }

    /// The option alone, or `= true` or `= false`.
    pub(crate) fn flag(self) -> Result<bool> {
        if self.meta.input.peek(Token![=]) {
            self.value::<syn::LitBool>("true").map(|flag| flag.value)
        } else {
            Ok(true)
        }
    }

    /// A span of time, as an expression.
    pub(crate) fn duration(self) -> Result<TokenStream> {
        let span = self.read("\"30s\"", |input| {
            let literal: Lit = input.parse()?;
            let span = match &literal {
                Lit::Str(text) => humantime::parse_duration(&text.value()).ok(),
                Lit::Int(seconds) if seconds.suffix().is_empty() => {
                    seconds.base10_parse().ok().map(Duration::from_secs)
                }
                _ => None,
            };
            span.filter(|span| !span.is_zero())
                .ok_or_else(|| Error::new(literal.span(), "expected a span of time above zero"))
        })?;
        let seconds = span.as_secs();
        let nanos = span.subsec_nanos();
        Ok(quote!(::core::time::Duration::new(#seconds, #nanos)))
    }
}
