//! What an erased run leaves outside its own rows: the totals of limits, counts, names in the log, and freed pages.

use super::{Erase, Subject};
use crate::journal::StoreError;
use crate::journal::store::sql::{Access, Row, Sql, params};
use crate::journal::store::{Change, RunRow, Store, StoredChange};
use crate::record::Digest;

/// Takes these runs' calls out of the totals of limits, whose keys may be a customer's name.
pub(super) fn erase_charges(store: &Store, rows: &[RunRow]) -> Result<(), StoreError> {
    let erase = |sql: &mut dyn Sql| {
        let mut rule = String::new();
        let next =
            "SELECT rule FROM toolgate_charges WHERE org = ?1 AND rule > ?2 ORDER BY rule LIMIT 1";
        while let Some(mut found) = sql.first(next, params![store.org(), &rule])? {
            rule = found.text()?;
            for row in rows {
                // A call is named `RUN/CALL`, and `0` comes next after `/`.
                let run = row.summary.id;
                sql.execute(
                    "DELETE FROM toolgate_charges WHERE org = ?1 AND rule = ?2 AND call > ?3 AND call < ?4",
                    params![store.org(), &rule, &format!("{run}/"), &format!("{run}0")],
                )?;
            }
        }
        Ok(())
    };
    store.marks.transact(Access::Write, erase)?;
    store.transact(Access::WriteAhead, |sql, _| erase(sql))
}

/// Removes what runs that were pruned earlier have left, records the erasure, and rewrites the files.
///
/// Returns the entries of the log that still have the text.
pub(super) fn erase(store: &Store, subject: &Subject, runs: u64) -> Result<Vec<u64>, StoreError> {
    let kept = store.write_changes(|sql, _| {
        sql.execute(
            "UPDATE toolgate_index_cursor SET revision = revision + 1",
            &[],
        )?;
        for (tenant, key) in erase_by_name(sql, store, subject, "toolgate_charges", "actor")? {
            let own = "DELETE FROM toolgate_charges WHERE org = ?1 AND tenant = ?2 AND actor = ?3";
            let key = Digest::of(key.as_bytes()).to_string();
            store.marks.transact(Access::Write, |sql| {
                sql.execute(own, params![store.org(), &tenant, &key])
            })?;
        }
        // A pruned run no longer has its requests. A count names one of the runs that it is of.
        sql.execute(
            "DELETE FROM toolgate_counts WHERE org = ?1 AND kind = 'blocked' AND EXISTS (
                 SELECT 1 FROM toolgate_runs r
                 WHERE r.org = ?1 AND r.id = toolgate_counts.run_id AND r.tombstone IS NOT NULL AND r.agent = '')",
            params![store.org()],
        )?;
        erase_tenants(sql, store, subject)?;
        if !matches!(subject.which, Erase::Actor(_)) {
            erase_by_name(sql, store, subject, "toolgate_counts", "name")?;
        }
        store.erase_sign_ins(sql, |text| match subject.which {
            Erase::Tenant => true,
            Erase::Containing(_) => subject.covers(text),
            _ => false,
        })?;
        let (authors, kept) = erase_authors(sql, store, subject)?;
        Ok((vec![(sql.now()?, Change::Erased { runs, authors })], kept))
    })?;
    store.marks.rewrite()?;
    store.database.rewrite()?;
    Ok(kept)
}

/// An erased run stays its tenant's, unless the tenant's name is itself to go.
fn erase_tenants(sql: &mut dyn Sql, store: &Store, subject: &Subject) -> Result<(), StoreError> {
    let statement = "SELECT DISTINCT tenant FROM toolgate_runs WHERE org = ?1 AND tenant <> '' AND tenant = COALESCE(?2, tenant)";
    for mut row in sql.query(statement, params![store.org(), store.tenant()])? {
        let tenant = row.text()?;
        let has_text = subject.needle.is_some() && subject.covers(&tenant);
        if has_text || matches!(subject.which, Erase::Tenant) {
            sql.execute(
                "UPDATE toolgate_runs SET tenant = ''
                 WHERE org = ?1 AND tenant = ?2 AND tenant <> '' AND tombstone IS NOT NULL AND agent = ''",
                params![store.org(), &tenant],
            )?;
        }
    }
    Ok(())
}

/// Deletes the rows of a table whose `column` names the subject, and returns the tenant and the name of each.
fn erase_by_name(
    sql: &mut dyn Sql,
    store: &Store,
    subject: &Subject,
    table: &str,
    column: &str,
) -> Result<Vec<(String, String)>, StoreError> {
    let statement = format!(
        "SELECT DISTINCT tenant, {column} FROM {table} WHERE org = ?1 AND tenant = COALESCE(?2, tenant)"
    );
    let read = |mut row: Row| Ok((row.text()?, row.text()?));
    let found = sql.query(&statement, params![store.org(), store.tenant()])?;
    let mut names: Vec<_> = found
        .into_iter()
        .map(read)
        .collect::<Result<_, StoreError>>()?;
    names.retain(|(tenant, name)| match &subject.which {
        Erase::Tenant => true,
        Erase::Session(_) => false,
        Erase::Actor(actor) => tenant == store.tenant().unwrap_or_default() && name == actor,
        Erase::Containing(_) => subject.covers(name) || subject.covers(tenant),
    });
    for (tenant, name) in &names {
        let statement =
            format!("DELETE FROM {table} WHERE org = ?1 AND tenant = ?2 AND {column} = ?3");
        sql.execute(&statement, params![store.org(), tenant, name])?;
    }
    Ok(names)
}

/// Removes who cancelled a run that is now erased, and any author that has the text. Returns the entries whose authors
/// went, and those whose bodies have the text.
fn erase_authors(
    sql: &mut dyn Sql,
    store: &Store,
    subject: &Subject,
) -> Result<(Vec<u64>, Vec<u64>), StoreError> {
    let has_text = |text: &str| {
        store.tenant().is_none()
            && subject
                .needle
                .as_ref()
                .is_some_and(|needle| needle.is_in(text))
    };
    let mut authors = Vec::new();
    let mut kept = Vec::new();
    let mut cancellations = Vec::new();
    StoredChange::for_each(sql, store.org(), 0, |row| {
        kept.extend(has_text(&row.body).then_some(row.seq));
        match (&row.author, row.change()) {
            (Some(author), _) if has_text(author) => authors.push(row.seq),
            (Some(_), Some(Change::RunCancelled(run))) => cancellations.push((row.seq, run)),
            _ => {}
        }
        Ok(())
    })?;
    for (seq, run) in cancellations {
        let is_erased = "SELECT 1 FROM toolgate_runs WHERE org = ?1 AND id = ?2 AND tombstone IS NOT NULL AND agent = ''";
        if sql
            .first(is_erased, params![store.org(), &run.to_string()])?
            .is_some()
        {
            authors.push(seq);
        }
    }
    for seq in &authors {
        sql.execute(
            "UPDATE toolgate_changes SET author = NULL WHERE org = ?1 AND seq = ?2",
            params![store.org(), *seq],
        )?;
    }
    Ok((authors, kept))
}
