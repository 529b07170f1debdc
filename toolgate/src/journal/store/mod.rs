//! The store: a query that both databases understand is written once, over the interface in `sql`. What they do
//! differently is in `backend`, and each driver has its own statements for that.

mod activity;
mod admin;
mod answers;
mod backend;
mod backup;
mod commit;
#[cfg(feature = "postgres")]
mod copy;
mod effects;
mod eligibility;
mod endpoints;
mod erase;
mod file_id;
mod halts;
mod inbox;
mod limits;
mod location;
mod marks;
mod notices;
mod pins;
mod policies;
#[cfg(feature = "postgres")]
mod postgres;
mod prune;
mod removal;
mod reserve;
mod retire;
mod runs;
mod schema;
mod sign_ins;
mod signing;
pub(crate) mod sql;
mod sqlite;
mod tokens;
mod tools;
mod verified;
mod writable;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;

pub use activity::{
    Activity, Disagreement, LimitTotal, Ranked, RunPreview, Trouble, VerdictCounts,
};
pub use admin::{Author, Change, LoggedChange};
pub use backup::Restored;
#[cfg(feature = "postgres")]
pub use copy::Copied;
pub use endpoints::EndpointEntry;
pub use erase::{Erase, Erased, ErasurePlan};
pub use halts::{Halt, HaltScope};
pub use inbox::{ApprovalRecord, Inbox};
pub use location::Location;
pub use notices::{ApprovalEvent, News, Notice, Subscription};
pub use pins::{ChangedTool, PinnedTool};
#[cfg(feature = "provably")]
pub(crate) use postgres::Postgres;
#[cfg(feature = "postgres")]
pub use postgres::PostgresUrl;
pub use prune::{Prune, Pruned};
pub use retire::Retired;
pub use runs::{RunFilter, RunSummary};
pub use sign_ins::{Bearer, Person, SignIn};
pub use tokens::{Role, Token};

pub(crate) use admin::Settings;
pub(super) use admin::{LogEnd, LogReader, StoredChange};
pub(super) use commit::{Commit, Committed, Lease, Line, Mark};
#[cfg(feature = "provably")]
pub(crate) use erase::provably_rows;
pub(crate) use file_id::FileId;
pub(crate) use location::DEFAULT_FOLDER;
pub(crate) use location::create_private_folder;
pub(super) use marks::Marked;
pub(crate) use policies::{PolicyEdit, Standing};
pub(super) use runs::{RunPages, RunRow, for_each_line, for_each_line_from};
pub(super) use sql::{Access, Sql};
pub(super) use tools::{read_spec, spec_digest};
pub(super) use verified::check_run_mark;

use self::admin::SettingsCache;
use self::inbox::QuestionCache;
use self::marks::Marks;
use self::sql::{Database, blocking};
use super::keys::{Keys, OwnKey};
use super::{Clock, SigningKey, StoreError};
use crate::record::Timestamp;

const DEFAULT_ORG: &str = "default";

/// What opening a store may do to it.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Opening {
    CreateOrMigrate,
    Migrate,
    LeaveAsItIs,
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
    /// `None` for a handle that sees every tenant.
    tenant: Option<Arc<str>>,
    /// `None` stands for the real time.
    clock: Option<Arc<dyn Clock>>,
    keys: Arc<RwLock<Arc<Keys>>>,
    marks: Arc<Marks>,
    /// Whom its administrative changes are recorded under.
    author: Arc<Author>,
    cache: Arc<Cache>,
}

/// What has verified, for one organisation and one set of keys.
#[derive(Default)]
struct Cache {
    settings: SettingsCache,
    questions: QuestionCache,
}

impl Store {
    /// A store that lives and ends with this process, for tests and benchmarks.
    pub fn memory() -> Result<Self, StoreError> {
        Self::connect(Location::Memory, Opening::CreateOrMigrate)
    }

    /// Opens a SQLite file, and creates it if need be.
    pub async fn sqlite(path: impl AsRef<Path>) -> Result<Self, StoreError> {
        Self::open(Location::Sqlite(path.as_ref().to_owned())).await
    }

    /// Opens the store that `TOOLGATE_STORE` names, for the organisation in `TOOLGATE_ORG`.
    pub async fn from_env() -> Result<Self, StoreError> {
        let store = Self::open(Location::from_env()?).await?;
        match crate::env("TOOLGATE_ORG") {
            Some(org) => Ok(store.for_org(&org)),
            None => Ok(store),
        }
    }

    /// Opens a store, and creates it if need be.
    pub async fn open(location: Location) -> Result<Self, StoreError> {
        blocking(move || Self::connect(location, Opening::CreateOrMigrate)).await
    }

    /// Opens a store that must be there already.
    pub async fn open_existing(location: Location) -> Result<Self, StoreError> {
        blocking(move || Self::connect(location, Opening::Migrate)).await
    }

    /// The same for a command that only looks, and so must not lock an earlier release out. An older SQLite store is
    /// read through a temporary copy, and an older Postgres store is refused.
    #[doc(hidden)]
    pub async fn open_to_read(location: Location) -> Result<Self, StoreError> {
        blocking(move || Self::connect(location, Opening::LeaveAsItIs)).await
    }

