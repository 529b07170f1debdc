//! When a value stands whole in a text, and is not a part of something longer.

use std::borrow::Cow;
use std::ops::Range;

/// What may stand between a value and the white space before it, and after it.
pub(super) const OPENERS: &[char] = &['"', '\'', '`', '(', '[', '{', '<', '“', '‘', '«', '*', '#'];
pub(super) const CLOSERS: &[char] = &[
    '"', '\'', '`', ')', ']', '}', '>', '”', '’', '»', '*', '.', ',', ';', ':', '!', '?',
];
const QUOTES: &[char] = &['"', '\'', '`', '“', '‘', '«', '#', '「', '『'];
/// Words after which a number in prose is a name, not a date or an amount.
const NUMBER_WORDS: &[&str] = &["id", "ids", "number", "no", "nr"];
/// A run of this many digits is no day, year or everyday count.
const LONG_NUMBER: usize = 6;
/// How many bytes on each side of a value say whether it stands whole.
const CONTEXT: usize = 2048;

/// White space, and the punctuation that stands for it in Chinese and Japanese.
pub(crate) fn is_gap(c: char) -> bool {
    c.is_whitespace() || !c.is_ascii() && "，。、；：！？（）「」『』【】《》〈〉".contains(c)
}

/// Whether it is of a script that puts no space around an address: Thai, Lao, Myanmar, Khmer, kana, Han or Hangul.
pub(crate) fn is_unspaced(c: char) -> bool {
    matches!(c,
        '\u{e00}'..='\u{eff}'
        | '\u{1000}'..='\u{109f}'
        | '\u{1780}'..='\u{17ff}'
        | '\u{3005}'..='\u{3007}'
        | '\u{3040}'..='\u{30ff}'
        | '\u{3400}'..='\u{9fff}'
        | '\u{ac00}'..='\u{d7af}'
        | '\u{ff66}'..='\u{ff9f}'
        | '\u{20000}'..='\u{323af}')
}

/// The words of a text, without the punctuation around them.
pub(super) fn words(text: &str) -> impl Iterator<Item = &str> {
    let spaced = text.split(is_gap).filter(|word| !word.is_empty());
    spaced.map(trim_punctuation)
}

fn trim_punctuation(word: &str) -> &str {
    word.trim_start_matches(OPENERS).trim_end_matches(CLOSERS)
}

/// Visits each word, and each value that stands whole in a word of unspaced text.
pub(super) fn for_each_word(text: &str, visit: &mut impl FnMut(&str)) {
    for word in words(text) {
        visit(word);
        if word.is_ascii() {
            continue;
        }
        for piece in word.split(is_unspaced).map(trim_punctuation) {
            if piece.is_empty() || piece.len() == word.len() {
                continue;
            }
            let start = offset_in(word, piece);
            if stands_at(word, start..start + piece.len(), None) {
                visit(piece);
            }
        }
    }
}

/// Where `part`, which must be a slice of `text`, starts in it.
pub(crate) fn offset_in(text: &str, part: &str) -> usize {
    part.as_ptr().addr() - text.as_ptr().addr()
}

/// Mail addresses are the one kind of value whose letter case does not matter.
pub(super) fn canonical(value: &str) -> Cow<'_, str> {
    if is_address(value) {
        Cow::Owned(value.to_ascii_lowercase())
    } else {
        Cow::Borrowed(value)
    }
}

pub(super) fn is_address(value: &str) -> bool {
    value
        .split_once('@')
        .is_some_and(|(_, domain)| domain.contains('.'))
        && !value.contains(['/', ' '])
}

pub(crate) fn is_number(value: &str) -> bool {
    value
        .bytes()
        .all(|byte| byte.is_ascii_digit() || matches!(byte, b'.' | b'-'))
}

pub(super) fn is_short_number(value: &str) -> bool {
    is_number(value) && value.len() < LONG_NUMBER
}

/// Whether this part of `text` stands whole: nothing but punctuation lies between it and the gaps around it.
///
/// A short number must also be named as a thing, for which `kind` is one more word.
pub(super) fn stands_at(text: &str, place: Range<usize>, kind: Option<&str>) -> bool {
    let from = text.floor_char_boundary(place.start.saturating_sub(CONTEXT));
    let to = text.floor_char_boundary(place.end + CONTEXT);
    let before = &text[from..place.start];
    let after = &text[place.end..to];
    let value = &text[place];
    opens(before, value)
        && closes(after, value)
        && (!is_short_number(value) || names_a_thing(before, after, kind))
}

