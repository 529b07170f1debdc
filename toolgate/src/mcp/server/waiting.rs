//! How long a queued or deferred call is held for each kind of client, and what that client is told.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::request::Request;
use crate::GuardError;
use crate::mcp::client::Requester as _;
use crate::mcp::protocol::Object;
use crate::record::{Json, PendingCall, PendingKind, Requirement};

/// For a client that asks for progress. It is less than the minute after which most of those give up.
const LONG_WAIT: Duration = Duration::from_secs(45);
/// For any other. The OpenAI Agents SDK gives up after five seconds.
const SHORT_WAIT: Duration = Duration::from_secs(3);
/// How many times a stateless client is asked to come back. The official clients give up after ten.
const MAX_ROUNDS: u32 = 8;
/// How the `requestState` of such a round starts. It only counts the rounds, so a client gains nothing by changing it.
const WAITING_STATE: &str = "waiting:";
/// How often a waiting call looks for its answer, which any process may have given.
const POLL: Duration = Duration::from_millis(200);
/// How often a client that asked for progress hears that its call is still under way.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// The same while it waits for other calls.
pub(super) const QUEUED_HEARTBEAT: Duration = SHORT_WAIT;
/// How many times in a row one call is put to an approver in this process.
const MAX_QUESTIONS: u32 = 3;

impl Request {
    pub(super) async fn beat_forever(&self) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            self.heartbeat(None);
        }
    }

    /// How long it may wait for other calls. `None` if its client asks for progress, and so can be kept waiting.
    pub(super) fn longest_queueing(&self) -> Option<Duration> {
        let chosen = self.server().approval_wait.unwrap_or_default();
        let has_no_progress = self.round().progress_token.is_none();
        has_no_progress.then(|| chosen.max(SHORT_WAIT))
    }

    /// Tells its client that it is queued, and returns once that client may be about to give up.
    pub(super) async fn outwait_the_client(&self, since: Instant) {
        if let Some(longest) = self.longest_queueing() {
            return tokio::time::sleep(longest.saturating_sub(since.elapsed())).await;
        }
        loop {
            tokio::time::sleep(QUEUED_HEARTBEAT).await;
            self.heartbeat(Some("Waiting for earlier calls to end".into()));
        }
    }

    /// Returns whether the question has an answer. An unknown outcome is not waited for: it takes a person long to check.
    pub(super) async fn wait_for_answer(
        &self,
        question: &Arc<PendingCall>,
        questions: u32,
        since: Instant,
    ) -> Result<bool, GuardError> {
        let server = self.server();
        if questions > MAX_QUESTIONS {
            return Ok(false);
        }
        let is_approval = question.kind == PendingKind::Approval;
        let beat = async {
            loop {
                if is_approval {
                    self.heartbeat(Some(format!("Waiting for an answer to {}", question.id)));
                }
                tokio::time::sleep(HEARTBEAT).await;
            }
        };
        let store = server.guard.store();
        let wait = async {
            // It is asked once for each person that a quorum needs.
            for _ in 0..Requirement::MAX_QUORUM {
                if !self.connection.session.ask_approver(question).await? {
                    break;
                }
                if store.settled_answers(question).await?.is_some() {
                    return Ok(true);
                }
            }
            while is_approval && let Some(left) = self.longest_wait().checked_sub(since.elapsed()) {
                tokio::time::sleep(POLL.min(left)).await;
                if store.settled_answers(question).await?.is_some() {
                    return Ok(true);
                }
            }
            Ok(false)
        };
        tokio::select! {
            biased;
            answered = wait => answered,
            () = self.left() => Ok(false),
            () = beat => Ok(false),
        }
    }

    /// Whether it waits in several short rounds, which a client with any time-out can sit through.
    ///
    /// Only a client that can be asked for input is sure to take `input_required`. The OpenAI Agents SDK speaks the
    /// stateless version, and raises an exception for it.
    fn waits_in_rounds(&self) -> bool {
        let takes_rounds =
            self.elicitation().is_some() || self.params.get("requestState").is_some();
        self.is_stateless() && takes_rounds && self.round().progress_token.is_none()
    }

    fn longest_wait(&self) -> Duration {
        let chosen = self.server().approval_wait;
        if self.waits_in_rounds() {
            return chosen.unwrap_or(SHORT_WAIT).min(SHORT_WAIT);
        }
        chosen.unwrap_or(if self.round().progress_token.is_some() {
            LONG_WAIT
        } else {
            SHORT_WAIT
        })
    }

    /// The result that has a stateless client repeat a deferred call by itself, if it has not waited long enough.
    pub(super) fn next_round(&self, question: &PendingCall) -> Option<Json> {
        let state = self.params.text("requestState").unwrap_or_default();
        let earlier = state
            .strip_prefix(WAITING_STATE)
            .and_then(|rounds| rounds.parse::<u32>().ok());
        let rounds = earlier.unwrap_or(0).saturating_add(1);
        let has_time = rounds < MAX_ROUNDS
            && SHORT_WAIT * rounds < self.server().approval_wait.unwrap_or(LONG_WAIT);
        (self.waits_in_rounds() && question.kind == PendingKind::Approval && has_time).then(|| {
            let state = format!("{WAITING_STATE}{rounds}");
            Object::default()
                .with("resultType", "input_required")
                .with("requestState", state.as_str())
                .into()
        })
    }
}

pub(super) fn explain(question: &PendingCall) -> String {
    let reasons: Vec<_> = question
        .reasons
        .iter()
        .map(|reason| reason.text.as_str())
        .collect();
    let reasons = reasons.join(" ");
    let id = question.id;
    match question.kind {
        PendingKind::Approval => format!(
            "DEFER: the call has not run. It waits for a person to answer approval {id}. {reasons} \
             Once it is approved, repeat the call with the same arguments, and it runs once."
        ),
        PendingKind::UnknownOutcome => format!(
            "Error: the call may or may not have taken effect. {reasons} It is not run again until a person \
             answers question {id}. Repeat it with the same arguments to get their answer."
        ),
    }
}
