//! Proofs from the Provably backend, on top of the sealed record.
//!
//! The evidence that a claim rests on is copied into the `intercepts` table of a Postgres database, which the backend
//! reads. The backend proves that row, and the proven row is held against the sealed record.

mod backend;
mod bootstrap;
mod cited;
mod hash;
mod prove;
mod tables;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use secrecy::SecretString;
use tokio::sync::{Mutex, OnceCell};

pub use self::prove::Proved;

use self::backend::Backend;
use self::bootstrap::Setup;
use self::tables::Tables;
use super::EvidenceSource;
use crate::ConfigError;
use crate::journal::{EndpointEntry, ErasurePlan, PostgresUrl, Store, StoreError};
use crate::record::EndpointIndex;

const DEFAULT_ORIGIN: &str = "https://api.provably.ai";
const DEFAULT_PROJECT: &str = "toolgate";
const TIMEOUT: Duration = Duration::from_secs(180);

/// A Provably account, and the database that its backend reads. Its own requests are neither gated nor recorded.
///
/// ```no_run
/// # use toolgate::prelude::*;
/// # async fn check(runner: Runner, payload: HandoffPayload) -> anyhow::Result<()> {
/// let provably = toolgate::claims::provably::Provably::from_env()?;
/// let evaluation = evaluate_handoff(&payload, &provably.proving(&runner)).await;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Provably {
    backend: Backend,
    tables: Tables,
    project: String,
    timeout: Duration,
    setup: Arc<OnceCell<Setup>>,
    /// The backend takes one preprocessing job at a time.
    preprocessing: Arc<Mutex<()>>,
}

/// What proves an account to the backend.
#[derive(Debug, Clone)]
pub struct Credential {
    secret: SecretString,
    scheme: Scheme,
}

#[derive(Debug, Clone, Copy)]
enum Scheme {
    ApiKey,
    Bearer,
}

impl Credential {
    /// An account's API key.
    pub fn api_key(key: impl Into<String>) -> Self {
        Self {
            secret: key.into().trim().into(),
            scheme: Scheme::ApiKey,
        }
    }

    /// An OAuth access token. It is not refreshed.
    pub fn bearer(token: impl Into<String>) -> Self {
        Self {
            scheme: Scheme::Bearer,
            ..Self::api_key(token)
        }
    }
}

/// Provably could not do what was asked. The message holds no credential.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum ProvablyError {
    /// The backend is out of reach, or overloaded.
    #[error("Provably is not available: {0}; try again later")]
    Unavailable(String),
    /// The backend refused a request, or answered in a way that is not understood.
    #[error("Provably {0}")]
    Backend(String),
    /// Something has to be set up first.
    #[error("{0}")]
    Setup(String),
    /// The database that the backend reads failed.
    #[error("Provably's database: {0}")]
    Database(#[from] StoreError),
}

impl Provably {
    /// `origin` is HTTPS, or plain HTTP on loopback. The role in `database` writes the rows, and is never sent.
    ///
    /// # Errors
    ///
    /// The origin is neither, the organisation is blank, or the database's settings cannot be used.
    pub fn new(
        origin: &str,
        org: &str,
        credential: Credential,
        database: PostgresUrl,
    ) -> Result<Self, ConfigError> {
        Ok(Self {
            backend: Backend::new(origin, org, credential)?,
            tables: Tables::new(database)?,
            project: DEFAULT_PROJECT.into(),
            timeout: TIMEOUT,
            setup: Arc::default(),
            preprocessing: Arc::default(),
        })
    }

