//! The inbox of questions. Its table is only an index: what a person is shown comes from runs that have verified.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;

use super::sql::{Param, Sql, params};
use super::verified::check_run_mark;
use super::{RunRow, Settings, Store};
use crate::journal::read_chain::ReadChain as _;
use crate::journal::seal::Chain;
use crate::journal::{AuditFailure, StoreError};
use crate::record::{
    Answer, ApprovalId, Digest, Event, Message, Opinion, PendingCall, PendingKind, RunId, RunKind,
    RunState, RunStatus, Timestamp,
};

/// How long the inbox tells of an approved call that could not run.
const NOT_RUN_SHOWN_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
/// The verified runs are forgotten past this many.
const MAX_CACHED: usize = 20_000;
/// How much of what the user said is kept with a question.
const MAX_PROMPT: usize = 4000;

/// A question and what became of it.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ApprovalRecord {
    /// The question.
    #[serde(flatten)]
    pub call: PendingCall,
    /// The answer that ended it.
    pub answer: Option<Answer>,
    /// The approvals before that, which were not enough.
    pub approvals: Vec<Answer>,
    /// The run has not yet acted on an answer, nor ended.
    pub open: bool,
    /// Why the call did not run, though it was approved.
    pub not_run: Option<String>,
    /// What the user had last said.
    #[serde(skip)]
    pub prompt: Option<Arc<str>>,
    /// What drives its run. A session's call goes on only when its client asks for it again.
    #[serde(skip)]
    pub run_kind: RunKind,
    /// The version of the policy that last judged a call of the run before the question was put.
    #[serde(skip)]
    pub policy_version: Option<String>,
}

/// All that people should look at.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Inbox {
    /// The calls that wait, oldest first.
    pub waiting: Vec<ApprovalRecord>,
    /// The calls that were approved and could not run, in the last seven days.
    pub not_run: Vec<ApprovalRecord>,
    /// The runs that are said to have a question, and do not verify. Nothing of them is shown.
    pub unverified: Vec<AuditFailure>,
}

/// The questions of one run, as its sealed events have them.
struct RunQuestions {
    records: HashMap<ApprovalId, ApprovalRecord>,
}

/// Spares verifying a run again while its head stays the same.
#[derive(Default)]
pub(super) struct QuestionCache(Mutex<HashMap<RunId, (Digest, Arc<RunQuestions>)>>);

impl RunQuestions {
    fn read(
        sql: &mut dyn Sql,
        org: &str,
        row: &RunRow,
        settings: &Settings,
    ) -> Result<Self, StoreError> {
        let mut state = RunState::default();
        let mut records = HashMap::new();
        let mut context = Context::default();
        let chain = Chain::read(sql, org, row, |chain, body| {
            let entry = chain.parse(body)?;
            context.take_in(&entry.event);
            note_event(&mut records, &state, &entry.event, &context);
            state.apply(&entry);
            Ok(())
        })?;
        chain.verify(&row.seal, &settings.trusted)?;
        for pending in state.pending() {
            if let Some(record) = records.get_mut(&pending.id) {
                record.open = true;
            }
        }
        Ok(Self { records })
    }
}

/// What earlier events say about a question.
#[derive(Default)]
struct Context {
    prompt: Option<Arc<str>>,
    policy_version: Option<String>,
}

impl Context {
    fn take_in(&mut self, event: &Event) {
        match event {
            Event::Prompted {
                thread: None,
                messages,
            }
            | Event::Interjected { messages, .. } => self.prompt = last_user_text(messages),
            Event::Decided(judged) => {
                let decision = judged.ruling.opinions.first().and_then(Opinion::decision);
                self.policy_version = decision.map(|decision| decision.policy_version.clone());
            }
            _ => {}
        }
    }
}

/// `state` is the one before the event.
fn note_event(
    records: &mut HashMap<ApprovalId, ApprovalRecord>,
    state: &RunState,
    event: &Event,
    context: &Context,
) {
    if let Some((id, cause)) = state.approval_left_unused(event)
        && let Some(record) = records.get_mut(&id)
    {
        record.not_run = Some(cause.to_owned());
    }
    match event {
        Event::Asked(call) => {
            let record = ApprovalRecord {
                call: (**call).clone(),
                answer: None,
                approvals: Vec::new(),
                open: false,
                not_run: None,
                prompt: context.prompt.clone(),
                run_kind: state
                    .start
                    .as_ref()
                    .map_or(RunKind::Agent, |start| start.kind),
                policy_version: context.policy_version.clone(),
            };
            records.insert(call.id, record);
        }
        Event::PartlyApproved {
            approval, answer, ..
        } if let Some(record) = records.get_mut(approval) => {
            record.approvals.push(answer.clone());
        }
        Event::Answered {
            approval, answer, ..
        } if let Some(record) = records.get_mut(approval) => {
            record.answer = Some(answer.clone());
        }
        _ => {}
    }
}

