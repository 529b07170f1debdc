//! The private file, beside the store, that holds the logins. They are credentials, so they are in no database.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io::{self, Write as _};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use url::Url;

use crate::gate::policy::McpOAuth;
use crate::journal::store::create_private_folder;
use crate::record::{Digest, Timestamp};
use crate::{ConfigError, Store};

const MAX_CHALLENGE: usize = 4096;

/// What is kept for one server.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) login: Option<Login>,
    /// The `WWW-Authenticate` header with which it last refused a request.
    pub(super) challenge: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Login {
    /// It is fixed at the login, so a server cannot have the refresh token sent elsewhere later.
    pub(super) token_endpoint: String,
    pub(super) resource: String,
    pub(super) scopes: Vec<String>,
    pub(super) client_id: String,
    /// The one that registering gave. One from the table's variable is not kept.
    pub(super) client_secret: Option<String>,
    pub(super) sends_secret_in_body: bool,
    pub(super) access_token: Option<String>,
    pub(super) refresh_token: Option<String>,
    pub(super) renew_at: Option<Timestamp>,
}

impl Login {
    pub(super) fn secret(&self, settings: &McpOAuth) -> Result<Option<String>, ConfigError> {
        match &settings.client_secret_env {
            Some(variable) if settings.client_id.as_ref() == Some(&self.client_id) => {
                crate::required_env(variable).map(Some)
            }
            _ => Ok(self.client_secret.clone()),
        }
    }
}

/// One server's place in the file.
#[derive(Clone)]
pub(super) struct Logins {
    /// `None` for a store in memory.
    path: Option<PathBuf>,
    /// A login is for one address, so a table that is pointed elsewhere does not take it along. The address itself may
    /// hold a key.
    key: String,
}

/// Keeps other processes from changing the file until it is dropped.
pub(super) struct Lock {
    _file: File,
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

fn read_all(path: &Path) -> io::Result<BTreeMap<String, Entry>> {
    match std::fs::read(path) {
        // The parser's own message may quote a token.
        Ok(bytes) => serde_json::from_slice(&bytes).map_err(|_| {
            io::Error::other(format!(
                "{} is damaged; delete it, and sign in again",
                path.display()
            ))
        }),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(BTreeMap::new()),
        Err(error) => Err(error),
    }
}

impl Logins {
    pub(super) fn of(store: &Store, url: &Url) -> Self {
        Self {
            path: store.location().logins_file(),
            key: Digest::of(format!("{} {url}", store.org()).as_bytes()).to_string(),
        }
    }

    fn path(&self) -> io::Result<PathBuf> {
        let path = self.path.clone();
        path.ok_or_else(|| io::Error::other("a store in memory has no folder to keep a login in"))
    }

    pub(super) async fn read(&self) -> io::Result<Entry> {
        let Some(path) = self.path.clone() else {
            return Ok(Entry::default());
        };
        let mut entries = blocking(move || read_all(&path)).await?;
        Ok(entries.remove(&self.key).unwrap_or_default())
    }

    /// The file itself is replaced by each write, so another is locked.
    pub(super) async fn lock(&self) -> io::Result<Lock> {
        let path = self.path()?;
        blocking(move || {
            create_private_folder(&path)?;
            let file = OpenOptions::new()
                .create(true)
                .append(true)
                .open(path.with_added_extension("lock"))?;
            file.lock()?;
            Ok(Lock { _file: file })
        })
        .await
    }

    /// Writes a file that only its owner can read, whole or not at all.
    pub(super) async fn write(&self, _: &Lock, entry: Entry) -> io::Result<()> {
        let path = self.path()?;
        let key = self.key.clone();
        blocking(move || {
            let mut entries = read_all(&path)?;
            entries.insert(key, entry);
            entries.retain(|_, entry| entry.login.is_some() || entry.challenge.is_some());
            let mut file = tempfile::NamedTempFile::new_in(create_private_folder(&path)?)?;
            file.write_all(&serde_json::to_vec(&entries)?)?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            Ok(())
        })
        .await
    }

    pub(super) async fn keep_challenge(&self, challenge: Option<String>) -> io::Result<()> {
        let lock = self.lock().await?;
        let mut entry = self.read().await?;
        entry.challenge = challenge.filter(|challenge| challenge.len() <= MAX_CHALLENGE);
        self.write(&lock, entry).await
    }
}
