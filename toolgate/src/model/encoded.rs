//! A request's body, kept from turn to turn so that each message is encoded once and never copied.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use super::calls::ForeignCalls;
use super::workarounds::Workarounds;

/// A conversation as one model's requests have spelt it so far.
#[derive(Default)]
pub(crate) struct Encoded {
    /// What it was all spelt under.
    pub(super) workarounds: Option<Arc<Workarounds>>,
    /// The last request. Once that is done with, this is its only owner, and it grows in place.
    pub(super) body: Bytes,
    /// The size of the body up to its conversation.
    pub(super) head_len: usize,
    /// The kind of turn that the head is for.
    pub(super) kind: Option<TurnKind>,
    /// Where each message starts, counted from the end of the head.
    pub(super) offsets: Vec<usize>,
    pub(super) foreign: ForeignCalls,
    /// The origin of turns that are bound to this conversation's instructions, tools and first message.
    pub(super) bound_origin: OnceLock<Arc<str>>,
}

/// All that can make one turn's head differ from the last one's.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct TurnKind {
    pub(super) answer_only: bool,
    pub(super) chooses_freely: bool,
}
