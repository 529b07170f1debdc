//! The running totals behind the limits that a waiting call has met.

use std::time::Duration;

use toolgate_core::policy::{Charge, Intent};

use crate::journal::store::eligibility::{as_judged, definition};
use crate::journal::store::limits::{charged_call, with_storable_key};
use crate::journal::store::sql::{Row, Sql, params};
use crate::journal::{Store, StoreError};
use crate::record::{History, PendingCall, amount_of_float};

/// Where one limit stands. The amounts are exact decimals.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct LimitTotal {
    /// The rule that has the limit.
    pub rule: String,
    /// What other calls have used within the window, as of now.
    pub used: String,
    /// What this call adds.
    pub adds: String,
    /// The two together.
    pub total: String,
    /// The most that the rule lets pass.
    pub max: String,
    /// How far back the total goes.
    pub window: Duration,
}

impl Store {
    /// The total behind each of the `charges` of a waiting call.
    pub(crate) async fn limit_totals(
        &self,
        call: PendingCall,
        charges: impl FnOnce(&Intent, &History) -> Vec<Charge> + Send + 'static,
    ) -> Result<Vec<LimitTotal>, StoreError> {
        self.run_with_settings(move |sql, store, settings| {
            let row = store.run_row(sql, call.run_id)?;
            let tool = definition(sql, store, &call)?;
            let (intent, state) = as_judged(sql, store, settings, &row, &call, &tool)?;
            charges(&intent, &state.history)
                .into_iter()
                .map(|charge| total(sql, store.org(), &intent, with_storable_key(charge)))
                .collect()
        })
        .await
    }
}

fn total(
    sql: &mut dyn Sql,
    org: &str,
    intent: &Intent,
    charge: Charge,
) -> Result<LimitTotal, StoreError> {
    let rows = sql.query(
        "SELECT amount, exact FROM toolgate_charges
         WHERE org = ?1 AND rule = ?2 AND actor = ?3 AND at > ?4 AND call <> ?5 AND tenant = ?6",
        params![
            org,
            &charge.rule,
            &charge.key,
            intent.time().minus(charge.window),
            &charged_call(intent.run_id(), intent.call_id()),
            intent.tenant().unwrap_or_default(),
        ],
    )?;
    let mut total = charge.amount;
    for mut row in rows {
        let rounded = row.real()?;
        // A charge of format version 1 has only the float.
        let amount = row.optional(Row::parsed)?.or(amount_of_float(rounded));
        let amount = amount.ok_or_else(|| StoreError::damaged("a charge is out of range"))?;
        total = total.saturating_add(amount);
    }
    Ok(LimitTotal {
        used: total.saturating_sub(charge.amount).normalize().to_string(),
        adds: charge.amount.normalize().to_string(),
        total: total.normalize().to_string(),
        max: charge.max.normalize().to_string(),
        window: charge.window,
        rule: charge.rule,
    })
}
