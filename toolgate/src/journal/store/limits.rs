//! Totals over a window of time, shared by every run and process.
//!
//! Nobody signs them, so each machine also books its own calls beside its high-water marks. A call must fit both.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use toolgate_core::policy::{Charge, Intent};

use super::Store;
use super::sql::{Access, Param, Row, Sql, params};
use crate::journal::StoreError;
use crate::record::{CallId, Digest, RunId, Start, Timestamp, amount_of_float, float_of_amount};

/// How long a charge outlives its window, so that a policy edit that widens the window still finds it.
const KEPT_AFTER: Duration = Duration::from_secs(31 * 24 * 3600);
/// Into how many rows the costs of one window are gathered.
const ROWS_PER_WINDOW: u128 = 100;
const MAX_KEY: usize = 512;
/// A sum of floats is off by far less than this share of itself.
const ROUNDING: f64 = 1e-6;

impl Store {
    /// Says which limits a call would exceed. If `book` is set and none stops it, the same transaction adds it to all.
    pub(crate) async fn charge(
        &self,
        intent: &Intent,
        charges: Vec<Charge>,
        book: bool,
    ) -> Result<Vec<bool>, StoreError> {
        let call = ChargedCall {
            org: self.org.clone(),
            tenant: intent.tenant().unwrap_or_default().to_owned(),
            id: charged_call(intent.run_id(), intent.call_id()),
            at: intent.time(),
        };
        let charges: Vec<_> = charges.into_iter().map(with_storable_key).collect();
        self.run_on(Access::WriteAhead, move |sql, store| {
            // Two processes must not both read a total before either has added to it. One order rules out a deadlock.
            let keys: BTreeSet<_> = charges.iter().map(|charge| &charge.key).collect();
            for key in keys {
                sql.lock(&format!("charges {} {} {key}", call.org, call.tenant))?;
            }
            let mut exceeded = call.look_up(sql, &charges)?;
            let is_booked = |exceeded: &[bool]| {
                book && !charges
                    .iter()
                    .zip(exceeded)
                    .any(|(charge, exceeded)| *exceeded && !charge.waived)
            };
            let own_charges: Vec<_> = charges.iter().map(with_hashed_key).collect();
            store.marks.transact(Access::Write, |own| {
                for (exceeded, here) in exceeded.iter_mut().zip(call.look_up(own, &own_charges)?) {
                    *exceeded |= here;
                }
                if is_booked(&exceeded) {
                    call.book(own, &own_charges)?;
                }
                Ok(())
            })?;
            if is_booked(&exceeded) {
                call.book(sql, &charges)?;
            }
            Ok(exceeded)
        })
        .await
    }

    /// Says which totals of cost these charges would take past their limits.
    pub(crate) async fn would_overspend(
        &self,
        run: &Start,
        charges: Vec<Charge>,
        at: Timestamp,
    ) -> Result<Vec<bool>, StoreError> {
        let spender = ChargedCall::spender(self, run, at);
        let charges: Vec<_> = charges.into_iter().map(with_storable_key).collect();
        self.run_on(Access::Read, move |sql, store| {
            let own_charges: Vec<_> = charges.iter().map(with_hashed_key).collect();
            let here = store
                .marks
                .transact(Access::Read, |own| spender.look_up(own, &own_charges))?;
            // A store that keeps no marks has nothing to add.
            let mut exceeded = spender.look_up(sql, &charges)?;
            for (exceeded, here) in exceeded.iter_mut().zip(here) {
                *exceeded |= here;
            }
            Ok(exceeded)
        })
        .await
    }

    /// Adds what a model has cost to these totals, whatever their limits.
    pub(crate) async fn spend(
        &self,
        run: &Start,
        charges: Vec<Charge>,
        at: Timestamp,
    ) -> Result<(), StoreError> {
        let spender = ChargedCall::spender(self, run, at);
        let charges: Vec<_> = charges.into_iter().map(with_storable_key).collect();
        self.run_on(Access::WriteAhead, move |sql, store| {
            sql.lock(&format!("costs {} {}", spender.org, spender.tenant))?;
            for charge in &charges {
                let own_charge = with_hashed_key(charge);
                store
                    .marks
                    .transact(Access::Write, |own| spender.add_cost(own, &own_charge))?;
                spender.add_cost(sql, charge)?;
            }
            Ok(())
        })
        .await
    }

    /// Takes back what a call was booked for under these rules.
    pub(crate) async fn release_charges(
        &self,
        rules: Vec<String>,
        run: RunId,
        call: CallId,
    ) -> Result<(), StoreError> {
        let call = charged_call(run, call);
        self.run_on(Access::WriteAhead, move |sql, store| {
            let release = |sql: &mut dyn Sql| {
                for rule in &rules {
                    let statement =
                        "DELETE FROM toolgate_charges WHERE org = ?1 AND rule = ?2 AND call = ?3";
                    sql.execute(statement, params![store.org(), rule, &call])?;
                }
                Ok(())
            };
            store.marks.transact(Access::Write, release)?;
            release(sql)
        })
        .await
    }
}

