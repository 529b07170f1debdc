//! Keeps a conversation within its model's window: when to compact it, and to what size.

use super::RunErrorKind;
use super::agent::AgentConfig;
use super::conversation::{ActiveRun, ConversationRef};
use super::turn::ModelContext;
use crate::model::{ConfiguredModel, Overflow};
use crate::record::{Conversation, Event, Size, Window};

/// No window is taken to be smaller, whatever an error says.
pub(super) const MIN_WINDOW: u64 = 1000;

/// A context that is too large.
pub(super) struct Room {
    window: Window,
    size: Size,
    /// The model has refused it, so any saving is worth making.
    was_refused: bool,
}

impl Room {
    /// Half the window. A compaction costs the provider's prompt cache, so each makes room for many turns.
    fn target_bytes(&self) -> usize {
        self.size.bytes_for(
            self.window
                .tokens
                .min(self.size.tokens.saturating_mul(5) / 4)
                / 2,
        )
    }
}

/// What a request holds beside its messages.
fn overhead(agent: &AgentConfig, recorded: &Conversation) -> usize {
    recorded.instructions.len()
        + agent
            .tools_with_reader
            .as_ref()
            .unwrap_or(&agent.tools)
            .size()
}

impl ActiveRun {
    /// The size of the conversation's next request.
    pub(super) fn request_size(
        &self,
        conversation: ConversationRef<'_>,
        agent: &AgentConfig,
    ) -> Size {
        self.read_conversation(conversation, |recorded| {
            recorded.request_size(conversation.trimmed(recorded), overhead(agent, recorded))
        })
    }

    fn read_conversation<T>(
        &self,
        conversation: ConversationRef<'_>,
        read: impl FnOnce(&Conversation) -> T,
    ) -> T {
        self.caller
            .log
            .read(|state| match state.conversation(conversation.thread) {
                Some(recorded) => read(recorded),
                None => read(&Conversation::default()),
            })
    }

    /// Whether the next request would leave less than a fifth of a known window for the answer.
    pub(super) fn needs_room(
        &self,
        conversation: ConversationRef<'_>,
        agent: &AgentConfig,
    ) -> Option<Room> {
        let model = &agent.models.first()?.name;
        let learnt = self.read_conversation(conversation, |recorded| {
            let window = recorded.context.window.as_ref()?;
            (window.model == *model).then_some(window.tokens)
        });
        let given = agent.limits.context;
        let tokens = learnt.into_iter().chain(given).min()?;
        let size = self.request_size(conversation, agent);
        (size.tokens > tokens / 5 * 4).then(|| Room {
            window: Window {
                model: model.clone(),
                tokens,
                is_learnt: Some(tokens) == learnt,
            },
            size,
            was_refused: false,
        })
    }

    /// What a refusal shows of the model's window.
    pub(super) fn room_after_overflow(
        &self,
        conversation: ConversationRef<'_>,
        agent: &AgentConfig,
        model: &ConfiguredModel,
        overflow: Overflow,
    ) -> Room {
        let size = self.request_size(conversation, agent);
        // A request that seemed to fit shows that less of the window is usable, as when some is kept for the answer.
        let tokens = match overflow.window {
            Some(stated) => size.tokens.clamp(stated / 2, stated),
            None => size.tokens,
        };
        Room {
            window: Window {
                model: model.name.clone(),
                tokens: tokens.max(MIN_WINDOW),
                is_learnt: !overflow.is_of_bytes,
            },
            size,
            was_refused: true,
        }
    }

    /// Records a compaction, and returns whether there was anything worth leaving out.
    pub(super) async fn compact(
        &self,
        conversation: ConversationRef<'_>,
        context: &ModelContext<'_>,
        room: Room,
    ) -> Result<bool, RunErrorKind> {
        let target = room.target_bytes();
        let mut plan = self.read_conversation(conversation, |recorded| {
            // Long instructions must still leave the messages some room.
            let budget = target
                .saturating_sub(overhead(context.agent, recorded))
                .max(target / 3);
            recorded.plan_compaction(conversation.trimmed(recorded), budget)
        });
        let least = if room.was_refused {
            1
        } else {
            room.size.bytes / 10
        };
        if plan.saves < least {
            return Ok(false);
        }
        let old = std::mem::take(&mut plan.to_summarise);
        let summary = if old.is_empty() {
            None
        } else {
            let summary = self.summarise(conversation, context, old, target, plan.summary_limit);
            Some(summary.await?)
        };
        self.caller.record(Event::Compacted {
            thread: conversation.thread,
            compaction: Box::new(plan.finish(room.window, summary)),
        });
        Ok(true)
    }
}
