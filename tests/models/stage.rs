//! One API, plain or streamed, with a server that plays a list of responses and a runner to meet it.

use std::sync::atomic::{AtomicUsize, Ordering};

use toolgate::model::ModelError;
use toolgate::prelude::*;
use toolgate::{AgentBuilder, FinishedRun, Input, Run, testing};

use super::rules;
use super::wire::{Api, Turn, Wire};
use crate::support::{Effects, Server, lookup, refund};

/// An agent builder with the API's model, after the same settings whichever type that is.
macro_rules! builder {
    ($api:expr, $url:expr, |$model:ident| $settings:expr) => {
        match $api {
            Api::Chat => builder!(@ ChatCompletions, $url, $model, $settings),
            Api::Responses => builder!(@ Responses, $url, $model, $settings),
            Api::Anthropic => builder!(@ Anthropic, $url, $model, $settings),
        }
    };
    (@ $kind:ident, $url:expr, $model:ident, $settings:expr) => {{
        let $model = $kind::new($url, "m").unwrap();
        Agent::builder("test").model($settings)
    }};
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Case {
    pub(super) api: Api,
    pub(super) streamed: bool,
}

/// All six. Each is printed as it starts, so that a failure says which it was.
pub(super) fn cases() -> impl Iterator<Item = Case> {
    let cases = Api::ALL
        .into_iter()
        .flat_map(|api| [false, true].map(|streamed| Case { api, streamed }));
    cases.inspect(|case| println!("{case:?}"))
}

impl Case {
    pub(super) fn wire(self, turn: &Turn) -> Wire {
        match self.streamed {
            true => Wire::stream([self.api.sse(&self.api.events(turn))]),
            false => Wire::json(200, self.api.body(turn)),
        }
    }

    pub(super) async fn play(self, turns: &[Turn]) -> Stage {
        self.serve(turns.iter().map(|turn| self.wire(turn))).await
    }

    /// The last response answers every request after it too.
    pub(super) async fn serve(self, responses: impl IntoIterator<Item = Wire>) -> Stage {
        let responses: Vec<_> = responses.into_iter().collect();
        self.meet(
            Server::start(move |seen| responses[seen.number.min(responses.len() - 1)].clone())
                .await,
        )
        .await
    }

    /// Plays turns as the API's vendor would, with a 400 for a request that breaks one of its rules.
    pub(super) async fn enforce(self, turns: &[Turn]) -> Stage {
        self.refuse(turns, move |body| rules::check(self.api, body).err())
            .await
    }

    /// Plays turns, but answers 400 to each request that `objection` has words for. The last turn repeats.
    pub(super) async fn refuse(
        self,
        turns: &[Turn],
        objection: impl Fn(&Value) -> Option<String> + Send + Sync + 'static,
    ) -> Stage {
        let turns = turns.to_vec();
        let played = AtomicUsize::new(0);
        let server = Server::start(move |seen| match objection(&seen.json()) {
            Some(message) => Wire::json(
                400,
                json!({"error": {"type": "invalid_request_error", "message": message}}),
            ),
            None => self.wire(&turns[played.fetch_add(1, Ordering::SeqCst).min(turns.len() - 1)]),
        });
        self.meet(server.await).await
    }

    pub(super) async fn meet(self, server: Server) -> Stage {
        let effects = Effects::default();
        let runner = testing::runner()
            .policy(POLICY.parse().unwrap())
            .state(effects.clone())
            .build()
            .await
            .unwrap();
        Stage {
            case: self,
            url: format!("{}/v1", server.url),
            server,
            runner,
            effects,
        }
    }

    /// Takes a run to its outcome, and also returns the text that was streamed.
    pub(super) async fn drive<O: serde::de::DeserializeOwned + Send + 'static>(
        self,
        run: Run<O>,
    ) -> (Result<Outcome<O>, RunError>, String) {
        if !self.streamed {
            return (run.await, String::new());
        }
        let mut events = run.stream();
        let mut text = String::new();
        loop {
            match events.next().await.unwrap() {
                Ok(RunEvent::TextDelta(piece)) => text.push_str(&piece),
                Ok(RunEvent::Outcome(outcome)) => return (Ok(outcome), text),
                Ok(_) => {}
                Err(error) => return (Err(error), text),
            }
        }
    }
}

