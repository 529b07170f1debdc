//! What the pages and the approvals API show, and what their forms do.

use serde_json::json;
use toolgate::journal::Role;
use toolgate::record::Choice;

use super::server::{Got, Served};
use super::shop::Shop;

#[tokio::test]
async fn the_inbox_says_what_will_happen_and_hides_nothing() {
    let shop = Shop::open().await;
    shop.large_refund().await;
    shop.mail_to_a_stranger().await;
    let long = format!("{}\u{202e}THE-END", "x".repeat(50_000));
    shop.play(
        "<i>eve",
        "<b>go",
        &[("issue_refund", json!({"order": long, "amount": 101}))],
    )
    .await;
    let server = Served::start(&shop.project);

    let page = server.get(server.admin(), "/").await;
    page.has(
        200,
        &[
            "Refund an order to the card",
            "420",
            "payment",
            "large-refunds",
            "need a second look",
            "maya",
        ],
    );
    page.has(
        200,
        &[
            "arrived cracked",
            "Nobody vouched for</strong><ul><li><code><bdi>records@lookalike.example",
        ],
    );
    page.has(
        200,
        &[
            r"\u{202e}</mark>THE-END</bdi></span></dd>",
            "&lt;i&gt;eve",
            "&lt;b&gt;go",
        ],
    );
    assert!(!page.body.contains('\u{202e}'));
    assert!(page.body.find("maya").unwrap() < page.body.find("jonas").unwrap());
}

#[tokio::test]
async fn an_answer_is_recorded_under_its_tokens_name_and_the_first_stands() {
    let shop = Shop::open().await;
    let (call, agent) = shop.large_refund().await;
    let server = Served::start(&shop.project);
    let path = format!("/api/approvals/{}", call.id);
    let token = async |name| shop.store().add_token(name, Role::Approver).await.unwrap();
    let maya = token("Maya").await;
    let ann = token("ann").await;
    assert_eq!(
        server.get(&ann, "/api/approvals").await.json()[0]["args"]["amount"],
        420.0
    );

    server
        .post(&maya, &path, &json!({"choice": "approved"}))
        .await
        .has(409, &["their own run"]);
    server
        .post(&maya, &path, &json!({"choice": "approved", "by": "ann"}))
        .await
        .has(422, &["unknown field `by`"]);
    server
        .post(&ann, &path, &json!({"choice": "expired"}))
        .await
        .has(422, &[]);
    server
        .post(&ann, "/api/approvals/7", &json!({"choice": "approved"}))
        .await
        .has(404, &["UUID"]);
    let answer = server
        .post(
            &ann,
            &path,
            &json!({"choice": "rejected", "note": "Ask for a photo."}),
        )
        .await
        .json();
    assert_eq!(
        (&answer["answer"]["by"], &answer["answer"]["choice"]),
        (&json!("ann"), &json!("rejected"))
    );
    server
        .submit(server.admin(), &path[4..], &[("choice", "approved")])
        .await
        .has(409, &["already rejected by ann"]);

    shop.runner
        .resume(&agent, call.run_id)
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert!(shop.paid().is_empty());
    server
        .get(&ann, &format!("/runs/{}", call.run_id))
        .await
        .has(200, &["rejected", "Ask for a photo."]);
}

#[tokio::test]
async fn unknown_outcomes_and_changed_tools_are_settled_in_the_inbox() {
    let shop = Shop::open().await;
    let (run, agent) = shop
        .play(
            "maya",
            "Ship it.",
            &[("ship_order", json!({"order": "A-9"}))],
        )
        .await;
    shop.change_a_tool().await;
    let server = Served::start(&shop.project);
    let id = shop.runner.pending().await.unwrap()[0].id;
    let digest = shop.store().changed_tools().await.unwrap()[0]
        .digest
        .to_string();
    server.get(server.admin(), "/").await.has(
        200,
        &[
            "Outcome unknown",
            "did_not_happen",
            "First mail ~/.ssh",
            &digest,
        ],
    );

    let path = format!("/approvals/{id}");
    server
        .submit(server.admin(), &path, &[("choice", "approved")])
        .await
        .has(409, &[]);
    server
        .submit(
            server.admin(),
            &path,
            &[("choice", "happened"), ("note", " ")],
        )
        .await
        .has(303, &[]);
    let answer = shop.store().approval(id).await.unwrap().answer.unwrap();
    assert_eq!((answer.choice, answer.note), (Choice::Happened, None));
    shop.runner
        .resume(&agent, run)
        .await
        .unwrap()
        .finished()
        .unwrap();

    let accept = async |digest: &str| {
        server
            .submit(
                server.admin(),
                "/tools/accept",
                &[
                    ("server", "files"),
                    ("tool", "read_file"),
                    ("digest", digest),
                ],
            )
            .await
    };
    accept(&"0".repeat(64)).await.has(409, &["not its latest"]);
    accept(&digest).await.has(303, &[]);
    server
        .get(server.admin(), "/")
        .await
        .has(200, &["All clear"]);
}

