//! Which values have stood whole in the input or in a tool's output, trusted or not.
//!
//! Such a value holds nothing that the model put into it. What a tool only gives back of the model's own writing does
//! not count. Most runs never ask, so outputs are only held on to, and the first question indexes them.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::ops::Bound::{Included, Unbounded};
use std::sync::Arc;

use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::links::{address_length, strip_web_scheme};
use super::texts::Texts;
use super::words::canonical;
use super::words::{CLOSERS, OPENERS, is_gap, is_unspaced};
use super::{Json, Judgement, ToolUse, for_each_leaf};

/// A run that keeps no conversation holds on to this many bytes of its latest calls, about what a model can.
const WINDOW: usize = 4 << 20;
/// What a call takes up beside its arguments and its output.
const OVERHEAD: usize = 512;
/// How many made-up links of one call its output is searched for. With more, none of the output counts.
const MAX_LINKS: usize = 64;
/// By how many of its first letters and digits an address is known again after a tool has cut it short.
const MAX_START: usize = 128;

#[derive(Debug, Default)]
pub(super) struct Seen {
    steps: VecDeque<Step>,
    /// How many steps have left the window. Steps are numbered from the first of all.
    dropped: u64,
    bytes: usize,
    index: Mutex<Index>,
}

#[derive(Debug)]
struct Step {
    /// `None` for a result that the application put into the input.
    call: Option<Arc<Judgement>>,
    /// `None` for an effect that a tainted model asked for, which may have stored its arguments.
    output: Option<Json>,
    was_tainted: bool,
    bytes: usize,
}

#[derive(Debug, Default)]
struct Index {
    /// The number of the first step that it does not cover.
    next: u64,
    hasher: RandomState,
    values: HashMap<u64, Sighting>,
    /// How many values it had when those outside the window were last taken out.
    size_when_swept: usize,
    /// What a tainted model wrote into effects, by [`skeleton`].
    planted: HashSet<u64>,
    /// The addresses among those that it made up.
    planted_addresses: Starts,
    /// The texts of each output that a value of several words was looked for in, by the number of its step.
    phrases: HashMap<u64, Texts>,
    /// How many texts of the input and of the instructions it covers, and their values.
    texts: [usize; 2],
    given: HashSet<u64>,
}

/// The starts of [`skeleton`]s.
#[derive(Debug, Default)]
struct Starts(BTreeSet<String>);

impl Starts {
    fn add(&mut self, bones: &str) {
        self.0.insert(start_of(bones).to_owned());
    }

    /// Whether one of them could have been cut down to this.
    fn has(&self, bones: &str) -> bool {
        let start = start_of(bones);
        let mut from_there = self.0.range::<str, _>((Included(start), Unbounded));
        from_there
            .next()
            .is_some_and(|next| next.starts_with(start))
    }
}

fn start_of(bones: &str) -> &str {
    &bones[..bones.floor_char_boundary(MAX_START)]
}

#[derive(Debug)]
struct Sighting {
    first: Option<ToolUse>,
    latest_step: u64,
}

impl Seen {
    /// `size` is that of the call's arguments.
    pub(super) fn add_effect(&mut self, call: &Arc<Judgement>, size: usize) {
        self.push(Step {
            call: Some(call.clone()),
            output: None,
            was_tainted: true,
            bytes: OVERHEAD + size,
        });
    }

    pub(super) fn add_output(
        &mut self,
        call: Option<&Arc<Judgement>>,
        size: usize,
        output: &Json,
        was_tainted: bool,
    ) {
        self.push(Step {
            call: call.cloned(),
            output: Some(output.clone()),
            was_tainted,
            bytes: OVERHEAD + size + output.get().len(),
        });
    }

    fn push(&mut self, step: Step) {
        self.bytes += step.bytes;
        self.steps.push_back(step);
    }

    /// Forgets the outputs that have left the window. What the model planted is never forgotten.
    pub(super) fn trim(&mut self) {
        let index = self.index.get_mut();
        while self.bytes > WINDOW
            && self.steps.len() > 1
            && let Some(step) = self.steps.pop_front()
        {
            if index.next == self.dropped {
                index.next += 1;
                if let (Some(call), None) = (&step.call, &step.output) {
                    index.plant(call, self.dropped);
                }
            }
            index.phrases.remove(&self.dropped);
            self.bytes -= step.bytes;
            self.dropped += 1;
        }
    }

