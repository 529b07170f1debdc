//! When effects ran, read off the journal for every organisation.

use std::time::Duration;

use super::for_each_line;
use super::sql::{Param, Sql, params};
use crate::journal::StoreError;
use crate::record::{CallId, Entry, Event, RunId, RunKind, SERVED_AGENT, Timestamp};

/// How long an effect that nobody saw end is taken to go on.
const MAY_GO_ON_FOR: Duration = Duration::from_secs(3600);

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
    /// Its worker saw it return or fail, and looked at the policy file.
    Seen(Timestamp),
    /// No worker saw it end, and it may have been running until this time.
    Unseen(Timestamp),
    /// It is running, or else it may be until this time.
    Open(Timestamp),
}

/// The effects of the runs that may have been under way between these two times.
pub(super) fn effects_around(
    sql: &mut dyn Sql,
    from: Timestamp,
    to: Timestamp,
) -> Result<Vec<Effect>, StoreError> {
    let condition = "started_at <= ?1 AND (updated_at >= ?2 OR status = 'running' OR status = 'paused' AND updated_at >= ?3)";
    effects_of(sql, condition, params![to, from, from.minus(MAY_GO_ON_FOR)])
}

/// The effects that a live worker is running.
pub(super) fn running_effects(sql: &mut dyn Sql) -> Result<Vec<Effect>, StoreError> {
    let now = sql.now()?;
    let mut effects = effects_of(sql, "status = 'running' AND lease_until > ?1", params![now])?;
    effects.retain(|effect| matches!(effect.end, End::Open(_)));
    Ok(effects)
}

fn effects_of(
    sql: &mut dyn Sql,
    condition: &str,
    params: &[Param<'_>],
) -> Result<Vec<Effect>, StoreError> {
    let mut effects = Vec::new();
    let statement =
        format!("SELECT no, id, updated_at, lease_until FROM toolgate_runs WHERE {condition}");
    for mut row in sql.query(&statement, params)? {
        let number = row.int()?;
        let run = row.parsed()?;
        let last_alive = row.time()?.max(row.time()?);
        let mut reader = RunEffects {
            run,
            is_session: false,
            served: Default::default(),
            last_alive,
            unended: Vec::new(),
            ended: Vec::new(),
        };
        for_each_line(sql, number, |_, _, body| {
            // A damaged event is for the audit to report. Passing over it can only leave an effect open.
            if let Ok(entry) = serde_json::from_slice(body) {
                reader.read(entry);
            }
            Ok(())
        })?;
        effects.extend(reader.ended);
        effects.extend(reader.unended);
    }
    Ok(effects)
}

struct RunEffects {
    run: RunId,
    is_session: bool,
    /// The effects that toolgate itself runs for MCP clients.
    served: std::collections::HashSet<CallId>,
    last_alive: Timestamp,
    unended: Vec<Effect>,
    ended: Vec<Effect>,
}

impl RunEffects {
    fn read(&mut self, Entry { at, event }: Entry) {
        match event {
            Event::Started(start) => self.is_session = start.kind == RunKind::Session,
            Event::Decided(judged) if judged.effect && judged.agent.starts_with(SERVED_AGENT) => {
                self.served.insert(judged.call);
            }
            Event::Began { call } => {
                let end = End::Open(self.last_alive.plus(MAY_GO_ON_FOR));
                self.unended.push(Effect {
                    run: self.run,
                    call,
                    began: at,
                    end,
                });
            }
            // A session's tool may run in another process, which does not look at the policy file.
            Event::Returned { call, .. } if self.is_session && !self.served.contains(&call) => {
                self.end(call, End::Unseen(at))
            }
            Event::Returned { call, .. } => self.end(call, End::Seen(at)),
            Event::Answered { call, .. } => self.end(call, End::Unseen(at)),
            // A tool that timed out may still be running.
            Event::Lost { call, .. } => {
                for effect in self.unended.iter_mut().filter(|effect| effect.call == call) {
                    effect.end = End::Unseen(at.plus(MAY_GO_ON_FOR));
                }
            }
            // The worker died, and what it was running with it.
            Event::Resumed { .. } => {
                let was_running = self
                    .unended
                    .extract_if(.., |effect| matches!(effect.end, End::Open(_)));
                self.ended.extend(was_running.map(|effect| Effect {
                    end: End::Unseen(at),
                    ..effect
                }));
            }
            _ => {}
        }
    }

    fn end(&mut self, call: CallId, end: End) {
        let attempts = self.unended.extract_if(.., |effect| effect.call == call);
        self.ended
            .extend(attempts.map(|effect| Effect { end, ..effect }));
    }
}
