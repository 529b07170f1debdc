//! The HTTP client of a login.

use std::net::SocketAddr;

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use rmcp::transport::OAuthAddressPolicy;
use rmcp::transport::auth::{
    AuthorizationMetadata, OAuthHttpClient, OAuthHttpClientFuture, OAuthHttpRequest,
};
use url::Url;

use super::file::Login;
use super::{Grant, MAX_TOKEN_RESPONSE, TOKEN_TIMEOUT, Tokens};
use crate::tls;

pub(super) type Problem = Box<dyn std::error::Error + Send + Sync>;

/// Whether nobody on the way can read what goes there.
pub(super) fn is_safe_for_tokens(url: &Url) -> bool {
    url.scheme() == "https" || url.scheme() == "http" && tls::is_loopback(url)
}

pub(super) fn has_origin_of(url: &Url, other: &str) -> bool {
    Url::parse(other).is_ok_and(|other| other.origin() == url.origin())
}

/// A server chooses the addresses, so it reaches no private one unless the server is at one.
pub(super) struct Discovery {
    client: reqwest::Client,
    resolver: CheckedResolver,
}

#[derive(Clone)]
struct CheckedResolver {
    addresses: OAuthAddressPolicy,
    /// The operator chose this one.
    own_host: String,
}

impl Resolve for CheckedResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let Self {
            addresses,
            own_host,
        } = self.clone();
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str().to_owned(), 0)).await?;
            let is_allowed = |address: &SocketAddr| {
                name.as_str() == own_host || addresses.allows_resolved_ip(address.ip())
            };
            let allowed: Vec<_> = found.filter(is_allowed).collect();
            if allowed.is_empty() {
                return Err(format!("{} has only private addresses", name.as_str()).into());
            }
            Ok(Box::new(allowed.into_iter()) as Addrs)
        })
    }
}

impl Discovery {
    pub(super) fn new(url: &Url) -> Result<Self, Problem> {
        let resolver = CheckedResolver {
            addresses: OAuthAddressPolicy::new(url),
            own_host: url.host_str().unwrap_or_default().to_owned(),
        };
        let mut builder = tls::client(&[])
            .timeout(TOKEN_TIMEOUT)
            .dns_resolver(resolver.clone());
        if tls::is_loopback(url) {
            builder = builder.no_proxy();
        }
        Ok(Self {
            client: builder.build()?,
            resolver,
        })
    }

    async fn fetch(&self, request: reqwest::Request) -> Result<http::Response<Vec<u8>>, Problem> {
        let url = request.url();
        if !is_safe_for_tokens(url) || !self.resolver.addresses.allows_url(url) {
            return Err(format!(
                "{} is not a public https address",
                url.origin().ascii_serialization()
            )
            .into());
        }
        let response = self.client.execute(request).await.map_err(tls::describe)?;
        let mut answer = http::Response::new(Vec::new());
        *answer.status_mut() = response.status();
        *answer.headers_mut() = response.headers().clone();
        // An open stream has no end to wait for, and only its status counts.
        let kind = response.headers().get(http::header::CONTENT_TYPE);
        if kind.is_none_or(|kind| !kind.as_bytes().starts_with(b"text/event-stream")) {
            let body = tls::read_within(response, MAX_TOKEN_RESPONSE as usize)
                .await
                .map_err(tls::describe)?;
            *answer.body_mut() = body.ok_or_else(|| {
                format!("an answer is larger than the limit of {MAX_TOKEN_RESPONSE} bytes")
            })?;
        }
        Ok(answer)
    }

    /// In the version of 2025-03-26 a server has its metadata at its root, whatever path its issuer has.
    pub(super) async fn own_metadata(&self, url: &Url) -> Result<AuthorizationMetadata, Problem> {
        let request = self
            .client
            .get(url.join("/.well-known/oauth-authorization-server")?);
        let metadata: AuthorizationMetadata =
            serde_json::from_slice(self.fetch(request.build()?).await?.body())?;
        if !metadata
            .issuer
            .as_ref()
            .is_some_and(|issuer| has_origin_of(url, issuer))
        {
            return Err("its metadata names another server as the issuer".into());
        }
        Ok(metadata)
    }

    pub(super) async fn client_credentials(
        &self,
        login: &Login,
        secret: Option<&str>,
    ) -> Result<Tokens, Problem> {
        let mut grant = Grant::client_credentials(login);
        let mut request = self.client.post(&login.token_endpoint);
        if let Some((user, password)) = grant.authenticate(login, secret) {
            request = request.basic_auth(user, Some(password));
        }
        let answer = self.fetch(request.form(&grant.0).build()?).await?;
        let tokens = serde_json::from_slice(answer.body());
        Ok(tokens.map_err(|_| {
            format!(
                "its authorization server answered {} with no token",
                answer.status()
            )
        })?)
    }
}

/// It follows no redirect. rmcp follows those of discovery itself, within one origin.
impl OAuthHttpClient for Discovery {
    fn execute(&self, request: OAuthHttpRequest) -> OAuthHttpClientFuture<'_> {
        Box::pin(async move { self.fetch(request.request.try_into()?).await })
    }
}
