//! What a connection keeps between transactions: its settings and prepared statements, or behind a pooler nothing.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use deadpool_postgres::{ClientWrapper, HookError};
use futures_util::future::try_join;
use parking_lot::Mutex;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Error, Row, SimpleQueryMessage};

use super::{PostgresUrl, pooler};
use crate::journal::store::sql::Access;

/// A frozen worker must not keep its locks. Every statement is written for an index, and a plan made while the tables
/// were small would otherwise go on scanning them.
const SETTINGS: [(&str, &str); 9] = [
    ("statement_timeout", "10s"),
    ("lock_timeout", "5s"),
    ("idle_in_transaction_session_timeout", "10s"),
    ("default_transaction_isolation", "read committed"),
    ("enable_seqscan", "off"),
    ("enable_hashjoin", "off"),
    ("enable_mergejoin", "off"),
    ("jit", "off"),
    ("plan_cache_mode", "force_generic_plan"),
];

/// Both ask for the server's time, which then costs no round trip of its own.
const BEGIN_READ: &str = "
    BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT (date_part('epoch', clock_timestamp()) * 1000)::int8";
const BEGIN_WRITE: &str = "
    BEGIN ISOLATION LEVEL READ COMMITTED; SELECT (date_part('epoch', clock_timestamp()) * 1000)::int8";

/// How long a setting lasts.
#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Session,
    Transaction,
}

/// How one store's connections are used. Either way, a statement that has been seen before takes one round trip.
pub(super) struct Sessions {
    /// Set for good by the first connection that turns out to be a pooler's. What is then done suits any connection.
    are_shared: AtomicBool,
    session_settings: String,
    begin_shared_read: String,
    begin_shared_write: String,
    /// The types of each statement's parameters, which a shared session cannot be asked to remember.
    parameter_types: Mutex<HashMap<String, Arc<[Type]>>>,
}

impl Sessions {
    pub(super) fn new(url: &PostgresUrl) -> Self {
        let local_settings = settings(url, Scope::Transaction);
        Self {
            are_shared: AtomicBool::new(false),
            session_settings: settings(url, Scope::Session),
            begin_shared_read: format!("{BEGIN_READ}; {local_settings}"),
            begin_shared_write: format!("{BEGIN_WRITE}; {local_settings}"),
            parameter_types: Mutex::default(),
        }
    }

    fn are_shared(&self) -> bool {
        self.are_shared.load(Ordering::SeqCst)
    }

    /// Readies a new connection.
    pub(super) async fn set_up(&self, client: &ClientWrapper) -> Result<(), HookError> {
        let question = "SELECT current_setting('server_encoding'), pg_backend_pid()";
        let row = client.query_typed_one(question, &[]).await;
        let row = row.map_err(HookError::Backend)?;
        let encoding: String = row.try_get(0).map_err(HookError::Backend)?;
        let backend_pid = row.try_get(1).map_err(HookError::Backend)?;
        if encoding != "UTF8" && encoding != "SQL_ASCII" {
            return Err(HookError::message(format!(
                "the database's encoding is {encoding}, which cannot hold all text; create one with ENCODING 'UTF8'"
            )));
        }
        if !pooler::is_direct(client, backend_pid).await {
            self.are_shared.store(true, Ordering::SeqCst);
            return Ok(());
        }
        let set = client.batch_execute(&self.session_settings).await;
        set.map_err(HookError::Backend)
    }

    /// The statements that begin a transaction. The first row of their answer is the server's time.
    pub(super) fn begin(&self, access: Access) -> &str {
        match (access, self.are_shared()) {
            (Access::Read, false) => BEGIN_READ,
            (Access::Read, true) => &self.begin_shared_read,
            (_, false) => BEGIN_WRITE,
            (_, true) => &self.begin_shared_write,
        }
    }

    pub(super) async fn query<P: ToSql + Sync>(
        &self,
        client: &ClientWrapper,
        statement: &str,
        params: &[P],
    ) -> Result<Vec<Row>, Error> {
        if self.are_shared() {
            let params = self.with_types(client, statement, params).await?;
            return client.query_typed(statement, &params).await;
        }
        let statement = client.prepare_cached(statement).await?;
        let params: Vec<_> = params.iter().map(erased).collect();
        client.query(&statement, &params).await
    }

