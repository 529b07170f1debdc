//! Catches the derived tables up with the events.
//!
//! A cursor walks the runs by number. A run that it passes is watched until it has ended and all its events are in.
//! So is a number that has no run yet, since on Postgres a run can commit after one with a higher number.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::{HOUR, MINUTE, Tally, Trouble, blocked_tag, tag, trouble_tag};
use crate::journal::store::sql::{Access, Row, Sql, params};
use crate::journal::{Store, StoreError};
use crate::record::{Ending, Entry, Event, Intercept, RunId, Timestamp, Verdict};

/// How many runs and events one step takes, which keeps its hold on the write lock short.
const MAX_RUNS: u32 = 256;
const MAX_EVENTS: i64 = 8192;
/// How long a skipped number may take to commit. One that was rolled back never does.
const GAP_TIMEOUT: Duration = Duration::from_secs(3600);
/// How many numbers of one gap are watched, the highest first.
const MAX_GAP: i64 = 10_000;
const MAX_NAME: usize = 200;
const ENDED: &str = "(r.status IN ('finished', 'failed', 'cancelled') AND r.lease_until <= ?1)";
/// The events that may count for something. The patterns only spare parsing the many that do not.
const MAY_COUNT: &str = r#"(substr(body, 1, 64) LIKE '%"decided":%' OR substr(body, 1, 64) LIKE '%"checked":%'
    OR substr(body, 1, 64) LIKE '%"lost":%' OR substr(body, 1, 64) LIKE '%"failed":%' OR substr(body, 1, 64) LIKE '%"spent":%'
    OR substr(body, 1, 128) LIKE '%"result":{"error":%' OR substr(body, 1, 128) LIKE '%"result":{"invalid":%'
    OR body LIKE '%"ending":{"blocked":%')"#;

impl Store {
    /// Takes a batch of new events, of every organisation, into what [`Store::activity`] and [`Store::runs`]
    /// read. Returns whether more are waiting. Any number of processes may call it, and each event counts once.
    pub async fn index_activity(&self) -> Result<bool, StoreError> {
        let step = self.run_in(Access::Read, |sql, _| Step::read(sql)).await?;
        if step.progress.is_empty() {
            return Ok(false);
        }
        self.run_in(Access::WriteAhead, move |sql, _| {
            let is_written = step.write(sql)?;
            Ok(step.is_full || !is_written)
        })
        .await
    }
}

/// A run with events that are not in the tables yet.
struct DueRun {
    no: i64,
    org: String,
    tenant: String,
    id: String,
    events: i64,
    has_ended: bool,
    /// How many of its events are in the tables.
    indexed: i64,
    /// How many of them format version 1 has counted. It had fewer tags, so these are only tagged again.
    counted: i64,
}

impl DueRun {
    fn select(
        sql: &mut dyn Sql,
        progress: &str,
        source: &str,
        cursor: i64,
    ) -> Result<Vec<Self>, StoreError> {
        let statement = format!(
            "SELECT r.no, r.org, r.tenant, r.id, r.events, CAST(CASE WHEN {ENDED} THEN 1 ELSE 0 END AS BIGINT), {progress}
             FROM {source} LIMIT ?3"
        );
        let read = |mut row: Row| -> Result<Self, StoreError> {
            Ok(Self {
                no: row.int()?,
                org: row.text()?,
                tenant: row.text()?,
                id: row.text()?,
                events: row.int()?,
                has_ended: row.flag()?,
                indexed: row.int()?,
                counted: row.int()?,
            })
        };
        let now = sql.now()?;
        let rows = sql.query(&statement, params![now, cursor, MAX_RUNS])?;
        // A row that does not read is for an audit to report, and must not stop the counting of all others.
        Ok(rows.into_iter().flat_map(read).collect())
    }
}

/// How far a step has come with one run.
enum Progress {
    /// More events may follow the `indexed` ones.
    Watched { run: i64, indexed: i64 },
    /// It has ended, and all its events are in.
    Complete { run: i64 },
}

#[derive(PartialEq, Eq, Hash)]
struct RunTag {
    org: String,
    tag: String,
    run: i64,
    minute: i64,
}

#[derive(PartialEq, Eq, Hash)]
struct TallyKey {
    org: String,
    tenant: String,
    kind: Tally,
    hour: i64,
    name: String,
}

#[derive(Default)]
struct TallyCount {
    total: i64,
    latest_run: String,
}

/// What one batch adds. It is worked out before the write lock is taken.
#[derive(Default)]
struct Step {
    revision: i64,
    cursor: i64,
    /// It stopped at a limit, so more may be waiting.
    is_full: bool,
    progress: Vec<Progress>,
    /// The numbers that the cursor passed, and that have no run yet.
    gaps: Vec<i64>,
    tags: HashSet<RunTag>,
    tallies: HashMap<TallyKey, TallyCount>,
}

