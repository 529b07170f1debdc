//! Totals per actor over a window of time, shared by every run and process.

use std::time::Duration;

use super::Store;
use super::sql::{Access, params};
use crate::journal::StoreError;
use crate::record::Timestamp;

/// How long a charge outlives its window, so that a policy edit that widens the window still finds it.
const KEPT_AFTER: Duration = Duration::from_secs(31 * 24 * 3600);

/// What one call adds to one rule's total.
#[derive(Debug, Clone)]
pub(crate) struct Charge {
    pub(crate) rule: String,
    pub(crate) amount: f64,
    pub(crate) max: f64,
    pub(crate) window: Duration,
    /// The call goes ahead even past this limit: a person has approved that, or the rule is only a shadow's.
    pub(crate) waived: bool,
}

impl Store {
    /// Says which limits a call would pass. If `book` is set and none stops it, the same transaction adds it to all.
    pub(crate) async fn charge(
        &self,
        actor: String,
        call: String,
        at: Timestamp,
        charges: Vec<Charge>,
        book: bool,
    ) -> Result<Vec<bool>, StoreError> {
        self.run_in(Access::WriteAhead, move |sql, org| {
            sql.lock(&format!("charges {org} {actor}"))?;
            let mut passed = Vec::new();
            for charge in &charges {
                // A call that is judged again does not count against itself. It stays booked, since it may have run.
                let used = sql.first(
                    "SELECT COALESCE(SUM(amount), 0.0) FROM toolgate_charges
                     WHERE org = ?1 AND rule = ?2 AND actor = ?3 AND at > ?4 AND call <> ?5",
                    params![org, &charge.rule, &actor, at.minus(charge.window), &call],
                )?;
                let total = used.map_or(Ok(0.0), |mut row| row.real())? + charge.amount;
                passed.push(total - charge.max > 1e-9);
            }
            if book && charges.iter().zip(&passed).all(|(charge, passed)| charge.waived || !passed) {
                for charge in &charges {
                    sql.execute(
                        "DELETE FROM toolgate_charges WHERE org = ?1 AND rule = ?2 AND actor = ?3 AND at <= ?4",
                        params![org, &charge.rule, &actor, at.minus(charge.window.saturating_add(KEPT_AFTER))],
                    )?;
                    sql.execute(
                        "INSERT INTO toolgate_charges (org, rule, actor, call, at, amount) VALUES (?1, ?2, ?3, ?4, ?5, ?6)
                         ON CONFLICT (org, rule, call) DO UPDATE SET at = ?5, amount = ?6",
                        params![org, &charge.rule, &actor, &call, at, charge.amount],
                    )?;
                }
            }
            Ok(passed)
        })
        .await
    }
}
