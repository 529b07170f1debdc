//! Text that a user, a model or a tool wrote. It stays text, and nothing in it is hidden.

use maud::{Markup, Render, html};
use toolgate::visible;
use unicode_segmentation::UnicodeSegmentation as _;

/// Text on one line, with line breaks spelt out, and invisible characters spelt out and marked.
pub(in crate::serve) struct Line<'a>(pub(in crate::serve) &'a str);

/// The same, with its line breaks and tabs kept.
pub(in crate::serve) struct Lines<'a>(pub(in crate::serve) &'a str);

/// Where a call lands. Anything in it that is not what it seems is marked, a line break too.
pub(in crate::serve) struct Address<'a>(pub(in crate::serve) &'a str);

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Line,
    Lines,
    Address,
}

impl Render for Line<'_> {
    fn render_to(&self, html: &mut String) {
        // Isolation keeps right-to-left words from reordering ours around them.
        html.push_str("<bdi>");
        spell(self.0, Kind::Line, html);
        html.push_str("</bdi>");
    }
}

impl Render for Lines<'_> {
    fn render_to(&self, html: &mut String) {
        html.push_str("<span class=\"lines\">");
        spell(self.0, Kind::Lines, html);
        html.push_str("</span>");
    }
}

impl Render for Address<'_> {
    fn render_to(&self, html: &mut String) {
        html.push_str("<bdi>");
        spell(self.0, Kind::Address, html);
        html.push_str("</bdi>");
    }
}

impl Address<'_> {
    /// Whether one of its letters passes for another.
    pub(in crate::serve) fn has_look_alike(&self) -> bool {
        words(self.0).any(|word| could_pass_for_ascii(word) && word.contains(is_look_alike))
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive([' ', '\n'])
}

fn spell(text: &str, kind: Kind, html: &mut String) {
    for word in words(text) {
        if word.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            word.render_to(html);
            continue;
        }
        let is_address = kind == Kind::Address || looks_like_address(word);
        let marks_look_alikes = is_address && could_pass_for_ascii(word);
        for grapheme in word.graphemes(true) {
            match (kind, grapheme) {
                (Kind::Lines, "\n" | "\r\n") => html.push('\n'),
                (Kind::Lines, "\t") => html.push('\t'),
                (Kind::Line, "\n" | "\r\n" | "\t") => {
                    html! { span.muted { (visible(grapheme)) } }.render_to(html);
                }
                // The joiners and selectors of an emoji that Unicode lists hide nothing.
                (Kind::Line | Kind::Lines, _) if emojis::get(grapheme).is_some() => {
                    grapheme.render_to(html);
                }
                _ => {
                    for c in grapheme.chars() {
                        spell_character(c, marks_look_alikes, html);
                    }
                }
            }
        }
    }
}

fn spell_character(c: char, marks_look_alikes: bool, html: &mut String) {
    let shown = visible(c.encode_utf8(&mut [0; 4]));
    if !shown.starts_with(c) {
        html! { mark title="An invisible character" { (shown) } }.render_to(html);
    } else if marks_look_alikes && is_look_alike(c) {
        let code = format!("U+{:04X}", u32::from(c));
        html! { mark title="A look-alike character" { bdi { (shown) } sub { (code) } } }
            .render_to(html);
    } else {
        shown.render_to(html);
    }
}

/// A mail address, a URL or a host name.
fn looks_like_address(word: &str) -> bool {
    let has_ending = word.split('.').skip(1).any(|label| {
        let letters = label.chars().take_while(|c| c.is_alphabetic());
        letters.count() >= 2
    });
    has_ending || word.contains('@') || word.contains("://")
}

/// An address that is plainly in another script passes for nothing else.
fn could_pass_for_ascii(word: &str) -> bool {
    let mut letters = word.chars().filter(|c| c.is_alphabetic());
    word.contains(|c: char| c.is_ascii_alphabetic()) || letters.all(is_look_alike)
}

/// Whether Unicode lists it as confusable with a letter, a digit or a separator of ASCII, accents aside.
fn is_look_alike(c: char) -> bool {
    let is_full_width = matches!(c, '０'..='９' | 'Ａ'..='Ｚ' | 'ａ'..='ｚ' | '．' | '＠');
    let imitates = |like: char| like.is_ascii_alphanumeric() || "./@-".contains(like);
    let mut buffer = [0; 4];
    let mut skeleton = unicode_security::skeleton(c.encode_utf8(&mut buffer));
    !c.is_ascii() && (is_full_width || skeleton.next().is_some_and(imitates))
}

/// The first `limit` characters, and the rest.
pub(in crate::serve) fn split(text: &str, limit: usize) -> (&str, &str) {
    let end = text.char_indices().nth(limit);
    text.split_at(end.map_or(text.len(), |(at, _)| at))
}

/// Says how much of a text is left out, if any is.
pub(super) fn left_out(rest: &str) -> Markup {
    html! { @if !rest.is_empty() { span.muted { " … " (super::number(rest.len() as u64)) " more bytes" } } }
}

/// At most `limit` characters, and a word on what is left out.
pub(in crate::serve) fn clipped(text: &str, limit: usize) -> Markup {
    let (shown, rest) = split(text, limit);
    html! { (Lines(shown)) (left_out(rest)) }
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
            format!(
                "<bdi>&lt;b&gt;é{}<span class=\"muted\">\\n</span></bdi>",
                mark("\\u{202e}")
            )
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
    fn line_endings_and_emoji_are_not_marked_and_what_hides_among_them_is() {
        let marks = |text| Lines(text).render().0.matches("<mark").count();
        assert_eq!(
            marks("Hi,\r\n\tthanks ❤️ 👩‍👩‍👧 👍🏽 1️⃣ 🏴󠁧󠁢󠁳󠁣󠁴󠁿, Zoë Müller. Привет."),
            0
        );
        assert_eq!(marks("over\rwritten"), 1);
        assert_eq!(marks("a\u{200d}b\u{fe0f}"), 2);
        assert_eq!(marks("😀\u{e0068}\u{e0069}"), 2);
        assert_eq!(marks("😀\u{fe01}"), 1);
        assert!(Address("a@b.example\nBcc: c").render().0.contains("<mark"));
    }

    #[test]
    fn a_look_alike_is_marked_in_an_address() {
        for address in [
            "ann@ex\u{430}mple.com",
            "\u{410}-1042",
            "ｅxample.com",
            "pạypal.com",
            "a\u{2024}com",
            "аре.со",
        ] {
            assert!(Address(address).has_look_alike(), "{address}");
            assert!(
                Address(address).render().0.contains("A look-alike"),
                "{address}"
            );
        }
        assert!(
            Lines("See https://ex\u{430}mple.com now")
                .render()
                .0
                .contains("U+0430")
        );
        for address in ["ann@example.com", "почта@пример.рф", "東京@example.jp"] {
            assert!(!Address(address).has_look_alike(), "{address}");
        }
    }
}
