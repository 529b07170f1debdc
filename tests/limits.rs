//! The library's limits in docs/limits.md, each at its value and just past it. Those of MCP are in `mcp/limits.rs`.

use axum::http::StatusCode;
use axum::response::IntoResponse as _;
use toolgate::journal::{Location, RunFilter};
use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};
use toolgate::{Definition, Endpoint, ToolSpec};

use crate::http::{Api, all_of};
use crate::support::{Effects, Server, agent, lookup, refund};

const MIB: usize = 1 << 20;

pub(crate) fn x(length: usize) -> String {
    "x".repeat(length)
}

/// Asserts that `attempt` works at the limit, and that one past it gives a short error with these words.
pub(crate) async fn holds(
    limit: usize,
    words: &str,
    attempt: impl AsyncFn(usize) -> anyhow::Result<()>,
) {
    let Err(refusal) = attempt(limit + 1).await else {
        panic!("{words}: one past {limit} is taken")
    };
    let refusal = format!("{refusal:#}");
    assert!(
        refusal.contains(words) && refusal.len() < 2500,
        "no {words:?} in {refusal:.2500}"
    );
    attempt(limit)
        .await
        .unwrap_or_else(|error| panic!("{words}: {limit} is refused: {:.500}", error.to_string()));
}

async fn runner(policy: &str) -> (Runner, Effects) {
    let effects = Effects::default();
    (
        testing::runner()
            .policy(policy.parse().unwrap())
            .state(effects.clone())
            .build()
            .await
            .unwrap(),
        effects,
    )
}

/// Calls `take`. If it does not run, the error is what the model was told.
async fn call(args: String) -> anyhow::Result<()> {
    let ((runner, effects), model) = (
        runner(ALLOW).await,
        ScriptedModel::new().call("take", args).say("done"),
    );
    runner
        .run(&agent(&model, tools![take]), "go")
        .await?
        .finished()?;
    anyhow::ensure!(!effects.all().is_empty(), "{}", model.tool_results()[0]);
    Ok(())
}

/// Take any value.
#[function_tool(side_effects = [])]
fn take(#[inject] effects: State<Effects>, value: Value) {
    effects.note(value.to_string());
}

/// Give a string of so many bytes, quotes included.
#[function_tool(side_effects = [])]
fn give(bytes: usize) -> String {
    x(bytes - 2)
}

const ALLOW: &str = "default = 'allow'";

#[tokio::test]
async fn what_is_parsed_is_limited() {
    let define = |name: &str, label: &str| {
        Ok(Definition::new(ToolSpec::new(
            name,
            "A tool.",
            json!({"type": "object"}),
            &[label],
        ))
        .map(drop)?)
    };
    holds(64, "a letter followed by up to 63", async |n| {
        define(&x(n), "write")
    })
    .await;
    holds(64, "1 to 64", async |n| define("tool", &x(n))).await;
    let endpoint = |n: usize| format!("https://a.example/{}", x(n - 18)).parse::<Endpoint>();
    holds(2048, "2048 bytes", async |n| Ok(endpoint(n).map(drop)?)).await;
    let url = |n: usize| format!("postgres://localhost/{}", x(n - 10)).parse::<Location>();
    holds(8192, "8192 bytes", async |n| Ok(url(n).map(drop)?)).await;

    let policy = |text: String| Ok(Policy::parse(&text).map(drop)?);
    let when = |when: String| policy(format!("[[rule]]\nverdict = 'deny'\nwhen = '{when}'"));
    holds(4 * MIB, "4194304 bytes", async |n| {
        policy(format!("#{}", x(n - 1)))
    })
    .await;
    holds(4096, "4096 bytes", async |n| {
        when(format!("agent == \"{}\"", x(n - 11)))
    })
    .await;
    holds(24, "deeper than 24 levels", async |n| {
        when(format!("{}true{}", "(".repeat(n), ")".repeat(n)))
    })
    .await;
}

