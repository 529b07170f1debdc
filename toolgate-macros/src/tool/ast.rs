//! What a tool's attribute and signature say.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens as _, quote};
use syn::ext::IdentExt as _;
use syn::{
    Attribute, Error, Expr, ExprLit, FnArg, GenericArgument, Ident, ItemFn, Lit, LitStr,
    PathArguments, Result, Type, parse_quote,
};

use super::marks::{Destination, Marks};
use super::valid;
use crate::options;

const OPTIONS: &[&str] = &[
    "side_effects",
    "name",
    "description",
    "endpoints",
    "timeout",
    "idempotent",
    "trusted_output",
    "private",
    "readers",
    "publishes",
    "internal",
    "creates",
    "finds",
];

pub(super) struct Tool {
    pub(super) name: LitStr,
    pub(super) description: Option<TokenStream>,
    pub(super) side_effects: Vec<LitStr>,
    pub(super) endpoints: Option<Vec<LitStr>>,
    pub(super) timeout: Option<TokenStream>,
    pub(super) idempotent: bool,
    pub(super) trusted_output: Trust,
    pub(super) marks: Marks,
    pub(super) parameters: Vec<Parameter>,
}

pub(super) enum Trust {
    Whole(bool),
    Paths(Vec<LitStr>),
}

pub(super) enum Parameter {
    /// `&self`, which is the runner's `State<Self>`.
    Receiver,
    Injected(Box<Type>),
    Argument(Box<Argument>),
}

/// A parameter that the model writes.
pub(super) struct Argument {
    pub(super) ident: Ident,
    /// Its name in the schema.
    pub(super) name: String,
    /// The type that is decoded, which owns what the function borrows.
    pub(super) owned: Type,
    pub(super) passing: Passing,
    pub(super) destination: Option<Destination>,
    pub(super) default: Option<Expr>,
    pub(super) description: Option<TokenStream>,
    /// Its serde and schemars attributes.
    pub(super) attributes: Vec<Attribute>,
    pub(super) is_renamed: bool,
    pub(super) has_default: bool,
    /// An attribute says how it is serialized, so its type need not.
    pub(super) has_serializer: bool,
    /// An attribute says how it is read, so its type does not.
    pub(super) has_deserializer: bool,
}

impl Argument {
    /// Whether serde's and schemars' derives must see it.
    pub(super) fn needs_derive(&self) -> bool {
        self.has_default || !self.attributes.is_empty()
    }
}

pub(super) enum Passing {
    Value,
    Reference,
    OptionalReference,
}

impl Tool {
    pub(super) fn parse(tokens: TokenStream, function: &ItemFn) -> Result<Self> {
        let ident = &function.sig.ident;
        let mut side_effects = None;
        let mut tool = Self {
            name: LitStr::new(&ident.unraw().to_string(), ident.span()),
            description: documentation(&function.attrs),
            side_effects: Vec::new(),
            endpoints: None,
            timeout: None,
            idempotent: false,
            trusted_output: Trust::Whole(false),
            marks: Marks::default(),
            parameters: Vec::new(),
        };
        options::parse(tokens, OPTIONS, |name, given| {
            match name {
                "side_effects" => side_effects = Some(given.strings("[\"data_deletion\"]")?),
                "name" => tool.name = given.value("\"delete_file\"")?,
                "description" => {
                    tool.description = Some(
                        given
                            .value::<LitStr>("\"Delete a file.\"")?
                            .to_token_stream(),
                    )
                }
                "endpoints" => {
                    tool.endpoints = Some(given.strings("[\"GET https://api.example.com/items\"]")?)
                }
                "timeout" => tool.timeout = Some(given.duration()?),
                "idempotent" => tool.idempotent = given.flag()?,
                "trusted_output" if given.is_list() => {
                    tool.trusted_output =
                        Trust::Paths(given.strings("[\"$.id\"]").and_then(valid::paths)?)
                }
                "trusted_output" => tool.trusted_output = Trust::Whole(given.flag()?),
                _ => tool.marks.read(name, given)?,
            }
            Ok(())
        })?;
        let missing = "`side_effects` is required: list what the tool changes, \
                       or write `side_effects = []` for a tool that only reads";
        tool.side_effects = side_effects.ok_or_else(|| Error::new(Span::call_site(), missing))?;
        tool.parameters = function
            .sig
            .inputs
            .iter()
            .map(Parameter::parse)
            .collect::<Result<_>>()?;
        valid::distinct_names(&tool)?;
        Ok(tool)
    }

