//! Turns what servers list into tools: named, labelled, and held to their pins.

use std::collections::HashSet;
use std::sync::Arc;

use rmcp::ServiceError;
use rmcp::model::{self, CallToolRequest, CallToolRequestParams, ClientRequest, ServerResult};
use serde_json::Value;

use super::link::{Link, Listed, Target, Version};
use super::{ResultForm, remote};
use crate::gate::policy::McpLabels;
use crate::guard::{CallInfo, Failure, Needs, Output, Standing};
use crate::mcp::McpError;
use crate::record::Digest;
use crate::tool::nearest;
use crate::{ConfigError, Decision, Fault, InvalidTool, Permit, Policy, Tool, ToolSpec, Tools};
use toolgate_core::policy::{McpServers, legal_name};

/// A tool, and the definition that it was made from.
pub(crate) struct Offered {
    pub(crate) tool: Tool,
    pub(crate) definition: model::Tool,
}

/// Makes the tools of some servers, each from its pinned definition, so that no model reads a change unaccepted.
pub(crate) fn offer(
    policy: &Policy,
    links: &[Arc<Link>],
    form: ResultForm,
) -> Result<Vec<Offered>, McpError> {
    let mut servers = McpServers(
        policy
            .mcp_servers()
            .into_iter()
            .map(|(name, server)| (name, server.tools))
            .collect(),
    );
    servers.0.extend(
        links
            .iter()
            .map(|link| (link.name.clone(), link.table.tools.clone())),
    );
    let labelled = servers.names();
    // A server must not be able to take the name of another tool, and with it that tool's place.
    let linked = Tools::registered().definitions().unwrap_or_default();
    let mut taken: HashSet<_> = labelled
        .values()
        .cloned()
        .chain(linked.iter().map(|tool| tool.spec().name.clone()))
        .collect();

    let mut offered = Vec::new();
    for link in links {
        let server = link.name.as_str();
        let listing = link.listing();
        for missing in link
            .table
            .tools
            .keys()
            .filter(|name| listing.get(name).is_none())
        {
            let hint = nearest(
                missing,
                listing.tools.iter().map(|listed| &listed.current.tool.name),
            );
            tracing::warn!(
                "[mcp.{server}.tools] labels `{missing}`, which the server does not list{hint}"
            );
        }
        let mut versions: Vec<_> = listing.tools.iter().map(|listed| &listed.pinned).collect();
        // Those that can keep their spelling choose first.
        versions.sort_by_key(|version| legal_name(&version.tool.name) != version.tool.name);
        for version in versions {
            let own = &*version.tool.name;
            let name = match labelled.get(&(server, own)) {
                Some(name) => name.clone(),
                None => reserve_name(server, own, &mut taken),
            };
            match make_tool(link, version, name, form) {
                Ok(tool) => offered.push(Offered {
                    tool,
                    definition: version.tool.clone(),
                }),
                Err(error) if link.table.tools.contains_key(own) => {
                    return Err(ConfigError::from(error).into());
                }
                Err(error) => {
                    tracing::warn!("a tool of the MCP server `{server}` is left out: {error}")
                }
            }
        }
    }
    Ok(offered)
}

/// Takes the first name that is free: the tool's own, that after its server's, or that with a number.
fn reserve_name(server: &str, tool: &str, taken: &mut HashSet<String>) -> String {
    let long = legal_name(&format!("{server}_{tool}"));
    let numbered = (2..).map(|number: u32| format!("{long:.56}_{number}"));
    let mut names = [legal_name(tool), long.clone()].into_iter().chain(numbered);
    let name = names.find(|name| !taken.contains(name)).unwrap_or_default();
    taken.insert(name.clone());
    name
}

/// Where a tool's side effects come from.
#[derive(Clone, Copy, PartialEq)]
enum Labelled {
    ByOperator,
    ByHint,
    Not,
}

/// One tool of one server.
struct UpstreamTool {
    link: Arc<Link>,
    own_name: String,
    labelled: Labelled,
    form: ResultForm,
}

fn make_tool(
    link: &Arc<Link>,
    version: &Version,
    name: String,
    form: ResultForm,
) -> Result<Tool, InvalidTool> {
    let definition = &version.tool;
    let (labels, labelled) = match link.table.tools.get(&*definition.name) {
        Some(labels) => (labels.clone(), Labelled::ByOperator),
        None if link.table.trust_read_only_hints && version.claims_to_read() => {
            (McpLabels::default(), Labelled::ByHint)
        }
        None => (McpLabels::unlabelled(), Labelled::Not),
    };
    let description = definition.description.as_deref().unwrap_or_default();
    let mut spec = ToolSpec::new(
        name,
        description,
        Value::Object((*definition.input_schema).clone()),
        &[],
    );
    labels.apply_to(&mut spec);
    spec.trusted_output = form.trust(spec.trusted_output);
    if form == ResultForm::Whole {
        spec.move_paths_below("structuredContent");
    }
    spec.http = matches!(link.target, Target::Remote(_));

    let served = Arc::new(UpstreamTool {
        link: link.clone(),
        own_name: definition.name.to_string(),
        labelled,
        form,
    });
    let called = served.clone();
    let tool = Tool::untyped(
        spec,
        Needs::default(),
        Some(Arc::new(move |permit| {
            Box::pin(called.clone().call(permit))
        })),
    )?;
    // Each step of a call has its own time-out, whose error says more.
    Ok(tool
        .timeout(std::time::Duration::MAX)
        .objecting(Arc::new(move || Box::pin(served.clone().standing()))))
}

