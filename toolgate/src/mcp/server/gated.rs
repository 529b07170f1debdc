//! A request that the gates must see, from its place in the order to its result, and its wait for a person.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::methods::internal;
use super::order::{Arrival, Place};
use super::request::Request;
use super::served_tools::{ServedTools, text_result};
use crate::GuardError;
use crate::guard::Toolbox;
use crate::guard::served::{CallRef, Proposal, Started, Turn};
use crate::mcp::client::{REQUESTER, Requester};
use crate::mcp::protocol::{Object, Reply, code, error};
use crate::record::{Json, PendingCall, PendingKind, Requirement, ToolCall, ToolResult};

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
/// How long a call waits for the same one to end, here or in another session.
const UNDER_WAY_TIMEOUT: Duration = Duration::from_secs(600);
/// How many times in a row one call is put to an approver in this process.
const MAX_QUESTIONS: u32 = 3;
const MAX_TOOL_NAME: usize = 256;

/// A request as the gates are asked about it.
struct Gated {
    tools: Arc<ServedTools>,
    call: ToolCall,
    is_tool: bool,
}

impl Gated {
    fn toolbox(&self) -> &Toolbox {
        if self.is_tool {
            &self.tools.tools
        } else {
            &self.tools.methods
        }
    }

    fn is_effect(&self) -> bool {
        self.toolbox()
            .get(&self.call.name)
            .is_some_and(|tool| tool.spec().has_effects())
    }

    /// A text of toolgate's own. A model reads a tool's result, and nothing else has one that can fail.
    fn say(&self, text: &str, is_error: bool) -> Reply {
        if self.is_tool {
            Ok(text_result(text, is_error).into())
        } else {
            Err(error(code::NOT_PERMITTED, text))
        }
    }

    fn reply(&self, result: &ToolResult) -> Reply {
        match self.tools.reply(result) {
            Some(reply) => reply,
            None => self.say(&result.content.to_text(), result.failed),
        }
    }
}

/// What a request ends with.
enum Ending {
    Result(ToolResult),
    /// An effect's, which is kept for a repeat of the call if it does not reach the client.
    Owed(CallRef, ToolResult),
    Waiting(Arc<PendingCall>),
    /// In words for the client's model.
    NoResult(&'static str),
}

impl Request {
    pub(super) async fn pass_the_gates(self: &Arc<Self>, arrival: Arrival) {
        let order = &self.connection.order;
        let gated = match self.read_call().await {
            Ok(gated) => gated,
            Err(reply) => {
                drop(order.take_place(arrival, false).await);
                self.reply(reply).await;
                return;
            }
        };
        let (ending, place) = match self.take_to_its_end(&gated, arrival).await {
            Ok(ended) => ended,
            Err(problem) => {
                self.reply(gated.say(&format!("Error: {}", explain_error(&problem)), true))
                    .await;
                return;
            }
        };
        let reply = match &ending {
            Ending::Result(result) | Ending::Owed(_, result) => gated.reply(result),
            Ending::Waiting(question) => match self.next_round(question) {
                Some(come_back) => Ok(come_back),
                None => gated.say(&explain(question), true),
            },
            Ending::NoResult(text) => gated.say(text, true),
        };
        let Ending::Owed(call, result) = ending else {
            drop(place);
            self.reply(reply).await;
            return;
        };
        // Its place is kept meanwhile, so that a repeat which is queued behind it finds the result.
        if !self.reply(reply).await
            && let Err(error) = self
                .connection
                .session
                .keep_undelivered(call, &result)
                .await
        {
            tracing::warn!(
                "the result of an effect reached no client, and cannot be kept for a repeat: {error}"
            );
        }
    }

    /// The error is the request's answer.
    async fn read_call(self: &Arc<Self>) -> Result<Gated, Reply> {
        let server = self.server();
        let mut tools = server
            .tools()
            .await
            .map_err(|problem| Err(internal(problem)))?;
        if self.method != "tools/call" {
            let call = Box::pin(self.as_call()).await.map_err(Err)?;
            let tools = server
                .tools()
                .await
                .map_err(|problem| Err(internal(problem)))?;
            return Ok(Gated {
                tools,
                call,
                is_tool: false,
            });
        }
        let Some(name) = self
            .params
            .text("name")
            .filter(|name| name.len() <= MAX_TOOL_NAME)
        else {
            let problem =
                format!("a call needs the `name` of a tool, of up to {MAX_TOOL_NAME} bytes");
            return Err(Err(error(code::INVALID_PARAMS, problem)));
        };
        if let Some(link) = tools.link_of(&name).filter(|link| link.is_stale()) {
            let _ = link.ready().await;
            tools = server.tools().await.unwrap_or(tools);
        }
        if tools.tools.get(&name).is_none() {
            // It may have been accepted since, or its server may have started.
            tools = Box::pin(server.relist()).await.unwrap_or(tools);
            if let Some(why) = tools
                .left_out
                .get(&name)
                .filter(|_| tools.tools.get(&name).is_none())
            {
                return Err(Ok(text_result(&format!("Error: {why}"), true).into()));
            }
        }
        let arguments = self.params.get("arguments").map_or("", Json::get);
        let call = ToolCall::new("", name, arguments);
        Ok(Gated {
            tools,
            call,
            is_tool: true,
        })
    }

