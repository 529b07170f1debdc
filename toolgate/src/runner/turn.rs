//! Gets one turn from an agent's model, or failing that from its fallbacks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use toolgate_core::policy::Form;

use super::agent::AgentConfig;
use super::conversation::{ActiveRun, ConversationRef};
use super::{RunErrorKind, RunEvent};
use crate::ConfigError;
use crate::http::{Http, Scope, ScopeGuard};
use crate::model::{Effort, Encoded, ModelClient, ModelError, ModelRequest, Purpose, traced};
use crate::record::{Conversation, Message, Reply};

/// The action name that a model's requests are recorded under.
static MODEL: LazyLock<Arc<str>> = LazyLock::new(|| "model".into());
/// How many times one turn's context is compacted, each time to half, before its overflow is an error.
const MAX_OVERFLOWS: u32 = 8;

/// What an agent's models keep from turn to turn, until another agent takes over.
pub(super) struct ModelContext<'a> {
    pub(super) agent: &'a AgentConfig,
    pub(super) http: Http<ModelClient>,
    /// One for each of the agent's models.
    encoded: Vec<Encoded>,
    /// What the context was like when those were written.
    revision: Revision,
    _scope: ScopeGuard,
}

/// While this stays the same, a request starts with all of the one before it.
#[derive(Clone, Copy, Default, PartialEq)]
struct Revision {
    compactions: u32,
    omits_output: bool,
}

/// What the model is sent of a conversation. It is taken out of the state, which cannot stay locked for a request.
struct Prompt {
    instructions: Arc<str>,
    messages: Arc<Vec<Message>>,
    trimmed: usize,
    /// Where the messages start that the model has not been sent before.
    new_from: usize,
    revision: Revision,
    first_turn: bool,
    answer_only: bool,
}

impl Prompt {
    fn of(conversation: ConversationRef<'_>, recorded: &Conversation) -> Self {
        let messages = recorded.shown();
        let first_turn = recorded.turns == 0;
        let new_from = match messages
            .iter()
            .rposition(|message| matches!(message, Message::Assistant(_)))
        {
            Some(last_turn) if !first_turn => last_turn + 1,
            _ => recorded.shown_own_from(),
        };
        Self {
            instructions: recorded.instructions.clone(),
            messages: messages.clone(),
            trimmed: conversation.trimmed(recorded),
            new_from,
            revision: Revision {
                compactions: recorded.context.compactions,
                omits_output: recorded.context.omits_output,
            },
            first_turn,
            answer_only: recorded.form_only,
        }
    }
}