    /// Runs a statement as a writing transaction of its own, in one round trip.
    pub(super) async fn query_and_commit<P: ToSql + Sync>(
        &self,
        client: &ClientWrapper,
        statement: &str,
        params: &[P],
    ) -> Result<Vec<Row>, Error> {
        if !self.are_shared() {
            return self.query(client, statement, params).await;
        }
        // The settings need a transaction around the statement. The driver sends each request when it is first polled,
        // so the three leave in order, and none waits for an answer. If one fails, the COMMIT rolls back.
        let begin = client.batch_execute(&self.begin_shared_write);
        let query_and_commit = async {
            let params = self.with_types(client, statement, params).await?;
            let query = client.query_typed(statement, &params);
            try_join(query, client.batch_execute("COMMIT")).await
        };
        let ((), (rows, ())) = try_join(begin, query_and_commit).await?;
        Ok(rows)
    }

    /// Returns how many rows changed.
    pub(super) async fn execute<P: ToSql + Sync>(
        &self,
        client: &ClientWrapper,
        statement: &str,
        params: &[P],
    ) -> Result<u64, Error> {
        if self.are_shared() {
            let params = self.with_types(client, statement, params).await?;
            return client.execute_typed(statement, &params).await;
        }
        let statement = client.prepare_cached(statement).await?;
        client.execute_raw(&statement, params).await
    }

    async fn with_types<'p, P: ToSql + Sync>(
        &self,
        client: &ClientWrapper,
        statement: &str,
        params: &'p [P],
    ) -> Result<Vec<(&'p (dyn ToSql + Sync), Type)>, Error> {
        if params.is_empty() {
            return Ok(Vec::new());
        }
        let known = self.parameter_types.lock().get(statement).cloned();
        let types = match known {
            Some(types) => types,
            None => {
                let types = ask_for_parameter_types(client, statement).await?;
                let mut known = self.parameter_types.lock();
                known.insert(statement.to_owned(), types.clone());
                types
            }
        };
        let params = params.iter().map(erased);
        Ok(params.zip(types.iter().cloned()).collect())
    }
}

fn erased<P: ToSql + Sync>(param: &P) -> &(dyn ToSql + Sync) {
    param
}

/// The driver's own `prepare` would use a name, such as `s0`, that another application may have left in the session.
async fn ask_for_parameter_types(
    client: &ClientWrapper,
    statement: &str,
) -> Result<Arc<[Type]>, Error> {
    let script = format!(
        "PREPARE toolgate_types AS {statement}
         ;
         SELECT unnest(parameter_types)::oid FROM pg_prepared_statements WHERE name = 'toolgate_types';
         DEALLOCATE toolgate_types"
    );
    let mut types = Vec::new();
    for answer in client.simple_query(&script).await? {
        if let SimpleQueryMessage::Row(row) = answer {
            let oid = row.try_get(0)?.and_then(|oid| oid.parse().ok());
            // No value can be written as an unknown type, so such a statement fails.
            types.push(oid.and_then(Type::from_oid).unwrap_or(Type::UNKNOWN));
        }
    }
    Ok(types.into())
}

fn settings(url: &PostgresUrl, scope: Scope) -> String {
    let is_local = scope == Scope::Transaction;
    let schemas = url.search_path.as_deref().map(|path| ("search_path", path));
    let changes: Vec<_> = SETTINGS
        .into_iter()
        .chain(schemas)
        .map(|(name, value)| format!("set_config('{name}', {}, {is_local})", literal(value)))
        .collect();
    // A commit must be on disk whatever the server's default is.
    format!(
        "SELECT {}; SELECT set_config('synchronous_commit', 'on', {is_local})
         WHERE current_setting('synchronous_commit') = 'off'",
        changes.join(", ")
    )
}

fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', r"\\").replace('\'', "''"))
}
