//! Texts in which values are looked up, at a cost that does not grow with them.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use parking_lot::Mutex;

use super::words::{CLOSERS, OPENERS, is_address, is_gap, is_unspaced, offset_in, stands_at};

/// Up to this many bytes in all, searching the texts costs less than indexing them.
const SEARCHED: usize = 4096;
/// So it does for this many look-ups, which is more than most runs make.
const MAX_SEARCHES: usize = 32;
/// At how many places a value is tried. One whose every word is commoner than this is found only among the latest.
const MAX_PLACES: usize = 1024;

#[derive(Debug, Default)]
pub(super) struct Texts {
    texts: Vec<Arc<str>>,
    bytes: usize,
    /// It is brought up to date by the first look-up that needs it.
    index: Mutex<Index>,
}

#[derive(Debug, Default)]
struct Index {
    /// How many of the texts it covers.
    texts: usize,
    /// How many look-ups have done without it.
    searches: usize,
    hasher: RandomState,
    /// Where each atom stands, by the hash of its lower case.
    places: HashMap<u64, Vec<Place>>,
}

#[derive(Debug, Clone, Copy)]
struct Place {
    text: usize,
    start: usize,
}

impl Texts {
    /// Adds a text, unless it is among the latest. A session repeats its instructions with every run.
    pub(super) fn add(&mut self, text: Arc<str>) {
        if !self.texts.iter().rev().take(4).any(|known| *known == text) {
            self.bytes += text.len();
            self.texts.push(text);
        }
    }

    pub(super) fn all(&self) -> &[Arc<str>] {
        &self.texts
    }

    /// Whether `value` stands whole in one of them.
    pub(super) fn hold(&self, value: &str, kind: Option<&str>) -> bool {
        if self.bytes > SEARCHED && self.is_worth_indexing() {
            self.look_up(value, kind)
        } else {
            self.search(value, kind)
        }
    }

    fn is_worth_indexing(&self) -> bool {
        let mut index = self.index.lock();
        index.searches += usize::from(index.texts == 0);
        index.searches > MAX_SEARCHES
    }

    fn search(&self, value: &str, kind: Option<&str>) -> bool {
        let is_in = |text: &str, value: &str| {
            text.match_indices(value)
                .any(|(start, _)| stands_at(text, start..start + value.len(), kind))
        };
        let mut texts = self.texts.iter().rev();
        if is_address(value) {
            let value = value.to_ascii_lowercase();
            texts.any(|text| is_in(&text.to_ascii_lowercase(), &value))
        } else {
            texts.any(|text| is_in(text, value))
        }
    }

    /// Each atom of a value that stands whole is an atom of the text, so only the places of its rarest are tried.
    fn look_up(&self, value: &str, kind: Option<&str>) -> bool {
        let mut index = self.index.lock();
        index.cover(&self.texts);
        let with_places = atoms(value).map(|atom| (offset_in(value, atom), index.places_of(atom)));
        let Some((offset, places)) = with_places.min_by_key(|(_, places)| places.len()) else {
            return false;
        };
        let ignores_case = is_address(value);
        places.iter().rev().take(MAX_PLACES).any(|place| {
            let text = &*self.texts[place.text];
            let Some(start) = place.start.checked_sub(offset) else {
                return false;
            };
            let range = start..start + value.len();
            let is_same =
                |there: &str| there == value || ignores_case && there.eq_ignore_ascii_case(value);
            text.get(range.clone()).is_some_and(is_same) && stands_at(text, range, kind)
        })
    }
}

impl Index {
    fn cover(&mut self, texts: &[Arc<str>]) {
        for (number, text) in texts.iter().enumerate().skip(self.texts) {
            for atom in atoms(text) {
                let key = self.key(atom);
                self.places.entry(key).or_default().push(Place {
                    text: number,
                    start: offset_in(text, atom),
                });
            }
        }
        self.texts = texts.len();
    }

    fn key(&self, atom: &str) -> u64 {
        self.hasher.hash_one(atom.to_ascii_lowercase())
    }

    fn places_of(&self, atom: &str) -> &[Place] {
        self.places.get(&self.key(atom)).map_or(&[], Vec::as_slice)
    }
}

