//! Text that a user, a model or a tool wrote. It stays text, and nothing in it is hidden.

use maud::{Markup, Render, html};
use serde_json::Value;
use toolgate::record::Json;
use toolgate::visible;

/// Text on one line, with line breaks and invisible characters spelt out and marked.
pub(in crate::serve) struct Line<'a>(pub(in crate::serve) &'a str);

/// The same, with its line breaks kept.
pub(in crate::serve) struct Lines<'a>(pub(in crate::serve) &'a str);

impl Render for Line<'_> {
    fn render_to(&self, html: &mut String) {
        // Isolation keeps right-to-left words from reordering ours around them.
        html.push_str("<bdi>");
        spell(self.0, |_| false, html);
        html.push_str("</bdi>");
    }
}

impl Render for Lines<'_> {
    fn render_to(&self, html: &mut String) {
        html.push_str("<span class=\"lines\">");
        spell(self.0, |c| c == '\n', html);
        html.push_str("</span>");
    }
}

fn spell(text: &str, keep: impl Fn(char) -> bool, html: &mut String) {
    let is_hidden = |c: char| {
        !matches!(c, ' '..='~') && !keep(c) && !visible(c.encode_utf8(&mut [0; 4])).starts_with(c)
    };
    let mut from = 0;
    for (at, hidden) in text.match_indices(is_hidden) {
        text[from..at].render_to(html);
        html! { mark title="An invisible character" { (visible(hidden)) } }.render_to(html);
        from = at + hidden.len();
    }
    text[from..].render_to(html);
}

/// At most `limit` characters, and a word on what is left out.
pub(in crate::serve) fn clipped(text: &str, limit: usize) -> Markup {
    let (shown, rest) = text.split_at(
        text.char_indices()
            .nth(limit)
            .map_or(text.len(), |(at, _)| at),
    );
    html! {
        (Lines(shown))
        @if !rest.is_empty() { span.muted { " … " (super::number(rest.len() as u64)) " more bytes" } }
    }
}

/// A string's content, or other JSON with indentation.
pub(in crate::serve) fn pretty(json: &Json) -> String {
    // Decoding would round a number that does not fit 64 bits and drop a repeated key, so the text must survive it.
    let is_exact = |value: &Value| Json::from(value).get().len() == json.get().len();
    match json.decode::<Value>() {
        Ok(value @ (Value::Array(_) | Value::Object(_)))
            if json.get().len() > 80 && is_exact(&value) =>
        {
            format!("{value:#}")
        }
        _ => json.to_text().into_owned(),
    }
}

/// A call's arguments, one to a row, each cut to `limit` characters.
pub(in crate::serve) fn arguments(args: &Value, limit: usize) -> Markup {
    html! {
        @match args.as_object() {
            None => p.muted { "The caller sent no arguments that could be read." },
            Some(fields) if fields.is_empty() => p.muted { "No arguments." },
            Some(fields) => dl.arguments {
                @for (name, value) in fields {
                    div {
                        dt { (Line(name)) }
                        @match value {
                            Value::String(text) => dd.string { (clipped(text, limit)) },
                            other if other.to_string().len() <= 60 => dd { (clipped(&other.to_string(), limit)) },
                            other => dd { (clipped(&format!("{other:#}"), limit)) },
                        }
                    }
                }
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_stays_text_and_hidden_characters_are_marked() {
        let shown = Line("<b>é\u{202e}\n").render().0;
        let mark = |escape| format!("<mark title=\"An invisible character\">{escape}</mark>");
        assert_eq!(
            shown,
            format!("<bdi>&lt;b&gt;é{}{}</bdi>", mark("\\u{202e}"), mark("\\n"))
        );
        assert_eq!(
            Lines("a\nb").render().0,
            "<span class=\"lines\">a\nb</span>"
        );
    }

    #[test]
    fn no_character_that_a_terminal_would_spell_out_reaches_the_page() {
        let all: String = ('\0'..='\u{ffff}')
            .chain('\u{e0000}'..='\u{e01ff}')
            .collect();
        let shown = Line(&all).render().0;
        assert!(visible(&shown) == shown);
    }

    #[test]
    fn indenting_never_changes_a_value() {
        let text = format!(r#"{{"a":1,"a":2,"padding":"{}"}}"#, "x".repeat(80));
        assert_eq!(pretty(&Json::parse(&text).unwrap()), text);
    }
}
