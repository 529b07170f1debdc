//! Whether a person may give an answer, and make the edit in it. A worker checks the person again before the call runs.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use toolgate_core::policy::Intent;

use super::sql::Sql;
use super::tools::read_spec;
use super::{RunRow, Settings, Store};
use crate::journal::StoreError;
use crate::record::{Answer, Choice, PendingCall, RunState, is_same_value};
use crate::tool::{Definition, ToolSpec};

/// Checks an answer against what the question's rules ask, and fills in the rules that it meets and its whole arguments.
pub(super) fn complete(
    sql: &mut dyn Sql,
    store: &Store,
    settings: &Settings,
    row: &RunRow,
    call: &PendingCall,
    answer: &mut Answer,
) -> Result<(), StoreError> {
    let id = call.id;
    let forbidden =
        |problem: String| StoreError::Forbidden(format!("cannot answer {id}: {problem}"));
    let invalid = |problem: String| StoreError::Refused(format!("cannot answer {id}: {problem}"));
    answer.by = answer.by.trim().to_owned();
    answer.meets.clear();
    // A lapse is nobody's answer.
    if answer.choice == Choice::Expired {
        return Ok(());
    }
    if answer.choice == Choice::Approved && call.needs_other_person && call.is_actor(&answer.by) {
        return Err(invalid(format!(
            "the policy forbids {} to approve their own run; ask someone else",
            answer.by
        )));
    }
    if answer.remember && call.rememberable.is_empty() {
        return Err(invalid(
            "none of its rules has `remember`; approve this call alone".into(),
        ));
    }
    if call.requirements.is_empty() && answer.args.is_none() {
        return Ok(());
    }

    let tool = definition(sql, store, call)?;
    if !call.requirements.is_empty() {
        let (intent, state) = as_judged(sql, store, settings, row, call, &tool)?;
        let mut refusals = Vec::new();
        for requirement in &call.requirements {
            match requirement.admits(answer, &intent, &state.history) {
                Ok(()) => answer.meets.push(requirement.rule.clone()),
                Err(refusal) => refusals.push(refusal),
            }
        }
        if answer.meets.is_empty() {
            return Err(forbidden(format!(
                "{} may not answer it: {}",
                answer.by,
                refusals.join("; ")
            )));
        }
    }

    let Some(given) = answer.args.take() else {
        return Ok(());
    };
    let Value::Object(given) = &*given else {
        return Err(invalid("`args` is an object with the edited values".into()));
    };
    let changed = changed_values(call, given);
    if let Some(name) = changed.keys().find(|name| !may_edit(call, answer, name)) {
        let names = call
            .editable
            .iter()
            .map(|editable| editable.argument.as_str());
        let names: Vec<_> = names.filter(|name| may_edit(call, answer, name)).collect();
        let may = if names.is_empty() {
            "nothing".into()
        } else {
            names.join(", ")
        };
        return Err(forbidden(format!(
            "{} may not edit {name:?}; they may edit {may}",
            answer.by
        )));
    }
    if !changed.is_empty() {
        let mut args = call.args.as_object().cloned().unwrap_or_default();
        args.extend(changed);
        let args = tool.schema().read(&Value::Object(args).to_string());
        let args = args
            .map_err(|problem| invalid(format!("the edited arguments are not valid: {problem}")))?;
        answer.args = Some(Arc::new(args));
    }
    Ok(())
}

/// A waiting call as a condition sees it now, with the state of its session.
pub(super) fn as_judged(
    sql: &mut dyn Sql,
    store: &Store,
    settings: &Settings,
    row: &RunRow,
    call: &PendingCall,
    tool: &Arc<Definition>,
) -> Result<(Intent, RunState), StoreError> {
    let state = row.fold(sql, store.org(), &settings.trusted)?;
    let start = state
        .start
        .as_ref()
        .ok_or_else(|| StoreError::damaged("a run has no start"))?;
    let args = call.args.clone();
    let intent = Intent::in_run(start, &call.agent, call.call, tool, args, sql.now()?);
    Ok((intent, state))
}

/// The tool as the question names it. Another program's may have only labels, and so takes any arguments.
pub(super) fn definition(
    sql: &mut dyn Sql,
    store: &Store,
    call: &PendingCall,
) -> Result<Arc<Definition>, StoreError> {
    let recorded = read_spec(sql, store.org(), &call.tool, call.definition)?;
    let spec = recorded.unwrap_or_else(|| {
        let mut spec = ToolSpec::new(&*call.tool, "", json!({"type": "object"}), &[]);
        spec.side_effects.clone_from(&call.side_effects);
        spec
    });
    Definition::new(spec).map_err(StoreError::damaged)
}

/// A form may send back every value, and only those that differ are edits.
fn changed_values(call: &PendingCall, given: &Map<String, Value>) -> Map<String, Value> {
    let mut changed = given.clone();
    changed.retain(|name, value| !is_same_value(&call.args[name.as_str()], value));
    changed
}

fn may_edit(call: &PendingCall, answer: &Answer, argument: &str) -> bool {
    let is_open_to_them = |rule: &String| {
        answer.meets.contains(rule)
            || call
                .requirements
                .iter()
                .all(|requirement| requirement.rule != *rule)
    };
    call.editable
        .iter()
        .any(|editable| editable.argument == argument && is_open_to_them(&editable.rule))
}
