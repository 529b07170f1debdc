//! The Postgres driver.
//!
//! It has a small runtime of its own, so that the journal's writer thread can block on it, and so that a busy executor
//! costs no run its lease.

mod error;
mod statement;
mod url;

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use deadpool_postgres::{ClientWrapper, Hook, HookError, Manager, Object, Pool};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject as _;
use tokio::runtime::{Handle, Runtime};
use tokio_postgres::SimpleQueryMessage;
use tokio_postgres::types::ToSql;
use tokio_postgres_rustls::MakeRustlsConnect;

pub use self::url::PostgresUrl;
pub(super) use self::url::is_scheme;
use super::sql::{Access, Database, Param, Row, Sql, Work, params};
use crate::journal::StoreError;
use crate::record::{Digest, Timestamp};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long any answer may take. The server gives up on a statement sooner, and then says why.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(12);
/// A batch is sent in statements of about this many bytes, so that each keeps to the time-out.
const BATCH_BYTES: usize = 4 << 20;
const DURABLE_CONNECTIONS: usize = 2;
const OTHER_CONNECTIONS: usize = 6;

/// A frozen worker must not keep its locks, and a commit must be on disk whatever the server's default is. Every
/// statement is written for an index, and a plan made while the tables were small would otherwise go on scanning them.
const SESSION: &str = "
    SET statement_timeout = '10s'; SET lock_timeout = '5s'; SET idle_in_transaction_session_timeout = '10s';
    SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off; SET jit = off;
    SET plan_cache_mode = force_generic_plan;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

pub(crate) struct Postgres {
    /// For [`Access::Write`], so that no crowd of readers keeps the journal's writer waiting.
    durable: Pool,
    other: Pool,
    handle: Handle,
    runtime: Option<Runtime>,
    syncs: AtomicU64,
}

impl Postgres {
    /// Connections are made when they are first needed, and again after they break.
    pub(crate) fn new(url: &PostgresUrl) -> Result<Self, StoreError> {
        let (durable, other) = (pool(url, DURABLE_CONNECTIONS)?, pool(url, OTHER_CONNECTIONS)?);
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("toolgate-postgres")
            .enable_all()
            .build()
            .map_err(|error| StoreError::database(error, "raise the limits on threads and open files"))?;
        Ok(Self { durable, other, handle: runtime.handle().clone(), runtime: Some(runtime), syncs: AtomicU64::new(0) })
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

fn pool(url: &PostgresUrl, size: usize) -> Result<Pool, StoreError> {
    let read = |path: &std::path::PathBuf| {
        let roots = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        roots.map_err(|error| StoreError::Location(format!("cannot read sslrootcert {}: {error}", path.display())))
    };
    let roots = url.roots.as_ref().map(read).transpose()?.unwrap_or_default();
    let mut config = (*url.config).clone();
    let name = config.get_application_name().unwrap_or("toolgate").to_owned();
    let connect_timeout = config.get_connect_timeout().copied().unwrap_or(CONNECT_TIMEOUT);
    config.application_name(name).connect_timeout(connect_timeout).keepalives_idle(Duration::from_secs(30));
    let hosts = config.get_hosts().len().try_into().unwrap_or(1);
    Pool::builder(Manager::new(config, MakeRustlsConnect::new(crate::tls::config(&roots))))
        .max_size(size)
        .runtime(deadpool_postgres::Runtime::Tokio1)
        .wait_timeout(Some(ANSWER_TIMEOUT))
        .create_timeout(Some(connect_timeout.saturating_mul(hosts)))
        .post_create(Hook::async_fn(|client, _| Box::pin(set_up(client))))
        .build()
        .map_err(|error| StoreError::database(error, "try again"))
}

async fn set_up(client: &mut ClientWrapper) -> Result<(), HookError> {
    let encoding = async {
        client.batch_execute(SESSION).await?;
        client.query_one_scalar::<String, _>("SHOW server_encoding", &[]).await
    };
    match tokio::time::timeout(ANSWER_TIMEOUT, encoding).await {
        Err(_) => Err(HookError::message(error::silence().to_string())),
        Ok(Err(error)) => Err(HookError::Backend(error)),
        Ok(Ok(encoding)) if encoding == "UTF8" || encoding == "SQL_ASCII" => Ok(()),
        Ok(Ok(encoding)) => Err(HookError::message(format!(
            "the database's encoding is {encoding}, which cannot hold all text; create one with ENCODING 'UTF8'"
        ))),
    }
}

impl Database for Postgres {
    /// [`Access::WriteAhead`] is synced too. A worker outlives a crash of the server, and would act on what was lost.
    fn transact(&self, access: Access, work: Work<'_>) -> Result<(), StoreError> {
        let pool = if access == Access::Write { &self.durable } else { &self.other };
        let client = self.handle.block_on(pool.get()).map_err(error::of_pool)?;
        let mut transaction = Transaction {
            handle: &self.handle,
            client: Some(client),
            began: (Timestamp::default(), Instant::now()),
            broken: false,
            ended: false,
        };
        transaction.begin(access)?;
        let result = work(&mut transaction);
        // After a failed statement the server would turn a COMMIT into a ROLLBACK, and report success.
        if transaction.broken {
            return result.and(Err(StoreError::damaged("a transaction went on after one of its statements failed")));
        }
        let end = if result.is_ok() { "COMMIT" } else { "ROLLBACK" };
        let ended = transaction.wait(async |client| client.batch_execute(end).await);
        transaction.ended = ended.is_ok();
        result.and(ended)?;
        self.syncs.fetch_add(u64::from(access != Access::Read), Ordering::Relaxed);
        Ok(())
    }

    fn syncs(&self) -> u64 {
        self.syncs.load(Ordering::Relaxed)
    }
}

struct Transaction<'a> {
    handle: &'a Handle,
    client: Option<Object>,
    /// The server's clock, and ours when it was read.
    began: (Timestamp, Instant),
    broken: bool,
    ended: bool,
}

impl Transaction<'_> {
    fn wait<T>(
        &mut self,
        exchange: impl AsyncFnOnce(&Object) -> Result<T, tokio_postgres::Error>,
    ) -> Result<T, StoreError> {
        let client = self.client.as_ref().ok_or_else(error::silence)?;
        let answer = self.handle.block_on(async { tokio::time::timeout(ANSWER_TIMEOUT, exchange(client)).await });
        let result = answer.map_or_else(|_| Err(error::silence()), |answer| answer.map_err(error::of_driver));
        self.broken |= result.is_err();
        result
    }

