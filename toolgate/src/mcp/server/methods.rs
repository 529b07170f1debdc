//! Answers a request by its method.

use std::sync::Arc;

use serde_json::json;

use super::Server;
use super::connection::Outgoing;
use super::order::Arrival;
use super::request::{QUESTION_STATE, Request};
use crate::mcp::protocol::{
    self, HANDSHAKE_VERSIONS, LATEST_HANDSHAKE_VERSION, List, Object, Reply, STATELESS_VERSION,
    code, error, meta,
};
use crate::record::Json;

/// The error for a stateless request in a version that is not known.
pub(super) fn unsupported_version(requested: &str) -> Json {
    Json::from(&json!({
        "code": code::UNSUPPORTED_VERSION,
        "message": "Unsupported protocol version",
        "data": {"requested": requested, "supported": protocol::versions()},
    }))
}

pub(super) fn internal(problem: impl std::fmt::Display) -> Json {
    error(code::INTERNAL, problem)
}

impl Request {
    /// A request that the gates must see has an `arrival`.
    pub(super) async fn answer(self: &Arc<Self>, arrival: Option<Arrival>) {
        let reply = match (self.check(), arrival) {
            (Ok(()), Some(arrival)) => return self.pass_the_gates(arrival).await,
            (Ok(()), None) => {
                let cancelled = self.round().cancelled.clone();
                let Some(reply) = cancelled
                    .run_until_cancelled(Box::pin(self.answer_at_once()))
                    .await
                else {
                    return;
                };
                reply
            }
            (Err(error), Some(arrival)) => {
                // The calls after it still keep their order with those before it.
                drop(self.connection.order.take_place(arrival, false).await);
                Err(error)
            }
            (Err(error), None) => Err(error),
        };
        self.reply(reply).await;
    }

    fn check(&self) -> Result<(), Json> {
        if self.is_stateless() {
            let version = self.version().unwrap_or_default();
            if version != STATELESS_VERSION {
                return Err(unsupported_version(&version));
            }
        }
        if self
            .params
            .text("requestState")
            .is_some_and(|state| state.starts_with(QUESTION_STATE))
        {
            let problem = "this `requestState` has been used or has lapsed; send the request again without it";
            return Err(error(code::INVALID_PARAMS, problem));
        }
        Ok(())
    }

    async fn answer_at_once(self: &Arc<Self>) -> Reply {
        let server = self.server();
        let result = match self.method.as_str() {
            "initialize" => {
                let asked = self.params.text("protocolVersion").unwrap_or_default();
                let known = HANDSHAKE_VERSIONS
                    .into_iter()
                    .find(|version| *version == asked);
                server
                    .greeting()
                    .with("protocolVersion", known.unwrap_or(LATEST_HANDSHAKE_VERSION))
                    .with("serverInfo", protocol::implementation(&server.name))
            }
            "server/discover" => server
                .greeting()
                .with("supportedVersions", &json!(protocol::versions()))
                .with(
                    "_meta",
                    Object::default().with(meta::SERVER, protocol::implementation(&server.name)),
                ),
            "ping" => Object::default(),
            "tools/list" => {
                let tools = match server.relist().await {
                    Ok(tools) => tools,
                    // It may quote the server.
                    Err(failure) => {
                        let nothing = Object::default().into();
                        let recorded = self.record(&self.method, &nothing, Err(internal(failure)));
                        return recorded.await.map_err(internal)?;
                    }
                };
                Object::default().with("tools", Json::encode(&tools.listed).map_err(internal)?)
            }
            "subscriptions/listen" => self.listen().await,
            _ => return self.relay().await,
        };
        Ok(result.into())
    }

    async fn listen(&self) -> Object {
        let asked = self.params.object("notifications");
        let mut lists = Vec::from(List::ALL);
        lists.retain(|list| {
            asked.read(&list.filter()) == Some(true) && self.server().announces(*list)
        });
        let granted = lists
            .iter()
            .map(|list| (list.filter(), Json::from(&json!(true))));
        let round = self.round();
        let subscription = Object::default().with(
            "_meta",
            Object::default().with(meta::SUBSCRIPTION, round.id.clone()),
        );
        let acknowledged = subscription
            .clone()
            .with("notifications", granted.collect::<Object>());
        let announcing =
            self.connection
                .announce_changes(lists, subscription.clone(), round.outlet.clone());
        let text = protocol::notification("notifications/subscriptions/acknowledged", acknowledged);
        let _ = round.outlet.send(Outgoing::interim(text)).await;
        announcing.await;
        subscription
    }
}

impl Server {
    /// Whether it has this list, and the list can change.
    pub(super) fn announces(&self, list: List) -> bool {
        self.links
            .iter()
            .any(|link| list == List::Tools || link.listing().has(list.name()))
    }

    fn greeting(&self) -> Object {
        let mut capabilities = Object::default().with("tools", Object::default());
        for list in List::ALL.into_iter().filter(|list| self.announces(*list)) {
            capabilities.set(list.name(), &json!({"listChanged": true}));
        }
        if self
            .links
            .iter()
            .any(|link| link.listing().has("completions"))
        {
            capabilities.set("completions", Object::default());
        }
        let mut instructions = Vec::new();
        for link in &self.links {
            instructions.extend(link.listing().instructions.as_ref().map(|text| {
                match self.links.len() {
                    1 => text.clone(),
                    _ => format!("From the server `{}`:\n{text}", link.name),
                }
            }));
        }
        let greeting = Object::default().with("capabilities", capabilities);
        if instructions.is_empty() {
            return greeting;
        }
        greeting.with("instructions", instructions.join("\n\n").as_str())
    }
}
