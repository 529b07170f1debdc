//! Where a model's key comes from, and where it may go.

use std::sync::atomic::{AtomicUsize, Ordering};

use toolgate::model::{Model, ModelError, ModelRequest};
use toolgate::prelude::*;
use toolgate::record::Reply;
use toolgate::testing::{self, CannedHttp};

use super::stage::{cases, model_error};
use super::wire::{Api, Wire, say};
use crate::support::Server;

const KEY: &str = "sk-test-0123456789abcdef";

/// A model of the user's own around one of ours, which passes on only what it must.
struct Wrapped(Responses);

impl Model for Wrapped {
    fn name(&self) -> &str {
        "wrapped"
    }

    fn endpoints(&self) -> Vec<toolgate::Endpoint> {
        self.0.endpoints()
    }

    async fn respond(&self, request: ModelRequest<'_>) -> Result<Reply, ModelError> {
        self.0.respond(request).await
    }
}

#[tokio::test]
async fn a_key_never_goes_over_plain_http_to_another_machine() {
    let at = |url| Responses::new(url, "m").unwrap();
    let remote = "http://models.test/v1";
    let rows = [
        (at(remote).api_key(KEY), false),
        (
            at(remote).api_key_with(|| async { Ok::<_, String>(KEY.into()) }),
            false,
        ),
        (at(remote).header("x-api-key", KEY).unwrap(), false),
        (at("http://models.test/v1?key=0123456789"), false),
        (at(remote).header("x-team", "blue").unwrap(), true),
        (at("https://models.test/v1").api_key(KEY), true),
        (at("http://localhost:9/v1").api_key(KEY), true),
    ];
    for (model, is_sent) in rows {
        // The table answers in place of the network.
        let canned = CannedHttp::new().on(
            &model.endpoints()[0].to_string(),
            Api::Responses.body(&say("ok")),
        );
        let runner = testing::runner()
            .canned_http(&canned)
            .build()
            .await
            .unwrap();
        let wrapped = Agent::builder("test")
            .model(Wrapped(model.clone()))
            .build()
            .unwrap();
        let finished = runner.run(&wrapped, "go").await.is_ok();
        assert_eq!(
            (finished, canned.requests().len()),
            (is_sent, usize::from(is_sent)),
            "{model:?}"
        );

        let refusal = Agent::builder("test")
            .model(model)
            .build()
            .err()
            .map(|error| error.to_string());
        assert_eq!(refusal.is_none(), is_sent);
        assert!(
            refusal
                .is_none_or(|refusal| refusal.contains("https") && !refusal.contains("0123456789"))
        );
    }
}

#[tokio::test]
async fn a_token_from_a_function_is_renewed_and_stays_out_of_the_journal() {
    for case in cases() {
        // The first token has expired, and the server repeats each that it gets.
        let server = Server::start(move |seen| match seen.header("authorization").unwrap() {
            expired @ "Bearer token-0123-0" => {
                Wire::json(401, json!({"error": {"message": expired}}))
            }
            token => case.wire(&say(token)),
        });
        let stage = case.meet(server.await).await;
        let issued = AtomicUsize::new(0);
        let issue = move || {
            std::future::ready(Ok::<_, String>(format!(
                "token-0123-{}",
                issued.fetch_add(1, Ordering::SeqCst)
            )))
        };
        let agent = builder!(case.api, &stage.url, |model| model
            .retries(0)
            .api_key_with(issue))
        .build()
        .unwrap();
        let run = stage.finish(&agent, "go").await.unwrap();
        stage.finish(&agent, "go").await.unwrap();

        assert_eq!(
            stage.server.requests()[2].header("authorization"),
            Some("Bearer token-0123-2")
        );
        let mut journal = Vec::new();
        stage
            .runner
            .store()
            .read_run(run.id())
            .await
            .unwrap()
            .export(&mut journal)
            .unwrap();
        assert!(!String::from_utf8(journal).unwrap().contains("token-0123"));
    }
}

#[tokio::test]
async fn nothing_is_sent_if_the_token_cannot_be_fetched() {
    for case in cases() {
        let stage = case.play(&[say("ok")]).await;
        let agent = builder!(case.api, &stage.url, |model| model
            .api_key_with(|| async { Err("signed out") }));
        let error = stage
            .finish(&agent.build().unwrap(), "go")
            .await
            .unwrap_err();
        assert!(
            matches!(model_error(&error), ModelError::Key(_))
                && error.to_string().contains("signed out")
        );
        assert_eq!(stage.server.connections(), 0);
    }
}
