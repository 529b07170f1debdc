//! A page says only what is so.

use std::process::Command;
use std::time::Duration;

use serde_json::json;
use toolgate::record::Timestamp;
use toolgate::testing::{ManualClock, ScriptedModel};

use super::site::Site;
use super::{APPROVE, on};
use crate::serve::shop::{POLICY, agent};
use crate::support::Ran;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium"]
async fn an_answer_shows_at_once_and_at_its_own_time_and_filters_go_by_when_things_happened() {
    let now = Timestamp::now();
    let ago = |hours| now.minus(Duration::from_hours(hours));
    let minute = |hours| ago(hours).to_string()[..16].to_owned();
    let clock = ManualClock::new();
    clock.set(ago(20));
    let site = Site::start(Some(&clock)).await;
    let Site { shop, browser, .. } = &site;
    site.sign_in(site.server.admin()).await;
    shop.refund("jonas", "OLD-1").await;
    let refund = |order| json!({"order": order, "amount": 150});
    let model = ScriptedModel::new()
        .call("issue_refund", refund("A-1"))
        .call("issue_refund", refund("A-2"));
    let agent = agent("support", model).build().unwrap();
    let run = shop.runner.run(&agent, "Refund both.").await.unwrap().id();
    clock.set(ago(17));
    let pending = shop.runner.pending().await.unwrap();
    shop.runner.approve(pending[1].id, "ann").await.unwrap();

    let given = minute(17).replace('T', " ");
    site.go(&format!("/runs/{run}")).await;
    for words in [
        "call_1 (order: A-1, amount: 150) was approved by ann",
        &given,
        "runs only once your program resumes",
    ] {
        browser.sees("#untaken", words).await;
    }
    clock.set(ago(10));
    drop(shop.runner.resume(&agent, run).await.unwrap());
    browser.counts("#untaken li", 0).await;
    let entries = browser.texts("#timeline header").await;
    let approval = entries
        .iter()
        .find(|entry| entry.contains("by ann"))
        .unwrap();
    assert!(approval.contains(&given), "{approval}");

    for (since, until, expected) in [
        (11, 9, vec!["Refund both."]),
        (19, 11, vec![]),
        (21, 9, vec!["Refund both.", "Refund OLD-1."]),
    ] {
        site.go(&format!(
            "/runs?verdict=DEFER&since={}&until={}",
            minute(since),
            minute(until)
        ))
        .await;
        assert_eq!(browser.texts(".gist").await, expected);
    }
    site.close().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium"]
async fn a_run_with_trouble_is_not_green_and_each_result_names_its_call() {
    let site = Site::open().await;
    let Site { shop, browser, .. } = &site;
    let [clean, blocked] = shop.chat().await;
    let caught = shop.false_claim().await;
    site.go("/runs").await;
    assert_eq!(
        browser.texts(".runs .badge.bad").await,
        ["claim caught", "request blocked", "call failed"]
    );
    browser.counts(".runs .badge.good", 1).await;
    for (run, green) in [(clean, 1), (caught, 0), (blocked, 0)] {
        site.go(&format!("/runs/{run}")).await;
        browser.counts("#status .good", green).await;
    }
    browser
        .sees(
            "#timeline",
            "read_review call_2 (url: https://shop.example/reviews/1) returned",
        )
        .await;
    browser
        .sees(
            "#timeline",
            "read_review call_3 (url: https://paste.example/2) failed",
        )
        .await;
    site.close().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium"]
async fn the_tools_page_says_what_the_server_does_and_every_page_tells_of_a_bad_edit() {
    let mut site = Site::open().await;
    site.shop.mischief().await;
    site.kill_server();
    std::fs::remove_file(site.shop.project.path("toolgate.toml")).unwrap();
    let token = site.server.admin().to_owned();
    site.restart_server();
    let Site {
        shop,
        browser,
        server,
        ..
    } = &site;
    let shows = async |words: &str| {
        crate::serve::server::eventually(words, async || {
            site.go("/tools").await;
            browser.texts("main").await[0].contains(words)
        })
        .await;
    };
    let verdict = async || {
        let check = json!({"goal": "x", "tools": ["close_account"], "context": {"arguments": {"customer": "C-1"}}});
        server.post(&token, "/check", &check).await.json()["verdict"].take()
    };
    shows("built-in ones, until there is a").await;

    let limit = "[[rule]]\nname = 'few'\ntools = ['close_account']\nlimit = { max = 3, per = '1h' }\nverdict = 'defer'\nreason = 'Too many.'";
    shop.project
        .write("toolgate.toml", format!("{POLICY}\n{limit}"));
    shows("past 3 calls in 1h, for each actor").await;
    browser.sees(".title", "toolgate.toml").await;
    browser.sees("#tool-close_account", "Too many.").await;
    assert_eq!(
        browser.texts("#tool-close_account .badge").await,
        ["DENY", "DENY"]
    );
    assert_eq!(verdict().await, "DENY");

    shop.project.write(
        "toolgate.toml",
        "default = 'allow'\nrequire_gates = ['stage0']",
    );
    shows("which this server cannot ask").await;
    assert_eq!(browser.texts("#tool-close_account .badge").await[0], "DENY");
    assert_eq!(verdict().await, "DENY");

    site.go("/").await;
    shop.project.write("toolgate.toml", "default = ");
    browser.sees("#policy-edit", "NOT IN FORCE").await;
    shop.project.write(
        "toolgate.toml",
        "[[rule]]\nname = 'slip'\ntools = ['clos_acount']\nverdict = 'allow'",
    );
    browser
        .sees("#policy-edit", "except where it is stricter")
        .await;
    site.close().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium"]
async fn what_has_stopped_does_not_look_alive() {
    let mut site = Site::open().await;
    let cancelled = site.shop.refund("maya", "A-1").await.run_id;
    site.shop.store().cancel(cancelled, "olga").await.unwrap();
    for path in ["/runs".to_owned(), format!("/runs/{cancelled}")] {
        site.go(&path).await;
        site.browser.sees(".badges", "cancelled by olga").await;
    }

    // A session's call, as one over MCP is, runs only when its client sends it again.
    let refund = json!({"order": "A-2", "amount": 150});
    let call = json!({"tool": "issue_refund", "args": refund});
    site.server
        .post(site.server.admin(), "/api/sessions/desk/calls", &call)
        .await
        .has(200, &["DEFER"]);
    let call = site.shop.runner.pending().await.unwrap().remove(0);
    site.go("/").await;
    site.browser.click(&on(&call, APPROVE)).await;
    site.browser
        .sees(".receipt", "Its client must send the call again")
        .await;

    let signal = |name: &str| {
        Ran::of(Command::new("kill").args([name, &site.server.child.id().to_string()])).ok()
    };
    signal("-STOP");
    site.browser.sees("#offline", "does not answer").await;
    signal("-CONT");
    site.browser.counts("#offline[hidden]", 1).await;

    let check = json!({"goal": "x", "tools": ["issue_refund"], "context": {"arguments": {"order": "A", "amount": 5}}});
    let reply = site
        .server
        .post(site.server.admin(), "/check", &check)
        .await
        .json();
    site.kill_server();
    site.restart_server();
    site.go(&format!(
        "/runs/{}",
        &reply["request_id"].as_str().unwrap()[..36]
    ))
    .await;
    site.browser.sees("#status", "interrupted").await;
    site.go("/runs").await;
    site.browser.sees(".badges", "interrupted").await;
    site.close().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium"]
async fn cost_and_the_events_of_a_long_chat_are_shown() {
    let site = Site::open().await;
    let Site { shop, browser, .. } = &site;
    let [first, second] = shop.long_chat().await;
    site.go(&format!("/runs/{first}")).await;
    let cost = async |run| shop.store().read_run(run).await.unwrap().cost().unwrap();
    let mut total = cost(first).await;
    assert_eq!(browser.texts("#cost").await, [total.to_string()]);
    total += cost(second).await;
    for words in [
        "A request to scripted cost 0.0045",
        "call_2 read more of an earlier output",
    ] {
        browser.sees("#timeline", words).await;
    }
    site.go(&format!("/runs/{second}")).await;
    for words in [
        "shortened to fit the 8,000 tokens",
        "while calls waited for a person",
        "Answered, and calls still wait",
    ] {
        browser.sees("#timeline", words).await;
    }
    site.go("/overview").await;
    assert_eq!(browser.texts("#cost h2").await, [format!("Cost: {total}")]);
    site.close().await;
}