impl Step {
    fn read(sql: &mut dyn Sql) -> Result<Self, StoreError> {
        let row = sql.first("SELECT revision, run FROM toolgate_index_cursor", &[])?;
        let mut row =
            row.ok_or_else(|| StoreError::damaged("the cursor of its index is missing"))?;
        let mut step = Self {
            revision: row.int()?,
            cursor: row.int()?,
            ..Self::default()
        };

        let watched = format!(
            "toolgate_index_watch w CROSS JOIN toolgate_runs r
             WHERE r.no = w.run AND w.run <= ?2 AND (r.events > w.events OR {ENDED})"
        );
        let mut due = DueRun::select(sql, "w.events, w.counted", &watched, step.cursor)?;
        due.extend(DueRun::select(
            sql,
            "CAST(0 AS BIGINT), CAST(0 AS BIGINT)",
            "toolgate_runs r WHERE r.no > ?2 ORDER BY r.no",
            step.cursor,
        )?);
        step.is_full = due.len() >= MAX_RUNS as usize;

        let mut room = MAX_EVENTS;
        for run in due {
            let end = run
                .events
                .min(run.indexed.saturating_add(room))
                .max(run.indexed);
            step.add_events(sql, &run, end)?;
            step.progress.push(if run.has_ended && end >= run.events {
                Progress::Complete { run: run.no }
            } else {
                Progress::Watched {
                    run: run.no,
                    indexed: end,
                }
            });
            let first_gap = (step.cursor + 1).max(run.no.saturating_sub(MAX_GAP));
            step.gaps.extend(first_gap..run.no);
            step.cursor = step.cursor.max(run.no);
            room -= end - run.indexed;
            if room == 0 {
                step.is_full = true;
                break;
            }
        }
        Ok(step)
    }

    /// Counts the run's events that are not indexed yet, up to position `end`.
    fn add_events(&mut self, sql: &mut dyn Sql, run: &DueRun, end: i64) -> Result<(), StoreError> {
        let statement = format!(
            "SELECT seq, body FROM toolgate_events WHERE run = ?1 AND seq >= ?2 AND seq < ?3 AND {MAY_COUNT}"
        );
        for mut row in sql.query(&statement, params![run.no, run.indexed, end])? {
            // An event that does not read is for an audit to report, too.
            let (Ok(seq), Ok(entry)) = (row.int::<i64>(), row.json::<Entry>()) else {
                continue;
            };
            let mut marked = vec![run.no];
            if let Event::Checked(evaluation) = &entry.event
                && let Some(subject) = evaluation.run_id
            {
                marked.extend(number_of(sql, run, subject)?);
            }
            for tag in tags(&entry.event) {
                self.tags.extend(marked.iter().map(|no| RunTag {
                    org: run.org.clone(),
                    tag: tag.clone(),
                    run: *no,
                    minute: entry.at.millis() / MINUTE,
                }));
            }
            if seq >= run.counted {
                self.count_event(run, entry);
            }
        }
        Ok(())
    }

    fn count_event(&mut self, run: &DueRun, Entry { at, event }: Entry) {
        match event {
            Event::Decided(judged) => {
                let tool = &*judged.tool;
                let ruling = &judged.ruling;
                self.count(run, at, Tally::Verdict, ruling.verdict.to_string());
                if ruling.verdict == Verdict::Deny {
                    self.count(run, at, Tally::Denied, tool.to_owned());
                }
                if ruling.approval.is_none()
                    && let Some(policy) = ruling.opinions.first()
                    && let Some(shadow) = &ruling.shadow
                    && policy.verdict() != shadow.verdict()
                {
                    let name = format!("{tool} {} {}", policy.verdict(), shadow.verdict());
                    self.count(run, at, Tally::Shadow, name);
                }
            }
            Event::Exchanged(exchange) if let Some(name) = blocked_name(&exchange) => {
                self.count(run, at, Tally::Blocked, name);
            }
            Event::Spent { model, cost, .. } => {
                let model = storable(&model);
                match cost {
                    Some(cost) => self.add(run, at, Tally::Cost, model, cost.billionths()),
                    None => self.count(run, at, Tally::Unpriced, model),
                }
            }
            _ => {}
        }
    }

    fn count(&mut self, run: &DueRun, at: Timestamp, kind: Tally, name: String) {
        self.add(run, at, kind, name, 1);
    }

