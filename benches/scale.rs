//! Each feature at a usual size and at ten times that. Work that grows with its input shows a ratio near 10.

mod workload;

use toolgate::prelude::*;
use toolgate::record::ToolCall;
use toolgate::testing::{CannedHttp, PolicyTest, ScriptedModel};
use toolgate::{AgentBuilder, Tool, ToolSpec};
use workload::{Repeater, agent, mebibytes, micros, read, run, runner};

async fn row(name: &str, size: usize, measure: impl AsyncFn(usize) -> f64) {
    let least = async |size| measure(size).await.min(measure(size).await);
    let (usual, large) = (least(size).await, least(size * 10).await);
    println!(
        "| {name} | {size} | {:.2} | {:.2} | {:.1} |",
        usual / 1000.0,
        large / 1000.0,
        large / usual
    );
}

/// The CPU of one run on SQLite.
async fn one_run(agent: Agent) -> f64 {
    let folder = tempfile::tempdir().unwrap();
    micros(run(
        &runner(Some(&folder)).await.build().await.unwrap(),
        &agent,
        1,
        1,
    ))
    .await
}

async fn many_tools(count: usize) -> f64 {
    micros(async {
        let schema = json!({"type": "object", "properties": {"path": {"type": "string"}, "size": {"type": "integer"}}});
        let tool = |n| {
            Tool::new(ToolSpec::new(format!("tool_{n}"), "A tool.", schema.clone(), &[]), |_| async { anyhow::Ok(1) })
                .unwrap()
        };
        let model = Repeater { call: ToolCall::new("", "tool_7", "{}"), calls: 8 };
        one_run(Agent::builder("bench").model(model).tools((0..count).map(tool).collect::<Tools>()).build().unwrap())
            .await
    })
    .await
}

/// A private read whose output taints, and then so many mails to an address that stands in it.
async fn mail_after_output(size: usize, mails: usize) -> f64 {
    #[function_tool(side_effects = [], readers = ["$[*].email"])]
    async fn customers(size: usize) -> Vec<Value> {
        let row = |n| json!({"id": n, "email": format!("c{n}@a.test"), "note": "Said \"thanks\".\nSee https://a.test/n"});
        (0..size / 100).map(row).collect()
    }
    #[function_tool(side_effects = ["communication"])]
    async fn mail(#[recipient] to: String, number: usize) -> usize {
        to.len() + number
    }
    let mut model = ScriptedModel::new().call("customers", json!({"size": size}));
    for number in 0..mails {
        model = model.call("mail", json!({"to": "c1@a.test", "number": number}));
    }
    // A picture in the answer makes the run index what it saw.
    let answer = if mails > 0 {
        "![a](https://a.test/n)"
    } else {
        "done"
    };
    let agent = Agent::builder("bench")
        .model(model.say(answer))
        .tools(tools![customers, mail])
        .build()
        .unwrap();
    let folder = tempfile::tempdir().unwrap();
    let runner = runner(Some(&folder)).await.build().await.unwrap();
    micros(async { runner.run(&agent, "go").await.unwrap().finished().unwrap() }).await
}

/// A whole session on one runner, or one more run of it on another.
async fn session(runs: usize, elsewhere: bool) -> f64 {
    let (runner, agent) = (
        runner(None).await.build().await.unwrap(),
        agent("read", 1, 10, 100),
    );
    let whole = micros(async {
        for _ in 0..runs {
            runner
                .run(&agent, "go")
                .session("chat")
                .await
                .unwrap()
                .finished()
                .unwrap();
        }
    })
    .await;
    if !elsewhere {
        return whole;
    }
    let other = Runner::builder()
        .store(runner.store().clone())
        .trust([runner.public_key()])
        .build()
        .await
        .unwrap();
    micros(async { other.run(&agent, "go").session("chat").await.unwrap() }).await
}

async fn resume(calls: usize) -> f64 {
    let runner = runner(None).await.build().await.unwrap();
    let with_turns = |turns: usize| {
        let model = Repeater {
            call: ToolCall::new("", "read", json!({"path": "p", "size": 1000})),
            calls,
        };
        Agent::builder("bench")
            .model(model)
            .tools(tools![read])
            .max_turns(turns.try_into().unwrap())
            .build()
            .unwrap()
    };
    let id = runner
        .run(&with_turns(calls), "go")
        .await
        .unwrap_err()
        .run_id()
        .unwrap();
    micros(async {
        runner
            .resume(&with_turns(calls + 1), id)
            .await
            .unwrap()
            .finished()
            .unwrap()
    })
    .await
}

