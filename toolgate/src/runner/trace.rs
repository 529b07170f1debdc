//! The spans of agents, in OpenTelemetry's GenAI conventions.

use tracing::Span;
use tracing::field::Empty;

use super::RunErrorKind;
use super::agent::AgentConfig;
use crate::model::trace_error;
use crate::record::{Start, Thread};

/// The run's id, its session and its usage are filled in once they are known.
pub(super) fn run_span(agent: &AgentConfig) -> Span {
    let model = agent.models.first();
    tracing::info_span!(
        "agent_run",
        run_id = Empty,
        otel.name = format_args!("invoke_agent {}", agent.name),
        otel.status_code = Empty,
        error.type = Empty,
        gen_ai.operation.name = "invoke_agent",
        gen_ai.agent.name = &*agent.name,
        gen_ai.provider.name = model.map(|model| model.provider.as_str()),
        gen_ai.request.model = model.map(|model| model.name.as_str()),
        gen_ai.conversation.id = Empty,
        gen_ai.usage.input_tokens = Empty,
        gen_ai.usage.output_tokens = Empty,
        gen_ai.usage.cache_read.input_tokens = Empty,
        gen_ai.usage.cache_creation.input_tokens = Empty,
        gen_ai.usage.reasoning.output_tokens = Empty,
    )
}

pub(super) fn sub_agent_span(agent: &AgentConfig, call: Thread, run: &Start) -> Span {
    let model = agent.models.first();
    tracing::info_span!(
        "sub_agent",
        otel.name = format_args!("invoke_agent {}", agent.name),
        otel.status_code = Empty,
        error.type = Empty,
        gen_ai.operation.name = "invoke_agent",
        gen_ai.agent.name = &*agent.name,
        gen_ai.provider.name = model.map(|model| model.provider.as_str()),
        gen_ai.request.model = model.map(|model| model.name.as_str()),
        gen_ai.conversation.id = run.session.as_deref(),
        gen_ai.tool.call.id = call.map(tracing::field::display),
    )
}

/// Marks an agent's span as failed, if it did. The error's type is the name of its variant, such as `MaxTurns`.
pub(super) fn failure(span: &Span, error: Option<&RunErrorKind>) {
    if let Some(error) = error {
        let shown = format!("{error:?}");
        trace_error(
            span,
            shown
                .split(|character: char| !character.is_alphanumeric())
                .next()
                .unwrap_or_default(),
        );
    }
}
