//! Matches rules against a call. The strictest matching rule wins.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use chrono_tz::Tz;
use parking_lot::RwLock;
use regex::Regex;
use rust_decimal::Decimal;
use toml::Spanned;
use wildmatch::WildMatch;

use super::condition::{Condition, Unjudged};
use super::error::Source;
use super::facts::Facts;
use super::file;
use super::mcp::{McpServers, UNLABELLED};
use super::tool_tables::ToolTables;
use crate::gate::Intent;
use crate::journal::store::PolicyText;
use crate::journal::{Charge, Store};
use crate::record::{Decision, Digest, Fault, History, PolicyRef, Reason, RuleMatch, Verdict};
use crate::tool::{Definition, ToolSpec};

/// The plans are forgotten past this many, in case a program makes tools without end.
const MAX_PLANS: usize = 20_000;

pub(super) struct Rules {
    pub(super) source: Source,
    pub(super) version: Arc<str>,
    /// Where a relative folder in a condition starts: beside the policy's file, or else in the current folder.
    pub(super) folder: PathBuf,
    pub(super) time_zone: Tz,
    /// The patterns that the conditions spell out, compiled.
    pub(super) patterns: HashMap<String, Regex>,
    pub(super) default: Verdict,
    pub(super) require_gates: Vec<Spanned<String>>,
    pub(super) allow_unknown_tools: bool,
    pub(super) forbid_self_approval: bool,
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
}

pub(super) struct Limit {
    pub(super) max: Decimal,
    pub(super) window: Duration,
    /// What a call adds. Without it, calls are counted.
    pub(super) sum: Option<Condition>,
}

/// The rules that reach one tool.
pub(super) struct Plan {
    rules: Vec<usize>,
    /// The decision, if no call of the tool can get another.
    fixed: Option<Arc<Decision>>,
}

pub(super) fn glob_matches(pattern: &str, name: &str) -> bool {
    if pattern.contains(['*', '?']) { WildMatch::new(pattern).matches(name) } else { pattern == name }
}

impl Rule {
    /// Whether the default still counts when this matches. A rule with a limit only restricts, as a guard does.
    pub(super) fn only_narrows(&self) -> bool {
        self.kind == RuleKind::Guard || self.limit.is_some()
    }

    pub(super) fn reaches(&self, tool: &Definition) -> bool {
        let spec = tool.spec();
        self.tools.as_ref().is_none_or(|tools| tools.iter().any(|pattern| glob_matches(pattern.get_ref(), &spec.name)))
            && self.side_effects.as_ref().is_none_or(|labels| self.covers(labels, tool))
    }

    fn covers(&self, labels: &[Spanned<String>], tool: &Definition) -> bool {
        let effects = &tool.spec().side_effects;
        let listed = |effect: &String| labels.iter().any(|label| label.get_ref() == effect);
        match (self.verdict, labels.is_empty(), effects.is_empty()) {
            (_, true, reads) => reads,
            // Any list covers all of a read's effects, but a condition written for other tools has no sense for it.
            (Verdict::Allow, _, true) => self.conditions().all(|condition| condition.missing_argument(tool).is_none()),
            (Verdict::Allow, ..) => effects.iter().all(listed),
            _ => effects.iter().any(listed),
        }
    }

    pub(super) fn conditions(&self) -> impl Iterator<Item = &Condition> {
        self.when.iter().chain(self.limit.iter().flat_map(|limit| &limit.sum))
    }
}

impl Rules {
    pub(super) fn is_builtin(&self) -> bool {
        &*self.version == PolicyRef::BUILTIN
    }

    /// What the store keeps of them.
    pub(super) fn to_text(&self) -> PolicyText {
        PolicyText { version: self.version.to_string(), ..file::text_of(&self.source.text) }
    }

    /// The verdict on a call that no rule matches.
    pub(super) fn default_for(&self, tool: &ToolSpec) -> Verdict {
        if tool.side_effects == [UNLABELLED] { Verdict::Defer } else { self.default }
    }

