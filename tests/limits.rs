//! The library's limits in docs/limits.md, each at its value and just past it. Those of MCP are in `mcp/limits.rs`.

use axum::http::StatusCode;
use axum::response::IntoResponse as _;
use toolgate::journal::{Bearer, HaltScope, Location, Person, Role, RunFilter};
use toolgate::openapi::Operation;
use toolgate::prelude::*;
use toolgate::record::{Event, KnownBy};
use toolgate::testing::{self, ScriptedModel};
use toolgate::{Definition, Endpoint, GuardError, ToolSpec};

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

#[tokio::test]
async fn a_guards_session_is_limited() {
    let guard = Guard::builder().policy("default = 'defer'".parse().unwrap());
    let pay = ToolSpec::new("pay", "Pay.", json!({"type": "object"}), &["payment"]);
    let guard = guard.store(Store::memory().unwrap()).tools([pay]);
    let guard = guard.build().await.unwrap();
    holds(512, "512 bytes", async |n| {
        Ok(guard.session(x(n)).await.map(drop)?)
    })
    .await;
    holds(512, "512 bytes", async |n| {
        Ok(guard.session("a").actor(x(n)).await.map(drop)?)
    })
    .await;
    holds(512, "512 bytes", async |n| {
        Ok(guard.session("b").agent(x(n)).await.map(drop)?)
    })
    .await;
    holds(256, "256 bytes", async |n| {
        Ok(guard.session("c").tenant(x(n)).await.map(drop)?)
    })
    .await;

    let session = guard.session("d").await.unwrap();
    holds(256, "256 bytes", async |n| {
        Ok(session.admit(&x(n), "{}").await.map(drop)?)
    })
    .await;
    holds(512, "at most 512", async |n| {
        Ok(session.admit_with_id(&x(n), "pay", "{}").await.map(drop)?)
    })
    .await;
    holds(32 * MIB, "33554432 bytes", async |n| {
        Ok(session.input(x(n)).await?)
    })
    .await;

    let session = guard.session("e").await.unwrap();
    for number in 1..=1001 {
        let admitted = session.admit("pay", json!({"number": number})).await;
        assert_eq!(
            matches!(admitted, Err(GuardError::Full(1000))),
            number > 1000
        );
    }
}

#[tokio::test]
async fn what_an_operator_stores_is_limited() {
    let (runner, _) = runner(ALLOW).await;
    let store = runner.store();
    let groups = |count: usize| (0..count).map(|n| format!("g{n}")).collect::<Vec<_>>();
    holds(32, "32 groups", async |n| {
        let groups = groups(n);
        let groups: Vec<_> = groups.iter().map(String::as_str).collect();
        Ok(store
            .add_token_in_groups("ann", Role::Viewer, &groups)
            .await
            .map(drop)?)
    })
    .await;
    holds(256, "1 to 256", async |n| {
        Ok(store
            .add_token_in_groups("bob", Role::Viewer, &[&x(n)])
            .await
            .map(drop)?)
    })
    .await;

    let sign_in = async |groups: Vec<String>| {
        let mut person = Person::new("cara", Role::Viewer, Default::default());
        person.groups = groups;
        let signed_in = store.sign_in(Bearer::Person(person), std::time::Duration::from_secs(60));
        Ok(signed_in.await.map(drop)?)
    };
    holds(256, "256 groups", async |n| sign_in(groups(n)).await).await;
    holds(16 << 10, "16384 bytes", async |n| sign_in(vec![x(n)]).await).await;

    let halt = async |scope: HaltScope, reason: String| {
        let store = store.acting_as("dan", KnownBy::TypedName);
        Ok(store.halt(scope, Some(&reason)).await?)
    };
    let all = HaltScope::everything;
    holds(512, "512 bytes", async |n| {
        halt(all().agent(&x(n)), x(1)).await
    })
    .await;
    holds(512, "512 bytes", async |n| {
        halt(all().tool(&x(n)), x(1)).await
    })
    .await;
    holds(4096, "4096 bytes", async |n| {
        halt(all(), x(n - "dan".len())).await
    })
    .await;
}

#[tokio::test]
async fn an_approvers_groups_are_limited() {
    let answer = async |groups: Vec<String>| {
        let (runner, _) = runner("default = 'defer'").await;
        let model = ScriptedModel::new().call("refund", json!({"order": "A", "amount": 1}));
        drop(runner.run(&agent(&model, tools![refund]), "go").await?);
        let id = runner.pending().await?[0].id;
        let answer = Answer::approve("ann").groups(groups);
        Ok(runner.store().answer(id, answer).await.map(drop)?)
    };
    holds(256, "256 groups", async |n| {
        answer((0..n).map(|n| n.to_string()).collect()).await
    })
    .await;
    holds(16 << 10, "16384 bytes", async |n| answer(vec![x(n)]).await).await;
}

