//! The Ed25519 keys that seal runs.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use base64::Engine as _;
use ed25519_dalek::{Signature, Signer as _};

use super::error::{KeyError, SignatureError};
use crate::record::{Digest, RunId, RunStatus, Seal};

/// The private key that seals runs.
#[derive(Clone)]
pub struct SigningKey(Arc<ed25519_dalek::SigningKey>);

impl SigningKey {
    /// The variable that holds a key.
    pub const VARIABLE: &str = "TOOLGATE_SIGNING_KEY";

    /// A new random key.
    ///
    /// # Errors
    ///
    /// The system gives no random numbers.
    pub fn generate() -> Result<Self, KeyError> {
        let mut seed = [0; 32];
        getrandom::fill(&mut seed)
            .map_err(|error| KeyError::new(format!("no randomness for a signing key: {error}")))?;
        Ok(Self(Arc::new(seed.into())))
    }

    /// The key in `TOOLGATE_SIGNING_KEY`, if that is set.
    ///
    /// # Errors
    ///
    /// The variable holds something other than 32 bytes in hex or base64.
    pub fn from_env() -> Result<Option<Self>, KeyError> {
        let text = variable(Self::VARIABLE);
        if text.is_empty() {
            return Ok(None);
        }
        parse_from_variable(Self::VARIABLE, &text).map(Some)
    }

    /// The key that verifies its seals.
    pub fn public_key(&self) -> PublicKey {
        PublicKey(self.0.verifying_key())
    }

    /// The private key itself, as a key file has it.
    pub fn secret_hex(&self) -> String {
        hex::encode(self.0.as_bytes())
    }

    /// Signs that a run has so many events, the last of which has the hash `head`.
    pub fn seal(
        &self,
        org: &str,
        run: RunId,
        events: u64,
        head: Digest,
        status: RunStatus,
    ) -> Seal {
        let signature = self.0.sign(&statement(org, run, events, head, status));
        Seal {
            events,
            head,
            status,
            key: self.public_key().to_string(),
            signature: hex::encode(signature.to_bytes()),
        }
    }
}

/// What a seal signs. The organisation comes last, as the one part of free length.
fn statement(org: &str, run: RunId, events: u64, head: Digest, status: RunStatus) -> Vec<u8> {
    format!("toolgate-seal-1 {run} {events} {head} {status} {org}").into_bytes()
}

/// A variable's value without the space around it, which is empty if it is unset.
fn variable(name: &str) -> String {
    std::env::var_os(name)
        .unwrap_or_default()
        .to_string_lossy()
        .trim()
        .to_owned()
}

fn parse_from_variable<K: FromStr<Err = KeyError>>(name: &str, text: &str) -> Result<K, KeyError> {
    text.parse()
        .map_err(|error| KeyError::new(format!("{name}: {error}")))
}

fn key_bytes(text: &str) -> Result<[u8; 32], KeyError> {
    // Some editors start a file with a byte order mark.
    let text = text.trim_start_matches('\u{feff}').trim();
    let bytes = hex::decode(text)
        .or_else(|_| base64::prelude::BASE64_STANDARD.decode(text))
        .unwrap_or_default();
    bytes.try_into().map_err(|_| {
        KeyError::new("a key is 32 bytes, as 64 hex digits or in base64; `openssl rand -hex 32` makes a signing key")
    })
}

impl FromStr for SigningKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        Ok(Self(Arc::new(key_bytes(text)?.into())))
    }
}

impl fmt::Debug for SigningKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SigningKey")
            .field("public", &self.public_key())
            .finish_non_exhaustive()
    }
}

/// The key that verifies seals. It prints as hex.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PublicKey(ed25519_dalek::VerifyingKey);

impl FromStr for PublicKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let key = ed25519_dalek::VerifyingKey::from_bytes(&key_bytes(text)?);
        key.map(Self).map_err(|_| {
            KeyError::new("that is not an Ed25519 public key; `toolgate audit key` prints yours")
        })
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0.as_bytes()))
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The public keys whose seals a verifier believes. They never come from the store.
#[derive(Debug, Clone, Default)]
pub struct TrustedKeys(Vec<PublicKey>);

impl TrustedKeys {
    /// The variable that lists other workers' keys and retired ones, parted by commas.
    pub const VARIABLE: &str = "TOOLGATE_PUBLIC_KEYS";

    /// The keys in `TOOLGATE_PUBLIC_KEYS`.
    ///
    /// # Errors
    ///
    /// One of them is not an Ed25519 public key.
    pub fn from_env() -> Result<Self, KeyError> {
        let list = variable(Self::VARIABLE);
        let keys = list
            .split([',', ' ', '\n'])
            .filter(|key| !key.trim().is_empty());
        keys.map(|key| parse_from_variable::<PublicKey>(Self::VARIABLE, key))
            .collect()
    }

    /// The keys.
    pub fn keys(&self) -> &[PublicKey] {
        &self.0
    }

    fn signer_of(&self, seal: &Seal) -> Option<&PublicKey> {
        let named = hex::decode(&seal.key).ok()?;
        self.0.iter().find(|key| key.0.as_bytes()[..] == named)
    }

    /// Checks a seal's signature. Whether the seal fits the run's events is for the chain to say.
    pub(super) fn check(&self, org: &str, run: RunId, seal: &Seal) -> Result<(), SignatureError> {
        let Some(key) = self.signer_of(seal) else {
            return Err(SignatureError::UntrustedKey(seal.key.clone()));
        };
        let bytes = hex::decode(&seal.signature).map_err(|_| SignatureError::Mismatch)?;
        let signature = Signature::from_slice(&bytes).map_err(|_| SignatureError::Mismatch)?;
        let statement = statement(org, run, seal.events, seal.head, seal.status);
        key.0
            .verify_strict(&statement, &signature)
            .map_err(|_| SignatureError::Mismatch)
    }
}

impl From<PublicKey> for TrustedKeys {
    fn from(key: PublicKey) -> Self {
        Self(vec![key])
    }
}

impl FromIterator<PublicKey> for TrustedKeys {
    fn from_iter<I: IntoIterator<Item = PublicKey>>(keys: I) -> Self {
        Self(keys.into_iter().collect())
    }
}

impl Extend<PublicKey> for TrustedKeys {
    fn extend<I: IntoIterator<Item = PublicKey>>(&mut self, keys: I) {
        self.0.extend(keys);
    }
}
