//! Takes a run's events out of the store, for pruning and for erasure.
//!
//! The run's row stays, with a signed tombstone, so its id is never free again and checkpoints still verify.

use std::collections::BTreeSet;

use super::activity::blocked_name;
use super::runs::lease_is_free;
use super::sql::{Access, Sql, params};
use super::{RunRow, Store};
use crate::journal::read_chain::ReadChain as _;
use crate::journal::run_log::encode;
use crate::journal::seal::{Chain, Erasure, SealedRun, Tombstone};
use crate::journal::{SigningKey, StoreError, TrustedKeys};
use crate::record::{
    Answer, CallId, Digest, Entry, Event, PendingCall, PendingKind, RunId, RunState, RunStatus,
    Seal, Timestamp,
};

/// How many events one transaction removes, but for a session, which goes whole. It must fit the reserve on a full disk.
pub(super) const BATCH_EVENTS: u64 = 500;

/// A run that has verified.
pub(super) struct VerifiedRun {
    pub(super) row: RunRow,
    /// The hash of each event.
    heads: Vec<Digest>,
    /// The time of its last event. The row's own time is not signed, and could be set back.
    pub(super) last_at: Timestamp,
    /// The effects that began and have no result in the run.
    unfinished_effects: Vec<CallId>,
}

impl VerifiedRun {
    /// `visit` is shown each event, before the run is known to verify.
    pub(super) fn read(
        sql: &mut dyn Sql,
        org: &str,
        row: RunRow,
        keys: &TrustedKeys,
        mut visit: impl FnMut(&Entry),
    ) -> Result<Self, StoreError> {
        let has_ended = row.seal.status.is_final() || row.cancelled_by.is_some();
        let mut heads = Vec::new();
        let mut last_at = Timestamp::default();
        let mut state = RunState::default();
        let chain = Chain::read(sql, org, &row, |chain, body| {
            let entry = chain.parse(body)?;
            heads.push(chain.head());
            last_at = entry.at;
            visit(&entry);
            if !has_ended {
                state.apply(&entry);
            }
            Ok(())
        })?;
        chain.verify(&row.seal, keys)?;
        let begun = state.open.iter().filter(|(_, open)| open.attempts > 0);
        Ok(Self {
            row,
            heads,
            last_at,
            unfinished_effects: begun.map(|(call, _)| *call).collect(),
        })
    }

    /// Whether an effect may have happened, and a person has yet to say. `untaken` are the answers that wait for a worker.
    pub(super) fn has_unknown_outcome(&self, untaken: &[(PendingCall, Answer)]) -> bool {
        let is_settled = |call: &CallId| {
            let mut asked = untaken.iter().map(|(asked, _)| asked);
            asked.any(|asked| asked.call == *call && asked.kind == PendingKind::UnknownOutcome)
        };
        !self.unfinished_effects.iter().all(is_settled)
    }

    /// Signs the run's tombstone. One that has not ended is first cancelled.
    pub(super) fn into_removal(
        mut self,
        org: &str,
        key: &SigningKey,
        erasure: Option<&Erasure>,
        now: Timestamp,
    ) -> Removal {
        let id = self.row.summary.id;
        let mut seal = self.row.seal.clone();
        if !seal.status.is_final() {
            let event = Event::Cancelled {
                by: "its removal".into(),
            };
            let head = seal.head.then(encode(&Entry { at: now, event }).as_bytes());
            self.heads.push(head);
            seal = key.seal(org, id, seal.events + 1, head, RunStatus::Cancelled);
        }
        let session = self
            .row
            .summary
            .session
            .as_deref()
            .filter(|_| erasure.is_none());
        let run = SealedRun {
            org,
            id,
            session,
            seal: &seal,
        };
        Removal {
            tombstone: Tombstone::new(key, run, &self.heads, erasure, now),
            row: self.row,
            seal,
            blocked: BTreeSet::new(),
        }
    }
}

/// What is to become of one run.
pub(super) struct Removal {
    /// As it was read.
    pub(super) row: RunRow,
    pub(super) seal: Seal,
    pub(super) tombstone: Tombstone,
    /// Its blocked requests, whose counts go with it if it is erased.
    pub(super) blocked: BTreeSet<String>,
}

/// Adds an event's blocked request, as the counts name it.
pub(super) fn note_blocked(entry: &Entry, blocked: &mut BTreeSet<String>) {
    if let Event::Exchanged(exchange) = &entry.event {
        blocked.extend(blocked_name(exchange));
    }
}