#[tokio::test]
async fn a_rules_quorum_and_patterns_are_limited() {
    let rule = |keys: String| Policy::parse(&format!("[[rule]]\nverdict = 'defer'\n{keys}"));
    holds(32, "1 to 32", async |n| {
        Ok(rule(format!("quorum = {n}")).map(drop)?)
    })
    .await;
    let error = rule(r#"when = 'agent.matches("(a{1000}){1000}")'"#.into()).unwrap_err();
    assert!(error.to_string().contains("10485760"), "{error}");

    // Only an argument can hold a pattern that is longer than a condition.
    let rule = "default = 'allow'\n[[rule]]\nverdict = 'deny'\ntools = ['take']\nwhen = 'agent.matches(args.value)'";
    holds(4096, "4096 bytes", async |n| {
        let (runner, effects) = runner(rule).await;
        let model = ScriptedModel::new()
            .call("take", json!({"value": x(n)}))
            .say("done");
        let outcome = runner.run(&agent(&model, tools![take]), "go").await?;
        let record = runner.store().read_run(outcome.id()).await?;
        let decided = record
            .entries()
            .iter()
            .find(|entry| matches!(entry.event, Event::Decided(_)));
        anyhow::ensure!(
            !effects.all().is_empty(),
            "{}",
            format!("{decided:?}").replace("xx", "")
        );
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn an_openapi_description_is_limited() {
    let read =
        |text: String| Ok(Tools::from_openapi::<Api>(&text, [Operation::new("a")]).map(drop)?);
    let described = |parameter: &str, components: Value| {
        let get = json!({"operationId": "a", "parameters": [{"$ref": format!("#/x/{parameter}")}]});
        json!({"openapi": "3.1.0", "paths": {"/a": {"get": get}}, "x": components}).to_string()
    };
    let parameter = json!({"name": "q", "in": "query"});
    let short = described("p", json!({"p": parameter}));
    holds(64 * MIB, "67108864 bytes", async |n| {
        read(short.clone() + &" ".repeat(n - short.len()))
    })
    .await;
    holds(32, "32 references", async |n| {
        let mut chain = json!({"p1": parameter});
        for link in 2..=n {
            chain[format!("p{link}")] = json!({"$ref": format!("#/x/p{}", link - 1)});
        }
        read(described(&format!("p{n}"), chain))
    })
    .await;
}

/// Show a picture with so many groups of four bytes of base64.
#[function_tool(side_effects = [])]
fn draw(groups: usize) -> toolgate::Image {
    let mut bytes = b"\x89PNG\r\n\x1a\n".to_vec();
    bytes.resize(groups * 3, 0);
    toolgate::Image::from_bytes("image/png", &bytes)
}

#[tokio::test]
async fn the_model_is_told_of_a_picture_past_the_limit() {
    holds(5 * MIB / 4, "5 MiB", async |n| {
        let model = ScriptedModel::new()
            .call("draw", json!({"groups": n}))
            .say("done");
        let (runner, _) = runner(ALLOW).await;
        drop(runner.run(&agent(&model, tools![draw]), "go").await?);
        let told = model.tool_results().remove(0);
        anyhow::ensure!(!told.contains("MiB"), told);
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_query_id_is_limited() {
    holds(128, "at most 128", async |n| {
        let claim = json!({"action_name": "a", "claimed_value": 1, "query_id": x(n)});
        Ok(serde_json::from_value::<HandoffPayload>(json!({"claims": [claim]})).map(drop)?)
    })
    .await;
}

#[cfg(unix)]
#[tokio::test]
async fn the_links_in_a_path_are_limited() {
    let folder = tempfile::tempdir().unwrap();
    let link = |number: usize| {
        folder
            .path()
            .canonicalize()
            .unwrap()
            .join(number.to_string())
    };
    for number in 1..=41 {
        std::os::unix::fs::symlink(link(number - 1), link(number)).unwrap();
    }
    let policy = format!(
        "[[rule]]\ntools = ['take']\nverdict = 'allow'\nwhen = 'under(args.value, {:?})'",
        folder.path()
    );
    holds(40, "40 links", async |n| {
        let (runner, effects) = runner(&policy).await;
        let model = ScriptedModel::new()
            .call("take", json!({"value": link(n)}))
            .say("done");
        runner
            .run(&agent(&model, tools![take]), "go")
            .await?
            .finished()?;
        anyhow::ensure!(!effects.all().is_empty(), "{}", model.tool_results()[0]);
        Ok(())
    })
    .await;
}
