//! Whether a call would take private data beyond those who may read it.

mod mailboxes;

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::Value;
use toml::Spanned;

pub(super) use self::mailboxes::for_each_address;
use self::mailboxes::{for_each_mailbox, has_address, is_for_copies};
use super::destinations::{Destination, Destinations, for_each_text_but_prose};
use super::error::{PolicyError, Source};
use super::intent::Intent;
use crate::record::addresses::{host, mail_address};
use crate::record::links::{find_links, is_link, is_site, split_site, starts_with_a_url};
use crate::record::{GROUP, History, Leaf, Leak, for_each_leaf, reader_name};

/// How many outsiders a reason names, and how many characters of each.
const NAMED: usize = 5;
const NAME_LENGTH: usize = 120;

/// A policy's `[groups]`, turned round: for each member, the names that readers may know its groups by.
#[derive(Debug, Default)]
pub(crate) struct Groups(HashMap<String, Vec<String>>);

impl Groups {
    pub(super) fn read(
        source: &Source,
        written: BTreeMap<String, Vec<Spanned<String>>>,
    ) -> Result<Self, PolicyError> {
        let mut groups = HashMap::<String, Vec<String>>::new();
        for (group, members) in written {
            for member in members {
                let text = member.get_ref().trim();
                let name = match text.strip_prefix("*@") {
                    Some(domain) if !domain.contains('*') && host(domain).is_ok() => {
                        text.to_ascii_lowercase()
                    }
                    _ if text.is_empty() || text.contains('*') || text.starts_with(GROUP) => {
                        let problem = "a group's member is one address, id or host, or a whole mail domain as \"*@example.com\"";
                        return Err(source.error(member.span().start, problem));
                    }
                    _ => reader_name(text),
                };
                let names = [format!("{GROUP}{group}"), reader_name(&group)];
                groups.entry(name).or_default().extend(names);
            }
        }
        Ok(Self(groups))
    }

    /// A reader's own name and those of their groups, each once.
    fn names_of<'a>(&'a self, reader: &'a str) -> Vec<&'a str> {
        let mut names = vec![reader];
        if self.0.is_empty() {
            return names;
        }
        let domain = mail_address(reader).and_then(|address| address.split_once('@'));
        let of_domain = domain.and_then(|(_, domain)| self.0.get(&format!("*@{domain}")));
        names.extend(
            self.0
                .get(reader)
                .into_iter()
                .chain(of_domain)
                .flatten()
                .map(String::as_str),
        );
        names.sort_unstable();
        names.dedup();
        names
    }
}

/// Answers for one call.
#[derive(Clone, Copy)]
pub(crate) struct Readers<'a> {
    pub(crate) intent: &'a Intent,
    pub(crate) history: &'a History,
    pub(crate) groups: &'a Groups,
}

