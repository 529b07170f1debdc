//! Every page, at three widths and in both schemes.

use serde_json::json;
use toolgate::journal::HaltScope;

use super::site::Site;
use crate::serve::shop::payout;

const WIDTHS: [u32; 3] = [360, 900, 1400];
const SERIOUS_FAULTS: &str = "axe.run({resultTypes: ['violations']}).then(found => found.violations
    .filter(fault => ['serious', 'critical'].includes(fault.impact))
    .map(fault => [fault.id, fault.nodes[0].html, fault.nodes[0].failureSummary]))";
/// The cells and controls whose content runs out of them.
const OVERFLOWING: &str = "[...document.querySelectorAll('td, .card, .side nav a')]
    .filter(box => box.scrollWidth > box.clientWidth + 1).map(box => box.outerHTML.slice(0, 200))";

/// With `TOOLGATE_SCREENSHOTS` set to a folder, this also saves a picture of each look there.
async fn inspect(site: &Site, name: &str, path: &str) {
    let browser = &site.browser;
    site.go(path).await;
    browser.counts("[aria-disabled]", 0).await;
    let mut backgrounds = Vec::new();
    for (scheme, checked_width) in [("light", 1400), ("dark", 360)] {
        for width in WIDTHS {
            let look = format!("{name}-{width}-{scheme}");
            browser.emulate((width, 900), scheme).await;
            let fit = browser
                .eval(&format!(
                    "[document.documentElement.scrollWidth, {OVERFLOWING}]"
                ))
                .await;
            assert_eq!(fit, json!([width, []]), "{look}");
            if width == checked_width {
                assert_eq!(browser.eval(SERIOUS_FAULTS).await, json!([]), "{look}");
                backgrounds.push(
                    browser
                        .eval("getComputedStyle(document.body).backgroundColor")
                        .await,
                );
            }
            if let Some(folder) = std::env::var_os("TOOLGATE_SCREENSHOTS") {
                let height = browser
                    .eval("document.documentElement.scrollHeight")
                    .await
                    .as_u64()
                    .unwrap();
                browser
                    .emulate((width, height.min(2400) as u32), scheme)
                    .await;
                let file = std::path::Path::new(&folder).join(format!("{look}.png"));
                std::fs::write(file, browser.screenshot().await).unwrap();
            }
        }
    }
    assert_ne!(backgrounds[0], backgrounds[1], "{name}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium"]
async fn every_page_fits_and_has_no_serious_fault_of_accessibility() {
    let site = Site::start(None).await;
    let Site {
        shop,
        browser,
        server,
        ..
    } = &site;
    let axe =
        std::env::var("TOOLGATE_TEST_AXE").expect("run this test with `.ci/services browser`");
    browser.inject(&std::fs::read_to_string(axe).unwrap()).await;
    inspect(&site, "sign-in", "/").await;
    inspect(&site, "link", "/login?code=x").await;
    site.sign_in(server.admin()).await;

    let (paused, _) = shop.large_refund().await;
    shop.mail_to_a_stranger().await;
    inspect(&site, "inbox", "/").await;
    let payouts = [
        payout(700.5, "ann@shop.example"),
        payout(350.0, "ann@sh\u{43e}p.example"),
    ];
    let limited = shop.pause("maya", "Pay our suppliers.", &payouts).await;
    shop.pause(
        "eve",
        "Ship it.",
        &[("ship_order", json!({"order": "A".repeat(300)}))],
    )
    .await;
    shop.pause("eve", "Pay.", &[payout(9000.0, "ann@shop.example")])
        .await;
    shop.mischief().await;
    let [_, nested] = shop.chat().await;
    let claim = shop.false_claim().await;
    let [_, chat] = shop.long_chat().await;
    shop.change_a_tool().await;
    let answered = shop.refund("jonas", "B-7").await;
    shop.runner
        .reject(answered.id, "ann", "It was refunded last week.")
        .await
        .unwrap();
    site.run(&["endpoints", "revoke", "https://shop.example/orders/A-7"])
        .ok();
    for (name, path) in [
        ("list", "/?view=compact".into()),
        ("filtered", "/?actor=eve".into()),
        ("call", format!("/approvals/{}", limited.id)),
        ("receipt", format!("/approvals/{}", answered.id)),
        ("changed", "/tools/pin?server=files&tool=read_file".into()),
        ("runs", "/runs".into()),
        ("nested", format!("/runs/{nested}")),
        ("claims", format!("/runs/{claim}")),
        ("paused", format!("/runs/{}", paused.run_id)),
        ("chat", format!("/runs/{chat}")),
        ("overview", "/overview".into()),
        ("endpoints", "/endpoints".into()),
        (
            "revoke",
            "/endpoints/revoke?endpoint=https://shop.example/{*rest}".into(),
        ),
        ("tools", "/tools".into()),
        ("wrong", String::from("/nowhere")),
    ] {
        inspect(&site, name, &path).await;
    }

    let scope = HaltScope::everything().tool("issue_refund");
    shop.store()
        .halt(scope, Some("The bank is down."))
        .await
        .unwrap();
    inspect(&site, "halt", "/halt").await;
    site.sql("UPDATE toolgate_events SET body = '{' WHERE seq = 2 AND body LIKE '%B-7%'");
    shop.project.write("toolgate.toml", "default = ");
    inspect(&site, "damaged", &format!("/runs/{}", answered.run_id)).await;
    site.close().await;
}
