//! Reads the log for people and audits, with what is wrong with each entry.

use super::entry::{LogEnd, StoredChange};
use super::{Change, LoggedChange};
use crate::journal::seal::Certificate;
use crate::journal::store::sql::Access;
use crate::journal::{PublicKey, Store, StoreError, TrustedKeys};
use crate::record::Timestamp;

/// Checks the rows of a log, one after another, from a store or from a file.
pub(crate) struct LogReader {
    org: String,
    keys: TrustedKeys,
    end: LogEnd,
    /// The time of the latest entry that verified. No later one is checked as of before that.
    latest: Timestamp,
    problems: Vec<(Excuse, String)>,
}

/// The later entry that would account for a problem.
#[derive(PartialEq)]
enum Excuse {
    None,
    RetirementOf(PublicKey),
    ErasureOfAuthor(u64),
}

impl LogReader {
    pub(crate) fn new(org: &str, keys: &TrustedKeys) -> Self {
        Self {
            org: org.to_owned(),
            keys: keys.clone(),
            end: LogEnd::default(),
            latest: Timestamp::default(),
            problems: Vec::new(),
        }
    }

    /// The keys that it was given, but for those that the log has retired so far.
    pub(crate) fn keys(&self) -> &TrustedKeys {
        &self.keys
    }

    pub(crate) fn end(&self) -> LogEnd {
        self.end
    }

    /// Takes in the next row, and gives it back unless it does not read.
    pub(crate) fn read(&mut self, row: &StoredChange) -> Option<LoggedChange> {
        let seq = row.seq;
        if seq != self.end.entries {
            self.note(Excuse::None, seq, "the entries before it are missing");
            self.end.entries = seq;
        }
        let before = self.end;
        self.end = before.then(row);
        let Some(body) = row.parse() else {
            self.note(Excuse::None, seq, "it does not read");
            return None;
        };
        let by = row.author(&body);
        if by.is_none() {
            self.note(
                Excuse::ErasureOfAuthor(seq),
                seq,
                "its author was changed or removed",
            );
        }
        let at = body.at.max(self.latest);
        let problem = row.verify(&self.org, before, at, &self.keys).err();
        if problem.is_none() {
            self.latest = at;
        }
        match (&problem, &body.change) {
            (Some(problem), _) => self.note(
                named_key(row).map_or(Excuse::None, Excuse::RetirementOf),
                seq,
                problem,
            ),
            // Whoever retired the key signed the head over all that it had written.
            (None, Change::KeyRetired(key)) => {
                self.problems
                    .retain(|(excuse, _)| *excuse != Excuse::RetirementOf(*key));
                self.keys = self.keys.without(&[*key]);
            }
            (None, _) => {}
        }
        // If this entry itself does not verify, that is a problem until its key is retired.
        if let Change::Erased { authors, .. } = &body.change {
            let is_erased = |excuse: &Excuse| matches!(excuse, Excuse::ErasureOfAuthor(seq) if authors.contains(seq));
            self.problems.retain(|(excuse, _)| !is_erased(excuse));
        }
        Some(LoggedChange {
            seq,
            at: body.at,
            by,
            change: body.change,
            problem: problem.map(|problem| problem.to_string()),
        })
    }

    fn note(&mut self, excuse: Excuse, seq: u64, problem: impl std::fmt::Display) {
        self.problems.push((
            excuse,
            format!("entry {seq} of the log of changes: {problem}"),
        ));
    }

    /// What is wrong with the log, once all its rows are read.
    pub(crate) fn into_problems(self) -> Vec<String> {
        self.problems
            .into_iter()
            .map(|(_, problem)| problem)
            .collect()
    }
}

fn named_key(row: &StoredChange) -> Option<PublicKey> {
    match row.key.parse::<Certificate>() {
        Ok(certificate) => Some(certificate.issuer()),
        Err(_) => row.key.parse().ok(),
    }
}

impl Store {
    /// Who changed what, oldest first: tokens, endpoints, tools and their pins, cancellations, halts and keys.
    ///
    /// # Errors
    ///
    /// The store cannot be read, or this handle is confined to a tenant.
    pub async fn changes(&self) -> Result<Vec<LoggedChange>, StoreError> {
        self.check_unconfined("the log of changes")?;
        self.run_on(Access::Read, |sql, store| {
            let mut reader = LogReader::new(store.org(), &store.keys()?.trusted());
            let mut changes = Vec::new();
            StoredChange::for_each(sql, store.org(), 0, |row| {
                changes.extend(reader.read(&row));
                Ok(())
            })?;
            Ok(changes)
        })
        .await
    }
}
