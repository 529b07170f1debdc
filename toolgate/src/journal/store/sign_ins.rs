//! Who is signed in to `toolgate serve` in a browser.
//!
//! A sign-in is a signed row, so that nobody without a key can make or edit one. Its end is an entry in the log of
//! changes, so that putting the row back does not revive it.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::sql::{Row, Sql, blocking, params};
use super::tokens::checked_name;
use super::{Change, Role, Settings, Store, Token};
use crate::journal::StoreError;
use crate::record::{Digest, KnownBy, Timestamp, fold_name};

/// A holder's oldest sign-in ends when they would have more.
const MAX_PER_HOLDER: usize = 32;
/// Every process keeps the log of changes in memory, so nobody may fill it by signing in and out.
const MAX_SIGN_OUTS: usize = 32;
/// As for the groups in an answer.
const MAX_GROUPS: usize = 256;
const MAX_GROUP_BYTES: usize = 16 << 10;

/// Someone whom an identity provider vouches for.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Person {
    /// What their answers are recorded under.
    pub name: String,
    /// What they may do.
    pub role: Role,
    /// Their groups, for a rule's `approvers`.
    pub groups: Vec<String>,
    /// The tenant that they are confined to.
    pub tenant: Option<Arc<str>>,
    /// What else the provider calls them, by which a run's actor may be known.
    pub aliases: Vec<String>,
    /// Tells the provider, and the settings by which its claims were read, from any others.
    pub provider: Digest,
}

impl Person {
    /// Someone with no groups, tenant or aliases.
    pub fn new(name: impl Into<String>, role: Role, provider: Digest) -> Self {
        Self {
            name: name.into(),
            role,
            groups: Vec::new(),
            tenant: None,
            aliases: Vec::new(),
            provider,
        }
    }

    fn check(&self) -> Result<(), StoreError> {
        checked_name("a person", &self.name)?;
        if let Some(tenant) = &self.tenant {
            checked_name("a tenant", tenant)?;
        }
        let bytes: usize = self.groups.iter().map(String::len).sum();
        if self.groups.len() > MAX_GROUPS || bytes > MAX_GROUP_BYTES {
            return Err(StoreError::Refused(format!(
                "a person has at most {MAX_GROUPS} groups, of {MAX_GROUP_BYTES} bytes in all; have the provider send fewer"
            )));
        }
        Ok(())
    }
}

/// On whose strength someone is signed in.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Bearer {
    /// The token with this [`Token::digest`], for as long as it is not revoked.
    Token(Digest),
    /// An identity provider's word.
    Person(Person),
}

/// A sign-in that is in force.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct SignIn {
    /// Its holder's name and rights, in the form that a token has them.
    pub rights: Token,
    /// What it rests on.
    pub bearer: Bearer,
}

/// What is signed, together with the digest of the secret.
#[derive(Serialize, Deserialize)]
struct Body {
    bearer: Bearer,
    began_at: Timestamp,
    expires_at: Timestamp,
    /// How many entries the log of changes had.
    log_entries: u64,
    /// A restored store has forgotten who signed out since its backup, so a restore ends every sign-in.
    generation: i64,
}

fn statement(org: &str, id: Digest, body: &str) -> Vec<u8> {
    let body = Digest::of(body.as_bytes());
    format!("toolgate-sign-in-1 {id} {body} {org}").into_bytes()
}

