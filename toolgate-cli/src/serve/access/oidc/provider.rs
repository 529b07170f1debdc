//! The conversation with the identity provider. `openidconnect` checks the ID token's signature, issuer, audience,
//! expiry and nonce.

use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail, ensure};
use axum::http::{Request, Response, header};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use futures_util::future::BoxFuture;
use openidconnect::core::{
    CoreAuthenticationFlow, CoreClient, CoreClientAuthMethod, CoreIdToken, CoreIdTokenVerifier,
    CoreJsonWebKeySet, CoreProviderMetadata,
};
use openidconnect::{
    AccessToken, AsyncHttpClient, AuthType, AuthorizationCode, ClientId, ClientSecret, CsrfToken,
    EndpointMaybeSet, EndpointNotSet, EndpointSet, HttpRequest, HttpResponse, IssuerUrl, Nonce,
    OAuth2TokenResponse as _, PkceCodeChallenge, PkceCodeVerifier, RedirectUrl, Scope,
    TokenResponse as _,
};
use parking_lot::Mutex;
use url::Url;

use super::Attempt;
use super::claims::Claims;
use crate::serve::outbound;

const METADATA_TTL: Duration = Duration::from_secs(600);
const MAX_REPLY: usize = 1 << 20;
/// Each is asked for if the provider offers it. Some refuse a sign-in over a scope that they do not know.
const USUAL_SCOPES: [&str; 4] = ["profile", "email", "groups", "roles"];

type Client = CoreClient<
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointMaybeSet,
    EndpointMaybeSet,
>;

pub(super) struct Provider {
    issuer: IssuerUrl,
    client_id: ClientId,
    secret: Option<ClientSecret>,
    scopes: Vec<String>,
    callback: RedirectUrl,
    http: Http,
    metadata: Mutex<Option<(Instant, CoreProviderMetadata)>>,
}

impl Provider {
    pub(super) fn new(
        issuer: &str,
        client_id: String,
        secret: Option<String>,
        scopes: Vec<String>,
        callback: Url,
    ) -> anyhow::Result<Self> {
        let url = outbound::destination("--oidc-issuer", issuer)?;
        Ok(Self {
            issuer: IssuerUrl::new(issuer.trim().to_owned())?,
            client_id: ClientId::new(client_id),
            secret: secret.map(ClientSecret::new),
            scopes,
            callback: RedirectUrl::from_url(callback),
            http: Http(outbound::client(&url)?),
            metadata: Mutex::default(),
        })
    }

    pub(super) async fn metadata(&self) -> anyhow::Result<CoreProviderMetadata> {
        if let Some((read_at, metadata)) = &*self.metadata.lock()
            && read_at.elapsed() < METADATA_TTL
        {
            return Ok(metadata.clone());
        }
        let discovered =
            CoreProviderMetadata::discover_async(self.issuer.clone(), &self.http).await;
        let metadata =
            discovered.context("cannot read the provider's settings at --oidc-issuer")?;
        outbound::destination(
            "the provider's sign-in page",
            metadata.authorization_endpoint(),
        )?;
        *self.metadata.lock() = Some((Instant::now(), metadata.clone()));
        Ok(metadata)
    }

    fn client(&self, metadata: &CoreProviderMetadata) -> Client {
        let methods = metadata.token_endpoint_auth_methods_supported();
        let takes_basic = methods
            .is_none_or(|methods| methods.contains(&CoreClientAuthMethod::ClientSecretBasic));
        let auth_type = if takes_basic {
            AuthType::BasicAuth
        } else {
            AuthType::RequestBody
        };
        CoreClient::from_provider_metadata(
            metadata.clone(),
            self.client_id.clone(),
            self.secret.clone(),
        )
        .set_redirect_uri(self.callback.clone())
        .set_auth_type(auth_type)
    }

    pub(super) async fn authorization_url(&self, attempt: &Attempt) -> anyhow::Result<Url> {
        let metadata = self.metadata().await?;
        let offered = metadata.scopes_supported().into_iter().flatten();
        let usual = offered.filter(|scope| USUAL_SCOPES.contains(&scope.as_str()));
        let state = CsrfToken::new(attempt.state());
        let nonce = Nonce::new(attempt.nonce());
        let verifier = PkceCodeVerifier::new(attempt.verifier());
        let (url, ..) = self
            .client(&metadata)
            .authorize_url(
                CoreAuthenticationFlow::AuthorizationCode,
                || state,
                || nonce,
            )
            .add_scopes(usual.cloned())
            .add_scopes(self.scopes.iter().cloned().map(Scope::new))
            .set_pkce_challenge(PkceCodeChallenge::from_code_verifier_sha256(&verifier))
            .url();
        Ok(url)
    }

