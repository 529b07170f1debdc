//! The dashboard in real Chromium. `.ci/services browser` runs these.

use serde_json::json;
use toolgate::journal::Role;

use super::server::{Served, eventually};
use super::shop::{SCRIPT_TAG, Shop};
use super::webdriver::Browser;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium"]
async fn an_approver_signs_in_approves_and_sees_the_run_finish() {
    let shop = Shop::open().await;
    let server = Served::start(&shop.project);
    let browser = Browser::start().await;
    browser.open(&server.url).await;
    browser
        .write(
            "[name=token]",
            &(shop.store().add_token("ann", Role::Approver).await.unwrap() + "\n"),
        )
        .await;
    browser.sees("main", "All clear").await;

    // Calls come and go without a reload, and without disturbing a note.
    let (call, agent) = shop.large_refund().await;
    let card = format!("#q-{}", call.id);
    browser
        .write(&format!("{card} textarea"), "Saw the photo.")
        .await;
    shop.mail_to_a_stranger().await;
    browser.sees("#questions", r"records\u{200b}").await;
    shop.runner
        .reject(shop.runner.pending().await.unwrap()[1].id, "bob", "No.")
        .await
        .unwrap();
    eventually("the other call is greyed out", async || {
        browser
            .eval("document.querySelector('.gone button').disabled")
            .await
            == true
    })
    .await;
    let second_click = format!(
        "document.querySelector('{card} [value=approved]').dispatchEvent(\
         new MouseEvent('click', {{detail: 2, bubbles: true, cancelable: true}}))"
    );
    assert_eq!(browser.eval(&second_click).await, false);
    assert_eq!(
        (
            shop.runner.pending().await.unwrap().len(),
            shop.paid().len()
        ),
        (1, 0)
    );

    browser.click(&format!("{card} [value=approved]")).await;
    browser.sees("#receipt", "approved by ann").await;
    browser.click("#receipt a").await;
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
    browser.quit().await;
}

/// With `TOOLGATE_SCREENSHOTS` set to a folder, this also saves a picture of each page there.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium"]
async fn every_page_is_styled_and_fits_a_desk_and_a_phone() {
    let shop = Shop::open().await;
    let (call, _) = shop.large_refund().await;
    shop.mail_to_a_stranger().await;
    let mischief = shop.mischief().await;
    let claim = shop.false_claim().await;
    let server = Served::start(&shop.project);
    let browser = Browser::start().await;
    let inspect = async |name: &str, path: &str| {
        browser.open(&format!("{}{path}", server.url)).await;
        let mut backgrounds = Vec::new();
        for (look, screen, scheme) in [
            ("light", (1200, 860), "light"),
            ("dark", (1200, 860), "dark"),
            ("phone", (360, 780), "light"),
        ] {
            browser.emulate(screen, scheme).await;
            assert_eq!(
                browser.eval("document.documentElement.scrollWidth").await,
                screen.0,
                "{name} {look}"
            );
            backgrounds.push(
                browser
                    .eval("getComputedStyle(document.body).backgroundColor")
                    .await,
            );
            if let Some(folder) = std::env::var_os("TOOLGATE_SCREENSHOTS") {
                let file = std::path::Path::new(&folder).join(format!("{name}-{look}.png"));
                std::fs::write(file, browser.screenshot().await).unwrap();
            }
        }
        assert_ne!(backgrounds[0], backgrounds[1], "{name}");
    };

    inspect("sign-in", "/").await;
    browser
        .open(server.greeting["sign_in"].as_str().unwrap())
        .await;
    browser.sees("h1", "Inbox").await;
    inspect("inbox", "/").await;
    for name in ["runs", "overview", "endpoints", "tools"] {
        inspect(name, &format!("/{name}")).await;
    }
    for (name, run) in [
        ("paused", call.run_id),
        ("denied", mischief),
        ("claims", claim),
    ] {
        inspect(name, &format!("/runs/{run}")).await;
    }
    shop.change_a_tool().await;
    shop.play(
        "maya",
        "Ship it.",
        &[("ship_order", json!({"order": "A".repeat(300)}))],
    )
    .await;
    inspect(
        "settle",
        &format!(
            "/?after={}",
            shop.runner.pending().await.unwrap()[1].created_at
        ),
    )
    .await;
    browser.quit().await;
}