#[tokio::test]
async fn a_run_past_a_limit_does_not_start() {
    let start = async |input: String, actor: String, session: String| {
        let ((runner, _), model) = (runner(ALLOW).await, ScriptedModel::new().say("done"));
        let outcome = runner
            .run(&agent(&model, tools![]), input)
            .actor(actor)
            .session(session)
            .await;
        let recorded = runner.store().runs(RunFilter::default()).await?.len();
        assert!(outcome.is_ok() || (model.requests(), recorded) == (0, 0));
        Ok(outcome.map(drop)?)
    };
    holds(32 * MIB, "33554432 bytes", async |n| {
        start(x(n), x(1), x(1)).await
    })
    .await;
    holds(512, "512 bytes", async |n| start(x(1), x(n), x(1)).await).await;
    holds(512, "512 bytes", async |n| start(x(1), x(1), x(n)).await).await;
}

#[tokio::test]
async fn turns_are_limited_by_default() {
    holds(20, "20 turns", async |turns| {
        let model = (1..turns).fold(ScriptedModel::new(), |model, n| {
            model.call("take", json!({"value": n}))
        });
        Ok(runner(ALLOW)
            .await
            .0
            .run(&agent(&model.say("done"), tools![take]), "go")
            .await
            .map(drop)?)
    })
    .await;
}