impl ConversationRef<'_> {
    /// How many of the context's first messages `max_history` leaves out.
    pub(super) fn trimmed(&self, recorded: &Conversation) -> usize {
        let Some(kept) = self.owner.limits.history else {
            return 0;
        };
        let own_from = recorded.shown_own_from();
        // The cut is at a message from the user, so that no result is parted from its call.
        (own_from.saturating_sub(kept)..own_from)
            .find(|at| matches!(recorded.shown()[*at], Message::User { .. }))
            .unwrap_or(own_from)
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
            revision: Revision::default(),
            _scope: ScopeGuard(scope),
        })
    }

    pub(super) async fn request_turn(
        &self,
        conversation: ConversationRef<'_>,
        context: &mut ModelContext<'_>,
    ) -> Result<Reply, RunErrorKind> {
        let agent = context.agent;
        let log = &self.caller.log;
        if self.runner.pricing.has_limits() {
            Box::pin(self.runner.pricing.check_limits(log)).await?;
        }
        if let Some(room) = self.needs_room(conversation, agent) {
            Box::pin(self.compact(conversation, context, room)).await?;
        }

        // Text that has checks to pass is not streamed as it comes.
        let sender = if conversation.checks_text(agent) {
            None
        } else {
            self.text_sender(conversation)
        };
        if let Some(sender) = sender {
            sender.begin_turn(log.read(|state| state.counts.turns));
            self.begin_streamed_turn(conversation);
        }
        let send = |text: String| {
            if let Some(sender) = sender.filter(|_| !text.is_empty()) {
                sender.send(RunEvent::TextDelta(log.secrets().scrub_text(text)));
            }
        };
        let has_emitted_text = AtomicBool::new(false);
        let emit_text = |text: &str| {
            has_emitted_text.store(true, Ordering::Relaxed);
            send(self.disarm_piece(text));
        };
        let deltas = sender.map(|_| &emit_text as &(dyn Fn(&str) + Sync));

        let mut index = 0;
        let mut overflows = 0;
        let result = loop {
            let model = &agent.models[index];
            let meter = self.meter(conversation.thread, model, || {
                self.request_size(conversation, agent).tokens
            });
            let result = self
                .ask(conversation, context, index, deltas, &meter.effort)
                .await;
            meter.finish(&result).await?;
            // Once text has reached the reader, another attempt's would repeat it.
            let error = match &result {
                Err(error) if !has_emitted_text.load(Ordering::Relaxed) => error,
                _ => break result,
            };
            if let Some(overflow) = error.overflow().filter(|_| overflows < MAX_OVERFLOWS) {
                overflows += 1;
                let room = self.room_after_overflow(conversation, agent, model, overflow);
                if Box::pin(self.compact(conversation, context, room)).await? {
                    continue;
                }
            }
            index += 1;
            let is_the_models_own =
                matches!(error, ModelError::Refused(_) | ModelError::Truncated(_));
            if is_the_models_own || index == agent.models.len() {
                break result;
            }
        };
        if sender.is_some() {
            // A model that does not stream gives its text in one piece.
            if let Ok(reply) = &result
                && !has_emitted_text.load(Ordering::Relaxed)
            {
                emit_text(&reply.text);
            }
            send(self.end_streamed_turn());
        }
        result.map_err(|error| self.for_the_application(error).into())
    }

    /// Sends the context as it now is to the agent's model with this index.
    async fn ask(
        &self,
        conversation: ConversationRef<'_>,
        context: &mut ModelContext<'_>,
        index: usize,
        deltas: Option<&(dyn Fn(&str) + Sync)>,
        effort: &Effort,
    ) -> Result<Reply, ModelError> {
        let log = &self.caller.log;
        let agent = context.agent;
        let prompt = log
            .read(|state| {
                Some(Prompt::of(
                    conversation,
                    state.conversation(conversation.thread)?,
                ))
            })
            .ok_or(ModelError::Incomplete)?;
        if context.revision != prompt.revision {
            context.revision = prompt.revision;
            context.encoded.fill_with(Encoded::default);
        }
        let request = ModelRequest {
            agent: &agent.name,
            purpose: Purpose::Turn,
            instructions: &prompt.instructions,
            messages: &prompt.messages[prompt.trimmed..],
            trimmed: prompt.trimmed,
            compactions: prompt.revision.compactions,
            new_from: prompt.new_from.saturating_sub(prompt.trimmed),
            first_turn: prompt.first_turn,
            tools: match &agent.tools_with_reader {
                Some(tools) if prompt.revision.omits_output => tools,
                _ => &agent.tools,
            },
            output: conversation.owner.output_format.schema.as_ref(),
            answer_only: prompt.answer_only,
            http: &context.http,
            deltas,
            encoded: &mut context.encoded[index],
            effort,
        };
        traced(
            &agent.models[index],
            request,
            log.start().session.as_deref(),
        )
        .await
    }

    pub(super) fn for_the_application(&self, error: ModelError) -> ModelError {
        // A model of the user's own may quote its key in an error, which goes to the application and not to the journal.
        let secrets = self.caller.log.secrets();
        if secrets.occurs_in(format!("{error} {error:?}").as_bytes()) {
            return ModelError::other(secrets.scrub_text(error.to_string()));
        }
        let is_overflow = error.overflow().is_some();
        let mut error = error;
        match &mut error {
            // A refusal is in the model's own words, which an application may show.
            ModelError::Refused(text) => {
                if let Some(disarmed) = self.disarm(text, Form::Prose) {
                    *text = disarmed;
                }
            }
            ModelError::Api { message, .. } if is_overflow => {
                *message += " (nothing more can be left out; shorten the user's message, the instructions or the \
                             list of tools, or use a model with a larger window)";
            }
            _ => {}
        }
        error
    }
}
