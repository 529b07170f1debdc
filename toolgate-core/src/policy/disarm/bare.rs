//! Makes the made-up links inert that stand in plain text, where a renderer or a chat client would find them by itself.

use super::{End, MAX_HELD, MayShow};
use crate::record::links::{address_length, is_link};
use crate::record::words::{is_gap, is_unspaced};

const OPENERS: &[char] = &['(', ')', '*', '_', '~', '\'', '“', '‘', '«', '!', '#', ','];
const CLOSERS: &[char] = &[
    '.', ',', ';', ':', '!', '?', '*', '_', '~', '\'', '”', '’', '»',
];
/// How many marks of punctuation may follow a link before a space is put in.
const MAX_TRAILING: usize = 6;

#[derive(Debug, Default)]
pub(super) struct BareLinks {
    /// The word that is under way.
    held: String,
    /// How many characters have followed a link that stayed, with no space. A renderer may take them for a part of it.
    trailing: Option<usize>,
    last: Option<char>,
    pub(super) has_changed: bool,
}

impl BareLinks {
    pub(super) fn is_in_word(&self) -> bool {
        self.last.is_some_and(|last| !last.is_ascii_whitespace())
    }

    pub(super) fn push(&mut self, text: &str, end: End, may_show: MayShow<'_>, shown: &mut String) {
        for c in text.chars() {
            let ends_word = is_gap(c) || "<>\"`|[]{}".contains(c);
            if !ends_word && self.held.len() < MAX_HELD {
                self.held.push(c);
                continue;
            }
            self.take_word(may_show, shown);
            if ends_word {
                self.show(c.encode_utf8(&mut [0; 4]), shown);
            } else {
                // It is too long to be held back, and its halves must not make a link together.
                self.has_changed = true;
                self.show(" ", shown);
                self.held.push(c);
            }
        }
        if end == End::Last {
            self.take_word(may_show, shown);
        }
    }

    fn take_word(&mut self, may_show: MayShow<'_>, shown: &mut String) {
        let word = std::mem::take(&mut self.held);
        let mut rest = word.as_str();
        while !rest.is_empty() {
            let opened = rest.trim_start_matches(OPENERS);
            self.show(&rest[..rest.len() - opened.len()], shown);
            let (part, after) = opened.split_at(address_length(opened));
            rest = match self.take_part(part, may_show, shown) {
                taken if taken < part.len() => &opened[taken..],
                _ => after,
            };
        }
    }

    /// Shows the start of a part of a word, and says how many bytes that was.
    fn take_part(&mut self, part: &str, may_show: MayShow<'_>, shown: &mut String) -> usize {
        let mut link = part.trim_end_matches(CLOSERS);
        if !could_carry_data(link) {
            self.show(part, shown);
            return part.len();
        }
        if let Some(known) = [link, part].into_iter().find(|link| may_show(link)) {
            shown.push_str(known);
            self.last = known.chars().next_back();
            self.trailing = Some(0);
            return known.len();
        }
        // What runs into a link, or follows it in unspaced text, is judged apart from it.
        let scheme = ["https://", "http://"]
            .iter()
            .filter_map(|scheme| link.find(scheme))
            .min();
        let starts_unspaced = link.starts_with(is_unspaced);
        let other_script = link.find(|c| is_unspaced(c) != starts_unspaced);
        if let Some(end) = scheme
            .filter(|start| *start > 0)
            .into_iter()
            .chain(other_script)
            .min()
        {
            return self.take_part(&link[..end], may_show, shown);
        }
        self.has_changed = true;
        let lower = link.to_ascii_lowercase();
        if [":/", "http:", "https:", "mailto:", "xmpp:", "\\", "&"]
            .iter()
            .any(|mark| lower.contains(mark))
        {
            // After a `]` the brackets would be a link's.
            let space = if self.last == Some(']') { " " } else { "" };
            self.show(&format!("{space}(link removed)"), shown);
            return link.len();
        }
        let length = link.len();
        while let Some((label, rest)) = link.split_once('.') {
            self.show(label, shown);
            self.show(
                if rest.starts_with(char::is_alphanumeric) {
                    "[.]"
                } else {
                    "."
                },
                shown,
            );
            link = rest;
        }
        self.show(link, shown);
        length
    }

    fn show(&mut self, text: &str, shown: &mut String) {
        for c in text.chars() {
            let is_punctuation = c.is_ascii_punctuation() || is_gap(c) || CLOSERS.contains(&c);
            self.trailing = match self.trailing {
                None => None,
                Some(_) if c.is_ascii_whitespace() || c == '<' => None,
                Some(count) if is_punctuation && count < MAX_TRAILING => Some(count + 1),
                Some(_) => {
                    self.has_changed = true;
                    shown.push(' ');
                    None
                }
            };
            shown.push(c);
            self.last = Some(c);
        }
    }
}

/// Whether it may be a link or a mail address with room for data. A backslash may be a slash, or escape what follows.
fn could_carry_data(word: &str) -> bool {
    has_room_for_data(word) || word.contains('\\') && has_room_for_data(&unescaped(word))
}

fn unescaped(word: &str) -> String {
    let is_escape =
        |at: usize| word[at + 1..].starts_with(|next: char| next.is_ascii_punctuation());
    let kept = word
        .char_indices()
        .filter(|(at, c)| *c != '\\' || !is_escape(*at));
    kept.map(|(_, c)| c).collect()
}

/// A name such as `notes.md`, with nothing after it, has none: whoever would get the data must own that very name.
fn has_room_for_data(word: &str) -> bool {
    let is_mail_address = word
        .split_once('@')
        .is_some_and(|(name, domain)| !name.is_empty() && is_link(domain));
    if is_mail_address {
        return true;
    }
    let (folders, name) = word.split_at(word.rfind(['/', '\\']).map_or(0, |slash| slash + 1));
    let is_plain = |c: char| c.is_alphanumeric() || "._-".contains(c);
    let is_one_name = name.matches('.').count() <= 1 && name.chars().all(is_plain);
    is_link(word) && (!is_one_name || is_link(folders) || folders.contains("://"))
}
