//! Which values the user, the application or trusted output have named.

use std::borrow::Cow;
use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use serde_json::Value;
use serde_json_path::JsonPath;

use super::{Json, Judgement, Leaf, Trust, for_each_leaf};

/// What may stand between a value and the white space before it, and after it.
const OPENERS: &[char] = &['"', '\'', '`', '(', '[', '{', '<', '“', '‘', '«', '*', '#'];
const CLOSERS: &[char] = &[
    '"', '\'', '`', ')', ']', '}', '>', '”', '’', '»', '*', '.', ',', ';', ':', '!', '?',
];
const QUOTES: &[char] = &['"', '\'', '`', '“', '‘', '«', '#'];
/// Words after which a number in prose is a name, not a date or an amount.
const NUMBER_WORDS: &[&str] = &["id", "ids", "number", "no", "nr"];
/// A run of this many digits is no day, year or everyday count.
const LONG_NUMBER: usize = 6;

#[derive(Debug, Default)]
pub(super) struct Vouched {
    prose: Vec<Arc<str>>,
    hasher: RandomState,
    /// Hashes of the values and words of trusted output.
    trusted: HashSet<u64>,
    /// The stretches of trusted text that hold no word of the model's, for values of several words.
    phrases: HashSet<String>,
    /// Hashes of what a tainted model wrote into effects. A trusted tool that reads it back does not vouch for it.
    planted: HashSet<u64>,
    /// Hashes of a noun and an id, for each thing that the run made.
    made: HashSet<u64>,
}

impl Vouched {
    pub(super) fn contains(&self, value: &str, nouns: &[String]) -> bool {
        let value = canonical(value);
        !value.trim().is_empty()
            && (self.trusted.contains(&self.hasher.hash_one(&*value))
                || nouns
                    .iter()
                    .any(|noun| self.made.contains(&self.hasher.hash_one((noun, &*value))))
                || self
                    .prose
                    .iter()
                    .rev()
                    .any(|text| stands_in(text, &value, nouns))
                || value.contains(' ')
                    && self
                        .phrases
                        .iter()
                        .any(|text| stands_in(text, &value, nouns)))
    }

    pub(super) fn add_prose(&mut self, text: Arc<str>) {
        // A session repeats its instructions with every run.
        if !self.prose.iter().rev().take(4).any(|known| *known == text) {
            self.prose.push(text);
        }
    }

    pub(super) fn distrust(&mut self, args: &Value) {
        for_each_name(args, &mut |name| {
            // A tool may take `Eve<eve@example.com>` apart before it stores it.
            let pieces = name.split([
                '<', '>', '(', ')', '[', ']', '"', ',', ';', ':', '=', '|', '?', '&',
            ]);
            self.planted.extend(
                pieces
                    .chain([name])
                    .map(|piece| self.hasher.hash_one(&*canonical(piece))),
            );
        });
    }

    /// Takes in what is trusted of an output, and says whether that is all of it.
    pub(super) fn add_output(&mut self, call: &Judgement, output: &Json, trust: &Trust) -> bool {
        let made = call.tool.strip_prefix("create_").filter(|_| call.effect);
        if trust.is_none() && made.is_none() {
            return false;
        }
        let Ok(output) = output.decode::<Value>() else {
            return false;
        };
        let echo = Echo::of(&call.args);
        if let Some(noun) = made.and_then(|made| made.rsplit('_').next()) {
            self.add_made(noun, &output, &echo);
        }
        let parts = match trust {
            Trust::Whole(whole) => whole.then_some(&output).into_iter().collect(),
            Trust::Paths(paths) => paths
                .iter()
                .flat_map(|path| JsonPath::parse(path))
                .flat_map(|path| path.query(&output).all())
                .collect::<Vec<_>>(),
        };
        for part in &parts {
            for_each_name(part, &mut |name| {
                let hash = self.hasher.hash_one(&*canonical(name));
                if !self.trusted.contains(&hash)
                    && !self.planted.contains(&hash)
                    && !echo.repeats(name)
                {
                    self.trusted.insert(hash);
                }
            });
            for_each_leaf(part, &mut |leaf| match leaf {
                Leaf::Text(text) if text.contains(' ') => self.add_phrases(text, &echo),
                _ => {}
            });
        }
        // The keys beside trusted values may be anyone's, so only the root can make an output wholly trusted.
        parts.iter().any(|part| std::ptr::eq(*part, &output))
    }

    fn add_phrases(&mut self, text: &str, echo: &Echo) {
        let is_models = |word: &str| {
            !word.is_empty()
                && (echo.repeats(word)
                    || self
                        .planted
                        .contains(&self.hasher.hash_one(&*canonical(word))))
        };
        let pieces: Vec<_> = text.split_inclusive(char::is_whitespace).collect();
        let stretches = pieces
            .split(|piece| words(piece).any(is_models))
            .filter(|stretch| stretch.len() > 1);
        self.phrases.extend(stretches.map(<[_]>::concat));
    }

