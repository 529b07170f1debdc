//! Endpoints, the halt, and wrong addresses.

use super::site::Site;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium"]
async fn an_endpoint_that_was_a_mistake_is_revoked_under_a_name_and_removed() {
    const WIDE: &str = "https://shop.example/{*rest}";
    let site = Site::open().await;
    let Site { shop, browser, .. } = &site;
    shop.large_refund().await;
    let is_allowed = || {
        site.run(&["endpoints", "check", "https://shop.example/orders/7"])
            .code
            == Some(0)
    };
    site.go("/endpoints").await;
    browser
        .write(".adding input", "shop.example/{*rest}\n")
        .await;
    browser.sees("#problem", "shop.example").await;
    assert_eq!(browser.value(".adding input").await, "shop.example/{*rest}");
    browser
        .eval("document.querySelector('.adding input').value = ''")
        .await;
    browser.write(".adding input", &format!("{WIDE}\n")).await;

    browser
        .click(&format!("[aria-label='Revoke {WIDE}']"))
        .await;
    browser
        .sees(".confirm .notice", "GET https://shop.example/orders/{id}")
        .await;
    assert!(is_allowed());
    browser.click(".danger").await;
    browser.sees("table", "revoked by admin").await;
    assert_eq!(
        browser.texts("table .badge").await,
        ["blocked", "blocked", "revoked"]
    );
    assert!(!is_allowed());

    browser
        .click(&format!("[aria-label='Remove {WIDE}']"))
        .await;
    browser.click(".danger").await;
    browser.sees(".history", "admin removed the endpoint").await;
    assert_eq!(browser.texts("table .badge").await, ["active", "active"]);
    assert!(is_allowed());
    site.close().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium"]
async fn a_halt_stops_effects_until_it_is_lifted_and_a_wrong_address_gets_words() {
    let site = Site::open().await;
    let Site {
        browser, server, ..
    } = &site;
    site.shop.mischief().await;
    let becomes = async |verdict: &str| {
        let arguments = serde_json::json!({"order": "A", "amount": 5});
        let check = serde_json::json!({"goal": "x", "tools": ["issue_refund"], "context": {"arguments": arguments}});
        crate::serve::server::eventually(verdict, async || {
            server.post(server.admin(), "/check", &check).await.json()["verdict"] == verdict
        })
        .await;
    };
    site.go("/halt").await;
    browser.write("[name=tool]", "issue_refund").await;
    browser.write("[name=reason]", "The bank is down.").await;
    browser.click(".danger").await;
    browser
        .sees("#alerts", "admin halted the tool issue_refund")
        .await;
    becomes("DENY").await;
    browser.click("table button").await;
    browser.sees("main", "Nothing is halted").await;
    becomes("ALLOW").await;

    for (path, words) in [
        ("/nowhere", "nothing at this address"),
        ("/tools/accept", "not a page"),
        ("/?after=soon", "not a place in the inbox"),
        ("/?q=a&q=b", "does not read"),
        ("/overview?span=year", "not a span"),
        ("/runs/%FF", "does not read"),
        ("/approvals/zz", "has the id"),
        ("/runs?actor=maya&status=odd", "not a status"),
    ] {
        site.go(path).await;
        browser.sees("#problem", words).await;
    }
    assert_eq!(browser.value("[name=actor]").await, "maya");
    site.close().await;
}
