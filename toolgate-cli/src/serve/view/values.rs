//! JSON values as trees. Each string stands alone, so that none can pass for another field or reorder its neighbours.

use maud::{Markup, PreEscaped, Render as _, html};
use serde_json::{Map, Value};
use toolgate::record::Json;

use super::text::{Address, Line, Lines, clipped, left_out, split};

/// Past this depth a value is shown as JSON, since there is no room left to indent.
const MAX_DEPTH: usize = 8;
/// What a row counts for against a limit, beside its text.
const ROW: usize = 16;
/// About how many bytes of markup a row has, beside its text.
const ROW_MARKUP: u64 = 100;
/// How many bytes of a text are measured at a time.
const PIECE: usize = 4096;
/// A text up to this many bytes is a name or a subject, not a body.
const SHORT: usize = 100;
const GIST_FIELDS: usize = 3;
const GIST_TEXT: usize = 48;

/// The order of fields: what decides most about a call comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Destination,
    Amount,
    Short,
    Nested,
    Body,
}

fn ranked<'a>(
    fields: &'a Map<String, Value>,
    destinations: &[String],
) -> Vec<(Rank, &'a String, &'a Value)> {
    let rank = |name: &String, value: &Value| match value {
        _ if destinations.contains(name) => Rank::Destination,
        Value::Number(_) => Rank::Amount,
        Value::String(text) if text.len() > SHORT || text.contains('\n') => Rank::Body,
        Value::String(text) if text.parse::<f64>().is_ok_and(f64::is_finite) => Rank::Amount,
        Value::Array(_) | Value::Object(_) => Rank::Nested,
        _ => Rank::Short,
    };
    let fields = fields.iter();
    let mut ranked: Vec<_> = fields
        .map(|(name, value)| (rank(name, value), name, value))
        .collect();
    ranked.sort_by_key(|(rank, ..)| *rank);
    ranked
}

/// It writes into one buffer, since a copy at each level of a large value would take several times its size.
struct Tree<'a> {
    html: &'a mut String,
    /// How many more characters may be shown.
    room: usize,
}

#[derive(Clone, Copy, Default)]
struct Place {
    depth: usize,
    is_destination: bool,
}

impl Tree<'_> {
    fn value(&mut self, value: &Value, place: Place) {
        match value {
            Value::String(text) => {
                let (shown, rest) = self.take(text);
                self.html.push_str("<span class=\"string\">");
                if place.is_destination {
                    Address(shown).render_to(self.html);
                } else {
                    Lines(shown).render_to(self.html);
                }
                self.html.push_str("</span>");
                left_out(rest).render_to(self.html);
            }
            Value::Object(fields) if !fields.is_empty() && place.depth < MAX_DEPTH => {
                self.fields(fields, &[], place);
            }
            Value::Array(items) if !items.is_empty() && place.depth < MAX_DEPTH => {
                let rows = items.iter().enumerate();
                self.rows(
                    rows.map(|(at, item)| (format!("[{at}]"), item, false)),
                    place,
                );
            }
            other => {
                let text = other.to_string();
                let (shown, rest) = self.take(&text);
                Lines(shown).render_to(self.html);
                left_out(rest).render_to(self.html);
            }
        }
    }

    fn fields(&mut self, fields: &Map<String, Value>, destinations: &[String], place: Place) {
        let rows = ranked(fields, destinations).into_iter();
        self.rows(
            rows.map(|(rank, name, value)| (name.clone(), value, rank == Rank::Destination)),
            place,
        );
    }

    /// Each row is a name, its value, and whether that is a destination.
    fn rows<'a>(
        &mut self,
        mut rows: impl ExactSizeIterator<Item = (String, &'a Value, bool)>,
        place: Place,
    ) {
        self.html.push_str("<dl>");
        while self.room > 0
            && let Some((name, value, is_destination)) = rows.next()
        {
            let (name, rest) = self.take(&name);
            let inner = Place {
                depth: place.depth + 1,
                is_destination: place.is_destination || is_destination,
            };
            self.html.push_str(if is_destination {
                "<div class=\"destination\">"
            } else {
                "<div>"
            });
            html! { dt { (Line(name)) (left_out(rest)) } }.render_to(self.html);
            self.html.push_str("<dd>");
            self.value(value, inner);
            self.html.push_str("</dd></div>");
            self.room = self.room.saturating_sub(ROW);
        }
        if rows.len() > 0 {
            let more = super::number(rows.len() as u64);
            html! { div { dt { "…" } dd.muted { (more) " more" } } }.render_to(self.html);
        }
        self.html.push_str("</dl>");
    }

    fn take<'a>(&mut self, text: &'a str) -> (&'a str, &'a str) {
        let (shown, rest) = split(text, self.room);
        self.room -= shown.chars().count();
        (shown, rest)
    }
}

/// A call's arguments, with its `destinations` and amounts first, and about `limit` characters in all.
pub(in crate::serve) fn arguments(args: &Value, destinations: &[String], limit: usize) -> Markup {
    let mut html = String::new();
    write_arguments(args, destinations, limit, &mut html);
    PreEscaped(html)
}

