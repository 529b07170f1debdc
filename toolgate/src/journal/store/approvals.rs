//! The inbox of questions. An answer waits here, written without the lease, until a worker moves it into the run.

use serde::Serialize;

use super::sql::{Access, Param, Row, Sql, find_id, params};
use super::{RunRow, Store};
use crate::journal::StoreError;
use crate::record::{
    Answer, ApprovalId, Choice, Entry, Event, PendingCall, PendingKind, RunKind, Timestamp,
};

const MAX_NOTE: usize = 16 << 10;

/// A question and what became of it.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ApprovalRecord {
    /// The question.
    #[serde(flatten)]
    pub call: PendingCall,
    /// The answer that stands.
    pub answer: Option<Answer>,
    /// The run has not yet acted on an answer, nor ended.
    pub open: bool,
}

/// The question itself is read from the run's own event, so that the approver sees what the worker will check.
fn select(
    sql: &mut dyn Sql,
    condition: &str,
    params: &[Param<'_>],
) -> Result<Vec<ApprovalRecord>, StoreError> {
    let statement = format!(
        "SELECT e.body, a.answer, a.open, a.run, CASE WHEN r.status = 'running' THEN r.lease_until END
         FROM toolgate_approvals a CROSS JOIN toolgate_events e CROSS JOIN toolgate_runs r
         WHERE e.run = a.run AND e.seq = a.seq AND r.no = a.run AND {condition}"
    );
    let rows = sql.query(&statement, params)?;
    let now = sql.now()?;
    let mut records = Vec::new();
    for mut row in rows {
        let Event::Asked(call) = row.json::<Entry>()?.event else {
            return Err(StoreError::damaged(
                "an approval points at another kind of event",
            ));
        };
        let answer = row.optional(Row::json)?;
        let mut open = row.flag()?;
        let run = row.int()?;
        let worker_has_died = row
            .optional(Row::time)?
            .is_some_and(|lease_until| lease_until <= now);
        // No worker resumes a direct run, so a call that is approved after its process has died would never run.
        if open && worker_has_died && call.kind == PendingKind::Approval && is_direct(sql, run)? {
            open = false;
        }
        records.push(ApprovalRecord {
            call: (*call).clone(),
            answer,
            open,
        });
    }
    Ok(records)
}

fn is_direct(sql: &mut dyn Sql, run: i64) -> Result<bool, StoreError> {
    let first = sql.first(
        "SELECT body FROM toolgate_events WHERE run = ?1 AND seq = 0",
        params![run],
    )?;
    let first = first.map(|mut row| row.json::<Entry>()).transpose()?;
    Ok(
        matches!(first, Some(Entry { event: Event::Started(start), .. }) if start.kind == RunKind::Direct),
    )
}

fn get(sql: &mut dyn Sql, org: &str, id: ApprovalId) -> Result<ApprovalRecord, StoreError> {
    let found = select(
        sql,
        "a.org = ?1 AND a.id = ?2",
        params![org, &id.to_string()],
    )?
    .pop();
    found
        .filter(|found| found.call.id == id)
        .ok_or_else(|| StoreError::NotFound {
            what: "approval",
            id: id.to_string(),
        })
}

/// Stores an answer unless there is one, and returns the one that stands.
fn put(
    sql: &mut dyn Sql,
    org: &str,
    id: ApprovalId,
    answer: &Answer,
) -> Result<ApprovalRecord, StoreError> {
    sql.execute(
        "UPDATE toolgate_approvals SET answer = ?1 WHERE org = ?2 AND id = ?3 AND answer IS NULL AND open = 1",
        params![&serde_json::to_string(answer).map_err(StoreError::damaged)?, org, &id.to_string()],
    )?;
    get(sql, org, id)
}

/// Why an answer cannot be taken for a question that has none yet.
fn reason_to_refuse(record: &ApprovalRecord, answer: &Answer, now: Timestamp) -> Option<String> {
    let call = &record.call;
    if !record.open {
        return Some("its run has ended or was cancelled".into());
    }
    if call.is_expired(now) {
        return Some("it has expired; resume the run, and the model may ask again".into());
    }
    if answer.by.trim().is_empty() {
        return Some("an answer must say who gives it".into());
    }
    if answer.by.len() + answer.note.as_ref().map_or(0, String::len) > MAX_NOTE {
        return Some(format!(
            "the name and note are longer than the limit of {MAX_NOTE} bytes"
        ));
    }
    if answer.choice.answers() != call.kind {
        let problem = match call.kind {
            PendingKind::Approval => "the call has not run; approve or reject it",
            PendingKind::UnknownOutcome => {
                "the call has started already; say whether it happened with `toolgate runs resolve`"
            }
        };
        return Some(problem.into());
    }
    if answer.choice == Choice::Approved && call.needs_other_person && call.is_actor(&answer.by) {
        return Some(format!(
            "the policy forbids {} to approve their own run; ask someone else",
            answer.by
        ));
    }
    None
}

impl Store {
    /// The calls that wait for a person, oldest first.
    pub async fn pending(&self) -> Result<Vec<PendingCall>, StoreError> {
        self.run_in(Access::Read, |sql, org| {
            let condition =
                "a.org = ?1 AND a.open = 1 AND a.answer IS NULL AND (a.expires_at IS NULL OR a.expires_at > ?2)
                 ORDER BY a.created_at, a.run, a.seq";
            let now = sql.now()?;
            let records = select(sql, condition, params![org, now])?;
            Ok(records.into_iter().filter(|record| record.open).map(|record| record.call).collect())
        })
        .await
    }

    /// The question whose id starts with `prefix`.
    pub async fn find_approval(&self, prefix: &str) -> Result<ApprovalId, StoreError> {
        let prefix = prefix.to_owned();
        self.run_in(Access::Read, move |sql, org| {
            find_id(sql, org, "approval", &prefix)
        })
        .await
    }

    /// One question, answered or not.
    pub async fn approval(&self, id: ApprovalId) -> Result<ApprovalRecord, StoreError> {
        self.run_in(Access::Read, move |sql, org| get(sql, org, id))
            .await
    }

    /// Answers a question. The first answer stands, and the run acts on it when it is next resumed.
    pub async fn answer(&self, id: ApprovalId, answer: Answer) -> Result<PendingCall, StoreError> {
        self.run_in(Access::Write, move |sql, org| {
            sql.lock(&id.to_string())?;
            let record = get(sql, org, id)?;
            let now = sql.now()?;
            if let Some(first) = record.answer {
                return Err(StoreError::Answered {
                    id,
                    answer: Box::new(first),
                });
            }
            RunRow::get(sql, org, record.call.run_id)?.check_not_moved()?;
            if let Some(problem) = reason_to_refuse(&record, &answer, now) {
                return Err(StoreError::Refused(format!(
                    "cannot answer {id}: {problem}"
                )));
            }
            let mut answer = answer;
            answer.at = now;
            Ok(put(sql, org, id, &answer)?.call)
        })
        .await
    }

    /// The answer that stands for a question, which is `Expired` once it has lapsed without one.
    pub(crate) async fn standing_answer(
        &self,
        id: ApprovalId,
    ) -> Result<Option<Answer>, StoreError> {
        let (record, now) = self
            .run_in(Access::Read, move |sql, org| {
                Ok((get(sql, org, id)?, sql.now()?))
            })
            .await?;
        if record.answer.is_some() || !record.call.is_expired(now) {
            return Ok(record.answer);
        }
        self.run_in(Access::WriteAhead, move |sql, org| {
            sql.lock(&id.to_string())?;
            let mut expired = Answer::new(Choice::Expired, "toolgate");
            expired.at = now;
            Ok(put(sql, org, id, &expired)?.answer)
        })
        .await
    }
}
