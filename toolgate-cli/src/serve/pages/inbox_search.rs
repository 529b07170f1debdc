//! Which of the inbox's questions a visitor wants to see.

use std::ops::Range;

use maud::{Markup, html};
use serde::Deserialize;
use serde_json::Value;
use toolgate::journal::{ApprovalRecord, ChangedTool};
use toolgate::record::{PendingKind, Timestamp};

use super::given;
use crate::serve::problem::Problem;
use crate::serve::view;

const KINDS: [(&str, &str); 3] = [
    ("approval", "Needs approval"),
    ("unknown", "Outcome unknown"),
    ("changed", "Definition changed"),
];
pub(super) const COMPACT: &str = "compact";

/// The query as a browser sends it, in which a field that is not set is blank.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(in crate::serve) struct Search {
    q: String,
    tool: String,
    actor: String,
    agent: String,
    tenant: String,
    kind: String,
    run: String,
    view: String,
    /// Only calls that began to wait after this. Unlike an offset, it stays put as others are answered.
    after: String,
    /// Or the last ones that did before this.
    before: String,
}

impl Search {
    fn filters(&self) -> [(&'static str, &str); 6] {
        [
            ("tool", &self.tool),
            ("actor", &self.actor),
            ("agent", &self.agent),
            ("tenant", &self.tenant),
            ("kind", &self.kind),
            ("run", &self.run),
        ]
    }

    fn has_filters(&self) -> bool {
        self.filters()
            .iter()
            .any(|(_, field)| given(field).is_some())
    }

    pub(super) fn narrows(&self) -> bool {
        self.has_filters() || given(&self.q).is_some()
    }

    pub(super) fn is_compact(&self) -> bool {
        self.view == COMPACT
    }

    pub(super) fn with_view(&self, view: &str) -> Self {
        Self {
            view: view.to_owned(),
            ..self.clone()
        }
    }

    /// The address of the same search, with these fields beside it.
    pub(super) fn href(&self, more: &[(&str, &str)]) -> String {
        let search = [("q", &*self.q), ("view", &*self.view)];
        view::href("/", &[&search[..], &self.filters(), more].concat())
    }

    pub(super) fn has_call(&self, record: &ApprovalRecord) -> bool {
        let call = &record.call;
        let actor = call.actor.as_ref().map_or("", |actor| &actor.id);
        let tenant = call.tenant.as_deref().unwrap_or_default();
        let kind = match call.kind {
            PendingKind::Approval => "approval",
            PendingKind::UnknownOutcome => "unknown",
        };
        let run = call.run_id.to_string();
        let values = [&call.tool, actor, &call.agent, tenant, kind, &run];
        self.passes(values)
            && self.finds(|text| {
                text.extend(values.map(str::to_owned));
                text.push(call.id.to_string());
                text.extend(record.prompt.as_deref().map(str::to_owned));
                for reason in &call.reasons {
                    text.push(reason.text.clone());
                    text.extend(reason.rule.clone());
                }
                add_leaves(&call.args, text);
            })
    }

    pub(super) fn has_change(&self, change: &ChangedTool) -> bool {
        self.passes([&change.tool, "", "", "", "changed", ""])
            && self.finds(|text| {
                text.extend([change.server.clone(), change.tool.clone()]);
                add_leaves(&change.new, text);
            })
    }

    /// `values` are in the order of [`Self::filters`].
    fn passes(&self, values: [&str; 6]) -> bool {
        let mut pairs = self.filters().into_iter().zip(values);
        pairs.all(|((_, field), value)| given(field).is_none_or(|wanted| wanted == value))
    }

    /// Whether each word of the search is somewhere in the text that `collect` gives, in any letter case.
    fn finds(&self, collect: impl FnOnce(&mut Vec<String>)) -> bool {
        let Some(words) = given(&self.q) else {
            return true;
        };
        let mut text = Vec::new();
        collect(&mut text);
        let text = text.join("\n").to_lowercase();
        words
            .to_lowercase()
            .split_whitespace()
            .all(|word| text.contains(word))
    }

    /// Which of `calls` are on the page. It takes all the calls of the millisecond at its edge, since the next page
    /// starts past that.
    pub(super) fn page(
        &self,
        calls: &[&ApprovalRecord],
        size: usize,
    ) -> Result<Range<usize>, Problem> {
        let count_before = |time| calls.partition_point(|record| record.call.created_at < time);
        let count_up_to = |time| calls.partition_point(|record| record.call.created_at <= time);
        if let Some(before) = position(&self.before)? {
            let end = count_before(before);
            let first = calls[end.saturating_sub(size)..end].first();
            return Ok(first.map_or(end, |first| count_before(first.call.created_at))..end);
        }
        let start = position(&self.after)?.map_or(0, count_up_to);
        let last = calls[start..].iter().take(size).next_back();
        Ok(start..last.map_or(start, |last| count_up_to(last.call.created_at)))
    }

    pub(super) fn form(&self, has_tenants: bool) -> Markup {
        html! {
            form.search action="/" role="search" {
                label { input type="search" name="q" value=(self.q) aria-label="Search" placeholder="Search tools, arguments, people and reasons"; }
                @if self.is_compact() { input type="hidden" name="view" value=(COMPACT); }
                button { "Search" }
                @if self.narrows() { a.button href=(view::href("/", &[("view", &self.view)])) { "Clear" } }
                button.quiet.keys type="button" popovertarget="shortcuts" { "Shortcuts" }
                details open[self.has_filters()] {
                    summary { "Filters" }
                    div.filters {
                        label { "Tool" input name="tool" value=(self.tool) placeholder="Any"; }
                        label { "Actor" input name="actor" value=(self.actor) placeholder="Any"; }
                        label { "Agent" input name="agent" value=(self.agent) placeholder="Any"; }
                        label { "Kind" select name="kind" {
                            option value="" { "Any" }
                            @for (kind, name) in KINDS { option value=(kind) selected[self.kind == kind] { (name) } }
                        } }
                        @if has_tenants || given(&self.tenant).is_some() { label { "Tenant" input name="tenant" value=(self.tenant) placeholder="Any"; } }
                        @if given(&self.run).is_some() { label.wide { "Run" input name="run" value=(self.run); } }
                    }
                }
            }
        }
    }
}

fn position(field: &str) -> Result<Option<Timestamp>, Problem> {
    let unread = |_| {
        Problem::invalid(format_args!(
            "{field:?} is not a place in the inbox; start again from its first page"
        ))
    };
    given(field).map(str::parse).transpose().map_err(unread)
}

fn add_leaves(value: &Value, text: &mut Vec<String>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| add_leaves(item, text)),
        Value::Object(fields) => fields.values().for_each(|field| add_leaves(field, text)),
        Value::String(leaf) => text.push(leaf.clone()),
        other => text.push(other.to_string()),
    }
}