    /// Whether a value stood whole in an output, or in the `given` texts: those of the input and of the instructions.
    pub(super) fn contains(&self, value: &str, given: [&[Arc<str>]; 2]) -> bool {
        let mut index = self.index.lock();
        index.cover(self, given);
        index.given.contains(&index.key(value)) || self.find(&mut index, value).is_some()
    }

    /// The call in whose output a value first stood whole.
    pub(super) fn first_seen(&self, value: &str, given: [&[Arc<str>]; 2]) -> Option<ToolUse> {
        let mut index = self.index.lock();
        index.cover(self, given);
        self.find(&mut index, value)?.first
    }

    fn find(&self, index: &mut Index, value: &str) -> Option<Sighting> {
        if let Some(sighting) = index.sighting(value, self.dropped) {
            return Some(Sighting {
                first: sighting.first.clone(),
                latest_step: sighting.latest_step,
            });
        }
        // A value of several words is looked for in the last output that had them all.
        let words = value.contains(' ').then(|| value.split_whitespace())?;
        let mut latest_step = u64::MAX;
        for word in words {
            latest_step = latest_step.min(index.sighting(trim(word), self.dropped)?.latest_step);
        }
        let step = self
            .steps
            .get(usize::try_from(latest_step - self.dropped).ok()?)?;
        let output = step.output.as_ref()?;
        let texts = index.phrases.entry(latest_step);
        let is_there = texts.or_insert_with(|| texts_of(output)).hold(value, None);
        is_there.then(|| Sighting {
            first: step.call.as_deref().map(ToolUse::of),
            latest_step,
        })
    }
}

impl Index {
    /// A link is the same with either web scheme or none, with a last slash, and as HTML spells it.
    fn key(&self, value: &str) -> u64 {
        let value = strip_web_scheme(value).unwrap_or(value);
        let value = canonical(value.strip_suffix('/').unwrap_or(value));
        if value.contains("&amp;") {
            self.hasher.hash_one(value.replace("&amp;", "&"))
        } else {
            self.hasher.hash_one(&*value)
        }
    }

    fn sighting(&self, value: &str, first_step: u64) -> Option<&Sighting> {
        self.values
            .get(&self.key(value))
            .filter(|sighting| sighting.latest_step >= first_step)
    }

    fn cover(&mut self, seen: &Seen, given: [&[Arc<str>]; 2]) {
        for (which, texts) in given.into_iter().enumerate() {
            for text in &texts[self.texts[which]..] {
                for_each_value(text, &mut |value| {
                    self.given.insert(self.key(value));
                });
            }
            self.texts[which] = texts.len();
        }
        let covered = (self.next - seen.dropped) as usize;
        for step in seen.steps.range(covered..) {
            match (&step.call, &step.output) {
                (_, Some(output)) => self.read(step, output, seen.dropped),
                (Some(call), None) => self.plant(call, seen.dropped),
                (None, None) => {}
            }
            self.next += 1;
        }
        if seen.dropped > 0 && self.values.len() > 2 * self.size_when_swept {
            self.values
                .retain(|_, sighting| sighting.latest_step >= seen.dropped);
            self.size_when_swept = self.values.len();
        }
    }

    fn is_known(&self, value: &str, first_step: u64) -> bool {
        self.given.contains(&self.key(value)) || self.sighting(value, first_step).is_some()
    }

    fn plant(&mut self, call: &Judgement, first_step: u64) {
        for_each_value_in(&call.args, &mut |value| {
            let bones = skeleton(value);
            self.planted.insert(self.hasher.hash_one(&bones));
            if may_be_address(value) && !self.is_known(value, first_step) {
                self.planted_addresses.add(&bones);
            }
        });
    }

    fn read(&mut self, step: &Step, output: &Json, first_step: u64) {
        let Ok(output) = output.decode::<Value>() else {
            return;
        };
        let mut arguments = HashSet::new();
        let mut made_up_links = HashSet::new();
        let mut made_up_addresses = Starts::default();
        for_each_value_in(
            step.call.as_ref().map_or(&Value::Null, |call| &call.args),
            &mut |value| {
                let bones = skeleton(value);
                let is_link = carries_data(value);
                if step.was_tainted
                    && (is_link || may_be_address(value))
                    && !self.is_known(value, first_step)
                {
                    made_up_addresses.add(&bones);
                    made_up_links.extend(is_link.then(|| bones.clone()));
                }
                arguments.insert(bones);
            },
        );
        if made_up_links.len() > MAX_LINKS {
            return;
        }
        let source = step.call.as_deref().map(ToolUse::of);
        for_each_value_in(&output, &mut |value| {
            let key = self.key(value);
            // Most values come again and again, as the names of fields do.
            let known = self.values.get(&key);
            if known.is_some_and(|sighting| sighting.latest_step == self.next) {
                return;
            }
            let bones = skeleton(value);
            let is_models = arguments.contains(&bones)
                || self.planted.contains(&self.hasher.hash_one(&bones))
                || made_up_links.iter().any(|link| bones.contains(link));
            let is_cut_short = may_be_address(value)
                && (made_up_addresses.has(&bones) || self.planted_addresses.has(&bones));
            if is_models || is_cut_short {
                return;
            }
            let sighting = self.values.entry(key).or_insert_with(|| Sighting {
                first: source.clone(),
                latest_step: 0,
            });
            sighting.latest_step = self.next;
        });
    }
}

