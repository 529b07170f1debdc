//! A hosted model's turn: it is requested until there is one, or there is no use in trying again.

use std::marker::PhantomData;
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::arguments;
use super::body;
use super::error::ModelError;
use super::exchange::Attempt;
use super::hosted::{Hosted, Key};
use super::interface::Model;
use super::plan::Plan;
use super::protocol::{Protocol, Turn};
use super::provider::Provider;
use super::request::ModelRequest;
use super::settings::ToolChoice;
use super::wire::Dialect;
use super::workarounds::Workarounds;
use crate::record::{Endpoint, Json, Native, Reply};
use crate::{ConfigError, ToolSpec};

/// What a turn that was cut off is taken to have written, if no cap was set.
const USUAL_CAP: u32 = 16_000;

impl<P: Protocol> Model for Hosted<P> {
    fn name(&self) -> &str {
        &self.settings.model
    }

    async fn respond(&self, mut request: ModelRequest<'_>) -> Result<Reply, ModelError> {
        self.check_request(&request).map_err(ModelError::other)?;
        let known = self.workarounds.read().clone();
        let mut workarounds = known.clone();
        let mut body = body::encode(&self.plan(&workarounds), &mut request);
        let mut may_renew_key = matches!(self.key, Some(Key::Fetched(_)));
        let mut retries = 0;
        loop {
            let plan = self.plan(&workarounds);
            let mut attempt = Attempt {
                holds_text: plan.asks_in_words(&request),
                ..Attempt::default()
            };
            let turn = self.send(&request, &body, &mut attempt).await;
            if turn.is_ok() {
                self.remember(&workarounds, &known);
            }
            let error = match turn.and_then(|turn| self.finish(&plan, &request, turn)) {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            let effort = request.effort;
            effort
                .failed_attempts
                .fetch_add(error.was_answered().into(), Ordering::Relaxed);
            if matches!(error, ModelError::Truncated(_)) && error.overflow().is_none() {
                effort
                    .cut_off_tokens
                    .store(plan.cap().unwrap_or(USUAL_CAP).into(), Ordering::Relaxed);
            }
            // Once text has reached the reader, starting over would repeat it.
            if attempt.has_emitted_text {
                return Err(error);
            }

            if let Some(more) = body::work_around(&plan, &request, &error) {
                workarounds = Arc::new(more);
                body = body::encode(&self.plan(&workarounds), &mut request);
            } else if may_renew_key
                && matches!(
                    error,
                    ModelError::Api {
                        status: Some(401),
                        ..
                    }
                )
            {
                // The token may have expired on its way.
                may_renew_key = false;
            } else if retries < self.settings.retries
                && let Some(wait) = attempt.advice.wait(&error, retries)
            {
                retries += 1;
                tokio::time::sleep(wait).await;
            } else {
                return Err(self.explain(attempt.advice.explain(error)));
            }
        }
    }

    fn provider(&self) -> &str {
        let provider = if self.provider == Provider::Compatible {
            P::VENDOR
        } else {
            self.provider
        };
        provider.traced_name()
    }

    fn endpoints(&self) -> Vec<Endpoint> {
        vec![self.endpoint.clone()]
    }

    fn secrets(&self) -> Vec<&str> {
        Vec::from_iter(self.fixed_key())
    }

    fn validate(&self, tools: &[&ToolSpec]) -> Result<(), ConfigError> {
        self.check_transport()?;
        self.check_tool_count(tools.len())
    }
}

impl<P: Protocol> Hosted<P> {
    fn plan<'a>(&'a self, workarounds: &'a Arc<Workarounds>) -> Plan<'a, P> {
        Plan {
            settings: &self.settings,
            workarounds,
            provider: self.provider,
            origin: &self.origin,
            api: PhantomData,
        }
    }

    /// Keeps for later requests the workarounds that made this one go through.
    fn remember(&self, used: &Arc<Workarounds>, known: &Arc<Workarounds>) {
        if Arc::ptr_eq(used, known) {
            return;
        }
        let lasting = used.lasting(known);
        if lasting != **known {
            *self.workarounds.write() = Arc::new(lasting);
        }
    }

    fn check_tool_count(&self, count: usize) -> Result<(), ConfigError> {
        match P::max_tools(self.provider) {
            Some(limit) if count > limit => Err(ConfigError::new(format!(
                "the model `{}` takes at most {limit} tools, and is given {count}; give it fewer, or share them among \
                 agents with `handoff` or `agent_tool`",
                self.settings.model
            ))),
            _ => Ok(()),
        }
    }

    /// [`Model::validate`] has not been called if a model of the user's own wraps this one.
    fn check_request(&self, request: &ModelRequest<'_>) -> Result<(), ConfigError> {
        self.check_transport()?;
        self.check_tool_count(request.tools.all().len())?;
        match &self.settings.tool_choice {
            ToolChoice::Tool(name) if request.first_turn && request.tools.get(name).is_none() => {
                Err(ConfigError::new(format!(
                    "`tool_choice` names `{name}`, which is not a tool of `{}`",
                    request.agent
                )))
            }
            _ => Ok(()),
        }
    }

    /// Points out that the server may want the other of OpenAI's two APIs.
    fn explain(&self, mut error: ModelError) -> ModelError {
        if let ModelError::Api {
            status, message, ..
        } = &mut error
        {
            if message.contains("use /v1/responses") {
                *message += " (in toolgate, use `Responses` in place of `ChatCompletions`)";
            } else if *status == Some(404)
                && self.provider == Provider::Compatible
                && P::PATH == "/responses"
            {
                *message += " (if the server has only Chat Completions, use `ChatCompletions`, or `chat:NAME` by name)";
            }
        }
        error
    }

    /// Checks a turn, and makes it the reply that is recorded.
    fn finish(
        &self,
        plan: &Plan<'_, P>,
        request: &ModelRequest<'_>,
        turn: Turn,
    ) -> Result<Reply, ModelError> {
        let Turn { mut reply, items } = turn;
        // Some servers call a turn complete when the cap cut its last call short.
        let at_cap = plan
            .cap()
            .is_some_and(|cap| reply.usage.output_tokens >= cap.into());
        if at_cap
            && reply
                .calls
                .last()
                .is_some_and(|call| !arguments::is_object(&call.arguments))
        {
            return Err(ModelError::Truncated(
                "it reached the token cap inside a call".into(),
            ));
        }
        plan.check_choice(request, &reply)?;
        if P::DIALECT == Dialect::Anthropic {
            for call in &mut reply.calls {
                if let Some(tool) = request.tools.get(&call.name) {
                    request
                        .tools
                        .wire_schema(tool)
                        .renaming()
                        .undo(&mut call.arguments);
                }
            }
        }
        let origin = if P::is_bound(&items) {
            body::bound_origin(plan, request)
        } else {
            &self.origin
        };
        let mut turn = Json::encode(&items).map_err(ModelError::malformed)?;
        // A secret that came in pieces is whole only now.
        if request.is_streaming() {
            let secrets = request.http.secrets();
            for call in &mut reply.calls {
                call.name = secrets.scrub_text(take(&mut call.name));
                call.arguments = secrets.scrub_text(take(&mut call.arguments));
            }
            reply.text = secrets.scrub_text(reply.text);
            turn = secrets.scrub_json(turn);
        }
        reply.native = Some(Native {
            origin: origin.clone(),
            turn,
        });
        Ok(reply)
    }
}
