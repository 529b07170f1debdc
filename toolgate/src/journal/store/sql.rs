//! What a database driver provides.
//!
//! A statement that goes through [`Sql`] is in the SQL that both databases speak. It numbers its parameters `?1`, `?2`
//! and so on, and has no other question mark. What they cannot share is a method of [`Backend`].

use std::str::FromStr;

use serde::de::DeserializeOwned;

use super::backend::{Backend, Batch, Results};
use crate::journal::{Clock, StoreError};
use crate::record::Timestamp;

/// What a transaction may do.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Access {
    /// Read one consistent snapshot.
    Read,
    /// Write, and return once that is on disk.
    Write,
    /// Write, and leave the sync to the next [`Access::Write`].
    WriteAhead,
}

/// A transaction's work, which a driver calls once.
pub(crate) type Work<'a> = &'a mut dyn FnMut(&mut dyn Sql) -> Result<(), StoreError>;

pub(crate) trait Database: Send + Sync {
    /// Commits if `work` succeeds, and rolls back if not. It blocks.
    ///
    /// [`Sql::now`] follows `clock`, or without one the database's own.
    fn transact(
        &self,
        access: Access,
        clock: Option<&dyn Clock>,
        work: Work<'_>,
    ) -> Result<(), StoreError>;

    /// Writes a batch's runs and their events to disk as one transaction, in one round trip. It blocks.
    ///
    /// Gives `None`, and writes nothing, if the driver has no quicker way for this batch than [`Self::transact`].
    fn write_at_once(
        &self,
        _clock: Option<&dyn Clock>,
        _batch: &Batch<'_>,
    ) -> Result<Option<Results>, StoreError> {
        Ok(None)
    }

    /// How many [`Access::Write`] transactions it has committed to disk.
    fn syncs(&self) -> u64;

    /// Moves what it can of the write-ahead log into the database's own file. A server does that by itself.
    fn checkpoint(&self) -> Result<(), StoreError> {
        Ok(())
    }

    /// Writes the files anew, so that no byte of a deleted row is left in them. A server's files are its own affair.
    fn rewrite(&self) -> Result<(), StoreError> {
        Ok(())
    }

    /// Fails if what was opened is no longer where others would find it. It does not wait.
    fn check_present(&self) -> Result<(), StoreError> {
        Ok(())
    }
}

impl dyn Database {
    /// Runs `work` in one transaction, and blocks until it is committed.
    pub(crate) fn run<T>(
        &self,
        access: Access,
        clock: Option<&dyn Clock>,
        work: impl FnOnce(&mut dyn Sql) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        // A method of a trait object cannot be generic, so the closure and its result pass through these two.
        let mut work = Some(work);
        let mut result = None;
        self.transact(access, clock, &mut |sql| {
            if let Some(work) = work.take() {
                result = Some(work(sql)?);
            }
            Ok(())
        })?;
        result.ok_or_else(|| StoreError::damaged("a transaction did not run"))
    }
}

/// Does work that blocks, off the executor.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, StoreError> + Send + 'static,
) -> Result<T, StoreError> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| StoreError::database(error, "try again"))?
}

