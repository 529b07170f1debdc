//! Postgres's own statements. Each writes many rows in one round trip.

use std::collections::HashMap;

use super::transaction::Transaction;
use crate::journal::store::Committed;
use crate::journal::store::backend::{Backend, NewEvent, NewRun, RunUpdate};
use crate::journal::store::sql::{Param, Row};
use crate::journal::{FORMAT_VERSION, StoreError};

/// A released migration never changes. Each has a twin for SQLite.
///
/// Text is `COLLATE "C"`, so that it sorts by its bytes as in SQLite. Finding an id by its start relies on that.
const MIGRATIONS: [&str; FORMAT_VERSION as usize] = [
    include_str!("migrations/1.sql"),
    include_str!("migrations/2.sql"),
];

/// One write in two forms, with the same parameters.
struct Write {
    /// For the common case of a single row, which needs no arrays.
    one_row: &'static str,
    /// Takes an array for each parameter.
    many_rows: &'static str,
}

const INSERT_RUNS: Write = Write {
    one_row: "
        INSERT INTO toolgate_runs (epoch, org, id, agent, actor, session, position, started_at, updated_at,
                                   status, events, head, seal_key, seal, lease_until, tenant)
        VALUES (1, $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15)
        ON CONFLICT DO NOTHING RETURNING id, no, epoch, events, status, cancelled_by",
    many_rows: "
        INSERT INTO toolgate_runs (epoch, org, id, agent, actor, session, position, started_at, updated_at,
                                   status, events, head, seal_key, seal, lease_until, tenant)
        SELECT 1, *
        FROM unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::text[], $6::int8[], $7::int8[], $8::int8[],
                    $9::text[], $10::int8[], $11::text[], $12::text[], $13::text[], $14::int8[], $15::text[])
        ON CONFLICT DO NOTHING RETURNING id, no, epoch, events, status, cancelled_by",
};

const UPDATE_RUNS: Write = Write {
    one_row: "
        UPDATE toolgate_runs
        SET lease_until = $4, updated_at = COALESCE($5, updated_at), events = COALESCE($6, events),
            head = COALESCE($7, head), seal_key = COALESCE($8, seal_key), seal = COALESCE($9, seal),
            status = COALESCE($10, status)
        WHERE no = $1 AND epoch = $2 AND events = $3
        RETURNING no, epoch, events, status, cancelled_by",
    many_rows: "
        UPDATE toolgate_runs r
        SET lease_until = u.lease_until, updated_at = COALESCE(u.updated_at, r.updated_at),
            events = COALESCE(u.events, r.events), head = COALESCE(u.head, r.head),
            seal_key = COALESCE(u.seal_key, r.seal_key), seal = COALESCE(u.seal, r.seal),
            status = COALESCE(u.status, r.status)
        FROM unnest($1::int8[], $2::int8[], $3::int8[], $4::int8[], $5::int8[], $6::int8[],
                    $7::text[], $8::text[], $9::text[], $10::text[])
             AS u(no, epoch, events_before, lease_until, updated_at, events, head, seal_key, seal, status)
        WHERE r.no = u.no AND r.epoch = u.epoch AND r.events = u.events_before
        RETURNING r.no, r.epoch, r.events, r.status, r.cancelled_by",
};

const INSERT_EVENTS: Write = Write {
    one_row: "INSERT INTO toolgate_events (run, seq, hash, body) VALUES ($1, $2, $3, $4)",
    many_rows: "
        INSERT INTO toolgate_events (run, seq, hash, body)
        SELECT * FROM unnest($1::int8[], $2::int8[], $3::bytea[], $4::text[])",
};

impl Backend for Transaction<'_> {
    fn migrate_from(&mut self, version: usize) -> Result<(), StoreError> {
        self.execute_script(MIGRATIONS[version])
    }

    fn insert_runs(&mut self, runs: &[NewRun<'_>]) -> Result<Vec<Option<Committed>>, StoreError> {
        // Workers that insert the same keys in one order cannot deadlock.
        let mut in_lock_order: Vec<_> = runs.iter().collect();
        in_lock_order.sort_by_key(|run| {
            (
                &run.start.tenant,
                &run.start.session,
                run.start.position,
                run.start.run,
            )
        });
        let rows: Vec<_> = in_lock_order.into_iter().map(NewRun::params).collect();

        let mut inserted = HashMap::new();
        for mut row in self.write(&INSERT_RUNS, &rows)? {
            let id = row.text()?;
            inserted.insert(id, Committed::read(row)?);
        }
        Ok(runs
            .iter()
            .map(|run| inserted.get(&run.id).cloned())
            .collect())
    }

    fn update_runs(
        &mut self,
        updates: &[RunUpdate<'_>],
    ) -> Result<Vec<Option<Committed>>, StoreError> {
        // Workers that lock the same rows in one order cannot deadlock.
        let mut in_lock_order: Vec<_> = updates.iter().collect();
        in_lock_order.sort_by_key(|update| update.lease.no);
        let rows: Vec<_> = in_lock_order.into_iter().map(RunUpdate::params).collect();

        // The epoch is part of the key, since a worker may have both a lost lease of a run and its current one.
        let mut updated = HashMap::new();
        for row in self.write(&UPDATE_RUNS, &rows)? {
            let committed = Committed::read(row)?;
            updated.insert((committed.lease.no, committed.lease.epoch), committed);
        }
        Ok(updates
            .iter()
            .map(|update| updated.get(&(update.lease.no, update.lease.epoch)).cloned())
            .collect())
    }

    fn insert_events(&mut self, events: &[NewEvent<'_>]) -> Result<(), StoreError> {
        let rows: Vec<_> = events.iter().map(NewEvent::params).collect();
        self.write(&INSERT_EVENTS, &rows)?;
        Ok(())
    }
}

impl Transaction<'_> {
    fn write<const N: usize>(
        &mut self,
        write: &Write,
        rows: &[[Param<'_>; N]],
    ) -> Result<Vec<Row>, StoreError> {
        match rows {
            [row] => self.query_native(write.one_row, row),
            _ => self.query_with_arrays(write.many_rows, rows),
        }
    }
}
