//! A request that the gates must see, from its place in the order to its result.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::methods::internal;
use super::order::{Arrival, Moment, Place};
use super::request::Request;
use super::served_tools::{ServedTools, text_result};
use super::waiting::{QUEUED_HEARTBEAT, explain};
use crate::GuardError;
use crate::guard::Toolbox;
use crate::guard::served::{CallRef, Proposal, Ran, Started, Turn};
use crate::mcp::client::{REQUESTER, Requester};
use crate::mcp::protocol::{Reply, code, error};
use crate::record::{Json, PendingCall, ToolCall};

/// How long a call waits for the same one to end, here or in another session.
const UNDER_WAY_TIMEOUT: Duration = Duration::from_secs(600);
const UNDER_WAY_POLL: Duration = Duration::from_millis(50);
const MAX_TOOL_NAME: usize = 256;
const TURNED_AWAY: &str = "Error: the call was not run, because an earlier call is still running. Make it again once that one has its result.";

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

    fn reply(&self, ran: &Ran) -> Reply {
        match self.tools.reply(ran) {
            Some(reply) => reply,
            None => self.say(&ran.result.content.to_text(), ran.result.failed),
        }
    }
}

/// What a request ends with.
enum Ending {
    Result(Ran),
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
            Ending::Result(ran) => gated.reply(ran),
            Ending::Waiting(question) => match self.next_round(question) {
                Some(come_back) => Ok(come_back),
                None => gated.say(&explain(question), true),
            },
            Ending::NoResult(text) => gated.say(text, true),
        };
        let Ending::Result(Ran {
            result,
            delivery: Some(delivery),
            ..
        }) = ending
        else {
            drop(place);
            self.reply(reply).await;
            return;
        };
        // Its place is kept meanwhile, so that a repeat which is queued behind it finds the result.
        if !self.deliver(reply).await
            && let Err(error) = delivery.fail(&result).await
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
        let arrived_at = arrival.at;
        let (mut place, mut turned_away_at) = self.queue(gated, arrival, received_at).await;
        let mut last_heartbeat = received_at;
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
                builds_on: order.unfinished_since(arrived_at),
                may_be_resent: connection.is_one_request,
                has_left: &has_left,
            };
            let (call, ending) = match connection.session.admit(&proposal).await? {
                Turn::Started(started) => {
                    let call = started.call;
                    let ran = self.run(gated, *started).await;
                    match ran.inspect_err(|_| order.note_unfinished(call.call, &place))? {
                        Some(ran) => (call.call, Ending::Result(ran)),
                        None => {
                            awaited = Some(call);
                            continue;
                        }
                    }
                }
                Turn::Closed(call, result) => (call, Ending::Result(Ran::closed(result))),
                Turn::Redelivered(call, ran) => (call, Ending::Result(ran)),
                Turn::Abandoned(call) if let Some(told_at) = turned_away_at => {
                    order.note_turned_away(call, &place, told_at);
                    return Ok((Ending::NoResult(TURNED_AWAY), None));
                }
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
                Turn::UnderWay(running) => {
                    awaited = running.or(awaited);
                    // One that waits for the other's result starts nothing after its client has given up.
                    let longest = self.longest_queueing().filter(|_| awaited.is_none());
                    if received_at.elapsed() > longest.unwrap_or(UNDER_WAY_TIMEOUT) {
                        let text =
                            "Error: the call was not run, because the same call is still running.";
                        return Ok((Ending::NoResult(text), None));
                    }
                    if last_heartbeat.elapsed() >= QUEUED_HEARTBEAT {
                        last_heartbeat = Instant::now();
                        self.heartbeat(Some("Waiting for the same call to end".into()));
                    }
                    let _ = tokio::time::timeout(UNDER_WAY_POLL, self.left()).await;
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
                    (place, turned_away_at) = self.queue(gated, order.arrive(), received_at).await;
                    continue;
                }
            };
            if !matches!(&ending, Ending::Result(ran) if !ran.result.failed) {
                order.note_unfinished(call, &place);
            }
            return Ok((ending, Some(place)));
        }
    }

    /// Waits for the call's place. A client that may not wait for so long is told that the call is not run.
    ///
    /// Such a call is cancelled, and still takes its place, so that those after it keep their order. The moment is when
    /// its client was told.
    async fn queue(
        &self,
        gated: &Gated,
        arrival: Arrival,
        since: Instant,
    ) -> (Place<'_>, Option<Moment>) {
        let order = &self.connection.order;
        let mut place = pin!(order.take_place(arrival, gated.is_effect()));
        tokio::select! {
            biased;
            place = &mut place => return (place, None),
            () = self.outwait_the_client(since) => {}
        }
        let told_at = order.now();
        self.reply(gated.say(TURNED_AWAY, true)).await;
        self.round().cancelled.cancel();
        (place.await, Some(told_at))
    }

    /// `None` if the call is still open.
    async fn run(
        self: &Arc<Self>,
        gated: &Gated,
        started: Started,
    ) -> Result<Option<Ran>, GuardError> {
        let has_left = || self.has_left();
        let running = self
            .connection
            .session
            .run(started, self.cancelled(), &has_left);
        if gated.tools.own_agent.is_none() {
            return REQUESTER
                .scope(self.clone() as Arc<dyn Requester>, running)
                .await;
        }
        // A program's own tools report no progress.
        tokio::select! {
            biased;
            ran = running => ran,
            never = self.beat_forever() => match never {},
        }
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
