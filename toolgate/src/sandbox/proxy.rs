//! The HTTP proxy that is a confined program's only way out.
//!
//! A plain request is sent as a tool's would be, so its method and path are checked. HTTPS comes as a tunnel, of which
//! only the host and the port can be.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONNECTION, HeaderMap};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt as _, Full, Limited};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::http::{Client, Http, HttpError, Scope, Tunnel};
use crate::record::Endpoint;

const MAX_CONNECTIONS: usize = 32;
const MAX_BODY: usize = 32 << 20;
/// These are about one connection or one encoding, and each side of the proxy has its own.
const HOP_HEADERS: &[&str] = &[
    "accept-encoding",
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// Refuses an entry that promises more than the proxy can check.
pub(super) fn check_endpoints<'a>(
    entries: impl IntoIterator<Item = &'a String>,
) -> Result<(), String> {
    for entry in entries {
        let endpoint = entry
            .parse::<Endpoint>()
            .map_err(|error| error.to_string())?;
        if endpoint.is_https() && !endpoint.covers_whole_origin() {
            return Err(format!(
                "a program's HTTPS can be checked only by host and port, so \"{endpoint}\" cannot be enforced; \
                 write \"https://HOST/{{*rest}}\", with no method, or use `#[trusted_http]`"
            ));
        }
    }
    Ok(())
}

#[derive(Clone)]
pub(super) struct Proxy {
    scope: Arc<Scope>,
    client: Arc<Client>,
}

/// A tunnel that is open, and the program's side of it once our answer has been sent.
type Accepted = Mutex<Option<(Tunnel, OnUpgrade)>>;

impl Proxy {
    pub(super) fn new(scope: Arc<Scope>, client: Arc<Client>) -> Self {
        Self { scope, client }
    }

    /// What it lets through, for a tool whose own endpoints are these.
    pub(super) fn endpoints(&self, of_tool: Option<&[Endpoint]>) -> Vec<String> {
        let mut entries = Vec::new();
        for declared in self.client.endpoints() {
            match of_tool {
                Some(own) => entries.extend(own.iter().filter_map(|own| declared.overlap(own))),
                None => entries.push(declared.clone()),
            }
        }
        entries.iter().map(ToString::to_string).collect()
    }

    /// Serves until it is dropped, which closes every connection.
    pub(super) async fn serve(self, listener: TcpListener) {
        let mut connections = JoinSet::new();
        while let Ok((program, _)) = listener.accept().await {
            while connections.try_join_next().is_some() {}
            if connections.len() == MAX_CONNECTIONS {
                connections.join_next().await;
            }
            connections.spawn(self.clone().serve_connection(program));
        }
    }

    async fn serve_connection(self, program: TcpStream) {
        let accepted = Arc::new(Accepted::default());
        let tunnel = accepted.clone();
        let service = hyper::service::service_fn(move |request| {
            let proxy = self.clone();
            let tunnel = tunnel.clone();
            async move {
                let answer = proxy.answer(request, &tunnel).await;
                Ok::<_, Infallible>(answer.unwrap_or_else(|error| refusal(&error)))
            }
        });
        let connection = hyper::server::conn::http1::Builder::new()
            .serve_connection(TokioIo::new(program), service);
        // The program's mistakes are its own to report.
        let _ = connection.with_upgrades().await;
        let accepted = accepted.lock().take();
        if let Some((tunnel, upgrade)) = accepted
            && let Ok(program) = upgrade.await
        {
            tunnel.carry(TokioIo::new(program)).await;
        }
    }

    async fn answer(
        &self,
        mut request: Request<Incoming>,
        accepted: &Accepted,
    ) -> Result<Response<Full<Bytes>>, HttpError> {
        if request.method() != Method::CONNECT {
            return self.forward(request).await;
        }
        let target = request.uri().clone();
        let Some((host, port)) = target.host().zip(target.port_u16()) else {
            return Err(HttpError::Invalid("CONNECT needs a host and a port".into()));
        };
        let tunnel = Tunnel::open(&self.scope, &self.client, host, port).await?;
        *accepted.lock() = Some((tunnel, hyper::upgrade::on(&mut request)));
        Ok(Response::default())
    }

    async fn forward(
        &self,
        request: Request<Incoming>,
    ) -> Result<Response<Full<Bytes>>, HttpError> {
        let (head, body) = request.into_parts();
        let Ok(body) = Limited::new(body, MAX_BODY).collect().await else {
            return Err(HttpError::Invalid(format!(
                "the body is broken, or larger than the limit of {MAX_BODY} bytes"
            )));
        };
        let body = body.to_bytes();
        let http = Http::<()>::new(
            self.scope.clone(),
            self.client.clone(),
            self.scope.run_id()?,
        );
        let mut outgoing = http
            .request(head.method, head.uri.to_string())
            .forwarded()
            .headers(end_to_end(head.headers));
        if !body.is_empty() {
            outgoing = outgoing.body(body);
        }
        let answer = outgoing.send().await?;
        let mut response = Response::default();
        *response.status_mut() = answer.status();
        *response.headers_mut() = end_to_end(answer.headers().clone());
        *response.body_mut() = Full::new(answer.bytes().await?);
        Ok(response)
    }
}

fn end_to_end(mut headers: HeaderMap) -> HeaderMap {
    for name in HOP_HEADERS {
        headers.remove(*name);
    }
    headers
}

fn refusal(error: &HttpError) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::from(format!("{error}\n")));
    *response.status_mut() = match error {
        HttpError::Blocked(_) => {
            // Few programs show the body of a refused CONNECT, and the fix is in it.
            tracing::warn!("a confined program's request was refused: {error}");
            StatusCode::FORBIDDEN
        }
        HttpError::Invalid(_) => StatusCode::BAD_REQUEST,
        _ => StatusCode::BAD_GATEWAY,
    };
    response
        .headers_mut()
        .insert(CONNECTION, http::HeaderValue::from_static("close"));
    response
}
