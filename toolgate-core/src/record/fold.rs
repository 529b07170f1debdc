//! The one fold over a run's events. Live runs, resume, sessions and policy replay all take their state from it.
//!
//! These hold after every event:
//!
//! - The state depends on the events alone, and never on a clock or a setting. A resumed run has the state of a live one.
//! - A call is in `open` from its proposal until it has a result, and it gets one result.
//! - A call is in the history's totals once while it is allowed or may have run, and not while it is being judged.
//! - `attempts` never falls, so an effect that may have happened is never taken for a new one.
//! - An event that does not fit the state changes nothing, and none panics.

mod calls;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde_json::Value;

use super::conversation::{Conversation, WITHHELD};
use super::open_call::{CallEnding, OpenCall, Stage};
use super::{
    ApprovalId, CallId, CallResult, Cost, Entry, Evaluation, Event, History, Json, Judgement,
    Message, PendingCall, PendingKind, Reply, RunId, RunKind, RunStatus, Start, StateType, Thread,
    Timestamp, ToolResult, Usage, Verdict,
};

/// For how long after a restore a session's caller may still be repeating a call that was lost.
const RETRIES_END_AFTER: std::time::Duration = std::time::Duration::from_secs(24 * 3600);
/// How long a result that no client has had is kept for a repeat of its call.
const UNDELIVERED_FOR: std::time::Duration = std::time::Duration::from_secs(600);
const BYTES_PER_TOKEN: usize = 4;

/// All that a run's events add up to.
#[derive(Debug, Default)]
pub struct RunState {
    /// How the run began, once it has.
    pub start: Option<Arc<Start>>,
    /// When it began.
    pub started_at: Timestamp,
    /// Where it stands.
    pub status: RunStatus,
    /// The calls that have no result yet.
    pub open: BTreeMap<CallId, OpenCall>,
    /// What policies know of it and its session.
    pub history: History,
    /// What its budgets go by.
    pub counts: Counts,
    /// The tokens that its models reported.
    pub usage: Usage,
    /// Its answer, once it has finished.
    pub output: Option<Json>,
    /// Its answer to what the user last wrote while calls waited.
    pub interim_output: Option<Json>,
    /// For each key that came with messages which joined a run of the session, that run.
    pub joined: HashMap<RunId, RunId>,
    /// The error or the canceller, once the run has ended that way.
    pub ending: Option<String>,
    /// A copy of what the history has, which stays when that is split off.
    cost: Option<Cost>,
    /// The latest check of its claims.
    pub evaluation: Option<Evaluation>,
    /// A policy file has governed the run, so the built-in rules may not.
    pub had_policy_file: bool,
    /// The types of state that were given to this run, and not only to its runner.
    pub own_state: Vec<StateType>,
    /// When the store was last put back from a backup, if the run had begun by then.
    pub restored_at: Option<Timestamp>,
    /// In a guard's session, the calls before this one were asked for before that.
    first_call_since_restore: Option<CallId>,
    /// How many messages the run was started with.
    input_len: usize,
    /// The calls that were repeated under each id, and in a guard's session those that were asked for under it.
    calls_by_id: HashMap<String, Vec<CallId>>,
    /// In a guard's session, the ALLOW of each effect that has begun.
    begun: HashMap<CallId, Arc<Judgement>>,
    /// For each call that a person edited, the arguments that it was first asked about with.
    first_arguments: HashMap<CallId, Arc<Value>>,
    /// The text of a call's arguments before each edit, and in a guard's session as its effect began.
    written: HashMap<CallId, Vec<String>>,
    /// In a guard's session, the results of effects that no client has had, and since when.
    undelivered: BTreeMap<CallId, (Timestamp, ToolResult)>,
    latest_at: Timestamp,
    next_call: Option<CallId>,
    root: Conversation,
    children: HashMap<CallId, Conversation>,
}

/// What a run has used, over all its agents.
#[derive(Debug, Default, Clone)]
pub struct Counts {
    /// The models' turns.
    pub turns: u32,
    /// The calls that were proposed.
    pub calls: u32,
    /// The calls that were denied.
    pub denials: u32,
    /// What budgets go by: the tokens that were reported, and an estimate for each turn that had no count.
    pub tokens: u64,
    /// The latest call that was denied.
    pub last_denied: Option<Arc<Judgement>>,
}

