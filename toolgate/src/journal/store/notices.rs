//! A queue of what subscribers are yet to be told about calls that wait for people.
//!
//! A notice is queued in the transaction that makes it true, so none is lost. It holds only ids. What it says is read
//! when it is sent, from a run that verifies, so a row that someone else has written can say nothing false.

use std::time::Duration;

use super::sql::{Access, Row, Sql, params};
use super::{ApprovalRecord, Store};
use crate::journal::StoreError;
use crate::record::{Answer, ApprovalId, Choice, Digest, Timestamp};

/// Nothing is kept for a subscriber that has been away for this long.
const ABSENCE: Duration = Duration::from_secs(7 * 24 * 3600);
/// An answer that was given just in time may take a moment to commit.
const LAPSE_DELAY: Duration = Duration::from_secs(1);
/// The topics of a question's notices. That of an answer is [`topic_of`] it.
const WAITING: &str = "waiting";
const LAPSED: &str = "lapsed";
const NOT_RUN: &str = "not_run";

/// One subscriber's queue of notices. Any number of processes may share it, and it outlives them.
///
/// ```
/// use std::time::Duration;
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// # let store = toolgate::Store::memory()?;
/// let subscription = store.subscribe("pager").await?;
/// for notice in subscription.take(8, Duration::from_secs(30)).await? {
///     if let Some(news) = subscription.read(&notice).await? {
///         println!("{:?}: {}", news.event, news.record.call.tool);
///     }
///     subscription.finish(&notice).await?;
/// }
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Subscription {
    store: Store,
    /// The digest of its name, which may be a URL with a secret in it.
    subscriber: String,
}

/// Something that a subscriber is yet to be told.
#[derive(Debug, Clone)]
pub struct Notice {
    approval: ApprovalId,
    topic: String,
    attempts: u32,
}

/// What a notice says.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct News {
    /// What happened.
    pub event: ApprovalEvent,
    /// When.
    pub at: Timestamp,
    /// The question as it stands now.
    pub record: ApprovalRecord,
}

/// What can happen to a question.
#[derive(Debug, Clone, PartialEq)]
pub enum ApprovalEvent {
    /// It was put.
    Waiting,
    /// It got this answer. Under a quorum it may get several.
    Answered(Box<Answer>),
    /// Its time ran out before it had the answers that it needs.
    Lapsed,
    /// Its call was approved, and then could not run. The record says why.
    NotRun,
}

impl Notice {
    /// It is the same at each attempt, and for every subscriber.
    pub fn id(&self) -> String {
        format!("{}_{}", self.approval, self.topic)
    }

    /// How often it has been taken, this time included.
    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    fn read(mut row: Row) -> Result<Self, StoreError> {
        Ok(Self {
            approval: row.parsed()?,
            topic: row.text()?,
            attempts: row.int::<u32>()?.saturating_add(1),
        })
    }
}

fn topic_of(answer: &Answer) -> String {
    let signature = answer
        .signed
        .as_ref()
        .map_or("", |signed| &signed.signature);
    format!("answered_{:.16}", Digest::of(signature.as_bytes()))
}

fn subscribers(sql: &mut dyn Sql, org: &str) -> Result<Vec<String>, StoreError> {
    let since = sql.now()?.minus(ABSENCE);
    let statement = "SELECT subscriber FROM toolgate_subscribers WHERE org = ?1 AND seen_at > ?2";
    let rows = sql.query(statement, params![org, since])?;
    rows.into_iter().map(|mut row| row.text()).collect()
}

fn queue(
    sql: &mut dyn Sql,
    org: &str,
    subscriber: &str,
    approval: &str,
    topic: &str,
    due_at: Timestamp,
) -> Result<(), StoreError> {
    sql.execute(
        "INSERT INTO toolgate_notices (org, subscriber, approval, topic, due_at, attempts)
         VALUES (?1, ?2, ?3, ?4, ?5, 0) ON CONFLICT DO NOTHING",
        params![org, subscriber, approval, topic, due_at],
    )?;
    Ok(())
}

fn queue_question_for(
    sql: &mut dyn Sql,
    org: &str,
    subscriber: &str,
    approval: &str,
    expires_at: Option<Timestamp>,
) -> Result<(), StoreError> {
    let now = sql.now()?;
    queue(sql, org, subscriber, approval, WAITING, now)?;
    if let Some(expiry) = expires_at {
        queue(
            sql,
            org,
            subscriber,
            approval,
            LAPSED,
            expiry.plus(LAPSE_DELAY),
        )?;
    }
    Ok(())
}

