//! The tokens that open `toolgate serve`. Only their digests are stored.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Store;
use super::sql::{Access, Row, params};
use crate::journal::StoreError;
use crate::record::{Digest, Timestamp};

const COLUMNS: &str = "name, role, created_at, revoked_at";
const MAX_NAME: usize = 64;

/// What the holder of a token may do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// Read everything.
    Viewer,
    /// Also answer what waits in the inbox.
    Approver,
    /// Everything, such as changing the endpoint index.
    Admin,
    /// Only ask for verdicts.
    Check,
}

impl Role {
    /// Whether this role may do all that `other` may.
    pub fn includes(self, other: Self) -> bool {
        self == other
            || matches!(
                (self, other),
                (Self::Admin, _) | (Self::Approver, Self::Viewer)
            )
    }

    /// Its name in lower case.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Viewer => "viewer",
            Self::Approver => "approver",
            Self::Admin => "admin",
            Self::Check => "check",
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for Role {
    type Err = serde::de::value::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(
            &text.trim().to_ascii_lowercase(),
        ))
    }
}

/// A token that opens `toolgate serve`, without its secret.
///
/// ```
/// use toolgate::journal::{Role, Store, Token};
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let store = Store::memory()?;
/// let secret = store.add_token("ann", Role::Approver).await?;
/// let found = store.token(Token::digest(&secret)).await?;
/// assert!(found.is_some_and(|token| token.role.includes(Role::Viewer)));
///
/// store.revoke_token("ann").await?;
/// assert_eq!(store.token(Token::digest(&secret)).await?, None);
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Token {
    /// Whose it is. Answers are recorded under this name.
    pub name: String,
    /// What it may do.
    pub role: Role,
    /// When it was made.
    pub created_at: Timestamp,
    /// When it was revoked, if it is.
    pub revoked_at: Option<Timestamp>,
}

impl Token {
    /// A secret is this prefix, and so many random bytes in hex.
    pub(crate) const PREFIX: &str = "tg_";
    pub(crate) const BYTES: usize = 32;

    /// What the store knows a secret by. A secret is 256 random bits, so a fast hash is enough.
    pub fn digest(secret: &str) -> Digest {
        Digest::of(secret.trim().as_bytes())
    }

    fn read(mut row: Row) -> Result<Self, StoreError> {
        Ok(Self {
            name: row.text()?,
            role: row.parsed()?,
            created_at: row.time()?,
            revoked_at: row.optional(Row::time)?,
        })
    }
}

impl Store {
    /// Makes a token and returns its secret, which cannot be read again. A revoked token's name can be used anew.
    ///
    /// # Errors
    ///
    /// The name has an active token, or is not 1 to 64 letters, digits, spaces or `._-@+`.
    pub async fn add_token(&self, name: &str, role: Role) -> Result<String, StoreError> {
        let name = name.trim().to_owned();
        let is_plain = |c: char| c.is_alphanumeric() || "._-@+ ".contains(c);
        if !(1..=MAX_NAME).contains(&name.chars().count()) || !name.chars().all(is_plain) {
            return Err(StoreError::Refused(format!(
                "a token's name has 1 to {MAX_NAME} letters, digits, spaces or `._-@+`, such as ann@example.com"
            )));
        }
        let mut random = [0; Token::BYTES];
        getrandom::fill(&mut random)
            .map_err(|error| StoreError::Refused(format!("no random numbers: {error}")))?;
        let secret = format!("{}{}", Token::PREFIX, hex::encode(random));
        let digest = Token::digest(&secret).to_string();
        self.run_in(Access::Write, move |sql, org| {
            let now = sql.now()?;
            let added = sql.execute(
                "INSERT INTO toolgate_tokens (org, name, role, digest, created_at) VALUES (?1, ?2, ?3, ?4, ?5)
                 ON CONFLICT (org, name) DO UPDATE SET role = ?3, digest = ?4, created_at = ?5, revoked_at = NULL
                 WHERE toolgate_tokens.revoked_at IS NOT NULL",
                params![org, &name, role.as_str(), &digest, now],
            )?;
            if added == 0 {
                return Err(StoreError::Refused(format!(
                    "{name:?} has a token already; end it first with `toolgate tokens revoke`"
                )));
            }
            Ok(secret)
        })
        .await
    }

    /// Revokes a token. Revoking it again changes nothing.
    ///
    /// # Errors
    ///
    /// No token has this name.
    pub async fn revoke_token(&self, name: &str) -> Result<(), StoreError> {
        let name = name.trim().to_owned();
        self.run_in(Access::Write, move |sql, org| {
            let now = sql.now()?;
            let statement =
                "UPDATE toolgate_tokens SET revoked_at = COALESCE(revoked_at, ?3) WHERE org = ?1 AND name = ?2";
            let matched = sql.execute(statement, params![org, &name, now])?;
            if matched == 0 {
                return Err(StoreError::Refused(format!(
                    "no token is named {name:?}; list them with `toolgate tokens list`"
                )));
            }
            Ok(())
        })
        .await
    }

    /// Every token, active and revoked, by name.
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn tokens(&self) -> Result<Vec<Token>, StoreError> {
        self.run_in(Access::Read, |sql, org| {
            let statement =
                format!("SELECT {COLUMNS} FROM toolgate_tokens WHERE org = ?1 ORDER BY name");
            sql.query(&statement, params![org])?
                .into_iter()
                .map(Token::read)
                .collect()
        })
        .await
    }

    /// The active token with this [`Token::digest`].
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn token(&self, digest: Digest) -> Result<Option<Token>, StoreError> {
        self.run_in(Access::Read, move |sql, org| {
            let statement =
                format!("SELECT {COLUMNS} FROM toolgate_tokens WHERE org = ?1 AND digest = ?2 AND revoked_at IS NULL");
            sql.first(&statement, params![org, &digest.to_string()])?.map(Token::read).transpose()
        })
        .await
    }
}
