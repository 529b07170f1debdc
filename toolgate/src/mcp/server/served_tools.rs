//! The tools that a server offers, and how they and their results look to a client.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::guard::Toolbox;
use crate::guard::served::Ran;
use crate::mcp::McpError;
use crate::mcp::client::{Catalog, Link, Listing, ResultForm, offer, reply_in_failure};
use crate::mcp::protocol::{Object, Reply};
use crate::model::wire::WireSchema;
use crate::record::Json;
use crate::tool::{Ordered, Schema};
use crate::{Definition, Guard, Tool, ToolSpec, Tools};

#[derive(Default)]
pub(super) struct ServedTools {
    pub(super) tools: Toolbox,
    /// What stands for reading resources and getting prompts. `tools/call` cannot reach these.
    pub(super) methods: Toolbox,
    /// The definitions for `tools/list`.
    pub(super) listed: Vec<Json>,
    /// Why a tool is not offered, by its name.
    pub(super) left_out: HashMap<String, String>,
    /// The agent of a program's own tools.
    pub(super) own_agent: Option<Arc<str>>,
    /// The server of each tool and method, and its name there.
    routes: HashMap<String, (Arc<Link>, String)>,
    listings: Vec<Arc<Listing>>,
}

impl ServedTools {
    pub(super) async fn of_own(
        guard: &Guard,
        agent: &Arc<str>,
        tools: Tools,
    ) -> Result<Self, McpError> {
        let tools = guard.offer(tools).await?;
        Ok(Self {
            listed: tools.all().iter().map(own_definition).collect(),
            tools,
            own_agent: Some(agent.clone()),
            ..Self::default()
        })
    }

    pub(super) async fn of_upstream(guard: &Guard, links: &[Arc<Link>]) -> Result<Self, McpError> {
        let Catalog {
            tools,
            methods,
            left_out,
            listings,
        } = offer(guard.policy(), links, ResultForm::Whole)?;
        let listed = tools
            .iter()
            .map(|offered| relayed_definition(offered.definition.clone(), offered.tool.spec()));
        let routes = tools.iter().chain(&methods).map(|offered| {
            let route = (offered.link.clone(), offered.own_name.clone());
            (offered.tool.spec().name.clone(), route)
        });
        Ok(Self {
            listed: listed.collect(),
            routes: routes.collect(),
            tools: guard
                .offer(tools.into_iter().map(|offered| offered.tool).collect())
                .await?,
            methods: guard
                .offer(methods.into_iter().map(|offered| offered.tool).collect())
                .await?,
            left_out,
            own_agent: None,
            listings,
        })
    }

    pub(super) fn is_made_from(&self, links: &[Arc<Link>]) -> bool {
        let is_current =
            |(listing, link): (&Arc<Listing>, &Arc<Link>)| Arc::ptr_eq(listing, &link.listing());
        self.listings.len() == links.len() && self.listings.iter().zip(links).all(is_current)
    }

    /// What the policy is checked against. A method counts once it is labelled, since no rule was written for it before.
    pub(super) fn definitions(&self) -> Vec<Arc<Definition>> {
        let mut definitions = self.methods.definitions();
        definitions.retain(|method| {
            let route = self.routes.get(&method.spec().name);
            route.is_some_and(|(link, own)| link.table.tools.contains_key(own))
        });
        definitions.extend(self.tools.definitions());
        definitions
    }

    pub(super) fn link_of(&self, tool: &str) -> Option<&Arc<Link>> {
        self.routes.get(tool).map(|(link, _)| link)
    }

    /// The name under which the gates know a method of this server.
    pub(super) fn name_of(&self, link: &Link, method: &str) -> Option<&str> {
        let mut routes = self.routes.iter();
        let found = routes.find(|(_, (other, own))| other.name == link.name && own == method);
        found.map(|(name, _)| name.as_str())
    }

    /// The client gets what the journal has, so that no secret reaches it and nothing reaches it unrecorded.
    ///
    /// `None` if the result is only a text: that of a program's own tool, or one of toolgate's.
    pub(super) fn reply(&self, ran: &Ran) -> Option<Reply> {
        let result = &ran.result;
        let content = &result.content;
        if self.own_agent.is_some() {
            let is_structured = !result.failed && content.get().starts_with('{');
            let reply =
                || text_result(content.get(), false).with("structuredContent", content.clone());
            return is_structured.then(|| Ok(reply().into()));
        }
        if !ran.is_edited {
            return relayed_reply(content, result.failed);
        }
        // A person edited the call. The model is told what ran, ahead of what the server said.
        let wrapped = Object::of(content).ok()?;
        let mut reply =
            Object::of(&relayed_reply(wrapped.get("result")?, result.failed)?.ok()?).ok()?;
        if let Some(mut blocks) = reply.read::<Vec<Json>>("content") {
            blocks.insert(
                0,
                Json::from(&json!({"type": "text", "text": wrapped.get("edit")?.get()})),
            );
            reply.set("content", Json::encode(&blocks).ok()?);
        }
        Some(Ok(reply.into()))
    }
}

/// What the server answered, if that is what the journal has.
fn relayed_reply(content: &Json, failed: bool) -> Option<Reply> {
    if failed {
        return reply_in_failure(&content.to_text());
    }
    content.get().starts_with('{').then(|| Ok(content.clone()))
}

pub(super) fn text_result(text: &str, is_error: bool) -> Object {
    Object::default()
        .with("content", &json!([{"type": "text", "text": text}]))
        .with("isError", &Value::Bool(is_error))
}

fn own_definition(tool: &Tool) -> Json {
    let spec = tool.spec();
    let hints = json!({
        "readOnlyHint": !spec.has_effects(),
        "destructiveHint": spec.has_effects(),
        "idempotentHint": spec.idempotent || !spec.has_effects(),
    });
    Object::default()
        .with("name", spec.name.as_str())
        .with("description", spec.description.as_str())
        .with("inputSchema", listed_schema(tool.definition().schema()))
        .with("annotations", &hints)
        .into()
}

/// Clients hand a schema on to a model, so they get the form that providers take. One that names its draft goes as it
/// was declared, as the protocol requires.
fn listed_schema(schema: &Schema) -> Object {
    let wire = WireSchema::of(schema);
    let form = if schema.as_value().get("$schema").is_some() {
        schema.as_value()
    } else {
        wire.loose()
    };
    let written = Json::encode(&Ordered(form)).and_then(|written| Object::of(&written));
    // Clients insist on the type, and some on the properties.
    let mut listed = written.unwrap_or_default().with("type", "object");
    if listed.get("properties").is_none() {
        listed.set("properties", Object::default());
    }
    listed
}

/// A client may skip its own question for a read, so a server's word for that stands only where the labels agree.
fn relayed_definition(mut definition: Object, spec: &ToolSpec) -> Json {
    let hints = definition.object("annotations");
    if spec.has_effects() && hints.read("readOnlyHint") == Some(true) {
        definition.set(
            "annotations",
            hints.with("readOnlyHint", &Value::Bool(false)),
        );
    }
    definition.with("name", spec.name.as_str()).into()
}
