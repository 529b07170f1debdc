//! Makes the pictures and links that a model made up inert, since an address can carry data to whoever serves it.
//!
//! Renderers disagree on what is a picture, and on what is code. So nothing here parses Markdown: it looks for the few
//! characters that every form needs, wherever they stand, and takes the address out. Text may arrive in any pieces.

mod bare;
mod context;
mod json;
mod markup;
#[cfg(test)]
mod tests;

use toml::Spanned;

use self::bare::BareLinks;
use self::json::JsonStrings;
use self::markup::Markup;
use super::Rules;
use super::error::{PolicyError, Source};
use crate::record::History;
use crate::record::addresses::host;
use crate::record::links::strip_web_scheme;

/// An address of more bytes than this is never kept.
const MAX_ADDRESS: usize = 4096;
/// The most text that is held back to see how an address ends.
const MAX_HELD: usize = 2 * MAX_ADDRESS;

/// Says whether an address may stay.
type MayShow<'a> = &'a dyn Fn(&str) -> bool;

/// What is made inert.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reach {
    /// All that a renderer loads by itself.
    Pictures,
    /// That, and all that a reader could click.
    PicturesAndLinks,
}

impl Reach {
    /// For the model's next turn. `None` if it will have read nothing private, and nothing that a third party wrote.
    pub fn of(history: &History) -> Option<Self> {
        if history.limits_next_turn() {
            return Some(Self::PicturesAndLinks);
        }
        history.taints_next_turn().then_some(Self::Pictures)
    }
}

/// What a text is.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Form {
    /// Markdown, or anything that may be shown as that.
    Prose,
    /// JSON, whose strings are prose. If it turns out to be something else, it is prose from there on.
    Json,
}

/// A policy's `answer_hosts`.
#[derive(Debug, Default)]
pub(super) struct Hosts(Vec<String>);

impl Hosts {
    pub(super) fn read(
        source: &Source,
        written: Vec<Spanned<String>>,
    ) -> Result<Self, PolicyError> {
        let mut hosts = Vec::new();
        for entry in written {
            let text = entry.get_ref().trim();
            let name = text.strip_prefix("*.").unwrap_or(text);
            match host(name) {
                Ok(host) if !name.contains(['/', ':', '?', '#']) && name.len() < text.len() => {
                    hosts.push(format!(".{host}"))
                }
                Ok(host) if !name.contains(['/', ':', '?', '#']) => hosts.push(host),
                _ => {
                    let problem = "`answer_hosts` lists hosts alone, such as \"cdn.example.com\" or \"*.example.com\"";
                    return Err(source.error(entry.span().start, problem));
                }
            }
        }
        Ok(Self(hosts))
    }

    fn cover(&self, address: &str) -> bool {
        let authority =
            strip_web_scheme(address).and_then(|rest| rest.split(['/', '?', '#']).next());
        if self.0.is_empty() || authority.is_none_or(|authority| authority.contains('@')) {
            return false;
        }
        host(address).is_ok_and(|host| {
            let covers = |listed: &String| {
                *listed == host || listed.starts_with('.') && host.ends_with(listed)
            };
            self.0.iter().any(covers)
        })
    }
}

/// Whether the model's text may show an address: it stood whole in the input or an output, or all `rules` list its host.
pub fn may_show<'a>(
    address: &str,
    history: &History,
    mut rules: impl Iterator<Item = &'a Rules>,
) -> bool {
    history.saw(address.strip_prefix("mailto:").unwrap_or(address))
        || rules.all(|rules| rules.answer_hosts.cover(address))
}

/// Disarms the turns of one conversation, piece by piece.
#[derive(Debug)]
pub struct Disarmer {
    prose: Prose,
    json: Option<JsonStrings>,
    /// A stream's reader may join this turn's text to the last one's, and the two must not make an address together.
    needs_break: bool,
}

impl Disarmer {
    /// For a first turn.
    pub fn new(reach: Reach, form: Form) -> Self {
        Self {
            prose: Prose::new(reach),
            json: (form == Form::Json).then(JsonStrings::default),
            needs_break: false,
        }
    }

    /// For the turn that follows this one in the same stream.
    #[must_use]
    pub fn next_turn(self, reach: Reach, form: Form) -> Self {
        let mut next = Self::new(reach, form);
        next.needs_break = self.needs_break || self.prose.is_unsettled();
        next.prose.markup.follow(self.prose.markup);
        next
    }

    /// A whole text with its made-up addresses taken out, or `None` if it has none.
    pub fn whole(text: &str, reach: Reach, form: Form, may_show: MayShow<'_>) -> Option<String> {
        let may_have_pictures = memchr::memchr3(b']', b'<', b'\\', text.as_bytes()).is_some()
            || text.contains('@')
            || text.contains("[[");
        if reach == Reach::Pictures && !may_have_pictures {
            return None;
        }
        let mut disarmer = Self::new(reach, form);
        let mut shown = disarmer.push(text, may_show);
        shown += &disarmer.finish(may_show);
        disarmer.prose.has_changed().then_some(shown)
    }

    /// Takes a piece, and gives all that can be shown so far.
    pub fn push(&mut self, text: &str, may_show: MayShow<'_>) -> String {
        let mut shown = String::new();
        match &mut self.json {
            None => self.prose.push(text, End::More, may_show, &mut shown),
            Some(json) => {
                if let Some(rest) = json.push(text, &mut self.prose, may_show, &mut shown) {
                    self.json = None;
                    self.prose.push(&rest, End::More, may_show, &mut shown);
                }
            }
        }
        self.after_break(shown)
    }

    /// Ends the turn, and gives what was held back.
    pub fn finish(&mut self, may_show: MayShow<'_>) -> String {
        let mut shown = String::new();
        match self.json.take() {
            None => self.prose.push("", End::Last, may_show, &mut shown),
            Some(json) => json.finish(&mut self.prose, may_show, &mut shown),
        }
        self.after_break(shown)
    }

    fn after_break(&mut self, shown: String) -> String {
        if !shown.is_empty() && std::mem::take(&mut self.needs_break) {
            return format!("\n\n{shown}");
        }
        shown
    }
}

/// Whether more text may follow.
#[derive(Debug, Clone, Copy, PartialEq)]
enum End {
    More,
    Last,
}

/// The two passes over prose. The second reads what the first gives, so no change of the first can make a link.
#[derive(Debug)]
struct Prose {
    reach: Reach,
    markup: Markup,
    bare: BareLinks,
    changed_earlier: bool,
}

impl Prose {
    fn new(reach: Reach) -> Self {
        Self {
            reach,
            markup: Markup::new(reach),
            bare: BareLinks::default(),
            changed_earlier: false,
        }
    }

    fn push(&mut self, text: &str, end: End, may_show: MayShow<'_>, shown: &mut String) {
        if self.reach == Reach::Pictures {
            return self.markup.push(text, end, may_show, shown);
        }
        let mut between = String::new();
        self.markup.push(text, end, may_show, &mut between);
        self.bare.push(&between, end, may_show, shown);
    }

    /// Starts on the next string of JSON. The markup goes on, since a stream's reader may show the JSON itself.
    fn restart_links(&mut self) {
        self.changed_earlier = self.has_changed();
        self.bare = BareLinks::default();
    }

    fn has_changed(&self) -> bool {
        self.changed_earlier || self.markup.has_changed || self.bare.has_changed
    }

    fn is_unsettled(&self) -> bool {
        self.markup.is_unsettled() || self.bare.is_in_word()
    }
}
