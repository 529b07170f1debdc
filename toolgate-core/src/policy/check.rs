//! Checks the names in a policy against the tools and gates that there are.

use std::collections::HashSet;
use std::sync::Arc;

use serde::Serialize;
use toml::Spanned;

use super::argument_paths::lacks;
use super::cel::Condition;
use super::error::PolicyError;
use super::rules::{Rule, RuleKind, Rules, glob_matches};
use crate::record::Verdict;
use crate::tool::{Definition, REQUIRES_APPROVAL, nearest};

const IF_ELSEWHERE: &str = "(If it is another program's, give it a [tools.NAME] table or set \
                            `allow_unknown_tools = true`. If it is made at run time, give it to the builder's \
                            `.tools(..)`.)";
/// A name within this many edits of a known one is taken for a slip.
const SLIP_DISTANCE: usize = 2;

/// Whether every tool that the policy names must be known by now.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub enum ToolsSoFar {
    /// More may come, so an unknown name is an error only if it looks like a slip for a known one.
    Some,
    /// Calls are about to be judged.
    All,
}

/// The rules that reach one tool.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct ToolCoverage {
    /// The rules, by name.
    pub rules: Vec<RuleSummary>,
    /// The verdict on a call that none of them matches.
    pub default: Verdict,
    /// The tool declares that it never runs unapproved.
    pub requires_approval: bool,
}

/// A rule, as lists show it.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct RuleSummary {
    /// Its name.
    pub name: String,
    /// Its verdict.
    pub verdict: Verdict,
    /// Its condition.
    pub when: Option<String>,
    /// Whether it carries a limit over time.
    pub limited: bool,
    /// Whether it is a guard, which only narrows.
    pub guard: bool,
    /// Its reason.
    pub reason: String,
    /// Its limit in words, such as `500 of args.amount in 1day, for each actor`.
    pub limit: Option<String>,
    /// The condition that an approver must meet.
    pub approvers: Option<String>,
    /// How many people must approve, if it says.
    pub quorum: Option<u32>,
}

fn describe_limit(limit: &super::rules::Limit) -> String {
    let max = limit.max.normalize();
    let amount = match &limit.sum {
        Some(sum) => format!("{max} of {}", sum.text),
        None => format!("{max} calls"),
    };
    let window = humantime::format_duration(limit.window);
    let key = limit.by.as_ref().map_or("actor", |by| &by.text);
    format!("{amount} in {window}, for each {key}")
}

impl Rules {
    /// Which rules reach a tool.
    pub fn coverage(&self, tool: &Definition) -> ToolCoverage {
        let rules = self
            .rules
            .iter()
            .filter(|rule| rule.reaches(tool))
            .map(|rule| RuleSummary {
                name: rule.name.clone(),
                verdict: rule.verdict,
                when: rule.when.as_ref().map(|when| when.text.clone()),
                limited: rule.limit.is_some(),
                guard: rule.kind == RuleKind::Guard,
                reason: rule.reason.clone(),
                limit: rule.limit.as_ref().map(describe_limit),
                approvers: rule.approval.approvers.as_ref().map(|who| who.text.clone()),
                quorum: rule.approval.quorum,
            });
        let requires_approval = tool.spec().requires_approval();
        let least = if requires_approval {
            Verdict::Defer
        } else {
            Verdict::Allow
        };
        ToolCoverage {
            rules: rules.collect(),
            default: self.default_for(tool.spec()).max(least),
            requires_approval,
        }
    }

    /// The conditional `defer` rules under which a person is asked about a call that the default would deny.
    pub fn lifting_the_default(&self, tools: Option<&[Arc<Definition>]>) -> Vec<String> {
        let can_fall_to_denial = |tool: &Definition| {
            let always_matches =
                |rule: &Rule| rule.reaches(tool) && rule.when.is_none() && !rule.only_narrows();
            self.default_for(tool.spec()) == Verdict::Deny && !self.rules.iter().any(always_matches)
        };
        let lifts = |rule: &&Rule| match tools {
            _ if rule.verdict != Verdict::Defer || rule.when.is_none() || rule.only_narrows() => {
                false
            }
            Some(tools) => tools
                .iter()
                .any(|tool| rule.reaches(tool) && can_fall_to_denial(tool)),
            None => self.default == Verdict::Deny,
        };
        self.rules
            .iter()
            .filter(lifts)
            .map(|rule| rule.name.clone())
            .collect()
    }

