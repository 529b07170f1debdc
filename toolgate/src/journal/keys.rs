//! The Ed25519 keys that seal runs.

use std::fmt;
use std::io::{self, Write as _};
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use base64::Engine as _;
use ed25519_dalek::{Signature, Signer as _};

use super::store::create_private_folder;
use crate::record::{Digest, RunId, RunStatus, Seal};

/// A key could not be read or made. The message never holds the key.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct KeyError(String);

/// The private key that seals runs.
#[derive(Clone)]
pub struct SigningKey(Arc<ed25519_dalek::SigningKey>);

impl SigningKey {
    /// The variable that holds a key.
    pub const VARIABLE: &str = "TOOLGATE_SIGNING_KEY";

    /// A new random key.
    pub fn generate() -> Result<Self, KeyError> {
        let mut seed = [0; 32];
        getrandom::fill(&mut seed).map_err(|error| KeyError(format!("no randomness for a signing key: {error}")))?;
        Ok(Self(Arc::new(seed.into())))
    }

    /// The key in `TOOLGATE_SIGNING_KEY`, if that is set.
    pub fn from_env() -> Result<Option<Self>, KeyError> {
        let parse = |text: String| text.parse().map_err(|error| KeyError(format!("{}: {error}", Self::VARIABLE)));
        crate::env(Self::VARIABLE).map(parse).transpose()
    }

    /// The key that verifies its seals.
    pub fn public_key(&self) -> PublicKey {
        PublicKey(self.0.verifying_key())
    }

    /// The key as its file has it.
    pub(crate) fn spelling(&self) -> String {
        hex::encode(self.0.as_bytes())
    }

    pub(super) fn read(path: &Path) -> Result<Option<Self>, KeyError> {
        let failed =
            |error: &dyn fmt::Display| KeyError(format!("cannot read the signing key {}: {error}", path.display()));
        match std::fs::read_to_string(path) {
            Ok(text) => text.parse().map(Some).map_err(|error| failed(&error)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(failed(&error)),
        }
    }

    pub(super) fn read_or_create(path: &Path) -> Result<Self, KeyError> {
        if let Some(key) = Self::read(path)? {
            return Ok(key);
        }
        let key = Self::generate()?;
        match key.write(path) {
            Ok(()) => Ok(key),
            // Another process may have been first.
            Err(error) => Self::read(path)?.ok_or_else(|| {
                KeyError(format!(
                    "cannot write the signing key {}: {error}; set {} instead",
                    path.display(),
                    Self::VARIABLE
                ))
            }),
        }
    }

    /// Writes a file that only its owner can read, whole or not at all, and never over another.
    fn write(&self, path: &Path) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(create_private_folder(path)?)?;
        writeln!(file, "{}", self.spelling())?;
        file.as_file().sync_all()?;
        file.persist_noclobber(path)?;
        Ok(())
    }

    pub(super) fn seal(&self, org: &str, run: RunId, events: u64, head: Digest, status: RunStatus) -> Seal {
        let signature = self.0.sign(&statement(org, run, events, head, status));
        Seal { events, head, status, key: self.public_key().to_string(), signature: hex::encode(signature.to_bytes()) }
    }
}

/// What a seal signs. The organisation comes last, as the one part of free length.
fn statement(org: &str, run: RunId, events: u64, head: Digest, status: RunStatus) -> Vec<u8> {
    format!("toolgate-seal-1 {run} {events} {head} {status} {org}").into_bytes()
}

fn key_bytes(text: &str) -> Result<[u8; 32], KeyError> {
    let text = text.trim_start_matches('\u{feff}').trim();
    let bytes = hex::decode(text).ok().or_else(|| base64::prelude::BASE64_STANDARD.decode(text).ok());
    bytes.and_then(|bytes| bytes.try_into().ok()).ok_or_else(|| {
        KeyError("a key is 32 bytes, as 64 hex digits or in base64; `openssl rand -hex 32` makes a signing key".into())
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
        f.debug_struct("SigningKey").field("public", &self.public_key()).finish_non_exhaustive()
    }
}

/// The key that verifies seals. It prints as hex.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PublicKey(ed25519_dalek::VerifyingKey);

impl FromStr for PublicKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let key = ed25519_dalek::VerifyingKey::from_bytes(&key_bytes(text)?);
        key.map(Self)
            .map_err(|_| KeyError("that is not an Ed25519 public key; `toolgate audit key` prints yours".into()))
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
    pub fn from_env() -> Result<Self, KeyError> {
        let list = crate::env(Self::VARIABLE).unwrap_or_default();
        let keys = list.split([',', ' ', '\n']).filter(|key| !key.trim().is_empty()).map(str::parse);
        keys.collect::<Result<_, _>>().map_err(|error: KeyError| KeyError(format!("{}: {error}", Self::VARIABLE)))
    }

    /// The keys.
    pub fn keys(&self) -> &[PublicKey] {
        &self.0
    }

    fn signer_of(&self, seal: &Seal) -> Option<&PublicKey> {
        let named = hex::decode(&seal.key).ok()?;
        self.0.iter().find(|key| key.0.as_bytes()[..] == named)
    }

    /// Checks a seal's signature. The error completes "the run does not verify: ".
    pub(super) fn check(&self, org: &str, run: RunId, seal: &Seal) -> Result<(), String> {
        let key = self.signer_of(seal).ok_or_else(|| {
            let (key, variable, shared) = (seal.key.escape_debug(), Self::VARIABLE, SigningKey::VARIABLE);
            format!(
                "it is sealed by the key {key}, which is not trusted here; if that key is yours, add it to {variable}, \
                 or give every worker the same {shared}"
            )
        })?;
        let signature = hex::decode(&seal.signature).ok().and_then(|bytes| Signature::from_slice(&bytes).ok());
        let statement = statement(org, run, seal.events, seal.head, seal.status);
        let valid = signature.is_some_and(|signature| key.0.verify_strict(&statement, &signature).is_ok());
        valid
            .then_some(())
            .ok_or_else(|| "its seal's signature is wrong, so it was changed after it was written".into())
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