struct ChargedCall {
    org: Arc<str>,
    tenant: String,
    id: String,
    at: Timestamp,
}

impl ChargedCall {
    /// Stands for a run's requests to models, which have no ids.
    fn spender(store: &Store, run: &Start, at: Timestamp) -> Self {
        Self {
            org: store.org.clone(),
            tenant: run.tenant.as_deref().unwrap_or_default().to_owned(),
            id: String::new(),
            at,
        }
    }

    /// Adds to the row for this part of the window, so that a total is as quick to read after a million turns as after
    /// a hundred. The whole row then counts from its latest turn.
    fn add_cost(&self, sql: &mut dyn Sql, charge: &Charge) -> Result<(), StoreError> {
        let span = (charge.window.as_millis() / ROWS_PER_WINDOW).max(1);
        let part = u128::from(self.at.millis().unsigned_abs()) / span;
        let whose = Digest::of(self.tenant.as_bytes()).then(charge.key.as_bytes());
        let row = Self {
            org: self.org.clone(),
            tenant: self.tenant.clone(),
            id: format!("{whose}/{part}"),
            at: self.at,
        };
        let statement =
            "SELECT exact FROM toolgate_charges WHERE org = ?1 AND rule = ?2 AND call = ?3";
        let mut charge = charge.clone();
        if let Some(mut booked) =
            sql.first(statement, params![&*self.org, &charge.rule, &row.id])?
        {
            charge.amount = charge.amount.saturating_add(booked.parsed()?);
        }
        row.book(sql, &[charge])
    }

    /// For each charge, whether it would pass its limit.
    fn look_up(&self, sql: &mut dyn Sql, charges: &[Charge]) -> Result<Vec<bool>, StoreError> {
        let mut exceeded = Vec::new();
        for charge in charges {
            let since = self.at.minus(charge.window);
            let window = params![
                &*self.org,
                &charge.rule,
                &charge.key,
                since,
                &self.id,
                &self.tenant
            ];
            exceeded.push(would_exceed(sql, charge, window)?);
        }
        Ok(exceeded)
    }

    fn book(&self, sql: &mut dyn Sql, charges: &[Charge]) -> Result<(), StoreError> {
        for charge in charges.iter().filter(|charge| !charge.is_look_up) {
            let kept_since = self.at.minus(charge.window.saturating_add(KEPT_AFTER));
            sql.execute(
                "DELETE FROM toolgate_charges WHERE org = ?1 AND rule = ?2 AND actor = ?3 AND at <= ?4 AND tenant = ?5",
                params![&*self.org, &charge.rule, &charge.key, kept_since, &self.tenant],
            )?;
            let amount = float_of_amount(charge.amount);
            let exact = charge.amount.to_string();
            // An edit may have changed the key, so that is written again too.
            sql.execute(
                "INSERT INTO toolgate_charges (org, rule, actor, call, at, amount, exact, tenant)
                 VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)
                 ON CONFLICT (org, rule, call) DO UPDATE SET actor = ?3, at = ?5, amount = ?6, exact = ?7",
                params![&*self.org, &charge.rule, &charge.key, &self.id, self.at, amount, &exact, &self.tenant],
            )?;
        }
        Ok(())
    }
}

/// The model may have chosen the key, and a database cannot index just any text.
pub(super) fn with_storable_key(charge: Charge) -> Charge {
    if charge.key.len() > MAX_KEY || charge.key.contains('\0') {
        return with_hashed_key(&charge);
    }
    charge
}

fn with_hashed_key(charge: &Charge) -> Charge {
    Charge {
        key: Digest::of(charge.key.as_bytes()).to_string(),
        ..charge.clone()
    }
}

pub(super) fn charged_call(run: RunId, call: CallId) -> String {
    format!("{run}/{call}")
}

/// The database adds up floats. Only a total that comes too near the limit to tell is added up again, as decimals.
fn would_exceed(
    sql: &mut dyn Sql,
    charge: &Charge,
    window: &[Param<'_>],
) -> Result<bool, StoreError> {
    // A call that is judged again does not count against itself. It stays booked, since it may have run.
    const BOOKED: &str = "FROM toolgate_charges WHERE org = ?1 AND rule = ?2 AND actor = ?3 AND at > ?4 AND call <> ?5 AND tenant = ?6";

    let used = sql.first(
        &format!("SELECT COALESCE(SUM(amount), 0.0) {BOOKED}"),
        window,
    )?;
    let estimate = used.map_or(Ok(0.0), |mut row| row.real())? + float_of_amount(charge.amount);
    let max = float_of_amount(charge.max);
    if (estimate - max).abs() > max * ROUNDING {
        return Ok(estimate > max);
    }

    let mut total = charge.amount;
    for mut row in sql.query(&format!("SELECT amount, exact {BOOKED}"), window)? {
        let rounded = row.real()?;
        // A charge of format version 1 has only the float.
        let amount = row
            .optional(Row::parsed)?
            .or_else(|| amount_of_float(rounded));
        match amount.and_then(|amount| total.checked_add(amount)) {
            Some(sum) => total = sum,
            None => return Ok(true),
        }
    }
    Ok(total > charge.max)
}
