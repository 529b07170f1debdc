//! What a list of runs shows beside their summaries.

use super::tag;
use crate::journal::store::sql::{Access, Sql, params};
use crate::journal::{Store, StoreError};
use crate::record::{Entry, Event, Message, RunId, Verdict};

/// A run's input is among its first events, after its start and its agent's briefing.
const FIRST_EVENTS: u32 = 4;

impl Store {
    /// Whether a call of each of these runs got `verdict`, as far as [`Store::index_activity`] has come. The
    /// results are in the order of `runs`, and `false` for a run that the store does not have.
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn had_verdict(
        &self,
        runs: Vec<RunId>,
        verdict: Verdict,
    ) -> Result<Vec<bool>, StoreError> {
        self.run_on(Access::Read, move |sql, store| {
            let statement = "SELECT t.run FROM toolgate_runs r CROSS JOIN toolgate_run_tags t
                             WHERE r.org = ?1 AND r.id = ?2 AND t.org = ?1 AND t.tag = ?3 AND t.run = r.no
                               AND r.tenant = COALESCE(?4, r.tenant)";
            let tag = tag(None, Some(verdict));
            runs.iter().map(|run| Ok(sql.first(statement, params![store.org(), &run.to_string(), &tag, store.tenant()])?.is_some())).collect()
        })
        .await
    }

    /// What the user last said in the input of each of these runs, without reading the rest of the run. The
    /// results are in the order of `runs`. They are for display: no seal is checked.
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn prompts(&self, runs: Vec<RunId>) -> Result<Vec<Option<String>>, StoreError> {
        self.run_on(Access::Read, move |sql, store| {
            runs.into_iter()
                .map(|run| prompt(sql, store, run))
                .collect()
        })
        .await
    }
}

fn prompt(sql: &mut dyn Sql, store: &Store, run: RunId) -> Result<Option<String>, StoreError> {
    let rows = sql.query(
        "SELECT e.body FROM toolgate_runs r CROSS JOIN toolgate_events e
         WHERE r.org = ?1 AND r.id = ?2 AND r.tenant = COALESCE(?4, r.tenant) AND e.run = r.no AND e.seq < ?3 ORDER BY e.seq",
        params![store.org(), &run.to_string(), FIRST_EVENTS, store.tenant()],
    )?;
    for mut row in rows {
        // An event that does not read is for an audit to report, and must not keep a list from showing.
        if let Ok(Entry {
            event:
                Event::Prompted {
                    thread: None,
                    messages,
                },
            ..
        }) = row.json()
        {
            return Ok(messages
                .into_iter()
                .rev()
                .find_map(|message| match message {
                    Message::User { text, .. } => Some(text),
                    _ => None,
                }));
        }
    }
    Ok(None)
}
