//! The short examples, one for each feature of the runtime.

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value::Value::{IntValue, StringValue};
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message as _;

use super::{Server, TempDir, example, exits, run};

#[tokio::test]
async fn each_short_example_prints_what_it_shows() {
    let rows = [
        (
            "streaming",
            "ALLOW count_stock\n-> 12\nThere are 12 boxes of tea.\nFinished in 2 turns.\n",
        ),
        ("typed_output", "Billing, priority 1, after 2 turns\n"),
        (
            "teams",
            "cashier waits to call refund({\"amount\":40})\n(refunded 40)\nYour 40 is on its way.\n",
        ),
        ("testing", "The price was read, and no order was sent.\n"),
        (
            "sessions",
            "(refunded 60)\nRefund me 60. Done. (4 messages so far)\nAnd again. I may not. (8 messages so far)\n\
             Bob: that session belongs to another actor",
        ),
    ];
    for (name, expected) in rows {
        let (printed, _) = run(name, 0).await;
        assert!(printed.starts_with(expected), "{printed}");
    }
}

#[tokio::test]
async fn a_collector_gets_one_trace_in_the_genai_conventions_with_no_content() {
    let (collector, folder) = (Server::start(|_| ()).await, TempDir::new().unwrap());
    exits(
        example(folder.path(), "otlp").env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url),
        0,
    )
    .await;

    let exports = collector
        .requests()
        .into_iter()
        .map(|request| ExportTraceServiceRequest::decode(request.body).unwrap());
    let scopes = exports
        .flat_map(|export| export.resource_spans)
        .flat_map(|resource| resource.scope_spans);
    let spans: Vec<Span> = scopes.flat_map(|scope| scope.spans).collect();
    let parent = |span: &Span| {
        spans
            .iter()
            .find(|other| other.span_id == span.parent_span_id)
            .map_or("", |it| &it.name)
    };
    let tree: Vec<_> = spans
        .iter()
        .map(|span| (parent(span), span.name.as_str()))
        .collect();
    let desk = "invoke_agent desk";
    let clerk = "invoke_agent clerk";
    let chat = "chat scripted";
    let check = "stage0_policy_check";
    let below_clerk = [chat, check, "execute_tool count_stock", chat].map(|name| (clerk, name));
    assert_eq!(
        tree,
        [
            &[(desk, chat), (desk, check)],
            &below_clerk[..],
            &[(desk, clerk), (desk, chat), ("", desk)]
        ]
        .concat()
    );

    let text = |text: &str| StringValue(text.into());
    for (name, key, value) in [
        (desk, "gen_ai.operation.name", text("invoke_agent")),
        (desk, "gen_ai.conversation.id", text("chat-7")),
        (desk, "gen_ai.usage.input_tokens", IntValue(0)),
        (desk, "gen_ai.provider.name", text("custom")),
        (clerk, "gen_ai.agent.name", text("clerk")),
        (clerk, "gen_ai.conversation.id", text("chat-7")),
        (chat, "gen_ai.conversation.id", text("chat-7")),
        (chat, "gen_ai.usage.cache_read.input_tokens", IntValue(0)),
        (
            "execute_tool count_stock",
            "gen_ai.conversation.id",
            text("chat-7"),
        ),
        (chat, "gen_ai.request.model", text("scripted")),
        (chat, "gen_ai.usage.output_tokens", IntValue(0)),
        (check, "verdict", text("ALLOW")),
        (
            "execute_tool count_stock",
            "gen_ai.tool.call.id",
            text("call_2"),
        ),
    ] {
        let attributes = &spans
            .iter()
            .find(|span| span.name == name)
            .unwrap()
            .attributes;
        let found = attributes
            .iter()
            .find(|attribute| attribute.key == key)
            .and_then(|found| found.value.clone()?.value);
        assert_eq!(found, Some(value), "{key} of {name}");
    }
    assert!(!format!("{spans:?}").contains("oolong"));
}
