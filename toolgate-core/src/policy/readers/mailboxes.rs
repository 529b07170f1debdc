//! Finds the parts of a text that a mailer could take for recipients. Mailers differ, so this errs towards finding one.

use crate::record::links::is_link;

/// With this many other words beside it, outside quotes and brackets, an address is only mentioned.
const SENTENCE: usize = 3;

/// Visits each entry that has an address, if the text were a list of recipients, unless that entry is a sentence.
pub(super) fn for_each_mailbox<'a>(text: &'a str, visit: &mut impl FnMut(&'a str)) {
    if !text.contains('@') {
        return;
    }
    // A mailer that lets a line break into a header takes such a line for a header of its own.
    for (name, list) in text
        .split(['\n', '\r'])
        .filter_map(|line| line.split_once(':'))
    {
        if name.trim().eq_ignore_ascii_case("to") || is_for_copies(name.trim()) {
            for_each_address(list, visit);
        }
    }
    let mut entry = Entry::default();
    let mut start = 0;
    for (at, c) in text.char_indices() {
        if c == '\n' || c == '\r' || !entry.is_in_aside() && ",;:".contains(c) {
            entry.finish(&text[start..at], visit);
            entry = Entry::default();
            start = at + 1;
        } else {
            entry.note(c);
        }
    }
    entry.finish(&text[start..], visit);
}

/// Whether a header or a parameter of this name lists those who get a copy.
pub(super) fn is_for_copies(name: &str) -> bool {
    name.eq_ignore_ascii_case("cc") || name.eq_ignore_ascii_case("bcc")
}

/// Visits each address, wherever it stands. One that is not plain takes some text along, and so is nobody's name.
pub(in crate::policy) fn for_each_address<'a>(text: &'a str, visit: &mut impl FnMut(&'a str)) {
    if !text.contains('@') {
        return;
    }
    let mut rest = Vec::new();
    for word in text.split(|c: char| c.is_whitespace() || c == ',' || c == ';') {
        if has_address(word) {
            let opened = word.trim_start_matches(['<', '(', '[']);
            visit(opened.trim_end_matches(['>', ')', ']', '.', '!', '?', ':']));
        } else {
            rest.push(word);
        }
    }
    // A mailer may close the gaps in `ann @ example.com`.
    if has_address(&rest.join(" ")) {
        visit(text.trim());
    }
}

#[derive(Default)]
struct Entry {
    is_quoted: bool,
    open_comments: usize,
    is_escaped: bool,
    /// What stands outside its quotes and comments.
    plain: String,
}

impl Entry {
    fn is_in_aside(&self) -> bool {
        self.is_quoted || self.open_comments > 0
    }

    fn note(&mut self, c: char) {
        match c {
            _ if self.is_escaped => self.is_escaped = false,
            '\\' if self.is_in_aside() => self.is_escaped = true,
            '"' if self.open_comments == 0 => self.is_quoted = !self.is_quoted,
            '(' if !self.is_quoted => self.open_comments += 1,
            ')' if self.open_comments > 0 => self.open_comments -= 1,
            _ if self.is_in_aside() => {}
            _ => self.plain.push(c),
        }
    }

    fn finish<'a>(self, text: &'a str, visit: &mut impl FnMut(&'a str)) {
        // A name of any length may stand before an address in angle brackets.
        let has_brackets = text.split('<').skip(1).any(|rest| {
            let inside = rest.split('>').next().unwrap_or_default();
            inside.contains('@')
        });
        let words = self.plain.split_whitespace();
        let is_sentence = words.filter(|word| !word.contains('@')).count() >= SENTENCE;
        if has_address(text) && (has_brackets || !is_sentence) {
            visit(without_greeting(text.trim()));
        }
    }
}

/// The address alone of "Dear ann@example.com". Anything less plain stays whole, and so is nobody's name.
fn without_greeting(entry: &str) -> &str {
    match entry.rsplit_once(' ') {
        Some((words, last)) if words.chars().all(|c| c.is_alphabetic() || c == ' ') => {
            last.strip_suffix('.').unwrap_or(last)
        }
        _ => entry,
    }
}

/// Whether a mail address stands anywhere in it. None does in `@ann`, `react@18`, `logo@2x.png` or `/a@b.org/c`.
pub(super) fn has_address(text: &str) -> bool {
    let mut pairs = text.split('@').zip(text.split('@').skip(1));
    pairs.any(|(before, after)| {
        let spaced = after.trim_start();
        let end = spaced.find(|c: char| !c.is_alphanumeric() && !".-".contains(c));
        let (domain, rest) = spaced.split_at(end.unwrap_or(spaced.len()));
        let is_tight = before.ends_with(|c: char| !c.is_whitespace() && c != '/')
            && spaced.len() == after.len();
        if before.trim().is_empty() || rest.starts_with('/') {
            false
        } else if domain.is_empty() {
            // An IP address, or a comment before the domain.
            rest.starts_with(['[', '('])
        } else if !is_tight {
            is_link(domain)
        } else if domain.trim_end_matches('.').contains('.') {
            is_link(&format!("{domain}/"))
        } else {
            domain.starts_with(char::is_alphabetic)
        }
    })
}
