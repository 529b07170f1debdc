//! The names of runs, calls and approvals, and the digest that chains and compares them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::Digest as _;
use uuid::Uuid;

pub use sha2::Sha256 as Hasher;

/// Text that is not the printed form of an id.
#[derive(Clone, thiserror::Error)]
#[error("{text:?} is not {expected}")]
pub struct InvalidId {
    text: String,
    expected: &'static str,
}

/// Prints the message, since that is what a `main` that returns this error shows.
impl fmt::Debug for InvalidId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl InvalidId {
    fn new(text: &str, expected: &'static str) -> Self {
        Self {
            text: text.chars().take(80).collect(),
            expected,
        }
    }
}

macro_rules! uuid_id {
    ($(#[$doc:meta])* $name:ident, $expected:literal) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub struct $name(Uuid);

        impl $name {
            /// A new id, from the system's randomness.
            pub fn random() -> Self {
                Self(Uuid::new_v4())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.0.hyphenated().encode_lower(&mut Uuid::encode_buffer()))
            }
        }

        impl FromStr for $name {
            type Err = InvalidId;

            fn from_str(text: &str) -> Result<Self, InvalidId> {
                text.trim().parse().map(Self).map_err(|_| InvalidId::new(text, $expected))
            }
        }
    };
}

uuid_id!(
    /// Names one run. It parses from its printed form.
    RunId,
    "a run id, which is a UUID"
);
uuid_id!(
    /// Names one question put to a person about one call. It parses from its printed form.
    ApprovalId,
    "an approval id, which is a UUID"
);

impl RunId {
    /// The id of a run that was started with `.id(key)`. A key that is already a run id stands for itself.
    pub fn from_key(key: &str) -> Self {
        key.parse()
            .unwrap_or_else(|_| Self::from_digest(Digest::of(key.as_bytes())))
    }

    /// The same for a run of a tenant. No key of another tenant, or of none, gives this id.
    pub fn from_tenant_key(tenant: &str, key: &str) -> Self {
        // The byte 0xFF is in no text, so no key without a tenant is hashed from the same bytes.
        let tenant = Digest::of(tenant.as_bytes());
        Self::from_digest(tenant.then(&[key.as_bytes(), &[0xFF]].concat()))
    }

    fn from_digest(digest: Digest) -> Self {
        let bytes = std::array::from_fn(|index| digest.0[index]);
        Self(uuid::Builder::from_custom_bytes(bytes).into_uuid())
    }
}

/// The runner's own number for a call, unique in its run and session. It prints as `call_3`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CallId(u32);

impl CallId {
    /// The id of a run's first call.
    pub const FIRST: Self = Self(1);

    /// The id of the call after this one.
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl fmt::Display for CallId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "call_{}", self.0)
    }
}

impl FromStr for CallId {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        let number = text
            .trim()
            .strip_prefix("call_")
            .and_then(|number| number.parse().ok());
        number
            .map(Self)
            .ok_or_else(|| InvalidId::new(text, "a call id such as call_3"))
    }
}

/// A SHA-256 digest. It prints as lower-case hex.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Default)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// The digest of some bytes.
    pub fn of(bytes: &[u8]) -> Self {
        Self(Hasher::digest(bytes).into())
    }

    /// The next link of a hash chain.
    pub fn then(&self, bytes: &[u8]) -> Self {
        Self(
            Hasher::new()
                .chain_update(self.0)
                .chain_update(bytes)
                .finalize()
                .into(),
        )
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = [0; 64];
        hex::encode_to_slice(self.0, &mut text).map_err(|_| fmt::Error)?;
        f.pad(std::str::from_utf8(&text).map_err(|_| fmt::Error)?)
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Digest {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        hex::FromHex::from_hex(text)
            .map(Self)
            .map_err(|_| InvalidId::new(text, "a digest of 64 hex digits"))
    }
}

/// Stores types in their printed form.
macro_rules! serde_as_text {
    ($($name:ty),*) => {$(
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}

serde_as_text!(CallId, Digest, super::Endpoint, super::Timestamp);
