//! One request of a client, and the way back to that client: its answer, its progress and a server's questions.
//!
//! In the stateless version a server cannot send a request. It answers `input_required`, and the client repeats its own
//! request with the input. Each of those is a [`Round`] of one [`Request`], whose call goes on meanwhile.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::Server;
use super::connection::{Cancellable, Connection, Outgoing, Outlet};
use crate::guard::served::SessionIdentity;
use crate::mcp::client::Requester;
use crate::mcp::protocol::{
    self, ELICIT, Object, PROGRESS_TOKEN, Reply, Unwritten, dismissed, meta,
};
use crate::record::{CallResult, Json, ToolCall, Trust};

/// How long a client's user has to answer a server's question.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(600);
/// The key of the one question in a round.
const QUESTION: &str = "question";
/// How the `requestState` of a question starts.
pub(super) const QUESTION_STATE: &str = "question:";
/// The results that a stateless client may keep, and must be told for how long.
const CACHEABLE: [&str; 6] = [
    "server/discover",
    "tools/list",
    "prompts/list",
    "resources/list",
    "resources/templates/list",
    "resources/read",
];

/// One message of a client that waits for a response.
pub(super) struct Round {
    pub(super) id: Json,
    pub(super) outlet: Outlet,
    pub(super) progress_token: Option<Json>,
    pub(super) cancelled: CancellationToken,
    pub(super) _cancellable: Cancellable,
}

/// The requests that wait for their next round, by session and `requestState`.
#[derive(Default)]
pub(super) struct Continuations(Mutex<HashMap<(SessionIdentity, String), NextRound>>);

/// Takes the round, and its `inputResponses`.
type NextRound = oneshot::Sender<(Round, Object)>;

impl Continuations {
    /// Hands a round to the request that it continues, or gives it back.
    pub(super) fn resume(
        &self,
        session: SessionIdentity,
        params: &Object,
        round: Round,
    ) -> Result<(), Round> {
        let state = params.text("requestState");
        let Some(waiter) = state.and_then(|state| self.0.lock().remove(&(session, state))) else {
            return Err(round);
        };
        waiter
            .send((round, params.object("inputResponses")))
            .map_err(|(round, _)| round)
    }
}

/// A `requestState`, which lapses when this is dropped.
struct Continuation<'a> {
    continuations: &'a Continuations,
    key: (SessionIdentity, String),
}

impl Drop for Continuation<'_> {
    fn drop(&mut self) {
        self.continuations.0.lock().remove(&self.key);
    }
}

pub(super) struct Request {
    pub(super) connection: Arc<Connection>,
    pub(super) method: String,
    pub(super) params: Object,
    meta: Object,
    round: watch::Sender<Arc<Round>>,
    /// How many progress notifications of toolgate's own the client has had.
    own_progress: AtomicU32,
}

impl Request {
    pub(super) fn new(
        connection: Arc<Connection>,
        method: String,
        params: Object,
        meta: Object,
        round: Round,
    ) -> Self {
        Self {
            connection,
            method,
            params,
            meta,
            round: watch::Sender::new(Arc::new(round)),
            own_progress: AtomicU32::new(0),
        }
    }

    pub(super) fn server(&self) -> &Arc<Server> {
        &self.connection.server
    }

    pub(super) fn round(&self) -> Arc<Round> {
        self.round.borrow().clone()
    }

    /// The version that it names, in place of a handshake.
    pub(super) fn version(&self) -> Option<String> {
        self.meta.text(meta::VERSION)
    }

    pub(super) fn is_stateless(&self) -> bool {
        self.meta.get(meta::VERSION).is_some()
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.round.borrow().cancelled.is_cancelled()
    }

    /// Whether it is cancelled, or its client is going.
    pub(super) fn has_left(&self) -> bool {
        self.is_cancelled() || self.connection.left.is_cancelled()
    }

    /// Returns once its latest round is cancelled.
    pub(super) async fn cancelled(&self) {
        let mut rounds = self.round.subscribe();
        loop {
            let round = rounds.borrow_and_update().clone();
            tokio::select! {
                biased;
                Ok(()) = rounds.changed() => {}
                () = round.cancelled.cancelled() => return,
            }
        }
    }

    /// Returns once [`Self::has_left`] is true.
    pub(super) async fn left(&self) {
        self.connection
            .left
            .run_until_cancelled(self.cancelled())
            .await;
    }

    /// Queues its response. Returns whether the client can still get it.
    pub(super) async fn reply(&self, reply: Reply) -> bool {
        self.send_response(reply, None).await
    }

    /// Sends its response, and returns whether that was written to its end.
    pub(super) async fn deliver(&self, reply: Reply) -> bool {
        let (receipt, written) = oneshot::channel();
        if !self.send_response(reply, Some(receipt)).await {
            return false;
        }
        tokio::select! {
            biased;
            written = written => written.is_ok(),
            () = self.cancelled() => false,
        }
    }

    async fn send_response(&self, reply: Reply, receipt: Option<oneshot::Sender<()>>) -> bool {
        let reply = reply.map(|result| self.in_its_version(result));
        let round = self.round();
        let text = protocol::response(&round.id, &reply);
        if round.cancelled.is_cancelled() {
            return false;
        }
        let sent = round
            .outlet
            .send(Outgoing::response(Unwritten { text, receipt }));
        round
            .cancelled
            .run_until_cancelled(sent)
            .await
            .is_some_and(|sent| sent.is_ok())
    }

