//! A transaction on one Postgres connection.

use std::time::Instant;

use deadpool_postgres::Object;
use tokio::runtime::Handle;
use tokio_postgres::SimpleQueryMessage;
use tokio_postgres::types::ToSql;

use super::session::Sessions;
use super::{ANSWER_TIMEOUT, error};
use crate::journal::store::sql::{Access, Param, Row, Sql, params};
use crate::journal::{Clock, StoreError};
use crate::record::{Digest, Timestamp};

/// Many rows are sent in statements of about this many bytes, so that each keeps to the timeout.
pub(super) const BATCH_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Open,
    /// A statement failed or got no answer.
    Failed,
    /// It was committed or rolled back, so the connection can be used again.
    Ended,
}

pub(in crate::journal::store) struct Transaction<'a> {
    runtime: &'a Handle,
    sessions: &'a Sessions,
    /// `None` only while it is being dropped.
    client: Option<Object>,
    state: State,
    clock: Option<&'a dyn Clock>,
    server_time: Timestamp,
    server_time_read_at: Instant,
}

impl<'a> Transaction<'a> {
    pub(super) fn begin(
        runtime: &'a Handle,
        sessions: &'a Sessions,
        client: Object,
        access: Access,
        clock: Option<&'a dyn Clock>,
    ) -> Result<Self, StoreError> {
        let mut transaction = Self {
            runtime,
            sessions,
            client: Some(client),
            state: State::Open,
            clock,
            server_time: Timestamp::default(),
            server_time_read_at: Instant::now(),
        };
        let begin = sessions.begin(access);
        let answers = transaction.round_trip(async |client| client.simple_query(begin).await)?;
        let time = answers.iter().find_map(time_in);
        transaction.server_time =
            time.ok_or_else(|| StoreError::damaged("the server did not tell the time"))?;
        transaction.server_time_read_at = Instant::now();
        Ok(transaction)
    }

    /// Commits if the work succeeded, and rolls back if not. The work's own error comes before any other.
    pub(super) fn end<T>(mut self, worked: Result<T, StoreError>) -> Result<T, StoreError> {
        // After a failed statement the server would turn a COMMIT into a ROLLBACK, and report success.
        if self.state == State::Failed {
            worked?;
            return Err(StoreError::damaged(
                "a transaction went on after one of its statements failed",
            ));
        }
        let ended = self.execute_script(if worked.is_ok() { "COMMIT" } else { "ROLLBACK" });
        if ended.is_ok() {
            self.state = State::Ended;
        }
        let value = worked?;
        ended?;
        Ok(value)
    }

    fn round_trip<T>(
        &mut self,
        exchange: impl AsyncFnOnce(&Object) -> Result<T, tokio_postgres::Error>,
    ) -> Result<T, StoreError> {
        let client = self.client.as_ref().ok_or_else(error::timed_out)?;
        let answer = wait_for_answer(self.runtime, exchange(client));
        if answer.is_err() {
            self.state = State::Failed;
        }
        answer
    }

    /// Runs statements that have no parameters.
    pub(super) fn execute_script(&mut self, statements: &str) -> Result<(), StoreError> {
        self.round_trip(async |client| client.batch_execute(statements).await)
    }

    /// Runs a statement that numbers its parameters as Postgres does: `$1`, `$2` and so on.
    pub(super) fn query_native<P: ToSql + Sync>(
        &mut self,
        statement: &str,
        params: &[P],
    ) -> Result<Vec<Row>, StoreError> {
        let sessions = self.sessions;
        self.round_trip(async |client| {
            let rows = sessions.query(client, statement, params).await?;
            rows.iter().map(read_row).collect()
        })
    }

