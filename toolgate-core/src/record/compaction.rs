//! Measures a context, and chooses what a compaction leaves out: old tool output first, and then old turns.

use super::context::{NOTE, OUTPUT_LIMIT, weight};
use super::{Compaction, Conversation, Message, Summary, Usage, Window};

/// Fewer than English has, so that an estimate errs on the side of a smaller request.
const BYTES_PER_TOKEN: u64 = 3;
const MIN_OUTPUT_LIMIT: usize = 400;
/// What a cleared output's note weighs.
const CLEARED: usize = 120;

/// How large a request is.
#[derive(Debug, Clone, Copy)]
pub struct Size {
    /// In bytes of text.
    pub bytes: usize,
    /// In tokens: as the provider last counted, with an estimate for what has come since.
    pub tokens: u64,
}

impl Size {
    /// How many bytes of text like this request's make so many tokens.
    pub fn bytes_for(self, tokens: u64) -> usize {
        (self.bytes as u128 * u128::from(tokens) / u128::from(self.tokens.max(1)))
            .try_into()
            .unwrap_or(usize::MAX)
    }
}

/// A compaction whose summary is still to be written.
#[derive(Debug)]
pub struct Plan {
    /// About how many bytes it saves.
    pub saves: usize,
    /// The messages that need a summary, as the model last saw them. If there are none, clearing output is enough.
    pub to_summarise: Vec<Message>,
    /// The most bytes that the summary may have.
    pub summary_limit: usize,
    output_limit: usize,
    outputs_kept: usize,
    messages_kept: usize,
}

impl Plan {
    /// The compaction, with the summary's text and what writing that took.
    pub fn finish(self, window: Window, summary: Option<(String, Usage)>) -> Compaction {
        let summary = summary.map(|(mut text, usage)| {
            text.truncate(text.floor_char_boundary(self.summary_limit));
            Summary {
                text,
                messages_kept: self.messages_kept,
                usage,
            }
        });
        Compaction {
            window,
            output_limit: self.output_limit,
            outputs_kept: self.outputs_kept,
            summary,
        }
    }
}

/// An estimate of the tokens in so many bytes of text.
pub fn tokens_in(bytes: usize) -> u64 {
    (bytes as u64).div_ceil(BYTES_PER_TOKEN)
}

impl Conversation {
    /// The size of the next request, which leaves out `trimmed` messages and has `overhead` bytes beside the rest.
    pub fn request_size(&self, trimmed: usize, overhead: usize) -> Size {
        let shown = &self.shown()[trimmed..];
        let bytes = match trimmed {
            0 => overhead + self.context.bytes,
            _ => overhead + shown.iter().map(weight).sum::<usize>(),
        };
        let measured = self.messages.len() - self.context.measured_from;
        let mut bytes_since = 0;
        for message in shown.iter().rev().take(measured) {
            if let Message::Assistant(reply) = message {
                if reply.usage.input_tokens == 0 {
                    break;
                }
                let tokens = reply.usage.total_tokens();
                return Size {
                    bytes,
                    tokens: tokens.saturating_add(tokens_in(bytes_since)),
                };
            }
            bytes_since += weight(message);
        }
        Size {
            bytes,
            tokens: tokens_in(bytes),
        }
    }

