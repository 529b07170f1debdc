//! Exports a run's spans by OTLP over HTTP. Scripted models stand in for real ones.
//!
//! The collector is at `OTEL_EXPORTER_OTLP_ENDPOINT`, by default `http://localhost:4318`.

use anyhow::Context as _;
use opentelemetry::trace::TracerProvider as _;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;
use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;

/// Count the items in stock.
#[function_tool(side_effects = [])]
async fn count_stock(item: String) -> String {
    format!("12 boxes of {item}")
}

fn main() -> anyhow::Result<()> {
    // The exporter's HTTP client needs a TLS provider, even for plain HTTP.
    #[allow(deprecated, reason = "it is the provider that is compiled in")]
    let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
    let provider = SdkTracerProvider::builder()
        .with_batch_exporter(
            opentelemetry_otlp::SpanExporter::builder()
                .with_http()
                .build()?,
        )
        .with_resource(Resource::builder().with_service_name("stock-agent").build())
        .build();
    let spans = tracing_opentelemetry::layer().with_tracer(provider.tracer("toolgate"));
    tracing_subscriber::registry()
        .with(LevelFilter::INFO)
        .with(spans)
        .init();

    let answer = run();
    provider
        .force_flush()
        .context("no collector took the spans; start one, or set OTEL_EXPORTER_OTLP_ENDPOINT")?;
    println!("{}", answer?);
    Ok(provider.shutdown()?)
}

#[tokio::main]
async fn run() -> anyhow::Result<String> {
    let model = ScriptedModel::new()
        .call("count_stock", json!({"item": "oolong"}))
        .say("12 boxes of oolong.");
    let clerk = Agent::builder("clerk")
        .model(model)
        .tools(tools![count_stock])
        .build()?;
    let model = ScriptedModel::new()
        .call("clerk", json!({"input": "Count the oolong."}))
        .say("We have 12 boxes.");
    let desk = Agent::builder("desk")
        .model(model)
        .agent_tool(&clerk, "Knows the stock.")
        .build()?;

    let runner = testing::runner().build().await?;
    Ok(runner
        .run(&desk, "How much oolong is left?")
        .session("chat-7")
        .await?
        .finished()?
        .into_output())
}
