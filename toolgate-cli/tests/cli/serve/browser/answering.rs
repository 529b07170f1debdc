//! An answer goes to the call that was read, and nothing that was typed is lost.

use std::time::Duration;

use serde_json::json;
use toolgate::journal::{HaltScope, Role};

use super::site::Site;
use super::{APPROVE, NOTE, on};
use crate::serve::server::{Got, client};
use crate::serve::shop::SCRIPT_TAG;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium"]
async fn an_approver_follows_the_link_approves_and_sees_the_run_finish() {
    let site = Site::start(None).await;
    let Site {
        shop,
        browser,
        server,
        ..
    } = &site;
    let link = server.greeting["sign_in"].as_str().unwrap();
    Got::of(client().get(link)).await.has(200, &[]);
    site.go(link.strip_prefix(&server.url).unwrap()).await;
    browser.click("[name=code]").await;
    browser.sees("main", "All clear").await;

    // Calls come and go without a reload, and without disturbing a note.
    let (call, agent) = shop.large_refund().await;
    browser.write(&on(&call, NOTE), "Saw the photo.").await;
    let other = shop.refund("jonas", "B-2").await;
    browser.write(&on(&other, NOTE), "Half a thought").await;
    shop.runner.reject(other.id, "bob", "No.").await.unwrap();
    browser
        .sees(&on(&other, ".receipt"), "rejected by bob")
        .await;
    browser
        .sees(&on(&other, ".told"), "not recorded: Half a thought")
        .await;
    browser.counts(&on(&other, "button"), 0).await;

    browser.click(&on(&call, APPROVE)).await;
    browser
        .sees(
            &on(&call, ".receipt"),
            "issue_refund (order: A-1042, amount: 420.0) was approved by admin",
        )
        .await;
    browser.click(&on(&call, "a.follow")).await;
    browser.sees("#status", "paused").await;
    shop.runner
        .resume(&agent, call.run_id)
        .await
        .unwrap()
        .finished()
        .unwrap();
    browser.sees("#status", "finished").await;
    for words in [
        "Saw the photo.",
        "refunded 420 for A-1042",
        "That is done.",
        SCRIPT_TAG,
    ] {
        browser.sees("#timeline", words).await;
    }
    browser.sees("#seal", "verifies").await;
    assert_eq!(shop.paid(), [420.0]);
    let intruders = "[document.title, document.querySelectorAll('main script, main img').length]";
    assert_eq!(browser.eval(intruders).await, json!(["Runs · toolgate", 0]));

    // Even a script that got into the page would not run.
    let planted = "(document.body.appendChild(Object.assign(document.createElement('div'), \
                   {innerHTML: '<b onclick=\"window.ran = true\"></b>'})).firstChild.click(), window.ran === true)";
    assert_eq!(browser.eval(planted).await, false);
    site.close().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium"]
async fn a_double_press_answers_one_call() {
    let site = Site::open().await;
    let Site { shop, browser, .. } = &site;
    let mut calls = Vec::new();
    for order in 0..12 {
        calls.push(shop.refund("maya", &format!("A-{order}")).await);
    }
    site.go("/").await;
    for (done, call) in calls[..10].iter().enumerate() {
        let point = browser.aim(&on(call, APPROVE)).await;
        browser.press(point).await;
        // The gap between the two presses, from none to longer than a form rests.
        tokio::time::sleep(Duration::from_millis(10 * (done * done) as u64)).await;
        browser.press(point).await;
        browser
            .sees(&on(call, ".receipt"), "approved by admin")
            .await;
        browser.counts("[aria-busy]", 0).await;
        browser.counts(&on(call, "footer :is(a, button)"), 0).await;
        assert_eq!(shop.runner.pending().await.unwrap(), calls[done + 1..]);
    }
    site.close().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium"]
async fn a_press_that_began_before_a_card_moved_does_not_count() {
    let site = Site::open().await;
    let Site { shop, browser, .. } = &site;
    let call = shop.refund("maya", "A-1").await;
    browser.emulate((1400, 900), "light").await;
    site.go("/").await;
    let approve = on(&call, APPROVE);
    browser
        .eval("addEventListener('click', (event) => (window.pressed = event.target.value))")
        .await;

    let before = browser.aim(&approve).await;
    browser.mouse("mousePressed", before).await;
    shop.store()
        .halt(HaltScope::everything(), None)
        .await
        .unwrap();
    browser.sees("#alerts", "Halted").await;
    let after = browser.aim(&approve).await;
    assert_ne!(before, after);
    browser.mouse("mouseReleased", after).await;
    browser.waits_for("window.pressed == 'approved'").await;
    browser.aim(&approve).await;
    browser.counts("[aria-busy], .receipt", 0).await;
    assert_eq!(shop.runner.pending().await.unwrap().len(), 1);

    browser.click(&approve).await;
    browser.sees(".receipt", "approved").await;
    site.close().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium"]
async fn notes_and_the_page_outlast_an_answer_a_restart_and_a_sign_out() {
    let mut site = Site::start(None).await;
    site.sign_in_as("ann", Role::Approver, "staff").await;
    let mut calls = Vec::new();
    for order in 0..32 {
        calls.push(site.shop.refund("maya", &format!("A-{order}")).await);
    }
    let [.., first, second, third] = &calls[..] else {
        unreachable!()
    };
    let note_of = async |site: &Site, id| {
        site.shop
            .store()
            .approval(id)
            .await
            .unwrap()
            .answer
            .unwrap()
            .note
            .unwrap()
    };
    site.go("/").await;
    site.browser.click("[rel=next]").await;
    site.browser.write(&on(second, NOTE), "Kept.").await;
    site.browser.write(&on(third, NOTE), "Kept too.").await;

    // A long note is recorded whole, or refused in so many words.
    for (length, part, words) in [
        (20_000, ".told", "longer than the limit"),
        (9000, ".receipt", "approved by ann"),
    ] {
        site.browser
            .eval(&format!(
                "document.querySelector({:?}).value = 'n'.repeat({length})",
                on(first, NOTE)
            ))
            .await;
        site.browser.write(&on(first, NOTE), "!").await;
        site.browser.click(&on(first, APPROVE)).await;
        site.browser.sees(&on(first, part), words).await;
    }
    assert_eq!(note_of(&site, first.id).await.len(), 9001);
    assert_eq!(
        site.browser
            .eval("location.search.startsWith('?after=')")
            .await,
        true
    );

    site.kill_server();
    site.browser.click(&on(second, APPROVE)).await;
    site.browser
        .sees(&on(second, ".told"), "did not confirm")
        .await;
    site.restart_server();
    site.browser.click(&on(second, APPROVE)).await;
    site.browser
        .sees(&on(second, ".receipt"), "approved by ann")
        .await;
    assert_eq!(note_of(&site, second.id).await, "Kept.");

    site.run(&["tokens", "revoke", "ann"]).ok();
    site.browser.click(&on(third, APPROVE)).await;
    site.browser.sees(&on(third, ".told"), "signed out").await;
    site.sign_in_as("bob", Role::Approver, "staff").await;
    site.go(&format!("/approvals/{}", third.id)).await;
    assert_eq!(site.browser.value(NOTE).await, "Kept too.");
    site.close().await;
}