/// Tells every subscriber that a call waits, and later that it has lapsed, if it does.
pub(super) fn queue_question(
    sql: &mut dyn Sql,
    org: &str,
    id: ApprovalId,
    expires_at: Option<Timestamp>,
) -> Result<(), StoreError> {
    for subscriber in subscribers(sql, org)? {
        queue_question_for(sql, org, &subscriber, &id.to_string(), expires_at)?;
    }
    Ok(())
}

/// Tells every subscriber of an answer that has been signed.
pub(super) fn queue_answer(
    sql: &mut dyn Sql,
    org: &str,
    id: ApprovalId,
    answer: &Answer,
) -> Result<(), StoreError> {
    // A lapse has its notice already, which does not wait for a worker to notice it.
    if answer.choice == Choice::Expired {
        return Ok(());
    }
    for subscriber in subscribers(sql, org)? {
        queue(
            sql,
            org,
            &subscriber,
            &id.to_string(),
            &topic_of(answer),
            answer.at,
        )?;
    }
    Ok(())
}

/// Tells every subscriber that a call which was approved cannot run.
pub(super) fn queue_not_run(
    sql: &mut dyn Sql,
    org: &str,
    id: ApprovalId,
) -> Result<(), StoreError> {
    let now = sql.now()?;
    for subscriber in subscribers(sql, org)? {
        queue(sql, org, &subscriber, &id.to_string(), NOT_RUN, now)?;
    }
    Ok(())
}

fn remove(sql: &mut dyn Sql, org: &str, subscriber: &str) -> Result<(), StoreError> {
    for table in ["toolgate_subscribers", "toolgate_notices"] {
        let statement = format!("DELETE FROM {table} WHERE org = ?1 AND subscriber = ?2");
        sql.execute(&statement, params![org, subscriber])?;
    }
    Ok(())
}

impl Store {
    /// Has notices queued under this name from now on. A new subscriber is also told of the calls that wait already.
    ///
    /// Call it again at least once a week, or the subscription ends.
    ///
    /// # Errors
    ///
    /// The store cannot be written, or this handle is confined to a tenant.
    pub async fn subscribe(&self, name: &str) -> Result<Subscription, StoreError> {
        self.check_unconfined("a subscription")?;
        let subscription = Subscription {
            store: self.clone(),
            subscriber: Digest::of(name.as_bytes()).to_string(),
        };
        subscription.write(register).await?;
        Ok(subscription)
    }
}

fn register(sql: &mut dyn Sql, org: &str, subscriber: &str) -> Result<(), StoreError> {
    sql.lock("subscribers")?;
    let now = sql.now()?;
    let statement = "SELECT subscriber FROM toolgate_subscribers WHERE org = ?1 AND seen_at <= ?2";
    for mut absent in sql.query(statement, params![org, now.minus(ABSENCE)])? {
        remove(sql, org, &absent.text()?)?;
    }
    let statement =
        "UPDATE toolgate_subscribers SET seen_at = ?3 WHERE org = ?1 AND subscriber = ?2";
    if sql.execute(statement, params![org, subscriber, now])? > 0 {
        return Ok(());
    }
    let statement =
        "INSERT INTO toolgate_subscribers (org, subscriber, seen_at) VALUES (?1, ?2, ?3)";
    sql.execute(statement, params![org, subscriber, now])?;
    let waiting = sql.query(
        "SELECT id, expires_at FROM toolgate_approvals
         WHERE org = ?1 AND open = 1 AND answer IS NULL AND (expires_at IS NULL OR expires_at > ?2)",
        params![org, now],
    )?;
    for mut row in waiting {
        let id = row.text()?;
        queue_question_for(sql, org, subscriber, &id, row.optional(Row::time)?)?;
    }
    Ok(())
}

fn due(
    sql: &mut dyn Sql,
    org: &str,
    subscriber: &str,
    limit: u32,
) -> Result<Vec<Notice>, StoreError> {
    let now = sql.now()?;
    let rows = sql.query(
        "SELECT approval, topic, attempts FROM toolgate_notices
         WHERE org = ?1 AND subscriber = ?2 AND due_at <= ?3 ORDER BY due_at LIMIT ?4",
        params![org, subscriber, now, limit],
    )?;
    rows.into_iter().map(Notice::read).collect()
}

fn put_off(
    sql: &mut dyn Sql,
    org: &str,
    subscriber: &str,
    notice: &Notice,
    wait: Duration,
) -> Result<(), StoreError> {
    let due_at = sql.now()?.plus(wait);
    let approval = notice.approval.to_string();
    sql.execute(
        "UPDATE toolgate_notices SET due_at = ?5, attempts = ?6
         WHERE org = ?1 AND subscriber = ?2 AND approval = ?3 AND topic = ?4",
        params![
            org,
            subscriber,
            &approval,
            &notice.topic,
            due_at,
            notice.attempts
        ],
    )?;
    Ok(())
}

