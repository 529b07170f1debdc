//! The body of `POST /check`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::gate::Intent;
use crate::record::Fault;

const MAX_GOAL: usize = 8000;
const MAX_ITEMS: usize = 200;

/// A [`CheckRequest`] is outside the limits of Stage0's contract.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidRequest {
    /// The goal is blank, or too long.
    #[error("a goal must have 1 to {MAX_GOAL} characters")]
    Goal,
    /// There are too many tools or side effects.
    #[error("a check names at most {MAX_ITEMS} tools and {MAX_ITEMS} side effects")]
    TooManyItems,
}

/// What Stage0 is asked.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CheckRequest {
    /// What is to be done.
    pub goal: String,
    /// What counts as success.
    #[serde(default)]
    pub success_criteria: Vec<String>,
    /// The guardrails that the caller declares.
    #[serde(default)]
    pub constraints: Vec<String>,
    /// The tools' names.
    #[serde(default)]
    pub tools: Vec<String>,
    /// Their side effects.
    #[serde(default)]
    pub side_effects: Vec<String>,
    /// Facts about the caller and the run.
    #[serde(default)]
    pub context: Map<String, Value>,
    /// Asks for the paid plan's checks.
    #[serde(default)]
    pub pro: bool,
    /// Asks for one policy pack.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub policy_pack_version: String,
}

impl CheckRequest {
    /// A request with only a goal.
    pub fn new(goal: impl Into<String>) -> Self {
        Self {
            goal: goal.into(),
            success_criteria: Vec::new(),
            constraints: Vec::new(),
            tools: Vec::new(),
            side_effects: Vec::new(),
            context: Map::new(),
            pro: false,
            policy_pack_version: String::new(),
        }
    }

    pub(super) fn for_call(&self, intent: &Intent) -> Self {
        let tool = intent.tool();
        let progress = intent.progress();
        let mut request = self.clone();
        request.goal = format!("Execute tool: {}", tool.name);
        request.tools = vec![tool.name.clone()];
        request.side_effects.clone_from(&tool.side_effects);
        if request.success_criteria.is_empty() {
            request.success_criteria.push(format!(
                "{} completes with no effect beyond those declared",
                tool.name
            ));
        }
        // Only what toolgate itself enforces is declared on the user's behalf.
        if !tool.has_effects() {
            request.constraints.push("read-only".into());
        } else if tool.requires_approval() {
            request.constraints.push("approval required".into());
        }
        let actor = intent.actor();
        let approval = intent.approval_to_report();
        let facts = [
            ("agent_name", json!(intent.agent())),
            ("tool_name", json!(tool.name)),
            ("actor_id", json!(actor.map(|actor| &actor.id))),
            (
                "actor_role",
                json!(actor.and_then(|actor| actor.role.as_ref())),
            ),
            ("run_id", json!(intent.run_id())),
            ("current_iteration", json!(progress.turns)),
            ("retry_count", json!(progress.denials)),
            ("elapsed_seconds", json!(progress.elapsed.as_secs_f64())),
            ("current_tool", json!(tool.name)),
            ("recent_tools", json!(progress.recent_tools)),
            (
                "approval_status",
                json!(approval.map_or("none", |_| "approved")),
            ),
            ("approved_by", json!(approval.map(|approval| &approval.by))),
            ("approved_at", json!(approval.map(|approval| approval.at))),
            (
                "approval_reason",
                json!(approval.and_then(|approval| approval.note.as_ref())),
            ),
        ];
        for (key, fact) in facts {
            if !fact.is_null() {
                request.context.insert(key.to_owned(), fact);
            }
        }
        request
    }

    /// Checks it against the limits of Stage0's contract. The client does so before it sends one.
    ///
    /// # Errors
    ///
    /// The goal is blank or has more than 8,000 characters, or there are more than 200 tools or side effects.
    pub fn validate(&self) -> Result<(), InvalidRequest> {
        if self.goal.trim().is_empty() || self.goal.chars().count() > MAX_GOAL {
            return Err(InvalidRequest::Goal);
        }
        if self.tools.len() > MAX_ITEMS || self.side_effects.len() > MAX_ITEMS {
            return Err(InvalidRequest::TooManyItems);
        }
        Ok(())
    }

    pub(super) fn encode(&self, limit: usize) -> Result<Vec<u8>, Fault> {
        self.validate().map_err(Fault::new)?;
        let body = serde_json::to_vec(self).map_err(Fault::new)?;
        if body.len() > limit {
            return Err(Fault::new(format!(
                "the request to Stage0 has {} bytes, and the limit is {limit}",
                body.len()
            )));
        }
        Ok(body)
    }
}
