//! A loop of one's own asks a session.

use toolgate::{Admission, Guard, Permit, Store};

use super::{Bodies, Call, INPUT, Outcome, is_about_an_outcome, policy, refusal, specs};

pub(super) async fn play(calls: &[Call], bodies: &Bodies) -> Vec<Outcome> {
    let builder = Guard::builder()
        .policy(policy().parse().unwrap())
        .store(Store::memory().unwrap());
    let guard = builder.build().await.unwrap();
    let session = guard.session("chat").tools(specs()).await.unwrap();
    session.input(INPUT).await.unwrap();

    let mut outcomes = Vec::new();
    for call in calls {
        let mut success = Outcome::Ran;
        outcomes.push(loop {
            match session.admit(call.tool, &call.args).await.unwrap() {
                Admission::Permitted(permit) => {
                    break run(call, permit, bodies).await.unwrap_or(success);
                }
                Admission::Denied(denial) => break refusal(&denial.message),
                Admission::Waiting(pending) if is_about_an_outcome(&pending) => {
                    break Outcome::Held;
                }
                Admission::Waiting(pending) => {
                    guard.approve(pending.id, "ann").await.unwrap();
                    success = Outcome::Approved;
                }
            }
        });
    }
    outcomes
}

async fn run(call: &Call, permit: Permit, bodies: &Bodies) -> Option<Outcome> {
    bodies.note(call.tool);
    if call.is_lost() {
        permit.unknown("no answer").await.unwrap();
        return Some(Outcome::Unknown);
    }
    permit.finish("done").await.unwrap();
    None
}
