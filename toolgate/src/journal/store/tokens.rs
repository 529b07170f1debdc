//! The tokens that open `toolgate serve`. Only their digests are stored.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::admin::{old_tokens, take_old_token};
use super::sql::blocking;
use super::{Change, Settings, Store};
use crate::journal::{APPROVER_KEYS_VARIABLE, StoreError};
use crate::record::{Digest, Timestamp, fold_name};

const MAX_NAME: usize = 256;
const MAX_GROUPS: usize = 32;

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
    /// The groups of its holder, for a rule's `approvers`.
    pub groups: Vec<String>,
    /// The tenant that it is confined to.
    pub tenant: Option<Arc<str>>,
    /// When it was made.
    pub created_at: Timestamp,
    /// When it was revoked, if it is.
    pub revoked_at: Option<Timestamp>,
}

impl Role {
    pub(super) fn can_approve(self) -> bool {
        matches!(self, Self::Approver | Self::Admin)
    }
}

impl Token {
    /// A secret is this prefix, and so many random bytes in hex.
    pub(crate) const PREFIX: &str = "tg_";
    pub(crate) const BYTES: usize = 32;

    /// What the store knows a secret by. A secret is 256 random bits, so a fast hash is enough.
    pub fn digest(secret: &str) -> Digest {
        Digest::of(secret.trim().as_bytes())
    }
}

impl Store {
    /// Makes a token and returns its secret, which cannot be read again. A revoked token's name can be used anew.
    ///
    /// On a handle from [`Store::for_tenant`], the token is confined to that tenant.
    ///
    /// # Errors
    ///
    /// The name has an active token, in any letter case. It is empty, is longer than 256 characters or has a control
    /// character. This handle's key may not approve, or the store cannot be written.
    pub async fn add_token(&self, name: &str, role: Role) -> Result<String, StoreError> {
        self.add_token_in_groups(name, role, &[]).await
    }

    /// The same for someone who belongs to these groups.
    ///
    /// # Errors
    ///
    /// As for [`Store::add_token`], or there are more than 32 groups.
    pub async fn add_token_in_groups(
        &self,
        name: &str,
        role: Role,
        groups: &[&str],
    ) -> Result<String, StoreError> {
        let name = checked_name("a token", name)?;
        if groups.len() > MAX_GROUPS {
            return Err(StoreError::Refused(format!(
                "a token has at most {MAX_GROUPS} groups"
            )));
        }
        let groups = groups
            .iter()
            .map(|group| checked_name("a group", group))
            .collect::<Result<_, _>>()?;
        if let Some(tenant) = self.tenant() {
            checked_name("a tenant", tenant)?;
        }
        let secret = format!(
            "{}{}",
            Token::PREFIX,
            hex::encode(rand::random::<[u8; Token::BYTES]>())
        );
        let digest = Token::digest(&secret);
        let store = self.clone();
        self.change(move |_, settings| {
            store.check_new_token(settings, &name)?;
            let tenant = store.tenant.clone();
            Ok((
                vec![Change::TokenAdded {
                    name,
                    tenant,
                    role,
                    groups,
                    digest,
                }],
                secret,
            ))
        })
        .await
    }

    fn check_new_token(&self, settings: &Settings, name: &str) -> Result<(), StoreError> {
        // The key was made, if need be, before this transaction began.
        if !settings
            .approving
            .contains(self.signing_key()?.public_key())
        {
            return Err(StoreError::Forbidden(format!(
                "a token can approve calls, so only a key among {APPROVER_KEYS_VARIABLE} can make one"
            )));
        }
        if self
            .namesakes(settings, name)
            .any(|(_, token)| token.revoked_at.is_none())
        {
            return Err(StoreError::Refused(format!(
                "{name:?} has a token already; end it first with `toolgate tokens revoke`"
            )));
        }
        Ok(())
    }

    /// The approvers' and admins' tokens that a store of format version 1 had. Nobody signed those, so each works only
    /// after [`Store::adopt_token`].
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn unadopted_tokens(&self) -> Result<Vec<Token>, StoreError> {
        self.run_with_settings(|sql, store, _| {
            let tokens = old_tokens(sql, store.org())?
                .into_iter()
                .map(|(_, token)| token);
            Ok(tokens.filter(|token| store.can_see(token)).collect())
        })
        .await
    }

