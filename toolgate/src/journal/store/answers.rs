//! Signed answers. One waits here, written without the run's lease, until a worker moves it into the run.

use std::sync::Arc;

use super::eligibility;
use super::marks::{HighWater, Marked};
use super::sql::{Access, Sql, blocking, params};
use super::verified::check_run_mark;
use super::{ApprovalRecord, Settings, Store};
use crate::journal::keys::APPROVER_KEYS_VARIABLE;
use crate::journal::{SigningKey, StoreError};
use crate::record::{
    Answer, ApprovalId, Choice, PendingCall, PendingKind, Timestamp, is_same_person,
};

const MAX_NOTE: usize = 16 << 10;
const MAX_GROUPS: usize = 256;
/// More rows than a question can honestly have. Those past it are not read.
const MAX_ANSWERS: u32 = 1024;

impl Store {
    /// Signs and records an answer. The run acts on it when it is next resumed.
    ///
    /// One rejection ends a question, and so do enough approvals. Until then it keeps waiting under the same id.
    ///
    /// # Errors
    ///
    /// [`StoreError::Answered`] if the question has ended already, and [`StoreError::Forbidden`] if this person or this
    /// key may not give the answer. [`StoreError::Refused`] if it has lapsed, or the answer does not fit it.
    pub async fn answer(&self, id: ApprovalId, answer: Answer) -> Result<PendingCall, StoreError> {
        let store = self.clone();
        blocking(move || store.write_answer(id, answer)).await
    }

    /// Says whether [`Store::answer`] would take this answer now, and records nothing.
    ///
    /// # Errors
    ///
    /// Those that it would give.
    pub async fn check_answer(&self, id: ApprovalId, mut answer: Answer) -> Result<(), StoreError> {
        let store = self.clone();
        blocking(move || {
            let settings = store.read_settings()?;
            store.prepare_answer(&settings, id, &mut answer).map(drop)
        })
        .await
    }

    /// Checks an answer and fills it in. Returns the key to sign it with.
    fn prepare_answer(
        &self,
        settings: &Settings,
        id: ApprovalId,
        answer: &mut Answer,
    ) -> Result<SigningKey, StoreError> {
        // Verifying the run is the slow part, and takes no lock.
        self.transact(Access::Read, |sql, _| {
            let row = self.run_of_approval(sql, id)?;
            let record = self.record(sql, settings, &row, id)?;
            check_open(&record, answer, sql.now()?)?;
            eligibility::complete(sql, self, settings, &row, &record.call, answer)
        })?;
        let key = self.signing_key()?;
        if answer.choice == Choice::Approved && !settings.approving.contains(key.public_key()) {
            return Err(StoreError::Forbidden(format!(
                "cannot answer {id}: the key {} is not among {APPROVER_KEYS_VARIABLE}; approve where one of those is",
                key.public_key()
            )));
        }
        Ok(key)
    }

    fn write_answer(&self, id: ApprovalId, mut answer: Answer) -> Result<PendingCall, StoreError> {
        let settings = self.read_settings()?;
        let key = self.prepare_answer(&settings, id, &mut answer)?;
        let call = self.transact(Access::Write, |sql, _| {
            sql.lock(&id.to_string())?;
            let run = self.run_of_approval(sql, id)?.summary.id;
            let mark = self.run_mark(&settings, run)?;
            let row = self.run_row(sql, run)?;
            check_run_mark(run, Some(&row), mark.as_ref())?;
            row.check_not_moved()?;
            let record = self.record(sql, &settings, &row, id)?;
            check_open(&record, &answer, sql.now()?)?;
            self.put_answer(
                sql,
                &settings,
                &key,
                &record.call,
                record.approvals,
                &mut answer,
            )?;
            Ok(record.call)
        })?;
        if answer.choice == Choice::Rejected {
            let mark = HighWater {
                generation: settings.generation,
                count: 1,
                detail: answer.at.to_string(),
            };
            self.marks
                .raise(self.org(), &[(Marked::Rejection(id), mark)])?;
        }
        Ok(call)
    }

    /// Signs an answer and stores it after the `earlier` ones, which it returns with it.
    fn put_answer(
        &self,
        sql: &mut dyn Sql,
        settings: &Settings,
        key: &SigningKey,
        call: &PendingCall,
        mut earlier: Vec<Answer>,
        answer: &mut Answer,
    ) -> Result<Vec<Answer>, StoreError> {
        answer.at = sql.now()?;
        settings.check_key(key, answer.at)?;
        self.insert_answer(sql, key, call, answer)?;
        super::notices::queue_answer(sql, self.org(), call.id, answer)?;
        earlier.push(answer.clone());
        if call.is_settled_by(&earlier) {
            // It only tells workers which runs to look at.
            let statement =
                "UPDATE toolgate_approvals SET answer = 'given' WHERE org = ?1 AND id = ?2";
            sql.execute(statement, params![self.org(), &call.id.to_string()])?;
        }
        Ok(earlier)
    }

    /// Signs an answer, and stores it after the others to its question.
    pub(super) fn insert_answer(
        &self,
        sql: &mut dyn Sql,
        key: &SigningKey,
        call: &PendingCall,
        answer: &mut Answer,
    ) -> Result<(), StoreError> {
        key.sign_answer(self.org(), call, answer);
        let id = call.id.to_string();
        let body = serde_json::to_string(answer).map_err(StoreError::damaged)?;
        let statement =
            "SELECT COALESCE(MAX(seq), -1) FROM toolgate_answers WHERE org = ?1 AND approval = ?2";
        let last = sql.first(statement, params![self.org(), &id])?;
        let seq = last
            .map_or(Ok(-1), |mut row| row.int::<i64>())?
            .saturating_add(1);
        sql.execute(
            "INSERT INTO toolgate_answers (org, approval, seq, body) VALUES (?1, ?2, ?3, ?4)",
            params![self.org(), &id, seq, &body],
        )?;
        Ok(())
    }