impl Store {
    /// Removes these groups of runs in one transaction, and returns those that had gone on since they were read.
    ///
    /// A group is a session or a lone run. It goes whole or not at all, since its history is a fold over all its runs.
    pub(super) fn remove_runs(
        &self,
        groups: Vec<Vec<Removal>>,
    ) -> Result<Vec<Vec<Removal>>, StoreError> {
        let changed = self.transact(Access::Write, |sql, org| {
            sql.lock("prune")?;
            let mut changed = Vec::new();
            for group in groups {
                if !claim(sql, org, &group)? {
                    changed.push(group);
                    continue;
                }
                for removal in &group {
                    remove(sql, org, removal)?;
                }
            }
            Ok(changed)
        })?;
        self.database.checkpoint()?;
        Ok(changed)
    }
}

/// Whether a group is still as it was read, and no worker holds it. The new epoch shuts out one that has stalled.
fn claim(sql: &mut dyn Sql, org: &str, group: &[Removal]) -> Result<bool, StoreError> {
    let Some(Removal { row, .. }) = group.last() else {
        return Ok(true);
    };
    let later = "SELECT 1 FROM toolgate_runs WHERE org = ?1 AND tenant = ?2 AND session = ?3 AND position > ?4";
    let session = row.summary.session.as_ref();
    if session.is_some()
        && sql
            .first(
                later,
                params![org, row.stored_tenant(), session, row.position],
            )?
            .is_some()
    {
        return Ok(false);
    }
    let now = sql.now()?;
    let statement = format!(
        "UPDATE toolgate_runs AS r SET epoch = epoch + 1 WHERE no = ?1 AND events = ?2 AND {}",
        lease_is_free("?3")
    );
    Ok(sql.execute(&statement, params![row.no, row.seal.events, now])? == 1)
}

fn remove(sql: &mut dyn Sql, org: &str, removal: &Removal) -> Result<(), StoreError> {
    let Removal {
        row,
        seal,
        tombstone,
        ..
    } = removal;
    sql.execute(
        "DELETE FROM toolgate_answers WHERE org = ?1 AND approval IN (SELECT id FROM toolgate_approvals WHERE run = ?2)",
        params![org, row.no],
    )?;
    for table in ["toolgate_approvals", "toolgate_run_tags", "toolgate_events"] {
        sql.execute(
            &format!("DELETE FROM {table} WHERE run = ?1"),
            params![row.no],
        )?;
    }
    let actor = row
        .summary
        .actor
        .as_ref()
        .filter(|_| !tombstone.is_of_erasure());
    let actor = actor.map(|actor| pruned_actor(row.summary.id, actor));
    sql.execute(
        "UPDATE toolgate_runs SET tombstone = ?2, actor = ?8, cancelled_by = NULL, lease_until = 0,
                                  status = ?3, events = ?4, head = ?5, seal_key = ?6, seal = ?7
         WHERE no = ?1",
        params![
            row.no,
            &serde_json::to_string(tombstone).map_err(StoreError::damaged)?,
            seal.status.as_str(),
            seal.events,
            &seal.head.to_string(),
            &seal.key,
            &seal.signature,
            actor.as_ref(),
        ],
    )?;
    if tombstone.is_of_erasure() {
        remove_names(sql, org, removal)?;
    }
    Ok(())
}

/// What a pruned run has in place of its actor, so that erasing that actor still finds it.
pub(super) fn pruned_actor(run: RunId, actor: &str) -> String {
    Digest::of(run.to_string().as_bytes())
        .then(actor.as_bytes())
        .to_string()
}

/// What pruning keeps, and erasure does not.
fn remove_names(
    sql: &mut dyn Sql,
    org: &str,
    Removal { row, blocked, .. }: &Removal,
) -> Result<(), StoreError> {
    sql.execute(
        "UPDATE toolgate_runs SET session = NULL, agent = '' WHERE no = ?1",
        params![row.no],
    )?;
    for name in blocked {
        sql.execute(
            "DELETE FROM toolgate_counts WHERE org = ?1 AND tenant = ?2 AND kind = 'blocked' AND name = ?3",
            params![org, row.stored_tenant(), name],
        )?;
    }
    // A process that has read these events for the counts must not write them afterwards.
    if !blocked.is_empty() {
        sql.execute(
            "UPDATE toolgate_index_cursor SET revision = revision + 1",
            &[],
        )?;
    }
    Ok(())
}
