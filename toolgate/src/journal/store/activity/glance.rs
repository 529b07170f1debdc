//! What a list of runs shows beside their summaries.

use super::tag;
use crate::journal::store::sql::{Access, params};
use crate::journal::{Store, StoreError};
use crate::record::{Entry, Event, Message, RunId, Verdict};

/// A run's input is among its first events, after its start and its agent's briefing.
const OPENING: u32 = 4;

impl Store {
    /// Whether a call of each of these runs got `verdict`, as far as [`Store::index_activity`] has come.
    #[doc(hidden)]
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
    #[doc(hidden)]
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
