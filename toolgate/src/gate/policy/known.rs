//! The tools that one guard checks its policy against.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use toolgate_core::policy::{Rules, ToolsSoFar};

use super::{Policy, PolicyError};
use crate::record::Digest;
use crate::tool::Definition;

/// Past this many, later tools are checked and not kept, in case a program makes tools without end.
const MAX_KEPT: usize = 20_000;

/// The tools that a guard was built with, and those that it has been given since.
pub(crate) struct KnownTools(Mutex<Known>);

struct Known {
    tools: HashMap<Digest, Arc<Definition>>,
    so_far: ToolsSoFar,
}

impl KnownTools {
    pub(crate) fn new(tools: Vec<Arc<Definition>>) -> Self {
        let tools = tools
            .into_iter()
            .map(|tool| (tool.digest(), tool))
            .collect();
        Self(Mutex::new(Known {
            tools,
            so_far: ToolsSoFar::Some,
        }))
    }

    /// Adds tools, unless a policy does not fit them.
    pub(crate) fn add<'a>(
        &self,
        tools: &[Arc<Definition>],
        so_far: ToolsSoFar,
        policies: impl Iterator<Item = &'a Policy>,
    ) -> Result<(), PolicyError> {
        let mut known = self.0.lock();
        let new: Vec<_> = tools
            .iter()
            .filter(|tool| !known.tools.contains_key(&tool.digest()))
            .cloned()
            .collect();
        if new.is_empty() && so_far <= known.so_far {
            return Ok(());
        }
        let all: Vec<_> = known.tools.values().chain(&new).cloned().collect();
        for policy in policies {
            check(&policy.latest_rules(), &all, so_far)?;
        }
        if known.tools.len() < MAX_KEPT {
            known
                .tools
                .extend(new.into_iter().map(|tool| (tool.digest(), tool)));
        }
        if so_far == ToolsSoFar::All {
            known.so_far = so_far;
        }
        Ok(())
    }

    pub(super) fn check(&self, rules: &Rules) -> Result<(), PolicyError> {
        let known = self.0.lock();
        check(
            rules,
            &known.tools.values().cloned().collect::<Vec<_>>(),
            known.so_far,
        )
    }
}

fn check(rules: &Rules, tools: &[Arc<Definition>], so_far: ToolsSoFar) -> Result<(), PolicyError> {
    match so_far {
        ToolsSoFar::Some => rules.check_for_slips(tools),
        ToolsSoFar::All => rules.check(tools),
    }
}
