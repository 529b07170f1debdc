//! Whether somebody who may has named the place where a call lands.

use std::collections::HashSet;
use std::sync::Arc;

use percent_encoding::percent_decode_str;

use super::destinations::{Destination, Destinations};
use super::intent::Intent;
use crate::record::links::split_site;
use crate::record::{Grant, History, Takes, Vouchable};

/// How many folders above a path are tried.
const MAX_DEPTH: usize = 32;
/// For how many of a question's destinations it is looked up where they were first seen.
const MAX_TRACED: usize = 1000;

/// Says whether an approval's signature counts in this process.
#[derive(Clone)]
pub(super) struct GrantCheck(pub(super) Arc<dyn Fn(&Grant) -> bool + Send + Sync>);

impl std::fmt::Debug for GrantCheck {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("GrantCheck")
    }
}

/// Answers for one call.
#[derive(Clone, Copy)]
pub(crate) struct Voucher<'a> {
    pub(crate) intent: &'a Intent,
    pub(crate) history: &'a History,
    /// The rule that asks, if it says who must approve. Only those people can then vouch.
    pub(crate) strict_rule: Option<&'a str>,
}

impl Voucher<'_> {
    /// A call that does not say where it lands cannot be vouched for.
    pub(crate) fn vouches_all(self, destinations: &Destinations) -> bool {
        destinations.any_marked()
            && destinations
                .iter()
                .all(|destination| self.vouches(destination))
    }

    pub(crate) fn vouches(self, destination: &Destination) -> bool {
        let tool = self.intent.tool();
        let value = &destination.value;
        let parameter = destination.parameter(&self.intent.tool);
        let takes = parameter.map(|name| tool.takes(name)).unwrap_or_default();
        if self.vouches_value(value, takes) {
            return true;
        }
        // The model found these by itself, so they are for where a found thing will do.
        let takes_found = takes.found || takes.kind.is_none() && !tool.destroys();
        let is_recipient =
            parameter.is_some_and(|name| tool.recipients.iter().any(|marked| marked == name));
        takes_found
            && (self.is_link_on_named_site(value, takes)
                || parameter.is_some() && !is_recipient && self.is_in_named_folder(value, takes))
    }

    pub(crate) fn vouches_value(self, value: &str, takes: Takes<'_>) -> bool {
        self.history.vouches(value, takes) || self.is_approved(value, takes)
    }

    fn is_approved(self, value: &str, takes: Takes<'_>) -> bool {
        let Some(GrantCheck(is_trusted)) = &self.intent.grant_check else {
            return false;
        };
        let meets_rule = |grants: &[Grant]| {
            let meets = |rule: &str| {
                grants
                    .iter()
                    .any(|grant| grant.answer.meets.iter().any(|met| met == rule))
            };
            self.strict_rule.is_none_or(meets)
        };
        let approvals = self
            .history
            .approvals_of(value, takes.kind, &self.intent.tool.name);
        approvals
            .iter()
            .any(|grants| meets_rule(grants) && grants.iter().all(&**is_trusted))
    }

    /// A link that stood whole in an output holds nothing of the model's, and this one leads where the user sent it.
    fn is_link_on_named_site(self, link: &str, takes: Takes<'_>) -> bool {
        let Some((site, rest)) = split_site(link) else {
            return false;
        };
        // An approver who vouched for one page has not named its site.
        let is_approved = || {
            let schemes = ["", "https://", "http://"].into_iter();
            let hosts = schemes
                .flat_map(|scheme| [format!("{scheme}{site}"), format!("{scheme}www.{site}")]);
            let mut spellings = hosts.flat_map(|host| [format!("{host}/"), host]);
            self.history.has_approved_values()
                && spellings.any(|front_page| self.is_approved(&front_page, takes))
        };
        (self.history.user_named_site(&site) || is_approved())
            && !leads_onward(rest)
            && self.history.saw(link)
    }

    /// The folder itself is vouched for here, and what is inside it is no more than that.
    fn is_in_named_folder(self, path: &str, takes: Takes<'_>) -> bool {
        let mut rest = path;
        // A first part with a dot or a colon in it may be a host or a scheme.
        let first = rest.split('/').next().unwrap_or_default();
        if first != "." && first.contains(['.', ':']) {
            return false;
        }
        for _ in 0..MAX_DEPTH {
            let Some((folder, name)) = rest.rsplit_once('/') else {
                return false;
            };
            let is_last_slash = name.is_empty() && rest.len() == path.len();
            if !(is_last_slash || is_plain_name(name))
                || matches!(folder, "" | "." | "~")
                || folder.starts_with("//")
            {
                return false;
            }
            let is_named =
                |folder: &str| self.history.user_named(folder) || self.is_approved(folder, takes);
            // A word with no slash is not known to be a folder.
            if folder.contains('/') && is_named(folder) || is_named(&path[..=folder.len()]) {
                return true;
            }
            rest = folder;
        }
        false
    }
}

/// Whether what follows a link's host holds another link, as that of a redirect does.
fn leads_onward(rest: &str) -> bool {
    let mut decoded = rest.to_owned();
    for _ in 0..2 {
        decoded = percent_decode_str(&decoded)
            .decode_utf8_lossy()
            .into_owned();
    }
    let query = decoded.split_once('?').map_or("", |(_, query)| query);
    let mut values = query
        .split('&')
        .filter_map(|pair| Some(pair.split_once('=')?.1));
    decoded.contains("//")
        || decoded.contains('\\')
        || values.any(|value| split_site(value).is_some())
}

/// A name that leads nowhere else for a file system, a shell or a URL, and is no hidden file such as `.ssh` or `.git`.
fn is_plain_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_alphanumeric() || "._-+ ".contains(c);
    !name.is_empty()
        && name.chars().all(is_plain)
        && !name.ends_with(' ')
        && name
            .split(' ')
            .all(|word| !word.is_empty() && !word.starts_with(['.', '-']))
}

impl Destinations {
    /// Those that nobody has vouched for, each with where it was first seen. Without an `intent`'s check of signatures,
    /// no approver's word counts.
    pub fn unvouched(&self, intent: &Intent, history: &History) -> Vec<Vouchable> {
        let voucher = Voucher {
            intent,
            history,
            strict_rule: None,
        };
        let mut known = HashSet::new();
        let mut unvouched = Vec::new();
        for destination in self
            .iter()
            .filter(|destination| !voucher.vouches(destination))
        {
            let value = &destination.value;
            let parameter = destination.parameter(&intent.tool);
            let kind = parameter.and_then(|name| intent.tool().takes(name).kind);
            if !known.insert((value, kind)) {
                continue;
            }
            let is_traced = unvouched.len() < MAX_TRACED;
            unvouched.push(Vouchable {
                value: value.clone(),
                kind: kind.map(str::to_owned),
                first_seen: is_traced.then(|| history.first_seen(value)).flatten(),
            });
        }
        unvouched
    }
}