    fn plan(&self, tool: &Definition) -> Arc<Plan> {
        if let Some(plan) = self.plans.read().get(&tool.digest()) {
            return plan.clone();
        }
        let rules: Vec<_> = (0..self.rules.len()).filter(|index| self.rules[*index].reaches(tool)).collect();
        let is_fixed =
            rules.iter().all(|index| self.rules[*index].when.is_none() && self.rules[*index].limit.is_none());
        if rules.iter().all(|index| self.rules[*index].only_narrows()) && self.default_for(tool.spec()) == Verdict::Deny
        {
            let name = &tool.name;
            tracing::warn!(
                "no policy rule reaches `{name}`, so it is denied. To let it run, add this to toolgate.toml:\n\
                 [[rule]]\nname = \"{name}\"\ntools = [\"{name}\"]\nverdict = \"allow\"   # or \"defer\", to ask a person"
            );
        }
        let plan = Arc::new(Plan { fixed: is_fixed.then(|| self.decision(&rules, tool.spec())), rules });
        let mut plans = self.plans.write();
        if plans.len() == MAX_PLANS {
            plans.clear();
        }
        plans.insert(tool.digest(), plan.clone());
        plan
    }

    fn decision(&self, matched: &[usize], tool: &ToolSpec) -> Arc<Decision> {
        let matched = matched.iter().map(|index| &self.rules[*index]);
        let unmatched = self.default_for(tool);
        let default = matched.clone().all(Rule::only_narrows).then_some(unmatched);
        let verdict = matched.clone().map(|rule| rule.verdict).chain(default).max().unwrap_or(unmatched);
        let deciding = matched.filter(|rule| rule.verdict == verdict);
        let mut rules: Vec<_> =
            deciding.map(|rule| RuleMatch { name: rule.name.clone(), reason: rule.reason.clone() }).collect();
        let unmatched = || format!("No policy rule allows this call of `{}`.", tool.name);
        if (default, verdict) == (Some(Verdict::Defer), Verdict::Defer) {
            // An approval covers the reasons that were shown, so this one must show beside a guard's.
            rules.push(RuleMatch { name: "default".into(), reason: unmatched() });
        }
        let reasons: Vec<_> =
            rules.iter().map(|rule| rule.reason.as_str()).filter(|reason| !reason.is_empty()).collect();
        let reason = if rules.is_empty() && verdict == Verdict::Deny { unmatched() } else { reasons.join(" ") };
        let mut decision = Decision { rules, ..Decision::new(verdict, reason) };
        decision.policy_version = (*self.version).to_owned();
        Arc::new(decision)
    }
}

/// Which rules match a call.
pub(crate) struct Review {
    rules: Arc<Rules>,
    found: Result<Found, Fault>,
}

enum Found {
    Fixed(Arc<Decision>),
    Matched {
        rules: Vec<usize>,
        /// Rules that match if the call passes their limit, each with what the call adds.
        limits: Vec<(usize, Charge)>,
    },
}

impl Review {
    pub(super) fn new(rules: Arc<Rules>, intent: &Intent, history: &History) -> Self {
        let plan = rules.plan(&intent.tool);
        let found = match &plan.fixed {
            Some(decision) => Ok(Found::Fixed(decision.clone())),
            None => evaluate(&rules, &plan, &Facts::new(intent, history, &rules)),
        };
        Self { rules, found }
    }

    pub(crate) fn decision(&self, intent: &Intent) -> Result<Arc<Decision>, Fault> {
        match &self.found {
            Ok(Found::Fixed(decision)) => Ok(decision.clone()),
            Ok(Found::Matched { rules, .. }) => Ok(self.rules.decision(rules, intent.tool())),
            Err(fault) => Err(fault.clone()),
        }
    }