fn last_user_text(messages: &[Message]) -> Option<Arc<str>> {
    messages.iter().rev().find_map(|message| match message {
        Message::User { text, .. } => Some(text[..text.floor_char_boundary(MAX_PROMPT)].into()),
        _ => None,
    })
}

impl Store {
    /// The calls that wait for a person, oldest first. Those of a run that does not verify are left out.
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn pending(&self) -> Result<Vec<PendingCall>, StoreError> {
        let Inbox {
            waiting,
            unverified,
            ..
        } = self.inbox().await?;
        if let Some(AuditFailure { run, problem }) = unverified.first() {
            tracing::warn!(
                "the questions of run {run} are left out, since it does not verify: {problem}"
            );
        }
        Ok(waiting.into_iter().map(|record| record.call).collect())
    }

    /// The same with the approvals that each has so far, and with all else that people should hear of.
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn inbox(&self) -> Result<Inbox, StoreError> {
        self.run_with_settings(|sql, store, settings| {
            let now = sql.now()?;
            let mut inbox = Inbox::default();
            let condition = "a.open = 1 AND (a.expires_at IS NULL OR a.expires_at > ?3)";
            inbox.waiting =
                store.list(sql, settings, condition, now.into(), &mut inbox.unverified)?;
            inbox.waiting.retain(|record| {
                record.open && record.answer.is_none() && !record.call.is_expired(now)
            });

            let since = now.minus(NOT_RUN_SHOWN_FOR);
            inbox.not_run = store.list(
                sql,
                settings,
                "a.not_run_at > ?3",
                since.into(),
                &mut inbox.unverified,
            )?;
            inbox.not_run.retain(|record| record.not_run.is_some());
            Ok(inbox)
        })
        .await
    }

    /// The questions that were put since this time and have an answer, oldest first.
    ///
    /// # Errors
    ///
    /// The store cannot be read, or one of their runs does not verify.
    pub async fn answered(&self, since: Timestamp) -> Result<Vec<ApprovalRecord>, StoreError> {
        self.run_with_settings(move |sql, store, settings| {
            let mut unverified = Vec::new();
            let mut records = store.list(
                sql,
                settings,
                "a.created_at >= ?3",
                since.into(),
                &mut unverified,
            )?;
            if let Some(AuditFailure { run, problem }) = unverified.pop() {
                return Err(StoreError::Tampered { run, problem });
            }
            records.retain(|record| record.answer.is_some());
            Ok(records)
        })
        .await
    }

    /// The question whose id starts with `prefix`.
    ///
    /// # Errors
    ///
    /// None or several do, or the store cannot be read.
    pub async fn find_approval(&self, prefix: &str) -> Result<ApprovalId, StoreError> {
        let source = "toolgate_approvals x CROSS JOIN toolgate_runs r WHERE r.no = x.run";
        self.find_id("approval", source, prefix).await
    }

    /// One question, answered or not.
    ///
    /// # Errors
    ///
    /// There is none with this id, its run does not verify, or the store cannot be read.
    pub async fn approval(&self, id: ApprovalId) -> Result<ApprovalRecord, StoreError> {
        self.run_with_settings(move |sql, store, settings| {
            let row = store.run_of_approval(sql, id)?;
            store.record(sql, settings, &row, id)
        })
        .await
    }

    pub(super) fn run_of_approval(
        &self,
        sql: &mut dyn Sql,
        id: ApprovalId,
    ) -> Result<RunRow, StoreError> {
        let not_found = || StoreError::NotFound {
            what: "approval",
            id: id.to_string(),
        };
        let statement = "SELECT r.id FROM toolgate_approvals a CROSS JOIN toolgate_runs r
                         WHERE a.org = ?1 AND a.id = ?2 AND r.no = a.run";
        let found = sql.first(statement, params![self.org(), &id.to_string()])?;
        match self.run_row(sql, found.ok_or_else(not_found)?.parsed()?) {
            Err(StoreError::NotFound { .. }) => Err(not_found()),
            row => row,
        }
    }

