//! `toolgate approvals`.

use toolgate::prelude::*;

use crate::shop::{POLICY, Shop, refunding};

#[tokio::test]
async fn an_approval_by_prefix_lets_the_call_run_once() {
    let shop = Shop::open().await;
    let model = refunding(500);
    let run = shop.play(&model).await;
    let listed = shop.cli("approvals list --json").json();
    let [call] = &listed.as_array().unwrap()[..] else {
        panic!("{listed}")
    };
    assert_eq!(
        (&call["run_id"], &call["tool"]),
        (&json!(run), &json!("pay_back"))
    );
    assert_eq!(call["args"], json!({"order": "A-1", "amount": 500}));

    let id = &call["id"].as_str().unwrap()[..6];
    assert!(shop.cli("approvals list").ok().contains(id));
    assert!(
        shop.cli(&format!("approvals show {id}"))
            .ok()
            .contains("That is a lot. (policy, large)")
    );
    assert!(shop.effects().is_empty());

    let answer = shop
        .cli(&format!(
            "approvals approve {id} --by bob --note fine --json"
        ))
        .json()["answer"]
        .take();
    assert_eq!(
        (&answer["by"], &answer["note"]),
        (&json!("bob"), &json!("fine"))
    );
    shop.cli(&format!("approvals reject {id} --by cy"))
        .fails_with("already approved by bob");
    shop.resume(&model, &run).await.unwrap().finished().unwrap();
    assert_eq!(shop.effects(), ["A-1 500"]);
    assert_eq!(shop.cli("approvals list --json").json(), json!([]));
}

#[tokio::test]
async fn a_rejection_and_its_note_reach_the_model() {
    let shop = Shop::open().await;
    let model = refunding(500);
    let run = shop.play(&model).await;
    shop.project
        .run(&[
            "approvals",
            "reject",
            &shop.waiting(),
            "--by",
            "bob",
            "--note",
            "Offer a voucher.",
        ])
        .ok();
    shop.resume(&model, &run).await.unwrap().finished().unwrap();
    assert!(model.tool_results()[1].contains("Offer a voucher."));
    assert!(shop.effects().is_empty());
}

#[tokio::test]
async fn the_approver_is_the_os_user_unless_named() {
    let shop = Shop::open().await;
    shop.refund(500).await;
    let approved = shop.cli(&format!("approvals approve {} --json", shop.waiting()));
    match whoami::username() {
        Ok(user) => assert_eq!(approved.json()["answer"]["by"], user),
        Err(_) => drop(approved.fails_with("--by")),
    }
}

#[tokio::test]
async fn a_policy_can_forbid_approving_ones_own_run() {
    let policy = format!("forbid_self_approval = true\n{POLICY}")
        .parse()
        .unwrap();
    let shop = Shop::with(|runner| runner.policy(policy)).await;
    shop.refund(500).await;
    shop.cli(&format!("approvals approve {} --by Ann", shop.waiting()))
        .fails_with("their own run");
    shop.cli(&format!("approvals approve {} --by bob", shop.waiting()))
        .ok();
}

#[tokio::test]
async fn an_id_must_name_exactly_one_call_of_the_organisation() {
    let shop = Shop::open().await;
    // Of 17 ids, two start with the same hex digit.
    for _ in 0..17 {
        shop.refund(500).await;
    }
    let ids: Vec<_> = shop
        .runner
        .pending()
        .await
        .unwrap()
        .iter()
        .map(|call| call.id.to_string())
        .collect();
    let shared = ids
        .iter()
        .map(|id| &id[..1])
        .find(|start| ids.iter().filter(|id| id.starts_with(start)).count() > 1);
    shop.cli(&format!("approvals approve {}", shared.unwrap()))
        .fails_with("give more of it");
    shop.cli("approvals approve zz")
        .fails_with("no approval has the id");
    shop.cli(&format!("approvals approve {} --org other", ids[0]))
        .fails_with("no approval has the id");
    assert_eq!(shop.runner.pending().await.unwrap().len(), 17);
}

#[tokio::test]
async fn with_vouch_the_same_destination_is_not_asked_about_again() {
    let policy = "default = 'allow'\n[[guard]]\ntools = ['pay_back']\nwhen = '!run.vouches(call.destinations)'\nverdict = 'defer'";
    let pay = |order: &str, amount: u32| json!({"order": order, "amount": amount});
    for (flag, paid) in [("", &["B-2 1"][..]), (" --vouch", &["B-2 1", "B-2 2"])] {
        let shop = Shop::with(|runner| runner.policy(policy.parse().unwrap())).await;
        let model = toolgate::testing::ScriptedModel::new()
            .call("pay_back", pay("B-2", 1))
            .call("pay_back", pay("B-2", 2))
            .call("pay_back", pay("C-3", 3));
        let run = shop.play(&model).await;
        shop.cli(&format!(
            "approvals approve {} --by bob{flag}",
            shop.waiting()
        ))
        .ok();
        assert!(shop.resume(&model, &run).await.unwrap().paused().is_some());
        assert_eq!(shop.effects(), paid);
    }
}
