//! Writes a bundle, a page of runs at a time.

use std::collections::{BTreeSet, HashSet};
use std::io::Write;
use std::sync::Arc;

use serde::Serialize;

use super::{Line, Period, statement};
use crate::journal::sql::blocking;
use crate::journal::store::{
    Access, RunPages, RunRow, Settings, Sql, StoredChange, for_each_line, read_spec,
};
use crate::journal::{FORMAT_VERSION, Store, StoreError};
use crate::record::{Digest, Entry, Event, RunId};

const IDS_IN_A_LINE: usize = 1000;

/// What [`Store::export_bundle`] wrote.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Bundled {
    /// How many runs.
    pub runs: u64,
    /// How many events they have.
    pub events: u64,
    /// How many policies.
    pub policies: u64,
    /// How many definitions of tools.
    pub tools: u64,
    /// How many entries of the log of changes.
    pub changes: u64,
    /// The policies that decided a call, and whose text the store lacks. Format version 1 kept none.
    pub missing_policies: Vec<String>,
    /// How many problems an audit of the store found. The bundle says so too, and then does not verify.
    pub problems: usize,
}

struct Bundler<W> {
    to: W,
    settings: Arc<Settings>,
    head: Digest,
    period: Period,
    pages: RunPages,
    ids: Vec<RunId>,
    policies: BTreeSet<String>,
    tools: HashSet<(Arc<str>, Digest)>,
    bundled: Bundled,
}

impl Store {
    /// Writes the evidence of a period as JSON Lines, signed with this handle's key.
    ///
    /// It has the runs, the text of each policy that decided in them, the definitions of their tools and the log of
    /// administrative changes. A tenant's has only its runs, and no log. [`verify_bundle`](super::verify_bundle) checks
    /// it. `progress` is called after each page of runs.
    ///
    /// # Errors
    ///
    /// There is no key to sign with, the store cannot be read, or `to` cannot be written.
    pub async fn export_bundle(
        &self,
        period: Period,
        to: impl Write + Send + 'static,
        mut progress: impl FnMut(&Bundled),
    ) -> Result<Bundled, StoreError> {
        let store = self.clone();
        blocking(move || store.signing_key()).await?;
        // A run that was changed or removed could otherwise be left out of a file that verifies.
        let audit = self.audit_whole(&self.trusted_keys().await?).await?;
        let mut bundler = Bundler {
            to,
            settings: self.settings().await?,
            head: Digest::default(),
            period,
            pages: RunPages::new(),
            ids: Vec::new(),
            policies: BTreeSet::new(),
            tools: HashSet::new(),
            bundled: Bundled {
                problems: audit.failures.len() + audit.problems.len(),
                ..Bundled::default()
            },
        };
        bundler = self
            .run_on(Access::Read, |sql, store| {
                bundler.begin(sql, store).map(|()| bundler)
            })
            .await?;
        while !bundler.pages.is_done() {
            bundler = self
                .run_on(Access::Read, |sql, store| {
                    bundler.write_page(sql, store).map(|()| bundler)
                })
                .await?;
            progress(&bundler.bundled);
        }
        let mut texts = Vec::new();
        for version in std::mem::take(&mut bundler.policies) {
            match self.policy_text(&version).await? {
                Some(text) => texts.push(Line::Policy { version, text }),
                None => bundler.bundled.missing_policies.push(version),
            }
        }
        self.run_on(Access::Read, |sql, store| bundler.end(sql, store, texts))
            .await
    }
}

impl<W: Write> Bundler<W> {
    fn begin(&mut self, sql: &mut dyn Sql, store: &Store) -> Result<(), StoreError> {
        self.write(&Line::Bundle {
            format: FORMAT_VERSION,
            org: store.org().to_owned(),
            tenant: store.tenant().map(str::to_owned),
            period: self.period,
        })?;
        if store.tenant().is_some() {
            return Ok(());
        }
        // All of it, since an entry verifies only after those before it, and says what was in force later.
        StoredChange::for_each(sql, store.org(), 0, |row| {
            self.bundled.changes += 1;
            self.write(&Line::Change(row))
        })
    }