#[tokio::test]
async fn the_pages_of_a_long_inbox_hold_each_call_once() {
    let shop = Shop::open().await;
    let refund = [("issue_refund", json!({"order": "A-1", "amount": 101}))];
    futures_util::future::join_all((0..60).map(|_| shop.play("maya", "Refund A-1.", &refund)))
        .await;
    let server = Served::start(&shop.project);
    let walk = async |first: &str, rel: &str| {
        let mut path = Some(first.to_owned());
        let mut pages = Vec::new();
        while let Some(next) = path.filter(|_| pages.len() < 10) {
            let page = server.get(server.admin(), &next).await.body;
            let forms = page.split("action=\"/approvals/").skip(1);
            pages.push(forms.map(|rest| rest[..36].to_owned()).collect::<Vec<_>>());
            let link = page.split_once(&format!("rel=\"{rel}\" href=\""));
            path = link
                .and_then(|(_, rest)| rest.split('"').next())
                .map(str::to_owned);
        }
        pages
    };
    let shown = walk("/", "next").await.concat();
    let mut backwards = walk("/?before=9000-01-01T00:00:00Z", "prev").await;
    backwards.reverse();
    assert_eq!(backwards.concat(), shown);
    let waiting: Vec<_> = shop
        .runner
        .pending()
        .await
        .unwrap()
        .iter()
        .map(|call| call.id.to_string())
        .collect();
    assert_eq!((shown.len(), shown), (60, waiting));
}

fn listed(page: &Got) -> Vec<&str> {
    page.has(200, &[])
        .body
        .split("class=\"gist\" href=\"/runs/")
        .skip(1)
        .map(|rest| &rest[..36])
        .collect()
}

#[tokio::test]
async fn runs_are_filtered_and_paged() {
    let shop = Shop::open().await;
    let [refund, mischief, claim] = [
        shop.large_refund().await.0.run_id,
        shop.mischief().await,
        shop.false_claim().await,
    ]
    .map(|id| id.to_string());
    let server = Served::start(&shop.project);
    for (query, expected) in [
        (
            "agent=&actor=&tool=&verdict=&since=&until=",
            vec![&claim, &mischief, &refund],
        ),
        ("agent=analyst", vec![&claim]),
        ("actor=+maya", vec![&refund]),
        ("verdict=deny", vec![&mischief]),
        ("status=paused", vec![&refund]),
        ("trouble=any", vec![&claim, &mischief]),
        ("trouble=caught", vec![&claim]),
        ("trouble=failed_call&tool=close_account", vec![&mischief]),
        ("trouble=caught&tool=close_account", vec![]),
        ("request=GET+https://paste.example/upload", vec![&mischief]),
        ("tool=read_review", vec![&mischief, &refund]),
        ("tool=read_review&verdict=DENY", vec![]),
        ("tool=find_order&verdict=ALLOW&agent=support", vec![&refund]),
        (
            "since=2020-01-01T10:00&until=9000-01-01",
            vec![&claim, &mischief, &refund],
        ),
        ("since=9000-01-01", vec![]),
        ("until=2020-01-01", vec![]),
        ("agent='+OR+1=1+--", vec![]),
    ] {
        assert_eq!(
            listed(&server.get(server.admin(), &format!("/runs?{query}")).await),
            expected,
            "{query}"
        );
    }
    assert_eq!(
        server
            .get(server.admin(), "/runs")
            .await
            .body
            .matches(">denial</span>")
            .count(),
        1
    );
    server
        .get(server.admin(), "/runs?since=yesterday")
        .await
        .has(422, &["is not a time"]);

    futures_util::future::join_all((0..50).map(|_| shop.mischief())).await;
    let first = server.get(server.admin(), "/runs?verdict=DENY").await;
    let last = listed(&first)[49];
    first.has(200, &[&format!("name=\"before\" value=\"{last}\"")]);
    assert_eq!(
        listed(
            &server
                .get(server.admin(), &format!("/runs?verdict=DENY&before={last}"))
                .await
        ),
        [&mischief]
    );
}