    fn begin(&mut self, access: Access) -> Result<(), StoreError> {
        let level = if access == Access::Read { "REPEATABLE READ READ ONLY" } else { "READ COMMITTED" };
        let begin =
            format!("BEGIN ISOLATION LEVEL {level}; SELECT (date_part('epoch', clock_timestamp()) * 1000)::int8");
        let answers = self.wait(async |client| client.simple_query(&begin).await)?;
        let millis = answers.iter().find_map(|answer| match answer {
            SimpleQueryMessage::Row(row) => row.try_get(0).ok()??.parse().ok(),
            _ => None,
        });
        let millis = millis.ok_or_else(|| StoreError::damaged("the server did not tell the time"))?;
        self.began = (Timestamp::from_millis(millis), Instant::now());
        Ok(())
    }

    fn rows<P: ToSql + Sync>(&mut self, statement: &str, params: &[P]) -> Result<Vec<Row>, StoreError> {
        let params: Vec<_> = params.iter().map(|param| param as _).collect();
        self.wait(async |client| {
            let rows = client.query(&client.prepare_cached(statement).await?, &params).await?;
            let cells = |row: &tokio_postgres::Row| (0..row.len()).map(|column| row.try_get(column)).collect();
            rows.iter().map(|row| Result::map(cells(row), Row::new)).collect()
        })
    }
}

impl Drop for Transaction<'_> {
    /// A connection in an unknown state is closed, which also rolls its transaction back.
    fn drop(&mut self) {
        drop(self.client.take().filter(|_| !self.ended).map(Object::take));
    }
}

impl Sql for Transaction<'_> {
    fn query(&mut self, statement: &str, params: &[Param<'_>]) -> Result<Vec<Row>, StoreError> {
        self.rows(&statement::single(statement), params)
    }

    fn execute(&mut self, statement: &str, params: &[Param<'_>]) -> Result<u64, StoreError> {
        let statement = statement::single(statement);
        self.wait(async |client| client.execute_raw(&client.prepare_cached(&statement).await?, params).await)
    }

    fn batch(&mut self, statement: &str, width: usize, params: &[Param<'_>]) -> Result<Vec<Row>, StoreError> {
        match params.len() / width {
            0 => return Ok(Vec::new()),
            1 => return self.query(statement, params),
            _ => {}
        }
        let single = self.wait(async |client| client.prepare_cached(&statement::single(statement)).await)?;
        let (statement, mut returned) = (statement::batched(statement, single.params()), Vec::new());
        let mut rows = params.chunks(width).peekable();
        while rows.peek().is_some() {
            let (mut columns, mut bytes) = (vec![Vec::new(); width], 0);
            while let Some(row) = rows.next_if(|_| bytes < BATCH_BYTES) {
                columns.iter_mut().zip(row).for_each(|(column, param)| column.push(*param));
                bytes += row.iter().map(size).sum::<usize>();
            }
            returned.append(&mut self.rows(&statement, &columns)?);
        }
        Ok(returned)
    }

    fn define(&mut self, statements: &str) -> Result<(), StoreError> {
        self.wait(async |client| client.batch_execute(&statement::definitions(statements)).await)
    }

    fn has_table(&mut self, name: &str) -> Result<bool, StoreError> {
        let statement = "SELECT 1 FROM pg_tables WHERE tablename = ?1 AND schemaname = ANY (current_schemas(false))";
        Ok(self.first(statement, params![name])?.is_some())
    }

    fn now(&mut self) -> Result<Timestamp, StoreError> {
        Ok(self.began.0.plus(self.began.1.elapsed()))
    }

    fn lock(&mut self, name: &str) -> Result<(), StoreError> {
        let digest = Digest::of(format!("toolgate {name}").as_bytes());
        let key = i64::from_be_bytes(std::array::from_fn(|index| digest.0[index]));
        self.execute("SELECT pg_advisory_xact_lock(?1::int8)", params![key]).map(drop)
    }
}

fn size(param: &Param<'_>) -> usize {
    match param {
        Param::Text(text) => text.len(),
        Param::Bytes(bytes) => bytes.len(),
        _ => 8,
    }
}