/// A hundred effects, while so many others of the same tool wait for a person to say whether they happened.
async fn beside_unknown_outcomes(count: usize) -> f64 {
    #[function_tool(side_effects = ["payment"])]
    async fn pay(#[inject] call: CallInfo, #[destination] to: String) -> anyhow::Result<()> {
        match to.as_str() {
            "up" => Ok(()),
            _ => Err(call.outcome_unknown("no answer").into()),
        }
    }
    let paying = |to: &str, calls| {
        let call = ToolCall::new("", "pay", json!({"to": to}));
        let agent = Agent::builder("bench").model(Repeater { call, calls });
        agent.tools(tools![pay]).max_turns(200).build().unwrap()
    };
    let folder = tempfile::tempdir().unwrap();
    let runner = runner(Some(&folder)).await.build().await.unwrap();
    for number in 0..count {
        let lost = runner.run(&paying(&format!("down-{number}"), 1), "go");
        lost.await.unwrap().paused().unwrap();
    }
    micros(run(&runner, &paying("up", 100), 1, 1)).await
}

async fn claims(count: usize) -> f64 {
    #[function_tool(side_effects = [])]
    async fn list(size: usize) -> Vec<Value> {
        (0..size)
            .map(|n| json!({"id": n, "name": "a small thing"}))
            .collect()
    }
    let (runner, model) = (
        runner(None).await.build().await.unwrap(),
        Repeater {
            call: ToolCall::new("", "list", json!({"size": count * 10})),
            calls: 1,
        },
    );
    let id = runner
        .run(
            &Agent::builder("bench")
                .model(model)
                .tools(tools![list])
                .build()
                .unwrap(),
            "go",
        )
        .await
        .unwrap()
        .id();
    let payload = HandoffPayload::new(
        id,
        (0..count).map(|n| HandoffClaim::field("list", format!("$[{n}].id"), n)),
    );
    micros(async {
        assert_eq!(
            evaluate_handoff(&payload, &runner).await.outcome,
            ClaimOutcome::Pass
        )
    })
    .await
}

async fn decisions_with_history(calls: usize) -> f64 {
    let policy = "[[rule]]\nwhen = 'run.sum(\"write\", \"size\") < 1e9 && run.count(\"write\") < 1000000'\nverdict = 'allow'";
    let test = PolicyTest::new(
        policy.parse().unwrap(),
        tools![workload::write].definitions().unwrap(),
    )
    .unwrap();
    let calls: Vec<_> = (0..calls)
        .map(|n| json!({"tool": "write", "args": {"path": format!("p{n}"), "size": n}}))
        .collect();
    let run = PolicyTest::parse_line(&json!({"input": "go", "calls": calls}).to_string())
        .unwrap()
        .unwrap();
    micros(async {
        assert!(
            test.run(&run)
                .await
                .unwrap()
                .iter()
                .all(|call| call.verdict == Verdict::Allow)
        )
    })
    .await
}

/// A model's client alone: its replies are canned, and every one asks for a call until the turns run out.
async fn api(builder: AgentBuilder, reply: String, turns: usize, streamed: bool) -> f64 {
    let canned = CannedHttp::new().on("https://model.test/{*rest}", reply);
    let runner = runner(None)
        .await
        .canned_http(&canned)
        .build()
        .await
        .unwrap();
    let agent = builder
        .tools(tools![read])
        .max_turns(turns.try_into().unwrap())
        .build()
        .unwrap();
    micros(async {
        let error = match streamed {
            false => runner.run(&agent, "go").await.unwrap_err(),
            true => futures_util::TryStreamExt::try_for_each(
                runner.run(&agent, "go").stream(),
                |_| async { Ok(()) },
            )
            .await
            .unwrap_err(),
        };
        assert!(matches!(error.kind(), RunErrorKind::MaxTurns(_)), "{error}");
    })
    .await
}

/// An API's name, an agent that uses it, a plain reply, and a stream's events.
type Script<'a> = (&'a str, &'a dyn Fn() -> AgentBuilder, Value, Vec<Value>);

