//! Catches the derived tables up with the events.
//!
//! A cursor walks the runs by number. A run that it passes is watched until it has ended and all its events are in.
//! So is a number that has no run yet, since on Postgres a run can commit after one with a higher number.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::{HOUR, Tally, tag};
use crate::journal::store::sql::{Access, Row, Sql, params};
use crate::journal::{Store, StoreError};
use crate::record::{Ending, Entry, Event, Timestamp, Verdict};

/// How many runs and events one step takes, which keeps its hold on the write lock short.
const RUNS: u32 = 256;
const EVENTS: i64 = 8192;
/// How long a skipped number may take to commit. One that was rolled back never does.
const GAP_PATIENCE: Duration = Duration::from_secs(3600);
/// How many numbers of one gap are watched, the highest first.
const MAX_GAP: i64 = 10_000;
const MAX_URL: usize = 200;
const ENDED: &str = "(r.status IN ('finished', 'failed', 'cancelled') AND r.lease_until <= ?1)";

impl Store {
    /// Takes a batch of new events, of every organisation, into what [`Store::activity`] and [`Store::runs`]
    /// read. Returns whether more are waiting. Any number of processes may call it, and each event counts once.
    pub async fn index_activity(&self) -> Result<bool, StoreError> {
        let step = self.run_in(Access::Read, |sql, _| Step::read(sql)).await?;
        if step.reached.is_empty() {
            return Ok(false);
        }
        self.run_in(Access::WriteAhead, move |sql, _| Ok(!step.write(sql)? || step.is_full)).await
    }
}

/// A run with events that are not in the tables yet.
struct Due {
    no: i64,
    org: String,
    id: String,
    events: i64,
    has_ended: bool,
    indexed: i64,
}

impl Due {
    fn select(sql: &mut dyn Sql, indexed: &str, source: &str, cursor: i64) -> Result<Vec<Self>, StoreError> {
        let statement = format!(
            "SELECT r.no, r.org, r.id, r.events, CAST(CASE WHEN {ENDED} THEN 1 ELSE 0 END AS BIGINT), {indexed}
             FROM {source} LIMIT ?3"
        );
        let read = |mut row: Row| {
            let (no, org, id, events) = (row.int()?, row.text()?, row.text()?, row.int()?);
            Ok(Self { no, org, id, events, has_ended: row.int::<i64>()? == 1, indexed: row.int()? })
        };
        let now = sql.now()?;
        sql.query(&statement, params![now, cursor, RUNS])?.into_iter().map(read).collect()
    }
}

/// What one batch adds. It is worked out before the write lock is taken.
#[derive(Default)]
struct Step {
    revision: i64,
    cursor: i64,
    is_full: bool,
    /// For each run: how many of its events are in, or `None` once it need not be watched.
    reached: Vec<(i64, Option<i64>)>,
    gaps: Vec<i64>,
    tags: HashSet<(String, String, i64)>,
    /// By organisation, kind, hour and name: how many, and the latest run.
    tallies: HashMap<(String, Tally, i64, String), (i64, String)>,
}

impl Step {
    fn read(sql: &mut dyn Sql) -> Result<Self, StoreError> {
        let row = sql.first("SELECT revision, run FROM toolgate_index_cursor", &[])?;
        let mut row = row.ok_or_else(|| StoreError::damaged("the cursor of its index is missing"))?;
        let mut step = Self { revision: row.int()?, cursor: row.int()?, ..Self::default() };

        let watched = format!(
            "toolgate_index_watch w CROSS JOIN toolgate_runs r
             WHERE r.no = w.run AND w.run <= ?2 AND (r.events > w.events OR {ENDED})"
        );
        let mut due = Due::select(sql, "w.events", &watched, step.cursor)?;
        due.extend(Due::select(
            sql,
            "CAST(0 AS BIGINT)",
            "toolgate_runs r WHERE r.no > ?2 ORDER BY r.no",
            step.cursor,
        )?);
        step.is_full = due.len() >= RUNS as usize;

        let mut room = EVENTS;
        for run in due {
            let end = run.events.min(run.indexed.saturating_add(room)).max(run.indexed);
            step.take(sql, &run, end)?;
            step.reached.push((run.no, (end < run.events || !run.has_ended).then_some(end)));
            step.gaps.extend((step.cursor + 1).max(run.no.saturating_sub(MAX_GAP))..run.no);
            step.cursor = step.cursor.max(run.no);
            room -= end - run.indexed;
            if room == 0 {
                step.is_full = true;
                break;
            }
        }
        Ok(step)
    }

