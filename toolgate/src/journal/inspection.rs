//! A run as a person looks into it: every event that can be read, and what is wrong with the rest.

use std::collections::BTreeMap;

use super::sql::{blocking, params};
use super::store::{Access, RunRow, Sql, check_run_mark, for_each_line};
use super::{RunSummary, Store, StoreError};
use crate::record::{
    Answer, CallId, Cost, Entry, PendingCall, RunId, RunState, Thread, ToolCall, Usage,
};

/// All that a store has of one run, from one snapshot. With a `problem`, none of it is to be believed.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Inspection {
    /// Its summary.
    pub summary: RunSummary,
    /// Its events, in order. One that does not read is `None`.
    pub entries: Vec<Option<Entry>>,
    /// Every call that was asked for.
    pub calls: BTreeMap<CallId, RequestedCall>,
    /// The tokens that it used.
    pub usage: Usage,
    /// What its models cost, as [`RunRecord::cost`](super::RunRecord::cost) gives it.
    pub cost: Option<Cost>,
    /// Why it does not verify, in the words of [`Store::verify`].
    pub problem: Option<String>,
    /// The position of the first event that does not follow from those before it, or from the run's row.
    pub changed_event: Option<usize>,
    /// The signed answers that no worker has moved into the run yet, oldest first.
    pub untaken_answers: Vec<(PendingCall, Answer)>,
    /// Who cancelled it.
    pub cancelled_by: Option<String>,
    /// It says that it is running, and the process that ran it is gone.
    pub is_interrupted: bool,
    /// The run before it in its session.
    pub previous: Option<RunId>,
    /// The run after it.
    pub next: Option<RunId>,
}

/// A call as it was first asked for.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct RequestedCall {
    /// The position of the event that asked for it.
    pub event: usize,
    /// The conversation that it belongs to.
    pub thread: Thread,
    /// The tool and the arguments.
    pub request: ToolCall,
}

impl Store {
    /// Reads and checks a run, however damaged its events are.
    ///
    /// # Errors
    ///
    /// The store cannot be read, or has no such run, or the run's own row does not read.
    pub async fn inspect_run(&self, id: RunId) -> Result<Inspection, StoreError> {
        let store = self.clone();
        blocking(move || store.inspect(id)).await
    }

    fn inspect(&self, id: RunId) -> Result<Inspection, StoreError> {
        let settings = self.read_settings()?;
        let mark = self.run_mark(&settings, id)?;
        self.transact(Access::Read, |sql, org| {
            let row = self.run_row(sql, id)?;
            let entries = read_entries(sql, &row)?;

            let mut linked = 0;
            let checked = self
                .check_row(sql, &row, &settings.trusted, |_| linked += 1)
                .and_then(|()| check_run_mark(id, Some(&row), mark.as_ref()))
                .and_then(|()| self.untaken_answers(sql, &settings, &row));
            let (untaken_answers, problem) = match checked {
                Ok(answers) => (answers, None),
                Err(StoreError::Tampered { problem, .. }) => (Vec::new(), Some(problem)),
                Err(error @ StoreError::PutBack(_)) => (Vec::new(), Some(error.to_string())),
                Err(error) => return Err(error),
            };

            let (state, calls) = fold(&entries);
            let kind = state.start.as_ref().map(|start| start.kind);
            let logged = settings.cancelled.get(&id).map(ToString::to_string);
            Ok(Inspection {
                problem,
                changed_event: (linked < entries.len()).then_some(linked),
                entries,
                calls,
                usage: state.usage,
                cost: state.cost(),
                untaken_answers,
                cancelled_by: logged.or_else(|| row.cancelled_by.clone()),
                is_interrupted: row.is_interrupted(kind, sql.now()?),
                previous: neighbour(sql, org, &row, -1)?,
                next: neighbour(sql, org, &row, 1)?,
                summary: row.summary,
            })
        })
    }
}

fn read_entries(sql: &mut dyn Sql, row: &RunRow) -> Result<Vec<Option<Entry>>, StoreError> {
    let mut entries = Vec::new();
    let read = for_each_line(sql, row.no, |_, _, body| {
        entries.push(serde_json::from_slice(body).ok());
        Ok(())
    });
    match read {
        Ok(()) => {}
        // A row whose columns do not read ends the list, and the check reports it.
        Err(StoreError::Damaged(_)) => entries.push(None),
        Err(error) => return Err(error),
    }
    Ok(entries)
}

/// No event has the id of a call that it asks for. The fold gives those out.
fn fold(entries: &[Option<Entry>]) -> (RunState, BTreeMap<CallId, RequestedCall>) {
    let mut state = RunState::default();
    let mut calls = BTreeMap::new();
    // Past an event that does not read, the ids could be wrong.
    for (event, entry) in entries.iter().map_while(Option::as_ref).enumerate() {
        state.apply(entry);
        for (id, open) in state.open.iter().rev() {
            if calls.contains_key(id) {
                break;
            }
            let call = RequestedCall {
                event,
                thread: open.thread,
                request: open.request.clone(),
            };
            calls.insert(*id, call);
        }
    }
    (state, calls)
}

/// The run that is `step` places from this one in its session.
fn neighbour(
    sql: &mut dyn Sql,
    org: &str,
    row: &RunRow,
    step: i64,
) -> Result<Option<RunId>, StoreError> {
    let Some(session) = &row.summary.session else {
        return Ok(None);
    };
    let tenant = row.summary.tenant.as_deref().unwrap_or_default();
    let found = sql.first(
        "SELECT id FROM toolgate_runs WHERE org = ?1 AND session = ?2 AND tenant = ?3 AND position = ?4",
        params![org, session, tenant, i64::from(row.position) + step],
    )?;
    Ok(found.and_then(|mut row| row.parsed().ok()))
}