async fn apis() {
    let (url, named, input) = (
        "https://model.test",
        || Agent::builder("bench"),
        json!({"path": "p", "size": 10}),
    );
    let chat = json!({"tool_calls": [{"index": 0, "id": "a", "function": {"name": "read", "arguments": input.to_string()}}]});
    let response = json!({"status": "completed", "output": [{"type": "function_call", "call_id": "a", "name": "read", "arguments": input.to_string()}]});
    let block = json!({"type": "tool_use", "id": "a", "name": "read", "input": input});
    let start = |index, block: &Value| json!({"type": "content_block_start", "index": index, "content_block": block});
    let scripts: [Script<'_>; 3] = [
        (
            "Chat Completions",
            &|| named().model(ChatCompletions::new(url, "m").unwrap()),
            json!({"choices": [{"message": chat}]}),
            vec![
                json!({}),
                json!({"choices": [{"delta": {"content": "word "}}]}),
                json!({"choices": [{"delta": chat, "finish_reason": "tool_calls"}]}),
            ],
        ),
        (
            "Responses",
            &|| named().model(Responses::new(url, "m").unwrap()),
            response.clone(),
            vec![
                json!({}),
                json!({"type": "response.output_text.delta", "delta": "word "}),
                json!({"type": "response.completed", "response": response}),
            ],
        ),
        (
            "Anthropic",
            &|| named().model(Anthropic::new(url, "m").unwrap()),
            json!({"content": [block], "stop_reason": "tool_use"}),
            vec![
                start(0, &json!({"type": "text", "text": ""})),
                json!({"type": "content_block_delta", "index": 0, "delta": {"text": "word "}}),
                start(1, &block),
                json!({"type": "message_delta", "delta": {"stop_reason": "tool_use"}}),
                json!({"type": "message_stop"}),
            ],
        ),
    ];
    for (name, builder, reply, events) in scripts {
        row(&format!("{name}, turns"), 20, async |turns| {
            api(builder(), reply.to_string(), turns, false).await
        })
        .await;
        // The second event is the one that is repeated.
        let stream = |chunks| {
            events
                .iter()
                .zip(0..)
                .map(|(event, at)| {
                    format!("data: {event}\n\n").repeat(if at == 1 { chunks } else { 1 })
                })
                .collect()
        };
        row(
            &format!("{name}, streamed chunks"),
            10_000,
            async |chunks| api(builder(), stream(chunks), 1, true).await,
        )
        .await;
    }
}

#[tokio::main]
async fn main() {
    println!(
        "| Work | Size | ms of CPU | ms at ten times the size | Ratio |\n|---|---|---|---|---|"
    );
    row("Start-up and a run, tools", 100, many_tools).await;
    row("A read, bytes of arguments", 100 << 10, async |size| {
        one_run(agent("read", 1, size, 0)).await
    })
    .await;
    row("An effect, bytes of arguments", 100 << 10, async |size| {
        one_run(agent("write", 1, size, 0)).await
    })
    .await;
    row("A read, bytes of trusted output", 1 << 20, async |size| {
        one_run(agent("read", 1, 1, size)).await
    })
    .await;
    row(
        "A private read, bytes of tainting output",
        1 << 20,
        async |size| mail_after_output(size, 0).await,
    )
    .await;
    row(
        "The same, then five mails and a picture",
        1 << 20,
        async |size| mail_after_output(size, 5).await,
    )
    .await;
    row("One run, calls", 1000, async |calls| {
        one_run(agent("read", calls, 10, 100)).await
    })
    .await;
    row("A whole session, runs", 100, async |runs| {
        session(runs, false).await
    })
    .await;
    row("Its next run on another worker, runs", 100, async |runs| {
        session(runs, true).await
    })
    .await;
    row("Resuming, calls so far", 200, resume).await;
    row(
        "100 effects, unknown outcomes",
        100,
        beside_unknown_outcomes,
    )
    .await;
    row("Claims, each on ten records", 100, claims).await;
    row(
        "Decisions that read the history, calls",
        1000,
        decisions_with_history,
    )
    .await;
    apis().await;
    let (mut few, mut many) = (f64::MAX, f64::MAX);
    for _ in 0..5 {
        (few, many) = (
            few.min(decisions_with_history(10).await),
            many.min(decisions_with_history(10_000).await),
        );
    }
    println!(
        "\nA decision takes {:.1} µs in a run of 10 calls, and {:.1} in one of 10,000.",
        few / 10.0,
        many / 10_000.0
    );
    println!("Peak memory: {:.0} MiB", mebibytes("VmHWM"));
}
