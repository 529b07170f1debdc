//! Search, filters, keys and the links between pages.

use serde_json::json;
use toolgate::testing::ScriptedModel;

use super::site::Site;
use super::{APPROVE, on};
use crate::serve::shop::agent;

const ENTER: &str = "\u{e007}";
const ESCAPE: &str = "\u{e00c}";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium"]
async fn the_inbox_is_searched_listed_paged_and_answered_by_keys() {
    let site = Site::open().await;
    let Site { shop, browser, .. } = &site;
    let mut calls = Vec::new();
    for order in 0..30 {
        calls.push(
            shop.refund(["maya", "jonas"][order % 2], &format!("ORD-{order:02}"))
                .await,
        );
    }
    site.go("/").await;
    browser.click("[rel=next]").await;
    browser.counts(".question", 5).await;
    browser.click("[rel=prev]").await;
    browser.counts(".question", 25).await;

    browser.keys(&format!("/ord-2 JONAS{ENTER}")).await;
    browser.sees("#summary", "The search finds 5").await;
    browser.click(".switch a:last-child").await;
    browser.counts(".calls tbody tr", 5).await;
    browser.counts(APPROVE, 0).await;
    browser.click(&on(&calls[23], "a")).await;
    browser.sees(".arguments", "ORD-23").await;
    assert_eq!(
        browser.eval("location.pathname").await,
        format!("/approvals/{}", calls[23].id)
    );

    browser.click(&on(&calls[23], "small a")).await;
    browser.click("#waits > a").await;
    browser.counts(".question", 1).await;
    browser.sees(".arguments", "ORD-23").await;

    site.go("/?actor=maya&kind=approval").await;
    browser.counts(".question", 15).await;
    browser.aim(&on(&calls[2], APPROVE)).await;
    browser.keys(&format!("jjjknall right{ESCAPE}a")).await;
    browser.counts("[aria-busy], .receipt", 0).await;
    browser.keys(&ENTER.repeat(3)).await;
    browser.sees(&on(&calls[2], ".receipt"), "all right").await;
    assert_eq!(shop.runner.pending().await.unwrap().len(), 29);
    browser.keys("?").await;
    browser.counts("#shortcuts:popover-open", 1).await;
    site.close().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium"]
async fn links_lead_from_the_overview_to_a_failure_and_along_a_session() {
    let site = Site::open().await;
    let Site { shop, browser, .. } = &site;
    let [first, second] = shop.chat().await;
    shop.mischief().await;
    site.go("/overview?span=week").await;
    let links = "[...document.querySelectorAll('main a[href^=\"/runs?\"]')].map(link => link.search.includes('since='))";
    assert_eq!(browser.eval(links).await, json!(vec![true; 7]));
    browser.click(".totals a:last-child").await;
    browser.counts(".gist", 2).await;
    site.go("/overview").await;
    browser.click(".ranking a[href*='example%2F2']").await;
    browser.counts(".gist", 1).await;
    browser.click(".gist").await;

    browser.click("#first-failure").await;
    browser
        .sees(
            "li.nested-1:target",
            "blocked GET https://paste.example/2 by read_review call_3",
        )
        .await;
    browser
        .sees("li:target", "In the sub-agent of researcher call_1")
        .await;
    for (rel, run) in [("prev", first), ("next", second)] {
        browser.click(&format!("#session [rel={rel}]")).await;
        browser.sees(".title", &run.to_string()).await;
    }
    browser.click("#session a").await;
    browser.counts(".gist", 2).await;
    site.close().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium"]
async fn a_live_page_follows_its_run_past_a_page_of_events() {
    let site = Site::open().await;
    let Site { shop, browser, .. } = &site;
    let reads = (0..150).map(|order| ("find_order", json!({"order": format!("A-{order}")})));
    let model = ScriptedModel::new()
        .call("issue_refund", json!({"order": "A-1", "amount": 150}))
        .calls(reads)
        .say("All read.");
    let agent = agent("support", model).max_tool_calls(200).build().unwrap();
    let run = shop
        .runner
        .run(&agent, "Refund A-1, then read them all.")
        .await
        .unwrap()
        .id();
    site.go(&format!("/runs/{run}")).await;
    let pending = shop.runner.pending().await.unwrap();
    shop.runner.approve(pending[0].id, "ann").await.unwrap();
    shop.runner
        .resume(&agent, run)
        .await
        .unwrap()
        .finished()
        .unwrap();

    browser.sees("#timeline > li:last-child", "Finished").await;
    let entries = browser.texts("#timeline header").await;
    assert!(entries.len() > 450);
    assert_eq!(
        entries
            .iter()
            .filter(|entry| entry.contains(") returned"))
            .count(),
        151
    );
    site.close().await;
}