impl Store {
    /// Signs someone in for `ttl`, and returns the secret for their cookie. Only its digest is stored.
    ///
    /// # Errors
    ///
    /// A person's name, tenant, groups or sign-outs are past their limits, there is no key, or the store cannot be written.
    pub async fn sign_in(&self, bearer: Bearer, ttl: Duration) -> Result<String, StoreError> {
        self.check_unconfined("signing someone in")?;
        let holder = match &bearer {
            Bearer::Token(digest) => *digest,
            Bearer::Person(person) => {
                person.check()?;
                let tenant = person.tenant.as_deref().unwrap_or_default();
                Digest::of(tenant.as_bytes()).then(fold_name(&person.name).as_bytes())
            }
        };
        let holder = holder.to_string();
        let secret = hex::encode(rand::random::<[u8; 32]>());
        let id = Digest::of(secret.as_bytes());
        let store = self.clone();
        let key = blocking(move || {
            // Without marks, the entry that ends it could be cut off the log unnoticed.
            store.marks.create()?;
            store.signing_key()
        })
        .await?;
        let org = self.org.clone();
        self.change(move |sql, settings| {
            let now = sql.now()?;
            let body = Body {
                bearer,
                began_at: now,
                expires_at: now.plus(ttl),
                log_entries: settings.end().entries,
                generation: settings.generation,
            };
            let text = serde_json::to_string(&body).map_err(StoreError::damaged)?;
            let signed = key.sign(&statement(&org, id, &text));
            make_room(sql, settings, &org, &holder)?;
            sql.execute(
                "INSERT INTO toolgate_sign_ins (org, id, holder, expires_at, body, seal_key, seal)
                 VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)",
                params![
                    &*org,
                    &id.to_string(),
                    &holder,
                    body.expires_at,
                    &text,
                    &signed.key,
                    &signed.signature
                ],
            )?;
            Ok((Vec::new(), secret))
        })
        .await
    }

    /// The sign-in that has this secret, if it is in force.
    ///
    /// # Errors
    ///
    /// The store cannot be read, or this handle is confined to a tenant.
    pub async fn signed_in(&self, secret: &str) -> Result<Option<SignIn>, StoreError> {
        self.check_unconfined("looking a sign-in up")?;
        let id = Digest::of(secret.as_bytes());
        self.run_with_settings(move |sql, store, settings| {
            let statement =
                "SELECT body, seal_key, seal FROM toolgate_sign_ins WHERE org = ?1 AND id = ?2";
            let Some(row) = sql.first(statement, params![store.org(), &id.to_string()])? else {
                return Ok(None);
            };
            let Some(body) = store.verify_sign_in(settings, id, row)? else {
                return Ok(None);
            };
            let has_ended = body.expires_at <= sql.now()?
                || body.generation != settings.generation
                || settings.signed_out.contains(&id);
            Ok(if has_ended {
                None
            } else {
                in_force(settings, body)
            })
        })
        .await
    }

    fn verify_sign_in(
        &self,
        settings: &Settings,
        id: Digest,
        mut row: Row,
    ) -> Result<Option<Body>, StoreError> {
        let text = row.text()?;
        let key = row.text()?;
        let signature = row.text()?;
        let Ok(body) = serde_json::from_str::<Body>(&text) else {
            return Ok(None);
        };
        // This server signs answers on a visitor's word, so a key that may not approve must not make it a visitor.
        let mut keys = settings.approving.clone();
        keys.extend(
            self.keys()?
                .own
                .as_ref()
                .map(|own| own.current().public_key()),
        );
        let keys = keys.without(&settings.retired);
        let verified = keys.verify(
            &statement(self.org(), id, &text),
            &key,
            &signature,
            body.began_at,
        );
        Ok(verified.is_ok().then_some(body))
    }

    /// Ends the sign-in that has this secret, if it is in force.
    ///
    /// # Errors
    ///
    /// There is no key, or the store cannot be written.
    pub async fn sign_out(&self, secret: &str) -> Result<(), StoreError> {
        let Some(SignIn { rights, bearer }) = self.signed_in(secret).await? else {
            return Ok(());
        };
        let known_by = match bearer {
            Bearer::Token(_) => KnownBy::Token,
            Bearer::Person(_) => KnownBy::SingleSignOn,
        };
        let id = Digest::of(secret.as_bytes());
        let store = self.acting_as(rights.name, known_by);
        store
            .change(move |_, settings| {
                // Of several requests at once, one writes the entry.
                let change = (!settings.signed_out.contains(&id)).then_some(Change::SignedOut(id));
                Ok((Vec::from_iter(change), ()))
            })
            .await
    }

    /// Deletes the rows of the people within this handle's reach whose record `is_erased`. That ends their sign-ins.
    pub(super) fn erase_sign_ins(
        &self,
        sql: &mut dyn Sql,
        is_erased: impl Fn(&str) -> bool,
    ) -> Result<(), StoreError> {
        for mut row in sql.query(
            "SELECT id, body FROM toolgate_sign_ins WHERE org = ?1",
            params![self.org()],
        )? {
            let id = row.text()?;
            let text = row.text()?;
            let Ok(Body {
                bearer: Bearer::Person(person),
                ..
            }) = serde_json::from_str(&text)
            else {
                continue;
            };
            if (self.tenant.is_none() || self.tenant == person.tenant) && is_erased(&text) {
                let statement = "DELETE FROM toolgate_sign_ins WHERE org = ?1 AND id = ?2";
                sql.execute(statement, params![self.org(), &id])?;
            }
        }
        Ok(())
    }

    /// Ends every sign-in of the person with this name, in this handle's tenant or in none. They can sign in again.
    ///
    /// # Errors
    ///
    /// The name is empty or too long, there is no key, or the store cannot be written.
    pub async fn sign_out_everywhere(&self, name: &str) -> Result<(), StoreError> {
        let change = Change::SignedOutEverywhere {
            name: checked_name("a person", name)?,
            tenant: self.tenant.clone(),
        };
        self.change(move |_, _| Ok((vec![change], ()))).await
    }
}

