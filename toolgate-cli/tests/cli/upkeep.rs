//! `halt`, `store erase`, `store backup`, `store restore`, and the evidence that `audit` gives.

use std::time::Duration;

use serde_json::{Value, json};
use toolgate::Answer;
use toolgate::journal::SigningKey;

use crate::shop::{Shop, refunding};
use crate::support::{Project, Ran};

#[tokio::test]
async fn a_halt_stops_effects_until_it_is_lifted_and_is_on_record() {
    let shop = Shop::open().await;
    let model = refunding(500);
    let run = shop.play(&model).await;
    shop.cli(&format!("approvals approve {} --by bob", shop.waiting()))
        .ok();
    assert!(
        shop.cli("halt --tool pay_bakc")
            .stderr
            .contains("no runner has recorded")
    );
    assert!(
        shop.cli("halt --agent clerk --by ann --reason fraud")
            .ok()
            .contains("ann halted the effects of the agent clerk")
    );
    assert!(
        shop.resume(&model, &run)
            .await
            .unwrap_err()
            .to_string()
            .contains("(fraud)")
    );
    assert!(shop.cli("approvals list").stderr.contains("ann halted"));

    shop.cli("halt --lift --tool pay_back")
        .fails_with("no halt is on exactly");
    assert_eq!(
        shop.cli("halt --list --json").json()["halts"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
    assert!(shop.effects().is_empty());
    assert!(
        shop.cli("halt --lift --by cy")
            .ok()
            .contains("No halt is in force.")
    );
    shop.resume(&model, &run).await.unwrap().finished().unwrap();
    assert_eq!(shop.effects(), ["A-1 500"]);
    let changes = shop.cli("audit changes --since 2020-01-01").ok();
    assert!(
        changes
            .lines()
            .any(|line| line.contains(" cy ") && line.contains("lifted the halt")),
        "{changes}"
    );
}

#[tokio::test]
async fn erasing_says_what_it_will_do_and_needs_a_yes() {
    let shop = Shop::open().await;
    let run = shop.refund(5).await;
    shop.cli("store erase")
        .fails_with("--actor, --session, --tenant or --containing");
    shop.cli("store erase --actor ann")
        .fails_with("This erases 1 run")
        .fails_with("give --yes");
    assert!(shop.cli(&format!("runs show {run}")).ok().contains("A-1"));

    assert!(
        shop.cli("store erase --actor ann --yes --by dpo")
            .ok()
            .contains("Erased 1 run")
    );
    let shown = shop.cli(&format!("runs show {run}")).ok();
    assert!(
        shown.contains("by dpo") && shown.contains("ALLOW pay_back") && !shown.contains("A-1"),
        "{shown}"
    );
    shop.cli("audit verify").ok();
}

#[tokio::test]
async fn a_backup_is_restored_and_its_approval_is_asked_for_again() {
    let shop = Shop::open().await;
    let model = refunding(500);
    let run = shop.play(&model).await;
    shop.cli(&format!("approvals approve {} --by bob", shop.waiting()))
        .ok();
    shop.cli("store backup copy.db").ok();
    shop.cli("store backup copy.db")
        .fails_with("name a new file");
    shop.resume(&model, &run).await.unwrap().finished().unwrap();
    shop.cli("store restore missing.db")
        .fails_with("there is no store at missing.db");

    assert!(
        shop.cli("store restore copy.db")
            .ok()
            .contains("1 unfinished run")
    );
    assert!(
        shop.resume(&model, &run)
            .await
            .unwrap_err()
            .to_string()
            .contains("replaced while it was open")
    );
    let shop = shop.restart().await;
    assert!(shop.resume(&model, &run).await.unwrap().paused().is_some());
    assert!(
        shop.cli(&format!("approvals show {}", shop.waiting()))
            .ok()
            .contains("restored from a backup")
    );
    assert_eq!(shop.effects(), ["A-1 500"]);
    shop.cli("audit verify").ok();
}

/// A shop that has allowed, denied, approved and rejected, with the id of the approved run.
async fn busy_shop() -> (Shop, String) {
    let shop = Shop::open().await;
    shop.refund(5).await;
    shop.play(
        &toolgate::testing::ScriptedModel::new()
            .call("close_shop", "{}")
            .say("No."),
    )
    .await;
    let model = refunding(500);
    let mut run = String::new();
    for answer in [
        Answer::reject("cy").note("A private note."),
        Answer::approve("bob"),
    ] {
        run = shop.play(&model).await;
        shop.runner
            .answer(shop.waiting().parse().unwrap(), answer)
            .await
            .unwrap();
        shop.resume(&model, &run).await.unwrap().finished().unwrap();
    }
    (shop, run)
}

#[tokio::test]
async fn a_bundle_verifies_with_no_store_and_shows_what_was_taken_out() {
    let (shop, run) = busy_shop().await;
    shop.cli("tokens add ann --role viewer").ok();
    let first = shop.cli("runs list --json").json()[3]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    shop.cli("store erase --containing close_shop --yes").ok();
    let exported = shop
        .cli("audit export --since 2020-01-01 --until 9999-01-01 --output all.jsonl --json")
        .json();
    assert_eq!(
        json!([exported["runs"], exported["policies"], exported["tools"]]),
        json!([4, 1, 2])
    );
    assert_eq!(
        shop.cli("audit export --until 2020-01-01 --output none.jsonl --json")
            .json()["runs"],
        0
    );
    let bundle = std::fs::read_to_string(shop.project.path("all.jsonl")).unwrap();
    assert!(
        bundle.contains("That is a lot.")
            && bundle.contains("Refund an order.")
            && bundle.contains("token_added")
    );

    let auditor = Project::new();
    let key = shop.runner.public_key().to_string();
    let verify = |text: &str| {
        auditor.write("bundle.jsonl", text);
        auditor.run(&["audit", "verify", "bundle.jsonl", "--public-key", &key])
    };
    assert!(verify(&bundle).ok().contains("Verified 4 runs"));
    verify(&format!("\u{feff}{}\r\n", bundle.replace('\n', "\r\n\r\n"))).ok();

    let lines: Vec<_> = bundle.lines().collect();
    let start = lines
        .iter()
        .position(|line| line.starts_with("{\"run\"") && line.contains(&first))
        .unwrap();
    let length = 1 + lines[start + 1..]
        .iter()
        .take_while(|line| line.starts_with("{\"at\""))
        .count();
    let without_run = [&lines[..start], &lines[start + length..]]
        .concat()
        .join("\n");
    verify(&without_run).fails_with(&format!(
        "run {first}: it was exported, and has been taken out"
    ));
    verify(&without_run.replace(&format!("\"{first}\","), "")).fails_with("the file as a whole");
    verify(&lines[..lines.len() - 1].join("\n")).fails_with("cut short");
    verify(&bundle.replace("\"by\":\"bob\"", "\"by\":\"eve\""))
        .fails_with(&format!("FAILED run {run}"));
    verify(&bundle.replace("args.amount > 100", "args.amount > 900"))
        .fails_with("the text of the policy");
    verify(&bundle.replacen("\"format\":2", "\"format\":99", 1)).fails_with("upgrade toolgate");
    auditor.write("bundle.jsonl", &bundle);
    let stranger = SigningKey::generate().unwrap().public_key().to_string();
    auditor
        .run(&["audit", "verify", "bundle.jsonl", "--public-key", &stranger])
        .fails_with("not trusted");
}

#[tokio::test]
async fn past_answers_are_listed_and_go_to_a_siem_without_arguments() {
    let (shop, _) = busy_shop().await;
    let listed = shop
        .cli("approvals list --answered --since 2020-01-01")
        .ok();
    assert!(
        listed.contains("rejected") && listed.contains("bob"),
        "{listed}"
    );
    assert_eq!(
        shop.cli("approvals list --answered --since 9999-01-01 --json")
            .json(),
        json!([])
    );
    assert_eq!(
        shop.cli("runs list --since 2020-01-01T10:00:00+02:00 --json")
            .json()
            .as_array()
            .unwrap()
            .len(),
        4
    );

    let events = shop.cli("audit export --format ocsf --since 1h").ok();
    assert!(
        !events.contains("A-1") && !events.contains("private note"),
        "{events}"
    );
    let events = events
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    let told: Vec<_> = events
        .map(|event| {
            format!(
                "{} {}",
                event["disposition_id"],
                event["actor"]["user"]["name"].as_str().unwrap()
            )
        })
        .collect();
    assert_eq!(
        told,
        [
            "1 ann", "1 ann", "2 ann", "1 ann", "14 ann", "25 cy", "1 ann", "14 ann", "8 bob",
            "1 ann"
        ]
    );
}

#[tokio::test]
async fn an_answer_that_no_worker_has_taken_up_is_in_the_evidence() {
    let shop = Shop::open().await;
    shop.refund(500).await;
    shop.cli(&format!("approvals reject {} --by annie", shop.waiting()))
        .ok();
    for format in ["bundle", "ocsf"] {
        let exported = shop
            .cli(&format!("audit export --format {format} --since 1h"))
            .ok();
        assert!(exported.contains("annie"), "{exported}");
    }
}

#[tokio::test]
async fn ocsf_has_only_the_steps_of_a_run_that_fall_in_the_period() {
    let shop = Shop::open().await;
    let model = refunding(500);
    let run = shop.play(&model).await;
    // Times are in milliseconds, and no step may share this one.
    tokio::time::sleep(Duration::from_millis(2)).await;
    let middle = shop.runner.store().now();
    shop.cli(&format!("approvals approve {} --by bob", shop.waiting()))
        .ok();
    shop.resume(&model, &run).await.unwrap().finished().unwrap();

    let export = |period: &str| {
        shop.cli(&format!("audit export --format ocsf {period}"))
            .ok()
    };
    let before = export(&format!("--since 1h --until {middle}"));
    let after = export(&format!("--since {middle}"));
    assert!(
        before.contains("ann") && !before.contains("bob"),
        "{before}"
    );
    assert!(after.contains("bob"), "{after}");
    assert_eq!(before + &after, export("--since 1h"));
}

#[tokio::test]
#[ignore = "needs the ocsf-json-schema package"]
async fn ocsf_events_fit_the_published_schema() {
    let (shop, _) = busy_shop().await;
    let session = shop
        .runner
        .guard()
        .session("chat")
        .tenant("acme")
        .await
        .unwrap();
    drop(session.admit("unlabelled", "{}").await.unwrap());
    shop.cli("audit export --format ocsf --output events.jsonl")
        .ok();
    let python =
        std::env::var("TOOLGATE_TEST_PYTHON").expect("run this test with .ci/services ocsf");
    let mut validate = std::process::Command::new(python);
    validate.arg(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../scripts/validate-ocsf.py"
    ));
    assert_eq!(
        Ran::of(validate.arg(shop.project.path("events.jsonl"))).ok(),
        "11 events are valid\n"
    );
}

#[tokio::test]
async fn a_key_is_retired_from_the_command_line() {
    let (shop, _) = busy_shop().await;
    let old = shop.runner.public_key().to_string();
    let new = "07".repeat(32);
    let with_new_key = |args: &[&str], others: &str| {
        Ran::of(
            shop.project
                .command(args)
                .env("TOOLGATE_SIGNING_KEY", &new)
                .env("TOOLGATE_PUBLIC_KEYS", others),
        )
    };
    with_new_key(&["audit", "verify"], "").fails_with("not trusted");
    assert!(
        with_new_key(&["audit", "retire", &old], &old)
            .ok()
            .contains("sealed 4 runs again")
    );
    with_new_key(&["audit", "verify"], "").ok();
}