    pub(super) fn arguments(&self) -> impl Iterator<Item = &Argument> + Clone {
        self.parameters
            .iter()
            .filter_map(|parameter| match parameter {
                Parameter::Argument(argument) => Some(&**argument),
                Parameter::Receiver | Parameter::Injected(_) => None,
            })
    }
}

impl Parameter {
    fn parse(input: &FnArg) -> Result<Self> {
        let FnArg::Typed(typed) = input else {
            return valid::receiver(input).map(|()| Self::Receiver);
        };
        let marker = |name: &str| {
            typed
                .attrs
                .iter()
                .find(|attribute| attribute.path().is_ident(name))
        };
        if marker("inject").is_some() {
            if let Some(mark) = marker("destination").or_else(|| marker("recipient")) {
                let problem =
                    "a destination is something that the model chooses; remove this or `#[inject]`";
                return Err(Error::new_spanned(mark, problem));
            }
            valid::injected(&typed.ty)?;
            return Ok(Self::Injected(typed.ty.clone()));
        }
        let ident = valid::argument(typed)?.clone();
        let attributes: Vec<_> = typed
            .attrs
            .iter()
            .filter(|attribute| is_one_of(attribute, &["serde", "schemars", "validate"]))
            .cloned()
            .collect();
        let serde = valid::serde_options(&attributes)?;
        let (owned, passing) = match (referent(&typed.ty), optional(&typed.ty).and_then(referent)) {
            (Some(owned), _) => (owned, Passing::Reference),
            (_, Some(owned)) => (
                parse_quote!(::core::option::Option<#owned>),
                Passing::OptionalReference,
            ),
            _ => ((*typed.ty).clone(), Passing::Value),
        };
        valid::owned(&owned)?;
        Ok(Self::Argument(Box::new(Argument {
            is_renamed: serde.name.is_some(),
            has_serializer: serde.has_serializer,
            has_deserializer: serde.has_deserializer,
            has_default: serde.has_default || marker("default").is_some(),
            // An underscore only says that the function has no use for it.
            name: serde
                .name
                .unwrap_or_else(|| ident.unraw().to_string().trim_start_matches('_').to_owned()),
            destination: Destination::parse(&typed.attrs)?,
            default: marker("default").map(valid::default).transpose()?,
            description: documentation(&typed.attrs),
            ident,
            owned,
            passing,
            attributes,
        })))
    }
}

pub(super) fn is_one_of(attribute: &Attribute, names: &[&str]) -> bool {
    names.iter().any(|name| attribute.path().is_ident(name))
}

/// The owned type that a reference can be borrowed from.
fn referent(ty: &Type) -> Option<Type> {
    match ty {
        Type::Group(group) => referent(&group.elem),
        Type::Reference(reference)
            if reference.mutability.is_none() && reference.lifetime.is_none() =>
        {
            let borrowed = &reference.elem;
            if is_unsized(borrowed) {
                Some(parse_quote!(<#borrowed as ::std::borrow::ToOwned>::Owned))
            } else {
                Some((**borrowed).clone())
            }
        }
        _ => None,
    }
}

fn is_unsized(ty: &Type) -> bool {
    matches!(ty, Type::Slice(_))
        || last_segment(ty).is_some_and(|last| last.ident == "str" || last.ident == "Path")
}

pub(super) fn last_segment(ty: &Type) -> Option<&syn::PathSegment> {
    match ty {
        Type::Group(group) => last_segment(&group.elem),
        Type::Path(path) => path.path.segments.last(),
        _ => None,
    }
}

fn optional(ty: &Type) -> Option<&Type> {
    match &last_segment(ty)
        .filter(|last| last.ident == "Option")?
        .arguments
    {
        PathArguments::AngleBracketed(generics)
            if let Some(GenericArgument::Type(inner)) = generics.args.first() =>
        {
            Some(inner)
        }
        _ => None,
    }
}

/// The doc comment, as an expression, since a part of it may be a macro such as `include_str!`.
fn documentation(attributes: &[Attribute]) -> Option<TokenStream> {
    let lines = attributes
        .iter()
        .filter(|attribute| attribute.path().is_ident("doc"))
        .filter_map(|attribute| {
            Some(match &attribute.meta.require_name_value().ok()?.value {
                Expr::Lit(ExprLit {
                    lit: Lit::Str(line),
                    ..
                }) => {
                    let line = line.value();
                    line.strip_prefix(' ')
                        .unwrap_or(&line)
                        .trim_end()
                        .to_token_stream()
                }
                computed => computed.to_token_stream(),
            })
        });
    lines
        .reduce(|above, line| quote!(#above, "\n", #line))
        .map(|parts| quote!(::core::concat!(#parts)))
}
