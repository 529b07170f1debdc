//! Which keys a handle on the store has, and where its own comes from.

use std::sync::Arc;

use parking_lot::RwLock;

use super::sql::{Access, blocking};
use super::{Location, Store, reserve};
use crate::journal::keys::{AnySigner, Keys, OwnKey};
use crate::journal::{KeyError, PublicKey, Signer, SigningKey, StoreError, TrustedKeys, key_file};
use crate::record::{Secrets, Timestamp};

impl Store {
    /// The same store, signing answers and administrative changes with this key.
    ///
    /// The default is `TOOLGATE_SIGNING_KEY`, or else the key file. A runner's or a guard's store has that one's key.
    #[must_use]
    pub fn with_signing_key(&self, key: SigningKey) -> Self {
        self.with_keys(&Keys {
            own: Some(OwnKey::given(key)),
            ..Keys::default()
        })
    }

    /// The same store, signing with working keys that `signer` certifies.
    ///
    /// # Errors
    ///
    /// The signer fails, or its signature does not verify.
    pub async fn with_signer(&self, signer: impl Signer) -> Result<Self, StoreError> {
        Ok(self.with_keys(&Keys {
            own: Some(self.start_signer(AnySigner::new(signer)).await?),
            ..Keys::default()
        }))
    }

    /// The same store, also believing these keys. It believes its own and those in `TOOLGATE_PUBLIC_KEYS` already.
    #[must_use]
    pub fn trusting(&self, keys: impl IntoIterator<Item = PublicKey>) -> Self {
        self.with_keys(&Keys {
            others: keys.into_iter().collect(),
            ..Keys::default()
        })
    }

    /// The same store, in which only these keys can approve a call or make a token, as with `TOOLGATE_APPROVER_KEYS`.
    #[must_use]
    pub fn with_approver_keys(&self, keys: impl IntoIterator<Item = PublicKey>) -> Self {
        self.with_keys(&Keys {
            approvers: keys.into_iter().collect(),
            ..Keys::default()
        })
    }

    /// The keys whose seals it believes: its own and those that it was given, but for the retired ones.
    ///
    /// # Errors
    ///
    /// The key file or the log of administrative changes cannot be read.
    pub async fn trusted_keys(&self) -> Result<TrustedKeys, StoreError> {
        Ok(self.settings().await?.trusted.clone())
    }

    fn with_keys(&self, more: &Keys) -> Self {
        let keys = self.keys.read().with(more);
        Self {
            keys: Arc::new(RwLock::new(Arc::new(keys))),
            cache: Arc::default(),
            ..self.clone()
        }
    }

    pub(crate) async fn start_signer(&self, signer: AnySigner) -> Result<OwnKey, StoreError> {
        let clock = self.clock.clone();
        let now = move || {
            clock
                .as_ref()
                .map_or_else(Timestamp::now, |clock| clock.now())
        };
        Ok(signer.start(now).await?)
    }

    /// The handle of a worker that has these keys. It is sure to have one of its own, which is not retired.
    pub(crate) async fn for_worker(&self, given: Keys) -> Result<Self, StoreError> {
        let store = self.clone();
        blocking(move || {
            if given.own.is_none() {
                store.signing_key()?;
            }
            let worker = store.with_keys(&given);
            // The program's other clones of this handle must be able to read and answer what the worker writes.
            let mut shared = store.keys.write();
            *shared = Arc::new(shared.with(&given));
            drop(shared);

            worker.marks.create()?;
            if let Location::Sqlite(database) = worker.location() {
                reserve::keep(database);
            }
            worker.begin_log()?;
            worker
                .read_settings()?
                .check_key(&worker.signing_key()?, worker.now())?;
            Ok(worker)
        })
        .await
    }

    /// Fails if a worker's key has been retired, or has lapsed.
    pub(crate) async fn check_own_key(&self) -> Result<(), StoreError> {
        let settings = self.recent_settings().await?;
        Ok(settings.check_key(&self.signing_key()?, self.now())?)
    }

    /// Its keys. It reads the key file if it has no key of its own yet, and creates none.
    pub(in crate::journal) fn keys(&self) -> Result<Arc<Keys>, StoreError> {
        let keys = self.keys.read().clone();
        let (None, Some(path)) = (&keys.own, self.location.key_file()) else {
            return Ok(keys);
        };
        match key_file::read(&path)? {
            Some(key) => Ok(self.adopt_key_file(key)),
            None => Ok(keys),
        }
    }

    fn adopt_key_file(&self, key: SigningKey) -> Arc<Keys> {
        let mut keys = self.keys.write();
        if keys.own.is_none() {
            Arc::make_mut(&mut keys).own = Some(OwnKey::from_key_file(key));
        }
        keys.clone()
    }

    /// The key to sign with now. The key file is made if the store is new. It may block, so no transaction may be open.
    pub(crate) fn signing_key(&self) -> Result<SigningKey, StoreError> {
        if let Some(own) = &self.keys()?.own {
            return Ok(own.current());
        }
        let path = self.location.key_file();
        let path = path.ok_or_else(|| KeyError::new("the store has no signing key"))?;
        // The file is read again after this, since another process may have made it and used it meanwhile.
        let key = if self.has_signed_data()? {
            key_file::read(&path)?.ok_or_else(|| self.lost_key())?
        } else {
            key_file::read_or_create(&path)?
        };
        self.adopt_key_file(key.clone());
        Ok(key)
    }

    fn has_signed_data(&self) -> Result<bool, StoreError> {
        self.transact(Access::Read, |sql, _| {
            let has_runs = sql
                .first("SELECT 1 FROM toolgate_runs LIMIT 1", &[])?
                .is_some();
            let has_changes = sql
                .first("SELECT 1 FROM toolgate_changes LIMIT 1", &[])?
                .is_some();
            Ok(has_runs || has_changes)
        })
    }

    /// Adds what a worker needs to write here, its key and the store's password, to the secrets that are looked for.
    pub(crate) fn share_secrets(&self, key: &SigningKey, secrets: &Secrets) {
        secrets.learn(&key.secret_hex());
        #[cfg(feature = "postgres")]
        if let Location::Postgres(url) = &*self.location {
            url.share_password(secrets);
        }
    }

    pub(super) fn lost_key(&self) -> KeyError {
        KeyError::new(format!(
            "the store {} was sealed with a key, and there is none in {} or {}; put that key back. If it is lost, set \
             a new one from `openssl rand -hex 32`. With the old public key in {}, what it sealed can be read",
            self.location,
            SigningKey::VARIABLE,
            self.location.key_file().unwrap_or_default().display(),
            TrustedKeys::VARIABLE
        ))
    }
}
