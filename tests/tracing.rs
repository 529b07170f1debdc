//! The spans of a run: their names, fields and nesting, and what they leave out.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex};

use toolgate::RunnerBuilder;
use toolgate::prelude::*;
use toolgate::record::{Reply, Usage};
use toolgate::testing::{self, ScriptedModel};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Event};
use tracing_subscriber::Registry;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt as _};

use crate::gates::Attempt;
use crate::stage0::{answering, gated_by};

/// A span or an event.
#[derive(Debug, Clone, Default)]
struct Traced {
    name: &'static str,
    parent: Option<&'static str>,
    fields: BTreeMap<&'static str, String>,
}

impl Traced {
    fn get<const N: usize>(&self, names: [&str; N]) -> [&str; N] {
        names.map(|name| self.fields.get(name).map_or("(unset)", String::as_str))
    }
}

impl Visit for Traced {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.fields.insert(field.name(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn std::fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

#[derive(Clone, Default)]
struct Trace(Arc<Mutex<Vec<Traced>>>);

impl Trace {
    async fn of(tool: &str, builder: RunnerBuilder) -> (Self, Attempt) {
        Self::during(Attempt::of(tool, builder)).await
    }

    async fn during<T>(work: impl Future<Output = T>) -> (Self, T) {
        // With only one subscriber alive, tracing lets another test's thread switch a span off for the process.
        static SECOND: LazyLock<Dispatch> = LazyLock::new(|| Registry::default().into());
        LazyLock::force(&SECOND);
        let trace = Self::default();
        let _listening = tracing::subscriber::set_default(Registry::default().with(trace.clone()));
        (trace, work.await)
    }

    fn named(&self, name: &str) -> Vec<Traced> {
        self.0
            .lock()
            .unwrap()
            .iter()
            .filter(|traced| traced.name == name)
            .cloned()
            .collect()
    }
}

impl Layer<Registry> for Trace {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, Registry>) {
        let span = context.span(id).unwrap();
        let mut all = self.0.lock().unwrap();
        let mut traced = Traced {
            name: span.name(),
            parent: span.parent().map(|up| up.name()),
            ..Traced::default()
        };
        attributes.record(&mut traced);
        span.extensions_mut().insert(all.len());
        all.push(traced);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, Registry>) {
        let index = *context
            .span(id)
            .unwrap()
            .extensions()
            .get::<usize>()
            .unwrap();
        values.record(&mut self.0.lock().unwrap()[index]);
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, Registry>) {
        let mut traced = Traced {
            name: "event",
            ..Traced::default()
        };
        event.record(&mut traced);
        self.0.lock().unwrap().push(traced);
    }
}

const CHECK: [&str; 6] = [
    "tool_name",
    "verdict",
    "fault",
    "request_id",
    "policy_version",
    "risk_score",
];

fn reply(verdict: &str) -> Value {
    json!({"verdict": verdict, "request_id": "r-1", "policy_version": "pack@1", "risk_score": 8})
}

#[tokio::test]
async fn a_run_holds_its_model_requests_checks_and_tool_executions() {
    let (_server, stage0) = answering(200, reply("ALLOW")).await;
    let (trace, _) = Trace::of("refund", gated_by(stage0)).await;
    let inside: Vec<_> = trace
        .0
        .lock()
        .unwrap()
        .iter()
        .filter(|span| span.parent == Some("agent_run"))
        .map(|span| span.name)
        .collect();
    assert_eq!(
        inside,
        [
            "model_request",
            "stage0_policy_check",
            "tool_execution",
            "model_request"
        ]
    );
    assert!(
        trace.named("agent_run")[0].fields["run_id"]
            .parse::<RunId>()
            .is_ok()
    );
    assert_eq!(
        trace.named("tool_execution")[0].get(["tool_name", "success"]),
        ["refund", "true"]
    );
    assert_eq!(
        trace.named("model_request")[0].get(["gen_ai.request.model"]),
        ["scripted"]
    );
}

#[tokio::test]
async fn every_verdict_has_a_check_span_with_stage0s_fields() {
    for verdict in ["ALLOW", "DENY", "DEFER"] {
        let (_server, stage0) = answering(200, reply(verdict)).await;
        let (trace, _) = Trace::of("refund", gated_by(stage0)).await;
        assert_eq!(
            trace.named("stage0_policy_check")[0].get(CHECK),
            ["refund", verdict, "false", "r-1", "pack@1", "8.0"]
        );
        assert_eq!(
            trace.named("tool_execution").len(),
            usize::from(verdict == "ALLOW")
        );
    }
}

#[tokio::test]
async fn a_fault_has_a_check_span_that_tells_it_from_a_verdict() {
    let (_server, stage0) = answering(429, json!({"detail": {"request_id": "r-9"}})).await;
    let (trace, _) = Trace::of("refund", gated_by(stage0)).await;
    assert_eq!(
        trace.named("stage0_policy_check")[0].get(CHECK),
        ["refund", "DENY", "true", "r-9", "", "0.0"]
    );
}

#[tokio::test]
async fn the_policy_alone_fills_the_same_span() {
    let (trace, _) = Trace::of("refund", testing::runner()).await;
    let request = format!("{}/call_1", trace.named("agent_run")[0].fields["run_id"]);
    assert_eq!(
        trace.named("stage0_policy_check")[0].get(CHECK),
        ["refund", "DENY", "false", &request, "builtin", "0.0"]
    );
}

#[tokio::test]
async fn no_argument_or_output_is_traced_at_any_level() {
    for tool in ["lookup", "refund"] {
        let (trace, attempt) = Trace::of(tool, testing::runner()).await;
        let everything = format!("{:?}", trace.0.lock().unwrap());
        assert!(format!("{:?}", attempt.model.last_messages()).contains("order-of-ann"));
        assert!(
            everything.contains(tool) && !everything.contains("order-of-ann"),
            "{everything}"
        );
    }
}

#[tokio::test]
async fn spans_have_every_count_the_kind_of_error_and_after_a_resume_the_conversation() {
    let usage = Usage {
        input_tokens: 9,
        output_tokens: 5,
        cached_tokens: 4,
        cache_write_tokens: 3,
        reasoning_tokens: 2,
    };
    let runner = testing::runner().build().await.unwrap();
    let agent = |model| crate::support::agent(&model, tools![]);
    let (trace, ()) = Trace::during(async {
        let error = runner
            .run(&agent(ScriptedModel::new()), "go")
            .session("chat-7")
            .await
            .unwrap_err();
        let working = agent(ScriptedModel::new().reply(Reply {
            usage,
            ..Reply::text("ok")
        }));
        runner
            .resume(&working, error.run_id().unwrap())
            .await
            .unwrap()
            .finished()
            .unwrap();
    })
    .await;

    let counts = [
        "gen_ai.usage.cache_read.input_tokens",
        "gen_ai.usage.cache_creation.input_tokens",
        "gen_ai.usage.reasoning.output_tokens",
    ];
    let labels = [
        "gen_ai.provider.name",
        "gen_ai.conversation.id",
        "error.type",
    ];
    for (name, error) in [("agent_run", "Model"), ("model_request", "_OTHER")] {
        let spans = trace.named(name);
        assert_eq!(spans[0].get(labels), ["custom", "chat-7", error]);
        assert_eq!(spans[1].get(labels), ["custom", "chat-7", "(unset)"]);
        assert_eq!(spans[1].get(counts), ["4", "3", "2"]);
    }
}
