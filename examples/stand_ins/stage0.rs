//! A stand-in for Stage0's `POST /check`. Its three rules are the examples' own, not the hosted service's.

use axum::routing::post;
use axum::{Json, Router};
use toolgate::gate::stage0::CheckRequest;
use toolgate::prelude::*;

use super::StandIn;

/// The real Stage0 client, pointed at the stand-in.
pub(crate) async fn client() -> anyhow::Result<Stage0> {
    let server = StandIn::serve(Router::new().route("/check", post(check))).await?;
    Ok(Stage0::new(&server.url, "key-of-the-stand-in")?)
}

async fn check(Json(request): Json<CheckRequest>) -> Json<Value> {
    let needs_approval = request
        .side_effects
        .iter()
        .any(|effect| effect == "requires_approval");
    let approver = request.context.get("approved_by").and_then(Value::as_str);
    let (verdict, risk_score, reason) =
        match (request.side_effects.is_empty(), needs_approval, approver) {
            (true, ..) => (Verdict::Allow, 0, "It only reads.".into()),
            (_, true, Some(approver)) => (Verdict::Allow, 20, format!("Approved by {approver}.")),
            (_, true, None) => (Verdict::Defer, 40, "Nobody has signed this off.".into()),
            _ => (
                Verdict::Deny,
                80,
                format!("No guardrail covers {}.", request.side_effects.join(", ")),
            ),
        };
    let questions =
        (verdict == Verdict::Defer).then_some(["Has the customer sent the goods back?"]);
    Json(json!({
        "verdict": verdict,
        "reason": reason,
        "risk_score": risk_score,
        "clarifying_questions": questions,
        "policy_version": "stand-in",
    }))
}
