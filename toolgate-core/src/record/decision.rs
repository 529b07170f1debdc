//! What gates say about a call, and how their answers combine.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize};

use super::{ApprovalId, Reason};

/// Whether a call may run. Verdicts are ordered from the most lenient to the strictest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Verdict {
    /// It runs.
    Allow,
    /// It waits for a person.
    Defer,
    /// It does not run, and the model is told why.
    Deny,
}

impl Verdict {
    /// `ALLOW`, `DEFER` or `DENY`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Allow => "ALLOW",
            Self::Defer => "DEFER",
            Self::Deny => "DENY",
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// A text is not the name of a verdict.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0:?} is not a verdict; write allow, defer or deny")]
pub struct InvalidVerdict(String);

impl FromStr for Verdict {
    type Err = InvalidVerdict;

    /// Reads a verdict in any letter case.
    fn from_str(text: &str) -> Result<Self, InvalidVerdict> {
        let mut all = [Self::Allow, Self::Defer, Self::Deny].into_iter();
        all.find(|verdict| verdict.as_str().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| InvalidVerdict(text.to_owned()))
    }
}

impl<'de> Deserialize<'de> for Verdict {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(serde::de::Error::custom)
    }
}

/// One gate's verdict on one call, in Stage0's shape.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Decision {
    /// The verdict.
    pub verdict: Verdict,
    /// Why. The model reads this on a DENY, and the approver on a DEFER.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// The gate's own id for this check, if it has one.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub request_id: String,
    /// Which version of the gate's policy decided.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub policy_version: String,
    /// From 0 to 100, if the gate scores risk.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub risk_score: Option<f64>,
    /// What the gate found wrong.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub issues: Vec<Issue>,
    /// What the gate would have the approver consider.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub questions: Vec<String>,
    /// The policy rules that made it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<RuleMatch>,
}

impl Decision {
    /// A verdict with its reason.
    pub fn new(verdict: Verdict, reason: impl Into<String>) -> Self {
        Self {
            verdict,
            reason: reason.into(),
            request_id: String::new(),
            policy_version: String::new(),
            risk_score: None,
            issues: Vec::new(),
            questions: Vec::new(),
            rules: Vec::new(),
        }
    }

    /// This gate has no objection.
    pub fn allow() -> Self {
        Self::new(Verdict::Allow, "")
    }

    /// The call must not run.
    pub fn deny(reason: impl Into<String>) -> Self {
        Self::new(Verdict::Deny, reason)
    }

    /// A person must approve the call.
    pub fn defer(reason: impl Into<String>) -> Self {
        Self::new(Verdict::Defer, reason)
    }
}

/// A finding that came with a decision.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Issue {
    /// Such as `APPROVAL_REQUIRED`.
    pub code: String,
    /// `LOW`, `MEDIUM`, `HIGH`, `CRITICAL`, or whatever else the gate wrote, in upper case.
    pub severity: String,
    /// The finding in words.
    pub message: String,
}

/// A policy rule that made a decision.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RuleMatch {
    /// The rule's name.
    pub name: String,
    /// Its reason.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
}

/// A gate could not decide. The call is stopped, and no approval overrides that.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Fault {
    /// What went wrong.
    pub message: String,
    /// The gate's id for the failed check, if it has one.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub request_id: String,
    /// What the model is told to do about it. The message may quote a third party, so the model never reads that.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub advice: String,
}

impl Fault {
    /// The same, with the gate's id for the check.
    #[must_use]
    pub fn with_request_id(self, request_id: impl Into<String>) -> Self {
        Self {
            request_id: request_id.into(),
            ..self
        }
    }

    /// A fault with this cause.
    pub fn new(cause: impl fmt::Display) -> Self {
        Self {
            message: cause.to_string(),
            request_id: String::new(),
            advice: String::new(),
        }
    }
}

/// A decision, or the failure to reach one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GateAnswer {
    /// The gate decided.
    Decision(Arc<Decision>),
    /// It could not.
    Fault(Fault),
}

/// What one gate said.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Opinion {
    /// The gate's name. The embedded engine is `policy`.
    pub gate: Arc<str>,
    /// Its answer.
    pub answer: GateAnswer,
}

impl Opinion {
    /// A gate's answer, under its name.
    pub fn new(gate: &Arc<str>, answer: Result<Arc<Decision>, Fault>) -> Self {
        Self {
            gate: gate.clone(),
            answer: answer.map_or_else(GateAnswer::Fault, GateAnswer::Decision),
        }
    }

