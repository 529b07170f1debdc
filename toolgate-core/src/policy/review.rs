//! Matches one call against the rules.

use std::sync::Arc;
use std::time::Duration;

use rust_decimal::Decimal;

use super::cel::{Facts, Unjudged};
use super::intent::Intent;
use super::readers;
use super::rules::{Limit, Plan, RuleKind, Rules};
use crate::record::{Cost, Decision, Fault, History, READERS_GUARD, Reason, RuleMatch, Verdict};

/// The built-in guard on the arguments of a table's tool.
pub(super) const ARGUMENTS_GUARD: &str = "builtin-arguments";

/// What one call adds to one rule's total.
#[derive(Debug, Clone)]
pub struct Charge {
    /// The name that the total is kept under.
    pub rule: String,
    /// Whom or what the total is for.
    pub key: String,
    /// What the call adds.
    pub amount: Decimal,
    /// The most that the total may be.
    pub max: Decimal,
    /// How far back the total goes.
    pub window: Duration,
    /// The call goes ahead even past this limit: a person has approved that, or the rule is only a shadow's.
    pub waived: bool,
    /// The total is only looked up, since another version of the rule keeps it.
    pub is_look_up: bool,
}

impl Charge {
    /// What a model's turn adds to a total of costs.
    pub fn of_cost(rule: String, key: String, cost: Cost, max: Cost, window: Duration) -> Self {
        Self {
            rule,
            key,
            amount: cost.0,
            max: max.0,
            window,
            waived: false,
            is_look_up: false,
        }
    }
}

/// Which rules match a call.
pub struct Review {
    rules: Arc<Rules>,
    found: Result<Found, Fault>,
    /// The built-in guards that hold the call back.
    built_in: Vec<RuleMatch>,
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
    /// Evaluates every condition that reaches the call. Limits are still to be looked up.
    pub fn new(rules: Arc<Rules>, intent: &Intent, history: &History) -> Self {
        let plan = rules.plan(&intent.tool);
        let is_read = |name: &str| plan.read_arguments.iter().any(|read| read == name);
        let schema = intent.tool.schema();
        if let Some(name) = schema.unseen_conversion(intent.args(), is_read) {
            let fault = Fault::new(format_args!(
                "the policy reads `{name}`, and cannot be shown what the tool makes of it; put \
                 `#[toolgate::tool_type]` on the parameter's type, or derive `Serialize`"
            ));
            return Self {
                rules,
                found: Err(fault),
                built_in: Vec::new(),
            };
        }
        let facts = Facts::new(intent, history, &rules.settings);
        let found = match &plan.fixed {
            Some(decision) => Ok(Found::Fixed(decision.clone())),
            None => evaluate(&rules, &plan, intent, &facts),
        };
        let mut built_in = Vec::new();
        // Taint is not asked for, since nobody can tell what a user has pasted from what they wrote.
        if !facts.outsiders().is_empty() {
            built_in.push(RuleMatch {
                name: READERS_GUARD.into(),
                reason: readers::reason(facts.outsiders()),
            });
        }
        if plan.takes_any_argument && history.tainted() {
            built_in.extend(unnamed_arguments(&rules, &plan, intent));
        }
        Self {
            rules,
            found,
            built_in,
        }
    }

    /// What the matching rules and the built-in guards say.
    pub fn decision(&self, intent: &Intent) -> Result<Arc<Decision>, Fault> {
        let mut decision = match &self.found {
            Ok(Found::Fixed(decision)) => decision.clone(),
            Ok(Found::Matched { rules, .. }) => self.rules.decision(rules, intent.tool()),
            Err(fault) => return Err(fault.clone()),
        };
        if decision.verdict != Verdict::Deny {
            for guard in &self.built_in {
                defer_for(Arc::make_mut(&mut decision), guard);
            }
        }
        Ok(decision)
    }

    /// Whether the decision depends on totals that the store has.
    pub fn has_limits(&self) -> bool {
        matches!(&self.found, Ok(Found::Matched { limits, .. }) if !limits.is_empty())
    }