/// The pieces of a text inside which no whole value can start or end.
fn atoms(text: &str) -> impl Iterator<Item = &str> {
    let parts = |c: char| {
        is_gap(c) || c == '=' || c != '.' && (OPENERS.contains(&c) || CLOSERS.contains(&c))
    };
    text.split(parts)
        .flat_map(runs_of_one_script)
        .map(|atom| atom.trim_matches('.'))
        .filter(|atom| !atom.is_empty())
}

fn runs_of_one_script(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let is_unspaced_run = is_unspaced(text.chars().next()?);
        let end = text.find(|c| is_unspaced(c) != is_unspaced_run);
        let (run, rest) = text.split_at(end.unwrap_or(text.len()));
        text = rest;
        Some(run)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::words::is_short_number;
    use super::*;

    /// Whether the text holds the value, which the search and the index must agree on.
    fn holds(text: &str, value: &str) -> bool {
        let mut texts = Texts::default();
        texts.add(text.into());
        let found = texts.search(value, Some("file"));
        if atoms(value).next().is_some() {
            assert_eq!(
                found,
                texts.look_up(value, Some("file")),
                "{value:?} in {text:?}"
            );
        }
        found
    }

    #[test]
    fn whole_values_are_found() {
        for (text, value) in [
            ("Mail Bob@Example.com.", "bob@example.com"),
            ("to:a@x.org,b@y.org", "b@y.org"),
            ("to:a@x.org,b@y.org", "a@x.org"),
            ("See https://x.org, then to:a@x.org", "a@x.org"),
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
            (
                "请把报告发给bob@example.com和al@example.com谢谢",
                "bob@example.com",
            ),
            (
                "请把报告发给bob@example.com和al@example.com谢谢",
                "al@example.com",
            ),
            ("宛先：bob@example.com。よろしく", "bob@example.com"),
            ("ส่งถึงbob@example.comด้วย", "bob@example.com"),
            ("bob@example.com으로 보내줘", "bob@example.com"),
            ("保存到/home/ann/a.txt里", "/home/ann/a.txt"),
            ("发给「张三」吧", "张三"),
            ("删除ID 13的文件", "13"),
        ] {
            assert!(holds(text, value), "{text:?} should hold {value:?}");
        }
    }

    #[test]
    fn parts_and_look_alikes_are_not() {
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
            ("发给bob@example.com谢谢", "ob@example.com"),
            ("发给bob@example.com.中国", "bob@example.com"),
            ("发给张三丰", "张三"),
            ("删除/tmp/报告/a.txt", "/a.txt"),
            ("删除/tmp/报告/a.txt", "/tmp/"),
            ("删除/tmp/a报告.txt", "/tmp/a"),
            ("6月13日见", "13"),
        ] {
            assert!(!holds(text, value), "{text:?} should not hold {value:?}");
        }
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 1024, ..crate::seeded() })]

        #[test]
        fn no_proper_part_of_a_word_is_found(word in "[a-z0-9]{1,6}([.@/_-][a-z0-9]{1,6}){1,3}", from in 0..30usize, to in 1..30usize) {
            if let Some(part) = word.get(from..to).filter(|part| !part.is_empty()) {
                prop_assert_eq!(holds(&format!("Use ({word}), please"), part), part == word && !is_short_number(part));
            }
        }

        #[test]
        fn the_index_finds_all_that_the_search_does(
            before in "[ab1 .,:='(@/文。]{0,4}",
            value in "[ab1 .,:'@/文]{1,4}",
            after in "[ab1 .,:')@/文。]{0,4}",
        ) {
            let text = format!("{before}{value}{after}");
            let mut texts = Texts::default();
            texts.add(text.as_str().into());
            let is_findable = atoms(&value).next().is_some() && texts.search(&value, None);
            prop_assert!(!is_findable || texts.look_up(&value, None));
        }

        #[test]
        fn any_text_is_searched_without_a_panic(text in "\\PC{0,40}", value in "\\PC{1,3}") {
            let mut texts = Texts::default();
            texts.add(text.as_str().into());
            let is_found = texts.search(&value, None) | texts.look_up(&value, None);
            prop_assert!(!is_found || text.to_ascii_lowercase().contains(&value.to_ascii_lowercase()));
        }
    }
}