    fn take(&mut self, sql: &mut dyn Sql, run: &Due, end: i64) -> Result<(), StoreError> {
        let rows = sql.query(
            r#"SELECT body FROM toolgate_events WHERE run = ?1 AND seq >= ?2 AND seq < ?3
               AND (substr(body, 1, 64) LIKE '%"decided":%' OR body LIKE '%"ending":{"blocked":%')"#,
            params![run.no, run.indexed, end],
        )?;
        // An event that does not read is for an audit to report, and must not stop the counting of all others.
        for Entry { at, event } in rows.into_iter().filter_map(|mut row| row.json().ok()) {
            match event {
                Event::Decided(judged) => {
                    let (tool, ruling) = (&*judged.tool, &judged.ruling);
                    let verdict = Some(ruling.verdict);
                    let tags = [tag(Some(tool), verdict), tag(Some(tool), None), tag(None, verdict)];
                    self.tags.extend(tags.map(|tag| (run.org.clone(), tag, run.no)));
                    self.count(run, at, Tally::Verdict, ruling.verdict.to_string());
                    if ruling.verdict == Verdict::Deny {
                        self.count(run, at, Tally::Denied, tool.to_owned());
                    }
                    if let (Some(policy), Some(shadow), None) =
                        (ruling.opinions.first(), &ruling.shadow, ruling.approval)
                        && policy.verdict() != shadow.verdict()
                    {
                        self.count(run, at, Tally::Shadow, format!("{tool} {} {}", policy.verdict(), shadow.verdict()));
                    }
                }
                Event::Exchanged(exchange) if matches!(exchange.ending, Ending::Blocked(_)) => {
                    let url = exchange.url.chars().take_while(|c| !matches!(c, '?' | '#' | '\0')).take(MAX_URL);
                    self.count(run, at, Tally::Blocked, format!("{} {}", exchange.method, url.collect::<String>()));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn count(&mut self, run: &Due, at: Timestamp, kind: Tally, name: String) {
        let (count, latest) = self.tallies.entry((run.org.clone(), kind, at.millis() / HOUR, name)).or_default();
        *count += 1;
        latest.clone_from(&run.id);
    }

    /// Writes it, unless another process has taken a step since it was read.
    fn write(&self, sql: &mut dyn Sql) -> Result<bool, StoreError> {
        sql.lock("activity")?;
        let advance = "UPDATE toolgate_index_cursor SET revision = revision + 1, run = ?1 WHERE revision = ?2";
        if sql.execute(advance, params![self.cursor, self.revision])? == 0 {
            return Ok(false);
        }
        let now = sql.now()?;
        for (run, events) in self.gaps.iter().map(|gap| (*gap, Some(0))).chain(self.reached.iter().copied()) {
            match events {
                None => sql.execute("DELETE FROM toolgate_index_watch WHERE run = ?1", params![run])?,
                Some(events) => sql.execute(
                    "INSERT INTO toolgate_index_watch (run, events, since) VALUES (?1, ?2, ?3)
                     ON CONFLICT (run) DO UPDATE SET events = ?2",
                    params![run, events, now],
                )?,
            };
        }
        sql.execute(
            "DELETE FROM toolgate_index_watch WHERE events = 0 AND since < ?1
             AND NOT EXISTS (SELECT 1 FROM toolgate_runs r WHERE r.no = toolgate_index_watch.run)",
            params![now.minus(GAP_PATIENCE)],
        )?;
        for (org, tag, run) in &self.tags {
            let statement = "INSERT INTO toolgate_run_tags (org, tag, run) VALUES (?1, ?2, ?3) ON CONFLICT DO NOTHING";
            sql.execute(statement, params![org, tag, *run])?;
        }
        for ((org, kind, hour, name), (count, latest)) in &self.tallies {
            sql.execute(
                "INSERT INTO toolgate_tallies (org, kind, hour, name, total, run_id) VALUES (?1, ?2, ?3, ?4, ?5, ?6)
                 ON CONFLICT (org, kind, hour, name) DO UPDATE SET total = toolgate_tallies.total + ?5, run_id = ?6",
                params![org, kind.as_str(), *hour, name, *count, latest],
            )?;
        }
        Ok(true)
    }
}