    /// Reads `PROVABLY_API_KEY` or `PROVABLY_ACCESS_TOKEN`, `PROVABLY_ORG_ID`, `PROVABLY_RUST_BE_URL` and
    /// `POSTGRES_URL`, or the `SOURCERYKIT_` variables that go before them.
    ///
    /// # Errors
    ///
    /// The credential, the organisation or the database is not set, or a value cannot be used.
    pub fn from_env() -> Result<Self, ConfigError> {
        let either =
            |newer, older| crate::env(newer).map_or_else(|| crate::required_env(older), Ok);
        let credential = match crate::env("PROVABLY_ACCESS_TOKEN") {
            Some(token) => Credential::bearer(token),
            None => Credential::api_key(crate::required_env("PROVABLY_API_KEY")?),
        };
        let origin = either("SOURCERYKIT_PROVABLY_API_URL", "PROVABLY_RUST_BE_URL")
            .unwrap_or(DEFAULT_ORIGIN.into());
        let org = either("SOURCERYKIT_ORG_ID", "PROVABLY_ORG_ID")?;
        let database = either("SOURCERYKIT_POSTGRES_URL", "POSTGRES_URL")?.parse()?;
        Ok(Self {
            project: crate::env("SOURCERYKIT_PROJECT_NAME").unwrap_or(DEFAULT_PROJECT.into()),
            setup: Arc::new(OnceCell::new_with(Setup::from_env()?)),
            ..Self::new(&origin, &org, credential, database)?
        })
    }

    /// Whether the environment has `PROVABLY_API_KEY` or `PROVABLY_ACCESS_TOKEN`.
    ///
    /// It tells a program that does not use Provably from one whose settings [`Self::from_env`] refuses.
    pub fn is_configured() -> bool {
        ["PROVABLY_ACCESS_TOKEN", "PROVABLY_API_KEY"]
            .into_iter()
            .any(|name| crate::env(name).is_some())
    }

    /// The name of the collection at Provably. The default is `toolgate`.
    #[must_use]
    pub fn project(self, name: impl Into<String>) -> Self {
        Self {
            project: name.into(),
            setup: Arc::default(),
            ..self
        }
    }

    /// How long a whole evaluation or set-up may take, polls and retries included. The default is three minutes.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The same evidence as `source` gives, of which each piece that a claim rests on must also be proved.
    pub fn proving<'a, S: EvidenceSource>(&'a self, source: &'a S) -> Proved<'a, S> {
        Proved {
            provably: self,
            source,
        }
    }

    /// What the database's `trusted_endpoints` table lists for the organisation, if there is such a table.
    pub async fn trusted_endpoints(&self) -> Result<Vec<EndpointEntry>, ProvablyError> {
        self.tables.trusted_endpoints(self.backend.org()).await
    }

    /// Deletes the rows that were written for a plan's runs. Call it before [`Store::erase`], which does the same only
    /// if the table is in the store's own database. What the backend has read stays with Provably.
    ///
    /// # Errors
    ///
    /// The store or the database fails.
    pub async fn erase(&self, store: &Store, plan: &ErasurePlan) -> Result<(), ProvablyError> {
        Ok(store
            .erase_provably_rows(plan, &self.tables.database)
            .await?)
    }

    /// The active ones among those, or `None` if the table is not in use.
    async fn active_endpoints(&self) -> Result<Option<EndpointIndex>, ProvablyError> {
        let listed = self.trusted_endpoints().await?;
        if listed.is_empty() {
            return Ok(None);
        }
        // There, a revoked row only stops counting. It does not override the others.
        let active = listed
            .into_iter()
            .filter(|entry| entry.revoked_at.is_none());
        Ok(Some(active.map(|entry| entry.endpoint).collect()))
    }

    fn deadline(&self) -> Deadline {
        Deadline {
            started: tokio::time::Instant::now(),
            timeout: self.timeout,
        }
    }
}

#[derive(Clone, Copy)]
struct Deadline {
    started: tokio::time::Instant,
    timeout: Duration,
}

impl Deadline {
    async fn run<T>(
        self,
        work: impl Future<Output = Result<T, ProvablyError>>,
    ) -> Result<T, ProvablyError> {
        let late = || {
            format!(
                "it did not finish within {}",
                humantime::format_duration(self.timeout)
            )
        };
        let result =
            tokio::time::timeout(self.timeout.saturating_sub(self.started.elapsed()), work).await;
        result.unwrap_or_else(|_| Err(ProvablyError::Unavailable(late())))
    }
}

impl fmt::Debug for Provably {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Provably")
            .field("org", &self.backend.org())
            .field("database", &self.tables.url)
            .field("project", &self.project)
            .finish_non_exhaustive()
    }
}
