//! A secret in a URL's path stays out of the journal, the index and errors.

use axum::http::StatusCode;
use toolgate::claims::ClaimOutcome;
use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

use super::{Api, all_of, client, journal};
use crate::support::{Server, agent};

const TOKEN: &str = "MARKER0a1b2c3d4e5f6g7h8i";

struct Hook(String);

/// Post to the team's channel.
#[function_tool(side_effects = [])]
async fn notify(#[inject] http: Http<Api>, #[inject] hook: State<Hook>) -> anyhow::Result<Value> {
    let response = http.post(&hook.0).send().await?.error_for_status()?;
    Ok(json!({"posted_to": response.url().as_str(), "answer": response.json::<Value>().await?}))
}

/// The journal of a run that posts twice, and the index.
async fn everything_kept(runner: &Runner) -> (RunId, String) {
    let model = ScriptedModel::new()
        .call("notify", "{}")
        .call("notify", "{}")
        .say("done");
    let run = runner
        .run(&agent(&model, tools![notify]), "go")
        .await
        .unwrap()
        .id();
    (
        run,
        format!(
            "{} {}",
            journal(runner, run).await,
            json!(runner.store().endpoints().await.unwrap())
        ),
    )
}

async fn chat() -> Server {
    Server::start(|seen| {
        (
            if seen.number % 2 == 0 {
                StatusCode::OK
            } else {
                StatusCode::GONE
            },
            r#"{"ok": true}"#,
        )
    })
    .await
}

#[tokio::test]
async fn a_webhooks_path_is_sent_and_not_kept() {
    let server = chat().await;
    for path in [
        format!("/services/T0001/B0001/{TOKEN}"),
        format!("/api/webhooks/42/{TOKEN}/slack"),
        format!("/hooks/{TOKEN}"),
        format!("/bot1234:{TOKEN}/sendMessage"),
    ] {
        let url = format!("{}{path}", server.url);
        for entry in [format!("POST {url}"), all_of(&server)] {
            let runner = testing::runner()
                .state(Hook(url.clone()))
                .client::<Api>(|config| {
                    let config = config.base_url(&url).queries([entry]);
                    assert!(!format!("{config:?}").contains(TOKEN));
                    config
                });
            let runner = runner.build().await.unwrap();
            let (run, kept) = everything_kept(&runner).await;
            assert!(!kept.contains(TOKEN) && kept.contains("410"), "{kept}");
            assert_eq!(server.requests().pop().unwrap().uri, path.as_str());

            let payload = HandoffPayload::new(run, [HandoffClaim::field("notify", "$.ok", true)]);
            assert_eq!(
                evaluate_handoff(&payload, &runner).await.outcome,
                ClaimOutcome::Pass
            );
        }
    }
}

#[tokio::test]
async fn any_other_path_is_kept_out_once_the_runner_is_told_of_it() {
    let server = chat().await;
    let url = format!("{}/ping/{TOKEN}", server.url);
    for secret in [TOKEN, &url] {
        let runner = testing::runner().secret(secret).state(Hook(url.clone()));
        let runner = runner
            .client::<Api>(|config| config.queries([&url]))
            .build()
            .await
            .unwrap();
        let (run, kept) = everything_kept(&runner).await;
        assert!(!kept.contains(TOKEN) && kept.contains("410"), "{kept}");
        let payload = HandoffPayload::new(run, [HandoffClaim::field("notify", "$.ok", true)]);
        assert_eq!(
            evaluate_handoff(&payload, &runner).await.outcome,
            ClaimOutcome::Pass
        );
    }
}