    /// The answers to a question whose signatures count, with one that ends it by itself last.
    pub(super) fn given_answers(
        &self,
        sql: &mut dyn Sql,
        settings: &Settings,
        call: &PendingCall,
    ) -> Result<Vec<Answer>, StoreError> {
        let rejection = self.marks.get(self.org(), Marked::Rejection(call.id), 0)?;
        let statement = "SELECT body FROM toolgate_answers WHERE org = ?1 AND approval = ?2 ORDER BY seq DESC LIMIT ?3";
        let rows = sql.query(
            statement,
            params![self.org(), &call.id.to_string(), MAX_ANSWERS],
        )?;
        let mut answers: Vec<Answer> = Vec::new();
        for mut row in rows.into_iter().rev() {
            let Ok(answer) = row.json::<Answer>() else {
                continue;
            };
            let keys = match answer.choice {
                Choice::Approved => &settings.approving,
                _ => &settings.trusted,
            };
            let is_signed = answer.has_its_signed_note()
                && keys.verify_answer(self.org(), call, &answer).is_ok();
            // A copy of a row must not count as a second person.
            if is_signed && !answers.iter().any(|known| is_repeat(known, &answer)) {
                answers.push(answer);
            }
        }
        // Nobody signed the order of the rows.
        answers.sort_by_key(|answer| {
            (
                answer.choice != Choice::Approved,
                answer.args.is_some(),
                answer.at,
            )
        });

        let has_rejection = answers
            .iter()
            .any(|answer| answer.choice == Choice::Rejected);
        if !has_rejection && let Some(mark) = rejection {
            let mut removed = Answer::reject("someone whose answer is gone from the store");
            removed.at = mark.detail.parse().unwrap_or_default();
            answers.push(removed);
        }
        Ok(answers)
    }

    /// The answers that end a question of a verified run, if they do. The last is `Expired` once it has lapsed without.
    pub(crate) async fn settled_answers(
        &self,
        call: &Arc<PendingCall>,
    ) -> Result<Option<Vec<Answer>>, StoreError> {
        let store = self.clone();
        let call = call.clone();
        blocking(move || {
            let settings = store.read_recent_settings()?;
            let (answers, now) = store.transact(Access::Read, |sql, _| {
                Ok((store.given_answers(sql, &settings, &call)?, sql.now()?))
            })?;
            // A rejection that only its mark tells of may be newer than the snapshot, so it is looked for under the lock.
            let is_in_doubt = answers.last().is_some_and(|last| last.signed.is_none());
            if call.is_settled_by(&answers) && !is_in_doubt {
                return Ok(Some(answers));
            }
            if !call.is_expired(now) && !is_in_doubt {
                return Ok(None);
            }
            let key = store.signing_key()?;
            store.transact(Access::WriteAhead, |sql, _| {
                sql.lock(&call.id.to_string())?;
                let answers = store.given_answers(sql, &settings, &call)?;
                if call.is_settled_by(&answers) {
                    return Ok(Some(answers));
                }
                let mut expired = Answer::new(Choice::Expired, "toolgate");
                store
                    .put_answer(sql, &settings, &key, &call, answers, &mut expired)
                    .map(Some)
            })
        })
        .await
    }
}

fn is_repeat(known: &Answer, answer: &Answer) -> bool {
    known.choice == answer.choice
        && known.args == answer.args
        && is_same_person(&known.by, &answer.by)
}

/// Fails unless the question still takes an answer of this kind.
fn check_open(record: &ApprovalRecord, answer: &Answer, now: Timestamp) -> Result<(), StoreError> {
    let id = record.call.id;
    if let Some(first) = &record.answer {
        let answer = Box::new(first.clone());
        return Err(StoreError::Answered { id, answer });
    }
    match reason_to_refuse(record, answer, now) {
        Some(problem) => Err(StoreError::Refused(format!(
            "cannot answer {id}: {problem}"
        ))),
        None => Ok(()),
    }
}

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
    let groups = answer.groups.iter().map(String::len).sum::<usize>();
    if answer.groups.len() > MAX_GROUPS || groups > MAX_NOTE {
        return Some(format!(
            "a person has at most {MAX_GROUPS} groups, of {MAX_NOTE} bytes in all"
        ));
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
    if answer.choice != Choice::Approved
        && (answer.args.is_some() || answer.remember || answer.vouch)
    {
        return Some("only an approval takes `args`, `remember` or `vouch`".into());
    }
    let is_plain_approval = answer.choice == Choice::Approved && answer.args.is_none();
    let is_them = |name: &String| is_same_person(name, &answer.by);
    // One who approved an earlier question about this call may be needed again, for a rule that has joined since.
    let mut their_rules = call
        .requirements
        .iter()
        .filter(|requirement| answer.meets.contains(&requirement.rule));
    let counts_already =
        !answer.meets.is_empty() && their_rules.all(|rule| rule.approved_by.iter().any(is_them));
    let has_approved = record
        .approvals
        .iter()
        .any(|approval| is_them(&approval.by));
    if is_plain_approval && (has_approved || counts_already) {
        return Some(format!(
            "{} has approved it already, and it waits for someone else",
            answer.by
        ));
    }
    None
}
