//! The store: every query is written once, over the small driver interface in `sql`.

mod activity;
mod approvals;
mod commit;
#[cfg(feature = "postgres")]
mod copy;
mod effects;
mod endpoints;
mod file_id;
mod limits;
mod pins;
mod policies;
#[cfg(feature = "postgres")]
mod postgres;
mod prune;
mod runs;
mod schema;
pub(crate) mod sql;
mod sqlite;
mod tokens;
mod tools;

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

pub use activity::{Activity, Disagreement, Ranked, VerdictCounts};
pub use approvals::ApprovalRecord;
#[cfg(feature = "postgres")]
pub use copy::Copied;
pub use endpoints::EndpointEntry;
pub use pins::{ChangedTool, PinnedTool};
#[cfg(feature = "provably")]
pub(crate) use postgres::Postgres;
#[cfg(feature = "postgres")]
pub use postgres::PostgresUrl;
pub use prune::{Prune, Pruned};
pub use runs::{RunFilter, RunSummary};
pub use tokens::{Role, Token};

pub(super) use commit::{Commit, Committed, Lease, Line, Mark};
pub(crate) use file_id::FileId;
pub(crate) use limits::Charge;
pub(crate) use policies::{PolicyEdit, PolicyText, Standing};
pub(super) use runs::{RunRow, for_each_line, for_each_line_from};
pub(super) use sql::{Access, Sql};

use self::sql::{Database, blocking};
use super::{SigningKey, StoreError, TrustedKeys};
use crate::record::{Secrets, Timestamp};

pub(crate) const DEFAULT_FOLDER: &str = ".toolgate";
const DEFAULT_PATH: &str = ".toolgate/toolgate.db";
const KEY_FILE: &str = "toolgate.key";
/// What a folder that toolgate makes has in its `.gitignore`.
const IGNORE_ALL: &str = "*\n";
const DEFAULT_ORG: &str = "default";

/// Where a store is. It parses from what `TOOLGATE_STORE` holds.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Location {
    /// In this process, and gone with it.
    Memory,
    /// In a SQLite file.
    Sqlite(PathBuf),
    /// In a Postgres database, which many machines can share.
    #[cfg(feature = "postgres")]
    Postgres(PostgresUrl),
}

impl Location {
    /// The place that `TOOLGATE_STORE` names, by default `.toolgate/toolgate.db`.
    pub fn from_env() -> Result<Self, StoreError> {
        crate::env("TOOLGATE_STORE").map_or_else(|| Ok(Self::default()), |text| text.parse())
    }
}

impl Default for Location {
    fn default() -> Self {
        Self::Sqlite(DEFAULT_PATH.into())
    }
}

impl FromStr for Location {
    type Err = StoreError;

    fn from_str(text: &str) -> Result<Self, StoreError> {
        match (text.trim(), text.trim().split_once("://")) {
            ("", _) => Ok(Self::default()),
            (word, _) if word.trim_matches(':').eq_ignore_ascii_case("memory") => Ok(Self::Memory),
            #[cfg(feature = "postgres")]
            (url, Some((scheme, _))) if postgres::is_scheme(scheme) => url.parse().map(Self::Postgres),
            // As a file's name, this would put the password on the disk and into messages.
            (settings, _) if settings.contains("password=") || settings.starts_with("host=") => {
                Err(StoreError::Location(
                    "a Postgres store is named by a URL: postgres://USER:PASSWORD@HOST:PORT/DATABASE".into(),
                ))
            }
            // Only the scheme is shown, since the rest may hold a password.
            (_, Some((scheme, _))) => Err(StoreError::Location(format!(
                "this build of toolgate has no store for {scheme}:// URLs; give a file path, `memory`, or with the feature `postgres` a postgres:// URL"
            ))),
            (path, None) => Ok(Self::Sqlite(path.into())),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Memory => f.write_str("memory"),
            Self::Sqlite(path) => path.display().fmt(f),
            #[cfg(feature = "postgres")]
            Self::Postgres(url) => url.fmt(f),
        }
    }
}

/// One organisation's runs, approvals, endpoint index and tool specs. It is cheap to clone.
///
/// ```
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let store = toolgate::Store::memory()?;
/// store.add_endpoint(&"GET https://api.example.com/v1/{*rest}".parse()?).await?;
/// assert_eq!(store.endpoints().await?.len(), 1);
/// assert!(store.pending().await?.is_empty());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Store {
    database: Arc<dyn Database>,
    location: Arc<Location>,
    org: Arc<str>,
}

impl Store {
    /// A store that lives and ends with this process, for tests and benchmarks.
    pub fn memory() -> Result<Self, StoreError> {
        Self::connect(Location::Memory, true)
    }

    /// Opens a SQLite file, and creates it if need be.
    pub async fn sqlite(path: impl AsRef<Path>) -> Result<Self, StoreError> {
        Self::open(Location::Sqlite(path.as_ref().to_owned())).await
    }

    /// Opens the store that `TOOLGATE_STORE` names, for the organisation in `TOOLGATE_ORG`.
    pub async fn from_env() -> Result<Self, StoreError> {
        let store = Self::open(Location::from_env()?).await?;
        Ok(crate::env("TOOLGATE_ORG").map_or(store.clone(), |org| store.for_org(&org)))
    }

    /// Opens a store, and creates it if need be.
    pub async fn open(location: Location) -> Result<Self, StoreError> {
        blocking(move || Self::connect(location, true)).await
    }

    /// Opens a store that must be there already.
    pub async fn open_existing(location: Location) -> Result<Self, StoreError> {
        blocking(move || Self::connect(location, false)).await
    }

