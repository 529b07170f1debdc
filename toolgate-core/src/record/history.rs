//! What policies know of a run and its session, indexed so that no question costs more as they grow.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use rust_decimal::Decimal;
use serde_json::Value;

use super::approved::Approved;
use super::audience::Audience;
use super::cost::Spending;
use super::seen::Seen;
use super::vouch::{Takes, Vouched};
use super::{
    CallId, CallResult, Cost, Grant, Judgement, Leaf, Message, OpenCall, RunId, ToolUse,
    for_each_leaf, parse_amount,
};

/// How many tool names [`History::recent_tools`] keeps.
const RECENT: usize = 10;

/// How far back a question looks.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Span {
    Run,
    Session,
}

/// Which calls a question is about.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Calls {
    /// All that were allowed, whatever became of them.
    Allowed,
    /// Those that returned their output.
    Succeeded,
}

/// The calls, the taint, the vouched values and the audience of a run and its session.
#[derive(Debug, Default)]
pub struct History {
    run: HashMap<Arc<str>, Tally>,
    earlier_runs: HashMap<Arc<str>, Tally>,
    /// Keyed at random, so that nobody can aim for a collision between the hashes that stand in for values.
    hasher: RandomState,
    recent: VecDeque<Arc<str>>,
    tainted: bool,
    /// Untrusted output is on its way to the model. Calls that it proposed before seeing it are not tainted.
    taint_ahead: bool,
    vouched: Vouched,
    approved: Approved,
    seen: Seen,
    audience: Audience,
    /// The approvals that their givers extended to the rest of the session.
    remembered: Vec<Grant>,
    /// What the models cost in this run, and in the session's earlier ones.
    pub(super) spending: Spending,
    earlier_spending: Spending,
}

/// The allowed calls of one tool.
#[derive(Debug, Default)]
struct Tally {
    calls: Count,
    /// Both maps are keyed by a hash of the argument's dotted name, in the second case with a value.
    sums: HashMap<u64, Total>,
    given: HashMap<u64, Count>,
}

#[derive(Debug, Default, Clone, Copy)]
struct Count {
    allowed: i32,
    succeeded: i32,
}

/// What the amounts of one argument add up to.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Total {
    pub(crate) net: Decimal,
    /// How many of them are below zero.
    pub(crate) negatives: i32,
    /// How many of the values are no amount, or too large to add. They must not count as zero.
    pub(crate) unreadable: i32,
}

impl History {
    pub(crate) fn tainted(&self) -> bool {
        self.tainted
    }

    /// The approvals that their givers extended to the rest of the session.
    pub fn remembered(&self) -> &[Grant] {
        &self.remembered
    }

    /// Keeps an approval of a call that was then allowed, if its giver asked for that.
    pub(super) fn remember(&mut self, grant: &Grant) {
        let is_known = |known: &Grant| known.answer == grant.answer;
        if grant.answer.remember && !self.remembered.iter().any(is_known) {
            self.remembered.push(grant.clone());
        }
    }

    /// Whether the user, the application or trusted output named `value`, or it is a thing that the destination takes.
    pub(crate) fn vouches(&self, value: &str, takes: Takes<'_>) -> bool {
        self.vouched.contains(value, takes)
    }

    /// Whether `value` stands whole in what the user wrote.
    pub(crate) fn user_named(&self, value: &str) -> bool {
        self.vouched.input.hold(value, None)
    }

    pub(crate) fn user_named_site(&self, site: &str) -> bool {
        self.vouched.is_named_site(site)
    }

    /// Whether some approver has vouched for a destination.
    pub fn has_approved_values(&self) -> bool {
        !self.approved.is_empty()
    }

    /// Each set of approvals that vouches for a destination of this tool. Their signatures have not been checked.
    pub(crate) fn approvals_of(
        &self,
        value: &str,
        kind: Option<&str>,
        tool: &str,
    ) -> &[Arc<[Grant]>] {
        self.approved.of(value, kind, tool)
    }

    pub(super) fn add_approved_values(&mut self, run: RunId, call: &Judgement, grants: &[Grant]) {
        self.approved.add(run, call, grants);
    }

    /// Whether `value` stood whole in the input, the instructions or a tool's output.
    pub(crate) fn saw(&self, value: &str) -> bool {
        let [input, instructions] = [&self.vouched.input, &self.vouched.instructions];
        let is_given_phrase = || input.hold(value, None) || instructions.hold(value, None);
        !value.trim().is_empty()
            && (self.seen.contains(value, self.vouched.given_texts())
                || value.contains(' ') && is_given_phrase())
    }

    pub(crate) fn first_seen(&self, value: &str) -> Option<ToolUse> {
        self.seen.first_seen(value, self.vouched.given_texts())
    }

    pub(crate) fn audience(&self) -> &Audience {
        &self.audience
    }

    /// Whether the model will have seen untrusted output when it takes its next turn.
    pub(crate) fn taints_next_turn(&self) -> bool {
        self.tainted || self.taint_ahead
    }

