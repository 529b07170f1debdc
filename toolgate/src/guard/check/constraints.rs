//! The constraints of Stage0's vocabulary that a caller can hold its own call to.

use super::OutsideCall;
use crate::gate::policy::UNLABELLED;
use crate::record::Decision;
use crate::tool::ToolSpec;

/// A constraint that is enforced. It only ever narrows what the policy gives.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Constraint {
    /// The call has no side effects.
    ReadOnly,
    /// A person must approve it.
    ApprovalRequired,
    /// The actor has one of these roles.
    RequiredRole(Vec<String>),
    /// It runs in and acts on only these environments.
    AllowedEnvironment(Vec<String>),
}

impl Constraint {
    /// Reads one, in any letter case and with spaces, `-` or `_` between its words. `None` for other free text.
    pub fn parse(text: &str) -> Option<Self> {
        let (name, values) = text.split_once([':', '=']).unwrap_or((text, ""));
        let values = || {
            values
                .split(',')
                .map(str::trim)
                .filter(|value| !value.is_empty())
                .map(str::to_owned)
                .collect()
        };
        match name.to_lowercase().replace([' ', '-', '_'], "").as_str() {
            "readonly" | "readonlyrole" | "nosideeffects" | "informationalonly" => {
                Some(Self::ReadOnly)
            }
            "approval" | "approvalrequired" | "humanapprovalrequired" | "humanreviewrequired" => {
                Some(Self::ApprovalRequired)
            }
            "requiredrole" => Some(Self::RequiredRole(values())),
            "allowedenvironment" => Some(Self::AllowedEnvironment(values())),
            _ => None,
        }
    }

    pub(super) fn objection(&self, call: &OutsideCall, tool: &ToolSpec) -> Option<Decision> {
        match self {
            // An unlabelled tool may be a read. It is deferred anyway, and a person decides.
            Self::ReadOnly => {
                let effect = tool
                    .side_effects
                    .iter()
                    .find(|label| *label != UNLABELLED)?;
                Some(Decision::deny(format!(
                    "The call must be read-only, and has the side effect `{effect}`."
                )))
            }
            Self::ApprovalRequired => Some(Decision::defer("The caller requires approval.")),
            Self::RequiredRole(roles) => {
                let role = call.actor.as_ref().and_then(|actor| actor.role.as_ref());
                let has_one = role.is_some_and(|role| roles.contains(role));
                (!has_one).then(|| {
                    Decision::deny("The actor does not have the role that `required_role` names.")
                })
            }
            Self::AllowedEnvironment(allowed) => {
                let named = &call.environments;
                let is_allowed = !named.is_empty()
                    && named
                        .iter()
                        .all(|environment| allowed.contains(environment));
                (!is_allowed).then(|| {
                    Decision::deny("The environment is not one that `allowed_environment` names.")
                })
            }
        }
    }
}
