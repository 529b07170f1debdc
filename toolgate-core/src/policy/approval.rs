//! What a `defer` rule asks of an approval: who may give it, how many must, and what they may change.

use std::sync::Arc;
use std::time::Duration;

use toml::Spanned;

use super::cel::{Condition, Facts, Settings, Subject};
use super::error::{PolicyError, Source};
use super::intent::Intent;
use super::parse::{on_a_large_stack, time_span};
use super::paths::Paths;
use super::rules::{Rule, Rules};
use crate::record::{Answer, History, KnownBy, Requirement};
use crate::tool::{Definition, nearest};

/// The keys as a policy has them.
pub(super) struct WrittenApproval {
    pub(super) approvers: Option<Spanned<String>>,
    pub(super) quorum: Option<Spanned<i64>>,
    pub(super) editable: Option<Vec<Spanned<String>>>,
    pub(super) remember: Option<Spanned<String>>,
    pub(super) ttl: Option<Spanned<String>>,
}

/// The keys, checked and compiled.
pub(super) struct ApprovalKeys {
    pub(super) approvers: Option<Condition>,
    pub(super) quorum: Option<u32>,
    editable: Vec<Spanned<String>>,
    remember: bool,
    ttl: Option<Duration>,
}

/// What one rule says about approving a call that it defers.
#[derive(Debug, Clone)]
pub struct Terms {
    /// Who must approve, if the rule says.
    pub requirement: Option<Requirement>,
    /// The arguments that an approver may change.
    pub editable: Vec<String>,
    /// Whether an approval may be extended to the rest of the session.
    pub remember: bool,
    /// How long the question and its approval last, if the rule says.
    pub ttl: Option<Duration>,
}

impl ApprovalKeys {
    /// Whether they say who must approve, or how many.
    pub(super) fn names_people(&self) -> bool {
        self.approvers.is_some() || self.quorum.is_some()
    }
}

impl WrittenApproval {
    pub(super) fn first_key(&self) -> Option<&'static str> {
        let keys = [
            ("approvers", self.approvers.is_some()),
            ("quorum", self.quorum.is_some()),
            ("editable", self.editable.is_some()),
            ("remember", self.remember.is_some()),
            ("ttl", self.ttl.is_some()),
        ];
        keys.into_iter()
            .find(|(_, is_set)| *is_set)
            .map(|(key, _)| key)
    }

    pub(super) fn compile(self, source: &Source) -> Result<ApprovalKeys, PolicyError> {
        if let Some(remember) = &self.remember
            && !remember.get_ref().trim().eq_ignore_ascii_case("session")
        {
            let problem = "`remember` can only be \"session\"; leave it out to be asked each time";
            return Err(source.error(remember.span().start, problem));
        }
        Ok(ApprovalKeys {
            approvers: self
                .approvers
                .map(|text| approvers(source, text))
                .transpose()?,
            quorum: self
                .quorum
                .map(|number| quorum(source, &number))
                .transpose()?,
            editable: self.editable.unwrap_or_default(),
            remember: self.remember.is_some(),
            ttl: self
                .ttl
                .map(|ttl| time_span(source, "ttl", &ttl))
                .transpose()?,
        })
    }
}

fn approvers(source: &Source, text: Spanned<String>) -> Result<Condition, PolicyError> {
    let condition = Condition::compile(source, text, Subject::Approver)?;
    if condition.mentions.resolves_paths {
        let problem = "an answer may be given on another machine, so `approvers` cannot use `under`; \
                       put that in `when`";
        return Err(source.error(condition.span.start, problem));
    }
    if condition.mentions.reads_leaks {
        let problem = "an answer is checked without the policy's groups, so `approvers` cannot use `call.leaks`; \
                       put that in `when`";
        return Err(source.error(condition.span.start, problem));
    }
    Ok(condition)
}

fn quorum(source: &Source, written: &Spanned<i64>) -> Result<u32, PolicyError> {
    match u32::try_from(*written.get_ref()) {
        Ok(people @ 1..=Requirement::MAX_QUORUM) => Ok(people),
        _ => {
            let problem = format!(
                "`quorum` is a number of people, from 1 to {}",
                Requirement::MAX_QUORUM
            );
            Err(source.error(written.span().start, problem))
        }
    }
}

impl Rules {
    /// What the rule with this name says about approvals, if there is one.
    pub fn terms(&self, name: &str) -> Option<Terms> {
        let keys = &self.rules.iter().find(|rule| rule.name == name)?.approval;
        let requirement = keys.names_people().then(|| Requirement {
            rule: name.to_owned(),
            approvers: keys
                .approvers
                .as_ref()
                .map(|condition| condition.text.clone()),
            time_zone: self.settings.time_zone.name().to_owned(),
            quorum: keys.quorum.unwrap_or(1),
            approved_by: Vec::new(),
        });
        Some(Terms {
            requirement,
            editable: keys
                .editable
                .iter()
                .map(|name| name.get_ref().clone())
                .collect(),
            remember: keys.remember,
            ttl: keys.ttl,
        })
    }

    /// Fails if a rule lets approvers edit an argument that none of its tools has.
    pub(super) fn check_editable(
        &self,
        rule: &Rule,
        tools: &[Arc<Definition>],
    ) -> Result<(), PolicyError> {
        let reached = tools.iter().filter(|tool| rule.reaches(tool));
        let names: Vec<_> = reached
            .flat_map(|tool| tool.schema().root().field_names())
            .collect();
        let is_unknown = |name: &&Spanned<String>| !names.contains(&name.get_ref().as_str());
        match rule.approval.editable.iter().find(is_unknown) {
            Some(name) if !names.is_empty() && !self.allow_unknown_tools => {
                let hint = nearest(name.get_ref(), &names);
                let problem = format!("no tool of this rule has the argument `{name}`{hint}");
                Err(self.source.error(name.span().start, problem))
            }
            _ => Ok(()),
        }
    }
}

impl Requirement {
    /// Checks that whoever gave this answer is among those whom the rule names.
    ///
    /// It needs nothing but the requirement, so a process without the policy comes to the same result as a worker.
    ///
    /// # Errors
    ///
    /// They are not, or the condition fails. The text says why.
    pub fn admits(
        &self,
        answer: &Answer,
        intent: &Intent,
        history: &History,
    ) -> Result<(), String> {
        let rule = &self.rule;
        if answer.known_by == KnownBy::TypedName {
            return Err(format!(
                "rule `{rule}` says who must approve, and a typed name does not show who you are; answer with your token"
            ));
        }
        let Some(text) = &self.approvers else {
            return Ok(());
        };
        let source = Source {
            origin: format!("rule `{rule}`"),
            text: text.clone(),
        };
        let written = Spanned::new(0..text.len(), text.clone());
        let condition = on_a_large_stack(&source, || approvers(&source, written));
        let condition = condition.map_err(|error| error.to_string())?;
        let settings = Settings {
            paths: Paths::none(),
            time_zone: self
                .time_zone
                .parse()
                .map_err(|_| "its time zone is not known")?,
            patterns: condition.mentions.patterns.iter().cloned().collect(),
            groups: Default::default(),
        };
        let facts = Facts::new(intent, history, &settings).with_approver(answer);
        match condition.holds(&facts) {
            Ok(true) => Ok(()),
            Ok(false) => Err(format!("rule `{rule}` takes an answer only where {text}")),
            Err(unjudged) => Err(format!("rule `{rule}`: {}", unjudged.problem)),
        }
    }
}