#[tokio::test]
async fn a_call_past_a_limit_does_not_run() {
    let long = |n: usize| format!(r#"{{"value":"{}"}}"#, x(n - 12));
    holds(8 * MIB, "limit is 8388608", async |n| call(long(n)).await).await;
    let deep = |n: usize| format!(r#"{{"value":{}{}}}"#, "[".repeat(n - 1), "]".repeat(n - 1));
    holds(64, "limit of 64 levels", async |n| call(deep(n)).await).await;
}

#[tokio::test]
async fn output_past_the_limit_does_not_reach_the_model() {
    holds(32 * MIB, "33554432 bytes", async |n| {
        let model = ScriptedModel::new()
            .call("give", json!({"bytes": n}))
            .say("done");
        runner(ALLOW)
            .await
            .0
            .run(&agent(&model, tools![give]), "go")
            .await?
            .finished()?;
        let told = model.tool_results().remove(0);
        anyhow::ensure!(told.starts_with("xxx"), told);
        Ok(())
    })
    .await;
}

/// Note its start, and its end once 64 calls have started.
#[function_tool(side_effects = [])]
async fn gather(#[inject] effects: State<Effects>) {
    effects.note("start");
    loop {
        // Every other call that may start gets its turn first.
        tokio::task::yield_now().await;
        if effects.all().len() >= 64 {
            return effects.note("end");
        }
    }
}

#[tokio::test]
async fn a_read_past_the_limit_waits_for_another_to_end() {
    let ((runner, effects), model) = (
        runner(ALLOW).await,
        ScriptedModel::new().calls([("gather", "{}"); 65]),
    );
    runner
        .run(&agent(&model.say("done"), tools![gather]), "go")
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(
        (
            effects.all().iter().position(|effect| effect == "end"),
            effects.all().len()
        ),
        (Some(64), 130)
    );
}

/// Never report back.
#[function_tool(side_effects = ["shipping"], idempotent, timeout = "1ms")]
async fn vanish(#[inject] effects: State<Effects>) {
    effects.note("attempt");
    std::future::pending().await
}

#[tokio::test]
async fn an_idempotent_call_is_attempted_three_times() {
    let ((runner, effects), model) = (
        runner(ALLOW).await,
        ScriptedModel::new().call("vanish", "{}"),
    );
    let outcome = runner
        .run(&agent(&model, tools![vanish]), "go")
        .await
        .unwrap();
    assert_eq!(
        (matches!(outcome, Outcome::Paused(_)), effects.all().len()),
        (true, 3)
    );
}

#[tokio::test]
async fn an_answer_past_the_limit_leaves_the_call_waiting() {
    holds(16 << 10, "16384 bytes", async |n| {
        let (runner, _) = runner("default = 'defer'").await;
        let model = ScriptedModel::new().call("refund", json!({"order": "A", "amount": 1}));
        drop(runner.run(&agent(&model, tools![refund]), "go").await?);
        let answered = runner.approve(runner.pending().await?[0].id, x(n)).await;
        assert_eq!(runner.pending().await?.is_empty(), answered.is_ok());
        Ok(answered.map(drop)?)
    })
    .await;
}

#[tokio::test]
async fn a_turn_with_too_many_calls_runs_none() {
    holds(1024, "limit of 1024 calls", async |calls| {
        let server = Server::start(move |seen| {
            let call = |n| json!({"id": format!("c{n}"), "function": {"name": "take", "arguments": r#"{"value":1}"#}});
            let calls: Vec<_> = (0..if seen.number == 0 { calls } else { 0 }).map(call).collect();
            axum::Json(
                json!({"choices": [{"message": {"content": "done", "tool_calls": calls}, "finish_reason": "stop"}]}),
            )
        });
        let ((runner, effects), server) = (runner(ALLOW).await, server.await);
        let agent =
            Agent::builder("test").model(ChatCompletions::new(&server.url, "m")?).tools(tools![take]).build()?;
        let outcome = runner.run(&agent, "go").await;
        assert_eq!(effects.all().len(), if outcome.is_ok() { calls } else { 0 });
        Ok(outcome.map(drop)?)
    })
    .await;
}

#[tokio::test]
async fn requests_are_limited() {
    let server = Server::start(|seen| match seen.uri.path()[1..].split_once('/') {
        Some(("hops", left)) if let Ok(left @ 1..) = left.parse::<u32>() => (
            StatusCode::FOUND,
            [("location", format!("/hops/{}", left - 1))],
        )
            .into_response(),
        Some(("bytes", size)) => x(size.parse().unwrap()).into_response(),
        _ => ().into_response(),
    })
    .await;
    let runner = testing::runner()
        .client::<Api>(|config| config.endpoints([all_of(&server)]))
        .build()
        .await
        .unwrap();
    let http = runner.http::<Api>().await.unwrap();
    let get = async |path: String| {
        Ok(http
            .get(format!("{}/{path}", server.url))
            .send()
            .await?
            .bytes()
            .await
            .map(drop)?)
    };
    holds(65_534, "65534 bytes", async |n| {
        get(format!("a?{}", x(n - server.url.len() - 3))).await
    })
    .await;
    assert_eq!(server.requests().len(), 1);
    holds(10, "10 redirects", async |n| get(format!("hops/{n}")).await).await;
    holds(32 * MIB, "33554432 bytes", async |n| {
        get(format!("bytes/{n}")).await
    })
    .await;
}

#[tokio::test]
async fn claims_are_limited() {
    let (runner, _) = runner(ALLOW).await;
    let model = ScriptedModel::new()
        .call("lookup", json!({"order": "A"}))
        .say("done");
    let run = runner
        .run(&agent(&model, tools![lookup]), "go")
        .await
        .unwrap()
        .id();
    let claim = async |count: usize, path: String| {
        let payload =
            HandoffPayload::new(run, vec![HandoffClaim::field("lookup", path, 120); count]);
        let evaluation = evaluate_handoff(&payload, &runner).await;
        let refused = evaluation.outcome == ClaimOutcome::Error
            || format!("{evaluation:?}").contains("at most");
        anyhow::ensure!(
            !refused,
            "{:?} {:?}",
            evaluation.errors.first(),
            evaluation.per_claim[0].detail
        );
        Ok(())
    };
    holds(1000, "limit is 1000", async |n| {
        claim(n, "$.total".into()).await
    })
    .await;
    holds(512, "512 bytes", async |n| {
        claim(1, format!("$.{}", x(n - 2))).await
    })
    .await;
    holds(4, "4 filters", async |n| {
        claim(1, format!("${}", "[?@.a]".repeat(n))).await
    })
    .await;
    holds(2, "2 `..`", async |n| {
        claim(1, format!("${}", "..a".repeat(n))).await
    })
    .await;
    holds(8, "8 commas", async |n| {
        claim(1, format!("$[0{}]", ",0".repeat(n))).await
    })
    .await;
}

#[tokio::test]
async fn a_secret_is_looked_for_within_its_bounds() {
    for (length, is_removed) in [(7, false), (8, true), (8192, true), (8193, false)] {
        let runner = testing::runner().secret(x(length)).build().await.unwrap();
        let model = ScriptedModel::new();
        let model = model.call("give", json!({"bytes": length + 2})).say("done");
        runner
            .run(&agent(&model, tools![give]), "go")
            .await
            .unwrap()
            .finished()
            .unwrap();
        assert_eq!(
            model.tool_results() == ["[REDACTED]"],
            is_removed,
            "{length}"
        );
    }
}