    /// Signs one of [`Store::unadopted_tokens`], so that its secret works again.
    ///
    /// # Errors
    ///
    /// None has this name, or as for [`Store::add_token`].
    pub async fn adopt_token(&self, name: &str) -> Result<(), StoreError> {
        self.check_unconfined("adopting a token")?;
        let name = name.trim().to_owned();
        let store = self.clone();
        blocking(move || {
            store.write_changes(|sql, settings| {
                let mut old = old_tokens(sql, store.org())?.into_iter();
                let Some((digest, token)) = old.find(|(_, token)| token.name == name) else {
                    return Err(StoreError::Refused(format!(
                        "no token named {name:?} waits to be adopted; `toolgate tokens list` names those that do"
                    )));
                };
                store.check_new_token(settings, &name)?;
                let mut changes = Vec::new();
                take_old_token(sql, store.org(), digest, &token, &mut changes)?;
                Ok((changes, ()))
            })
        })
        .await
    }

    /// Revokes a token. Revoking it again changes nothing. A tenant's needs a handle from [`Store::for_tenant`].
    ///
    /// # Errors
    ///
    /// No token has this name, there is no key to sign with, or the store cannot be written.
    pub async fn revoke_token(&self, name: &str) -> Result<(), StoreError> {
        let name = name.trim().to_owned();
        let store = self.clone();
        self.change(move |_, settings| {
            if store.namesakes(settings, &name).next().is_none() {
                return Err(StoreError::Refused(format!(
                    "no token is named {name:?}; list them with `toolgate tokens list`, and give --tenant for a tenant's"
                )));
            }
            let active = store.namesakes(settings, &name).filter(|(_, token)| token.revoked_at.is_none());
            let changes = active.map(|(digest, token)| Change::TokenRevoked {
                digest: *digest,
                name: token.name.clone(),
            });
            Ok((changes.collect(), ()))
        })
        .await
    }

    /// Every token, active and revoked, by tenant and name. A revoked one is left out once its name is used anew.
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn tokens(&self) -> Result<Vec<Token>, StoreError> {
        let settings = self.settings().await?;
        let mut tokens: Vec<_> = settings
            .tokens
            .values()
            .filter(|token| self.can_see(token))
            .collect();
        tokens.sort_by_key(|token| (token.revoked_at.is_none(), token.created_at));
        let by_name = tokens
            .into_iter()
            .map(|token| ((&token.tenant, &token.name), token));
        Ok(by_name
            .collect::<BTreeMap<_, _>>()
            .into_values()
            .cloned()
            .collect())
    }

    /// The active token with this [`Token::digest`].
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn token(&self, digest: Digest) -> Result<Option<Token>, StoreError> {
        let settings = self.settings().await?;
        let token = settings.tokens.get(&digest);
        Ok(token
            .filter(|token| token.revoked_at.is_none() && self.can_see(token))
            .cloned())
    }

    fn can_see(&self, token: &Token) -> bool {
        self.tenant.is_none() || self.tenant == token.tenant
    }

    /// The tokens of this person, in this handle's tenant or in none.
    fn namesakes<'a>(
        &'a self,
        settings: &'a Settings,
        name: &str,
    ) -> impl Iterator<Item = (&'a Digest, &'a Token)> {
        let name = fold_name(name);
        let is_theirs =
            move |token: &Token| token.tenant == self.tenant && fold_name(&token.name) == name;
        settings
            .tokens
            .iter()
            .filter(move |(_, token)| is_theirs(token))
    }
}

/// Such a character could make one person's name look like another's.
fn is_unseen(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{feff}')
}

pub(super) fn checked_name(of: &str, name: &str) -> Result<String, StoreError> {
    let name = name.trim();
    if !(1..=MAX_NAME).contains(&name.chars().count()) || name.contains(is_unseen) {
        return Err(StoreError::Refused(format!(
            "the name of {of} has 1 to {MAX_NAME} characters, and none that is invisible or a control character"
        )));
    }
    Ok(name.to_owned())
}