    pub(crate) fn has_limits(&self) -> bool {
        matches!(&self.found, Ok(Found::Matched { limits, .. }) if !limits.is_empty())
    }

    /// What the call would add to each limit. A `prefix` keeps a shadow's totals apart, and lets it pass any limit.
    fn charges(&self, prefix: &str, waived: &impl Fn(&Reason) -> bool) -> Vec<Charge> {
        let Ok(Found::Matched { limits, .. }) = &self.found else { return Vec::new() };
        let charge = |(index, charge): &(usize, Charge)| {
            let rule = &self.rules.rules[*index];
            let reason = Reason { gate: "policy".into(), rule: Some(rule.name.clone()), text: rule.reason.clone() };
            let waived = waived(&reason) && (rule.verdict == Verdict::Defer || !prefix.is_empty());
            Charge { rule: format!("{prefix}{}", charge.rule), waived, ..*charge }
        };
        limits.iter().map(charge).collect()
    }

    /// Takes in, for each of its charges, whether the call would pass that limit.
    fn match_limits(&mut self, passed: &mut impl Iterator<Item = bool>) {
        let Ok(Found::Matched { rules: matched, limits }) = &mut self.found else { return };
        for (index, _) in limits.drain(..) {
            if passed.next().unwrap_or(true) {
                matched.push(index);
            }
        }
        matched.sort_unstable();
    }
}

/// Looks up the limits of a policy and of its waiting edit, in one transaction. It books the call against them if
/// `book` is set and none that is not `waived` stops it.
pub(crate) async fn apply_limits(
    reviews: &mut [Review],
    store: &Store,
    intent: &Intent,
    prefix: &str,
    book: bool,
    waived: impl Fn(&Reason) -> bool,
) {
    let Some((in_force, edits)) = reviews.split_first() else { return };
    let mut charges = in_force.charges(prefix, &waived);
    for mut charge in edits.iter().flat_map(|edit| edit.charges(prefix, &waived)) {
        // An edit must not overwrite what the rule in force books under the same name.
        charge.is_look_up = in_force.rules.rules.iter().any(|rule| rule.name == charge.rule && rule.limit.is_some());
        charges.push(charge);
    }
    let actor = intent.actor().map(|actor| actor.id.clone()).unwrap_or_default();
    match store.charge(actor, intent.run, intent.call, intent.at, charges, book).await {
        Ok(passed) => {
            let mut passed = passed.into_iter();
            for review in reviews {
                review.match_limits(&mut passed);
            }
        }
        Err(error) => reviews[0].found = Err(Fault::new(format_args!("a limit could not be looked up: {error}"))),
    }
}

fn evaluate(rules: &Rules, plan: &Plan, facts: &Facts<'_>) -> Result<Found, Fault> {
    let mut matched = Vec::new();
    let mut limits = Vec::new();
    for &index in &plan.rules {
        let rule = &rules.rules[index];
        let fault = |unjudged: Unjudged| Fault {
            advice: unjudged.advice.unwrap_or_default(),
            ..Fault::new(format_args!("rule `{}`: {}", rule.name, unjudged.problem))
        };
        let holds = match rule.when.as_ref().map_or(Ok(true), |when| when.holds(facts)) {
            // The worst that the history could say is that the guard holds.
            Err(unjudged) if unjudged.lacks_history && rule.kind == RuleKind::Guard => true,
            other => other.map_err(fault)?,
        };
        if !holds {
            continue;
        }
        match &rule.limit {
            None => matched.push(index),
            Some(Limit { max, window, sum }) => {
                let amount = sum.as_ref().map_or(Ok(Decimal::ONE), |sum| sum.amount(facts)).map_err(fault)?;
                let rule = rule.name.clone();
                limits.push((
                    index,
                    Charge { rule, amount, max: *max, window: *window, waived: false, is_look_up: false },
                ));
            }
        }
    }
    Ok(Found::Matched { rules: matched, limits })
}
