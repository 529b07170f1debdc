//! The tools that a server offers, and how they and their results look to a client.

use std::sync::Arc;

use rmcp::model::{self, CallToolResult, ContentBlock, ToolAnnotations};

use crate::guard::Toolbox;
use crate::mcp::McpError;
use crate::mcp::client::{Link, Offered, ResultForm, offer};
use crate::model::wire::WireSchema;
use crate::record::ToolResult;
use crate::tool::{Ordered, Schema};
use crate::{Guard, ToolSpec, Tools};

pub(super) struct ServedTools {
    pub(super) tools: Toolbox,
    pub(super) listed: Vec<model::Tool>,
    /// Its outputs are whole results of another server.
    relays: bool,
}

impl ServedTools {
    pub(super) async fn of_own(guard: &Guard, tools: Tools) -> Result<Self, McpError> {
        let tools = guard.offer(tools).await?;
        let listed = tools.all().iter().map(|tool| {
            let spec = tool.spec();
            labelled(
                model::Tool::new(
                    String::new(),
                    spec.description.clone(),
                    listed_schema(tool.definition().schema()),
                ),
                spec,
            )
        });
        Ok(Self {
            listed: listed.collect(),
            tools,
            relays: false,
        })
    }

    pub(super) async fn of_upstream(guard: &Guard, link: &Arc<Link>) -> Result<Self, McpError> {
        let offered = offer(
            guard.policy(),
            std::slice::from_ref(link),
            ResultForm::Whole,
        )?;
        let mut listed = Vec::new();
        let mut tools = Vec::new();
        for Offered { tool, definition } in offered {
            listed.push(labelled(definition, tool.spec()));
            tools.push(tool);
        }
        Ok(Self {
            tools: guard.offer(tools.into()).await?,
            listed,
            relays: true,
        })
    }

    /// The client gets what the journal has, so that no secret reaches it and nothing reaches it unrecorded.
    pub(super) fn reply(&self, result: &ToolResult) -> CallToolResult {
        let content = &result.content;
        if result.failed {
            return refusal(content.to_text());
        }
        let is_object = content.get().starts_with('{');
        if !is_object {
            return CallToolResult::success(vec![ContentBlock::text(content.to_text())]);
        }
        let reply = if self.relays {
            content.decode()
        } else {
            content.decode().map(CallToolResult::structured)
        };
        reply.unwrap_or_else(|error| {
            refusal(format!(
                "Error: the tool ran, but its output cannot be sent: {error}"
            ))
        })
    }
}

/// Clients hand a schema on to a model, so they get the form that providers take. One that names its draft goes as it
/// was declared, as the protocol requires.
fn listed_schema(schema: &Schema) -> model::JsonObject {
    let wire = WireSchema::of(schema);
    let form = if schema.as_value().get("$schema").is_some() {
        schema.as_value()
    } else {
        wire.loose()
    };
    let mut listed: model::JsonObject = serde_json::to_value(Ordered(form))
        .and_then(serde_json::from_value)
        .unwrap_or_default();
    // Clients insist on the type, and some on the properties.
    listed.insert("type".into(), "object".into());
    listed
        .entry("properties")
        .or_insert_with(|| model::JsonObject::new().into());
    listed
}

pub(super) fn refusal(text: impl Into<String>) -> CallToolResult {
    CallToolResult::error(vec![ContentBlock::text(text)])
}

/// Gives a tool the name and the hints that follow from its spec. A client may skip its own question for a read, so
/// a server's word for that is not handed on.
fn labelled(mut tool: model::Tool, spec: &ToolSpec) -> model::Tool {
    let mut hints = ToolAnnotations::new()
        .read_only(!spec.has_effects())
        .destructive(spec.has_effects());
    hints.idempotent_hint = Some(spec.idempotent || !spec.has_effects());
    hints.title = tool.annotations.and_then(|own| own.title);
    tool.name = spec.name.clone().into();
    tool.annotations = Some(hints);
    tool
}
