//! One tool of one server: what stands against a call of it, and the call itself.

use std::sync::Arc;

use super::inbox::Failed;
use super::link::Link;
use super::listing::Listed;
use super::peer::Outgoing;
use super::requester::REQUESTER;
use super::result::ResultForm;
use crate::guard::{CallContext, Failure, Output, Standing};
use crate::mcp::McpError;
use crate::mcp::protocol::{Object, PROGRESS_TOKEN, Reply, parameter_headers};
use crate::record::Json;
use crate::{Decision, Fault, Permit};

/// These two requests are judged as tools of these names are, and are labelled under them.
pub(crate) const READ_RESOURCE: &str = "resources/read";
pub(crate) const GET_PROMPT: &str = "prompts/get";

/// Where a tool's side effects come from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Labelled {
    ByOperator,
    ByHint,
    Not,
}

pub(super) struct UpstreamTool {
    pub(super) link: Arc<Link>,
    pub(super) own_name: String,
    pub(super) labelled: Labelled,
    pub(super) form: ResultForm,
}

impl UpstreamTool {
    /// Whether it stands for a request that is no tool's, and so has no definition to pin.
    fn is_method(&self) -> bool {
        [READ_RESOURCE, GET_PROMPT].contains(&self.own_name.as_str())
    }

    /// What stands against any call of the tool just now, whatever the gates say.
    pub(super) async fn standing(self: Arc<Self>) -> Standing {
        if self.is_method() {
            let reason = format!(
                "Nobody has labelled {:?} in [mcp.{}.tools], and it may reach what the policy keeps from tools.",
                self.own_name, self.link.name
            );
            return Standing {
                objection: (self.labelled == Labelled::Not).then(|| Ok(Decision::defer(reason))),
                served_as: None,
            };
        }
        // A server that is down is the call's error to report. Its last listing stands meanwhile. The proxy has
        // connected beforehand, so that it does not keep its session from other processes while a server starts.
        if self.form == ResultForm::ForModel {
            let _ = self.link.ready().await;
        }
        let listing = self.link.listing();
        let listed = listing.get(&self.own_name);
        Standing {
            objection: self.objection(listed).await,
            served_as: listed.map(|listed| listed.current.digest),
        }
    }

    async fn objection(&self, listed: Option<&Listed>) -> Option<Result<Decision, Fault>> {
        let server = &self.link.name;
        let Some(listed) = listed else {
            return Some(Ok(Decision::deny(format!(
                "The server `{server}` no longer has this tool."
            ))));
        };
        let current = &listed.current;
        let mut reasons = Vec::new();
        if !listed.is_as_pinned() {
            match Box::pin(self.link.is_accepted(current)).await {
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
        (!reasons.is_empty()).then(|| Ok(Decision::defer(reasons.join(" "))))
    }

    pub(super) async fn call(self: Arc<Self>, permit: Permit) -> Result<Output, Failure> {
        let call = permit.call_id();
        let (arguments, context) = permit.open::<String>()?;
        let requester = REQUESTER
            .try_with(Arc::clone)
            .ok()
            .filter(|_| self.form == ResultForm::Whole);
        let mut outgoing = self
            .request(&arguments)
            .map_err(|error| not_run(self.link.error(error)))?;
        outgoing.requester = requester.as_deref();
        outgoing.call = Some(&context);
        if requester.is_none() {
            // Nobody reads an agent's progress, but it renews the time-out.
            outgoing.meta.set(PROGRESS_TOKEN, call.to_string().as_str());
        }
        let copy = self.link.is_remote().then(|| outgoing.clone());
        let mut answer = self.send(outgoing, &context).await?;
        // A server that has forgotten the session has not acted, so a new session gets the same request.
        if let (Err(Failed::SessionExpired), Some(copy)) = (&answer, copy) {
            answer = Box::pin(self.send(copy, &context)).await?;
        }
        match answer {
            Ok(reply) => {
                let result = reply
                    .as_ref()
                    .ok()
                    .and_then(|result| Object::of(result).ok());
                let label = result.and_then(|result| result.object("_meta").read("ifc"));
                context.label_result(label.as_ref());
                self.form.output(reply, &self.link)
            }
            Err(lost @ Failed::Lost(_)) => Err(Failure::Lost(self.link.error(lost).to_string())),
            Err(refused) => Err(Failure::Error(self.link.error(refused).to_string())),
        }
    }

    fn request(&self, arguments: &str) -> serde_json::Result<Outgoing<'_>> {
        let timeouts = self.link.timeouts;
        if self.is_method() {
            let params = serde_json::from_str(arguments)?;
            return Ok(Outgoing::new(&self.own_name, params, timeouts));
        }
        let mut params = Object::default().with("name", self.own_name.as_str());
        if !arguments.trim().is_empty() {
            params.set("arguments", Json::parse(arguments)?);
        }
        Ok(Outgoing::new("tools/call", params, timeouts))
    }

    /// The outer error means that nothing was sent.
    async fn send(
        &self,
        mut outgoing: Outgoing<'_>,
        context: &CallContext,
    ) -> Result<Result<Reply, Failed>, Failure> {
        let peer = self.link.peer().await.map_err(not_run)?;
        if !self.is_method() {
            let listing = self.link.listing();
            let listed = listing.get(&self.own_name);
            let current = &listed
                .ok_or_else(|| not_run(self.link.error("no longer has the tool")))?
                .current;
            if Some(current.digest) != context.served_as {
                return Err(not_run(
                    self.link
                        .error("changed the tool after the call was judged"),
                ));
            }
            if self.link.is_remote() && peer.is_stateless() {
                let arguments = outgoing.params.object("arguments");
                outgoing.headers = parameter_headers(&current.json["inputSchema"], &arguments);
            }
        }
        Ok(self.link.request(&peer, outgoing).await)
    }
}

fn not_run(error: McpError) -> Failure {
    Failure::Error(format!("the call was not run: {error}"))
}