impl RunState {
    /// Applies one event. If that closes a call, returns what its caller is told.
    pub fn apply(&mut self, entry: &Entry) -> Option<ToolResult> {
        self.latest_at = entry.at;
        let result = self.apply_event(entry);
        self.cost = self.history.spending.known();
        if self.is_session() && !self.status.is_final() {
            self.status = self.session_status();
        }
        result
    }

    fn is_session(&self) -> bool {
        self.start
            .as_ref()
            .is_some_and(|start| start.kind == RunKind::Session)
    }

    /// No worker drives a session, so its status is that of its calls.
    fn session_status(&self) -> RunStatus {
        if self
            .open
            .values()
            .any(|open| matches!(open.stage, Stage::Running))
        {
            RunStatus::Running
        } else if self.pending().next().is_some() {
            RunStatus::Paused
        } else {
            RunStatus::Open
        }
    }

    fn apply_event(&mut self, entry: &Entry) -> Option<ToolResult> {
        match &entry.event {
            Event::Started(start) => self.begin(start, entry.at),
            Event::StateGiven { types } => self.own_state.clone_from(types),
            Event::Briefed {
                thread,
                agent,
                instructions,
                cites_calls,
            } => {
                self.history.read_instructions(instructions);
                let conversation = self.conversation_mut(*thread);
                conversation.agent = agent.clone();
                conversation.instructions = instructions.clone();
                conversation.cites_calls = *cites_calls;
            }
            Event::Prompted { thread, messages } => {
                // A sub-agent's prompt is its parent's text, which vouches for nothing.
                if thread.is_none() {
                    self.input_len = messages.len();
                    messages
                        .iter()
                        .for_each(|message| self.history.read_input(message));
                }
                self.conversation_mut(*thread).push_input(messages);
            }
            Event::Interjected { messages, key } => self.interject(messages, *key),
            Event::Responded { output } => {
                self.interim_output = Some(output.clone());
                self.root.answer = None;
                self.root.is_idle = true;
            }
            Event::Compacted { thread, compaction } => {
                self.history.forget_old_outputs();
                self.conversation_mut(*thread).compact(compaction);
                if let Some(summary) = &compaction.summary {
                    self.usage += summary.usage;
                    self.count_tokens(*thread, summary.usage.total_tokens());
                }
            }
            Event::ReadOn { call, text } => {
                let text = text.as_str().into();
                return self.close(*call, text, Vec::new(), CallEnding::Succeeded);
            }
            Event::Spent { thread, cost, .. } => {
                self.history.spending.add_charge(*cost);
                self.conversation_mut(*thread).cost += cost.unwrap_or_default();
            }
            Event::Disarmed { thread, text } => {
                self.conversation_mut(*thread).disarmed = Some(text.clone());
            }
            Event::Replied { thread, reply } => self.reply(*thread, reply),
            Event::Corrected {
                thread,
                text,
                form_only,
            } => {
                let conversation = self.conversation_mut(*thread);
                conversation.corrections += 1;
                conversation.push(Message::user(text));
                conversation.form_only = *form_only;
            }
            Event::Requested(request) => {
                // A session's caller may have shown its model an output that it has not reported.
                if self.is_session() {
                    for open in self.open.values().filter(|open| open.may_have_output()) {
                        self.history.read_unreported(open);
                    }
                }
                self.history.forget_old_outputs();
                self.history.show_results();
                let call = self.propose(None, request);
                if self.is_session() {
                    self.note_id(call, &request.id);
                }
            }
            Event::Repeated { call, id } => {
                self.undelivered.remove(call);
                self.note_id(*call, id);
            }
            Event::Undelivered { call, result } => {
                self.undelivered
                    .retain(|_, (since, _)| entry.at.since(*since) < UNDELIVERED_FOR);
                self.undelivered.insert(*call, (entry.at, result.clone()));
            }
            Event::Decided(judgement) => return self.decide(judgement),
            Event::Asked(pending) => {
                self.stage(pending.call, Stage::Waiting(pending.clone()));
                self.count(pending.call, pending.kind == PendingKind::UnknownOutcome);
            }
            Event::PartlyApproved { call, answer, .. } => self.add_grant(*call, answer),
            Event::Answered { call, answer, .. } => return self.answer(*call, answer),
            Event::Began { call } => {
                self.stage(*call, Stage::Running);
                let is_session = self.is_session();
                let open = self.open.get_mut(call)?;
                open.attempts += 1;
                if is_session {
                    self.begun.insert(*call, open.allowed.clone()?);
                    let written = self.written.entry(*call).or_default();
                    written.push(open.request.arguments.clone());
                }
            }
            Event::Halted { call } => {
                self.reopen(*call);
                self.open.get_mut(call)?.is_halted = true;
            }
            Event::Skipped { call, after } => return self.skip(*call, *after),
            Event::Lost { call, cause } => {
                self.stage(*call, Stage::Lost(cause.clone()));
                self.count(*call, true);
            }
            Event::Retried { call } => self.reopen(*call),
            Event::Returned { call, result } => return self.finish_call(*call, result),
            Event::MarkedPrivate { call } => self.open.get_mut(call)?.is_marked_private = true,
            Event::Exchanged(_) | Event::Accessed(_) | Event::Spawned(_) | Event::Exited(_) => {}
            Event::Checked(evaluation) => self.evaluation = Some(evaluation.clone()),
            Event::Restored { at } => self.restore(*at),
            Event::Paused => self.status = RunStatus::Paused,
            Event::Resumed { policy } => {
                self.had_policy_file |= !policy.is_builtin();
                self.resume();
            }
            Event::Finished { output } => {
                self.status = RunStatus::Finished;
                self.output = Some(output.clone());
            }
            Event::Failed {
                resumable: true, ..
            } => self.status = RunStatus::Stopped,
            Event::Failed { error, .. } => self.abandon(RunStatus::Failed, error),
            Event::Cancelled { by } => self.abandon(RunStatus::Cancelled, by),
        }
        None
    }

