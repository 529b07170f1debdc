//! Secrets and refused answers go nowhere, and keeping them out destroys nothing.

use std::sync::{Arc, Mutex};

use toolgate::model::{Model, ModelError, ModelRequest};
use toolgate::record::{Reply, ToolCall};
use toolgate::testing::{self, FixedGate};

use super::*;

const SECRET: &str = "sk-marker-0123456789";

#[tokio::test]
async fn a_file_that_was_read_with_its_key_removed_is_not_written_back() {
    let project = Project::new("default = 'allow'");
    let builder = testing::runner()
        .policy(project.policy())
        .state(Effects::default());
    let runner = builder.secret(SECRET).build().await.unwrap();
    let path = project.path("settings");
    let content = format!("KEY={SECRET}");
    std::fs::write(&path, &content).unwrap();

    let read = call(&runner, "read_file", json!({"path": path})).await;
    assert_eq!(read, "KEY=[REDACTED]");
    for written in [&read, "https://a.test/?key=%5BREDACTED%5D", &content] {
        let told = call(
            &runner,
            "write_file",
            json!({"path": path, "content": format!("{written}\nDEBUG=1")}),
        )
        .await;
        assert!(
            told.starts_with("DENY") && told.contains("stands for a secret"),
            "{told}"
        );
    }
    assert_eq!(project.read("settings"), content);
}

/// Everything that hooks were shown, as text.
#[derive(Clone, Default)]
struct Shown(Arc<Mutex<String>>);

impl Shown {
    fn watch(&self, builder: RunnerBuilder) -> RunnerBuilder {
        let shown = self.clone();
        builder.on_event(move |_, event| *shown.0.lock().unwrap() += &format!("{event:?}"))
    }

    fn text(&self) -> String {
        self.0.lock().unwrap().clone()
    }
}

async fn exported(runner: &Runner, run: RunId) -> String {
    let mut bytes = Vec::new();
    runner
        .store()
        .read_run(run)
        .await
        .unwrap()
        .export(&mut bytes)
        .unwrap();
    String::from_utf8(bytes).unwrap()
}

#[tokio::test]
async fn no_kind_of_event_takes_a_secret_into_the_journal_or_to_a_hook() {
    let shown = Shown::default();
    let gate = FixedGate::new(
        "asks",
        Ok(Decision::defer(format!("Checked with {SECRET}."))),
    );
    let builder = testing::runner()
        .secret(SECRET)
        .gate(gate)
        .state(Effects::default());
    let runner = shown.watch(builder).build().await.unwrap();
    let model = ScriptedModel::new()
        .call("read_file", json!({"path": SECRET}))
        .say(format!("It is {SECRET}."));
    let agent = agent(&model, workbench());
    let input = [
        Message::user("Go."),
        Message::assistant(SECRET),
        Message::calls([ToolCall::new("1", "read_file", json!({"path": SECRET}))]),
        Message::tool("1", SECRET),
        Message::user("Go on."),
    ];
    let run = runner
        .run(&agent, input)
        .actor(Actor::new("ann").field("token", SECRET));
    let paused = run.await.unwrap().paused().unwrap();
    runner
        .reject(paused.pending()[0].id, "bob", format!("Use {SECRET}."))
        .await
        .unwrap();
    let finished = runner
        .resume(&agent, paused.id())
        .await
        .unwrap()
        .finished()
        .unwrap();

    assert_eq!(finished.output(), "It is [REDACTED].");
    let answer = runner
        .store()
        .approval(paused.pending()[0].id)
        .await
        .unwrap();
    for text in [
        exported(&runner, paused.id()).await,
        shown.text(),
        format!("{answer:?} {:?}", model.last_messages()),
    ] {
        assert!(!text.contains(SECRET), "{text}");
    }
    assert!(
        runner
            .store()
            .verify(runner.trusted_keys(), None, |_| {})
            .await
            .unwrap()
            .is_intact()
    );
}

/// It streams its key, and then fails with it.
struct Careless;

impl Model for Careless {
    fn name(&self) -> &str {
        "careless"
    }

    async fn respond(&self, request: ModelRequest<'_>) -> Result<Reply, ModelError> {
        request.emit(SECRET);
        Err(ModelError::other(format!("the key {SECRET} was refused")))
    }

    fn secrets(&self) -> Vec<&str> {
        vec![SECRET]
    }
}

#[tokio::test]
async fn a_custom_models_key_stays_out_of_its_stream_and_its_error() {
    let runner = testing::runner().build().await.unwrap();
    let mut stream = runner
        .run(
            &Agent::builder("test").model(Careless).build().unwrap(),
            "Go.",
        )
        .stream();
    let mut seen = String::new();
    while let Some(event) = stream.next().await {
        seen += &format!("{event:?}");
    }
    assert!(
        seen.contains("the key [REDACTED] was refused") && !seen.contains(SECRET),
        "{seen}"
    );
}

#[tokio::test]
async fn a_refused_answer_reaches_no_hook_no_stream_no_error_and_no_later_run() {
    let shown = Shown::default();
    let runner = shown
        .watch(testing::runner().state(Effects::default()))
        .build()
        .await
        .unwrap();
    let guarded = |model: &ScriptedModel| {
        let check = |text: String| async move {
            if text.contains("IBAN") {
                Err("private".into())
            } else {
                Ok(())
            }
        };
        Agent::builder("test")
            .model(model.clone())
            .tools(workbench())
            .output_guardrail(check)
            .build()
            .unwrap()
    };
    let mut beside_a_call =
        Reply::calls([ToolCall::new("1", "read_file", json!({"path": "none"}))]);
    beside_a_call.text = "Her number is DE89.".into();
    let leaking = ScriptedModel::new()
        .reply(beside_a_call)
        .say("Her IBAN is FR76.");

    let mut stream = runner
        .run(&guarded(&leaking), "Go.")
        .session("chat")
        .stream();
    let mut streamed = String::new();
    let error = loop {
        match stream.next().await.unwrap() {
            Ok(event) => streamed += &format!("{event:?}"),
            Err(error) => break error,
        }
    };
    assert!(matches!(error.kind(), RunErrorKind::OutputGuardrail(_)));
    for text in [streamed, shown.text()] {
        assert!(
            !text.contains("FR76") && !text.contains("DE89") && text.contains("Reply"),
            "{text}"
        );
    }

    let polite = ScriptedModel::new().say("").say("Hello.").say("Hello.");
    let next = runner
        .run(&guarded(&polite), "Hi.")
        .session("chat")
        .await
        .unwrap()
        .finished()
        .unwrap();
    let later = format!(
        "{:?} {:?} {:?}",
        error.messages(),
        polite.last_messages(),
        next.messages()
    );
    assert!(!later.contains("FR76"), "{later}");
    assert!(
        shown.text().contains("Hello."),
        "an answer that passes is shown"
    );
    assert!(
        exported(&runner, error.run_id().unwrap())
            .await
            .contains("FR76"),
        "the journal keeps what was written"
    );
}