    /// The same for private output.
    pub(crate) fn limits_next_turn(&self) -> bool {
        self.audience.will_be_limited()
    }

    /// What the models have cost, if each had a price.
    pub(crate) fn cost(&self, span: Span) -> Option<Cost> {
        match span {
            Span::Run => self.spending.known(),
            Span::Session => self.earlier_spending.plus(self.spending).known(),
        }
    }

    pub(crate) fn recent_tools(&self) -> Vec<Arc<str>> {
        self.recent.iter().cloned().collect()
    }

    pub(crate) fn calls(&self, which: Calls, span: Span, tools: &str) -> i64 {
        self.tallies(span, tools)
            .map(|tally| i64::from(tally.calls.of(which)))
            .sum()
    }

    pub(crate) fn total(&self, span: Span, tools: &str, argument: &str) -> Total {
        let key = self.argument_key(argument);
        self.tallies(span, tools)
            .filter_map(|tally| tally.sums.get(&key).copied())
            .fold(Total::default(), Total::plus)
    }

    pub(crate) fn called_with(
        &self,
        which: Calls,
        span: Span,
        tools: &str,
        argument: &str,
        value: &str,
    ) -> bool {
        let key = self.hasher.hash_one((self.argument_key(argument), value));
        self.tallies(span, tools).any(|tally| {
            tally
                .given
                .get(&key)
                .is_some_and(|times| times.of(which) > 0)
        })
    }

    /// Whether the session has allowed this tool at one of the call's destinations, or if it has none, with all its values.
    pub(crate) fn repeats(&self, tool: &str, args: &Value, destinations: &[String]) -> bool {
        if self.calls(Calls::Allowed, Span::Session, tool) == 0 {
            return false;
        }
        let mut aimed = Tally::default();
        for name in destinations {
            aimed.add(
                &self.hasher,
                self.hasher.hash_one((0_u64, name)),
                &args[name],
                Count::default(),
            );
        }
        let was_given = |key: &u64| {
            let mut tallies = self.tallies(Span::Session, tool);
            tallies.any(|tally| tally.given.get(key).is_some_and(|times| times.allowed > 0))
        };
        if !aimed.given.is_empty() {
            return aimed.given.keys().any(was_given);
        }
        let mut whole = Tally::default();
        whole.add(&self.hasher, 0, args, Count::default());
        whole.given.keys().all(was_given)
    }

    fn argument_key(&self, dotted: &str) -> u64 {
        dotted
            .split('.')
            .fold(0, |parent, name| self.hasher.hash_one((parent, name)))
    }

    fn tallies<'a>(&'a self, span: Span, tools: &'a str) -> impl Iterator<Item = &'a Tally> {
        let glob = tools
            .contains(['*', '?'])
            .then(|| wildmatch::WildMatch::new(tools));
        let maps = [
            Some(&self.run),
            (span == Span::Session).then_some(&self.earlier_runs),
        ];
        maps.into_iter().flatten().flat_map(move |map| {
            let matching = glob
                .clone()
                .map(|glob| map.iter().filter(move |(name, _)| glob.matches(name)));
            map.get(tools)
                .into_iter()
                .chain(matching.into_iter().flatten().map(|(_, tally)| tally))
        })
    }

    pub(super) fn start_run(&mut self) {
        self.earlier_spending = self
            .earlier_spending
            .plus(std::mem::take(&mut self.spending));
        for (tool, tally) in self.run.drain() {
            let earlier = self.earlier_runs.entry(tool).or_default();
            earlier.calls.add(tally.calls);
            for (key, sum) in tally.sums {
                earlier
                    .sums
                    .entry(key)
                    .and_modify(|total| *total = total.plus(sum))
                    .or_insert(sum);
            }
            for (key, times) in tally.given {
                earlier.given.entry(key).or_default().add(times);
            }
        }
    }

    /// Adds an allowed call, or takes it out again.
    pub(super) fn count(&mut self, open: &OpenCall, counted: bool) {
        let Some(call) = &open.allowed else { return };
        let tally = self.run.entry(call.tool.clone()).or_default();
        let step = Count {
            allowed: if counted { 1 } else { -1 },
            succeeded: 0,
        };
        tally.add_call(&self.hasher, &call.args, step);
        if counted {
            if self.recent.len() == RECENT {
                self.recent.pop_front();
            }
            self.recent.push_back(call.tool.clone());
            if call.effect && self.tainted {
                self.vouched.distrust(&call.args);
                self.seen.add_effect(call, open.request.arguments.len());
            }
            if let Some(marks) = call.marks.as_ref().filter(|marks| !marks.finds.is_empty()) {
                self.vouched.begin_look_up(call, &marks.query, self.tainted);
            }
        }
    }

    /// Notes that an allowed call took effect, or gave its output.
    pub(super) fn count_success(&mut self, call: &Judgement) {
        let tally = self.run.entry(call.tool.clone()).or_default();
        tally.add_call(
            &self.hasher,
            &call.args,
            Count {
                allowed: 0,
                succeeded: 1,
            },
        );
    }

