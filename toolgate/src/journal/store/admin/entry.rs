//! One row of the log: how it is chained, signed and read back.
//!
//! Every row is signed, since processes with different keys add to one log. The head after a row covers its signature
//! too, or a row could be switched off by naming a key that nobody trusts.

use serde::{Deserialize, Serialize};

use super::{Author, Change};
use crate::journal::seal::SignatureError;
use crate::journal::store::sql::{Row, Sql, params};
use crate::journal::{PublicKey, SigningKey, StoreError, TrustedKeys, random_salt};
use crate::record::{Digest, Timestamp};

const PAGE: u32 = 256;

/// What is hashed.
#[derive(Serialize, Deserialize)]
pub(super) struct Body {
    pub(super) at: Timestamp,
    /// The digest of the author's column, which can then be erased.
    author: Digest,
    pub(super) change: Change,
}

#[derive(Serialize)]
struct SaltedAuthor<'a> {
    #[serde(flatten)]
    author: &'a Author,
    salt: String,
}

/// A row of `toolgate_changes`. Nothing in it is to be believed until it has verified.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct StoredChange {
    pub(crate) seq: u64,
    pub(crate) body: String,
    pub(crate) author: Option<String>,
    pub(crate) key: String,
    pub(crate) signature: String,
}

/// The end of a log.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct LogEnd {
    pub(crate) entries: u64,
    pub(crate) head: Digest,
}

impl LogEnd {
    pub(crate) fn then(self, row: &StoredChange) -> Self {
        let parts = [&row.body, &row.key, &row.signature];
        Self {
            entries: self.entries.saturating_add(1),
            head: parts
                .iter()
                .fold(self.head, |head, part| head.then(part.as_bytes())),
        }
    }

    /// What the row that follows signs, if it has this body.
    fn statement(self, org: &str, body: &str) -> Vec<u8> {
        let digest = self.head.then(body.as_bytes());
        format!("toolgate-change-1 {} {digest} {org}", self.entries).into_bytes()
    }
}

impl StoredChange {
    /// The row that follows `end`, which is moved on.
    pub(super) fn sign(
        org: &str,
        end: &mut LogEnd,
        key: &SigningKey,
        author: &Author,
        at: Timestamp,
        change: Change,
    ) -> Result<Self, StoreError> {
        let salt = random_salt();
        let author =
            serde_json::to_string(&SaltedAuthor { author, salt }).map_err(StoreError::damaged)?;
        let body = Body {
            at,
            author: Digest::of(author.as_bytes()),
            change,
        };
        let body = serde_json::to_string(&body).map_err(StoreError::damaged)?;
        let signed = key.sign(&end.statement(org, &body));
        let row = Self {
            seq: end.entries,
            body,
            author: Some(author),
            key: signed.key,
            signature: signed.signature,
        };
        *end = end.then(&row);
        Ok(row)
    }

    pub(crate) fn insert(&self, sql: &mut dyn Sql, org: &str) -> Result<(), StoreError> {
        sql.execute(
            "INSERT INTO toolgate_changes (org, seq, body, author, seal_key, seal) VALUES (?1, ?2, ?3, ?4, ?5, ?6)",
            params![org, self.seq, &self.body, self.author.as_ref(), &self.key, &self.signature],
        )?;
        Ok(())
    }

    /// Visits the rows from position `from` on, in order and a page at a time.
    pub(crate) fn for_each(
        sql: &mut dyn Sql,
        org: &str,
        mut from: u64,
        mut visit: impl FnMut(Self) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        loop {
            let statement = "SELECT seq, body, author, seal_key, seal FROM toolgate_changes
                             WHERE org = ?1 AND seq >= ?2 ORDER BY seq LIMIT ?3";
            let rows = sql.query(statement, params![org, from, PAGE])?;
            let is_last_page = rows.len() < PAGE as usize;
            for row in rows {
                let row = Self::read(row)?;
                from = row.seq + 1;
                visit(row)?;
            }
            if is_last_page {
                return Ok(());
            }
        }
    }

    fn read(mut row: Row) -> Result<Self, StoreError> {
        Ok(Self {
            seq: row.int()?,
            body: row.text()?,
            author: row.optional(Row::text)?,
            key: row.text()?,
            signature: row.text()?,
        })
    }

    /// What it says, whether or not it verifies.
    pub(crate) fn change(&self) -> Option<Change> {
        Some(self.parse()?.change)
    }

    pub(super) fn parse(&self) -> Option<Body> {
        serde_json::from_str(&self.body).ok()
    }

    /// Who made it, unless that was erased or changed.
    pub(super) fn author(&self, body: &Body) -> Option<Author> {
        let text = self.author.as_ref()?;
        if Digest::of(text.as_bytes()) != body.author {
            return None;
        }
        serde_json::from_str(text).ok()
    }

    /// Checks that one of `keys` signed it as the row that follows `end`.
    pub(super) fn verify(
        &self,
        org: &str,
        end: LogEnd,
        at: Timestamp,
        keys: &TrustedKeys,
    ) -> Result<PublicKey, SignatureError> {
        keys.verify(
            &end.statement(org, &self.body),
            &self.key,
            &self.signature,
            at,
        )
    }
}
