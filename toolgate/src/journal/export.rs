//! A whole run in hand: read from a store, written to a file, or read back from one.

use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use super::seal::Chain;
use super::store::{Access, RunPages, Sql, for_each_line};
use super::{FORMAT_VERSION, Period, Store, StoreError, TrustedKeys};
use crate::record::{Cost, Entry, Event, Message, RunId, RunState, Seal, Start, Usage};

/// How many runs are read in one trip to another thread.
const BATCH: usize = 32;

/// The first line of an exported run.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Header {
    format: u32,
    org: String,
    run: RunId,
    seal: Seal,
}

/// A run's events with their seal. Nothing in it is to be believed until [`RunRecord::verify`] passes.
#[derive(Debug, Clone)]
pub struct RunRecord {
    header: Header,
    /// The bytes that were hashed.
    bodies: Vec<Vec<u8>>,
    entries: Vec<Entry>,
}

impl Store {
    /// Reads a run, whether or not it verifies.
    pub async fn read_run(&self, id: RunId) -> Result<RunRecord, StoreError> {
        self.run_on(Access::Read, move |sql, store| {
            RunRecord::read(sql, store, id)
        })
        .await
    }

    /// Reads every run that has not been pruned, the oldest first, whether or not it verifies. Only a few are in
    /// memory at a time.
    ///
    /// # Errors
    ///
    /// The store cannot be read, an event does not parse, or a run is pruned meanwhile.
    pub async fn each_run(&self, visit: impl AsyncFnMut(RunRecord)) -> Result<(), StoreError> {
        self.each_run_in(Period::all(), visit).await
    }

    /// The same for the runs of a period.
    ///
    /// # Errors
    ///
    /// As for [`Store::each_run`].
    pub async fn each_run_in(
        &self,
        period: Period,
        mut visit: impl AsyncFnMut(RunRecord),
    ) -> Result<(), StoreError> {
        let mut pages = RunPages::new();
        while !pages.is_done() {
            let list = move |sql: &mut dyn Sql, store: &Self| {
                let mut wanted = Vec::new();
                for row in pages.read_next(sql, store.org())? {
                    let row = row?;
                    let is_readable = row.tombstone.is_none() && store.can_reach(&row);
                    if is_readable && (period == Period::all() || period.has_run(sql, &row)?) {
                        wanted.push(row.summary.id);
                    }
                }
                Ok((pages, wanted))
            };
            let ids;
            (pages, ids) = self.run_on(Access::Read, list).await?;
            for batch in ids.chunks(BATCH) {
                let batch = batch.to_vec();
                let read = move |sql: &mut dyn Sql, store: &Self| {
                    batch
                        .into_iter()
                        .map(|id| RunRecord::read(sql, store, id))
                        .collect::<Result<Vec<_>, _>>()
                };
                for run in self.run_on(Access::Read, read).await? {
                    visit(run).await;
                }
            }
        }
        Ok(())
    }
}

impl RunRecord {
    fn read(sql: &mut dyn Sql, store: &Store, id: RunId) -> Result<Self, StoreError> {
        let row = store.run_row(sql, id)?;
        let mut bodies = Vec::new();
        for_each_line(sql, row.no, |_, _, body| {
            bodies.push(body.to_vec());
            Ok(())
        })?;
        Self::new(
            Header {
                format: FORMAT_VERSION,
                org: store.org().to_owned(),
                run: id,
                seal: row.seal,
            },
            bodies,
        )
    }

    fn new(header: Header, bodies: Vec<Vec<u8>>) -> Result<Self, StoreError> {
        let chain = Chain::new(&header.org, header.run);
        let entries = bodies
            .iter()
            .map(|body| chain.parse(body))
            .collect::<Result<_, _>>()?;
        Ok(Self {
            header,
            bodies,
            entries,
        })
    }