    /// How to bring the messages after the first `trimmed` down to `budget` bytes, or as near as may be.
    pub fn plan_compaction(&self, trimmed: usize, budget: usize) -> Plan {
        let context = &self.context;
        let shown = &self.shown()[trimmed..];
        let end = self.messages.len();
        let start = context.from + trimmed.saturating_sub(context.head.len());
        let head = &shown[..shown.len() - (end - start)];
        let head_weight: usize = head.iter().map(weight).sum();

        // The model has not seen the last results yet, so they are cut and never cleared.
        let results = self.messages[start..].iter().rev();
        let unseen = results
            .take_while(|message| matches!(message, Message::Tool(_)))
            .count();
        let output_limit = (budget / 2 / unseen.max(2)).clamp(MIN_OUTPUT_LIMIT, OUTPUT_LIMIT);
        let weight_at = |index: usize, is_cleared: bool| match &self.messages[index] {
            message @ Message::Tool(_) if is_cleared && weight(message) > NOTE => CLEARED,
            message @ Message::Tool(_) => {
                weight(message) - message.size().saturating_sub(output_limit + NOTE)
            }
            message => weight(message),
        };

        let mut cleared_to = context.cleared_to.max(start);
        let weights = (start..end).map(|index| weight_at(index, index < cleared_to));
        let mut size = head_weight + weights.sum::<usize>();
        while size > budget && cleared_to < end - unseen {
            size = size + weight_at(cleared_to, true) - weight_at(cleared_to, false);
            cleared_to += 1;
        }

        let summary_limit = (budget / 4).max(MIN_OUTPUT_LIMIT);
        let mut cut = start;
        if size > budget {
            let mut tail = size - head_weight;
            let mut tail_at_cut = tail;
            for index in start + 1..end {
                tail -= weight_at(index - 1, index - 1 < cleared_to);
                if self.may_start_at(index) {
                    cut = index;
                    tail_at_cut = tail;
                    if tail <= budget / 2 {
                        break;
                    }
                }
            }
            let request = self
                .messages
                .get(self.request)
                .filter(|_| self.request < cut);
            let summarised = summary_limit + request.map_or(0, weight) + tail_at_cut;
            if summarised < size {
                size = summarised;
            } else {
                cut = start;
            }
        }
        Plan {
            saves: shown.iter().map(weight).sum::<usize>().saturating_sub(size),
            to_summarise: if cut > start {
                shown[..head.len() + cut - start].to_vec()
            } else {
                Vec::new()
            },
            summary_limit,
            output_limit,
            outputs_kept: end - cleared_to,
            messages_kept: end - cut,
        }
    }

    /// Whether a summary can end before this message, with roles that still take turns and no result parted from its call.
    fn may_start_at(&self, index: usize) -> bool {
        match &self.messages[index] {
            Message::User { .. } => index <= self.request,
            Message::Assistant(_) => index > self.request,
            Message::Tool(_) => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::ToolCall;
    use super::*;

    /// Each request has some turns, and each turn the sizes of its calls' outputs.
    fn requests() -> impl Strategy<Value = Vec<(usize, Vec<Vec<usize>>)>> {
        let outputs = prop::collection::vec(prop_oneof![0..500usize, 0..80_000usize], 1..4);
        prop::collection::vec((1..3000usize, prop::collection::vec(outputs, 0..4)), 1..12)
    }

    fn compact_and_check(conversation: &mut Conversation, budget: usize) {
        let plan = conversation.plan_compaction(0, budget);
        let summary = (!plan.to_summarise.is_empty()).then(|| ("é".repeat(9000), Usage::default()));
        let window = Window {
            model: "m".into(),
            tokens: 1,
            is_learnt: true,
        };
        conversation.compact(&plan.finish(window, summary));

        let shown = conversation.shown();
        assert!(matches!(shown[0], Message::User { .. }));
        assert!(shown.contains(&conversation.messages[conversation.request]));
        let mut awaited = 0;
        for (index, message) in shown.iter().enumerate() {
            match message {
                Message::Tool(_) => awaited -= 1,
                Message::Assistant(reply) => {
                    assert_eq!(awaited, 0);
                    assert!(!matches!(shown[index - 1], Message::Assistant(_)));
                    awaited = reply.calls.len() as i32;
                }
                Message::User { .. } => assert_eq!(awaited, 0),
            }
        }
        assert_eq!(awaited, 0);
        let size = conversation.request_size(0, 0).bytes;
        assert!(size <= budget + budget / 4, "{size} for {budget}");
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 64, ..crate::seeded() })]

        #[test]
        fn a_compacted_context_fits_keeps_the_request_and_parts_no_call_from_its_result(
            requests in requests(),
            budget in 12_000..60_000usize,
        ) {
            let mut conversation = Conversation::default();
            for (size, turns) in requests {
                conversation.push_input(&[Message::user("u".repeat(size))]);
                compact_and_check(&mut conversation, budget);
                for outputs in turns {
                    conversation.push(Message::calls(outputs.iter().map(|_| ToolCall::new("c", "t", "{}"))));
                    for size in outputs {
                        conversation.push(Message::tool("c", &"é".repeat(size / 2)));
                    }
                    compact_and_check(&mut conversation, budget);
                }
                conversation.push(Message::assistant("a".repeat(size)));
            }
        }
    }
}