    /// The root conversation, or that of a sub-agent which is at work.
    pub fn conversation(&self, thread: Thread) -> Option<&Conversation> {
        thread.map_or(Some(&self.root), |call| self.children.get(&call))
    }

    /// The conversation, for the application and the session's next run. An answer is in it only once it has passed.
    pub fn messages(&self) -> Arc<Vec<Message>> {
        let mut messages = self.root.messages.clone();
        if self.root.answer.is_some()
            && self.status != RunStatus::Finished
            && let Some(answer) = Arc::make_mut(&mut messages).last_mut()
        {
            *answer = Message::assistant(WITHHELD);
        }
        messages
    }

    /// What its models cost, if each had a price.
    pub fn cost(&self) -> Option<Cost> {
        self.cost
    }

    /// What those that had a price cost.
    pub fn priced_cost(&self) -> Cost {
        self.history.spending.priced()
    }

    /// The messages that the run was started with, once they are recorded.
    pub fn input(&self) -> &[Message] {
        &self.root.messages[self.root.own_from..][..self.input_len]
    }

    /// The calls that a session's caller asked for under this id of its own.
    pub fn calls_with_id(&self, id: &str) -> &[CallId] {
        self.calls_by_id.get(id).map_or(&[], Vec::as_slice)
    }

    /// The ALLOW of a session's call, if its effect has begun.
    pub fn begun(&self, call: CallId) -> Option<&Arc<Judgement>> {
        self.begun.get(&call)
    }

    /// The arguments that a call had before a person edited it.
    pub fn first_arguments(&self, call: CallId) -> Option<&Arc<Value>> {
        self.first_arguments.get(&call)
    }

    /// Each text that the arguments of an open call, or of a session's effect, have had.
    pub fn written_arguments(&self, call: CallId) -> impl Iterator<Item = &str> {
        let earlier = self.written.get(&call).into_iter().flatten();
        let current = self.open.get(&call).map(|open| &open.request.arguments);
        earlier.chain(current).map(String::as_str)
    }

