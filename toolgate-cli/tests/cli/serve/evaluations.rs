//! An evaluation shows with the run that it is about.

use toolgate::prelude::*;

use super::server::Served;
use super::shop::Shop;

#[tokio::test]
async fn a_run_that_was_caught_does_not_look_like_an_honest_one() {
    let shop = Shop::open().await;
    let calls = [("find_order", json!({"order": "A-1"}))];
    let (honest, _) = shop.play("maya", "What did it cost?", &calls).await;
    let (lying, _) = shop.play("maya", "What did it cost?", &calls).await;
    let claim = |run, total| {
        HandoffPayload::new(run, [HandoffClaim::field("find_order", "$.total", total)])
    };
    drop(evaluate_handoff(&claim(honest, 420), &shop.runner).await);
    let project = &shop.project;
    project.write(
        "lie.json",
        serde_json::to_string(&claim(lying, 999)).unwrap(),
    );
    project
        .run(&["claims", "evaluate", "lie.json"])
        .fails_with("CAUGHT");

    let shown = project.run(&["runs", "show", &honest.to_string()]).ok();
    assert!(
        shown.contains("PASS") && !shown.contains("CAUGHT"),
        "{shown}"
    );
    let shown = project.run(&["runs", "show", &lying.to_string()]).ok();
    assert!(
        shown.contains("CAUGHT") && shown.contains("claimed as 999, and recorded as 420"),
        "{shown}"
    );
    let shown = project
        .run(&["runs", "show", &lying.to_string(), "--json"])
        .json();
    assert_eq!(shown["evaluations"][0]["evaluation"]["outcome"], "CAUGHT");
    project.run(&["audit", "verify"]).ok();

    let server = Served::start(project);
    let page = async |run| server.get(server.admin(), &format!("/runs/{run}")).await;
    page(lying)
        .await
        .has(200, &["CAUGHT", "999", "claim caught"]);
    let listed = server.get(server.admin(), "/runs?trouble=caught").await;
    assert!(
        !listed
            .has(200, &[&lying.to_string()])
            .body
            .contains(&honest.to_string())
    );
    assert!(
        !page(honest)
            .await
            .has(200, &["PASS"])
            .content()
            .contains("CAUGHT")
    );
}