    pub(super) fn read_instructions(&mut self, text: &Arc<str>) {
        self.vouched.instructions.add(text.clone());
    }

    pub(super) fn read_input(&mut self, message: &Message) {
        match message {
            Message::User {
                text,
                outside: true,
                ..
            } => {
                self.taint_ahead = true;
                self.seen.add_output(None, 0, &text.as_str().into(), false);
            }
            Message::User { text, .. } => self.vouched.input.add(text.as_str().into()),
            Message::Tool(result) => {
                self.taint_ahead = true;
                self.seen.add_output(None, 0, &result.content, false);
            }
            Message::Assistant(_) => {}
        }
    }

    pub(super) fn read_result(&mut self, id: CallId, open: &OpenCall, result: &CallResult) {
        let output = match result {
            CallResult::Output { value, .. } => Some(value),
            _ => None,
        };
        if let (Some(call), Some(output)) = (&open.allowed, output) {
            let size = open.request.arguments.len();
            self.seen.add_output(Some(call), size, output, self.tainted);
            self.vouched.add_things(call, output, self.tainted);
        }
        if open.is_private() && !matches!(result, CallResult::Invalid(_)) {
            let read = ToolUse {
                call: id,
                tool: open.request.name.as_str().into(),
            };
            let readers = open.marks().map_or(&[][..], |marks| &marks.readers);
            self.audience.read(read, readers, output);
        }
        self.taint_ahead |= match (result, &open.allowed) {
            (
                CallResult::Output {
                    value,
                    images,
                    trust,
                },
                Some(call),
            ) => !self.vouched.add_output(call, value, trust) || !images.is_empty(),
            (CallResult::Output { .. } | CallResult::Error(_), _) => true,
            (CallResult::Delegated(_) | CallResult::Invalid(_), _) => false,
        };
    }

    pub(super) fn read_unseen_result(&mut self) {
        self.taint_ahead = true;
    }

    /// A restore has lost calls whose output, which may be private, the model still has.
    pub(super) fn read_lost_results(&mut self) {
        self.read_unseen_result();
        self.audience.narrow_to_actor();
    }

    /// A session's caller may have shown its model this call's output, and has not reported it.
    pub(super) fn read_unreported(&mut self, open: &OpenCall) {
        self.read_unseen_result();
        if let Some(call) = open.allowed.as_ref().filter(|_| open.is_private()) {
            self.audience.note_unreported(call);
        }
    }

    /// For a run that keeps no conversation or has compacted it, and so must not keep every output.
    pub(super) fn forget_old_outputs(&mut self) {
        self.seen.trim();
    }

    /// The model has now seen every result so far.
    pub(super) fn show_results(&mut self) {
        self.tainted |= self.taint_ahead;
        self.audience.show_results();
    }
}

impl Tally {
    fn add_call(&mut self, hasher: &RandomState, args: &Value, step: Count) {
        self.calls.add(step);
        self.add(hasher, 0, args, step);
    }

    fn add(&mut self, hasher: &RandomState, key: u64, value: &Value, step: Count) {
        match value {
            Value::Object(fields) => {
                fields.iter().for_each(|(name, field)| {
                    self.add(hasher, hasher.hash_one((key, name)), field, step)
                });
            }
            Value::Array(items) => items
                .iter()
                .for_each(|item| self.add(hasher, key, item, step)),
            scalar => for_each_leaf(scalar, &mut |leaf: Leaf<'_>| {
                let text = leaf.text();
                self.given
                    .entry(hasher.hash_one((key, &*text)))
                    .or_default()
                    .add(step);
                // Decimal types arrive as strings, and must not slip past a total.
                if step.allowed != 0 {
                    let sum = self.sums.entry(key).or_default();
                    *sum = sum.plus(Total::of(&text, step.allowed));
                }
            }),
        }
    }
}

impl Count {
    fn of(self, which: Calls) -> i32 {
        match which {
            Calls::Allowed => self.allowed,
            Calls::Succeeded => self.succeeded,
        }
    }

    fn add(&mut self, other: Self) {
        self.allowed += other.allowed;
        self.succeeded += other.succeeded;
    }
}

impl Total {
    /// One value, to be added with a `step` of 1 or taken out with -1.
    fn of(text: &str, step: i32) -> Self {
        match parse_amount(text) {
            Some(amount) => Self {
                net: if step < 0 { -amount } else { amount },
                negatives: if amount < Decimal::ZERO { step } else { 0 },
                unreadable: 0,
            },
            None => Self {
                unreadable: step,
                ..Self::default()
            },
        }
    }

    fn plus(self, other: Self) -> Self {
        let net = self.net.checked_add(other.net);
        Self {
            net: net.unwrap_or_default(),
            negatives: self.negatives + other.negatives,
            unreadable: self.unreadable + other.unreadable + i32::from(net.is_none()),
        }
    }
}
