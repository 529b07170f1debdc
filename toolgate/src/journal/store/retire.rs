//! Retires a key. A date cannot tell what it signed then from what a thief signs later, so all that it has signed is
//! signed again, and from then on it counts for nothing.

use serde::Serialize;

use super::sql::{Access, Sql, blocking, params};
use super::{Change, RunPages, RunRow, Settings, Store};
use crate::journal::keys::APPROVER_KEYS_VARIABLE;
use crate::journal::read_chain::ReadChain as _;
use crate::journal::seal::{Chain, Tombstone};
use crate::journal::{AuditFailure, PublicKey, SigningKey, StoreError, TrustedKeys};

/// What [`Store::retire_key`] did.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Retired {
    /// How many runs were sealed again.
    pub runs: u64,
    /// The runs that name the key and do not verify. They were left as they are.
    pub failures: Vec<AuditFailure>,
}

impl Store {
    /// Retires a key that this handle trusts, for this organisation.
    ///
    /// Its runs still verify and resume, since this handle's key seals each again. Nothing that the old key signs
    /// afterwards is believed, even where it is still listed as trusted, and a worker that has it stops.
    ///
    /// # Errors
    ///
    /// The key is this handle's own or is not trusted, or the store fails. It is safe to try again.
    pub async fn retire_key(&self, old: PublicKey) -> Result<Retired, StoreError> {
        self.check_unconfined("retiring a key")?;
        let store = self.clone();
        blocking(move || {
            let key = store.signing_key()?;
            let settings = store.read_settings()?;
            if settings.retired.contains(&old) {
                return Ok(Retired::default());
            }
            if old == key.public_key() || !settings.trusted.contains(old) {
                return Err(StoreError::Refused(format!(
                    "to retire {old}, set {} to the new key, and list the old one in {}",
                    SigningKey::VARIABLE,
                    TrustedKeys::VARIABLE
                )));
            }
            if settings.approving.contains(old) && !settings.approving.contains(key.public_key()) {
                return Err(StoreError::Refused(format!(
                    "the tokens that {old} made would stop working; add the new key to {APPROVER_KEYS_VARIABLE} first"
                )));
            }
            let mut resealer = store.reseal_runs(old, key)?;
            store.write_changes(|sql, settings| {
                // A worker that still has the key may have gone on meanwhile.
                resealer.retired.failures.clear();
                let late = RunRow::sealed_by(sql, store.org(), old)?;
                resealer.reseal_all(sql, store.org(), late)?;
                store.sign_answers_again(sql, settings, old, &resealer.key)?;
                let now = sql.now()?;
                let mut changes = vec![(now, Change::KeyRetired(old))];
                changes.extend(settings.restate(now));
                Ok((changes, ()))
            })?;
            Ok(resealer.retired)
        })
        .await
    }

    /// Seals with `key` each run that verifies with `old`. It blocks.
    pub(super) fn reseal_runs(
        &self,
        old: PublicKey,
        key: SigningKey,
    ) -> Result<Resealer, StoreError> {
        let mut resealer = Resealer {
            old,
            key,
            retired: Retired::default(),
        };
        let mut pages = RunPages::new();
        while !pages.is_done() {
            self.transact(Access::Write, |sql, org| {
                let page = pages.read_next(sql, org)?;
                resealer.reseal_all(sql, org, page.into_iter().flatten())
            })?;
        }
        Ok(resealer)
    }

    /// Signs with `key` what `old` has signed of the answers that no worker has taken up.
    fn sign_answers_again(
        &self,
        sql: &mut dyn Sql,
        settings: &Settings,
        old: PublicKey,
        key: &SigningKey,
    ) -> Result<(), StoreError> {
        let statement = "SELECT DISTINCT r.id FROM toolgate_approvals a CROSS JOIN toolgate_runs r
                         WHERE a.org = ?1 AND a.open = 1 AND r.no = a.run";
        for mut found in sql.query(statement, params![self.org()])? {
            let row = self.run_row(sql, found.parsed()?)?;
            let untaken = match self.untaken_answers(sql, settings, &row) {
                Err(StoreError::Tampered { .. }) => continue,
                untaken => untaken?,
            };
            for (call, mut answer) in untaken {
                if answer
                    .signed
                    .as_ref()
                    .is_some_and(|signed| signed.key.contains(&old.to_string()))
                {
                    self.insert_answer(sql, key, &call, &mut answer)?;
                }
            }
        }
        Ok(())
    }
}

pub(super) struct Resealer {
    old: PublicKey,
    key: SigningKey,
    retired: Retired,
}

impl Resealer {
    fn reseal_all(
        &mut self,
        sql: &mut dyn Sql,
        org: &str,
        rows: impl IntoIterator<Item = RunRow>,
    ) -> Result<(), StoreError> {
        for row in rows {
            match self.reseal(sql, org, &row) {
                Ok(()) => {}
                Err(StoreError::Tampered { run, problem }) => {
                    self.retired.failures.push(AuditFailure { run, problem })
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn reseal(&mut self, sql: &mut dyn Sql, org: &str, row: &RunRow) -> Result<(), StoreError> {
        let old_key = TrustedKeys::from(self.old);
        let signer = row
            .tombstone
            .as_ref()
            .map_or(&*row.seal.key, Tombstone::key);
        if !signer.contains(&self.old.to_string()) {
            return Ok(());
        }
        if let Some(tombstone) = &row.tombstone {
            tombstone.verify(row.sealed(org), &old_key)?;
            let tombstone = tombstone.signed_again(&self.key, row.sealed(org));
            let tombstone = serde_json::to_string(&tombstone).map_err(StoreError::damaged)?;
            sql.execute(
                "UPDATE toolgate_runs SET tombstone = ?1 WHERE no = ?2",
                params![&tombstone, row.no],
            )?;
        } else {
            Chain::read(sql, org, row, |_, _| Ok(()))?.verify(&row.seal, &old_key)?;
            let old = &row.seal;
            let seal = self
                .key
                .seal(org, row.summary.id, old.events, old.head, old.status);
            sql.execute(
                "UPDATE toolgate_runs SET seal_key = ?1, seal = ?2 WHERE no = ?3 AND events = ?4",
                params![&seal.key, &seal.signature, row.no, old.events],
            )?;
        }
        self.retired.runs += 1;
        Ok(())
    }
}
