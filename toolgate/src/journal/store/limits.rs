//! Totals per actor over a window of time, shared by every run and process.

use std::time::Duration;

use toolgate_core::policy::Charge;

use super::Store;
use super::sql::{Access, Param, Row, Sql, params};
use crate::journal::StoreError;
use crate::record::{CallId, RunId, Timestamp, amount_of_float, float_of_amount};

/// How long a charge outlives its window, so that a policy edit that widens the window still finds it.
const KEPT_AFTER: Duration = Duration::from_secs(31 * 24 * 3600);
/// A sum of floats is off by far less than this share of itself.
const ROUNDING: f64 = 1e-6;

impl Store {
    /// Says which limits a call would exceed. If `book` is set and none stops it, the same transaction adds it to all.
    pub(crate) async fn charge(
        &self,
        actor: String,
        run: RunId,
        call: CallId,
        at: Timestamp,
        charges: Vec<Charge>,
        book: bool,
    ) -> Result<Vec<bool>, StoreError> {
        let call = charged_call(run, call);
        self.run_in(Access::WriteAhead, move |sql, org| {
            // Two processes must not both read a total before either has added to it.
            sql.lock(&format!("charges {org} {actor}"))?;
            let mut exceeded = Vec::new();
            for charge in &charges {
                let window = params![org, &charge.rule, &actor, at.minus(charge.window), &call];
                exceeded.push(would_exceed(sql, charge, window)?);
            }
            let is_stopped = charges.iter().zip(&exceeded).any(|(charge, exceeded)| *exceeded && !charge.waived);
            if !book || is_stopped {
                return Ok(exceeded);
            }
            for charge in charges.iter().filter(|charge| !charge.is_look_up) {
                let kept_since = at.minus(charge.window.saturating_add(KEPT_AFTER));
                sql.execute(
                    "DELETE FROM toolgate_charges WHERE org = ?1 AND rule = ?2 AND actor = ?3 AND at <= ?4",
                    params![org, &charge.rule, &actor, kept_since],
                )?;
                let exact = charge.amount.to_string();
                sql.execute(
                    "INSERT INTO toolgate_charges (org, rule, actor, call, at, amount, exact)
                     VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)
                     ON CONFLICT (org, rule, call) DO UPDATE SET at = ?5, amount = ?6, exact = ?7",
                    params![org, &charge.rule, &actor, &call, at, float_of_amount(charge.amount), &exact],
                )?;
            }
            Ok(exceeded)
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
        self.run_in(Access::WriteAhead, move |sql, org| {
            for rule in &rules {
                let statement =
                    "DELETE FROM toolgate_charges WHERE org = ?1 AND rule = ?2 AND call = ?3";
                sql.execute(statement, params![org, rule, &call])?;
            }
            Ok(())
        })
        .await
    }
}

fn charged_call(run: RunId, call: CallId) -> String {
    format!("{run}/{call}")
}

/// The database adds up floats. Only a total that comes too near the limit to tell is added up again, as decimals.
fn would_exceed(
    sql: &mut dyn Sql,
    charge: &Charge,
    window: &[Param<'_>],
) -> Result<bool, StoreError> {
    // A call that is judged again does not count against itself. It stays booked, since it may have run.
    const BOOKED: &str = "FROM toolgate_charges WHERE org = ?1 AND rule = ?2 AND actor = ?3 AND at > ?4 AND call <> ?5";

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
