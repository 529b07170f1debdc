//! Finds runs by what happened in them.

use super::tag;
use crate::journal::store::RunRow;
use crate::journal::store::sql::{Access, Param, params};
use crate::journal::{RunSummary, Store, StoreError};
use crate::record::{Entry, Event, Message, RunId, Timestamp, Verdict};

/// A run's input is among its first events, after its start and its agent's briefing.
const OPENING: u32 = 4;

/// Which runs to find. Every field that is set must match.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct RunSearch {
    /// The agent that they began with.
    pub agent: Option<String>,
    /// The id of their actor.
    pub actor: Option<String>,
    /// A tool of which a call was judged.
    pub tool: Option<String>,
    /// A verdict that a call got: a call of `tool`, if that is set.
    pub verdict: Option<Verdict>,
    /// The earliest start.
    pub since: Option<Timestamp>,
    /// The moment before which they began.
    pub until: Option<Timestamp>,
    /// Only those listed after this run, for the next page.
    pub before: Option<RunId>,
}

impl Store {
    /// Finds up to `limit` runs, the newest first. Tools and verdicts are known as far as [`Store::index_activity`]
    /// has come.
    pub async fn search_runs(&self, search: RunSearch, limit: u32) -> Result<Vec<RunSummary>, StoreError> {
        self.run_in(Access::Read, move |sql, org| {
            let RunSearch { agent, actor, tool, verdict, since, until, before } = &search;
            let tag = (tool.is_some() || verdict.is_some()).then(|| tag(tool.as_deref(), *verdict));
            // Either way the rows come in the order of an index, so that the first page needs no sort.
            let (source, number) = match tag {
                Some(_) => {
                    ("toolgate_run_tags t CROSS JOIN toolgate_runs r WHERE r.no = t.run AND t.org = ?1", "t.run")
                }
                None => ("toolgate_runs r WHERE r.org || '' = ?1", "r.no"),
            };
            let before = before.map(|id| RunRow::get(sql, org, id).map(|row| row.no)).transpose()?;
            let (mut statement, mut values) = (format!("SELECT r.id FROM {source}"), params![org, limit].to_vec());
            for (column, operator, value) in [
                ("t.tag", "=", Param::from(tag.as_ref())),
                ("r.agent", "=", agent.as_ref().into()),
                ("r.actor", "=", actor.as_ref().into()),
                ("r.started_at", ">=", (*since).into()),
                ("r.started_at", "<", (*until).into()),
                (number, "<", before.into()),
            ] {
                if !matches!(value, Param::Null) {
                    values.push(value);
                    statement += &format!(" AND {column} {operator} ?{}", values.len());
                }
            }
            let found =
                sql.query(&format!("{statement} AND r.tombstone IS NULL ORDER BY {number} DESC LIMIT ?2"), &values)?;
            found.into_iter().map(|mut row| Ok(RunRow::get(sql, org, row.parsed()?)?.summary)).collect()
        })
        .await
    }

    /// Whether a call of each of these runs got `verdict`, as far as [`Store::index_activity`] has come.
    pub async fn had_verdict(&self, runs: Vec<RunId>, verdict: Verdict) -> Result<Vec<bool>, StoreError> {
        self.run_in(Access::Read, move |sql, org| {
            let statement = "SELECT t.run FROM toolgate_runs r CROSS JOIN toolgate_run_tags t
                             WHERE r.org = ?1 AND r.id = ?2 AND t.org = ?1 AND t.tag = ?3 AND t.run = r.no";
            let tag = tag(None, Some(verdict));
            runs.iter().map(|run| Ok(sql.first(statement, params![org, &run.to_string(), &tag])?.is_some())).collect()
        })
        .await
    }

    /// What the user last said in the input of each of these runs, without reading the rest of the run.
    pub async fn prompts(&self, runs: Vec<RunId>) -> Result<Vec<Option<String>>, StoreError> {
        self.run_in(Access::Read, move |sql, org| {
            let prompt = |run: RunId| {
                let opening = sql.query(
                    "SELECT e.body FROM toolgate_runs r CROSS JOIN toolgate_events e
                     WHERE r.org = ?1 AND r.id = ?2 AND e.run = r.no AND e.seq < ?3 ORDER BY e.seq",
                    params![org, &run.to_string(), OPENING],
                )?;
                let input = opening.into_iter().find_map(|mut row| match row.json::<Entry>().ok()?.event {
                    Event::Prompted { thread: None, messages } => Some(messages),
                    _ => None,
                });
                Ok(input.into_iter().flatten().rev().find_map(|message| match message {
                    Message::User { text, .. } => Some(text),
                    _ => None,
                }))
            };
            runs.into_iter().map(prompt).collect()
        })
        .await
    }
}
