//! What a list of runs shows beside their summaries.

use super::{Trouble, tag, trouble_tag};
use crate::journal::store::RunRow;
use crate::journal::store::sql::{Access, Sql, params};
use crate::journal::{AuditFailure, RunFilter, RunSummary, Store, StoreError};
use crate::record::{Entry, Event, Message, RunId, RunKind, Verdict};

/// A run's input is among its first events, after its start and its agent's briefing.
const FIRST_EVENTS: u32 = 4;

/// How much of a prompt a preview keeps.
const MAX_PROMPT: usize = 1000;

/// A run with what a list shows of it. It is for display: no seal is checked.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct RunPreview {
    /// Its summary.
    pub summary: RunSummary,
    /// The start of what the user last said in its input.
    pub prompt: Option<String>,
    /// What went wrong in it, as far as [`Store::index_activity`] has come.
    pub troubles: Vec<Trouble>,
    /// Who cancelled it.
    pub cancelled_by: Option<String>,
    /// It says that it is running, and the process that ran it is gone.
    pub is_interrupted: bool,
}

impl Store {
    /// Lists runs as [`Store::runs`] does. One whose row does not read keeps its place, as a failure.
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn run_previews(
        &self,
        filter: RunFilter,
    ) -> Result<Vec<Result<RunPreview, AuditFailure>>, StoreError> {
        self.run_on(Access::Read, move |sql, store| {
            let mut previews = Vec::new();
            for row in store.search_runs(sql, &filter)? {
                match row {
                    Ok(row) => previews.push(Ok(preview(sql, store, row)?)),
                    Err(StoreError::Tampered { run, problem }) => {
                        previews.push(Err(AuditFailure { run, problem }));
                    }
                    Err(error) => tracing::warn!("a run without an id is left out: {error}"),
                }
            }
            Ok(previews)
        })
        .await
    }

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
                .map(|run| Ok(Opening::read(sql, store, run)?.prompt))
                .collect()
        })
        .await
    }
}

fn preview(sql: &mut dyn Sql, store: &Store, row: RunRow) -> Result<RunPreview, StoreError> {
    let Opening { kind, prompt } = Opening::read(sql, store, row.summary.id)?;
    let statement = "SELECT DISTINCT tag FROM toolgate_run_tags WHERE run = ?1 AND tag LIKE '!%' AND tag NOT LIKE '% %'";
    let rows = sql.query(statement, params![row.no])?;
    let tags: Vec<_> = rows.into_iter().flat_map(|mut row| row.text()).collect();
    let mut troubles = Trouble::ALL.to_vec();
    troubles.retain(|trouble| tags.contains(&trouble_tag(Some(*trouble))));
    Ok(RunPreview {
        prompt: prompt.map(|text| text[..text.floor_char_boundary(MAX_PROMPT)].to_owned()),
        troubles,
        is_interrupted: row.is_interrupted(kind, sql.now()?),
        cancelled_by: row.cancelled_by,
        summary: row.summary,
    })
}

/// What a run's first events say.
#[derive(Default)]
struct Opening {
    kind: Option<RunKind>,
    prompt: Option<String>,
}

impl Opening {
    fn read(sql: &mut dyn Sql, store: &Store, run: RunId) -> Result<Self, StoreError> {
        let rows = sql.query(
            "SELECT e.body FROM toolgate_runs r CROSS JOIN toolgate_events e
             WHERE r.org = ?1 AND r.id = ?2 AND r.tenant = COALESCE(?4, r.tenant) AND e.run = r.no AND e.seq < ?3 ORDER BY e.seq",
            params![store.org(), &run.to_string(), FIRST_EVENTS, store.tenant()],
        )?;
        let mut opening = Self::default();
        // An event that does not read is for an audit to report, and must not keep a list from showing.
        for entry in rows.into_iter().flat_map(|mut row| row.json::<Entry>()) {
            match entry.event {
                Event::Started(start) => opening.kind = Some(start.kind),
                Event::Prompted {
                    thread: None,
                    messages,
                } => {
                    opening.prompt = messages
                        .into_iter()
                        .rev()
                        .find_map(|message| match message {
                            Message::User { text, .. } => Some(text),
                            _ => None,
                        });
                    break;
                }
                _ => {}
            }
        }
        Ok(opening)
    }
}
