//! Looks up a call's limits in the store, and books it against them.

use toolgate_core::policy::{Charge, Intent, Review};

use crate::journal::Store;
use crate::record::{Fault, Reason, Verdict};

/// Looks up the limits of a policy and of its waiting edit, in one transaction.
///
/// The call is booked if all else gave it ALLOW, and no limit stops it for a reason that was not `approved`.
pub(crate) async fn apply_limits(
    reviews: &mut [Review],
    store: &Store,
    intent: &Intent,
    so_far: Verdict,
    approved: &[Reason],
) {
    let Some((in_force, edits)) = reviews.split_first() else {
        return;
    };
    let mut charges = in_force.charges(approved);
    for mut charge in edits.iter().flat_map(|edit| edit.charges(approved)) {
        // An edit must not overwrite what the rule in force books under the same name.
        charge.is_look_up = in_force
            .rules()
            .limit_names()
            .any(|name| *name == charge.rule);
        charges.push(charge);
    }
    look_up(reviews, store, intent, so_far, charges).await;
}

/// The same for a shadow policy. It keeps totals of its own, in which every call that really ran counts.
pub(crate) async fn apply_shadow_limits(
    reviews: &mut [Review],
    store: &Store,
    intent: &Intent,
    verdict: Verdict,
) {
    let of_shadow = |charge: Charge| Charge {
        rule: format!("shadow:{}", charge.rule),
        waived: true,
        ..charge
    };
    let charges = reviews
        .iter()
        .flat_map(|review| review.charges(&[]))
        .map(of_shadow)
        .collect();
    look_up(reviews, store, intent, verdict, charges).await;
}

async fn look_up(
    reviews: &mut [Review],
    store: &Store,
    intent: &Intent,
    verdict: Verdict,
    charges: Vec<Charge>,
) {
    let book = verdict == Verdict::Allow;
    match store.charge(intent, charges, book).await {
        Ok(passed) => {
            let mut passed = passed.into_iter();
            for review in reviews {
                review.match_limits(&mut passed);
            }
        }
        Err(error) => {
            for review in reviews {
                review.fail(Fault::new(format_args!(
                    "a limit could not be looked up: {error}"
                )));
            }
        }
    }
}
