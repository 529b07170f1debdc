//! Single sign-on by OpenID Connect, with the code flow and PKCE.
//!
//! Between leaving for the provider and coming back, all that is needed is in the browser's cookie. So the server that
//! finishes a sign-in need not be the one that began it.

mod attempt;
mod claims;
mod provider;

use axum::http::{HeaderMap, StatusCode};
use serde::Deserialize;
use toolgate::journal::Person;
use toolgate::record::Digest;
use url::Url;

pub(in crate::serve) use self::attempt::Attempt;
use self::claims::{Mapping, RoleGrant};
use self::provider::Provider;
use crate::serve::outbound;
use crate::serve::problem::Problem;

pub(in crate::serve) const START: &str = "/login/oidc";
pub(in crate::serve) const CALLBACK: &str = "/login/oidc/callback";
const SECRET_VARIABLE: &str = "TOOLGATE_OIDC_CLIENT_SECRET";

#[derive(clap::Args)]
#[group(id = "oidc_options")]
#[command(next_help_heading = "Single sign-on")]
pub(in crate::serve) struct Options {
    /// Let people sign in with this OpenID Connect provider; a client's secret goes in TOOLGATE_OIDC_CLIENT_SECRET
    #[arg(long, value_name = "URL")]
    oidc_issuer: Option<String>,
    /// The id under which the provider knows this server
    #[arg(
        long,
        value_name = "ID",
        default_value = "toolgate",
        requires = "oidc_issuer"
    )]
    oidc_client_id: String,
    /// Give a role to whoever has this value among their roles or groups; may be repeated [default: toolgate-ROLE]
    #[arg(long, value_name = "ROLE=VALUE", requires = "oidc_issuer")]
    oidc_role: Vec<RoleGrant>,
    /// The claim that answers are recorded under; people must not be able to change it
    #[arg(
        long,
        value_name = "CLAIM",
        default_value = "sub",
        requires = "oidc_issuer"
    )]
    oidc_name_claim: String,
    /// The claim with a person's roles
    #[arg(
        long,
        value_name = "CLAIM",
        default_value = "roles",
        requires = "oidc_issuer"
    )]
    oidc_roles_claim: String,
    /// The claim with a person's groups
    #[arg(
        long,
        value_name = "CLAIM",
        default_value = "groups",
        requires = "oidc_issuer"
    )]
    oidc_groups_claim: String,
    /// The claim with the tenant that a person is confined to; whoever lacks it is refused
    #[arg(long, value_name = "CLAIM", requires = "oidc_issuer")]
    oidc_tenant_claim: Option<String>,
    /// A scope to ask for, beside openid and whichever of profile, email, groups and roles it offers; may be repeated
    #[arg(long, value_name = "SCOPE", requires = "oidc_issuer")]
    oidc_scope: Vec<String>,
}

impl Options {
    pub(in crate::serve) fn is_on(&self) -> bool {
        self.oidc_issuer.is_some()
    }

    pub(in crate::serve) fn build(self, public_url: &Url) -> anyhow::Result<Option<SingleSignOn>> {
        let Some(issuer) = self.oidc_issuer else {
            return Ok(None);
        };
        let callback = public_url.join(CALLBACK)?;
        outbound::destination("with --oidc-issuer, --public-url", callback.as_str())?;
        let mapping = Mapping {
            name: self.oidc_name_claim,
            roles: self.oidc_roles_claim,
            groups: self.oidc_groups_claim,
            tenant: self.oidc_tenant_claim,
            grants: RoleGrant::or_defaults(self.oidc_role),
        };
        let settings = serde_json::to_vec(&(issuer.trim(), &self.oidc_client_id, &mapping))?;
        let secret = std::env::var(SECRET_VARIABLE).unwrap_or_default();
        let secret = Some(secret.trim().to_owned()).filter(|secret| !secret.is_empty());
        Ok(Some(SingleSignOn {
            provider: Provider::new(
                &issuer,
                self.oidc_client_id,
                secret,
                self.oidc_scope,
                callback,
            )?,
            public_url: public_url.clone(),
            digest: Digest::of(&settings),
            mapping,
        }))
    }
}

pub(in crate::serve) struct SingleSignOn {
    provider: Provider,
    mapping: Mapping,
    public_url: Url,
    /// Of the issuer and the mapping. A sign-in that was made under others no longer counts.
    pub(super) digest: Digest,
}

/// What the provider sends a browser back with.
#[derive(Deserialize)]
pub(in crate::serve) struct Callback {
    #[serde(default)]
    state: String,
    code: Option<String>,
    error: Option<String>,
    error_description: Option<String>,
}

impl SingleSignOn {
    /// Asks the provider for its settings, to find a mistake before anyone tries to sign in.
    pub(in crate::serve) async fn check(&self) -> anyhow::Result<()> {
        self.provider.metadata().await.map(drop)
    }

    /// Where a sign-in starts. It is on the public address, since that is where the cookie must come back to.
    pub(in crate::serve) fn start_url(&self, next: &str) -> Url {
        let mut url = self.public_url.clone();
        url.set_path(START);
        url.query_pairs_mut().append_pair("next", next);
        url
    }

    pub(in crate::serve) fn is_https(&self) -> bool {
        self.public_url.scheme() == "https"
    }

    /// The provider's page, and the `Set-Cookie` value to go there with.
    pub(in crate::serve) async fn begin(&self, next: &str) -> Result<(Url, String), Problem> {
        let attempt =
            Attempt::new(next, self.is_https()).map_err(|error| unavailable(error.into()))?;
        let url = self
            .provider
            .authorization_url(&attempt)
            .await
            .map_err(unavailable)?;
        Ok((url, attempt.set_cookie()))
    }

    /// The attempt that this browser began, and has now come back from.
    pub(in crate::serve) fn attempt(
        &self,
        callback: &Callback,
        headers: &HeaderMap,
    ) -> Result<Attempt, Problem> {
        Attempt::find(&callback.state, headers, self.is_https()).ok_or_else(|| {
            let detail = "that sign-in was not begun in this browser, or took more than ten minutes; try again";
            Problem::new(StatusCode::UNAUTHORIZED, detail)
        })
    }

    pub(in crate::serve) async fn finish(
        &self,
        attempt: &Attempt,
        callback: Callback,
    ) -> Result<Person, Problem> {
        let Some(code) = callback.code else {
            let cause = callback
                .error_description
                .or(callback.error)
                .unwrap_or_default();
            let detail = format!("the identity provider did not sign you in: {cause:.200}");
            return Err(Problem::new(StatusCode::UNAUTHORIZED, detail));
        };
        let claims = self
            .provider
            .claims(attempt, code)
            .await
            .map_err(unavailable)?;
        let person = self.mapping.person(&claims, self.digest);
        person.map_err(|detail| Problem::new(StatusCode::FORBIDDEN, detail))
    }
}

fn unavailable(error: anyhow::Error) -> Problem {
    let detail = format!("single sign-on failed: {:.500}", format!("{error:#}"));
    tracing::warn!("{}", toolgate::visible(&detail));
    Problem::new(StatusCode::BAD_GATEWAY, detail)
}
