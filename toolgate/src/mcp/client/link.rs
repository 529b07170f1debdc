//! The connection to one server. It is made anew when it breaks, and knows what the server listed last.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::RwLock;
use rmcp::model::{
    self, ClientCapabilities, ClientConfig, ClientRequest, ListToolsRequest,
    PaginatedRequestParams, PingRequest, ProtocolVersion, ServerCapabilities, ServerResult,
};
use rmcp::service::{
    ClientInitializeError, NotificationContext, PeerRequestOptions, RunningService,
};
use rmcp::{ClientHandler, Peer, RoleClient, ServiceError, ServiceExt as _};
use serde_json::{Value, json};
use tokio::sync::{Mutex, watch};

use super::child::Program;
use super::remote::{self, Remote};
use crate::gate::policy::McpServer;
use crate::journal::StoreError;
use crate::mcp::{McpError, implementation};
use crate::record::{Digest, Secrets};
use crate::{ConfigError, Guard, Store};

const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_PAGES: usize = 100;
const MAX_TOOLS: usize = 1000;
const MAX_LISTED_BYTES: usize = 8 << 20;
const MAX_TOOL_NAME: usize = 128;
const MAX_PROBLEM: usize = 2000;
/// A server's instructions reach the model as its descriptions do, so they are pinned under a name that no tool has.
const INSTRUCTIONS: &str = "(instructions)";

pub(crate) struct Link {
    pub(crate) name: String,
    pub(super) table: McpServer,
    pub(super) timeout: Duration,
    pub(super) target: Target,
    store: Store,
    secrets: Arc<Secrets>,
    session: Mutex<Session>,
    listing: RwLock<Arc<Listing>>,
    notifications: Notifications,
    /// A request went unanswered, so the server must answer a ping before it gets another.
    needs_ping: AtomicBool,
}

pub(super) enum Target {
    Child(Program),
    Remote(Remote),
}

enum Session {
    None,
    Open(RunningService<RoleClient, Notifications>),
    Closed,
}

/// What a server offers.
#[derive(Default)]
pub(crate) struct Listing {
    pub(super) tools: Vec<Listed>,
    pub(crate) capabilities: ServerCapabilities,
    /// The pinned ones.
    pub(crate) instructions: Option<String>,
}

pub(super) struct Listed {
    pub(super) current: Version,
    pub(super) pinned: Version,
}

/// One definition of a tool.
pub(super) struct Version {
    pub(super) tool: model::Tool,
    pub(super) json: Value,
    pub(super) digest: Digest,
}

/// Takes the server's notifications. It offers the server no sampling, roots or elicitation.
#[derive(Clone, Default)]
struct Notifications {
    stale: Arc<AtomicBool>,
    changes: watch::Sender<()>,
}

impl ClientHandler for Notifications {
    fn get_info(&self) -> ClientConfig {
        ClientConfig::new(ClientCapabilities::default(), implementation("toolgate"))
            .with_protocol_version(ProtocolVersion::LATEST_WITH_INITIALIZE)
    }

    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.stale.store(true, Ordering::SeqCst);
        self.changes.send_replace(());
    }
}

impl Link {
    pub(crate) async fn open(
        guard: &Guard,
        name: &str,
        table: McpServer,
    ) -> Result<Arc<Self>, McpError> {
        table
            .check(name)
            .map_err(|problem| ConfigError::new(format!("MCP server `{name}`: {problem}")))?;
        let timeout = table.timeout.unwrap_or(TIMEOUT);
        let secrets = guard.network().secrets.clone();
        let target = match table.command.split_first() {
            Some((program, args)) => Target::Child(Program::new(program, args, &table, &secrets)?),
            None => {
                let url = table.url.as_deref().unwrap_or_default();
                Target::Remote(
                    Remote::new(guard, name, url, table.bearer_env.as_deref(), timeout).await?,
                )
            }
        };
        let link = Arc::new(Self {
            name: name.to_owned(),
            table,
            timeout,
            target,
            store: guard.store().clone(),
            secrets,
            session: Mutex::new(Session::None),
            listing: RwLock::default(),
            notifications: Notifications::default(),
            needs_ping: AtomicBool::new(false),
        });
        link.peer().await?;
        Ok(link)
    }

    pub(crate) fn listing(&self) -> Arc<Listing> {
        self.listing.read().clone()
    }