impl Readers<'_> {
    /// Who would get to read the call, and may not read all that the session has.
    pub(crate) fn outsiders(self, destinations: &Destinations) -> Vec<String> {
        let tool = self.intent.tool();
        let mut outsiders = Vec::new();
        if tool.publishes {
            outsiders.push("the public".to_owned());
        }
        if tool.http && !tool.internal && !tool.internal_clients {
            outsiders.push(format!("the service that `{}` calls", tool.name));
        }
        let is_marked = |name: &str| tool.destinations.iter().any(|marked| marked == name);
        if let Some(name) = self
            .intent
            .tool
            .schema()
            .unseen_conversion(self.intent.args(), is_marked)
        {
            outsiders.push(format!("whoever `{name}` stands for"));
        }
        for destination in destinations.iter() {
            if self.gets_to_read(destination) && !self.may_read(&destination.value) {
                outsiders.push(destination.value.clone());
            }
        }
        // Any other argument may be sent to as well, and `private` must be all that it takes.
        let args = self.intent.args().as_object().into_iter().flatten();
        let readers_are_known = !tool.has_effects()
            || tool.internal
            || tool.publishes
            || self.names_its_readers(destinations);
        let mut sends_text = tool.communicates();
        for (name, value) in args.filter(|(name, _)| !is_marked(name)) {
            for_each_leaf(value, &mut |leaf| {
                if let Leaf::Key(text) | Leaf::Text(text) = leaf {
                    self.add_unmarked(text.trim(), &mut outsiders);
                }
            });
            if tool.has_effects() {
                for_each_text_but_prose(name, value, &mut |text| {
                    self.add_mentioned(text, &mut outsiders);
                });
                if is_for_copies(name) {
                    self.add_local_names(value, &mut outsiders);
                }
            }
            if !readers_are_known && !sends_text {
                sends_text = self.has_own_text(value);
            }
        }
        if sends_text && !readers_are_known {
            outsiders.push(format!("whoever reads what `{}` sends", tool.name));
        }
        if outsiders.len() > 1 {
            let mut known = HashSet::new();
            outsiders.retain(|name| known.insert(name.clone()));
        }
        outsiders
    }

    /// Adds the outsiders that a string of an unmarked argument could be an address of.
    fn add_unmarked(self, text: &str, outsiders: &mut Vec<String>) {
        let mut add = |recipient: &str| {
            if !self.may_read(recipient) {
                outsiders.push(recipient.to_owned());
            }
        };
        let has_effects = self.intent.tool().has_effects();
        // A client sends what follows a space too.
        if starts_with_a_url(text) || has_effects && is_site(text) && self.could_be_a_link(text) {
            add(text);
        }
        if has_effects {
            for_each_mailbox(text, &mut add);
        }
    }

    /// Adds the outsiders that stand anywhere in a string which is not prose. A tool may pick them out of a sentence.
    fn add_mentioned(self, text: &str, outsiders: &mut Vec<String>) {
        let mut recipients = Vec::new();
        find_links(text, &mut recipients);
        recipients.retain(|link| starts_with_a_url(link));
        for_each_address(text, &mut |address| recipients.push(address.to_owned()));
        recipients.retain(|recipient| !self.may_read(recipient));
        outsiders.extend(recipients);
    }

    /// Adds the outsiders in a string or a list that have no domain. A mailer delivers to those at its own.
    fn add_local_names(self, value: &Value, outsiders: &mut Vec<String>) {
        let items = value
            .as_array()
            .map_or(std::slice::from_ref(value), Vec::as_slice);
        for name in items.iter().filter_map(Value::as_str).map(str::trim) {
            if !name.is_empty() && !name.contains('@') && !self.may_read(name) {
                outsiders.push(name.to_owned());
            }
        }
    }

    /// Whether a value has text that the model may have written: any but the schema's own words and the user's.
    fn has_own_text(self, value: &Value) -> bool {
        let is_in_schema = |text: &str| {
            let mut is_there = false;
            for_each_leaf(&self.intent.tool().parameters, &mut |leaf| {
                is_there |= leaf.text() == text;
            });
            is_there
        };
        let mut has_text = false;
        for_each_leaf(value, &mut |leaf| {
            if let Leaf::Key(text) | Leaf::Text(text) = leaf {
                has_text = has_text
                    || !(text.is_empty() || is_in_schema(text) || self.history.user_named(text));
            }
        });
        has_text
    }

    /// Whether the tool's marks say who reads this call. An address in an unmarked argument does not, since the model
    /// could add a reader's to any text.
    fn names_its_readers(self, destinations: &Destinations) -> bool {
        let (readers, places): (Vec<_>, Vec<_>) = destinations
            .iter()
            .filter(|destination| destination.parameter(&self.intent.tool).is_some())
            .partition(|destination| self.gets_to_read(destination));
        let has_marked_recipients = !self.intent.tool().recipients.is_empty();
        !readers.is_empty() && (places.is_empty() || has_marked_recipients)
    }

    /// To an internal tool with no network, `notes.md` is a file. A whole URL still counts, since it may be stored and
    /// loaded later.
    fn could_be_a_link(self, text: &str) -> bool {
        let tool = self.intent.tool();
        let has_no_way_out = tool.internal && !tool.http;
        !has_no_way_out || text.contains("//")
    }

    fn gets_to_read(self, destination: &Destination) -> bool {
        let tool = self.intent.tool();
        let value = destination.value.trim();
        let Some(parameter) = destination.parameter(&self.intent.tool) else {
            // A link in a text tells its site only what the model put into it.
            return self.could_be_a_link(value) && !self.history.saw(value);
        };
        // The id of a thing, such as `notes.md`, is not a host.
        let is_url = value.contains("://")
            || tool.takes(parameter).kind.is_none() && starts_with_a_host(value);
        let is_mail = if value.starts_with('/') {
            has_address(value)
        } else {
            value.rfind('@').is_some_and(|at| at > 0)
        };
        is_url || is_mail || tool.recipients.iter().any(|marked| marked == parameter)
    }

    /// Whatever cannot be read in just one way is compared whole, and so is nobody's name.
    fn may_read(self, recipient: &str) -> bool {
        if self.is_reader(&reader_name(recipient)) {
            return true;
        }
        let is_one_reader =
            |part: &str| mail_address(part).is_some() && self.is_reader(&reader_name(part));
        if recipient.contains([',', ';']) && recipient.split([',', ';']).all(is_one_reader) {
            return true;
        }
        let is_one_link =
            !recipient.contains(char::is_whitespace) && split_site(recipient).is_some();
        is_one_link && host(recipient).is_ok_and(|host| self.is_reader(&host))
    }

    fn is_reader(self, name: &str) -> bool {
        let mut own = self
            .intent
            .actor()
            .into_iter()
            .flat_map(|actor| actor.addresses());
        // A recipient that is spelt as a group is not thereby in it.
        !name.is_empty()
            && !name.starts_with(GROUP)
            && self.history.audience().admits(&self.groups.names_of(name))
            || own.any(|address| !address.is_empty() && reader_name(address) == name)
    }

    /// All that an approver is shown of it.
    pub(crate) fn leak(self, destinations: &Destinations) -> Option<Leak> {
        let audience = self.history.audience();
        if !audience.is_limited() {
            return None;
        }
        let outsiders = self.outsiders(destinations);
        if outsiders.is_empty() {
            return None;
        }
        let readers = audience
            .names()
            .filter(|name| audience.admits(&self.groups.names_of(name)));
        Some(audience.describe(readers.map(str::to_owned).collect(), outsiders))
    }
}

/// It does in `example.com/a` and `//example.com`, and not in `/home/a.md` or `docs/a.md`.
fn starts_with_a_host(value: &str) -> bool {
    let first_part = value.split_inclusive('/').next().unwrap_or_default();
    value.starts_with("//") || is_link(first_part)
}

/// Why a call waits, for the approver and the model. An approval is for this text, so it names nothing that later reads change.
pub(super) fn reason(outsiders: &[String]) -> String {
    let named = outsiders
        .iter()
        .take(NAMED)
        .map(|name| format!("{name:.NAME_LENGTH$}"));
    let mut who = named.collect::<Vec<_>>().join(", ");
    if outsiders.len() > NAMED {
        who = format!("{who} and {} more", outsiders.len() - NAMED);
    }
    format!(
        "The session has read private data, and this call could show it to {who}, who may not read it. Without \
         approval it can go only to the user, to its own readers and to internal tools, with no made-up link."
    )
}
