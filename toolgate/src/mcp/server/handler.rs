//! Answers the requests of one client.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rmcp::model::*;
use rmcp::service::{NotificationContext, RequestContext};
use rmcp::{RoleServer, ServerHandler, ServiceError};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::Server;
use super::connection::Connection;
use super::order::{ArrivalSlot, CallOrder};
use super::served_tools::{ServedTools, refusal};
use crate::mcp::{VERSIONS, implementation};
use crate::record::{CallResult, Json, PendingCall, ToolCall, Trust};

/// How often a client that call for progress hears that its call is still under way.
const HEARTBEAT: Duration = Duration::from_secs(5);

type Context = RequestContext<RoleServer>;
type Page = Option<PaginatedRequestParams>;

pub(super) struct Handler {
    server: Arc<Server>,
    /// Begun with the first request that may be recorded, so that a client that only lists tools leaves no run.
    connection: OnceLock<Connection>,
    pub(super) order: Arc<CallOrder>,
    ended: CancellationToken,
}

impl Drop for Handler {
    fn drop(&mut self) {
        self.ended.cancel();
    }
}

/// Whether an answer of the server behind the proxy holds what a third party may have written.
#[derive(Clone, Copy)]
enum Taints {
    Always,
    /// Unless the list under this key is empty.
    IfAny(&'static str),
}

impl Handler {
    pub(super) fn new(server: &Arc<Server>) -> Self {
        Self {
            server: server.clone(),
            connection: OnceLock::new(),
            order: Arc::default(),
            ended: server.guard.stopping().child_token(),
        }
    }

    fn connection(&self) -> &Connection {
        self.connection
            .get_or_init(|| Connection::begin(&self.server, self.order.clone(), self.ended.clone()))
    }

    /// Hands a request on to the server behind the proxy, and its answer back without secrets.
    async fn relay<T: DeserializeOwned>(
        &self,
        request: impl Into<ClientRequest> + Serialize,
        taints: Taints,
        context: Context,
    ) -> Result<T, ErrorData> {
        let params = serde_json::json!(request)["params"].take();
        let request = request.into();
        let call = ToolCall::new(context.id.to_string(), request.method(), params);
        let Some(link) = &self.server.upstream else {
            return Err(ErrorData::new(ErrorCode::METHOD_NOT_FOUND, call.name, None));
        };
        // What cannot be recorded is not call for.
        let connection = self.connection();
        let _under_way = connection.enter().await.map_err(internal)?;
        let answer = async {
            let peer = link.peer().await.map_err(internal)?;
            Ok(link.request(&peer, request).await)
        };
        let answer = context
            .ct
            .run_until_cancelled(answer)
            .await
            .ok_or_else(|| internal("cancelled"))??;
        let secrets = &self.server.guard.network().secrets;
        let (result, answer) = match answer {
            Ok(answer) => {
                let value = secrets.scrub_json(Json::encode(&answer).map_err(internal)?);
                let answer = value
                    .decode()
                    .map_err(|_| internal(link.failed(&ServiceError::UnexpectedResponse)));
                let is_empty = |key| {
                    value
                        .decode::<Value>()
                        .is_ok_and(|answer| answer[key] == serde_json::json!([]))
                };
                if matches!(taints, Taints::IfAny(key) if is_empty(key)) {
                    return answer;
                }
                (
                    CallResult::Output {
                        value,
                        images: Vec::new(),
                        trust: Trust::default(),
                    },
                    answer,
                )
            }
            Err(error) => {
                let code = if let ServiceError::McpError(error) = &error {
                    error.code
                } else {
                    ErrorCode::INTERNAL_ERROR
                };
                let message = link.failed(&error).to_string();
                (
                    CallResult::Error(message.clone()),
                    Err(ErrorData::new(code, message, None)),
                )
            }
        };
        connection.record_relayed(call, result).await;
        answer
    }
}

fn internal(problem: impl ToString) -> ErrorData {
    ErrorData::internal_error(problem.to_string(), None)
}

/// Tells the client at once of each wait for a person, and then at every heartbeat, for as long as this is polled.
async fn report_progress(context: &Context, mut waits: watch::Receiver<Option<Arc<PendingCall>>>) {
    let Some(token) = context.meta.get_progress_token() else {
        return;
    };
    for step in 1u32.. {
        let _ = tokio::time::timeout(HEARTBEAT, waits.changed()).await;
        let mut progress = ProgressNotificationParam::new(token.clone(), step.into());
        progress.message = waits
            .borrow()
            .as_ref()
            .map(|pending| format!("Waiting for an answer to {}", pending.id));
        let _ = context.peer.notify_progress(progress).await;
    }
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        let mut capabilities = ServerCapabilities::default();
        let mut tools = ToolsCapability::default();
        let listing = self.server.upstream.as_ref().map(|link| link.listing());
        if let Some(theirs) = listing.as_ref().map(|listing| &listing.capabilities) {
            tools.list_changed = Some(true);
            capabilities.resources = theirs
                .resources
                .as_ref()
                .map(|_| ResourcesCapability::default());
            capabilities.prompts = theirs
                .prompts
                .as_ref()
                .map(|_| PromptsCapability::default());
            capabilities.completions.clone_from(&theirs.completions);
        }
        capabilities.tools = Some(tools);
        let mut info =
            ServerConfig::new(capabilities).with_server_info(implementation(&self.server.name));
        info.protocol_version = ProtocolVersion::LATEST_WITH_INITIALIZE;
        info.instructions = listing.and_then(|listing| listing.instructions.clone());
        info
    }