    /// Every tool, glob and label that the rules name.
    pub fn names(&self) -> HashSet<&str> {
        let mut names = HashSet::new();
        for rule in &self.rules {
            names.extend(
                rule.tools
                    .iter()
                    .chain(&rule.side_effects)
                    .flatten()
                    .map(|name| name.get_ref().as_str()),
            );
            names.extend(
                rule.conditions()
                    .flat_map(|condition| &condition.mentions.history)
                    .map(|(tool, _)| tool.as_str()),
            );
        }
        names
    }

    /// A gate that the rules require, and that is not among these.
    pub fn missing_gate(&self, gates: &[Arc<str>]) -> Option<&str> {
        self.first_missing_gate(gates)
            .map(|gate| gate.get_ref().as_str())
    }

    fn first_missing_gate(&self, gates: &[Arc<str>]) -> Option<&Spanned<String>> {
        let is_there = |name: &str| {
            name == "policy" || gates.iter().any(|gate| gate.eq_ignore_ascii_case(name))
        };
        self.require_gates
            .iter()
            .find(|gate| !is_there(gate.get_ref()))
    }

    /// Fails if a gate that the rules require is not among these.
    pub fn check_gates(&self, gates: &[Arc<str>]) -> Result<(), PolicyError> {
        let Some(missing) = self.first_missing_gate(gates) else {
            return Ok(());
        };
        let name = missing.get_ref();
        let fix = if name.eq_ignore_ascii_case("stage0") {
            "set STAGE0_API_KEY and use `from_env`, or in a test add `.gate(testing::FixedGate::allowing(\"stage0\"))`"
        } else {
            "add it with the builder's `.gate(..)`"
        };
        Err(self.source.error(
            missing.span().start,
            format_args!("the policy requires the gate `{name}`, which this runner lacks; {fix}"),
        ))
    }

    /// Checks every tool, label and argument that the rules name against `tools`.
    pub fn check(&self, tools: &[Arc<Definition>]) -> Result<(), PolicyError> {
        self.check_beside(tools, &HashSet::new())
    }

    /// The same while more tools may come: an unknown name is an error only if it is nearly a known one.
    pub fn check_for_slips(&self, tools: &[Arc<Definition>]) -> Result<(), PolicyError> {
        let labelled = self.labelled_names();
        let specs = || {
            tools
                .iter()
                .map(|tool| tool.spec())
                .chain(self.tools.specs())
        };
        let known: Vec<_> = specs()
            .flat_map(|spec| spec.side_effects.iter().chain([&spec.name]))
            .chain(&labelled)
            .collect();
        let is_near = |name: &str, known: &str| {
            strsim::damerau_levenshtein(&name.to_lowercase(), &known.to_lowercase())
                <= SLIP_DISTANCE.min(name.len() / 4)
        };
        let mut assumed = self.names();
        assumed.retain(|name| !known.iter().any(|known| is_near(name, known)));
        self.check_rules(tools, &assumed, ToolsSoFar::Some)
    }

    /// The same, where the `assumed` names of tools and labels count as known.
    pub fn check_beside(
        &self,
        tools: &[Arc<Definition>],
        assumed: &HashSet<&str>,
    ) -> Result<(), PolicyError> {
        self.check_rules(tools, assumed, ToolsSoFar::All)
    }

    fn check_rules(
        &self,
        tools: &[Arc<Definition>],
        assumed: &HashSet<&str>,
        so_far: ToolsSoFar,
    ) -> Result<(), PolicyError> {
        for tool in tools {
            self.tools.check_against(&self.source, tool.spec())?;
        }
        for rule in &self.rules {
            for pattern in rule.tools.iter().flatten() {
                self.known_tool(pattern.get_ref(), tools, assumed)
                    .map_err(|problem| self.source.error(pattern.span().start, problem))?;
            }
            self.check_labels(rule, tools, assumed)?;
            if so_far == ToolsSoFar::All {
                self.check_editable(rule, tools)?;
            }
            for condition in rule.conditions() {
                self.check_arguments(rule, condition, tools, so_far)?;
                self.check_history(condition, tools, assumed)?;
            }
        }
        Ok(())
    }