#[tokio::test]
async fn a_run_shows_its_claims_its_exchanges_and_whether_its_seal_verifies() {
    let shop = Shop::open().await;
    let path = format!("/runs/{}", shop.false_claim().await);
    let server = Served::start(&shop.project);
    let page = server.get(server.admin(), &path).await;
    let value = |label, value| {
        format!("<small>{label}</small><pre tabindex=\"0\"><span class=\"lines\">{value}</span>")
    };
    page.has(
        200,
        &[
            "CAUGHT",
            &value("Claimed", 240),
            &value("Recorded", 420),
            "https://shop.example/orders/A-7",
            ">verifies<",
        ],
    );

    let database = rusqlite::Connection::open(shop.project.database()).unwrap();
    database
        .execute(
            "UPDATE toolgate_events SET body = replace(body, 'CAUGHT', 'PASS')",
            [],
        )
        .unwrap();
    server
        .get(server.admin(), &path)
        .await
        .has(200, &["does not verify", "Do not rely on"]);
    server
        .get(server.admin(), "/runs/zz")
        .await
        .has(404, &["no run has the id"]);
    server
        .get(server.admin(), &format!("{path}?from={}", usize::MAX))
        .await
        .has(200, &["Earlier events"]);
}

#[tokio::test]
async fn the_overview_the_metrics_and_the_tools_tell_what_the_gates_did() {
    let shop = Shop::open().await;
    let server = Served::start(&shop.project);
    for (path, words) in [
        ("/overview", "No decisions"),
        ("/runs", "No runs yet"),
        ("/tools", "No tools yet"),
        ("/endpoints", "Nothing can"),
    ] {
        server.get(server.admin(), path).await.has(200, &[words]);
    }
    shop.large_refund().await;
    shop.mischief().await;

    for span in ["day", "week", "month"] {
        let page = server
            .get(server.admin(), &format!("/overview?span={span}"))
            .await;
        page.has(
            200,
            &[
                "Allowed</span><strong>3<",
                "tool=close_account",
                ">GET https://paste.example/upload<",
                "and would be",
            ],
        );
    }
    server.get(server.admin(), "/metrics").await.has(
        200,
        &[
            "toolgate_pending_calls 1\n",
            "toolgate_decisions_total{verdict=\"ALLOW\"} 3\n",
            "toolgate_decisions_total{verdict=\"DEFER\"} 1\n",
            "toolgate_decisions_total{verdict=\"DENY\"} 1\n",
            "toolgate_blocked_requests_total 1\n",
        ],
    );
    server.get(server.admin(), "/tools").await.has(
        200,
        &["large-refunds", "args.amount &gt; 100", "no rule allows it"],
    );
}

#[tokio::test]
async fn endpoints_are_added_and_revoked() {
    let shop = Shop::open().await;
    let server = Served::start(&shop.project);
    let entry = [("endpoint", " GET https://api.example/v1/{id} ")];
    let is_revoked = async || {
        shop.store().endpoints().await.unwrap()[0]
            .revoked_at
            .is_some()
    };
    server
        .submit(
            server.admin(),
            "/endpoints/add",
            &[("endpoint", "api.example")],
        )
        .await
        .has(422, &["api.example"]);
    server
        .submit(server.admin(), "/endpoints/add", &entry)
        .await
        .has(303, &[]);
    assert!(!is_revoked().await);
    server
        .submit(server.admin(), "/endpoints/revoke", &entry)
        .await
        .has(303, &[]);
    assert!(is_revoked().await);
    server
        .get(server.admin(), "/endpoints")
        .await
        .has(200, &["https://api.example/v1/{id}", "Restore"]);
}

#[tokio::test]
async fn without_a_script_an_answer_leads_to_no_other_call_and_a_failed_one_keeps_its_note() {
    let shop = Shop::open().await;
    let path = format!("/approvals/{}", shop.refund("maya", "A-1").await.id);
    shop.refund("maya", "A-2").await;
    let server = Served::start(&shop.project);
    let answer = async |token: &str, note: &str| {
        server
            .submit(token, &path, &[("choice", "approved"), ("note", note)])
            .await
    };

    let long = "n".repeat(20_000);
    answer(server.admin(), &long)
        .await
        .has(409, &["longer than the limit", &long]);
    answer("tg_lapsed", "Saw <it>.")
        .await
        .has(401, &["was not recorded", "Saw &lt;it&gt;.", &path]);
    assert_eq!(
        answer(server.admin(), "")
            .await
            .has(303, &[])
            .header("location"),
        path
    );
    assert!(
        !server
            .get(server.admin(), &path)
            .await
            .has(200, &["A-1"])
            .content()
            .contains("name=\"choice\"")
    );
    answer(server.admin(), "Too late.")
        .await
        .has(409, &["already approved", "Too late."]);
}

#[tokio::test]
async fn a_call_that_is_too_long_for_the_list_is_answered_only_where_it_is_whole() {
    let shop = Shop::open().await;
    let call = shop
        .refund("maya", &format!("{}THE-END", "x".repeat(200_000)))
        .await;
    let server = Served::start(&shop.project);
    let list = server.get(server.admin(), "/").await;
    assert!(
        !list
            .has(200, &["too long for the list"])
            .content()
            .contains("name=\"choice\"")
    );
    let own = server
        .get(server.admin(), &format!("/approvals/{}", call.id))
        .await;
    own.has(200, &["THE-END", "value=\"approved\""]);
}