    /// Tells when the tools that it offers may have changed.
    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.notifications.changes.subscribe()
    }

    pub(crate) async fn relist(&self) -> Result<(), McpError> {
        self.notifications.stale.store(true, Ordering::SeqCst);
        self.peer().await?;
        Ok(())
    }

    /// Whether someone has accepted a changed definition since it was listed.
    pub(super) async fn is_accepted(&self, version: &Version) -> Result<bool, StoreError> {
        let pins = self
            .store
            .pin_tools(
                &self.name,
                vec![(version.tool.name.to_string(), version.json.clone())],
            )
            .await?;
        let accepted = pins.iter().any(|pin| pin.definition == version.json);
        if accepted {
            self.notifications.stale.store(true, Ordering::SeqCst);
            self.notifications.changes.send_replace(());
        }
        Ok(accepted)
    }

    /// A live connection, on which [`Link::listing`] is what the server offers.
    pub(crate) async fn peer(&self) -> Result<Peer<RoleClient>, McpError> {
        let mut session = self.session.lock().await;
        let peer = match &*session {
            Session::Closed => return Err(self.error("was closed")),
            Session::Open(service) if self.is_alive(service).await => service.peer().clone(),
            Session::Open(_) | Session::None => {
                close_session(std::mem::replace(&mut *session, Session::None)).await;
                self.notifications.stale.store(true, Ordering::SeqCst);
                let service = Box::pin(self.connect()).await?;
                let peer = service.peer().clone();
                *session = Session::Open(service);
                peer
            }
        };
        if self.notifications.stale.swap(false, Ordering::SeqCst) {
            // The listing stays stale if this fails, or is dropped half-way.
            let stale_on_drop = StaleOnDrop(&self.notifications.stale);
            *self.listing.write() = Arc::new(Box::pin(self.list(&peer)).await?);
            std::mem::forget(stale_on_drop);
        }
        Ok(peer)
    }

    async fn is_alive(&self, peer: &Peer<RoleClient>) -> bool {
        if self.needs_ping.load(Ordering::SeqCst) && !peer.is_transport_closed() {
            let answer = self
                .request(peer, ClientRequest::PingRequest(PingRequest::default()))
                .await;
            self.needs_ping.store(false, Ordering::SeqCst);
            return matches!(answer, Ok(_) | Err(ServiceError::McpError(_)));
        }
        !peer.is_transport_closed()
    }

    async fn connect(&self) -> Result<RunningService<RoleClient, Notifications>, McpError> {
        // A program may first have to be fetched, as `npx` does.
        let timeout = self.timeout.max(TIMEOUT);
        let notifications = self.notifications.clone();
        let mut stderr_tail = None;
        let started = match &self.target {
            Target::Remote(remote) => {
                tokio::time::timeout(timeout, notifications.serve(remote.transport())).await
            }
            Target::Child(program) => {
                let (child, stderr) = program
                    .start(&self.name)
                    .map_err(|problem| self.error(problem))?;
                stderr_tail = Some(stderr);
                tokio::time::timeout(timeout, notifications.serve(child)).await
            }
        };
        let problem = match started {
            Ok(Ok(service)) => return Ok(service),
            Ok(Err(ClientInitializeError::ConnectionClosed(_))) => {
                "ended before it had answered".to_owned()
            }
            Ok(Err(ClientInitializeError::TransportError { error, .. })) => {
                format!("cannot be reached: {}", cause(&error))
            }
            Ok(Err(error)) => format!("did not start as the protocol says: {error}"),
            Err(_) => format!(
                "did not start within {}",
                humantime::format_duration(timeout)
            ),
        };
        Err(match stderr_tail {
            Some(stderr_tail) => self.error(problem + &stderr_tail.describe().await),
            None => self.error(problem),
        })
    }

    async fn list(&self, peer: &Peer<RoleClient>) -> Result<Listing, McpError> {
        let info = peer
            .peer_info()
            .ok_or_else(|| self.error("did not introduce itself"))?;
        let current = if info.capabilities.tools.is_some() {
            self.read_pages(peer).await?
        } else {
            Vec::new()
        };
        let mut listed: Vec<_> = current
            .iter()
            .map(|tool| (tool.tool.name.to_string(), tool.json.clone()))
            .collect();
        let instructions = self
            .secrets
            .scrub_text(info.instructions.clone().unwrap_or_default());
        listed.push((INSTRUCTIONS.into(), json!({"description": instructions})));

        let mut pins = self.store.pin_tools(&self.name, listed).await?;
        // Pins come back in the order given, so the instructions' is last.
        let instructions = pins
            .pop()
            .and_then(|pin| Some(pin.definition["description"].as_str()?.to_owned()));
        let tools = current.into_iter().zip(pins).map(|(current, pin)| {
            Ok(Listed {
                current,
                pinned: Version::of(pin.definition).map_err(StoreError::damaged)?,
            })
        });
        Ok(Listing {
            tools: tools.collect::<Result<_, StoreError>>()?,
            capabilities: info.capabilities.clone(),
            instructions: instructions.filter(|text| !text.is_empty()),
        })
    }

    async fn read_pages(&self, peer: &Peer<RoleClient>) -> Result<Vec<Version>, McpError> {
        let mut tools = Vec::new();
        let mut names = HashSet::new();
        let mut bytes = 0;
        let mut cursor = None;
        for _ in 0..MAX_PAGES {
            let request =
                ListToolsRequest::with_param(PaginatedRequestParams::default().with_cursor(cursor));
            let page = match self
                .request(peer, ClientRequest::ListToolsRequest(request))
                .await
            {
                Ok(ServerResult::ListToolsResult(page)) => page,
                Ok(_) => return Err(self.error("gave something other than a list of tools")),
                Err(error) => return Err(self.failed(&error)),
            };
            for mut tool in page.tools {
                self.check_name(&tool.name)?;
                if !names.insert(tool.name.clone()) {
                    return Err(self.error(format_args!("lists the tool {:?} twice", tool.name)));
                }
                // No model reads this part, and servers keep things in it that change by themselves.
                tool.meta = None;
                let text = self.secrets.scrub_text(json!(tool).to_string());
                bytes += text.len();
                if names.len() > MAX_TOOLS || bytes > MAX_LISTED_BYTES {
                    return Err(self.error(format_args!(
                        "lists more than {MAX_TOOLS} tools or {MAX_LISTED_BYTES} bytes"
                    )));
                }
                tools.push(
                    serde_json::from_str(&text)
                        .and_then(Version::of)
                        .map_err(|error| self.error(error))?,
                );
            }
            cursor = page.next_cursor.filter(|cursor| !cursor.is_empty());
            if cursor.is_none() {
                return Ok(tools);
            }
        }
        Err(self.error(format_args!(
            "lists its tools on more than {MAX_PAGES} pages"
        )))
    }

    fn check_name(&self, name: &str) -> Result<(), McpError> {
        if name.len() > MAX_TOOL_NAME {
            return Err(self.error(format_args!(
                "lists a tool whose name is longer than the limit of {MAX_TOOL_NAME} bytes: {name:?}"
            )));
        }
        if name == INSTRUCTIONS || name.contains(char::is_control) {
            return Err(self.error(format_args!("lists a tool with the unusable name {name:?}")));
        }
        Ok(())
    }

    /// Sends one request, and waits no longer than the time-out.
    pub(crate) async fn request(
        &self,
        peer: &Peer<RoleClient>,
        request: ClientRequest,
    ) -> Result<ServerResult, ServiceError> {
        let options = PeerRequestOptions::with_timeout(self.timeout);
        let answer = async {
            peer.send_cancellable_request(request, options)
                .await?
                .await_response()
                .await
        }
        .await;
        if !matches!(answer, Ok(_) | Err(ServiceError::McpError(_))) {
            self.needs_ping.store(true, Ordering::SeqCst);
        }
        answer
    }

    pub(crate) fn failed(&self, error: &ServiceError) -> McpError {
        self.error(match error {
            ServiceError::McpError(error) => {
                format!("answered with error {}: {}", error.code.0, error.message)
            }
            ServiceError::Timeout { .. } => format!(
                "gave no answer in {}",
                humantime::format_duration(self.timeout)
            ),
            ServiceError::ResponseTooLarge {
                max_line_length, ..
            } => {
                format!("gave an answer larger than the limit of {max_line_length} bytes")
            }
            ServiceError::TransportClosed => "ended before it had answered".into(),
            ServiceError::TransportSend(error) => format!("could not be asked: {}", cause(error)),
            other => format!("gave an unusable answer: {other}"),
        })
    }

    pub(super) fn error(&self, problem: impl Display) -> McpError {
        let problem = self
            .secrets
            .scrub_text(problem.to_string())
            .chars()
            .take(MAX_PROBLEM)
            .collect();
        McpError::Server {
            server: self.name.clone(),
            problem,
        }
    }

    pub(crate) async fn close(&self) {
        close_session(std::mem::replace(
            &mut *self.session.lock().await,
            Session::Closed,
        ))
        .await;
    }
}

async fn close_session(session: Session) {
    if let Session::Open(service) = session {
        let _ = service.cancel().await;
    }
}

fn cause(error: &rmcp::transport::DynamicTransportError) -> String {
    match error.error.downcast_ref() {
        Some(remote::Error::Client(error)) => error.to_string(),
        _ => error.error.to_string(),
    }
}

/// Marks the listing as stale again, unless it is forgotten first.
struct StaleOnDrop<'a>(&'a AtomicBool);

impl Drop for StaleOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

impl Version {
    fn of(mut json: Value) -> serde_json::Result<Self> {
        json.sort_all_objects();
        Ok(Self {
            tool: serde::Deserialize::deserialize(&json)?,
            digest: Digest::of(json.to_string().as_bytes()),
            json,
        })
    }

    pub(super) fn claims_to_read(&self) -> bool {
        self.tool
            .annotations
            .as_ref()
            .is_some_and(|hints| hints.read_only_hint == Some(true))
    }
}

impl Listing {
    pub(super) fn get(&self, name: &str) -> Option<&Listed> {
        self.tools
            .iter()
            .find(|listed| listed.current.tool.name == name)
    }
}