fn opens(before: &str, value: &str) -> bool {
    let lead = before.trim_end_matches(OPENERS);
    let has_opener = lead.len() < before.len();
    // An apostrophe inside a word, as in o'brien@example.com, opens nothing.
    match lead.chars().next_back() {
        None => true,
        Some(',' | ';') => has_opener || !value.starts_with(|c: char| c.is_ascii_digit()),
        Some(':' | '=') => has_opener || is_address(value) && !ends_in_a_url(lead),
        Some(last) if is_unspaced(last) => has_opener || starts_after_unspaced(lead, value),
        Some(last) => is_gap(last) || before[lead.len()..].starts_with(['(', '[', '<']),
    }
}

fn ends_in_a_url(text: &str) -> bool {
    let text = text.as_bytes();
    let word = memchr::memrchr2(b' ', b'\n', text).map_or(text, |space| &text[space..]);
    memchr::memmem::find(word, b"://").is_some()
}

/// A change of script starts a value, unless the letters before it are the name of a folder or a host.
fn starts_after_unspaced(lead: &str, value: &str) -> bool {
    let starts_plainly =
        value.starts_with(|c: char| c.is_ascii_alphanumeric() || "/~+".contains(c));
    starts_plainly
        && !lead
            .trim_end_matches(is_unspaced)
            .ends_with(['/', '\\', '@'])
}

fn closes(after: &str, value: &str) -> bool {
    let rest = after.trim_start_matches(CLOSERS);
    let gap = &after[..after.len() - rest.len()];
    // A quote and a comma part the items of JSON, and a comma alone those of a list of addresses.
    let is_listed =
        gap.contains([',', ';']) && (gap.len() > 1 || is_address(value)) && !gap.starts_with('.');
    match rest.chars().next() {
        _ if is_listed => true,
        None => true,
        Some(next) if is_unspaced(next) && gap.is_empty() => ends_before_unspaced(rest, value),
        Some(next) if is_unspaced(next) => gap != ".",
        Some(next) => is_gap(next),
    }
}

/// A change of script ends a value, unless an address, a path or a file's name goes on after those letters.
fn ends_before_unspaced(rest: &str, value: &str) -> bool {
    let mut beyond = rest.trim_start_matches(is_unspaced).chars();
    let goes_on = match beyond.next() {
        Some('@') => true,
        Some('/' | '\\') => value.contains(['/', '\\']),
        Some('.') => beyond.next().is_some_and(|c| c.is_ascii_alphanumeric()),
        _ => false,
    };
    value.ends_with(|c: char| c.is_ascii_alphanumeric()) && !goes_on
}

/// Whether a short number is quoted, is the whole text, or follows a word such as "id" or the name of its kind.
fn names_a_thing(before: &str, after: &str, kind: Option<&str>) -> bool {
    if before.ends_with(QUOTES) {
        return true;
    }
    let is_filler = |word: &&str| matches!(*word, "and" | "or" | "is") || is_number(word);
    let earlier = before.rsplit(is_gap).filter(|word| !word.is_empty());
    let lead = earlier
        .take(32)
        .map(trim_punctuation)
        .find(|word| !is_filler(word));
    let Some(word) = lead.map(str::to_lowercase) else {
        return after.trim_end_matches(CLOSERS).trim().is_empty();
    };
    let last_piece = word.rsplit(is_unspaced).next().unwrap_or_default();
    NUMBER_WORDS.contains(&last_piece) || kind.is_some_and(|kind| is_word_for(&word, kind))
}

/// People say "event 5" of a `calendar_event`, and "files 12 and 13".
fn is_word_for(word: &str, kind: &str) -> bool {
    let noun = kind.rsplit(['_', '-', ' ']).next().unwrap_or(kind);
    word == kind
        || word == noun
        || word.strip_suffix('s') == Some(noun)
        || noun.starts_with(is_unspaced) && word.ends_with(noun)
}