fn texts_of(output: &Json) -> Texts {
    let mut texts = Texts::default();
    if let Ok(output) = output.decode::<Value>() {
        for_each_leaf(&output, &mut |leaf| texts.add(leaf.text().into()));
    }
    texts
}

/// Whether it could be a link, a host or a mail address.
fn may_be_address(value: &str) -> bool {
    let has_name = value.contains(char::is_alphabetic) && value.contains(['.', ':']);
    has_name && !value.contains(char::is_whitespace)
}

/// Where the first `http://` or `https://` is, in any letter case.
fn find_web_scheme(text: &str) -> Option<std::ops::Range<usize>> {
    const MARK: &str = "://";
    let colons = text.match_indices(':').map(|(at, _)| at);
    colons
        .filter(|at| text[*at..].starts_with(MARK))
        .find_map(|at| {
            ["https", "http"].into_iter().find_map(|scheme| {
                let start = at.checked_sub(scheme.len())?;
                let is_there = text.get(start..at)?.eq_ignore_ascii_case(scheme);
                is_there.then_some(start..at + MARK.len())
            })
        })
}

fn without_scheme(value: &str) -> &str {
    match find_web_scheme(value) {
        Some(scheme) if scheme.start == 0 => &value[scheme.end..],
        _ => value,
    }
}

/// Whether it is a link with more than a host.
fn carries_data(value: &str) -> bool {
    without_scheme(value)
        .split_once(['/', '?', '#'])
        .is_some_and(|(host, rest)| host.contains(['.', ':']) && !rest.is_empty())
}

/// The letters and digits of a value, by which it is known again after a tool has escaped or tidied it.
fn skeleton(value: &str) -> String {
    let mut value = Cow::Borrowed(without_scheme(value));
    if value.contains('&') {
        value = value.replace("&amp;", "").into();
    }
    let mut bones = percent_decode_str(&value).decode_utf8_lossy().into_owned();
    bones.retain(char::is_alphanumeric);
    if bones.is_ascii() {
        bones.make_ascii_lowercase();
        return bones;
    }
    bones.chars().flat_map(char::to_lowercase).collect()
}

fn for_each_value_in(json: &Value, visit: &mut impl FnMut(&str)) {
    for_each_leaf(json, &mut |leaf| for_each_value(&leaf.text(), visit));
}

/// Visits a text and all that stands whole in it, be it prose, Markdown or HTML.
fn for_each_value(text: &str, visit: &mut impl FnMut(&str)) {
    let mut visit = |value: &str| {
        if !value.is_empty() {
            visit(value);
        }
    };
    visit(text);
    let is_markup = |c: char| is_gap(c) || "<>\"`|\\[]{}".contains(c);
    for word in text.split(is_markup).filter(|word| !word.is_empty()) {
        if word.len() == text.len() && word.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return;
        }
        visit(trim(word));
        match find_web_scheme(word) {
            Some(scheme) => for_each_link(&word[scheme.start..], &mut visit),
            None if word.contains([',', ';', '(', '=']) || !word.is_ascii() => {
                let parts = |c: char| ",;()=".contains(c) || is_unspaced(c);
                word.split(parts).map(trim).for_each(&mut visit);
            }
            None => {}
        }
    }
}

/// Visits the link that a word starts with, at each of the places where it may end.
fn for_each_link(word: &str, visit: &mut impl FnMut(&str)) {
    let link = &word[..address_length(word)];
    visit(link);
    visit(link.trim_end_matches(['.', ',', ';', ':', '!', '?', '*', '_', '\'']));
    if let Some(end) = link.find(|c| c == '\'' || is_unspaced(c)) {
        visit(&link[..end]);
    }
}

fn trim(word: &str) -> &str {
    word.trim_start_matches(OPENERS).trim_end_matches(CLOSERS)
}