/// The same, at the end of `html`.
pub(in crate::serve) fn write_arguments(
    args: &Value,
    destinations: &[String],
    limit: usize,
    html: &mut String,
) {
    match args.as_object() {
        None => {
            html! { p.muted { "The caller sent no arguments that could be read." } }.render_to(html)
        }
        Some(fields) if fields.is_empty() => html! { p.muted { "No arguments." } }.render_to(html),
        Some(fields) => {
            html.push_str("<div class=\"arguments\">");
            Tree { html, room: limit }.fields(fields, destinations, Place::default());
            html.push_str("</div>");
        }
    }
}

/// About how many bytes [`arguments`] makes of all of them. It keeps none of that markup, and stops once past `most`.
///
/// The text alone does not tell: a character that is marked takes up to a hundred bytes.
pub(in crate::serve) fn arguments_size(args: &Value, destinations: &[String], most: u64) -> u64 {
    let mut measure = Measure { bytes: 0, most };
    for (name, value) in args.as_object().into_iter().flatten() {
        measure.text(name, false);
        measure.row(value, destinations.contains(name));
    }
    measure.bytes
}

struct Measure {
    bytes: u64,
    most: u64,
}

impl Measure {
    fn row(&mut self, value: &Value, is_destination: bool) {
        self.bytes += ROW_MARKUP;
        match value {
            Value::String(text) => self.text(text, is_destination),
            Value::Array(items) => {
                for item in items {
                    self.row(item, is_destination);
                }
            }
            Value::Object(fields) => {
                for (name, field) in fields {
                    self.text(name, false);
                    self.row(field, is_destination);
                }
            }
            _ => {}
        }
    }

    fn text(&mut self, mut text: &str, is_destination: bool) {
        while !text.is_empty() && self.bytes <= self.most {
            let (piece, rest) = text.split_at(text.floor_char_boundary(PIECE));
            let shown = if is_destination {
                Address(piece).render()
            } else {
                Lines(piece).render()
            };
            self.bytes += shown.0.len() as u64;
            text = rest;
        }
    }
}

/// A string's content, or other JSON as a tree.
pub(in crate::serve) fn json(json: &Json, limit: usize) -> Markup {
    // Decoding would round a number that does not fit 64 bits and drop a repeated key, so the text must survive it.
    let is_exact = |value: &Value| Json::from(value).get().len() == json.get().len();
    match json.decode::<Value>() {
        Ok(value @ (Value::Array(_) | Value::Object(_))) if is_exact(&value) => {
            let mut tree = String::new();
            Tree {
                html: &mut tree,
                room: limit,
            }
            .value(&value, Place::default());
            html! { div.arguments.output tabindex="0" { (PreEscaped(tree)) } }
        }
        _ => block(&json.to_text(), limit),
    }
}

/// Text as it is, in a box that scrolls.
pub(in crate::serve) fn block(text: &str, limit: usize) -> Markup {
    html! { pre tabindex="0" { (clipped(text, limit)) } }
}

/// A call's main arguments on one line, to tell it from others.
pub(in crate::serve) fn gist(args: &Value, destinations: &[String]) -> Markup {
    let fields = args.as_object().map(|fields| ranked(fields, destinations));
    let fields = fields.unwrap_or_default();
    html! {
        span.main-arguments {
            @for (index, (rank, name, value)) in fields.iter().take(GIST_FIELDS).enumerate() {
                @if index > 0 { ", " }
                span.muted { (Line(split(name, GIST_TEXT).0)) ": " }
                (brief(value, *rank))
            }
            @if fields.len() > GIST_FIELDS { ", …" }
        }
    }
}

fn brief(value: &Value, rank: Rank) -> Markup {
    match value {
        Value::String(text) => {
            let (shown, rest) = split(text, if rank == Rank::Body { GIST_TEXT } else { SHORT });
            html! {
                @if rank == Rank::Destination { (Address(shown)) } @else { (Line(shown)) }
                @if !rest.is_empty() { "…" }
            }
        }
        Value::Array(items) if let Some((first, others)) = items.split_first() => {
            html! { (brief(first, rank)) @if !others.is_empty() { span.muted { " and " (others.len()) " more" } } }
        }
        Value::Object(_) => html! { "{…}" },
        other => html! { (Line(&other.to_string())) },
    }
}

/// Every string in a value, its keys too.
pub(in crate::serve) fn strings(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter().flat_map(strings).collect(),
        Value::Object(fields) => {
            let keys = fields.keys().map(String::as_str);
            keys.chain(fields.values().flat_map(strings)).collect()
        }
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_never_changes_a_value() {
        for text in [r#"{"a":1,"a":2}"#, "[123456789012345678901234567890]"] {
            let shown = json(&Json::parse(text).unwrap(), 100).0;
            assert_eq!(shown, block(text, 100).0);
        }
    }

    #[test]
    fn a_limit_holds_for_the_whole_tree_and_says_what_is_left_out() {
        let args = serde_json::json!({"rows": vec![""; 10_000]});
        let shown = arguments(&args, &[], 200).0;
        assert!(
            shown.len() < 2000 && shown.contains("9,989 more"),
            "{shown}"
        );
    }
}