    async fn take_to_its_end(
        self: &Arc<Self>,
        gated: &Gated,
        arrival: Arrival,
    ) -> Result<(Ending, Option<Place<'_>>), GuardError> {
        let connection = &self.connection;
        let order = &connection.order;
        let received_at = Instant::now();
        let is_effect = gated.is_effect();
        let link = gated.tools.link_of(&gated.call.name);
        let fallback = || crate::mcp::agent_name(&self.server().name);
        let agent = link
            .map(|link| &link.agent)
            .or(gated.tools.own_agent.as_ref())
            .cloned()
            .unwrap_or_else(fallback);
        let has_left = || {
            if is_effect {
                self.has_left()
            } else {
                self.is_cancelled()
            }
        };
        let known_unfinished = arrival.known_unfinished;
        let mut place = order.take_place(arrival, is_effect).await;
        let mut awaited = None;
        let mut questions = 0;
        loop {
            if let Some(link) = link {
                // If the server is down, the call reports that itself, once it has been judged.
                tokio::select! {
                    biased;
                    _ = link.ready() => {}
                    () = self.cancelled() => {}
                }
            }
            let proposal = Proposal {
                agent: &agent,
                tools: gated.toolbox(),
                request: &gated.call,
                awaited,
                builds_on: order.unfinished_since(known_unfinished),
                may_be_resent: connection.is_one_request,
                has_left: &has_left,
            };
            let (call, ending) = match connection.session.admit(&proposal).await? {
                Turn::Started(started) => {
                    let call = started.call;
                    let ran = self.run(gated, *started).await;
                    match ran.inspect_err(|_| order.note_unfinished(call.call, &place))? {
                        Some(ending) => (call.call, ending),
                        None => {
                            awaited = Some(call);
                            continue;
                        }
                    }
                }
                Turn::Closed(call, result) => (call, Ending::Result(result)),
                Turn::Redelivered(call, result) => (call.call, Ending::Owed(call, result)),
                Turn::Abandoned(call) => (
                    call,
                    Ending::NoResult("Error: the call was not run, because its client left."),
                ),
                Turn::Halted(call) => {
                    let text = "DENY: not run, because an operator has halted such calls for now. It can be made again later.";
                    (call, Ending::NoResult(text))
                }
                Turn::Taken => {
                    let text = "Error: the same call was sent twice. It is handled once, and the other request gets its result.";
                    return Ok((Ending::NoResult(text), None));
                }
                Turn::UnderWay(_) if received_at.elapsed() > UNDER_WAY_TIMEOUT => {
                    let text =
                        "Error: the call was not run, because the same call is still running.";
                    return Ok((Ending::NoResult(text), None));
                }
                Turn::UnderWay(running) => {
                    awaited = running.or(awaited);
                    let _ = tokio::time::timeout(POLL / 4, self.left()).await;
                    continue;
                }
                Turn::Waiting(question) => {
                    order.note_unfinished(question.call, &place);
                    // Later calls do not queue behind one that waits for a person.
                    drop(place);
                    questions += 1;
                    if !Box::pin(self.wait_for_answer(&question, questions, received_at)).await? {
                        return Ok((Ending::Waiting(question), None));
                    }
                    awaited = Some(CallRef {
                        run: question.run_id,
                        call: question.call,
                    });
                    place = order.take_place(order.arrive(), is_effect).await;
                    continue;
                }
            };
            if !matches!(&ending, Ending::Result(result) | Ending::Owed(_, result) if !result.failed)
            {
                order.note_unfinished(call, &place);
            }
            return Ok((ending, Some(place)));
        }
    }

    /// `None` if the call is still open.
    async fn run(
        self: &Arc<Self>,
        gated: &Gated,
        started: Started,
    ) -> Result<Option<Ending>, GuardError> {
        let call = started.call;
        let has_left = || self.has_left();
        let running = self
            .connection
            .session
            .run(started, self.cancelled(), &has_left);
        let ran = if gated.tools.own_agent.is_none() {
            REQUESTER
                .scope(self.clone() as Arc<dyn Requester>, running)
                .await?
        } else {
            // A program's own tools report no progress.
            tokio::select! {
                biased;
                ran = running => ran?,
                never = self.beat_forever() => match never {},
            }
        };
        Ok(ran.map(|ran| {
            if ran.must_arrive {
                Ending::Owed(call, ran.result)
            } else {
                Ending::Result(ran.result)
            }
        }))
    }

    async fn beat_forever(&self) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            self.heartbeat(None);
        }
    }

    /// Returns whether the question has an answer. An unknown outcome is not waited for: it takes a person long to check.
    async fn wait_for_answer(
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
        let wait = async {
            // It is asked once for each person that a quorum needs.
            for _ in 0..Requirement::MAX_QUORUM {
                if !self.connection.session.ask_approver(question).await? {
                    break;
                }
                if server
                    .guard
                    .store()
                    .settled_answers(question)
                    .await?
                    .is_some()
                {
                    return Ok(true);
                }
            }
            while is_approval && let Some(left) = self.longest_wait().checked_sub(since.elapsed()) {
                tokio::time::sleep(POLL.min(left)).await;
                if server
                    .guard
                    .store()
                    .settled_answers(question)
                    .await?
                    .is_some()
                {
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
    fn next_round(&self, question: &PendingCall) -> Option<Json> {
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

fn explain(question: &PendingCall) -> String {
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

pub(super) fn explain_error(error: &GuardError) -> String {
    match error {
        GuardError::Store(error) => {
            format!("toolgate cannot use its journal just now, so the call has no result: {error}")
        }
        GuardError::Cancelled(by) => {
            format!(
                "{by} cancelled this session, so it takes no more calls until a person runs `toolgate mcp reset`"
            )
        }
        other => other.to_string(),
    }
}
