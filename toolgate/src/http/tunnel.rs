//! A connection that a confined program encrypts itself. It is checked and recorded by its host and port.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ::http::Method;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use url::{Host, Url};

use super::address::{ForbiddenAddress, Reach};
use super::exchange::Exchange;
use super::pools::{CONNECT_TIMEOUT, Route};
use super::redact::Author;
use super::request::admit;
use super::{Client, HttpError, Scope};
use crate::record::Ending;

/// How often an open tunnel is checked against the index, so that a revocation closes it.
const RECHECK: Duration = Duration::from_millis(500);

pub(crate) struct Tunnel {
    exchange: Exchange,
    client: Arc<Client>,
    origin: Url,
    server: TcpStream,
}

impl Tunnel {
    /// Connects to `host:port`, if the index and the call's limits allow every request to it.
    pub(crate) async fn open(
        scope: &Arc<Scope>,
        client: &Arc<Client>,
        host: &str,
        port: u16,
    ) -> Result<Self, HttpError> {
        let origin = Url::parse(&format!("https://{host}:{port}/"))
            .map_err(|error| HttpError::Invalid(error.to_string()))?;
        let request = reqwest::Request::new(Method::CONNECT, origin.clone());
        let exchange = Exchange::begin(scope, client, &request, &[], Author::Server)?;
        let reach = match admit(&exchange, client, &request).await? {
            Route::Direct(_) if scope.network.canned.is_some() => {
                return Err(exchange.unsafe_to_send("Canned responses cannot answer a tunnel."));
            }
            Route::Direct(reach) => reach,
            Route::Proxied => {
                return Err(exchange.unsafe_to_send(
                    "A confined program's HTTPS cannot go through another proxy. Add the host to NO_PROXY.",
                ));
            }
        };
        let connecting = connect(&exchange, client, reach, &origin, port);
        let Ok(server) = tokio::time::timeout(CONNECT_TIMEOUT, connecting).await else {
            let url = exchange.url.clone();
            return Err(exchange.fail(HttpError::Timeout { url }));
        };
        let server = server?;
        exchange.sending(&request);
        Ok(Self {
            exchange,
            client: client.clone(),
            origin,
            server,
        })
    }

    /// Passes bytes both ways, until both sides have closed or the index no longer allows it.
    pub(crate) async fn carry(mut self, mut program: impl AsyncRead + AsyncWrite + Unpin) {
        let network = &self.exchange.scope.network;
        let revoked = async {
            while network
                .admit(&self.client, None, "CONNECT", &self.origin)
                .await
                .is_ok()
            {
                tokio::time::sleep(RECHECK).await;
            }
        };
        let ending = tokio::select! {
            copied = tokio::io::copy_bidirectional(&mut program, &mut self.server) => match copied {
                Ok(_) => Ending::Complete,
                Err(error) => Ending::Failed(error.to_string()),
            },
            () = revoked => Ending::Failed("the index no longer allows it".into()),
        };
        self.exchange.end(ending);
    }
}

/// The addresses that are checked are the very ones that are connected to.
async fn connect(
    exchange: &Exchange,
    client: &Client,
    reach: Reach,
    origin: &Url,
    port: u16,
) -> Result<TcpStream, HttpError> {
    let failed = |cause: String| {
        let url = exchange.url.clone();
        exchange.fail(HttpError::Connection { url, cause })
    };
    let addresses: Vec<IpAddr> = match origin.host() {
        Some(Host::Domain(name)) => {
            match client.pools.resolver(reach).addresses(name.into()).await {
                Ok(addresses) => addresses,
                Err(error) if error.is::<ForbiddenAddress>() => {
                    return Err(exchange.blocked(error.to_string()));
                }
                Err(error) => return Err(failed(error.to_string())),
            }
        }
        Some(Host::Ipv4(address)) => vec![address.into()],
        Some(Host::Ipv6(address)) => vec![address.into()],
        None => Vec::new(),
    };
    let addresses: Vec<_> = addresses
        .into_iter()
        .map(|address| SocketAddr::new(address, port))
        .collect();
    TcpStream::connect(&addresses[..])
        .await
        .map_err(|error| failed(error.to_string()))
}