    fn known_tool(
        &self,
        pattern: &str,
        tools: &[Arc<Definition>],
        assumed: &HashSet<&str>,
    ) -> Result<(), String> {
        if self.allow_unknown_tools
            || assumed.contains(pattern)
            || tools.iter().any(|tool| glob_matches(pattern, &tool.name))
        {
            return Ok(());
        }
        let labelled = self.labelled_names();
        if labelled.iter().any(|name| glob_matches(pattern, name)) {
            return Ok(());
        }
        let names = tools
            .iter()
            .map(|tool| &*tool.name)
            .chain(labelled.iter().map(String::as_str));
        Err(format!(
            "unknown tool `{pattern}`{} {IF_ELSEWHERE}",
            nearest(pattern, names)
        ))
    }

    fn check_labels(
        &self,
        rule: &Rule,
        tools: &[Arc<Definition>],
        assumed: &HashSet<&str>,
    ) -> Result<(), PolicyError> {
        let known = || {
            tools
                .iter()
                .flat_map(|tool| &tool.spec().side_effects)
                .map(String::as_str)
                .chain([REQUIRES_APPROVAL])
                .chain(self.mcp.side_effects())
                .chain(
                    self.tools
                        .specs()
                        .flat_map(|spec| &spec.side_effects)
                        .map(String::as_str),
                )
                .chain(assumed.iter().copied())
        };
        match rule
            .side_effects
            .iter()
            .flatten()
            .find(|label| !known().any(|known| known == label.get_ref()))
        {
            Some(label) if !self.allow_unknown_tools => {
                let at = label.span().start;
                let label = label.get_ref();
                Err(self.source.error(
                    at,
                    format_args!(
                        "no tool has the side effect `{label}`{} {IF_ELSEWHERE}",
                        nearest(label, known())
                    ),
                ))
            }
            _ => Ok(()),
        }
    }

    /// Every tool that a rule reaches must have the arguments that it reads, unless it tells the tools apart itself.
    fn check_arguments(
        &self,
        rule: &Rule,
        condition: &Condition,
        tools: &[Arc<Definition>],
        so_far: ToolsSoFar,
    ) -> Result<(), PolicyError> {
        let may_reach_others = self.allow_unknown_tools
            || so_far == ToolsSoFar::Some
            || self.tools.specs().next().is_some();
        let reached: Vec<_> = tools.iter().filter(|tool| rule.reaches(tool)).collect();
        for path in &condition.mentions.arguments {
            let (having, lacking): (Vec<_>, Vec<_>) =
                reached.iter().partition(|tool| lacks(tool, path).is_none());
            let is_guarded = condition.is_guarded(path) && (!having.is_empty() || may_reach_others);
            // Tools of one name in different modules are never in one agent, and the rule is for one of them.
            let culprit = lacking.iter().find(|tool: &&&Arc<Definition>| {
                !having
                    .iter()
                    .any(|other: &&Arc<Definition>| other.name == tool.name)
            });
            if let Some(tool) = culprit.filter(|_| !is_guarded) {
                let name = path.join(".");
                let problem = lacks(tool, path).unwrap_or_default();
                let fix = if having.is_empty() {
                    String::new()
                } else {
                    format!(" (Narrow the rule, or write `has(args.{name}) && ..`.)")
                };
                return Err(self.source.error_at_word(
                    &condition.span,
                    &name,
                    format_args!("rule `{}`: {problem}{fix}", rule.name),
                ));
            }
        }
        Ok(())
    }

    fn check_history(
        &self,
        condition: &Condition,
        tools: &[Arc<Definition>],
        assumed: &HashSet<&str>,
    ) -> Result<(), PolicyError> {
        for (pattern, argument) in &condition.mentions.history {
            self.known_tool(pattern, tools, assumed)
                .map_err(|problem| self.source.error_at_word(&condition.span, pattern, problem))?;
            let Some(argument) = argument else { continue };
            let path: Vec<_> = argument.split('.').map(str::to_owned).collect();
            let problems = tools
                .iter()
                .filter(|tool| glob_matches(pattern, &tool.name))
                .map(|tool| lacks(tool, &path));
            if let Some(problem) = problems
                .collect::<Option<Vec<_>>>()
                .and_then(|all| all.into_iter().next())
            {
                return Err(self
                    .source
                    .error_at_word(&condition.span, argument, problem));
            }
        }
        Ok(())
    }
}