    /// The decision, unless this is a fault.
    pub fn decision(&self) -> Option<&Decision> {
        match &self.answer {
            GateAnswer::Decision(decision) => Some(decision),
            GateAnswer::Fault(_) => None,
        }
    }

    /// The verdict that it counts as: a fault stops a call as a DENY does.
    pub fn verdict(&self) -> Verdict {
        self.decision()
            .map_or(Verdict::Deny, |decision| decision.verdict)
    }

    /// The decision's reason, or the fault's cause.
    pub fn reason(&self) -> &str {
        match &self.answer {
            GateAnswer::Decision(decision) => &decision.reason,
            GateAnswer::Fault(fault) => &fault.message,
        }
    }

    /// The gate's id for the check, or an empty string.
    pub fn request_id(&self) -> &str {
        match &self.answer {
            GateAnswer::Decision(decision) => &decision.request_id,
            GateAnswer::Fault(fault) => &fault.request_id,
        }
    }

    /// Each separate reason that this gate has to defer, as an approver is shown them.
    pub fn reasons_to_defer(&self) -> Vec<Reason> {
        let Some(decision) = self
            .decision()
            .filter(|decision| decision.verdict == Verdict::Defer)
        else {
            return Vec::new();
        };
        let reason = |rule: Option<&String>, text: &str| Reason {
            gate: self.gate.to_string(),
            rule: rule.cloned(),
            text: text.to_owned(),
        };
        if !decision.rules.is_empty() {
            return decision
                .rules
                .iter()
                .map(|rule| reason(Some(&rule.name), &rule.reason))
                .collect();
        }
        let unsaid = decision
            .issues
            .iter()
            .filter(|issue| !decision.reason.contains(&issue.message));
        let unsaid = unsaid.map(|issue| reason(Some(&issue.code), &issue.message));
        std::iter::once(reason(None, &decision.reason))
            .chain(unsaid)
            .collect()
    }
}

/// All the gates' answers on one call, and what follows from them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ruling {
    /// The strictest verdict, or ALLOW where an approval answers every reason to defer.
    pub verdict: Verdict,
    /// What each gate said.
    pub opinions: Vec<Opinion>,
    /// The approval that turned a DEFER into this ALLOW.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval: Option<ApprovalId>,
    /// What the shadow policy would have said. It decides nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shadow: Option<Opinion>,
}

impl Ruling {
    /// The strictest of these opinions wins. With none, the call is denied.
    pub fn of(opinions: Vec<Opinion>) -> Self {
        let verdict = opinions
            .iter()
            .map(Opinion::verdict)
            .max()
            .unwrap_or(Verdict::Deny);
        Self {
            verdict,
            opinions,
            approval: None,
            shadow: None,
        }
    }

    /// What the model is told of a DENY.
    pub fn denial_for_model(&self) -> String {
        match self
            .deciding()
            .map(|opinion| (&opinion.gate, &opinion.answer))
        {
            // The cause is for the operator. It may quote a third party, which would taint the run.
            Some((gate, GateAnswer::Fault(fault))) => {
                let stopped =
                    format!("DENY: not run, because gate `{gate}` could not check the call");
                if fault.advice.is_empty() {
                    format!("{stopped}.")
                } else {
                    format!("{stopped}: {}.", fault.advice)
                }
            }
            _ => format!(
                "DENY: this call is not permitted and was not run. {}",
                self.reason()
            ),
        }
    }

    /// The first of the strictest opinions, a real DENY ahead of a fault.
    pub fn deciding(&self) -> Option<&Opinion> {
        self.opinions
            .iter()
            .rev()
            .max_by_key(|opinion| (opinion.verdict(), opinion.decision().is_some()))
    }

    /// The call was stopped only because a gate could not decide.
    pub fn is_fault(&self) -> bool {
        self.deciding()
            .is_some_and(|opinion| opinion.decision().is_none())
    }

    /// The deciding opinion's reason.
    pub fn reason(&self) -> &str {
        self.deciding().map_or("", Opinion::reason)
    }

    /// Every reason that a gate has to defer, each once.
    pub fn reasons_to_defer(&self) -> Vec<Reason> {
        let mut reasons = Vec::new();
        for reason in self.opinions.iter().flat_map(Opinion::reasons_to_defer) {
            if !reasons.contains(&reason) {
                reasons.push(reason);
            }
        }
        reasons
    }
}
