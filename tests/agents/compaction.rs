//! Long outputs and long sessions, against a model with a small window.

use std::sync::{Arc, Mutex};

use toolgate::model::{Model, ModelError, ModelRequest};
use toolgate::record::{Event, Reply, ToolCall};

use super::*;

const READ: &str = "toolgate_read_output";

/// Get a page of this many bytes.
#[function_tool(side_effects = [])]
async fn long_page(size: usize) -> String {
    format!("{}NEEDLE EVIL-9", "é ".repeat(size / 3))
}

/// It refuses what does not fit its window. `get N` makes it call `long_page`, and `pay ORDER` `refund`.
#[derive(Clone)]
struct Small {
    window: u64,
    /// Whether its refusal says how large the window is.
    tells: bool,
    log: Arc<Mutex<Log>>,
}

#[derive(Default)]
struct Log {
    requests: Vec<Vec<Message>>,
    refusals: usize,
    summaries: usize,
}

impl Small {
    fn new(window: u64) -> Self {
        Self {
            window,
            tells: true,
            log: Arc::default(),
        }
    }

    fn agent(&self) -> AgentBuilder {
        Agent::builder("test")
            .model(self.clone())
            .tools(tools![long_page, lookup, refund])
    }

    fn last(&self) -> Vec<Message> {
        self.log.lock().unwrap().requests.last().unwrap().clone()
    }
}

impl Model for Small {
    fn name(&self) -> &str {
        "small"
    }

    async fn respond(&self, request: ModelRequest<'_>) -> Result<Reply, ModelError> {
        let mut log = self.log.lock().unwrap();
        let tokens = request.messages().iter().map(Message::size).sum::<usize>() as u64 / 4;
        if tokens > self.window {
            log.refusals += 1;
            return Err(match self.tells {
                true => ModelError::context_overflow(self.window),
                false => ModelError::other("Your input exceeds the context window of this model."),
            });
        }
        if request.is_for_summary() {
            log.summaries += 1;
            return Ok(Reply::text("The user wants EVIL-9 refunded."));
        }
        log.requests.push(request.messages().to_vec());
        let call = |tool: &str, args: Value| Reply::calls([ToolCall::new("c", tool, args)]);
        let words: Vec<_> = match request.messages().last() {
            Some(Message::User { text, .. }) => text.split(' ').collect(),
            _ => Vec::new(),
        };
        Ok(match words[..] {
            ["get", size] => call("long_page", json!({"size": size.parse::<usize>().unwrap()})),
            ["pay", "it"] => call("refund", pay("EVIL-9", 5)),
            ["pay", "held"] => call("refund", pay("HELD-1", 5)),
            _ => Reply::text("An answer of some length. ".repeat(12)),
        })
    }
}

async fn say(runner: &Runner, agent: &Agent, text: impl Into<String>) -> FinishedRun {
    finish(runner.run(agent, text.into()).session("s")).await
}

#[tokio::test]
async fn a_huge_output_comes_in_parts_under_any_policy_and_the_journal_keeps_it_whole() {
    let only_pages = "[[rule]]\ntools = ['long_page']\nverdict = 'allow'";
    let (runner, _) = runner_with(|builder| builder.policy(only_pages.parse().unwrap())).await;
    let model = script()
        .call("long_page", json!({"size": 1_000_000}))
        .calls([
            (READ, json!({"output": 2, "offset": 50_000})),
            (READ, json!({"output": 2, "find": "NEEDLE"})),
            (READ, json!({"output": 0})),
        ])
        .say("ok");
    let agent = named("test", &model)
        .tools(tools![long_page])
        .build()
        .unwrap();
    let run = finish(runner.run(&agent, "go")).await;

    let [first, second, found, none] = &model.tool_results()[..] else {
        panic!()
    };
    assert!(
        first.len() < 51_000 && first.ends_with("with output 2 and offset 50000.)"),
        "{}",
        &first[49_000..]
    );
    assert!(second.contains("bytes 50000 to") && !second.contains("NEEDLE"));
    assert!(found.len() < 300 && found.contains("NEEDLE"), "{found}");
    assert!(none.contains("there is no output 0"), "{none}");
    let record = runner.store().read_run(run.id()).await.unwrap();
    assert!(record.messages()[2].size() > 1_000_000);
}

#[tokio::test]
async fn a_session_goes_on_past_the_window_and_between_compactions_only_grows() {
    for tells in [true, false] {
        let (runner, _) = runner().await;
        let model = Small {
            tells,
            ..Small::new(16_000)
        };
        let agent = model.agent().build().unwrap();
        let sizes = [300, 40_000, 2000, 100, 100_000, 900, 50, 9000];
        let mut compactions = 0;
        for number in 0..300 {
            let size = if number % 100 == 7 {
                1_000_000
            } else {
                sizes[number % 8]
            };
            let run = say(&runner, &agent, format!("get {size}")).await;
            assert_eq!(run.messages().len(), 4 * (number + 1));
            let record = runner.store().read_run(run.id()).await.unwrap();
            let events = record.entries().iter();
            compactions += events
                .filter(|entry| matches!(entry.event, Event::Compacted { .. }))
                .count();
        }

        let log = model.log.lock().unwrap();
        let rewrites = log
            .requests
            .windows(2)
            .filter(|pair| !pair[1].starts_with(&pair[0]))
            .count();
        assert!((1..=3).contains(&log.refusals), "{}", log.refusals);
        assert!(log.summaries > 0 && log.summaries < compactions);
        assert!(
            rewrites <= compactions && compactions < 75,
            "{rewrites} {compactions}"
        );
    }
}