    /// Reads what [`RunRecord::export`] wrote.
    pub fn import(text: &str) -> Result<Self, StoreError> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let mut lines = text
            .trim_start_matches('\u{feff}')
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty());
        let first = lines.next().unwrap_or_default();
        let not_a_run = |error| {
            StoreError::Refused(format!(
                "this is not a run from `toolgate audit export`: line 1: {error}"
            ))
        };
        // The version is read alone first, since a later format's header may not parse as today's.
        let Versioned { format } = serde_json::from_str(first).map_err(not_a_run)?;
        if format > FORMAT_VERSION {
            return Err(StoreError::Newer {
                found: format.into(),
            });
        }
        let header = serde_json::from_str(first).map_err(not_a_run)?;
        Self::new(header, lines.map(|line| line.as_bytes().to_vec()).collect())
    }

    /// Whether this text starts as an exported run does.
    pub fn is_export(text: &str) -> bool {
        let first = text
            .trim_start_matches('\u{feff}')
            .trim_start()
            .lines()
            .next();
        first.is_some_and(is_header)
    }

    /// Reads any number of exports, one after the other.
    pub fn import_all(text: &str) -> Result<Vec<Self>, StoreError> {
        let mut starts = vec![0];
        let mut offset = 0;
        for line in text.split_inclusive('\n') {
            if is_header(line)
                && !text[..offset]
                    .trim_start_matches('\u{feff}')
                    .trim_start()
                    .is_empty()
            {
                starts.push(offset);
            }
            offset += line.len();
        }
        starts.push(text.len());
        starts
            .windows(2)
            .map(|range| Self::import(&text[range[0]..range[1]]))
            .collect()
    }

    /// Writes it as JSON Lines: a header with the seal, then each event exactly as it was hashed.
    pub fn export(&self, mut to: impl Write) -> io::Result<()> {
        serde_json::to_writer(&mut to, &self.header)?;
        for body in &self.bodies {
            to.write_all(b"\n")?;
            to.write_all(body)?;
        }
        to.write_all(b"\n")
    }

    /// Checks that these are the events that one of `keys` sealed.
    pub fn verify(&self, keys: &TrustedKeys) -> Result<(), StoreError> {
        let mut chain = Chain::new(&self.header.org, self.header.run);
        for body in &self.bodies {
            chain.link(body);
        }
        Ok(chain.verify(&self.header.seal, keys)?)
    }

    /// The run's id.
    pub fn id(&self) -> RunId {
        self.header.run
    }

    /// The digest of its organisation and its first event, which has its id and the time.
    #[cfg(feature = "postgres")]
    pub(crate) fn origin(&self) -> crate::record::Digest {
        crate::record::Digest::of(self.org().as_bytes())
            .then(self.bodies.first().map_or(&[], Vec::as_slice))
    }

    /// Its organisation.
    pub fn org(&self) -> &str {
        &self.header.org
    }

    /// Its seal, which also gives its status.
    pub fn seal(&self) -> &Seal {
        &self.header.seal
    }

    /// Its events, in order.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// How it began.
    pub fn start(&self) -> Option<&Start> {
        match &self.entries.first()?.event {
            Event::Started(start) => Some(start),
            _ => None,
        }
    }

    /// Its conversation, without that of a session's earlier runs.
    pub fn messages(&self) -> Vec<Message> {
        self.fold().messages().to_vec()
    }

    /// The tokens that it used.
    pub fn usage(&self) -> Usage {
        self.fold().usage
    }

    /// What its models cost, if each had a price.
    pub fn cost(&self) -> Option<Cost> {
        self.fold().cost()
    }

    fn fold(&self) -> RunState {
        let mut state = RunState::default();
        for entry in &self.entries {
            state.apply(entry);
        }
        state
    }
}

/// A program that edits an export for a test may put the header's keys in another order.
fn is_header(line: &str) -> bool {
    let line = line.trim_start_matches('\u{feff}').trim_start();
    // The first test also takes a damaged header, so that its error is about that.
    line.starts_with("{\"format\":") || serde_json::from_str::<Header>(line).is_ok()
}
