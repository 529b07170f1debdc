//! The Ed25519 keys that seal runs.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use base64::Engine as _;
use ed25519_dalek::{Signature, Signer as _};

use super::Certificate;
use super::error::{KeyError, SignatureError};
use crate::record::{Digest, RunId, RunStatus, Seal, Timestamp};

/// The private key that seals runs.
#[derive(Clone)]
pub struct SigningKey(Arc<Private>);

struct Private {
    key: ed25519_dalek::SigningKey,
    certificate: Option<Certificate>,
    /// What its signatures call it.
    name: String,
}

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
        Ok(Self::new(seed.into(), None))
    }

    fn new(key: ed25519_dalek::SigningKey, certificate: Option<Certificate>) -> Self {
        let name = match &certificate {
            Some(certificate) => certificate.to_string(),
            None => PublicKey(key.verifying_key()).to_string(),
        };
        Self(Arc::new(Private {
            key,
            certificate,
            name,
        }))
    }

    /// The same key, signing for the issuer of this certificate.
    #[must_use]
    pub fn certified(&self, certificate: Certificate) -> Self {
        Self::new(self.0.key.clone(), Some(certificate))
    }

    /// When its certificate lapses, if it has one.
    pub fn expires_at(&self) -> Option<Timestamp> {
        Some(self.0.certificate.as_ref()?.expires_at())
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

    /// The key that a verifier must trust: its own public half, or that of the key that certified it.
    pub fn public_key(&self) -> PublicKey {
        match &self.0.certificate {
            Some(certificate) => certificate.issuer(),
            None => PublicKey(self.0.key.verifying_key()),
        }
    }

    /// The private key itself, as a key file has it.
    pub fn secret_hex(&self) -> String {
        hex::encode(self.0.key.as_bytes())
    }

    /// Signs a statement. Each kind of statement starts with words of its own, so that none can pass for another.
    pub fn sign(&self, statement: &[u8]) -> Signed {
        Signed {
            key: self.0.name.clone(),
            signature: hex::encode(self.0.key.sign(statement).to_bytes()),
        }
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
        let Signed { key, signature } = self.sign(&statement(org, run, events, head, status));
        Seal::new(status, events, head, key, signature)
    }
}

/// A signature, with the name of the key that is said to have made it.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Signed {
    /// The public key in hex, or the [`Certificate`] of a working key.
    pub key: String,
    /// The Ed25519 signature, in hex.
    pub signature: String,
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
        Ok(Self::new(key_bytes(text)?.into(), None))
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

impl PublicKey {
    pub(super) fn verify(&self, statement: &[u8], signature: &str) -> Result<(), SignatureError> {
        let bytes = hex::decode(signature).map_err(|_| SignatureError::Mismatch)?;
        let signature = Signature::from_slice(&bytes).map_err(|_| SignatureError::Mismatch)?;
        self.0
            .verify_strict(statement, &signature)
            .map_err(|_| SignatureError::Mismatch)
    }
}

impl serde::Serialize for PublicKey {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for PublicKey {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(serde::de::Error::custom)
    }
}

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
#[derive(Debug, Clone, Default, PartialEq)]
pub struct TrustedKeys(Vec<PublicKey>);

impl TrustedKeys {
    /// The variable that lists other workers' keys, parted by commas.
    pub const VARIABLE: &str = "TOOLGATE_PUBLIC_KEYS";

    /// The keys in `TOOLGATE_PUBLIC_KEYS`.
    ///
    /// # Errors
    ///
    /// One of them is not an Ed25519 public key.
    pub fn from_env() -> Result<Self, KeyError> {
        Self::from_variable(Self::VARIABLE)
    }

    /// The keys in the variable with this name.
    ///
    /// # Errors
    ///
    /// One of them is not an Ed25519 public key.
    pub fn from_variable(name: &str) -> Result<Self, KeyError> {
        let list = variable(name);
        let keys = list
            .split([',', ' ', '\n'])
            .filter(|key| !key.trim().is_empty());
        keys.map(|key| parse_from_variable::<PublicKey>(name, key))
            .collect()
    }

    /// The keys.
    pub fn keys(&self) -> &[PublicKey] {
        &self.0
    }

    /// Whether this key is among them.
    pub fn contains(&self, key: PublicKey) -> bool {
        self.0.contains(&key)
    }

    /// The same keys, but for these.
    #[must_use]
    pub fn without(&self, retired: &[PublicKey]) -> Self {
        self.0
            .iter()
            .copied()
            .filter(|key| !retired.contains(key))
            .collect()
    }

    /// Checks that one of these keys signed a statement that is dated `at`, or certified a working key that did.
    /// Returns that key.
    ///
    /// # Errors
    ///
    /// None did, or the working key had lapsed by then.
    pub fn verify(
        &self,
        statement: &[u8],
        key: &str,
        signature: &str,
        at: Timestamp,
    ) -> Result<PublicKey, SignatureError> {
        let Ok(certificate) = key.parse::<Certificate>() else {
            let named = hex::decode(key).unwrap_or_default();
            let found = self
                .0
                .iter()
                .find(|trusted| trusted.0.as_bytes()[..] == named);
            let signer = found.ok_or_else(|| SignatureError::UntrustedKey(key.to_owned()))?;
            signer.verify(statement, signature)?;
            return Ok(*signer);
        };
        let issuer = certificate.issuer();
        if !self.contains(issuer) {
            return Err(SignatureError::UntrustedKey(issuer.to_string()));
        }
        certificate
            .working_key_at(at)?
            .verify(statement, signature)?;
        Ok(issuer)
    }

    /// Checks a seal's signature. Whether the seal fits the run's events is for the chain to say.
    pub(super) fn check(
        &self,
        org: &str,
        run: RunId,
        seal: &Seal,
        at: Timestamp,
    ) -> Result<(), SignatureError> {
        let statement = statement(org, run, seal.events, seal.head, seal.status);
        self.verify(&statement, &seal.key, &seal.signature, at)?;
        Ok(())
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
        for key in keys {
            if !self.contains(key) {
                self.0.push(key);
            }
        }
    }
}