#[tokio::test]
async fn one_run_is_compacted_too_and_keeps_the_users_request() {
    let (runner, _) = runner().await;
    let thinking = |model: ScriptedModel, _| {
        let call = ToolCall::new("c", "long_page", json!({"size": 3000}));
        model.reply(Reply {
            text: "Thinking. ".repeat(100),
            ..Reply::calls([call])
        })
    };
    let model = (0..18).fold(script(), thinking).say("done");
    let agent = named("test", &model)
        .tools(tools![long_page])
        .max_context_tokens(3000);
    finish(runner.run(&agent.build().unwrap(), "the request")).await;

    let sent = model.last_messages();
    assert_eq!(
        sent[1..3],
        [
            Message::assistant("A scripted summary."),
            Message::user("the request")
        ]
    );
    assert!(sent.iter().map(Message::size).sum::<usize>() < 9000);
}

#[tokio::test]
async fn a_summary_vouches_for_nothing_and_lifts_no_taint() {
    let (runner, effects) = runner().await;
    let model = Small::new(2000);
    let agent = model.agent().build().unwrap();
    say(&runner, &agent, "get 10").await;
    for _ in 0..40 {
        say(&runner, &agent, "go on").await;
    }
    let sent = model.last();
    assert_eq!(
        sent[1],
        Message::assistant("The user wants EVIL-9 refunded.")
    );
    assert!(
        !sent
            .iter()
            .any(|message| matches!(message, Message::Tool(_)))
    );

    let run = say(&runner, &agent, "pay it").await;
    testing::decisions(&runner, run.id())
        .await
        .unwrap()
        .assert_denied("refund");
    assert!(effects.all().is_empty());
}

#[tokio::test]
async fn a_resume_elsewhere_sees_the_same_context_and_asks_for_no_new_summary() {
    let (first, _) = runner().await;
    let model = Small::new(2000);
    let agent = model.agent().instructions("HELD-1").build().unwrap();
    for _ in 0..30 {
        say(&first, &agent, "go on").await;
    }
    let paused = first
        .run(&agent, "pay held")
        .session("s")
        .await
        .unwrap()
        .paused()
        .unwrap();
    let before = model.last();
    let summaries = model.log.lock().unwrap().summaries;

    let (second, effects) = runner_with(|builder| builder.store(first.store().clone())).await;
    second.approve(paused.pending()[0].id, "ann").await.unwrap();
    finish(second.resume(&agent, paused.id())).await;
    assert!(model.last().starts_with(&before) && summaries > 0);
    assert_eq!(
        (model.log.lock().unwrap().summaries, effects.all().len()),
        (summaries, 1)
    );
}

#[tokio::test]
async fn a_message_that_can_never_fit_fails_alone() {
    let (runner, _) = runner().await;
    let agent = Small::new(2000).agent().build().unwrap();
    say(&runner, &agent, "hello").await;
    let error = runner
        .run(&agent, "x".repeat(100_000))
        .session("s")
        .await
        .unwrap_err();
    assert!(
        error.to_string().contains("shorten the user's message"),
        "{error}"
    );
    say(&runner, &agent, "hello again").await;
}

#[tokio::test]
async fn the_application_can_write_the_summary() {
    let (runner, _) = runner().await;
    let model = Small::new(2000);
    let own = |old: Vec<Message>| async move { anyhow::Ok(format!("{} messages", old.len())) };
    let agent = model.agent().summary_with(own).build().unwrap();
    for _ in 0..30 {
        say(&runner, &agent, "go on").await;
    }
    assert!(
        matches!(&model.last()[1], Message::Assistant(summary) if summary.text.ends_with(" messages"))
    );
    assert_eq!(model.log.lock().unwrap().summaries, 0);
}

#[tokio::test]
async fn workers_that_take_turns_keep_one_conversation_and_one_total() {
    let (first, effects) = runner().await;
    let (second, _) =
        runner_with(|builder| builder.store(first.store().clone()).state(effects.clone())).await;
    let model = (0..6).fold(script(), |model, _| {
        model.call("refund", pay("A-1", 20)).say("ok")
    });
    let agent = named("test", &model).build().unwrap();
    for (number, runner) in [&first, &second, &second, &first, &second, &first]
        .into_iter()
        .enumerate()
    {
        assert_eq!(
            say(runner, &agent, "A-1").await.messages().len(),
            4 * (number + 1)
        );
    }
    assert_eq!(effects.all().len(), 5);
}
