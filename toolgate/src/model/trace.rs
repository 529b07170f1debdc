//! The span of a model's turn, in OpenTelemetry's GenAI conventions.

use std::borrow::Cow;

use tracing::field::Empty;
use tracing::{Instrument as _, Span};

use super::configured::ConfiguredModel;
use super::error::ModelError;
use super::request::ModelRequest;
use crate::record::{Reply, Usage};

/// Takes a turn within a span. `session` is the conversation's id, if it has one.
pub(crate) async fn traced(
    model: &ConfiguredModel,
    request: ModelRequest<'_>,
    session: Option<&str>,
) -> Result<Reply, ModelError> {
    let span = tracing::info_span!(
        "model_request",
        otel.name = format_args!("chat {}", model.name),
        otel.kind = "client",
        otel.status_code = Empty,
        error.type = Empty,
        gen_ai.operation.name = "chat",
        gen_ai.provider.name = model.provider,
        gen_ai.conversation.id = session,
        gen_ai.request.model = model.name,
        gen_ai.request.stream = request.is_streaming().then_some(true),
        gen_ai.output.type = request.output.map(|_| "json"),
        gen_ai.usage.input_tokens = Empty,
        gen_ai.usage.output_tokens = Empty,
        gen_ai.usage.cache_read.input_tokens = Empty,
        gen_ai.usage.cache_creation.input_tokens = Empty,
        gen_ai.usage.reasoning.output_tokens = Empty,
    );
    let result = model
        .model
        .as_ref()
        .respond_boxed(request)
        .instrument(span.clone())
        .await;
    match &result {
        Ok(reply) => trace_usage(&span, reply.usage),
        Err(error) => trace_error(&span, &error_type(error)),
    }
    result
}

/// Fills in those of the counts that a span declares.
pub(crate) fn trace_usage(span: &Span, usage: Usage) {
    for (field, count) in [
        ("gen_ai.usage.input_tokens", usage.input_tokens),
        ("gen_ai.usage.output_tokens", usage.output_tokens),
        ("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens),
        (
            "gen_ai.usage.cache_creation.input_tokens",
            usage.cache_write_tokens,
        ),
        (
            "gen_ai.usage.reasoning.output_tokens",
            usage.reasoning_tokens,
        ),
    ] {
        // OpenTelemetry has no unsigned integers, and would get one as text.
        span.record(field, i64::try_from(count).unwrap_or(i64::MAX));
    }
}

/// Marks a span as failed. `kind` is one of a few fixed words, and never a message.
pub(crate) fn trace_error(span: &Span, kind: &str) {
    span.record("otel.status_code", "ERROR")
        .record("error.type", kind);
}

fn error_type(error: &ModelError) -> Cow<'static, str> {
    match error {
        ModelError::Api {
            status: Some(status),
            ..
        } => status.to_string().into(),
        ModelError::Api { .. } => "api".into(),
        ModelError::Http(error) if error.is_timeout() => "timeout".into(),
        ModelError::Http(error) if error.is_blocked() => "blocked".into(),
        ModelError::Http(_) => "connection".into(),
        ModelError::Refused(_) => "refused".into(),
        ModelError::Truncated(_) => "truncated".into(),
        ModelError::Incomplete => "incomplete".into(),
        ModelError::Unusable(_) => "unusable".into(),
        ModelError::Malformed(_) => "malformed".into(),
        ModelError::Key(_) => "key".into(),
        ModelError::Other(_) => "_OTHER".into(),
    }
}