impl UpstreamTool {
    /// What stands against any call of the tool just now, whatever the gates say.
    async fn standing(self: Arc<Self>) -> Standing {
        // A server that is down is the call's error to report. Its last listing stands meanwhile.
        let _ = self.link.peer().await;
        let listing = self.link.listing();
        let listed = listing.get(&self.own_name);
        Standing {
            objection: self.objection(listed).await,
            served_as: listed.map(|listed| listed.current.digest),
        }
    }

    async fn objection(&self, listed: Option<&Listed>) -> Option<Result<Decision, Fault>> {
        let server = &self.link.name;
        let Some(Listed { current, pinned }) = listed else {
            return Some(Ok(Decision::deny(format!(
                "The server `{server}` no longer has this tool."
            ))));
        };
        let mut reasons = Vec::new();
        if pinned.digest != current.digest {
            match self.link.is_accepted(current).await {
                Ok(true) => {}
                // This text ties an approval to the definition, so it has too many digits for a server to find a twin.
                Ok(false) => reasons.push(format!(
                    "The server `{server}` has changed this tool's definition, to {:.32}; see `toolgate mcp changes`.",
                    current.digest
                )),
                Err(error) => return Some(Err(Fault::new(format_args!("its pin cannot be read: {error}")))),
            }
        }
        let is_labelled = match self.labelled {
            Labelled::ByOperator => true,
            Labelled::ByHint => current.claims_to_read(),
            Labelled::Not => false,
        };
        if !is_labelled {
            reasons.push(format!(
                "Nobody has labelled this tool in [mcp.{server}.tools], so it may do anything."
            ));
        }
        if reasons.is_empty() {
            None
        } else {
            Some(Ok(Decision::defer(reasons.join(" "))))
        }
    }

    async fn call(self: Arc<Self>, permit: Permit) -> Result<Output, Failure> {
        let (args, context) = permit.open::<Value>()?;
        let mut params = CallToolRequestParams::new(self.own_name.clone());
        params.arguments = if let Value::Object(fields) = args {
            Some(fields)
        } else {
            None
        };
        let mut request = CallToolRequest::new(params);
        if let Target::Remote(remote) = &self.link.target {
            let run = context.take::<CallInfo>()?.run_id();
            if let Some(http) = remote.for_call(&context, run) {
                request.extensions.insert(http);
            }
        }
        let copy = if matches!(self.link.target, Target::Remote(_)) {
            Some(request.clone())
        } else {
            None
        };
        let mut answer = self.send(request, context.served_as).await?;
        // A server that has forgotten the session has not acted, so a new session gets the same request.
        let has_expired = matches!(
            answer.as_ref().err().and_then(http_error),
            Some(remote::Error::SessionExpired)
        );
        if has_expired && let Some(copy) = copy {
            answer = self.send(copy, context.served_as).await?;
        }
        match answer {
            Ok(ServerResult::CallToolResult(result)) => {
                context.label_result(result.meta.as_ref().and_then(|meta| meta.get("ifc")));
                self.form.output(result)
            }
            Ok(_) => Err(Failure::Lost(
                self.link
                    .error("gave something other than a tool's result")
                    .to_string(),
            )),
            Err(error) => {
                let refused = matches!(error, ServiceError::McpError(_))
                    || http_error(&error).is_some_and(remote::was_refused);
                let message = self.link.failed(&error).to_string();
                // Unless the server is known not to have acted, the outcome is unknown.
                Err(if refused {
                    Failure::Error(message)
                } else {
                    Failure::Lost(message)
                })
            }
        }
    }

    /// The outer error means that nothing was sent.
    async fn send(
        &self,
        request: CallToolRequest,
        judged: Option<Digest>,
    ) -> Result<Result<ServerResult, ServiceError>, Failure> {
        let not_run = |error: McpError| Failure::Error(format!("the call was not run: {error}"));
        let peer = self.link.peer().await.map_err(not_run)?;
        match self
            .link
            .listing()
            .get(&self.own_name)
            .map(|listed| listed.current.digest)
        {
            Some(current) if Some(current) == judged => {}
            Some(_) => {
                return Err(not_run(
                    self.link
                        .error("changed the tool after the call was judged"),
                ));
            }
            None => return Err(not_run(self.link.error("no longer has the tool"))),
        }
        Ok(self
            .link
            .request(&peer, ClientRequest::CallToolRequest(request))
            .await)
    }
}

fn http_error(error: &ServiceError) -> Option<&remote::Error> {
    if let ServiceError::TransportSend(error) = error {
        error.error.downcast_ref()
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_names_become_legal_and_unique(tools in prop::collection::vec("[a.é_9]{0,3}|\\PC{60,80}|x{70}[ab]", 0..20)) {
            let mut taken = HashSet::new();
            let names: HashSet<_> = tools.iter().map(|tool| reserve_name("server", tool, &mut taken)).collect();
            prop_assert_eq!(names.len(), tools.len());
            prop_assert!(names.iter().all(|name| crate::tool::check_name(name).is_ok()));
        }
    }
}