    /// Runs a statement whose parameters are arrays, one for each column of `rows`. No rows cost no round trip.
    pub(super) fn query_with_arrays<'p>(
        &mut self,
        statement: &str,
        rows: &[impl AsRef<[Param<'p>]>],
    ) -> Result<Vec<Row>, StoreError> {
        let mut returned = Vec::new();
        let mut rows = rows.iter().map(AsRef::as_ref).peekable();
        while let Some(first) = rows.peek() {
            let mut columns = vec![Vec::new(); first.len()];
            let mut bytes = 0;
            while bytes < BATCH_BYTES
                && let Some(row) = rows.next()
            {
                for (column, param) in columns.iter_mut().zip(row) {
                    column.push(*param);
                    bytes += size(param);
                }
            }
            returned.extend(self.query_native(statement, &columns)?);
        }
        Ok(returned)
    }
}

impl Drop for Transaction<'_> {
    /// A connection in an unknown state is taken out of the pool and closed, which also rolls its transaction back.
    fn drop(&mut self) {
        if self.state != State::Ended
            && let Some(client) = self.client.take()
        {
            drop(Object::take(client));
        }
    }
}

impl Sql for Transaction<'_> {
    fn query(&mut self, statement: &str, params: &[Param<'_>]) -> Result<Vec<Row>, StoreError> {
        self.query_native(&with_native_placeholders(statement), params)
    }

    fn execute(&mut self, statement: &str, params: &[Param<'_>]) -> Result<u64, StoreError> {
        let statement = with_native_placeholders(statement);
        let sessions = self.sessions;
        self.round_trip(async |client| sessions.execute(client, &statement, params).await)
    }

    fn has_table(&mut self, name: &str) -> Result<bool, StoreError> {
        let statement = "SELECT 1 FROM pg_tables WHERE tablename = ?1 AND schemaname = ANY (current_schemas(false))";
        Ok(self.first(statement, params![name])?.is_some())
    }

    /// Workers on several machines agree on when a lease lapses, since all go by the server's time.
    fn now(&mut self) -> Result<Timestamp, StoreError> {
        Ok(match self.clock {
            Some(clock) => clock.now(),
            None => self.server_time.plus(self.server_time_read_at.elapsed()),
        })
    }

    fn lock(&mut self, name: &str) -> Result<(), StoreError> {
        // An advisory lock is named by a number: here, the first 8 bytes of a digest.
        let digest = Digest::of(format!("toolgate {name}").as_bytes());
        let key = i64::from_be_bytes(std::array::from_fn(|index| digest.0[index]));
        self.execute("SELECT pg_advisory_xact_lock(?1::int8)", params![key])?;
        Ok(())
    }
}

/// Runs one statement as a writing transaction of its own, in one round trip.
///
/// After an error it may have been committed or not, as after a `COMMIT` that got no answer.
pub(super) fn query_and_commit<P: ToSql + Sync>(
    runtime: &Handle,
    sessions: &Sessions,
    client: Object,
    statement: &str,
    params: &[P],
) -> Result<Vec<Row>, StoreError> {
    let answer = wait_for_answer(runtime, async {
        let rows = sessions
            .query_and_commit(&client, statement, params)
            .await?;
        rows.iter().map(read_row).collect()
    });
    if answer.is_err() {
        // The connection's state is unknown, so it does not go back to the pool.
        drop(Object::take(client));
    }
    answer
}

fn wait_for_answer<T>(
    runtime: &Handle,
    exchange: impl Future<Output = Result<T, tokio_postgres::Error>>,
) -> Result<T, StoreError> {
    match runtime.block_on(async { tokio::time::timeout(ANSWER_TIMEOUT, exchange).await }) {
        Ok(answer) => answer.map_err(error::of_driver),
        Err(_) => Err(error::timed_out()),
    }
}

/// The two databases have no numbered placeholder in common. Nothing else of a shared statement is changed.
fn with_native_placeholders(statement: &str) -> String {
    statement.replace('?', "$")
}

fn time_in(answer: &SimpleQueryMessage) -> Option<Timestamp> {
    let SimpleQueryMessage::Row(row) = answer else {
        return None;
    };
    let millis = row.try_get(0).ok().flatten()?;
    millis.parse().ok().map(Timestamp::from_millis)
}

fn read_row(row: &tokio_postgres::Row) -> Result<Row, tokio_postgres::Error> {
    let cells = (0..row.len())
        .map(|column| row.try_get(column))
        .collect::<Result<_, _>>()?;
    Ok(Row::new(cells))
}

fn size(param: &Param<'_>) -> usize {
    match param {
        Param::Text(text) => text.len(),
        Param::Bytes(bytes) => bytes.len(),
        Param::Null | Param::Int(_) | Param::Real(_) => 8,
    }
}
