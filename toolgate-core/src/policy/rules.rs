//! Matches rules against a call. The strictest matching rule wins.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use rust_decimal::Decimal;
use toml::Spanned;
use wildmatch::WildMatch;

use super::approval::ApprovalKeys;
use super::cel::{Condition, Settings};
use super::destinations::Destinations;
use super::disarm::Hosts;
use super::error::{PolicyError, Source};
use super::intent::Intent;
use super::labels::{McpServers, UNLABELLED};
use super::readers::Readers;
use super::tool_tables::ToolTables;
use super::version::PolicyText;
use crate::record::{Decision, Digest, History, Leak, PolicyRef, RuleMatch, Verdict};
use crate::tool::{Definition, ToolSpec};

/// The plans are forgotten past this many, in case a program makes tools without end.
const MAX_PLANS: usize = 20_000;

/// One version of a policy, compiled.
pub struct Rules {
    pub(super) source: Source,
    pub(super) version: Arc<str>,
    pub(super) settings: Settings,
    pub(super) default: Verdict,
    pub(super) require_gates: Vec<Spanned<String>>,
    pub(super) allow_unknown_tools: bool,
    pub(super) forbid_self_approval: bool,
    pub(super) answer_hosts: Hosts,
    pub(super) rules: Vec<Rule>,
    pub(super) mcp: McpServers,
    pub(super) tools: ToolTables,
    /// Made once for each tool, so that rules about other tools cost a call nothing.
    pub(super) plans: RwLock<HashMap<Digest, Arc<Plan>>>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum RuleKind {
    /// A `[[rule]]`. When it matches, the default does not count.
    Rule,
    /// A `[[guard]]`, which only narrows what the rules and the default give.
    Guard,
}

pub(super) struct Rule {
    pub(super) kind: RuleKind,
    pub(super) name: String,
    pub(super) tools: Option<Vec<Spanned<String>>>,
    pub(super) side_effects: Option<Vec<Spanned<String>>>,
    pub(super) when: Option<Condition>,
    pub(super) limit: Option<Limit>,
    pub(super) verdict: Verdict,
    pub(super) reason: String,
    pub(super) approval: ApprovalKeys,
}

pub(super) struct Limit {
    pub(super) max: Decimal,
    pub(super) window: Duration,
    /// What a call adds. Without it, calls are counted.
    pub(super) sum: Option<Condition>,
    /// What it keeps a total for. Without it, that is the actor.
    pub(super) by: Option<Condition>,
}

/// The rules that reach one tool.
pub(super) struct Plan {
    pub(super) rules: Vec<usize>,
    /// The decision, if no call of the tool can get another.
    pub(super) fixed: Option<Arc<Decision>>,
    /// The arguments that a condition reads, of this call or later from the history.
    pub(super) read_arguments: Vec<String>,
    /// It is a table's effect, and nothing says which arguments it takes.
    pub(super) takes_any_argument: bool,
}

pub(super) fn glob_matches(pattern: &str, name: &str) -> bool {
    if pattern.contains(['*', '?']) {
        WildMatch::new(pattern).matches(name)
    } else {
        pattern == name
    }
}

impl Rule {
    /// Whether the default still counts when this matches. A rule with a limit only restricts, as a guard does.
    pub(super) fn only_narrows(&self) -> bool {
        self.kind == RuleKind::Guard || self.limit.is_some()
    }

    pub(super) fn reaches(&self, tool: &Definition) -> bool {
        let spec = tool.spec();
        self.tools.as_ref().is_none_or(|tools| {
            tools
                .iter()
                .any(|pattern| glob_matches(pattern.get_ref(), &spec.name))
        }) && self
            .side_effects
            .as_ref()
            .is_none_or(|labels| self.covers(labels, tool))
    }

    fn covers(&self, labels: &[Spanned<String>], tool: &Definition) -> bool {
        let effects = &tool.spec().side_effects;
        let listed = |effect: &String| labels.iter().any(|label| label.get_ref() == effect);
        match (self.verdict, labels.is_empty(), effects.is_empty()) {
            (_, true, reads) => reads,
            // Any list covers all of a read's effects, but a condition written for other tools has no sense for it.
            (Verdict::Allow, _, true) => self
                .conditions()
                .all(|condition| condition.missing_argument(tool).is_none()),
            (Verdict::Allow, ..) => effects.iter().all(listed),
            _ => effects.iter().any(listed),
        }
    }

    pub(super) fn conditions(&self) -> impl Iterator<Item = &Condition> {
        let limits = self.limit.iter();
        let of_limit = limits.flat_map(|limit| limit.sum.iter().chain(&limit.by));
        self.when
            .iter()
            .chain(of_limit)
            .chain(&self.approval.approvers)
    }
}

impl Rules {
    /// The start of the digest of its text, or `builtin`.
    pub fn version(&self) -> &Arc<str> {
        &self.version
    }

    /// Whether these are the rules that hold when there is no file.
    pub fn is_builtin(&self) -> bool {
        &*self.version == PolicyRef::BUILTIN
    }

    /// Its text.
    pub fn text(&self) -> &str {
        &self.source.text
    }

    /// Where its text came from.
    pub fn origin(&self) -> &str {
        &self.source.origin
    }

    /// An error on the line that holds byte `at` of its text.
    pub fn error_at(&self, at: usize, problem: impl std::fmt::Display) -> PolicyError {
        self.source.error(at, problem)
    }

    /// What the store keeps of them.
    pub fn to_text(&self) -> PolicyText {
        PolicyText {
            version: self.version.to_string(),
            ..PolicyText::of(&self.source.text)
        }
    }