/// An open transaction.
pub(crate) trait Sql: Backend {
    fn query(&mut self, statement: &str, params: &[Param<'_>]) -> Result<Vec<Row>, StoreError>;

    /// Returns how many rows changed.
    fn execute(&mut self, statement: &str, params: &[Param<'_>]) -> Result<u64, StoreError>;

    fn has_table(&mut self, name: &str) -> Result<bool, StoreError>;

    /// The time that leases and expiry go by: that of the store's [`Clock`], or else the database's.
    fn now(&mut self) -> Result<Timestamp, StoreError>;

    /// Keeps out every other writing transaction that locks this name, until this one ends.
    fn lock(&mut self, name: &str) -> Result<(), StoreError>;

    fn first(&mut self, statement: &str, params: &[Param<'_>]) -> Result<Option<Row>, StoreError> {
        Ok(self.query(statement, params)?.into_iter().next())
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Param<'a> {
    Null,
    Int(i64),
    Real(f64),
    Text(&'a str),
    Bytes(&'a [u8]),
}

/// A statement's parameters, from values of mixed types.
macro_rules! params {
    ($($value:expr),* $(,)?) => { &[$($crate::journal::sql::Param::from($value)),*] };
}
pub(crate) use params;

macro_rules! param_from {
    ($($kind:ty => |$value:ident| $param:expr),* $(,)?) => {$(
        impl<'a> From<$kind> for Param<'a> {
            fn from($value: $kind) -> Self {
                $param
            }
        }
    )*};
}

param_from! {
    i64 => |value| Self::Int(value),
    u32 => |value| Self::Int(value.into()),
    u64 => |value| Self::Int(value.try_into().unwrap_or(i64::MAX)),
    f64 => |value| Self::Real(value),
    Timestamp => |value| Self::Int(value.millis()),
    &'a str => |value| Self::Text(value),
    &'a String => |value| Self::Text(value),
    &'a [u8; 32] => |value| Self::Bytes(value),
}

impl<'a, T: Into<Self>> From<Option<T>> for Param<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

#[derive(Debug)]
pub(crate) enum Cell {
    Null,
    Int(i64),
    Real(f64),
    /// Text too, which is checked only where it is needed as text.
    Bytes(Vec<u8>),
}

/// One row, read from left to right.
#[derive(Debug)]
pub(crate) struct Row(std::vec::IntoIter<Cell>);

impl Row {
    pub(super) fn new(cells: Vec<Cell>) -> Self {
        Self(cells.into_iter())
    }

    /// The columns that have not been read, as another statement's parameters.
    #[cfg(feature = "postgres")]
    pub(super) fn rest(&self) -> impl Iterator<Item = Param<'_>> {
        self.0.as_slice().iter().map(|cell| match cell {
            Cell::Null => Param::Null,
            Cell::Int(value) => Param::Int(*value),
            Cell::Real(value) => Param::Real(*value),
            Cell::Bytes(bytes) => Param::Bytes(bytes),
        })
    }

    /// Reads the next column with `read`, unless it is null.
    pub(crate) fn optional<T>(
        &mut self,
        read: fn(&mut Self) -> Result<T, StoreError>,
    ) -> Result<Option<T>, StoreError> {
        if let [Cell::Null, ..] = self.0.as_slice() {
            self.0.next();
            return Ok(None);
        }
        read(self).map(Some)
    }

    pub(crate) fn int<T: TryFrom<i64>>(&mut self) -> Result<T, StoreError> {
        match self.0.next() {
            Some(Cell::Int(value)) => value
                .try_into()
                .map_err(|_| StoreError::damaged("a number is out of range")),
            _ => Err(StoreError::damaged("a column does not hold a whole number")),
        }
    }

    /// Reads a column that holds 1 for true.
    pub(crate) fn flag(&mut self) -> Result<bool, StoreError> {
        Ok(self.int::<i64>()? == 1)
    }

    pub(crate) fn real(&mut self) -> Result<f64, StoreError> {
        match self.0.next() {
            Some(Cell::Real(value)) => Ok(value),
            _ => Err(StoreError::damaged("a column does not hold a number")),
        }
    }

    pub(crate) fn time(&mut self) -> Result<Timestamp, StoreError> {
        self.int().map(Timestamp::from_millis)
    }

    pub(crate) fn bytes(&mut self) -> Result<Vec<u8>, StoreError> {
        match self.0.next() {
            Some(Cell::Bytes(value)) => Ok(value),
            _ => Err(StoreError::damaged("a column does not hold text")),
        }
    }

    pub(crate) fn text(&mut self) -> Result<String, StoreError> {
        String::from_utf8(self.bytes()?).map_err(StoreError::damaged)
    }

    pub(crate) fn parsed<T: FromStr<Err: std::fmt::Display>>(&mut self) -> Result<T, StoreError> {
        self.text()?.parse().map_err(StoreError::damaged)
    }

    pub(crate) fn json<T: DeserializeOwned>(&mut self) -> Result<T, StoreError> {
        serde_json::from_slice(&self.bytes()?).map_err(StoreError::damaged)
    }
}
