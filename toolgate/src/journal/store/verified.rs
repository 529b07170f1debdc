//! Reads a run for acting on it: its chain and seal must verify, and it must not be behind its high-water mark.

use super::marks::{HighWater, Marked};
use super::sql::Sql;
use super::{RunRow, Settings, Store};
use crate::journal::read_chain::ReadChain as _;
use crate::journal::seal::Chain;
use crate::journal::{StoreError, TrustedKeys};
use crate::record::{RunId, RunState, Start};

/// What this machine has seen of a session. It is read before the session is.
pub(crate) struct SessionMark {
    position: u64,
    run: RunId,
    events: Option<HighWater>,
}

impl Store {
    pub(in crate::journal) fn run_mark(
        &self,
        settings: &Settings,
        id: RunId,
    ) -> Result<Option<HighWater>, StoreError> {
        self.marks
            .get(&self.org, Marked::Run(id), settings.generation)
    }

    pub(in crate::journal) fn session_mark(
        &self,
        settings: &Settings,
        tenant: Option<&str>,
        key: &str,
    ) -> Result<Option<SessionMark>, StoreError> {
        let marked = Marked::Session { tenant, key };
        let Some(mark) = self.marks.get(&self.org, marked, settings.generation)? else {
            return Ok(None);
        };
        let run = mark.detail.parse().map_err(StoreError::damaged)?;
        Ok(Some(SessionMark {
            position: mark.count,
            run,
            events: self.run_mark(settings, run)?,
        }))
    }

    /// Notes a run that has verified. On one machine its writer has done so already.
    pub(in crate::journal) fn mark_seen(
        &self,
        settings: &Settings,
        row: &RunRow,
        state: &RunState,
    ) -> Result<(), StoreError> {
        let Some(start) = state.start.as_ref().filter(|_| self.spans_machines()) else {
            return Ok(());
        };
        let mut marks = vec![run_mark(start, row.seal.events, settings.generation)];
        marks.extend(session_mark(start, settings.generation));
        self.marks.raise(&self.org, &marks)
    }
}

pub(super) fn run_mark(start: &Start, events: u64, generation: i64) -> (Marked<'_>, HighWater) {
    let mark = HighWater {
        generation,
        count: events,
        detail: String::new(),
    };
    (Marked::Run(start.run), mark)
}

pub(super) fn session_mark(start: &Start, generation: i64) -> Option<(Marked<'_>, HighWater)> {
    let marked = Marked::Session {
        tenant: start.tenant.as_deref(),
        key: start.session.as_deref()?,
    };
    let mark = HighWater {
        generation,
        count: start.position.into(),
        detail: start.run.to_string(),
    };
    Some((marked, mark))
}

/// Fails if the store has less of a run than this machine has seen.
pub(crate) fn check_run_mark(
    id: RunId,
    row: Option<&RunRow>,
    mark: Option<&HighWater>,
) -> Result<(), StoreError> {
    let events = row.map_or(0, |row| row.seal.events);
    if mark.is_some_and(|mark| events < mark.count) {
        return Err(StoreError::PutBack(format!("run {id}")));
    }
    Ok(())
}

impl SessionMark {
    /// The session's latest run.
    pub(crate) fn run(&self) -> RunId {
        self.run
    }

    /// Fails unless the session's last run is the marked one, with all its events, or a later one.
    pub(crate) fn check(&self, last: Option<&RunRow>) -> Result<(), StoreError> {
        match last {
            Some(last) if last.summary.id == self.run => {
                check_run_mark(self.run, Some(last), self.events.as_ref())
            }
            Some(last) if u64::from(last.position) > self.position => Ok(()),
            _ => Err(StoreError::PutBack(format!(
                "the session of run {}",
                self.run
            ))),
        }
    }
}

impl RunRow {
    /// Verifies the run and its session's earlier ones, and folds them.
    pub(crate) fn fold(
        &self,
        sql: &mut dyn Sql,
        org: &str,
        keys: &TrustedKeys,
    ) -> Result<RunState, StoreError> {
        let mut state = RunState::default();
        for row in self.earlier_in_session(sql, org)?.iter().chain([self]) {
            row.fold_onto(&mut state, sql, org, keys)?;
        }
        Ok(state)
    }

    /// Verifies this run, and adds it to the state that the earlier runs of its session left.
    pub(crate) fn fold_onto(
        &self,
        state: &mut RunState,
        sql: &mut dyn Sql,
        org: &str,
        keys: &TrustedKeys,
    ) -> Result<(), StoreError> {
        // A run begins only after the one before it has ended.
        let follows_an_end = state.start.is_none() || state.status.is_final();
        let position = state.start.as_ref().map_or(0, |last| last.position + 1);
        let chain = Chain::read(sql, org, self, |chain, body| {
            state.apply(&chain.parse(body)?);
            Ok(())
        })?;
        chain.verify(&self.seal, keys)?;
        let is_in_place = state
            .start
            .as_ref()
            .is_some_and(|start| start.run == self.summary.id && start.position == position);
        if !is_in_place || !follows_an_end {
            return Err(StoreError::tampered(
                self.summary.id,
                "an earlier run of its session is missing or cut",
            ));
        }
        Ok(())
    }
}
