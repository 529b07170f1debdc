//! Brings a store up to this format version. Each driver has the tables' definitions, in its folder `migrations`.

use std::sync::Arc;

use super::marks::Marks;
use super::sql::{Access, Sql, params};
use super::sqlite::Sqlite;
use super::{Location, Opening, Store};
use crate::journal::{FORMAT_VERSION, StoreError};

pub(super) fn migrate(store: Store, opening: Opening) -> Result<Store, StoreError> {
    // An up-to-date store is only read, so that opening it needs neither the write lock nor the right to write.
    let found = store.transact(Access::Read, |sql, _| version(sql))?;
    if found == FORMAT_VERSION {
        return Ok(store);
    }
    if found == 0 && opening != Opening::CreateOrMigrate && !store.is_in_memory() {
        return Err(StoreError::Missing(store.location.to_string()));
    }
    if opening == Opening::LeaveAsItIs && !store.is_in_memory() {
        return through_a_copy(store, found);
    }
    let Err(error) = store.transact(Access::Write, |sql, _| upgrade(sql)) else {
        return Ok(store);
    };
    match &*store.location {
        // An old backup that is read-only can still be audited.
        Location::Sqlite(path) if opening == Opening::Migrate => {
            let copy = Sqlite::temporary_copy(path, upgrade).and_then(Sqlite::read_only);
            let copy = copy.map_err(|_| error.clone())?;
            tracing::warn!(
                "an upgraded copy of the store is read, since the file cannot be upgraded: {error}"
            );
            Ok(Store {
                database: Arc::new(copy),
                ..store
            })
        }
        _ => Err(error),
    }
}

fn through_a_copy(store: Store, found: u32) -> Result<Store, StoreError> {
    let Location::Sqlite(path) = &*store.location else {
        return Err(StoreError::Refused(format!(
            "the store has format version {found}, and cannot be read until it is migrated; stop the workers of the \
             earlier release, back it up, and run `toolgate doctor`"
        )));
    };
    Ok(Store {
        database: Arc::new(Sqlite::temporary_copy(path, upgrade)?),
        // The real store would be behind a mark that the copy raised.
        marks: Arc::new(Marks::none()),
        ..store
    })
}

fn upgrade(sql: &mut dyn Sql) -> Result<(), StoreError> {
    sql.lock("migration")?;
    // The version is read again, since another process may have upgraded while this one waited for the lock.
    for from in version(sql)?..FORMAT_VERSION {
        sql.migrate_from(from as usize)?;
    }
    sql.execute(
        "UPDATE toolgate_format SET version = ?1",
        params![FORMAT_VERSION],
    )?;
    Ok(())
}

/// The store's format version, which is 0 for an empty database.
fn version(sql: &mut dyn Sql) -> Result<u32, StoreError> {
    if !sql.has_table("toolgate_format")? {
        return Ok(0);
    }
    let Some(mut row) = sql.first("SELECT version FROM toolgate_format", &[])? else {
        return Err(StoreError::damaged("its format version is missing"));
    };
    let found: u32 = row.int()?;
    if found > FORMAT_VERSION {
        return Err(StoreError::Newer {
            found: found.into(),
        });
    }
    Ok(found)
}
