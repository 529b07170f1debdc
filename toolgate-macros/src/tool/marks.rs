//! The marks on private data and on things: a tool's options, and its parameters' attributes.

use proc_macro2::TokenStream;
use quote::quote;
use syn::parse::ParseStream;
use syn::{Attribute, Error, LitStr, Meta, Result, Token, parenthesized};

use super::ast::Tool;
use super::valid;
use crate::options::{self, Given};

#[derive(Default)]
pub(super) struct Marks {
    is_private: bool,
    readers: Vec<LitStr>,
    publishes: bool,
    is_internal: bool,
    creates: Vec<Thing>,
    finds: Vec<Thing>,
}

/// A kind of thing, and where its ids stand in the output.
struct Thing {
    kind: LitStr,
    path: LitStr,
}

/// What `#[destination]` and `#[recipient]` say of a parameter.
#[derive(Default)]
pub(super) struct Destination {
    is_recipient: bool,
    kind: Option<LitStr>,
    takes_found: bool,
}

impl Marks {
    pub(super) fn read(&mut self, name: &str, given: Given<'_, '_>) -> Result<()> {
        match name {
            "private" => self.is_private = given.flag()?,
            "readers" => {
                self.readers = given.strings("[\"$.email\"]")?;
                let paths = self
                    .readers
                    .iter()
                    .filter(|entry| !entry.value().starts_with("group:"));
                valid::paths(paths.cloned().collect())?;
                if self.readers.is_empty() {
                    return Err(
                        given.error("for output that is for the actor alone, write `private`")
                    );
                }
            }
            "publishes" => self.publishes = given.flag()?,
            "internal" => self.is_internal = given.flag()?,
            "creates" => self.creates = things(given, "[(\"file\", \"$.id\")]")?,
            "finds" => self.finds = things(given, "[(\"file\", \"$[*].id\")]")?,
            _ => unreachable!("`{name}` is in OPTIONS, and has no arm"),
        }
        Ok(())
    }
}

fn things(given: Given<'_, '_>, example: &str) -> Result<Vec<Thing>> {
    let things = given.list(example, Thing::parse)?;
    valid::paths(things.iter().map(|thing| thing.path.clone()).collect())?;
    for (index, Thing { kind, .. }) in things.iter().enumerate() {
        if things[..index]
            .iter()
            .any(|earlier| earlier.kind.value() == kind.value())
        {
            let problem =
                "a kind has one path; write one that reaches all its ids, as in \"$..id\"";
            return Err(Error::new(kind.span(), problem));
        }
    }
    Ok(things)
}

impl Thing {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let pair;
        parenthesized!(pair in input);
        let kind = pair.parse()?;
        pair.parse::<Token![,]>()?;
        let path = pair.parse()?;
        Ok(Self { kind, path })
    }
}

impl Destination {
    /// `None` if the parameter has neither attribute.
    pub(super) fn parse(attributes: &[Attribute]) -> Result<Option<Self>> {
        let mut destination = None::<Self>;
        for attribute in attributes {
            if attribute.path().is_ident("recipient") {
                if !matches!(attribute.meta, Meta::Path(_)) {
                    let problem = "`#[recipient]` takes no options; put a kind in `#[destination(..)]` beside it";
                    return Err(Error::new_spanned(attribute, problem));
                }
                destination.get_or_insert_default().is_recipient = true;
            } else if attribute.path().is_ident("destination") {
                destination.get_or_insert_default().read(attribute)?;
            }
        }
        Ok(destination)
    }

    fn read(&mut self, attribute: &Attribute) -> Result<()> {
        if matches!(attribute.meta, Meta::Path(_)) {
            return Ok(());
        }
        let tokens = attribute.meta.require_list()?.tokens.clone();
        options::parse(tokens, &["kind", "found"], |name, given| {
            match name {
                "kind" => self.kind = Some(given.value("\"file\"")?),
                _ => self.takes_found = given.flag()?,
            }
            Ok(())
        })?;
        if self.takes_found && self.kind.is_none() {
            let problem =
                "`found` needs a kind of thing; write `#[destination(kind = \"file\", found)]`";
            return Err(Error::new_spanned(attribute, problem));
        }
        Ok(())
    }
}

/// Every kind that the tool names.
pub(super) fn kinds(tool: &Tool) -> impl Iterator<Item = &LitStr> {
    let things = tool.marks.creates.iter().chain(&tool.marks.finds);
    let taken = tool
        .arguments()
        .filter_map(|argument| argument.destination.as_ref()?.kind.as_ref());
    things.map(|thing| &thing.kind).chain(taken)
}

/// Statements that put the marks on `__spec`. A tool without any has none.
pub(super) fn statements(tool: &Tool) -> TokenStream {
    let marks = &tool.marks;
    let mut statements = TokenStream::new();
    if marks.is_private {
        statements.extend(quote!(__spec.private = true;));
    }
    if marks.publishes {
        statements.extend(quote!(__spec.publishes = true;));
    }
    if marks.is_internal {
        statements.extend(quote!(__spec.internal = true;));
    }
    for reader in &marks.readers {
        statements.extend(quote!(__spec.readers.push(#reader.into());));
    }
    for Thing { kind, path } in &marks.creates {
        statements.extend(quote!(__spec.creates.insert(#kind.into(), #path.into());));
    }
    for Thing { kind, path } in &marks.finds {
        statements.extend(quote!(__spec.finds.insert(#kind.into(), #path.into());));
    }
    for argument in tool.arguments() {
        let name = &argument.name;
        let Some(destination) = &argument.destination else {
            continue;
        };
        if destination.is_recipient {
            statements.extend(quote!(__spec.recipients.push(#name.into());));
        }
        if let Some(kind) = &destination.kind {
            statements.extend(quote!(__spec.kinds.insert(#name.into(), #kind.into());));
        }
        if destination.takes_found {
            statements.extend(quote!(__spec.found.push(#name.into());));
        }
    }
    statements
}