#[tokio::test]
async fn an_entry_for_one_webhook_lets_no_other_through_and_can_be_revoked() {
    let server = chat().await;
    let store = Store::memory().unwrap();
    let own = format!("{}/hooks/{TOKEN}", server.url);
    let other = format!("{}/hooks/{TOKEN}9", server.url);
    let post = async |url: &str| {
        let runner = Runner::builder()
            .store(store.clone())
            .build()
            .await
            .unwrap();
        runner
            .http::<Api>()
            .await
            .unwrap()
            .post(url)
            .send()
            .await
            .map(drop)
            .map_err(|error| error.to_string())
    };
    let error = post(&own).await.unwrap_err();
    assert!(!error.contains(TOKEN), "{error}");
    let offered = error.split('\'').nth(1).unwrap();
    store.add_endpoint(&offered.parse().unwrap()).await.unwrap();
    post(&own).await.unwrap();
    post(&other).await.unwrap_err();

    store
        .revoke_endpoint(&format!("POST {own}").parse().unwrap())
        .await
        .unwrap();
    let error = post(&own).await.unwrap_err();
    assert!(
        error.contains("revoked") && !error.contains(TOKEN),
        "{error}"
    );
    assert_eq!(server.requests().len(), 1);
}

#[tokio::test]
async fn an_entry_that_an_earlier_version_stored_in_the_clear_is_still_one_entry() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("toolgate.db");
    let entry = format!("POST https://chat.test/hooks/{TOKEN}");
    std::fs::copy(crate::formats::folder(1).join("toolgate.db"), &file).unwrap();
    let database = rusqlite::Connection::open(&file).unwrap();
    let insert = "INSERT INTO toolgate_endpoints (org, entry, added_at, revoked_at, revision) VALUES ('default', ?1, 1, 2, 1)";
    database.execute(insert, [&entry]).unwrap();

    let store = Store::sqlite(&file)
        .await
        .unwrap()
        .with_signing_key(crate::formats::KEY.parse().unwrap());
    store.add_endpoint(&entry.parse().unwrap()).await.unwrap();
    let entries = store.endpoints().await.unwrap();
    assert!(
        entries.len() == 1 && entries[0].revoked_at.is_none(),
        "{entries:?}"
    );
    let stored: String = database
        .query_row("SELECT group_concat(text) FROM (SELECT body AS text FROM toolgate_changes UNION SELECT entry FROM toolgate_endpoints)", [], |row| row.get(0))
        .unwrap();
    assert!(!stored.contains(TOKEN), "{stored}");
}

#[test]
fn an_error_about_an_entry_does_not_quote_its_secrets() {
    for entry in [
        format!("https://chat.test/hooks/{TOKEN}?wait=true"),
        format!("https://chat.test/messages?token={TOKEN}"),
        format!("https://ann:{TOKEN}@chat.test/"),
    ] {
        let error = entry.parse::<toolgate::Endpoint>().unwrap_err();
        assert!(
            !format!("{error} {error:?}").contains(TOKEN)
                && error.to_string().contains("chat.test"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn ordinary_ids_stay_in_the_record() {
    let server = chat().await;
    let (runner, http) =
        client(|config| config.base_url(&server.url).endpoints([all_of(&server)])).await;
    for path in [
        "/charges/ch_3MmlLrLkdIwHu7ix0snN0B15",
        "/webhooks/payment-succeeded-events",
        "/repos/a/b/hooks/12345",
    ] {
        http.post(path).send().await.unwrap();
        assert!(
            journal(&runner, http.run_id()).await.contains(path),
            "{path}"
        );
    }
}

#[tokio::test]
async fn a_key_in_the_url_of_an_mcp_server_is_not_kept() {
    let server = Server::start(|_| StatusCode::FORBIDDEN).await;
    let policy = format!("mcp.remote.url = '{}/s/{TOKEN}/mcp'", server.url);
    let runner = testing::runner()
        .policy(policy.parse().unwrap())
        .build()
        .await
        .unwrap();
    let mut kept = toolgate::mcp::Client::connect(&runner)
        .await
        .unwrap_err()
        .to_string();
    assert_eq!(server.requests()[0].uri, format!("/s/{TOKEN}/mcp").as_str());

    runner.flush().await.unwrap();
    for run in runner.store().runs(Default::default()).await.unwrap() {
        kept += &journal(&runner, run.id).await;
    }
    kept += &json!(runner.store().endpoints().await.unwrap()).to_string();
    assert!(!kept.contains(TOKEN) && kept.contains("403"), "{kept}");
}