    /// The records of the rows that meet a condition with one parameter, `?3`.
    fn list(
        &self,
        sql: &mut dyn Sql,
        settings: &Settings,
        condition: &str,
        value: Param<'_>,
        unverified: &mut Vec<AuditFailure>,
    ) -> Result<Vec<ApprovalRecord>, StoreError> {
        let statement = format!(
            "SELECT a.id, r.id FROM toolgate_approvals a CROSS JOIN toolgate_runs r
             WHERE a.org = ?1 AND {condition} AND r.no = a.run AND r.tenant = COALESCE(?2, r.tenant)
             ORDER BY a.created_at, a.run, a.seq"
        );
        let mut records = Vec::new();
        for mut row in sql.query(&statement, params![self.org(), self.tenant(), value])? {
            let (Ok(id), Ok(run)) = (row.parsed(), row.parsed()) else {
                continue;
            };
            let record = self.run_row(sql, run).and_then(|row| {
                check_run_mark(run, Some(&row), self.run_mark(settings, run)?.as_ref())?;
                self.record(sql, settings, &row, id)
            });
            match record {
                Ok(record) => records.push(record),
                Err(StoreError::Tampered { run, problem }) => {
                    if unverified.iter().all(|known| known.run != run) {
                        unverified.push(AuditFailure { run, problem });
                    }
                }
                // A run that is behind its mark has gone on since this snapshot, or is for the audit to report.
                Err(
                    StoreError::NotFound { .. }
                    | StoreError::Pruned { .. }
                    | StoreError::PutBack(_),
                ) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(records)
    }

    /// A question as its run has it, with the answers that no worker has taken up yet.
    pub(super) fn record(
        &self,
        sql: &mut dyn Sql,
        settings: &Settings,
        row: &RunRow,
        id: ApprovalId,
    ) -> Result<ApprovalRecord, StoreError> {
        let questions = self.questions(sql, settings, row)?;
        let found = questions.records.get(&id).cloned();
        let mut record = found.ok_or_else(|| StoreError::NotFound {
            what: "approval",
            id: id.to_string(),
        })?;
        if !record.open {
            return Ok(record);
        }
        record.approvals = self.given_answers(sql, settings, &record.call)?;
        if record.call.is_settled_by(&record.approvals) {
            record.answer = record.approvals.pop();
        }
        let is_cancelled =
            row.cancelled_by.is_some() || settings.cancelled.contains_key(&row.summary.id);
        // No worker resumes a direct run, so a call that is approved after its process has died would never run.
        let would_never_run = record.run_kind == RunKind::Direct
            && record.call.kind == PendingKind::Approval
            && row.seal.status == RunStatus::Running
            && !row.is_held(sql.now()?);
        record.open = !is_cancelled && !would_never_run;
        Ok(record)
    }

    /// The signed answers to a run's questions that no worker has moved into the run, oldest first.
    pub(in crate::journal) fn untaken_answers(
        &self,
        sql: &mut dyn Sql,
        settings: &Settings,
        row: &RunRow,
    ) -> Result<Vec<(PendingCall, Answer)>, StoreError> {
        let any = "SELECT 1 FROM toolgate_approvals a CROSS JOIN toolgate_answers w
                   WHERE a.run = ?1 AND w.org = ?2 AND w.approval = a.id LIMIT 1";
        if sql.first(any, params![row.no, self.org()])?.is_none() {
            return Ok(Vec::new());
        }
        let mut untaken = Vec::new();
        let questions = self.questions(sql, settings, row)?;
        for record in questions
            .records
            .values()
            .filter(|record| record.answer.is_none())
        {
            let given = self.given_answers(sql, settings, &record.call)?;
            let signed = given.into_iter().filter(|answer| answer.signed.is_some());
            untaken.extend(signed.map(|answer| (record.call.clone(), answer)));
        }
        untaken.sort_by_key(|(_, answer)| answer.at);
        Ok(untaken)
    }

    /// Has a run verified again before its questions are next shown.
    pub(in crate::journal) fn forget_questions(&self, run: RunId) {
        self.cache.questions.0.lock().remove(&run);
    }

    fn questions(
        &self,
        sql: &mut dyn Sql,
        settings: &Settings,
        row: &RunRow,
    ) -> Result<Arc<RunQuestions>, StoreError> {
        let cache = &self.cache.questions.0;
        if let Some((head, questions)) = cache.lock().get(&row.summary.id)
            && *head == row.seal.head
            && questions
                .records
                .values()
                .all(|record| record.call.tenant.as_deref() == row.summary.tenant.as_deref())
        {
            return Ok(questions.clone());
        }
        let questions = Arc::new(RunQuestions::read(sql, self.org(), row, settings)?);
        let mut cache = cache.lock();
        if cache.len() == MAX_CACHED {
            cache.clear();
        }
        // Only what is polled for is kept.
        if questions
            .records
            .values()
            .any(|record| record.open || record.not_run.is_some())
        {
            cache.insert(row.summary.id, (row.seal.head, questions.clone()));
        } else {
            cache.remove(&row.summary.id);
        }
        Ok(questions)
    }
}