    fn add(&mut self, run: &DueRun, at: Timestamp, kind: Tally, name: String, amount: i64) {
        let key = TallyKey {
            org: run.org.clone(),
            tenant: run.tenant.clone(),
            kind,
            hour: at.millis() / HOUR,
            name,
        };
        let count = self.tallies.entry(key).or_default();
        count.total = count.total.saturating_add(amount);
        count.latest_run.clone_from(&run.id);
    }

    /// Writes it, unless another process has taken a step since it was read. Returns whether it did.
    fn write(&self, sql: &mut dyn Sql) -> Result<bool, StoreError> {
        sql.lock("activity")?;
        let advance = "UPDATE toolgate_index_cursor SET revision = revision + 1, run = ?1 WHERE revision = ?2";
        if sql.execute(advance, params![self.cursor, self.revision])? == 0 {
            return Ok(false);
        }
        let now = sql.now()?;
        for gap in &self.gaps {
            watch(sql, *gap, 0, now)?;
        }
        for progress in &self.progress {
            match *progress {
                Progress::Watched { run, indexed } => watch(sql, run, indexed, now)?,
                Progress::Complete { run } => {
                    sql.execute(
                        "DELETE FROM toolgate_index_watch WHERE run = ?1",
                        params![run],
                    )?;
                }
            }
        }
        sql.execute(
            "DELETE FROM toolgate_index_watch WHERE events = 0 AND since < ?1
             AND NOT EXISTS (SELECT 1 FROM toolgate_runs r WHERE r.no = toolgate_index_watch.run)",
            params![now.minus(GAP_TIMEOUT)],
        )?;
        for RunTag {
            org,
            tag,
            run,
            minute,
        } in &self.tags
        {
            // The run may have been erased since the step was read, and a tag may quote it.
            sql.execute(
                "INSERT INTO toolgate_run_tags (org, tag, run, minute)
                 SELECT org, CAST(?2 AS TEXT), no, CAST(?4 AS BIGINT) FROM toolgate_runs
                 WHERE org = ?1 AND no = ?3 AND tombstone IS NULL ON CONFLICT DO NOTHING",
                params![org, tag, *run, *minute],
            )?;
        }
        for (key, count) in &self.tallies {
            sql.execute(
                "INSERT INTO toolgate_counts (org, kind, hour, name, total, run_id, tenant) VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)
                 ON CONFLICT (org, kind, hour, tenant, name) DO UPDATE SET run_id = ?6,
                 total = CASE WHEN toolgate_counts.total > 9223372036854775807 - ?5 THEN 9223372036854775807
                         ELSE toolgate_counts.total + ?5 END",
                params![&key.org, key.kind.as_str(), key.hour, &key.name, count.total, &count.latest_run, &key.tenant],
            )?;
        }
        Ok(true)
    }
}

/// What the filters find an event's run by.
fn tags(event: &Event) -> Vec<String> {
    let mut tags = Vec::new();
    if let Some(trouble) = Trouble::of(event) {
        tags.extend([trouble_tag(None), trouble_tag(Some(trouble))]);
    }
    match event {
        Event::Decided(judged) => {
            let tool = Some(&*judged.tool);
            let verdict = Some(judged.ruling.verdict);
            tags.extend([tag(tool, verdict), tag(tool, None), tag(None, verdict)]);
        }
        Event::Exchanged(exchange) if let Some(name) = blocked_name(exchange) => {
            tags.push(blocked_tag(&name));
        }
        _ => {}
    }
    tags
}

/// The number of the run that an `evaluation` is about.
fn number_of(
    sql: &mut dyn Sql,
    evaluation: &DueRun,
    subject: RunId,
) -> Result<Option<i64>, StoreError> {
    let found = sql.first(
        "SELECT no FROM toolgate_runs WHERE org = ?1 AND id = ?2 AND tenant = ?3",
        params![&evaluation.org, &subject.to_string(), &evaluation.tenant],
    )?;
    found.map(|mut row| row.int()).transpose()
}

/// What a request is counted under, if it was blocked.
pub(in crate::journal::store) fn blocked_name(exchange: &Intercept) -> Option<String> {
    let url = storable(exchange.url.split(['?', '#']).next().unwrap_or_default());
    matches!(exchange.ending, Ending::Blocked(_)).then(|| format!("{} {url}", exchange.method))
}

/// As much of a name as a database can index.
fn storable(name: &str) -> String {
    name.chars()
        .take_while(|c| *c != '\0')
        .take(MAX_NAME)
        .collect()
}

fn watch(sql: &mut dyn Sql, run: i64, indexed: i64, now: Timestamp) -> Result<(), StoreError> {
    sql.execute(
        "INSERT INTO toolgate_index_watch (run, events, since) VALUES (?1, ?2, ?3)
         ON CONFLICT (run) DO UPDATE SET events = ?2",
        params![run, indexed, now],
    )?;
    Ok(())
}