    fn connect(location: Location, create: bool) -> Result<Self, StoreError> {
        let database: Arc<dyn Database> = match &location {
            Location::Memory => Arc::new(sqlite::Sqlite::memory()?),
            Location::Sqlite(path) if !create && !path.exists() => {
                return Err(StoreError::Missing(location.to_string()));
            }
            Location::Sqlite(path) => Arc::new(sqlite::Sqlite::open(path)?),
            #[cfg(feature = "postgres")]
            Location::Postgres(url) => Arc::new(postgres::Postgres::new(url)?),
        };
        let store = Self { database, location: Arc::new(location), org: DEFAULT_ORG.into() };
        schema::migrate(&store, create)?;
        Ok(store)
    }

    /// The same database as another organisation sees it. The first is `default`.
    pub fn for_org(&self, org: &str) -> Self {
        Self { org: org.into(), ..self.clone() }
    }

    /// The organisation.
    pub fn org(&self) -> &str {
        &self.org
    }

    /// Where it is.
    pub fn location(&self) -> &Location {
        &self.location
    }

    /// How many commits this process has synced to disk.
    #[doc(hidden)]
    pub fn syncs(&self) -> u64 {
        self.database.syncs()
    }

    /// Checks that a SQLite store's files are still the ones that were opened. It is quick, and does not wait.
    ///
    /// # Errors
    ///
    /// They were removed or replaced. Every other use of the store then fails too.
    pub fn check_present(&self) -> Result<(), StoreError> {
        self.database.check_present()
    }

    /// The time, which events, leases, approvals and limits go by.
    pub fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    /// Whether workers on other machines may share it.
    fn spans_machines(&self) -> bool {
        !matches!(*self.location, Location::Memory | Location::Sqlite(_))
    }

    /// The key of a runner that is given none: made once, in a private file beside the database, or for Postgres
    /// in `.toolgate`.
    pub(crate) async fn default_key(&self) -> Result<SigningKey, StoreError> {
        let path = self.location.key_file();
        blocking(move || Ok(path.map_or_else(SigningKey::generate, |path| SigningKey::read_or_create(&path))?)).await
    }

    /// Adds what a worker needs to write here, its key and the store's password, to the secrets that are looked for.
    pub(crate) fn share_secrets(&self, key: &SigningKey, secrets: &Secrets) {
        secrets.learn(&key.spelling());
        #[cfg(feature = "postgres")]
        if let Location::Postgres(url) = &*self.location {
            url.share_password(secrets);
        }
    }

    /// Runs `work` in one transaction, and blocks until it is committed.
    pub(super) fn transact<T>(
        &self,
        access: Access,
        work: impl FnOnce(&mut dyn Sql, &str) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        self.database.run(access, |sql| work(sql, &self.org))
    }

    /// [`Self::transact`], off the executor.
    pub(super) async fn run_in<T: Send + 'static>(
        &self,
        access: Access,
        work: impl FnOnce(&mut dyn Sql, &str) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let store = self.clone();
        blocking(move || store.transact(access, work)).await
    }
}

impl Location {
    fn key_file(&self) -> Option<PathBuf> {
        match self {
            Self::Memory => None,
            Self::Sqlite(path) => Some(path.with_file_name(KEY_FILE)),
            #[cfg(feature = "postgres")]
            Self::Postgres(_) => Some(Path::new(DEFAULT_PATH).with_file_name(KEY_FILE)),
        }
    }

    /// The files on this machine that make up the store, its key included.
    pub(crate) fn files(&self) -> Vec<PathBuf> {
        let mut files = Vec::from_iter(self.key_file());
        if let Self::Sqlite(path) = self {
            files.push(path.clone());
            files.extend(["-wal", "-shm", "-journal"].map(|suffix| sqlite::companion(path, suffix)));
        }
        files
    }

    /// The folder of those files, if it is the default one or toolgate made it. Any other may hold the user's files too.
    pub(crate) fn own_folder(&self) -> Option<PathBuf> {
        let folder = self.key_file()?.parent()?.to_owned();
        let is_made_here = || std::fs::read_to_string(folder.join(".gitignore")).is_ok_and(|text| text == IGNORE_ALL);
        (folder.ends_with(DEFAULT_FOLDER) || is_made_here()).then_some(folder)
    }

    /// The key that a runner here would sign with: `TOOLGATE_SIGNING_KEY`, or else the key file. It creates none.
    #[doc(hidden)]
    pub fn signing_key(&self) -> Result<Option<SigningKey>, StoreError> {
        Ok(match (SigningKey::from_env()?, self.key_file()) {
            (None, Some(path)) => SigningKey::read(&path)?,
            (key, _) => key,
        })
    }

    /// The keys that a runner here would trust: its own, from `TOOLGATE_SIGNING_KEY` or else the key file, and
    /// those in `TOOLGATE_PUBLIC_KEYS`. It creates no key.
    #[doc(hidden)]
    pub fn trusted_keys(&self) -> Result<TrustedKeys, StoreError> {
        let mut keys = TrustedKeys::from_env()?;
        keys.extend(self.public_key()?);
        Ok(keys)
    }

    /// The public half of the key that a runner here would sign with, if there is one yet.
    #[doc(hidden)]
    pub fn public_key(&self) -> Result<Option<super::PublicKey>, StoreError> {
        Ok(self.signing_key()?.map(|key| key.public_key()))
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("location", &format_args!("{}", self.location)).field("org", &self.org).finish()
    }
}

/// Makes sure that the folder of `file` exists. One that is made here is private, and ignored by git.
pub(super) fn create_private_folder(file: &Path) -> std::io::Result<&Path> {
    let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    if !folder.exists() {
        let mut builder = std::fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(folder)?;
        std::fs::write(folder.join(".gitignore"), IGNORE_ALL)?;
    }
    Ok(folder)
}
