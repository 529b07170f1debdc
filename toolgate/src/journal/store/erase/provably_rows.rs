//! The copies of a run's evidence in Provably's table `intercepts`, which go when the run is erased.

use std::collections::HashMap;
use std::sync::Arc;

use uuid::Uuid;

use super::{ErasurePlan, Needle, Subject};
use crate::journal::sql::{Access, Database, Sql, blocking, params};
use crate::journal::{RunRecord, Store, StoreError};
use crate::record::{CallId, Digest, Event};

/// How many rows are searched at a time. Each may have a megabyte.
const PAGE: u32 = 32;

/// Which piece of a call's evidence a row has.
#[derive(Clone, Copy)]
pub(crate) enum Piece {
    Output,
    /// The exchange with this number among the call's.
    Exchange(usize),
}

/// A row's `id` and `call_ref`. It follows from the evidence's place in its run, so the same evidence has one row.
pub(crate) fn row_id(origin: Digest, call: Option<CallId>, piece: Piece) -> Uuid {
    let call = call.map(|call| call.to_string());
    let place = match piece {
        Piece::Output => "output".into(),
        Piece::Exchange(index) => index.to_string(),
    };
    let key = Digest::of(format!("{origin} {call:?} {place}").as_bytes());
    uuid::Builder::from_random_bytes(std::array::from_fn(|index| key.0[index])).into_uuid()
}

/// The id of every row that a run may have.
fn row_ids(record: &RunRecord) -> Vec<String> {
    let origin = record.origin();
    let mut exchanges = HashMap::<_, usize>::new();
    let mut ids = Vec::new();
    for entry in record.entries() {
        match &entry.event {
            Event::Returned { call, .. } => ids.push(row_id(origin, Some(*call), Piece::Output)),
            Event::Exchanged(exchange) => {
                let count = exchanges.entry(exchange.call).or_default();
                ids.push(row_id(origin, exchange.call, Piece::Exchange(*count)));
                *count += 1;
            }
            _ => {}
        }
    }
    ids.iter().map(Uuid::to_string).collect()
}

/// An application may have a table of its own by that name.
fn has_provablys_table(sql: &mut dyn Sql) -> Result<bool, StoreError> {
    let columns = "SELECT 1 FROM pg_attribute
                   WHERE attrelid = to_regclass('intercepts') AND attname IN ('call_ref', 'raw_response', 'response_hash')";
    Ok(sql.query(columns, &[])?.len() == 3)
}

fn delete(sql: &mut dyn Sql, ids: &[String]) -> Result<(), StoreError> {
    let statement = "DELETE FROM intercepts WHERE id = ANY (string_to_array(?1, ' ')::uuid[])";
    sql.execute(statement, params![&ids.join(" ")])?;
    Ok(())
}

/// Finds the rows of runs that were pruned too. Only toolgate's own rows have their `call_ref` for an id.
fn delete_containing(
    database: &(dyn Database + 'static),
    needle: &Needle,
) -> Result<(), StoreError> {
    let mut after = Some(Uuid::nil().to_string());
    while let Some(last) = after.take() {
        database.run(Access::Write, None, |sql| {
            let statement = "SELECT id::text, agent_id, source_url, raw_response
                             FROM intercepts WHERE id > ?1::text::uuid AND id = call_ref ORDER BY intercepts.id LIMIT ?2";
            let mut found = Vec::new();
            for mut row in sql.query(statement, params![&last, PAGE])? {
                let id = row.text()?;
                let texts = [row.text()?, row.text()?, row.text()?];
                if texts.iter().any(|text| needle.is_in(text)) {
                    found.push(id.clone());
                }
                after = Some(id);
            }
            delete(sql, &found)
        })?;
    }
    Ok(())
}

impl Store {
    /// Deletes a plan's rows from the table in `database`, if it has one. The runs' events must still be there.
    pub(crate) async fn erase_provably_rows(
        &self,
        plan: &ErasurePlan,
        database: &Arc<dyn Database>,
    ) -> Result<(), StoreError> {
        let shared = database.clone();
        if !blocking(move || shared.run(Access::Read, None, has_provablys_table)).await? {
            return Ok(());
        }
        for run in &plan.runs {
            let ids = match self.read_run(*run).await {
                Ok(record) => row_ids(&record),
                // The erasure itself reports a run that does not read.
                Err(StoreError::Pruned { .. } | StoreError::Tampered { .. }) => continue,
                Err(error) => return Err(error),
            };
            if !ids.is_empty() {
                let database = database.clone();
                blocking(move || database.run(Access::Write, None, |sql| delete(sql, &ids)))
                    .await?;
            }
        }
        // A row does not say whose tenant it is.
        if let (Some(needle), None) = (
            Subject::new(plan.which.clone(), self)?.needle,
            self.tenant(),
        ) {
            let database = database.clone();
            blocking(move || delete_containing(&*database, &needle)).await?;
        }
        Ok(())
    }
}