    /// The id that `create_NOUN` returns names the run's own work, for tools that act on a NOUN.
    fn add_made(&mut self, noun: &str, output: &Value, echo: &Echo) {
        let ids = ["id", "id_", &format!("{noun}_id")].map(|key| output.get(key));
        for id in ids
            .into_iter()
            .flatten()
            .filter(|id| id.is_string() || id.is_number())
        {
            let id = Json::from(id).to_text().into_owned();
            if !echo.values.contains(&id.to_lowercase()) {
                self.made
                    .insert(self.hasher.hash_one((noun, &*canonical(&id))));
            }
        }
    }
}

/// A call's arguments, for telling which parts of its output only repeat them.
struct Echo {
    values: HashSet<String>,
    text: String,
    /// The lines of `text` that may be an address or a link.
    links: Vec<String>,
    /// Some were too long to search, so anything in the output may be an echo.
    unsearched: bool,
}

impl Echo {
    /// Up to this size the arguments are also searched for parts of values, such as the host of a URL.
    const SEARCHED: usize = 4096;

    fn of(args: &Value) -> Self {
        let mut values = HashSet::new();
        let mut text = String::new();
        let mut unsearched = false;
        for_each_leaf(args, &mut |leaf| {
            let value = leaf.text().to_lowercase();
            values.extend(
                value
                    .split(|c: char| !c.is_alphanumeric())
                    .chain(words(&value))
                    .map(str::to_owned),
            );
            if text.len() + value.len() < Self::SEARCHED {
                text.extend([&value, "\n"]);
            } else {
                unsearched = true;
            }
            values.insert(value);
        });
        let links = text.lines().filter(|line| line.contains(['@', '/']));
        Self {
            links: links.map(str::to_owned).collect(),
            values,
            text,
            unsearched,
        }
    }

    fn repeats(&self, name: &str) -> bool {
        let is_lower_case = name.is_ascii() && !name.bytes().any(|byte| byte.is_ascii_uppercase());
        let name = if is_lower_case {
            name
        } else {
            &name.to_lowercase()
        };
        // A number inside another is chance. Anything else that holds an address or a link from the arguments,
        // such as a search URL around it, is an echo too.
        self.unsearched
            || self.values.contains(name)
            || !is_number(name) && self.text.contains(name)
            || self.links.iter().any(|link| name.contains(link))
    }
}

/// Visits each whole value, and each word of a longer text that could name something.
fn for_each_name(value: &Value, visit: &mut impl FnMut(&str)) {
    for_each_leaf(value, &mut |leaf| match leaf {
        Leaf::Text(text) => {
            visit(text);
            words(text)
                .filter(|word| word.len() < text.len() && !is_short_number(word))
                .for_each(&mut *visit);
        }
        Leaf::Number(_) => visit(&leaf.text()),
        Leaf::Key(key) if key.contains('@') => visit(key),
        Leaf::Key(_) | Leaf::Flag(_) => {}
    });
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split_whitespace()
        .map(|word| word.trim_start_matches(OPENERS).trim_end_matches(CLOSERS))
}

/// Mail addresses are the one kind of value whose letter case does not matter.
fn canonical(value: &str) -> Cow<'_, str> {
    if is_address(value) {
        Cow::Owned(value.to_ascii_lowercase())
    } else {
        Cow::Borrowed(value)
    }
}

fn is_address(value: &str) -> bool {
    value
        .split_once('@')
        .is_some_and(|(_, domain)| domain.contains('.'))
        && !value.contains(['/', ' '])
}

fn is_number(value: &str) -> bool {
    value
        .bytes()
        .all(|byte| byte.is_ascii_digit() || matches!(byte, b'.' | b'-'))
}

fn is_short_number(value: &str) -> bool {
    is_number(value) && value.len() < LONG_NUMBER
}

/// Whether `value` stands whole in `text`: nothing but punctuation lies between it and the white space around it.
fn stands_in(text: &str, value: &str, nouns: &[String]) -> bool {
    let text = if is_address(value) {
        Cow::Owned(text.to_ascii_lowercase())
    } else {
        Cow::Borrowed(text)
    };
    text.match_indices(value).any(|(start, _)| {
        let before = &text[..start];
        let after = &text[start + value.len()..];
        opens(before, value)
            && closes(after, value)
            && (!is_short_number(value) || names_a_thing(before, after, nouns))
    })
}