impl Subscription {
    /// Takes up to `limit` notices that are due, oldest first. No other process gets them for the length of `lease`.
    ///
    /// One that is neither finished nor put off by then is due again.
    ///
    /// # Errors
    ///
    /// The store cannot be read or written. So it is for the other methods.
    pub async fn take(&self, limit: u32, lease: Duration) -> Result<Vec<Notice>, StoreError> {
        // Mostly there is nothing, and finding that out takes no lock.
        let subscriber = self.subscriber.clone();
        let look = move |sql: &mut dyn Sql, org: &str| due(sql, org, &subscriber, 1);
        if self.store.run_in(Access::Read, look).await?.is_empty() {
            return Ok(Vec::new());
        }
        self.write(move |sql, org, subscriber| {
            sql.lock(&format!("notices {subscriber}"))?;
            let notices = due(sql, org, subscriber, limit)?;
            for notice in &notices {
                put_off(sql, org, subscriber, notice, lease)?;
            }
            Ok(notices)
        })
        .await
    }

    /// What a notice says, or `None` if there is nothing to tell, such as the lapse of a call that got its answer.
    ///
    /// # Errors
    ///
    /// Its run does not verify, or the store cannot be read.
    pub async fn read(&self, notice: &Notice) -> Result<Option<News>, StoreError> {
        let record = match self.store.approval(notice.approval).await {
            Ok(record) => record,
            Err(StoreError::NotFound { .. } | StoreError::Pruned { .. }) => return Ok(None),
            Err(error) => return Err(error),
        };
        let found = match notice.topic.as_str() {
            WAITING => Some((ApprovalEvent::Waiting, record.call.created_at)),
            LAPSED => {
                let now = self.store.run_in(Access::Read, |sql, _| sql.now()).await?;
                let has_lapsed = match &record.answer {
                    Some(answer) => answer.choice == Choice::Expired,
                    None => record.open && record.call.is_expired(now),
                };
                let at = record.call.expires_at.filter(|_| has_lapsed);
                at.map(|at| (ApprovalEvent::Lapsed, at))
            }
            NOT_RUN if record.not_run.is_some() => {
                let at = self.not_run_at(notice.approval).await?;
                Some((ApprovalEvent::NotRun, at.unwrap_or(record.call.created_at)))
            }
            topic => {
                let mut answers = record.approvals.iter().chain(&record.answer);
                let answer = answers.find(|answer| topic_of(answer) == topic);
                answer.map(|answer| (ApprovalEvent::Answered(Box::new(answer.clone())), answer.at))
            }
        };
        Ok(found.map(|(event, at)| News { event, at, record }))
    }

    async fn not_run_at(&self, id: ApprovalId) -> Result<Option<Timestamp>, StoreError> {
        let read = move |sql: &mut dyn Sql, org: &str| {
            let statement = "SELECT not_run_at FROM toolgate_approvals WHERE org = ?1 AND id = ?2 AND not_run_at IS NOT NULL";
            let row = sql.first(statement, params![org, &id.to_string()])?;
            row.map(|mut row| row.time()).transpose()
        };
        self.store.run_in(Access::Read, read).await
    }

    /// Takes a notice out of the queue for good.
    pub async fn finish(&self, notice: &Notice) -> Result<(), StoreError> {
        let Notice {
            approval, topic, ..
        } = notice.clone();
        self.write(move |sql, org, subscriber| {
            sql.execute(
                "DELETE FROM toolgate_notices WHERE org = ?1 AND subscriber = ?2 AND approval = ?3 AND topic = ?4",
                params![org, subscriber, &approval.to_string(), &topic],
            )?;
            Ok(())
        })
        .await
    }

    /// Has a notice come due again after `wait`.
    pub async fn put_off(&self, notice: &Notice, wait: Duration) -> Result<(), StoreError> {
        let notice = notice.clone();
        self.write(move |sql, org, subscriber| put_off(sql, org, subscriber, &notice, wait))
            .await
    }

    /// Ends the subscription for every process, and drops its queue.
    pub async fn cancel(self) -> Result<(), StoreError> {
        self.write(remove).await
    }

    /// A write that is lost in a crash at worst has a notice sent twice, so none waits for the disk.
    async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut dyn Sql, &str, &str) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let subscriber = self.subscriber.clone();
        let work = move |sql: &mut dyn Sql, org: &str| work(sql, org, &subscriber);
        self.store.run_in(Access::WriteAhead, work).await
    }
}