    /// What the call would add to each limit. A `defer` limit is waived if its reason is among those `approved`.
    pub fn charges(&self, approved: &[Reason]) -> Vec<Charge> {
        let Ok(Found::Matched { limits, .. }) = &self.found else {
            return Vec::new();
        };
        let charge = |(index, charge): &(usize, Charge)| {
            let rule = &self.rules.rules[*index];
            let reason = Reason {
                gate: "policy".into(),
                rule: Some(rule.name.clone()),
                text: rule.reason.clone(),
            };
            Charge {
                waived: rule.verdict == Verdict::Defer && approved.contains(&reason),
                ..charge.clone()
            }
        };
        limits.iter().map(charge).collect()
    }

    /// The rules that it is of.
    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    /// Makes its decision this fault.
    pub fn fail(&mut self, fault: Fault) {
        self.found = Err(fault);
    }

    /// Takes in, for each of its charges, whether the call would pass that limit.
    pub fn match_limits(&mut self, passed: &mut impl Iterator<Item = bool>) {
        let Ok(Found::Matched {
            rules: matched,
            limits,
        }) = &mut self.found
        else {
            return;
        };
        for (index, _) in limits.drain(..) {
            if passed.next().unwrap_or(true) {
                matched.push(index);
            }
        }
        matched.sort_unstable();
    }
}

/// Holds back a call with an argument that is no destination and that no condition reads, since nothing has judged it.
fn unnamed_arguments(rules: &Rules, plan: &Plan, intent: &Intent) -> Option<RuleMatch> {
    let tool = intent.tool();
    let given = intent.args().as_object()?.keys();
    let unnamed: Vec<_> = given
        .filter(|name| !tool.destinations.contains(name))
        .filter(|name| !rules.reads_argument(&plan.rules, &intent.tool, name))
        .collect();
    let first = unnamed.first()?;
    let others = match unnamed.len() - 1 {
        0 => String::new(),
        more => format!(" or {more} more"),
    };
    Some(RuleMatch {
        name: ARGUMENTS_GUARD.into(),
        reason: format!(
            "The model has read outside text, and the policy does not know the argument `{first:.64}`{others}. List \
             those that `{}` takes in its table's `arguments`.",
            tool.name
        ),
    })
}

fn defer_for(decision: &mut Decision, guard: &RuleMatch) {
    if decision.verdict == Verdict::Allow {
        decision.verdict = Verdict::Defer;
        decision.rules.clear();
        decision.reason.clear();
    }
    decision.reason = format!("{} {}", decision.reason, guard.reason)
        .trim_start()
        .to_owned();
    decision.rules.push(guard.clone());
}

fn evaluate<'a>(
    rules: &'a Rules,
    plan: &Plan,
    intent: &Intent,
    facts: &Facts<'a>,
) -> Result<Found, Fault> {
    let mut matched = Vec::new();
    let mut limits = Vec::new();
    for &index in &plan.rules {
        let rule = &rules.rules[index];
        let strict_facts;
        let facts = if rule.approval.names_people() {
            strict_facts = facts.for_strict_rule(&rule.name);
            &strict_facts
        } else {
            facts
        };
        let fault = |unjudged: Unjudged| Fault {
            advice: unjudged.advice.unwrap_or_default(),
            ..Fault::new(format_args!("rule `{}`: {}", rule.name, unjudged.problem))
        };
        let holds = match rule
            .when
            .as_ref()
            .map_or(Ok(true), |when| when.holds(facts))
        {
            // The worst that the history could say is that the guard holds.
            Err(unjudged) if unjudged.lacks_history && rule.kind == RuleKind::Guard => true,
            other => other.map_err(fault)?,
        };
        if !holds {
            continue;
        }
        match &rule.limit {
            None => matched.push(index),
            Some(Limit {
                max,
                window,
                sum,
                by,
            }) => {
                let amount = sum
                    .as_ref()
                    .map_or(Ok(Decimal::ONE), |sum| sum.amount(facts))
                    .map_err(fault)?;
                let key = match by {
                    // It must not be taken for an actor's, who may be erased.
                    Some(by) => format!("by {}", by.key(facts).map_err(fault)?),
                    None => intent
                        .actor()
                        .map(|actor| actor.id.clone())
                        .unwrap_or_default(),
                };
                let rule = rule.name.clone();
                limits.push((
                    index,
                    Charge {
                        rule,
                        key,
                        amount,
                        max: *max,
                        window: *window,
                        waived: false,
                        is_look_up: false,
                    },
                ));
            }
        }
    }
    Ok(Found::Matched {
        rules: matched,
        limits,
    })
}
