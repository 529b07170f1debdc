//! A run that was changed is marked, in the audit's words, and takes nothing else down.

use toolgate::PendingCall;

use super::site::Site;
use super::{APPROVE, on};

fn number(call: &PendingCall) -> String {
    format!(
        "(SELECT no FROM toolgate_runs WHERE id = '{}')",
        call.run_id
    )
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium"]
async fn a_changed_run_is_marked_as_the_audit_marks_it_and_the_rest_goes_on() {
    let site = Site::open().await;
    let Site { shop, browser, .. } = &site;
    let renamed = shop.refund("maya", "A-1").await;
    let edited = shop.refund("maya", "A-2").await;
    let unreadable = shop.refund("maya", "A-3").await;
    let rowless = shop.refund("maya", "A-4").await;
    let sound = shop.refund("maya", "A-5").await;
    site.go("/").await;
    browser.counts(APPROVE, 5).await;

    site.sql(&format!(
        "UPDATE toolgate_runs SET actor = 'eve' WHERE no = {}",
        number(&renamed)
    ));
    site.sql(&format!(
        "UPDATE toolgate_events SET body = replace(body, '150', '15') WHERE run = {} AND body LIKE '%\"asked\"%'",
        number(&edited)
    ));
    site.sql(&format!(
        "UPDATE toolgate_events SET body = '{{' WHERE run = {} AND seq = 2",
        number(&unreadable)
    ));
    site.sql(&format!(
        "UPDATE toolgate_runs SET head = 'x' WHERE no = {}",
        number(&rowless)
    ));
    browser.counts("#troubles .bad", 4).await;
    browser.counts(APPROVE, 1).await;
    browser
        .sees(&on(&edited, "footer"), "does not verify")
        .await;

    let audit = site.run(&["audit", "verify", "--json"]);
    let audit: serde_json::Value = serde_json::from_str(&audit.stdout).unwrap();
    let failures = audit["failures"].as_array().unwrap();
    assert_eq!(failures.len(), 4);
    for failure in failures {
        site.go(&format!("/runs/{}", failure["run"].as_str().unwrap()))
            .await;
        browser
            .sees("main", failure["problem"].as_str().unwrap())
            .await;
        browser.counts("#heading .good", 0).await;
    }
    site.go(&format!("/runs/{}", unreadable.run_id)).await;
    browser.click("#unverified a").await;
    browser
        .sees("#e2:target", "stops verifying at this event")
        .await;
    browser.sees("#timeline", "A person was asked").await;

    site.go("/runs").await;
    assert_eq!(browser.texts(".runs .bad").await, ["does not verify"; 4]);
    for name in ["Overview", "Endpoints", "Tools", "Halt"] {
        site.go(&format!("/{}", name.to_lowercase())).await;
        browser.sees("h1", name).await;
    }
    site.go("/").await;
    browser.click(&on(&sound, APPROVE)).await;
    browser.sees(".receipt", "approved by admin").await;
    site.close().await;
}
