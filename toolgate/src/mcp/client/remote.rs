//! A server that speaks streamable HTTP. Each request goes through [`Http`], so it passes the index and is recorded.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt as _;
use futures_util::stream::BoxStream;
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderName, HeaderValue};
use reqwest::{Method, StatusCode};
use rmcp::model::{ClientJsonRpcMessage, GetExtensions as _, JsonRpcMessage};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::streamable_http_client::{
    StreamableHttpClient, StreamableHttpClientTransportConfig, StreamableHttpError,
    StreamableHttpPostResponse,
};
use sse_stream::{Sse, SseStream};
use url::Url;

use crate::guard::CallContext;
use crate::http::{Client, ClientConfig, RequestBuilder, Response, Scope};
use crate::record::{Endpoint, RunId, RunKind, RunState, Secrets, Start};
use crate::{ConfigError, Guard, Http, HttpError};

const SESSION: &str = "mcp-session-id";
const EVENTS: &str = "text/event-stream";
/// How long the stream of notifications is read before it is opened again.
const LISTEN_FOR: Duration = Duration::from_secs(3600);

pub(super) type Error = StreamableHttpError<HttpError>;
type Headers = HashMap<HeaderName, HeaderValue>;
type Events = BoxStream<'static, Result<Sse, sse_stream::Error>>;

#[derive(Clone)]
pub(super) struct Remote {
    url: Url,
    client: Arc<Client>,
    /// For the requests that belong to no call. They are recorded as a run of their own.
    http: Http<Self>,
}

impl Remote {
    pub(super) async fn new(
        guard: &Guard,
        server: &str,
        url: &str,
        bearer_env: Option<&str>,
        timeout: Duration,
    ) -> Result<Self, ConfigError> {
        let wrong = |problem: &dyn std::fmt::Display| {
            ConfigError::new(format!("MCP server `{server}`: {problem}"))
        };
        let url =
            Url::parse(url).map_err(|error| wrong(&format_args!("`url` is not a URL: {error}")))?;
        // Hosted servers often take their key as a segment of the path.
        guard.network().secrets.learn_tokens_in_path(&url);
        let endpoints: Result<Vec<_>, _> = ["POST", "GET", "DELETE"]
            .iter()
            .map(|method| Endpoint::exact(method, &url))
            .collect();
        let mut config = ClientConfig::default()
            .endpoints(endpoints.map_err(|error| wrong(&error))?)
            .timeout(timeout)
            .for_mcp();
        if let Some(variable) = bearer_env {
            if url.scheme() != "https" && !crate::tls::is_loopback(&url) {
                return Err(wrong(
                    &"its token would travel in the clear; use an https `url`",
                ));
            }
            config = config.bearer_env(variable);
        }
        let network = guard.network();
        let journal = guard.journal();
        let client = network.client_from(server, config)?;
        network.declare(std::slice::from_ref(&client)).await?;
        let start = Start::new(
            RunKind::Direct,
            crate::mcp::agent_name(server),
            guard.policy().reference(),
        );
        let log = journal.begin(start, RunState::default());
        let secrets = Secrets::for_run(&network.secrets);
        let scope = Scope::new(
            network,
            &secrets,
            &log,
            &log.start().agent,
            &server.into(),
            None,
        );
        Ok(Self {
            url,
            http: Http::new(scope, client.clone(), log.id()),
            client,
        })
    }

    pub(super) fn transport(&self) -> StreamableHttpClientTransport<Self> {
        // rmcp is not given the URL, which may hold a key. A new session must list its tools before it is used.
        let mut config = StreamableHttpClientTransportConfig::with_uri("");
        config.reinit_on_expired_session = false;
        StreamableHttpClientTransport::with_client(self.clone(), config)
    }

    /// The client that puts a request on the record of this call. It travels in the request's extensions.
    pub(super) fn for_call(&self, context: &CallContext, run: RunId) -> Option<Http<Self>> {
        Some(Http::new(context.scope.clone()?, self.client.clone(), run))
    }

    fn request(
        &self,
        http: &Http<Self>,
        method: Method,
        session: Option<&str>,
        headers: Headers,
    ) -> RequestBuilder {
        let request = http
            .request_to(method, Ok(self.url.clone()))
            .headers(headers.into_iter().collect());
        let request = request.header(ACCEPT, "application/json, text/event-stream");
        match session {
            Some(session) => request.header(SESSION, session),
            None => request,
        }
    }
}

/// Whether the server cannot have acted on the request.
pub(super) fn was_refused(error: &Error) -> bool {
    match error {
        Error::Client(HttpError::Blocked(_) | HttpError::Store(_) | HttpError::Invalid(_))
        | Error::SessionExpired => true,
        Error::Client(HttpError::Status { status, .. }) => crate::http::is_refusal(*status),
        _ => false,
    }
}

async fn send(request: RequestBuilder, session: Option<&str>) -> Result<Response, Error> {
    match request.send().await.map_err(Error::Client)? {
        response if session.is_some() && response.status() == StatusCode::NOT_FOUND => {
            Err(Error::SessionExpired)
        }
        response => response.error_for_status().map_err(Error::Client),
    }
}

fn header(response: &Response, name: &str) -> Option<String> {
    Some(response.headers().get(name)?.to_str().ok()?.to_owned())
}

fn is_events(response: &Response) -> bool {
    header(response, CONTENT_TYPE.as_str())
        .is_some_and(|kind| kind.to_ascii_lowercase().starts_with(EVENTS))
}

/// The client's limit on a response bounds each event too.
fn events(response: Response) -> Events {
    SseStream::from_bytes_stream(response.bytes_stream()).boxed()
}

impl StreamableHttpClient for Remote {
    type Error = HttpError;

    async fn post_message(
        &self,
        _: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<StreamableHttpPostResponse, Error> {
        let asked = if let JsonRpcMessage::Request(asked) = &message {
            Some(&asked.request)
        } else {
            None
        };
        let http = asked
            .and_then(|asked| asked.extensions().get())
            .unwrap_or(&self.http);
        let request = self
            .request(http, Method::POST, session.as_deref(), headers)
            .json(&message);
        let response = send(request, session.as_deref()).await?;
        let session = header(&response, SESSION);
        Ok(match response.status() {
            status if asked.is_none() || status == StatusCode::ACCEPTED => {
                StreamableHttpPostResponse::Accepted
            }
            _ if is_events(&response) => StreamableHttpPostResponse::Sse(events(response), session),
            _ => StreamableHttpPostResponse::Json(
                response.json().await.map_err(Error::Client)?,
                session,
            ),
        })
    }

    async fn delete_session(
        &self,
        _: Arc<str>,
        session: Arc<str>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<(), Error> {
        // Any status will do: a server need not let its clients end sessions.
        self.request(&self.http, Method::DELETE, Some(&session), headers)
            .send()
            .await
            .map_err(Error::Client)?;
        Ok(())
    }

    async fn get_stream(
        &self,
        _: Arc<str>,
        session: Option<Arc<str>>,
        last_event: Option<String>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<Events, Error> {
        let mut request = self
            .request(&self.http, Method::GET, session.as_deref(), headers)
            .timeout(LISTEN_FOR);
        if let Some(id) = last_event {
            request = request.header("last-event-id", id);
        }
        match send(request, session.as_deref()).await {
            Ok(response) if is_events(&response) => Ok(events(response)),
            Ok(_)
            | Err(Error::Client(HttpError::Status {
                status: StatusCode::METHOD_NOT_ALLOWED,
                ..
            })) => Err(Error::ServerDoesNotSupportSse),
            Err(error) => Err(error),
        }
    }
}
