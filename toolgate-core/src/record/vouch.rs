//! Which values the user, the application or trusted output have named, and which things the run has made or found.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;
use serde_json_path::JsonPath;

use super::links::named_sites;
use super::marks::values_at;
use super::texts::Texts;
use super::words::{canonical, for_each_word, is_number, is_short_number, is_unspaced, words};
use super::{CallId, Json, Judgement, Leaf, Trust, for_each_leaf};

/// What a destination takes, by its marks.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Takes<'a> {
    /// The kind of thing. Without one it takes any value.
    pub(crate) kind: Option<&'a str>,
    /// A thing that the run found will do.
    pub(crate) found: bool,
}

/// How a run came by a thing.
#[derive(Clone, Copy, Hash)]
enum Origin {
    Made,
    Found,
}

#[derive(Debug, Default)]
pub(super) struct Vouched {
    pub(super) input: Texts,
    pub(super) instructions: Texts,
    hasher: RandomState,
    /// Hashes of the values and words of trusted output.
    trusted: HashSet<u64>,
    /// The stretches of trusted text that hold no word of the model's, for values of several words, and their hashes.
    phrases: Texts,
    known_phrases: HashSet<u64>,
    /// Hashes of what a tainted model wrote into effects. A trusted tool that reads it back does not vouch for it.
    planted: HashSet<u64>,
    /// Hashes of an origin, a kind and an id, for each thing that the run made or found.
    things: HashSet<u64>,
    /// The calls under way whose query no third party has chosen.
    look_ups: HashSet<CallId>,
    sites: Mutex<Sites>,
}

/// The sites that the user named. They are taken from the input when they are first asked for.
#[derive(Debug, Default)]
struct Sites {
    texts: usize,
    named: HashSet<String>,
}

impl Vouched {
    pub(super) fn contains(&self, value: &str, takes: Takes<'_>) -> bool {
        if value.trim().is_empty() {
            return false;
        }
        let is_trusted = || {
            self.trusted
                .contains(&self.hasher.hash_one(&*canonical(value)))
        };
        let is_thing = |origin, kind| self.things.contains(&self.thing(origin, kind, value));
        let is_known = match takes.kind {
            None => is_trusted(),
            Some(kind) if is_thing(Origin::Made, kind) => true,
            // An id in trusted output is as good as one that was found. A number there may be a balance, or any thing's.
            Some(kind) => {
                takes.found && (is_thing(Origin::Found, kind) || !is_number(value) && is_trusted())
            }
        };
        is_known
            || self.input.hold(value, takes.kind)
            || self.instructions.hold(value, takes.kind)
            || takes.kind.is_none() && value.contains(' ') && self.phrases.hold(value, None)
    }

    fn thing(&self, origin: Origin, kind: &str, id: &str) -> u64 {
        self.hasher.hash_one((origin, kind, &*canonical(id)))
    }

    pub(super) fn is_named_site(&self, site: &str) -> bool {
        let mut sites = self.sites.lock();
        let texts = self.input.all();
        for text in &texts[sites.texts..] {
            sites.named.extend(named_sites(text));
        }
        sites.texts = texts.len();
        sites.named.contains(site)
    }

    pub(super) fn given_texts(&self) -> [&[Arc<str>]; 2] {
        [self.input.all(), self.instructions.all()]
    }

    /// Notes whether what a call finds will count. A look-up without a query lists everything, and chooses nothing.
    pub(super) fn begin_look_up(&mut self, call: &Judgement, query: &[String], is_tainted: bool) {
        let mut has_value = false;
        let mut is_vouched = true;
        for name in query {
            for_each_leaf(&call.args[name.as_str()], &mut |leaf| match leaf {
                Leaf::Key(_) => {}
                Leaf::Text(text) if text.trim().is_empty() => {}
                _ => {
                    has_value |= !matches!(leaf, Leaf::Flag(_));
                    is_vouched &= !is_tainted || self.contains(&leaf.text(), Takes::default());
                }
            });
        }
        if has_value && is_vouched {
            self.look_ups.insert(call.call);
        } else {
            self.look_ups.remove(&call.call);
        }
    }

    /// Takes in the things that a call made or found.
    pub(super) fn add_things(&mut self, call: &Judgement, output: &Json, is_tainted: bool) {
        let Some(marks) = &call.marks else { return };
        let is_look_up = self.look_ups.remove(&call.call);
        if marks.creates.is_empty() && !is_look_up {
            return;
        }
        let Ok(output) = output.decode::<Value>() else {
            return;
        };
        // An id that a tainted model chose may be that of a thing which was there before.
        let mut chosen = HashSet::new();
        if is_tainted {
            for_each_leaf(&call.args, &mut |leaf| {
                chosen.insert(leaf.text().to_lowercase());
            });
        }
        for (kind, id) in ids(&output, &marks.creates) {
            if !chosen.contains(&id.to_lowercase()) {
                self.things.insert(self.thing(Origin::Made, kind, &id));
            }
        }
        if is_look_up {
            for (kind, id) in ids(&output, &marks.finds) {
                self.things.insert(self.thing(Origin::Found, kind, &id));
            }
        }
    }

    pub(super) fn distrust(&mut self, args: &Value) {
        for_each_name(args, &mut |name| {
            // A tool may take `Eve<eve@example.com>` apart before it stores it.
            let pieces = name.split(|c| {
                matches!(
                    c,
                    '<' | '>'
                        | '('
                        | ')'
                        | '['
                        | ']'
                        | '"'
                        | ','
                        | ';'
                        | ':'
                        | '='
                        | '|'
                        | '?'
                        | '&'
                ) || is_unspaced(c)
            });
            self.planted.extend(
                pieces
                    .chain([name])
                    .map(|piece| self.hasher.hash_one(&*canonical(piece))),
            );
        });
    }

    /// Takes in what is trusted of an output, and says whether that is all of it.
    pub(super) fn add_output(&mut self, call: &Judgement, output: &Json, trust: &Trust) -> bool {
        if trust.is_none() {
            return false;
        }
        let Ok(output) = output.decode::<Value>() else {
            return false;
        };
        let echo = Echo::of(&call.args);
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
        let stretches: Vec<_> = stretches.map(<[_]>::concat).collect();
        for phrase in stretches {
            if self.known_phrases.insert(self.hasher.hash_one(&phrase)) {
                self.phrases.add(phrase.into());
            }
        }
    }
}

/// Each id in an output, with its kind.
fn ids<'a>(
    output: &'a Value,
    paths: &'a BTreeMap<String, String>,
) -> impl Iterator<Item = (&'a str, String)> {
    paths.iter().flat_map(|(kind, path)| {
        let ids = values_at(output, path).into_iter();
        ids.map(move |id| (kind.as_str(), id))
    })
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
            for_each_word(text, &mut |word| {
                if word.len() < text.len() && !is_short_number(word) {
                    visit(word);
                }
            });
        }
        Leaf::Number(_) => visit(&leaf.text()),
        Leaf::Key(key) if key.contains('@') => visit(key),
        Leaf::Key(_) | Leaf::Flag(_) => {}
    });
}
