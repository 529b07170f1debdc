//! Brings a store up to this format version. Each driver has the tables' definitions, in its folder `migrations`.

use super::sql::{Access, Sql, params};
use super::{IfMissing, Store};
use crate::journal::{FORMAT_VERSION, StoreError};

pub(super) fn migrate(store: &Store, if_missing: IfMissing) -> Result<(), StoreError> {
    // An up-to-date store is only read, so that opening it needs neither the write lock nor the right to write.
    let found = store.transact(Access::Read, |sql, _| version(sql))?;
    if found == FORMAT_VERSION {
        return Ok(());
    }
    if found == 0 && if_missing == IfMissing::Fail && !store.is_in_memory() {
        return Err(StoreError::Missing(store.location.to_string()));
    }
    match store.transact(Access::Write, |sql, _| upgrade(sql)) {
        // Version 2 only adds to version 1, so an old backup that is read-only can be audited as it is.
        Err(error) if found == 1 && if_missing == IfMissing::Fail => {
            tracing::warn!(
                "the store is read in format version 1, since it cannot be upgraded: {error}"
            );
            Ok(())
        }
        upgraded => upgraded,
    }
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
