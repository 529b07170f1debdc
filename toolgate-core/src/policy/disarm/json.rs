//! Disarms the strings of a JSON text, as their reader will have them once their escapes are decoded.
//!
//! A stream shows the JSON itself, in which a picture could start in one string and end in another.

use super::{End, MayShow, Prose};

/// All that stands between the strings of a JSON text in a Markdown fence.
const BETWEEN: &str = "{}[]:,+-.0123456789Eaeflnrstu`joJSON";

#[derive(Debug, Default)]
pub(super) struct JsonStrings {
    is_in_string: bool,
    /// The start of an escape.
    escape: String,
}

impl JsonStrings {
    /// If the text turns out not to be JSON, returns the rest of it.
    pub(super) fn push(
        &mut self,
        text: &str,
        prose: &mut Prose,
        may_show: MayShow<'_>,
        shown: &mut String,
    ) -> Option<String> {
        let mut decoded = String::new();
        for (at, c) in text.char_indices() {
            let mut is_json = true;
            if !self.is_in_string {
                self.is_in_string = c == '"';
                is_json = self.is_in_string || c.is_ascii_whitespace() || BETWEEN.contains(c);
                if is_json {
                    shown.push(c);
                    prose.markup.pass(c);
                    prose.markup.set_in_string(self.is_in_string);
                }
            } else if !self.escape.is_empty() || c == '\\' {
                self.escape.push(c);
                match serde_json::from_str::<String>(&format!("\"{}\"", self.escape)) {
                    Ok(meant) if c != '"' || self.escape.len() == 2 => {
                        decoded += &meant;
                        self.escape.clear();
                    }
                    _ if is_start_of_escape(&self.escape) => {}
                    _ => is_json = false,
                }
            } else if c == '"' {
                show(
                    &std::mem::take(&mut decoded),
                    End::Last,
                    prose,
                    may_show,
                    shown,
                );
                shown.push(c);
                prose.markup.pass(c);
                prose.markup.set_in_string(false);
                self.is_in_string = false;
            } else if c < ' ' {
                is_json = false;
            } else {
                decoded.push(c);
            }
            if !is_json {
                show(&decoded, End::Last, prose, may_show, shown);
                prose.markup.forget_start();
                self.escape.pop();
                // What was shown has been judged as ending here.
                if self.is_in_string {
                    shown.push(' ');
                }
                return Some(format!("{}{}", self.escape, &text[at..]));
            }
        }
        show(&decoded, End::More, prose, may_show, shown);
        None
    }

    /// An escape that was cut off is left out.
    pub(super) fn finish(self, prose: &mut Prose, may_show: MayShow<'_>, shown: &mut String) {
        show("", End::Last, prose, may_show, shown);
    }
}

/// Whether more characters could make one escape of it, or a surrogate pair of two.
fn is_start_of_escape(text: &str) -> bool {
    let fits = |(c, wanted): (char, char)| c == wanted || wanted == 'X' && c.is_ascii_hexdigit();
    let pair = r"\uXXXX\uXXXX";
    text.len() < pair.len() && text.chars().zip(pair.chars()).all(fits)
}

fn show(decoded: &str, end: End, prose: &mut Prose, may_show: MayShow<'_>, shown: &mut String) {
    let mut disarmed = String::new();
    prose.push(decoded, end, may_show, &mut disarmed);
    let encoded = serde_json::Value::String(disarmed).to_string();
    shown.push_str(&encoded[1..encoded.len() - 1]);
    if end == End::Last {
        prose.restart_links();
    }
}