fn in_force(settings: &Settings, body: Body) -> Option<SignIn> {
    let rights = match &body.bearer {
        Bearer::Token(digest) => settings.tokens.get(digest)?.clone(),
        Bearer::Person(person) => Token {
            name: person.name.trim().to_owned(),
            role: person.role,
            groups: person.groups.clone(),
            tenant: person.tenant.clone(),
            created_at: body.began_at,
            revoked_at: None,
        },
    };
    let person = (rights.tenant.clone(), fold_name(&rights.name));
    let ended_at = settings.signed_out_everywhere.get(&person);
    if rights.revoked_at.is_some() || ended_at.is_some_and(|seq| *seq >= body.log_entries) {
        return None;
    }
    Some(SignIn {
        rights,
        bearer: body.bearer,
    })
}

/// Removes the rows that have expired, and those that keep this holder from having one more.
fn make_room(
    sql: &mut dyn Sql,
    settings: &Settings,
    org: &str,
    holder: &str,
) -> Result<(), StoreError> {
    let now = sql.now()?;
    let statement = "DELETE FROM toolgate_sign_ins WHERE org = ?1 AND expires_at <= ?2";
    sql.execute(statement, params![org, now])?;
    let statement =
        "SELECT id FROM toolgate_sign_ins WHERE org = ?1 AND holder = ?2 ORDER BY expires_at DESC";
    let rows = sql.query(statement, params![org, holder])?;
    let newest_first: Vec<Digest> = rows
        .into_iter()
        .map(|mut row| row.parsed())
        .collect::<Result<_, _>>()?;
    let (ended, open): (Vec<_>, Vec<_>) = newest_first
        .into_iter()
        .partition(|id| settings.signed_out.contains(id));
    if ended.len() >= MAX_SIGN_OUTS {
        return Err(StoreError::Refused(format!(
            "you have signed out {MAX_SIGN_OUTS} times of late, which is the limit; wait until the first of those sign-ins would have expired"
        )));
    }
    for id in open.iter().skip(MAX_PER_HOLDER - 1) {
        let statement = "DELETE FROM toolgate_sign_ins WHERE org = ?1 AND id = ?2";
        sql.execute(statement, params![org, &id.to_string()])?;
    }
    Ok(())
}