    fn write_page(&mut self, sql: &mut dyn Sql, store: &Store) -> Result<(), StoreError> {
        for row in self.pages.read_next(sql, store.org())? {
            let row = row?;
            if !store.can_reach(&row) || !self.period.has_run(sql, &row)? {
                continue;
            }
            let untaken = match store.untaken_answers(sql, &self.settings, &row) {
                // The audit has counted it.
                Err(StoreError::Tampered { .. }) => Vec::new(),
                untaken => untaken?,
            };
            self.write_run(sql, row)?;
            for (asked, answer) in untaken {
                self.write(&Line::Answer {
                    approval: asked.id,
                    answer: Box::new(answer),
                })?;
            }
        }
        Ok(())
    }

    fn write_run(&mut self, sql: &mut dyn Sql, row: RunRow) -> Result<(), StoreError> {
        self.bundled.runs += 1;
        self.ids.push(row.summary.id);
        self.write(&Line::Run {
            id: row.summary.id,
            seal: row.seal,
            session: row.summary.session.filter(|_| row.tombstone.is_some()),
            tombstone: row.tombstone,
        })?;
        for_each_line(sql, row.no, |_, _, body| {
            // A line break that was put into a row must not make a line of its own, which would then be signed.
            let event = serde_json::from_slice(body)
                .ok()
                .filter(|_| !body.contains(&b'\n'));
            let Some(Entry { event, .. }) = event else {
                return Err(StoreError::tampered(
                    row.summary.id,
                    "an event does not read",
                ));
            };
            if let Event::Decided(judged) = event {
                let opinions = judged
                    .ruling
                    .opinions
                    .iter()
                    .filter(|opinion| &*opinion.gate == "policy");
                let decisions = opinions
                    .chain(&judged.ruling.shadow)
                    .filter_map(|opinion| opinion.decision());
                self.policies
                    .extend(decisions.map(|decision| decision.policy_version.clone()));
                self.tools.insert((judged.tool.clone(), judged.definition));
            }
            self.bundled.events += 1;
            self.write_bytes(body)
        })
    }

    fn end(
        mut self,
        sql: &mut dyn Sql,
        store: &Store,
        policies: Vec<Line>,
    ) -> Result<Bundled, StoreError> {
        for policy in &policies {
            self.bundled.policies += 1;
            self.write(policy)?;
        }
        let mut tools = Vec::from_iter(std::mem::take(&mut self.tools));
        tools.sort_by_key(|(name, digest)| (name.clone(), digest.0));
        for (name, digest) in tools {
            // A tool that only a policy's table labels has its definition there.
            if let Some(spec) = read_spec(sql, store.org(), &name, digest)? {
                let spec = serde_json::to_value(spec).map_err(StoreError::damaged)?;
                self.bundled.tools += 1;
                self.write(&Line::Tool { digest, spec })?;
            }
        }
        for ids in std::mem::take(&mut self.ids).chunks(IDS_IN_A_LINE) {
            self.write(&Line::Contents(ids.to_vec()))?;
        }
        if self.bundled.problems > 0 {
            self.write(&Line::Problems(self.bundled.problems))?;
        }
        let at = store.now();
        let signed = store.signing_key()?.sign(&statement(self.head, at));
        self.write(&Line::End {
            at,
            key: signed.key,
            signature: signed.signature,
        })?;
        self.to.flush().map_err(unwritable)?;
        Ok(self.bundled)
    }

    fn write(&mut self, line: &Line) -> Result<(), StoreError> {
        self.write_bytes(&serde_json::to_vec(line).map_err(StoreError::damaged)?)
    }

    fn write_bytes(&mut self, line: &[u8]) -> Result<(), StoreError> {
        self.head = self.head.then(line);
        self.to
            .write_all(line)
            .and_then(|()| self.to.write_all(b"\n"))
            .map_err(unwritable)
    }
}

fn unwritable(error: std::io::Error) -> StoreError {
    StoreError::Refused(format!("cannot write the bundle: {error}"))
}
