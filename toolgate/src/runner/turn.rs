//! Gets one turn from an agent's model, or failing that from its fallbacks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use toolgate_core::policy::Form;

use super::RunEvent;
use super::agent::AgentConfig;
use super::conversation::{ActiveRun, ConversationRef};
use crate::ConfigError;
use crate::http::{Http, Scope, ScopeGuard};
use crate::model::{Encoded, ModelClient, ModelError, ModelRequest, traced};
use crate::record::{Message, Reply, RunState};

/// The action name that a model's requests are recorded under.
static MODEL: LazyLock<Arc<str>> = LazyLock::new(|| "model".into());

/// What an agent's models keep from turn to turn, until another agent takes over.
pub(super) struct ModelContext<'a> {
    pub(super) agent: &'a AgentConfig,
    http: Http<ModelClient>,
    /// One for each of the agent's models.
    encoded: Vec<Encoded>,
    _scope: ScopeGuard,
}

/// What the model is sent of a conversation. It is taken out of the state, which cannot stay locked for a request.
struct Prompt {
    instructions: Arc<str>,
    messages: Arc<Vec<Message>>,
    /// How many of the first messages `max_history` leaves out.
    trimmed: usize,
    /// Where the messages start that the model has not been sent before.
    new_from: usize,
    first_turn: bool,
    answer_only: bool,
}

impl Prompt {
    fn of(conversation: ConversationRef<'_>, state: &RunState) -> Option<Self> {
        let recorded = state.conversation(conversation.thread)?;
        let messages = &recorded.messages;
        let own_from = recorded.own_from;
        let first_turn = recorded.turns == 0;
        let trimmed = match conversation.owner.limits.history {
            None => 0,
            // The cut is at a message from the user, so that no result is parted from its call.
            Some(kept) => (own_from.saturating_sub(kept)..own_from)
                .find(|at| matches!(messages[*at], Message::User { .. }))
                .unwrap_or(own_from),
        };
        let new_from = match messages
            .iter()
            .rposition(|message| matches!(message, Message::Assistant(_)))
        {
            Some(last_turn) if !first_turn => last_turn + 1,
            _ => own_from,
        };
        Some(Self {
            instructions: recorded.instructions.clone(),
            messages: messages.clone(),
            trimmed,
            new_from,
            first_turn,
            answer_only: recorded.form_only,
        })
    }
}

impl ActiveRun {
    pub(super) async fn model_context<'a>(
        &self,
        agent: &'a AgentConfig,
    ) -> Result<ModelContext<'a>, ConfigError> {
        let guard = &self.runner.guard;
        let log = &self.caller.log;
        let scope = Scope::new(
            guard.network(),
            log.secrets(),
            log,
            &agent.name,
            &MODEL,
            None,
        );
        let http = Http::new(scope.clone(), agent.client(guard).await?, log.id());
        let encoded = agent.models.iter().map(|_| Encoded::default()).collect();
        Ok(ModelContext {
            agent,
            http,
            encoded,
            _scope: ScopeGuard(scope),
        })
    }

    pub(super) async fn request_turn(
        &self,
        conversation: ConversationRef<'_>,
        context: &mut ModelContext<'_>,
    ) -> Result<Reply, ModelError> {
        let log = &self.caller.log;
        let agent = context.agent;
        let prompt = log
            .read(|state| Prompt::of(conversation, state))
            .ok_or(ModelError::Incomplete)?;

        // Text that has checks to pass is not streamed as it comes.
        let sender = if conversation.checks_text(agent) {
            None
        } else {
            self.text_sender(conversation)
        };
        if sender.is_some() {
            self.begin_streamed_turn(conversation);
        }
        let send = |text: String| {
            if let Some(sender) = sender.filter(|_| !text.is_empty()) {
                sender.send(RunEvent::TextDelta(log.secrets().scrub_text(text)));
            }
        };
        let has_emitted_text = AtomicBool::new(false);
        let emit_text = |text: &str| {
            if sender.is_some() {
                has_emitted_text.store(true, Ordering::Relaxed);
                send(self.disarm_piece(text));
            }
        };

        let mut result = Err(ModelError::Incomplete);
        for (model, encoded) in agent.models.iter().zip(&mut context.encoded) {
            let request = ModelRequest {
                agent: &agent.name,
                instructions: &prompt.instructions,
                messages: &prompt.messages[prompt.trimmed..],
                trimmed: prompt.trimmed,
                new_from: prompt.new_from - prompt.trimmed,
                first_turn: prompt.first_turn,
                tools: &agent.tools,
                output: conversation.owner.output_format.schema.as_ref(),
                answer_only: prompt.answer_only,
                http: &context.http,
                deltas: if sender.is_some() {
                    Some(&emit_text)
                } else {
                    None
                },
                encoded,
            };
            result = traced(model, request, log.start().session.as_deref()).await;
            let may_fall_back = match &result {
                Ok(_) | Err(ModelError::Refused(_) | ModelError::Truncated(_)) => false,
                // Once text has reached the reader, another model's would repeat it.
                Err(_) => !has_emitted_text.load(Ordering::Relaxed),
            };
            if !may_fall_back {
                break;
            }
        }
        // A model that does not stream gives its text in one piece.
        if let Ok(reply) = &result
            && !has_emitted_text.load(Ordering::Relaxed)
        {
            emit_text(&reply.text);
        }
        if sender.is_some() {
            send(self.end_streamed_turn());
        }
        result.map_err(|error| match self.without_secrets(error) {
            // A refusal is in the model's own words, which an application may show.
            ModelError::Refused(text) => {
                ModelError::Refused(self.disarm(&text, Form::Prose).unwrap_or(text))
            }
            other => other,
        })
    }

    /// A model of the user's own may quote its key in an error, which goes to the application and not to the journal.
    fn without_secrets(&self, error: ModelError) -> ModelError {
        let secrets = self.caller.log.secrets();
        if secrets.occurs_in(format!("{error} {error:?}").as_bytes()) {
            return ModelError::other(secrets.scrub_text(error.to_string()));
        }
        error
    }
}
