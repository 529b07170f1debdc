//! Tells an approver how far past a limit a call would go.

use super::{Policy, Review};
use crate::journal::{LimitTotal, Store, StoreError};
use crate::record::PendingCall;

impl Policy {
    /// The running total behind each of its limits that is a reason why `call` waits.
    ///
    /// # Errors
    ///
    /// The store cannot be read, or the call's session does not verify.
    pub async fn limit_totals(
        &self,
        store: &Store,
        call: &PendingCall,
    ) -> Result<Vec<LimitTotal>, StoreError> {
        let rules = self.rules();
        let reasons = call.reasons.iter();
        let mut met: Vec<_> = reasons.filter_map(|reason| reason.rule.clone()).collect();
        met.retain(|name| rules.limit_names().any(|limited| limited == name));
        if met.is_empty() {
            return Ok(Vec::new());
        }
        let totals = store.limit_totals(call.clone(), move |intent, history| {
            let mut charges = Review::new(rules, intent, history).charges(&[]);
            charges.retain(|charge| met.contains(&charge.rule));
            charges
        });
        totals.await
    }
}
