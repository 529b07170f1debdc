//! The statement that writes a batch's runs. It can write their events too, and is then the whole commit.

use std::collections::HashMap;

use crate::journal::StoreError;
use crate::journal::store::Committed;
use crate::journal::store::backend::{Batch, NewRun, Results, RunUpdate};
use crate::journal::store::sql::{Param, Row, params};
use crate::record::Timestamp;

/// A parameter of the statement: one column of many rows.
type Array<'a> = Vec<Param<'a>>;

pub(super) struct RunsStatement<'a> {
    batch: &'a Batch<'a>,
    /// `None` for the server's time.
    now: Option<Timestamp>,
    /// One for each commit. It ties a commit's events and its result to the row that was written for it.
    keys: Vec<String>,
}

impl<'a> RunsStatement<'a> {
    /// An event is stored only if its commit's key is among those of the rows that were written.
    ///
    /// The keys are looked up in a JSON object, since a join would compare every event with every run. With a
    /// plain `r.no = u.no`, a plan made while there was one run would go on scanning them all.
    pub(super) const TEXT: &'static str = "
        WITH server AS (SELECT (date_part('epoch', clock_timestamp()) * 1000)::int8 AS now),
        inserted AS (
            INSERT INTO toolgate_runs (epoch, org, id, agent, actor, session, position, started_at, updated_at,
                                       status, events, head, seal_key, seal, lease_until, tenant)
            SELECT 1, org, id, agent, actor, session, position, started_at, COALESCE(n.now, server.now),
                   status, events, head, seal_key, seal, COALESCE(COALESCE(n.now, server.now) + term, 0), tenant
            FROM server,
                 unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::text[], $6::int8[], $7::int8[], $8::int8[],
                        $9::text[], $10::int8[], $11::text[], $12::text[], $13::text[], $14::int8[], $15::text[])
                 AS n(org, id, agent, actor, session, position, started_at, now,
                      status, events, head, seal_key, seal, term, tenant)
            ON CONFLICT DO NOTHING
            RETURNING id AS key, no, epoch, events, status, cancelled_by),
        updated AS (
            UPDATE toolgate_runs r
            SET lease_until = COALESCE(COALESCE(u.now, (SELECT now FROM server)) + u.term, 0),
                updated_at = CASE WHEN u.events IS NULL THEN r.updated_at
                                  ELSE COALESCE(u.now, (SELECT now FROM server)) END,
                events = COALESCE(u.events, r.events), head = COALESCE(u.head, r.head),
                seal_key = COALESCE(u.seal_key, r.seal_key), seal = COALESCE(u.seal, r.seal),
                status = COALESCE(u.status, r.status)
            FROM unnest($16::int8[], $17::int8[], $18::int8[], $19::int8[], $20::int8[], $21::int8[],
                        $22::text[], $23::text[], $24::text[], $25::text[], $26::text[])
                 AS u(no, epoch, events_before, term, now, events, head, seal_key, seal, status, key)
            WHERE r.no = ANY (ARRAY[u.no]) AND r.epoch = u.epoch AND r.events = u.events_before
            RETURNING u.key, r.no, r.epoch, r.events, r.status, r.cancelled_by),
        written AS (SELECT * FROM inserted UNION ALL SELECT * FROM updated),
        numbers AS (SELECT jsonb_object_agg(key, no) AS by_key FROM written),
        appended AS (
            INSERT INTO toolgate_events (run, seq, hash, body)
            SELECT * FROM (
                SELECT (by_key -> unnest($27::text[]))::int8 AS run,
                       unnest($28::int8[]), unnest($29::bytea[]), unnest($30::text[])
                FROM numbers) e
            WHERE run IS NOT NULL)
        SELECT * FROM written";

    pub(super) fn new(batch: &'a Batch<'a>, now: Option<Timestamp>) -> Self {
        // One batch may have several commits for a run, such as with a lost lease and with the current one. So the key
        // is the commit's place, except for a new run: an insert can return only what it stored.
        let places = 0..batch.commits.len();
        let mut keys: Vec<_> = places.map(|index| index.to_string()).collect();
        for run in &batch.new_runs {
            keys[run.index].clone_from(&run.id);
        }
        Self { batch, now, keys }
    }

    /// The parameters that write the runs and their events.
    pub(super) fn with_events(&self) -> Vec<Array<'_>> {
        let mut events = Vec::new();
        for (commit, key) in self.batch.commits.iter().zip(&self.keys) {
            for line in &commit.lines {
                events.push(*params![key, line.seq, &line.hash.0, &*line.body]);
            }
        }
        self.params(&events)
    }

    /// The parameters that write the runs alone.
    pub(super) fn without_events(&self) -> Vec<Array<'_>> {
        self.params(&[])
    }

    fn params<'p>(&'p self, events: &[[Param<'p>; 4]]) -> Vec<Array<'p>> {
        // Workers that insert the same keys, or lock the same rows, in one order cannot deadlock.
        let mut new_runs: Vec<&NewRun<'_>> = self.batch.new_runs.iter().collect();
        new_runs.sort_by_key(|run| {
            let start = run.start;
            (&start.tenant, &start.session, start.position, start.run)
        });
        let mut updates: Vec<&RunUpdate<'_>> = self.batch.updates.iter().collect();
        updates.sort_by_key(|update| update.lease.no);

        let key_of = |update: &&RunUpdate<'_>| Param::from(&self.keys[update.index]);
        let mut arrays = Vec::new();
        arrays.extend(columns(new_runs.iter().map(|run| run.params(self.now))));
        arrays.extend(columns(
            updates.iter().map(|update| update.params(self.now)),
        ));
        arrays.push(updates.iter().map(key_of).collect());
        arrays.extend(columns(events.iter().copied()));
        arrays
    }

    /// Reads the statement's answer.
    pub(super) fn results(&self, rows: Vec<Row>) -> Result<Results, StoreError> {
        let mut written = HashMap::new();
        for mut row in rows {
            let key = row.text()?;
            written.insert(key, Committed::read(row)?);
        }
        Ok(self.keys.iter().map(|key| written.remove(key)).collect())
    }
}

fn columns<'p, const N: usize>(rows: impl Iterator<Item = [Param<'p>; N]>) -> [Array<'p>; N] {
    let mut columns = [const { Vec::new() }; N];
    for row in rows {
        for (column, param) in columns.iter_mut().zip(row) {
            column.push(param);
        }
    }
    columns
}