    /// Adds what the stateless version requires of a result, for a server that speaks another.
    fn in_its_version(&self, result: Json) -> Json {
        if !self.is_stateless() {
            return result;
        }
        let Ok(mut fields) = Object::of(&result) else {
            return result;
        };
        if fields.get("resultType").is_some() {
            return result;
        }
        fields.set("resultType", "complete");
        if CACHEABLE.contains(&self.method.as_str()) {
            fields.set("ttlMs", &json!(0));
            fields.set("cacheScope", "private");
        }
        fields.into()
    }

    /// A notification is dropped if the client is behind, so that it holds nothing up.
    fn notify_progress(&self, params: Object) {
        let round = self.round();
        if let Some(token) = round.progress_token.clone() {
            let text = protocol::notification(
                "notifications/progress",
                params.with(PROGRESS_TOKEN, token),
            );
            let _ = round.outlet.try_send(Outgoing::interim(text));
        }
    }

    /// Tells a client that asked for progress that its call is still under way.
    pub(super) fn heartbeat(&self, message: Option<String>) {
        let step = self.own_progress.fetch_add(1, Ordering::Relaxed) + 1;
        let mut params = Object::default().with("progress", &Value::from(step));
        if let Some(message) = message {
            params.set("message", message.as_str());
        }
        self.notify_progress(params);
    }

    /// Records what passes between a server and the client beside a call. Returns it as the journal has it.
    pub(super) async fn record(
        &self,
        name: &str,
        arguments: &Json,
        passed: Reply,
    ) -> Result<Reply, String> {
        let secrets = &self.server().guard.network().secrets;
        let passed = passed
            .map(|json| secrets.scrub_json(json))
            .map_err(|json| secrets.scrub_json(json));
        let result = match &passed {
            Ok(value) => CallResult::Output {
                value: value.clone(),
                images: Vec::new(),
                trust: Trust::default(),
            },
            Err(error) => CallResult::Error(error.to_string()),
        };
        let request = ToolCall::new("", name, arguments);
        let session = self.connection.session.clone();
        // A task, since a step of a session must not be dropped with a request that is cancelled.
        let recording = self
            .server()
            .requests
            .spawn(async move { session.record_shown(request, result).await });
        match recording.await {
            Ok(Ok(_)) => Ok(passed),
            Ok(Err(error)) => Err(super::gated::explain_error(&error)),
            Err(error) => Err(error.to_string()),
        }
    }

    /// Neither the question nor its answer passes unless it is on record.
    async fn ask_on_record(&self, params: Json) -> Option<Reply> {
        let nothing = Object::default().into();
        let question = self.record(ELICIT, &nothing, Ok(params)).await.ok()?.ok()?;
        let given_up = async {
            let _ = tokio::time::timeout(ANSWER_TIMEOUT, self.left()).await;
        };
        let answer = if self.is_stateless() {
            self.ask_in_a_round(question, given_up).await
        } else {
            let outlet = self.round().outlet.clone();
            self.connection
                .ask(&outlet, ELICIT, Object::of(&question).ok()?, given_up)
                .await
        };
        let answer = answer.unwrap_or_else(|| Ok(dismissed()));
        self.record("elicitation/answer", &nothing, answer)
            .await
            .ok()
    }

    async fn ask_in_a_round(
        &self,
        question: Json,
        given_up: impl Future<Output = ()>,
    ) -> Option<Reply> {
        let state = format!("{QUESTION_STATE}{}", uuid::Uuid::new_v4());
        let request = Object::default()
            .with("method", ELICIT)
            .with("params", question);
        let result = Object::default()
            .with("resultType", "input_required")
            .with("inputRequests", Object::default().with(QUESTION, request))
            .with("requestState", state.as_str());
        let continuations = &self.server().continuations;
        let key = (self.session(), state);
        let (waiter, next_round) = oneshot::channel();
        continuations.0.lock().insert(key.clone(), waiter);
        let _lapses = Continuation { continuations, key };
        let asked = async {
            self.reply(Ok(result.into())).await.then_some(())?;
            // This round has had its response, so without another nothing more can reach the client.
            let ends_request = self.round().cancelled.clone().drop_guard();
            let resumed = next_round.await.ok()?;
            ends_request.disarm();
            Some(resumed)
        };
        let (round, responses) = tokio::select! {
            resumed = asked => resumed?,
            () = given_up => return None,
        };
        self.round.send_replace(Arc::new(round));
        responses.get(QUESTION).cloned().map(Ok)
    }
}

impl Requester for Request {
    fn meta(&self) -> &Object {
        &self.meta
    }

    fn elicitation(&self) -> Option<Json> {
        if self.is_stateless() {
            return self
                .meta
                .object(meta::CAPABILITIES)
                .get("elicitation")
                .cloned();
        }
        self.connection.elicitation.get().cloned()
    }

    fn session(&self) -> SessionIdentity {
        self.connection.session.identity()
    }

    fn progress(&self, mut params: Object) {
        // Progress must rise, so a server's counts on from toolgate's own.
        let earlier = self.own_progress.load(Ordering::Relaxed);
        for key in ["progress", "total"] {
            if earlier > 0
                && let Some(count) = params.read::<f64>(key)
            {
                params.set(key, &Value::from(count + f64::from(earlier + 1)));
            }
        }
        let clean = self
            .server()
            .guard
            .network()
            .secrets
            .scrub_json(params.into());
        self.notify_progress(Object::of(&clean).unwrap_or_default());
    }

    fn ask(&self, params: Json) -> BoxFuture<'_, Reply> {
        Box::pin(async {
            self.ask_on_record(params)
                .await
                .unwrap_or_else(|| Ok(dismissed()))
        })
    }
}
