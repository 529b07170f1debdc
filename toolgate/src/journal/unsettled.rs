//! Finds the effects whose outcome nobody knows yet. These are only leads: a run is verified when it is loaded.
//!
//! Every effect asks for them first, so callers share a read. Each gets one that began after it asked.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::FutureExt as _;
use futures_util::future::{BoxFuture, WeakShared};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::OnceCell;

use super::sql::{Row, Sql, blocking, params};
use super::store::Access;
use super::{Journal, StoreError};
use crate::record::{Entry, Event, PendingCall, PendingKind, RunId, Timestamp};

/// Where one tenant may have effects that left no result.
#[derive(Default)]
pub(crate) struct Unsettled {
    /// The questions about unknown outcomes that no run has acted on, whether or not they have an answer.
    pub(crate) questions: Vec<Arc<Question>>,
    /// The runs whose worker stopped renewing its lease, each with that lease's end.
    pub(crate) lapsed: Vec<(RunId, Timestamp)>,
    /// The keys of the sessions that have an effect out.
    pub(crate) running: Vec<String>,
    /// A session that nobody holds may have an effect out, whose result may be overdue.
    pub(crate) has_unheld_session: bool,
}

/// A question, which is read once and kept while it is open.
pub(crate) struct Question {
    pub(crate) call: Arc<PendingCall>,
    /// The arguments that the call had before a person edited it, once they have been looked up.
    pub(crate) first_arguments: OnceCell<Option<Arc<Value>>>,
}

/// Runs with no tenant are under the empty name.
type ByTenant = HashMap<String, Arc<Unsettled>>;
type Read = BoxFuture<'static, Result<Arc<ByTenant>, StoreError>>;

/// One worker's reads, of which one is under way at a time.
#[derive(Default)]
pub(super) struct UnsettledReads {
    /// The read that has not begun, and that callers may still join.
    next: Mutex<Option<WeakShared<Read>>>,
    /// What the last read found, by id. The read that is under way holds the lock.
    questions: Mutex<HashMap<String, Arc<Question>>>,
}

impl Journal {
    pub(crate) async fn unsettled_effects(
        self: &Arc<Self>,
        tenant: Option<&str>,
    ) -> Result<Arc<Unsettled>, StoreError> {
        let read = {
            let mut next = self.unsettled.next.lock();
            next.as_ref()
                .and_then(WeakShared::upgrade)
                .unwrap_or_else(|| {
                    let journal = self.clone();
                    let read = blocking(move || journal.read_unsettled()).boxed().shared();
                    *next = read.downgrade();
                    read
                })
        };
        let by_tenant = read.await?;
        let found = by_tenant.get(tenant.unwrap_or_default());
        Ok(found.cloned().unwrap_or_default())
    }

    fn read_unsettled(&self) -> Result<Arc<ByTenant>, StoreError> {
        let mut questions = self.unsettled.questions.lock();
        // Whoever asks from now on could miss something in this read.
        self.unsettled.next.lock().take();

        let mut found = HashMap::new();
        self.store.transact(Access::Read, |sql, org| {
            // An effect goes from running to being asked about, so in this order it cannot slip between the two.
            add_runs(sql, org, &mut found)?;
            *questions = read_questions(sql, org, &questions)?;
            Ok(())
        })?;
        for question in questions.values() {
            if question.call.kind == PendingKind::UnknownOutcome {
                let tenant = question.call.tenant.as_deref().unwrap_or_default();
                let unsettled = found.entry(tenant.to_owned()).or_default();
                unsettled.questions.push(question.clone());
            }
        }
        let shared = found.into_iter().map(|(tenant, mut unsettled)| {
            unsettled
                .questions
                .sort_by_key(|question| question.call.created_at);
            (tenant, Arc::new(unsettled))
        });
        Ok(Arc::new(shared.collect()))
    }
}

fn add_runs(
    sql: &mut dyn Sql,
    org: &str,
    found: &mut HashMap<String, Unsettled>,
) -> Result<(), StoreError> {
    let now = sql.now()?;
    // `||` keeps the planner on the small index of running runs. A lease that was given up is set to zero.
    let statement = "SELECT tenant, id, lease_until, session, position FROM toolgate_runs
                     WHERE status = 'running' AND org || '' = ?1 AND moved_to IS NULL
                       AND (lease_until > 0 AND lease_until <= ?2 OR session IS NOT NULL AND position = 0)";
    for mut row in sql.query(statement, params![org, now])? {
        let unsettled = found.entry(row.text()?).or_default();
        let run = row.parsed()?;
        let lease_until = row.time()?;
        let session = row.optional(Row::text)?;
        let position: u32 = row.int()?;

        let is_unheld = lease_until <= now;
        if is_unheld && lease_until > Timestamp::from_millis(0) {
            unsettled.lapsed.push((run, lease_until));
        }
        unsettled.has_unheld_session |= is_unheld && session.is_some();
        if position == 0 {
            unsettled.running.extend(session);
        }
    }
    Ok(())
}

/// The open questions that never lapse. Only those that are not `known` are read in full.
fn read_questions(
    sql: &mut dyn Sql,
    org: &str,
    known: &HashMap<String, Arc<Question>>,
) -> Result<HashMap<String, Arc<Question>>, StoreError> {
    let statement = "SELECT id, run, seq FROM toolgate_approvals WHERE org = ?1 AND open = 1 AND expires_at IS NULL";
    let mut questions = HashMap::new();
    for mut row in sql.query(statement, params![org])? {
        let id = row.text()?;
        let question = match known.get(&id) {
            Some(question) => Some(question.clone()),
            None => read_question(sql, row.int()?, row.int()?)?,
        };
        questions.extend(question.map(|question| (id, question)));
    }
    Ok(questions)
}

fn read_question(
    sql: &mut dyn Sql,
    run: i64,
    seq: i64,
) -> Result<Option<Arc<Question>>, StoreError> {
    let statement = "SELECT body FROM toolgate_events WHERE run = ?1 AND seq = ?2";
    let Some(mut row) = sql.first(statement, params![run, seq])? else {
        return Ok(None);
    };
    let Event::Asked(call) = row.json::<Entry>()?.event else {
        return Ok(None);
    };
    Ok(Some(Arc::new(Question {
        call,
        first_arguments: OnceCell::new(),
    })))
}
