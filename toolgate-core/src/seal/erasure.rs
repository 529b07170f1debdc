//! What stays of an erased run.

use serde::{Deserialize, Serialize};

use crate::record::{Answer, CallId, Choice, Entry, Event, Timestamp, Verdict};

/// Stands for a name that was itself part of what was erased.
const HIDDEN: &str = "(erased)";

/// Who erased a run, and what was decided in it. It has no argument, output or reason.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Erasure {
    /// Who erased it.
    pub by: String,
    /// Each time that a call was judged, in order.
    pub decisions: Vec<ErasedDecision>,
    /// Each answer that a person gave, in order.
    pub answers: Vec<ErasedAnswer>,
}

/// A verdict in an erased run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ErasedDecision {
    /// When it was given.
    pub at: Timestamp,
    /// The call.
    pub call: CallId,
    /// The tool's name.
    pub tool: String,
    /// The verdict.
    pub verdict: Verdict,
}

/// An answer in an erased run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ErasedAnswer {
    /// When it was given.
    pub at: Timestamp,
    /// The call.
    pub call: CallId,
    /// What was chosen.
    pub choice: Choice,
    /// By whom.
    pub by: String,
}

impl Erasure {
    /// The record of a run with no events yet.
    pub fn by(name: &str) -> Self {
        Self {
            by: name.to_owned(),
            decisions: Vec::new(),
            answers: Vec::new(),
        }
    }

    /// Keeps what may stay of an event.
    pub fn note(&mut self, entry: &Entry) {
        match &entry.event {
            Event::Decided(judged) => self.decisions.push(ErasedDecision {
                at: entry.at,
                call: judged.call,
                tool: judged.tool.to_string(),
                verdict: judged.ruling.verdict,
            }),
            Event::Answered { call, answer, .. } | Event::PartlyApproved { call, answer, .. } => {
                self.note_answer(*call, answer)
            }
            _ => {}
        }
    }

    /// Keeps what may stay of an answer.
    pub fn note_answer(&mut self, call: CallId, answer: &Answer) {
        self.answers.push(ErasedAnswer {
            at: answer.at,
            call,
            choice: answer.choice,
            by: answer.by.clone(),
        });
    }

    /// Replaces the names of tools and approvers that are themselves to be erased.
    pub fn hide_names(&mut self, is_erased: impl Fn(&str) -> bool) {
        let tools = self.decisions.iter_mut().map(|decision| &mut decision.tool);
        let people = self.answers.iter_mut().map(|answer| &mut answer.by);
        for name in tools.chain(people).filter(|name| is_erased(name)) {
            *name = HIDDEN.to_owned();
        }
    }
}
