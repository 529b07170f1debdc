//! Another program asks `toolgate serve`, which knows its tools by the policy's tables.

use serde_json::json;

use super::{Bodies, Call, INPUT, LABELS, Outcome, PRIVATE_TOOL, READERS, policy, refusal};
use crate::serve::server::Served;
use crate::support::Project;

pub(super) async fn play(calls: &[Call], bodies: &Bodies) -> Vec<Outcome> {
    let tables = LABELS.map(|(name, side_effects, destinations)| {
        let readers = if name == PRIVATE_TOOL {
            &READERS[..]
        } else {
            &[]
        };
        format!(
            "[tools.{name}]\nside_effects = {side_effects:?}\ndestinations = {destinations:?}\n\
             readers = {readers:?}\narguments = ['order', 'amount', 'cc']\n"
        )
    });
    let project = Project::new();
    project.write("toolgate.toml", policy() + &tables.concat());
    let server = Served::start(&project);
    let post = async |path: &str, body| {
        server
            .post(server.admin(), path, &body)
            .await
            .has(200, &[])
            .json()
    };
    post("/api/sessions/chat/input", json!({"text": INPUT})).await;

    let mut outcomes = Vec::new();
    for call in calls {
        let mut success = Outcome::Ran;
        outcomes.push(loop {
            let decided = post(
                "/api/sessions/chat/calls",
                json!({"tool": call.tool, "args": call.args}),
            )
            .await;
            let text = |field: &str| decided[field].as_str().unwrap();
            match text("verdict") {
                "ALLOW" => {
                    bodies.note(call.tool);
                    let result = if call.is_lost() {
                        json!({"unknown": "no answer"})
                    } else {
                        json!({"output": "done"})
                    };
                    post(
                        &format!("/api/sessions/chat/calls/{}/result", text("call")),
                        result,
                    )
                    .await;
                    break if call.is_lost() {
                        Outcome::Unknown
                    } else {
                        success
                    };
                }
                "DENY" => break refusal(text("reason")),
                _ if text("reason").starts_with("The outcome is unknown") => break Outcome::Held,
                _ => {
                    post(
                        &format!("/api/approvals/{}", text("approval")),
                        json!({"choice": "approved"}),
                    )
                    .await;
                    success = Outcome::Approved;
                }
            }
        });
    }
    outcomes
}