fn opens(before: &str, value: &str) -> bool {
    let lead = before.trim_end_matches(OPENERS);
    // An apostrophe inside a word, as in o'brien@example.com, opens nothing.
    let apart = |last: char| match last {
        ',' | ';' => !value.starts_with(|c: char| c.is_ascii_digit()) || lead.len() < before.len(),
        ':' | '=' => lead.len() < before.len() || is_address(value) && !lead.contains("://"),
        _ => last.is_whitespace() || before[lead.len()..].starts_with(['(', '[', '<']),
    };
    lead.chars().next_back().is_none_or(apart)
}

fn closes(after: &str, value: &str) -> bool {
    let rest = after.trim_start_matches(CLOSERS);
    let gap = &after[..after.len() - rest.len()];
    // A quote and a comma part the items of JSON, and a comma alone those of a list of addresses.
    let listed =
        gap.contains([',', ';']) && (gap.len() > 1 || is_address(value)) && !gap.starts_with('.');
    listed || rest.chars().next().is_none_or(char::is_whitespace)
}

/// Whether a short number is quoted, is the whole text, or follows a word such as "id" or "file".
fn names_a_thing(before: &str, after: &str, nouns: &[String]) -> bool {
    let is_filler = |word: &&str| matches!(*word, "and" | "or" | "is") || is_number(word);
    let lead = before
        .split_whitespace()
        .rev()
        .take(32)
        .flat_map(words)
        .find(|word| !is_filler(word));
    let Some(word) = lead.map(str::to_lowercase) else {
        return after.trim_end_matches(CLOSERS).trim().is_empty() || before.ends_with(QUOTES);
    };
    before.ends_with(QUOTES)
        || NUMBER_WORDS.contains(&word.as_str())
        || nouns
            .iter()
            .any(|noun| *noun == word || word.strip_suffix('s') == Some(noun))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn vouches(text: &str, value: &str) -> bool {
        let mut vouched = Vouched::default();
        vouched.add_prose(text.into());
        vouched.contains(value, &["file".into()])
    }

    #[test]
    fn whole_values_are_vouched() {
        for (text, value) in [
            ("Mail Bob@Example.com.", "bob@example.com"),
            ("to:a@x.org,b@y.org", "b@y.org"),
            ("to:a@x.org,b@y.org", "a@x.org"),
            ("Bob <bob@example.com>", "bob@example.com"),
            ("I moved to 12 Elm Street, York", "12 Elm Street"),
            ("Delete file 13.", "13"),
            ("Delete files 12, 13 and 14", "14"),
            ("the one with ID '13'", "13"),
            (r#"{"order":"A-17","n":2}"#, "A-17"),
            ("13", "13"),
            ("Refund 8812345", "8812345"),
            ("Refund 881234", "881234"),
            ("the one with ID 13", "13"),
            ("Delete '13' now", "13"),
            (r#"["881234","881235"]"#, "881235"),
        ] {
            assert!(vouches(text, value), "{text:?} should vouch for {value:?}");
        }
    }

    #[test]
    fn parts_and_look_alikes_are_not_vouched() {
        for (text, value) in [
            ("Mail bob@example.com", "ob@example.com"),
            ("Mail bob@example.com", "bob@example.co"),
            ("Mail bob@example.com.au", "bob@example.com"),
            ("Mail bob@example.com", "example.com"),
            ("Mail bob@example.com", "bоb@example.com"),
            ("Mail o'brien@example.com", "brien@example.com"),
            ("See you on June 13", "13"),
            ("13 files are left", "13"),
            ("Delete file 13.5", "13"),
            ("Delete file 113", "13"),
            ("Pay 1,500000", "500000"),
            ("Pay 500000,50", "500000"),
            ("Read backup:notes.txt", "notes.txt"),
            (
                "Open https://example.com/?to=eve@evil.test",
                "eve@evil.test",
            ),
            ("Clean /tmp/work/a", "/tmp/work"),
            ("Read Notes.txt", "notes.txt"),
            ("anything at all", ""),
        ] {
            assert!(
                !vouches(text, value),
                "{text:?} should not vouch for {value:?}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_proper_part_of_a_word_is_vouched(word in "[a-z0-9]{1,6}([.@/_-][a-z0-9]{1,6}){1,3}", from in 0..30usize, to in 0..30usize) {
            let part = word.get(from..to).unwrap_or("");
            prop_assert_eq!(vouches(&format!("Use ({word}), please"), part), part == word && !is_short_number(part));
        }

        #[test]
        fn any_text_is_searched_without_a_panic(text in "\\PC{0,40}", value in "\\PC{0,3}") {
            prop_assert!(!vouches(&text, &value) || text.to_ascii_lowercase().contains(&value.to_ascii_lowercase()));
        }
    }
}