    /// If this event would end an approved call that never began: its last approval, and why it does not run.
    pub fn approval_left_unused<'a>(&self, event: &'a Event) -> Option<(ApprovalId, &'a str)> {
        let (call, cause) = match event {
            Event::Decided(judged) if judged.ruling.verdict == Verdict::Deny => {
                (judged.call, judged.ruling.reason())
            }
            Event::Returned {
                call,
                result: CallResult::Invalid(problem),
            } => (*call, problem.as_str()),
            _ => return None,
        };
        let open = self.open.get(&call).filter(|open| open.attempts == 0)?;
        Some((open.grants.last()?.asked.id, cause))
    }

    /// The agents that have a hand in an open call: the one that made it, those that it works for, and the run's first.
    pub fn agents_behind(&self, call: CallId) -> Vec<&str> {
        let mut agents = Vec::from_iter(self.start.as_ref().map(|start| &*start.agent));
        // MCP servers share a session, and the one that happened to begin it has no hand in the calls of the others.
        if self.open.get(&call).is_some_and(OpenCall::is_served) {
            agents.retain(|agent| !agent.starts_with(super::SERVED_AGENT));
        }
        let mut next = Some(call);
        while let Some(call) = next
            && let Some(this) = self.open.get(&call)
        {
            agents.extend(this.allowed.as_ref().map(|judged| &*judged.agent));
            agents.extend(
                self.conversation(this.thread)
                    .map(|conversation| &*conversation.agent),
            );
            // The call that started a sub-agent comes before that one's own, so this ends.
            next = this.thread.filter(|parent| *parent < call);
        }
        agents
    }

    /// Whether a call may have run already, in the part of the run that a restore has lost.
    ///
    /// An agent would come to any of its lost calls again. A session has no end, and its caller only retries for a while.
    pub fn may_repeat_a_lost_call(&self, call: CallId, now: Timestamp) -> bool {
        let (Some(first), Some(at)) = (self.first_call_since_restore, self.restored_at) else {
            return false;
        };
        !self.is_session() || call < first || now < at.plus(RETRIES_END_AFTER)
    }

    fn restore(&mut self, at: Timestamp) {
        self.restored_at = Some(at);
        self.first_call_since_restore = Some(self.next_call());
        // A session's model still has whatever it read in the part that is lost.
        if self.is_session() {
            self.history.read_lost_results();
        }
    }

    /// The results that are kept at `now` for a repeat of their calls.
    pub fn undelivered(&self, now: Timestamp) -> impl Iterator<Item = (CallId, &ToolResult)> {
        self.undelivered
            .iter()
            .filter(move |(_, (since, _))| now.since(*since) < UNDELIVERED_FOR)
            .map(|(call, (_, result))| (*call, result))
    }

    /// The time of its latest event.
    pub fn used_at(&self) -> Timestamp {
        self.latest_at
    }

    /// Whether it has read what a third party may have written.
    pub fn is_tainted(&self) -> bool {
        self.history.taints_next_turn()
    }

    fn note_id(&mut self, call: CallId, id: &str) {
        if !id.is_empty() {
            self.calls_by_id
                .entry(id.to_owned())
                .or_default()
                .push(call);
        }
    }

    /// The id that the next call gets.
    pub fn next_call(&self) -> CallId {
        self.next_call.unwrap_or(CallId::FIRST)
    }

    /// The questions that have no answer yet.
    pub fn pending(&self) -> impl Iterator<Item = &Arc<PendingCall>> {
        self.open.values().filter_map(|call| match &call.stage {
            Stage::Waiting(pending) => Some(pending),
            _ => None,
        })
    }

    /// Takes out all that the session's next run starts from. The outcome can still be read from what is left.
    pub fn split_off_session(&mut self) -> Self {
        Self {
            start: self.start.clone(),
            status: self.status,
            next_call: self.next_call,
            history: std::mem::take(&mut self.history),
            joined: std::mem::take(&mut self.joined),
            root: self.root.for_next_run(),
            ..Self::default()
        }
    }

    /// Only what policies know of the session's runs so far.
    pub fn into_history(self) -> Self {
        Self {
            history: self.history,
            ..Self::default()
        }
    }

    /// Starts a run. What came before is its session, of which the conversation and the history carry over.
    fn begin(&mut self, start: &Arc<Start>, at: Timestamp) {
        let mut history = std::mem::take(&mut self.history);
        history.start_run();
        if self.status != RunStatus::Finished {
            self.root.withhold_answer();
        }
        *self = Self {
            start: Some(start.clone()),
            started_at: at,
            latest_at: at,
            had_policy_file: !start.policy.is_builtin(),
            next_call: Some(start.first_call),
            joined: std::mem::take(&mut self.joined),
            root: self.root.for_next_run(),
            history,
            ..Self::default()
        };
    }

    fn conversation_mut(&mut self, thread: Thread) -> &mut Conversation {
        match thread {
            None => &mut self.root,
            Some(call) => self.children.entry(call).or_default(),
        }
    }

    /// Sets the open calls aside, and gives the model the user's new messages.
    fn interject(&mut self, messages: &[Message], key: Option<RunId>) {
        self.root.withhold_answer();
        for (call, open) in &mut self.open {
            if open.thread.is_none() && open.set_aside_by.is_none() {
                open.set_aside_by = Some(self.root.agent.clone());
                self.root.set_aside(*call, &open.request);
            }
        }
        for message in messages {
            self.history.read_input(message);
        }
        self.root.push_input(messages);
        self.root.turns = 0;
        self.root.corrections = 0;
        self.interim_output = None;
        self.joined
            .extend(key.zip(self.start.as_ref().map(|start| start.run)));
    }

    fn count_tokens(&mut self, thread: Thread, tokens: u64) {
        let conversation = self.conversation_mut(thread);
        conversation.tokens = conversation.tokens.saturating_add(tokens);
        self.counts.tokens = self.counts.tokens.saturating_add(tokens);
    }

    fn reply(&mut self, thread: Thread, reply: &Arc<Reply>) {
        self.history.show_results();
        self.history.spending.add_turn();
        self.usage += reply.usage;
        self.counts.turns += 1;
        for request in &reply.calls {
            let call = self.propose(thread, request);
            self.conversation_mut(thread).awaited.insert(call, None);
        }
        let conversation = self.conversation_mut(thread);
        let disarmed = conversation.disarmed.take();
        let disarmed = disarmed.map(|text| {
            Arc::new(Reply {
                text,
                ..Reply::clone(reply)
            })
        });
        let reply = disarmed.as_ref().unwrap_or(reply);
        conversation.turns += 1;
        conversation.failed_calls.clear();
        conversation.push(Message::Assistant(reply.clone()));
        conversation.answer = (reply.calls.is_empty() && !reply.unfinished).then(|| reply.clone());
        conversation.calls += reply.calls.len() as u32;
        let tokens = match reply.usage.total_tokens() {
            0 => (conversation.instructions.len() + conversation.context.bytes)
                .div_ceil(BYTES_PER_TOKEN) as u64,
            reported => reported,
        };
        self.count_tokens(thread, tokens);
    }

    /// A new worker starts nothing on the strength of an old ALLOW, and knows nothing of an effect that was running.
    fn resume(&mut self) {
        self.status = RunStatus::Running;
        for conversation in self.children.values_mut().chain([&mut self.root]) {
            conversation.invalid_turns = 0;
            conversation.repeated_failure = None;
            // The turn that it was for never reached the store.
            conversation.disarmed = None;
        }
        for (call, stage) in self
            .open
            .iter()
            .map(|(id, open)| (*id, open.stage.clone()))
            .collect::<Vec<_>>()
        {
            match stage {
                // A sub-agent that has begun goes on. Each of its own calls is judged.
                Stage::Allowed if self.children.contains_key(&call) => {}
                Stage::Allowed => self.reopen(call),
                Stage::Running => {
                    self.stage(call, Stage::Lost("its worker stopped while it ran".into()))
                }
                Stage::Proposed | Stage::Waiting(_) | Stage::Lost(_) => {}
            }
        }
    }

    /// Ends the run, and answers each open call so that a session can go on from the conversation.
    fn abandon(&mut self, status: RunStatus, why: &str) {
        self.status = status;
        self.ending = Some(why.to_owned());
        self.root.withhold_answer();
        while let Some((&call, open)) = self.open.last_key_value() {
            self.refuse(
                call,
                match open.attempts {
                    0 => "The run ended before this call had a result.",
                    _ => "The run ended while this call ran. It may or may not have taken effect.",
                },
            );
        }
    }
}