    /// The gates that must be asked beside them.
    pub fn required_gates(&self) -> impl Iterator<Item = &String> {
        self.require_gates.iter().map(Spanned::get_ref)
    }

    /// The names that their limits keep their totals under.
    pub fn limit_names(&self) -> impl Iterator<Item = &String> {
        self.rules
            .iter()
            .filter(|rule| rule.limit.is_some())
            .map(|rule| &rule.name)
    }

    /// Whether a run's actor is barred from approving its calls.
    pub fn forbids_self_approval(&self) -> bool {
        self.forbid_self_approval
    }

    /// The private data that a call could take beyond its readers, with the groups that these rules name.
    pub fn leak(
        &self,
        intent: &Intent,
        history: &History,
        destinations: &Destinations,
    ) -> Option<Leak> {
        let groups = &self.settings.groups;
        Readers {
            intent,
            history,
            groups,
        }
        .leak(destinations)
    }

    /// The `[tools.NAME]` tables.
    pub fn tool_tables(&self) -> &ToolTables {
        &self.tools
    }

    /// The names of the tools that the file itself labels.
    pub fn labelled_names(&self) -> Vec<String> {
        self.mcp
            .names()
            .into_values()
            .chain(self.tools.specs().map(|spec| spec.name.clone()))
            .collect()
    }

    /// The verdict on a call that no rule matches.
    pub(super) fn default_for(&self, tool: &ToolSpec) -> Verdict {
        if tool.side_effects == [UNLABELLED] {
            Verdict::Defer
        } else {
            self.default
        }
    }

    pub(super) fn plan(&self, tool: &Definition) -> Arc<Plan> {
        if let Some(plan) = self.plans.read().get(&tool.digest()) {
            return plan.clone();
        }
        let rules: Vec<_> = (0..self.rules.len())
            .filter(|index| self.rules[*index].reaches(tool))
            .collect();
        let is_fixed = rules
            .iter()
            .all(|index| self.rules[*index].when.is_none() && self.rules[*index].limit.is_none());
        if rules.iter().all(|index| self.rules[*index].only_narrows())
            && self.default_for(tool.spec()) == Verdict::Deny
        {
            let name = &tool.name;
            tracing::warn!(
                "no policy rule reaches `{name}`, so it is denied. To let it run, add this to toolgate.toml:\n\
                 [[rule]]\nname = \"{name}\"\ntools = [\"{name}\"]\nverdict = \"allow\"   # or \"defer\", to ask a person"
            );
        }
        let plan = Arc::new(Plan {
            fixed: is_fixed.then(|| self.decision(&rules, tool.spec())),
            read_arguments: self.read_arguments(&rules, tool),
            takes_any_argument: tool.spec().has_effects()
                && self.tools.takes_any_argument(tool.spec()),
            rules,
        });
        let mut plans = self.plans.write();
        if plans.len() == MAX_PLANS {
            plans.clear();
        }
        plans.insert(tool.digest(), plan.clone());
        plan
    }

    fn read_arguments(&self, reaching: &[usize], tool: &Definition) -> Vec<String> {
        let names = tool.schema().root().field_names().into_iter();
        names
            .filter(|name| self.reads_argument(reaching, tool, name))
            .map(str::to_owned)
            .collect()
    }

    /// Whether a condition reads an argument, of this call or later from the history.
    pub(super) fn reads_argument(&self, reaching: &[usize], tool: &Definition, name: &str) -> bool {
        let is_read_now = reaching
            .iter()
            .flat_map(|index| self.rules[*index].conditions())
            .any(|condition| condition.reads(tool, name));
        let conditions = self.rules.iter().flat_map(Rule::conditions);
        let mut mentions = conditions.flat_map(|condition| &condition.mentions.history);
        is_read_now
            || mentions.any(|(tools, path)| {
                let argument = path.as_ref().and_then(|path| path.split('.').next());
                argument == Some(name) && glob_matches(tools, &tool.name)
            })
    }

    pub(super) fn decision(&self, matched: &[usize], tool: &ToolSpec) -> Arc<Decision> {
        let matched = matched.iter().map(|index| &self.rules[*index]);
        let unmatched = self.default_for(tool);
        let default = matched.clone().all(Rule::only_narrows).then_some(unmatched);
        let verdict = matched
            .clone()
            .map(|rule| rule.verdict)
            .chain(default)
            .max()
            .unwrap_or(unmatched);
        let deciding = matched.filter(|rule| rule.verdict == verdict);
        let mut rules: Vec<_> = deciding
            .map(|rule| RuleMatch {
                name: rule.name.clone(),
                reason: rule.reason.clone(),
            })
            .collect();
        let unmatched = || format!("No policy rule allows this call of `{}`.", tool.name);
        if (default, verdict) == (Some(Verdict::Defer), Verdict::Defer) {
            // An approval covers the reasons that were shown, so this one must show beside a guard's.
            rules.push(RuleMatch {
                name: "default".into(),
                reason: unmatched(),
            });
        }
        let reasons: Vec<_> = rules
            .iter()
            .map(|rule| rule.reason.as_str())
            .filter(|reason| !reason.is_empty())
            .collect();
        let reason = if rules.is_empty() && verdict == Verdict::Deny {
            unmatched()
        } else {
            reasons.join(" ")
        };
        let mut decision = Decision {
            rules,
            ..Decision::new(verdict, reason)
        };
        decision.policy_version = (*self.version).to_owned();
        Arc::new(decision)
    }
}