    fn supported_protocol_versions(&self) -> Cow<'static, [ProtocolVersion]> {
        VERSIONS.into()
    }

    async fn on_initialized(&self, context: NotificationContext<RoleServer>) {
        let Some(mut changes) = self.server.upstream.as_ref().map(|link| link.changes()) else {
            return;
        };
        tokio::spawn(self.ended.clone().run_until_cancelled_owned(async move {
            while changes.changed().await.is_ok() {
                if context.peer.notify_tool_list_changed().await.is_err() {
                    break;
                }
            }
        }));
    }

    async fn list_tools(&self, _: Page, _: Context) -> Result<ListToolsResult, ErrorData> {
        if let Some(link) = &self.server.upstream {
            link.relist().await.map_err(internal)?;
            let served_tools = ServedTools::of_upstream(&self.server.guard, link)
                .await
                .map_err(internal)?;
            *self.server.served_tools.write() = Arc::new(served_tools);
        }
        Ok(ListToolsResult::with_all_items(
            self.server.served_tools().listed.clone(),
        ))
    }

    async fn call_tool(
        &self,
        params: CallToolRequestParams,
        context: Context,
    ) -> Result<CallToolResponse, ErrorData> {
        let mut arguments = Value::Object(params.arguments.unwrap_or_default());
        arguments.sort_all_objects();
        let served_tools = self.server.served_tools();
        let request = ToolCall::new(context.id.to_string(), params.name, arguments);
        // Over HTTP, each request has a connection of its own, so the client has given them no order.
        let arrival = context
            .extensions
            .get()
            .and_then(ArrivalSlot::take)
            .unwrap_or_else(|| self.order.arrive());
        let (wait, waits) = watch::channel(None);
        let on_wait = |pending| {
            wait.send_replace(pending);
        };
        let call =
            self.connection()
                .call(&served_tools.tools, request, arrival, &context.ct, on_wait);
        let progress = async {
            report_progress(&context, waits).await;
            std::future::pending().await
        };
        let result = tokio::select! {
            biased;
            result = call => result,
            never = progress => never,
        };
        let reply = match result {
            Ok(result) => served_tools.reply(&result),
            Err(why) => refusal(why.to_string()),
        };
        Ok(reply.into())
    }

    async fn list_resources(
        &self,
        page: Page,
        context: Context,
    ) -> Result<ListResourcesResult, ErrorData> {
        self.relay(
            ListResourcesRequest::with_param(page.unwrap_or_default()),
            Taints::IfAny("resources"),
            context,
        )
        .await
    }

    async fn list_resource_templates(
        &self,
        page: Page,
        context: Context,
    ) -> Result<ListResourceTemplatesResult, ErrorData> {
        self.relay(
            ListResourceTemplatesRequest::with_param(page.unwrap_or_default()),
            Taints::IfAny("resourceTemplates"),
            context,
        )
        .await
    }

    async fn read_resource(
        &self,
        params: ReadResourceRequestParams,
        context: Context,
    ) -> Result<ReadResourceResponse, ErrorData> {
        self.relay::<ReadResourceResult>(ReadResourceRequest::new(params), Taints::Always, context)
            .await
            .map(Into::into)
    }

    async fn list_prompts(
        &self,
        page: Page,
        context: Context,
    ) -> Result<ListPromptsResult, ErrorData> {
        self.relay(
            ListPromptsRequest::with_param(page.unwrap_or_default()),
            Taints::IfAny("prompts"),
            context,
        )
        .await
    }

    async fn get_prompt(
        &self,
        params: GetPromptRequestParams,
        context: Context,
    ) -> Result<GetPromptResponse, ErrorData> {
        self.relay::<GetPromptResult>(GetPromptRequest::new(params), Taints::Always, context)
            .await
            .map(Into::into)
    }

    async fn complete(
        &self,
        params: CompleteRequestParams,
        context: Context,
    ) -> Result<CompleteResult, ErrorData> {
        self.relay(CompleteRequest::new(params), Taints::Always, context)
            .await
    }
}
