//! A model's credential: where it comes from, which header carries it, and where it may go.

use std::sync::Arc;

use secrecy::{ExposeSecret as _, SecretString};

use super::error::ModelError;
use super::hosted::{Hosted, Key};
use super::protocol::Protocol;
use super::provider::Provider;
use crate::ConfigError;

/// A key as it is sent.
pub(super) struct Credential {
    pub(super) header: &'static str,
    pub(super) scheme: &'static str,
    pub(super) key: SecretString,
}

impl Credential {
    fn bearer(key: SecretString) -> Self {
        Self {
            header: "authorization",
            scheme: "Bearer ",
            key,
        }
    }

    fn in_header(header: &'static str, key: SecretString) -> Self {
        Self {
            header,
            scheme: "",
            key,
        }
    }
}

impl<P: Protocol> Hosted<P> {
    /// The API key. It goes only over HTTPS, or to this machine.
    pub fn api_key(mut self, key: impl Into<String>) -> Self {
        let key = key.into();
        let key = key.trim();
        self.key = if key.is_empty() {
            None
        } else {
            Some(Key::Fixed(key.into()))
        };
        self
    }

    /// Gets a bearer token before each request, for one that expires. The function does its own caching.
    ///
    /// ```
    /// # async fn entra_token() -> std::io::Result<String> { Ok("token".into()) }
    /// let model = toolgate::Responses::new("https://shop.openai.azure.com/openai/v1", "my-deployment")?
    ///     .api_key_with(entra_token);
    /// # anyhow::Ok(())
    /// ```
    pub fn api_key_with<F, E>(mut self, fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String, E>> + Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        self.key = Some(Key::Fetched(Arc::new(move || {
            let fetched = fetch();
            Box::pin(async move { fetched.await.map_err(|error| ModelError::Key(error.into())) })
        })));
        self
    }

    pub(super) async fn credential(&self) -> Result<Option<Credential>, ModelError> {
        let credential = match &self.key {
            None => return Ok(None),
            Some(Key::Fixed(key)) => match (P::VENDOR, self.provider) {
                (Provider::Anthropic, _) => Credential::in_header("x-api-key", key.clone()),
                // A JWT is a token from Entra, and no key.
                (_, Provider::Azure) if !key.expose_secret().starts_with("eyJ") => {
                    Credential::in_header("api-key", key.clone())
                }
                _ => Credential::bearer(key.clone()),
            },
            Some(Key::Fetched(fetch)) => {
                let fetched = tokio::time::timeout(self.settings.timeout, fetch()).await;
                let token = fetched.map_err(|late| ModelError::Key(late.into()))??;
                Credential::bearer(token.trim().into())
            }
        };
        Ok(Some(credential))
    }

    pub(super) fn fixed_key(&self) -> Option<&str> {
        match &self.key {
            Some(Key::Fixed(key)) => Some(key.expose_secret()),
            _ => None,
        }
    }

    /// Fails if a credential would cross a network unencrypted.
    pub(super) fn check_transport(&self) -> Result<(), ConfigError> {
        if self.url.scheme() == "https" || crate::tls::is_loopback(&self.url) {
            return Ok(());
        }
        let in_header = self
            .settings
            .headers
            .keys()
            .any(|name| names_a_credential(name.as_str()));
        let in_query = self
            .url
            .query_pairs()
            .any(|(name, _)| names_a_credential(&name));
        if self.key.is_none() && !in_header && !in_query {
            return Ok(());
        }
        Err(ConfigError::new(format!(
            "the key of the model `{}` would go unencrypted to {}; use an https URL or a tunnel to localhost, or give \
             it no key",
            self.settings.model,
            self.url.origin().ascii_serialization()
        )))
    }

    pub(super) fn checked(self) -> Result<Self, ConfigError> {
        self.check_transport()?;
        Ok(self)
    }
}

fn names_a_credential(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    [
        "key",
        "auth",
        "token",
        "secret",
        "password",
        "cookie",
        "credential",
    ]
    .iter()
    .any(|word| name.contains(word))
}

#[cfg(test)]
mod tests {
    #[tokio::test]
    async fn azure_gets_a_key_in_its_own_header_and_a_token_as_a_bearer() {
        for (key, header) in [
            ("0123456789", "api-key"),
            ("eyJhbGciOi.payload.signature", "authorization"),
        ] {
            let model = crate::Responses::new("https://shop.openai.azure.com", "m")
                .unwrap()
                .api_key(key);
            assert_eq!(model.credential().await.unwrap().unwrap().header, header);
        }
    }
}