    fn connect(location: Location, opening: Opening) -> Result<Self, StoreError> {
        let keys = match location {
            Location::Memory => Keys {
                own: Some(OwnKey::given(SigningKey::generate()?)),
                ..Keys::default()
            },
            _ => Keys::from_env()?,
        };
        let database: Arc<dyn Database> = match &location {
            Location::Memory => Arc::new(sqlite::Sqlite::memory()?),
            Location::Sqlite(path) if opening != Opening::CreateOrMigrate && !path.exists() => {
                return Err(StoreError::Missing(location.to_string()));
            }
            Location::Sqlite(path) => {
                // Whoever could remove the database could have removed the marks beside it.
                let old_marks = Marks::of(&location, None).files();
                Arc::new(sqlite::Sqlite::open(path, &old_marks)?)
            }
            #[cfg(feature = "postgres")]
            Location::Postgres(url) => Arc::new(postgres::Postgres::new(url)?),
        };
        let store = Self {
            database,
            marks: Arc::new(Marks::from_env(&location)),
            location: Arc::new(location),
            org: DEFAULT_ORG.into(),
            tenant: None,
            clock: None,
            keys: Arc::new(RwLock::new(Arc::new(keys))),
            author: Arc::default(),
            cache: Arc::default(),
        };
        schema::migrate(store, opening)
    }

    /// The same database as another organisation sees it. The first is `default`.
    pub fn for_org(&self, org: &str) -> Self {
        Self {
            org: org.into(),
            cache: Arc::default(),
            ..self.clone()
        }
    }

    /// The same store, confined to one tenant. It is as cheap as a clone.
    ///
    /// It finds, counts, answers and cancels only that tenant's runs and questions, and its tokens are confined too. It
    /// changes nothing that all tenants share, such as the endpoint index.
    ///
    /// A handle that is confined already stays with its tenant.
    #[must_use]
    pub fn for_tenant(&self, tenant: &str) -> Self {
        // The tables have the empty name for runs of no tenant. No run can have this one.
        let tenant = if tenant.is_empty() { "\u{1}" } else { tenant };
        Self {
            tenant: self.tenant.clone().or_else(|| Some(tenant.into())),
            ..self.clone()
        }
    }

    /// Audits the organisation, also from a tenant's handle.
    pub(in crate::journal) async fn audit_whole(
        &self,
        keys: &super::TrustedKeys,
    ) -> Result<super::Audit, StoreError> {
        let whole = Self {
            tenant: None,
            ..self.clone()
        };
        whole.verify(keys, None, |_| {}).await
    }

    /// The same store, with its high-water marks in this folder, as with `TOOLGATE_MARKS`.
    #[must_use]
    pub fn with_marks_in(self, folder: impl AsRef<Path>) -> Self {
        Self {
            marks: Arc::new(Marks::of(&self.location, Some(folder.as_ref()))),
            ..self
        }
    }

    /// The tenant that it is confined to.
    pub fn tenant(&self) -> Option<&str> {
        self.tenant.as_deref()
    }

    /// The files on this machine that make up the store, its key and its marks included.
    pub(crate) fn files(&self) -> Vec<PathBuf> {
        let mut files = self.location.files();
        files.extend(self.marks.files());
        files
    }

    /// The same store, going by `clock` in place of the real time. On Postgres that replaces the server's time too.
    ///
    /// Clones that were made before keep their clock. Workers that share a database must agree on the time, or one
    /// takes over runs that another is still working on. See [`ManualClock`](crate::testing::ManualClock) for an example.
    #[must_use]
    pub fn with_clock(self, clock: impl Clock) -> Self {
        Self {
            clock: Some(Arc::new(clock)),
            ..self
        }
    }

    /// The organisation.
    pub fn org(&self) -> &str {
        &self.org
    }

    /// Where it is.
    pub fn location(&self) -> &Location {
        &self.location
    }

    /// How many commits this store and its clones have synced to disk. Concurrent runs share commits, so under load
    /// this grows more slowly than the number of effects.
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

    /// The time by the clock given to [`Store::with_clock`], or else by this machine's.
    ///
    /// It asks no database. On Postgres without a given clock, leases and the inbox go by the server's time instead.
    pub fn now(&self) -> Timestamp {
        self.clock
            .as_deref()
            .map_or_else(Timestamp::now, Clock::now)
    }

    /// Whether a run is one that this handle may see.
    pub(super) fn can_reach(&self, row: &RunRow) -> bool {
        self.tenant.is_none() || self.tenant() == row.summary.tenant.as_deref()
    }

    /// Brings the database's own file up to date with its write-ahead log, as far as readers allow.
    pub(super) fn write_back(&self) -> Result<(), StoreError> {
        self.database.checkpoint()
    }

    pub(super) fn marks(&self) -> &Marks {
        &self.marks
    }

    pub(super) fn is_in_memory(&self) -> bool {
        matches!(*self.location, Location::Memory)
    }

    /// Whether workers on other machines may share it.
    fn spans_machines(&self) -> bool {
        !matches!(*self.location, Location::Memory | Location::Sqlite(_))
    }

    /// Runs `work` in one transaction, and blocks until it is committed.
    pub(super) fn transact<T>(
        &self,
        access: Access,
        work: impl FnOnce(&mut dyn Sql, &str) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        self.database
            .run(access, self.clock.as_deref(), |sql| work(sql, &self.org))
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

    /// The same for work that needs more of the handle than its organisation.
    pub(super) async fn run_on<T: Send + 'static>(
        &self,
        access: Access,
        work: impl FnOnce(&mut dyn Sql, &Self) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let store = self.clone();
        blocking(move || store.transact(access, |sql, _| work(sql, &store))).await
    }

    /// The same for a read that needs the latest settings.
    pub(super) async fn run_with_settings<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut dyn Sql, &Self, &Settings) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let store = self.clone();
        blocking(move || {
            let settings = store.read_settings()?;
            store.transact(Access::Read, |sql, _| work(sql, &store, &settings))
        })
        .await
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store")
            .field("location", &format_args!("{}", self.location))
            .field("org", &self.org)
            .field("tenant", &self.tenant)
            .finish()
    }
}
