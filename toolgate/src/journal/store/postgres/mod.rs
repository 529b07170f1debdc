//! The Postgres driver.
//!
//! It has a small runtime of its own, so that the journal's writer thread can block on it, and so that a busy executor
//! costs no run its lease.

mod backend;
mod batch;
mod certificates;
mod error;
mod import;
mod parameters;
mod pooler;
mod session;
mod transaction;
mod url;
mod values;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use deadpool_postgres::{ClientWrapper, Hook, HookError, Manager, Object, Pool};
use tokio::runtime::{Handle, Runtime};
use tokio_postgres_rustls::MakeRustlsConnect;

use self::batch::RunsStatement;
pub(super) use self::import::EmptyTable;
use self::session::Sessions;
pub(super) use self::transaction::Transaction;
pub use self::url::PostgresUrl;
pub(super) use self::url::is_scheme;
use super::backend::{Batch, Results};
use super::sql::{Access, Database, Work};
use crate::journal::{Clock, StoreError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long any answer may take. The server gives up on a statement sooner, and then says why.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(12);
const DURABLE_CONNECTIONS: usize = 2;
const OTHER_CONNECTIONS: usize = 6;

pub(crate) struct Postgres {
    /// For [`Access::Write`], so that no crowd of readers keeps the journal's writer waiting.
    durable: Pool,
    other: Pool,
    sessions: Arc<Sessions>,
    handle: Handle,
    runtime: Option<Runtime>,
    syncs: AtomicU64,
}

impl Postgres {
    /// Connections are made when they are first needed, and again after they break.
    pub(crate) fn new(url: &PostgresUrl) -> Result<Self, StoreError> {
        let sessions = Arc::new(Sessions::new(url));
        let durable = pool(url, &sessions, DURABLE_CONNECTIONS)?;
        let other = pool(url, &sessions, OTHER_CONNECTIONS)?;
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("toolgate-postgres")
            .enable_all()
            .build()
            .map_err(|error| {
                StoreError::database(error, "raise the limits on threads and open files")
            })?;
        Ok(Self {
            durable,
            other,
            sessions,
            handle: runtime.handle().clone(),
            runtime: Some(runtime),
            syncs: AtomicU64::new(0),
        })
    }

    /// Commits if `work` succeeds, and rolls back if not. It blocks.
    ///
    /// [`Access::WriteAhead`] is synced too. A worker outlives a crash of the server, and would act on what was lost.
    pub(super) fn in_transaction<T>(
        &self,
        access: Access,
        clock: Option<&dyn Clock>,
        work: impl FnOnce(&mut Transaction<'_>) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let client = self.connection(access)?;
        let mut transaction =
            Transaction::begin(&self.handle, &self.sessions, client, access, clock)?;
        let worked = work(&mut transaction);
        let value = transaction.end(worked)?;
        if access != Access::Read {
            self.syncs.fetch_add(1, Ordering::Relaxed);
        }
        Ok(value)
    }

    fn connection(&self, access: Access) -> Result<Object, StoreError> {
        let pool = if access == Access::Write {
            &self.durable
        } else {
            &self.other
        };
        self.handle.block_on(pool.get()).map_err(error::of_pool)
    }
}

impl Drop for Postgres {
    /// Dropping a runtime blocks, which is not allowed on an executor.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

fn pool(url: &PostgresUrl, sessions: &Arc<Sessions>, size: usize) -> Result<Pool, StoreError> {
    let tls = MakeRustlsConnect::new(certificates::config(&url.tls)?);
    let sessions = sessions.clone();
    let mut config = (*url.config).clone();
    let name = config
        .get_application_name()
        .unwrap_or("toolgate")
        .to_owned();
    let connect_timeout = config
        .get_connect_timeout()
        .copied()
        .unwrap_or(CONNECT_TIMEOUT);
    config
        .application_name(name)
        .connect_timeout(connect_timeout)
        .keepalives_idle(Duration::from_secs(30));
    let hosts = config.get_hosts().len().try_into().unwrap_or(1);
    Pool::builder(Manager::new(config, tls))
        .max_size(size)
        .runtime(deadpool_postgres::Runtime::Tokio1)
        .wait_timeout(Some(ANSWER_TIMEOUT))
        .create_timeout(Some(connect_timeout.saturating_mul(hosts)))
        .post_create(Hook::async_fn(move |client, _| {
            Box::pin(set_up(sessions.clone(), client))
        }))
        .build()
        .map_err(|error| StoreError::database(error, "try again"))
}

async fn set_up(sessions: Arc<Sessions>, client: &mut ClientWrapper) -> Result<(), HookError> {
    match tokio::time::timeout(ANSWER_TIMEOUT, sessions.set_up(client)).await {
        Ok(result) => result,
        Err(_) => Err(HookError::message(error::timed_out().to_string())),
    }
}

impl Database for Postgres {
    fn transact(
        &self,
        access: Access,
        clock: Option<&dyn Clock>,
        work: Work<'_>,
    ) -> Result<(), StoreError> {
        self.in_transaction(access, clock, |transaction| work(transaction))
    }

    fn write_at_once(
        &self,
        clock: Option<&dyn Clock>,
        batch: &Batch<'_>,
    ) -> Result<Option<Results>, StoreError> {
        let lines = batch.commits.iter().flat_map(|commit| &commit.lines);
        if lines.map(|line| line.body.len()).sum::<usize>() > transaction::BATCH_BYTES {
            return Ok(None);
        }
        let client = self.connection(Access::Write)?;
        let statement = RunsStatement::new(batch, clock.map(Clock::now));
        let rows = transaction::query_and_commit(
            &self.handle,
            &self.sessions,
            client,
            RunsStatement::TEXT,
            &statement.with_events(),
        )?;
        self.syncs.fetch_add(1, Ordering::Relaxed);
        statement.results(rows).map(Some)
    }

    fn syncs(&self) -> u64 {
        self.syncs.load(Ordering::Relaxed)
    }
}
