//! When effects ran, read off the journal for every organisation.

use super::for_each_line;
use super::sql::{Param, Sql, params};
use crate::journal::StoreError;
use crate::record::{CallId, Entry, Event, RunId, Timestamp};

/// One attempt at a call with side effects.
#[derive(Debug, PartialEq)]
pub(super) struct Effect {
    pub(super) run: RunId,
    pub(super) call: CallId,
    pub(super) began: Timestamp,
    pub(super) end: End,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum End {
    /// Its worker saw it return, fail or time out.
    Seen(Timestamp),
    /// Its worker died, and another took the run up at this time.
    Interrupted(Timestamp),
    /// It is running, or its worker died.
    Open,
}

/// The effects of the runs that may have been under way between these two times.
pub(super) fn effects_around(sql: &mut dyn Sql, from: Timestamp, to: Timestamp) -> Result<Vec<Effect>, StoreError> {
    effects_of(sql, "started_at <= ?1 AND (updated_at >= ?2 OR status = 'running')", params![to, from])
}

/// The effects that a live worker is running.
pub(super) fn running_effects(sql: &mut dyn Sql) -> Result<Vec<Effect>, StoreError> {
    let now = sql.now()?;
    let mut effects = effects_of(sql, "status = 'running' AND lease_until > ?1", params![now])?;
    effects.retain(|effect| effect.end == End::Open);
    Ok(effects)
}

fn effects_of(sql: &mut dyn Sql, condition: &str, params: &[Param<'_>]) -> Result<Vec<Effect>, StoreError> {
    let mut effects = Vec::new();
    for mut row in sql.query(&format!("SELECT no, id FROM toolgate_runs WHERE {condition}"), params)? {
        let number = row.int()?;
        let run = row.parsed()?;
        // A run has one effect at a time.
        let mut open: Option<Effect> = None;
        for_each_line(sql, number, |_, _, body| {
            // A damaged event is for the audit to report. Passing over it can only leave an effect open.
            let Ok(Entry { at, event }) = serde_json::from_slice(body) else { return Ok(()) };
            match event {
                Event::Began { call } => effects.extend(open.replace(Effect { run, call, began: at, end: End::Open })),
                Event::Returned { call, .. } | Event::Lost { call, .. } => {
                    let ended = open.take_if(|effect| effect.call == call);
                    effects.extend(ended.map(|effect| Effect { end: End::Seen(at), ..effect }));
                }
                Event::Resumed { .. } => {
                    effects.extend(open.take().map(|effect| Effect { end: End::Interrupted(at), ..effect }));
                }
                _ => {}
            }
            Ok(())
        })?;
        effects.extend(open);
    }
    Ok(effects)
}
