//! `toolgate runs` and `toolgate tools`.

use toolgate::prelude::*;
use toolgate::testing::ScriptedModel;

use crate::shop::{Shop, refunding};

#[tokio::test]
async fn runs_are_listed_newest_first_filtered_and_paged() {
    let shop = Shop::open().await;
    let finished = shop.refund(5).await;
    let paused = shop.refund(500).await;
    let ids = |options: &str| -> Vec<String> {
        let runs = shop
            .cli(format!("runs list --json {options}").trim())
            .json();
        runs.as_array()
            .unwrap()
            .iter()
            .map(|run| run["id"].as_str().unwrap().to_owned())
            .collect()
    };
    assert_eq!(ids(""), [&*paused, &finished]);
    assert_eq!(
        ids("--status PAUSED --actor ann --agent clerk --since 1h"),
        [&*paused]
    );
    assert_eq!(ids(&format!("--before {}", &paused[..8])), [&*finished]);
    assert!(ids("--actor bob").is_empty() && ids("--org other").is_empty());
    assert!(
        shop.cli("runs list --limit 1")
            .stderr
            .contains("There are more")
    );
}

#[tokio::test]
async fn a_run_is_shown_with_its_decisions_and_seal() {
    let shop = Shop::open().await;
    let run = shop.refund(500).await;
    let shown = shop.cli(&format!("runs show {}", &run[..8])).ok();
    for words in [
        &run,
        "seal    verified",
        "pay_back DEFER [policy, large] That is a lot.",
        "\"total\":120",
    ] {
        assert!(shown.contains(words), "no {words:?} in {shown}");
    }
    let shown = shop.cli(&format!("runs show {run} --json")).json();
    assert_eq!(
        (&shown["status"], &shown["verified"]),
        (&json!("paused"), &json!(true))
    );
    assert_eq!(shown["events"], shown["entries"].as_array().unwrap().len());
}

#[tokio::test]
async fn an_unknown_outcome_is_resolved_by_the_id_of_its_run_or_question() {
    for (flag, told) in [
        ("--happened", "it took effect"),
        ("--did-not-happen", "it took no effect"),
    ] {
        let shop = Shop::open().await;
        let model = ScriptedModel::new().call("ship", json!({})).say("Done.");
        let run = shop.play(&model).await;
        assert_eq!(shop.cli(&format!("runs resolve {run}")).code, Some(2));
        shop.cli(&format!("approvals approve {} --by bob", shop.waiting()))
            .fails_with("runs resolve");
        let id = if flag == "--happened" {
            run.clone()
        } else {
            shop.waiting()
        };
        shop.cli(&format!("runs resolve {} {flag} --by bob", &id[..8]))
            .ok();
        shop.resume(&model, &run).await.unwrap().finished().unwrap();
        assert!(model.tool_results()[0].contains(told));
        shop.cli(&format!("runs resolve {run} {flag} --by bob"))
            .fails_with("no unknown outcome");
    }
}

#[tokio::test]
async fn a_cancelled_run_starts_no_effect() {
    let shop = Shop::open().await;
    let model = refunding(500);
    let run = shop.play(&model).await;
    let question = shop.waiting();
    assert_eq!(
        shop.cli(&format!("runs cancel {} --by bob --json", &run[..8]))
            .json()["status"],
        "cancelled"
    );
    shop.cli(&format!("approvals approve {question} --by bob"))
        .fails_with("cancelled");
    assert!(shop.resume(&model, &run).await.is_err());
    assert!(shop.effects().is_empty());
    shop.cli(&format!("runs cancel {} --by bob", shop.refund(5).await))
        .fails_with("finished already");
}

#[tokio::test]
async fn tools_are_printed_as_runners_recorded_them() {
    let shop = Shop::open().await;
    shop.refund(5).await;
    let tools = shop.cli("tools --json").json();
    let tool = tools
        .as_array()
        .unwrap()
        .iter()
        .find(|tool| tool["name"] == "pay_back")
        .unwrap();
    assert_eq!(
        (&tool["side_effects"], &tool["destinations"]),
        (&json!(["payment"]), &json!(["order"]))
    );
    assert_eq!(tool["description"], "Refund an order.");
    assert_eq!(tool["parameters"]["properties"]["amount"]["type"], "number");
    assert!(
        shop.cli("tools")
            .ok()
            .contains("close_shop  data_deletion  Close the shop.")
    );
}

#[tokio::test]
async fn no_control_character_from_a_model_reaches_the_terminal() {
    const TEXT: &str = "é\x1b[2J\u{9b}0m\r\nFORGED\u{202e}\x7f\u{e0041}";
    let shop = Shop::open().await;
    let model = ScriptedModel::new()
        .call(TEXT, TEXT)
        .call("find_order", json!({"order": TEXT}))
        .call("pay_back", json!({"order": TEXT, "amount": 500}));
    let run = shop.play(&model).await;
    let id = shop.waiting();
    assert_eq!(
        shop.cli("approvals list --json").json()[0]["args"]["order"],
        TEXT
    );

    let claim = json!({"action_name": "find_order", "json_path": "$.order", "claimed_value": format!("{TEXT}!")});
    shop.project.write(
        "claims.json",
        json!({"run_id": run, "claims": [claim]}).to_string(),
    );
    shop.project
        .write("bad.json", json!({"claims": [{TEXT: 1}]}).to_string());
    shop.project.write("toolgate.toml", "");
    let by_id = [
        format!("runs show {run}"),
        format!("approvals show {id}"),
        format!("approvals reject {id} --by b"),
    ];
    let plain = [
        "approvals list",
        "claims evaluate claims.json",
        "claims evaluate bad.json",
        "policy replay",
    ];
    for line in plain.into_iter().chain(by_id.iter().map(String::as_str)) {
        for ran in [shop.cli(line), shop.cli(&format!("{line} --json"))] {
            let all = ran.stdout + &ran.stderr;
            assert!(
                all.contains("FORGED") || all.contains("already rejected"),
                "{line}: {all:?}"
            );
            assert!(
                all.chars().all(|c| matches!(c, '\n' | ' '..='~' | 'é')),
                "{line}: {all:?}"
            );
            assert!(!all.contains("\nFORGED"), "{line}: {all:?}");
        }
    }
}