    /// Redeems a code, and gives what the provider says of the person.
    pub(super) async fn claims(&self, attempt: &Attempt, code: String) -> anyhow::Result<Claims> {
        let metadata = self.metadata().await?;
        let client = self.client(&metadata);
        let tokens = client
            .exchange_code(AuthorizationCode::new(code))?
            .set_pkce_verifier(PkceCodeVerifier::new(attempt.verifier()))
            .request_async(&self.http)
            .await
            .context("the provider did not take the code (check the client's id and secret)")?;
        let id_token = tokens.id_token().context("the provider sent no ID token")?;
        let signed = self.verify(&metadata, attempt, id_token).await?;

        // Many providers put groups and addresses only there.
        let Some(endpoint) = metadata.userinfo_endpoint() else {
            return Ok(signed);
        };
        let mut claims = self.user_info(endpoint, tokens.access_token()).await?;
        ensure!(
            claims.get("sub") == signed.get("sub"),
            "the provider's user info is about someone else than its ID token"
        );
        // One address must not pass for verified on the strength of another.
        if signed
            .get("email")
            .is_some_and(|email| claims.get("email") != Some(email))
        {
            claims.remove("email_verified");
        }
        claims.extend(signed);
        Ok(claims)
    }

    async fn verify(
        &self,
        metadata: &CoreProviderMetadata,
        attempt: &Attempt,
        token: &CoreIdToken,
    ) -> anyhow::Result<Claims> {
        // The keys are read each time, since a provider changes them without notice.
        let keys = CoreJsonWebKeySet::fetch_async(metadata.jwks_uri(), &self.http).await;
        let keys = keys.context("cannot read the provider's keys")?;
        // Given no secret, it takes only a signature by one of those keys.
        let verifier = CoreIdTokenVerifier::new_public_client(
            self.client_id.clone(),
            self.issuer.clone(),
            keys,
        )
        .set_allowed_algs(
            metadata
                .id_token_signing_alg_values_supported()
                .iter()
                .cloned(),
        );
        let verified = token.claims(&verifier, &Nonce::new(attempt.nonce()));
        verified.context("the provider's ID token does not verify")?;

        // Its own type keeps only the standard claims.
        let text = token.to_string();
        let payload = text.split('.').nth(1).unwrap_or_default();
        Ok(serde_json::from_slice(
            &BASE64_URL_SAFE_NO_PAD.decode(payload)?,
        )?)
    }

    async fn user_info(&self, endpoint: &str, token: &AccessToken) -> anyhow::Result<Claims> {
        let request = Request::get(endpoint)
            .header(header::ACCEPT, "application/json")
            .header(header::AUTHORIZATION, format!("Bearer {}", token.secret()))
            .body(Vec::new())?;
        let response = self
            .http
            .send(request)
            .await
            .context("cannot read the provider's user info")?;
        ensure!(
            response.status().is_success(),
            "the provider answered {} when it was asked for user info",
            response.status()
        );
        serde_json::from_slice(response.body())
            .context("the provider's user info is not plain JSON")
    }
}

struct Http(reqwest::Client);

impl Http {
    async fn send(&self, request: HttpRequest) -> anyhow::Result<HttpResponse> {
        outbound::destination(
            "each of the provider's addresses",
            &request.uri().to_string(),
        )?;
        let mut answer = self.0.execute(request.try_into()?).await?;
        let mut response = Response::new(Vec::new());
        *response.status_mut() = answer.status();
        *response.headers_mut() = answer.headers().clone();
        while let Some(chunk) = answer.chunk().await? {
            response.body_mut().extend_from_slice(&chunk);
            if response.body().len() > MAX_REPLY {
                bail!("it sent more than the limit of {MAX_REPLY} bytes");
            }
        }
        Ok(response)
    }
}

impl<'c> AsyncHttpClient<'c> for Http {
    type Error = io::Error;
    type Future = BoxFuture<'c, io::Result<HttpResponse>>;

    fn call(&'c self, request: HttpRequest) -> Self::Future {
        Box::pin(async move {
            let sent = self.send(request).await;
            sent.map_err(|error| io::Error::other(format!("{error:#}")))
        })
    }
}