const POLICY: &str = "
default = 'allow'

[[rule]]
name = 'large'
tools = ['refund']
when = 'args.amount > 100'
verdict = 'defer'

[[rule]]
name = 'huge'
tools = ['refund']
when = 'args.amount > 1000'
verdict = 'deny'
";

pub(super) fn order(order: &str) -> Value {
    json!({"order": order})
}

pub(super) fn amount(amount: u32) -> Value {
    json!({"order": "A", "amount": amount})
}

pub(super) struct Stage {
    pub(super) case: Case,
    pub(super) url: String,
    pub(super) server: Server,
    pub(super) runner: Runner,
    pub(super) effects: Effects,
}

impl Stage {
    /// It has the two tools, and sends no request twice.
    pub(super) fn builder(&self) -> AgentBuilder {
        builder!(self.case.api, &self.url, |model| model.retries(0)).tools(tools![lookup, refund])
    }

    pub(super) fn agent(&self) -> Agent {
        self.builder().build().unwrap()
    }

    pub(super) async fn finish<O: serde::de::DeserializeOwned + Send + 'static>(
        &self,
        agent: &Agent<O>,
        input: impl Into<Input>,
    ) -> Result<FinishedRun<O>, RunError> {
        self.case
            .drive(self.runner.run(agent, input))
            .await
            .0
            .map(|outcome| outcome.finished().unwrap())
    }

    pub(super) async fn run(&self) -> Result<FinishedRun, RunError> {
        self.finish(&self.agent(), "go").await
    }

    pub(super) fn body(&self, request: usize) -> Value {
        self.server.requests()[request].json()
    }

    /// The schema of a tool in a request, and whether it is strict.
    pub(super) fn schema(&self, request: usize, tool: usize) -> (Value, bool) {
        let body = self.body(request);
        let (schema, strict) = rules::schema_of(&body["tools"][tool]);
        (schema.clone(), strict)
    }

    pub(super) fn conversation(&self, request: usize) -> Vec<Value> {
        let field = if self.case.api == Api::Responses {
            "input"
        } else {
            "messages"
        };
        self.body(request)[field].as_array().unwrap().clone()
    }

    /// The id and the arguments of each call in a request.
    pub(super) fn calls(&self, request: usize) -> Vec<(String, Value)> {
        let parsed = |text: &Value| serde_json::from_str(text.as_str().unwrap()).unwrap();
        let call = |part: Value| match part["type"].as_str()? {
            "function" => Some((text(&part["id"]), parsed(&part["function"]["arguments"]))),
            "function_call" => Some((text(&part["call_id"]), parsed(&part["arguments"]))),
            "tool_use" => Some((text(&part["id"]), part["input"].clone())),
            _ => None,
        };
        self.parts(request).filter_map(call).collect()
    }

    /// The id and the text of each result in a request.
    pub(super) fn results(&self, request: usize) -> Vec<(String, String)> {
        let result = |part: Value| match part["type"].as_str().or(part["role"].as_str())? {
            "tool" => Some((text(&part["tool_call_id"]), text(&part["content"]))),
            "function_call_output" => Some((text(&part["call_id"]), text(&part["output"]))),
            "tool_result" => Some((text(&part["tool_use_id"]), text(&part["content"]))),
            _ => None,
        };
        self.parts(request).filter_map(result).collect()
    }

    fn parts(&self, request: usize) -> impl Iterator<Item = Value> {
        self.conversation(request).into_iter().flat_map(|item| {
            item["tool_calls"]
                .as_array()
                .or(item["content"].as_array())
                .cloned()
                .unwrap_or_else(|| vec![item])
        })
    }
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().to_owned()
}

#[track_caller]
pub(super) fn model_error(error: &RunError) -> &ModelError {
    let RunErrorKind::Model(error) = error.kind() else {
        panic!("not the model's error: {error}")
    };
    error
}
