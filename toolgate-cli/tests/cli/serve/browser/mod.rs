//! The dashboard in real Chromium. `.ci/services browser` runs these twice: see [`site`].

mod answering;
mod damage;
mod finding;
mod judging;
mod looks;
mod operating;
mod site;
mod truth;

use toolgate::PendingCall;

/// The selector of something on a call's card.
fn on(call: &PendingCall, part: &str) -> String {
    format!("#q-{} {part}", call.id)
}

const APPROVE: &str = "[value=approved]";
const NOTE: &str = "[name=note]";
