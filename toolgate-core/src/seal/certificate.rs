//! A long-lived key's word that a working key may sign for it, until some time.

use std::fmt;
use std::str::FromStr;

use super::{KeyError, PublicKey, SignatureError};
use crate::record::Timestamp;

/// Lets a working key sign for its issuer. It prints as `WORKING.ISSUER.EXPIRY.SIGNATURE`.
#[derive(Debug, Clone)]
pub struct Certificate {
    working_key: PublicKey,
    issuer: PublicKey,
    expires_at: Timestamp,
    signature: String,
}

impl Certificate {
    /// What an issuer signs.
    pub fn statement(working_key: PublicKey, expires_at: Timestamp) -> Vec<u8> {
        format!(
            "toolgate-working-key-1 {working_key} {}",
            expires_at.millis()
        )
        .into_bytes()
    }

    /// A certificate from the issuer's signature over [`Certificate::statement`].
    ///
    /// # Errors
    ///
    /// The issuer's key did not make that signature.
    pub fn new(
        working_key: PublicKey,
        issuer: PublicKey,
        expires_at: Timestamp,
        signature: &[u8],
    ) -> Result<Self, KeyError> {
        let certificate = Self {
            working_key,
            issuer,
            expires_at,
            signature: hex::encode(signature),
        };
        match certificate.working_key_at(expires_at) {
            Ok(_) => Ok(certificate),
            Err(_) => Err(KeyError::new(format!(
                "the signer's signature is not one by its key {issuer}; it must sign the message itself with Ed25519"
            ))),
        }
    }

    /// The key that it says has issued it.
    pub fn issuer(&self) -> PublicKey {
        self.issuer
    }

    /// When it lapses.
    pub fn expires_at(&self) -> Timestamp {
        self.expires_at
    }

    /// The working key, if its issuer did certify it for something dated `at`.
    pub(super) fn working_key_at(&self, at: Timestamp) -> Result<PublicKey, SignatureError> {
        self.issuer.verify(
            &Self::statement(self.working_key, self.expires_at),
            &self.signature,
        )?;
        if at > self.expires_at {
            return Err(SignatureError::Lapsed(self.expires_at));
        }
        Ok(self.working_key)
    }
}

impl fmt::Display for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            working_key,
            issuer,
            expires_at,
            signature,
        } = self;
        write!(
            f,
            "{working_key}.{issuer}.{}.{signature}",
            expires_at.millis()
        )
    }
}

impl FromStr for Certificate {
    type Err = KeyError;

    /// It checks only the form.
    fn from_str(text: &str) -> Result<Self, KeyError> {
        let parts: Vec<_> = text.splitn(4, '.').collect();
        let [working_key, issuer, expires_at, signature] = parts[..] else {
            return Err(KeyError::new("a certificate has four parts"));
        };
        Ok(Self {
            working_key: working_key.parse()?,
            issuer: issuer.parse()?,
            expires_at: Timestamp::from_millis(expires_at.parse().map_err(KeyError::new)?),
            signature: signature.to_owned(),
        })
    }
}
