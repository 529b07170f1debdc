//! The definitions that MCP servers' tools had when first seen, and the changes that wait for someone to accept them.

use serde::Serialize;
use serde_json::Value;

use super::Store;
use super::sql::{Access, Row, Sql, params};
use crate::journal::StoreError;
use crate::record::{Digest, Timestamp};

const MAX_NAME: usize = 256;

/// The definition that a tool is held to.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct PinnedTool {
    /// The tool's name on its server.
    pub tool: String,
    /// The definition, as the server listed it.
    pub definition: Value,
    /// When it was first seen, or accepted.
    pub pinned_at: Timestamp,
    /// Who accepted it, unless it is the first that was seen.
    pub accepted_by: Option<String>,
}

/// A tool whose server now defines it differently. Its calls are deferred.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ChangedTool {
    /// The server's name.
    pub server: String,
    /// The tool's name on that server.
    pub tool: String,
    /// The pinned definition.
    pub old: Value,
    /// The definition that the server listed last.
    pub new: Value,
    /// The digest of `new`, which [`Store::accept_tool`] takes.
    pub digest: Digest,
    /// When `new` was first seen.
    pub changed_at: Timestamp,
}

impl Store {
    /// Takes in the names and definitions that a server lists, and returns the pin of each, in the same order.
    ///
    /// A new tool is pinned as it is. One that differs from its pin joins [`Store::changed_tools`].
    #[doc(hidden)]
    pub async fn pin_tools(&self, server: &str, listed: Vec<(String, Value)>) -> Result<Vec<PinnedTool>, StoreError> {
        let server = server.to_owned();
        self.run_in(Access::Write, move |sql, org| {
            sql.lock("pins")?;
            listed.into_iter().map(|(tool, definition)| pin(sql, org, &server, tool, definition)).collect()
        })
        .await
    }

    /// The tools whose definitions differ from their pins, oldest change first.
    pub async fn changed_tools(&self) -> Result<Vec<ChangedTool>, StoreError> {
        self.run_in(Access::Read, |sql, org| {
            let statement = "SELECT server, tool, pinned, changed, changed_at FROM toolgate_pins
                             WHERE org = ?1 AND changed IS NOT NULL ORDER BY changed_at, server, tool";
            sql.query(statement, params![org])?.into_iter().map(change).collect()
        })
        .await
    }

    /// Pins a tool's changed definition. `digest` names the one that `by` was shown, so that no later one slips in.
    pub async fn accept_tool(
        &self,
        server: &str,
        tool: &str,
        digest: Digest,
        by: &str,
    ) -> Result<ChangedTool, StoreError> {
        let (server, tool, by) = (server.to_owned(), tool.to_owned(), by.trim().to_owned());
        self.run_in(Access::Write, move |sql, org| {
            sql.lock("pins")?;
            let statement = "SELECT server, tool, pinned, changed, changed_at FROM toolgate_pins
                             WHERE org = ?1 AND server = ?2 AND tool = ?3 AND changed IS NOT NULL";
            let problem = match sql.first(statement, params![org, &server, &tool])?.map(change).transpose()? {
                _ if by.is_empty() || by.len() > MAX_NAME => format!("say who accepts it, in up to {MAX_NAME} bytes"),
                None => "no change to it waits; list those that do with `toolgate mcp changes`".into(),
                Some(change) if change.digest != digest => {
                    "that is not its latest definition; read that with `toolgate mcp changes`".into()
                }
                Some(change) => {
                    let statement = "UPDATE toolgate_pins
                                     SET pinned = changed, pinned_at = ?1, accepted_by = ?2, changed = NULL, changed_at = NULL
                                     WHERE org = ?3 AND server = ?4 AND tool = ?5";
                    let now = sql.now()?;
                    return sql.execute(statement, params![now, &by, org, &server, &tool]).map(|_| change);
                }
            };
            Err(StoreError::Refused(format!("cannot accept the tool {tool:?} of {server:?}: {problem}")))
        })
        .await
    }
}

fn pin(sql: &mut dyn Sql, org: &str, server: &str, tool: String, mut listed: Value) -> Result<PinnedTool, StoreError> {
    listed.sort_all_objects();
    let (text, now) = (listed.to_string(), sql.now()?);
    let statement = "SELECT pinned, pinned_at, accepted_by, changed FROM toolgate_pins
                     WHERE org = ?1 AND server = ?2 AND tool = ?3";
    let Some(mut row) = sql.first(statement, params![org, server, &tool])? else {
        let statement = "INSERT INTO toolgate_pins (org, server, tool, pinned, pinned_at) VALUES (?1, ?2, ?3, ?4, ?5)";
        sql.execute(statement, params![org, server, &tool, &text, now])?;
        return Ok(PinnedTool { tool, definition: listed, pinned_at: now, accepted_by: None });
    };
    let (definition, pinned_at, accepted_by) = (row.json()?, row.time()?, row.optional(Row::text)?);
    let changed = (definition != listed).then_some(text);
    if changed != row.optional(Row::text)? {
        let statement =
            "UPDATE toolgate_pins SET changed = ?1, changed_at = ?2 WHERE org = ?3 AND server = ?4 AND tool = ?5";
        sql.execute(statement, params![changed.as_ref(), now, org, server, &tool])?;
    }
    Ok(PinnedTool { tool, definition, pinned_at, accepted_by })
}

fn change(mut row: Row) -> Result<ChangedTool, StoreError> {
    let (server, tool, old, new) = (row.text()?, row.text()?, row.json()?, row.json::<Value>()?);
    let digest = Digest::of(new.to_string().as_bytes());
    Ok(ChangedTool { server, tool, old, new, digest, changed_at: row.time()? })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    async fn list(store: &Store, description: &str) -> PinnedTool {
        let listed = vec![("read".into(), json!({"description": description}))];
        store.pin_tools("files", listed).await.unwrap().remove(0)
    }

    #[tokio::test]
    async fn only_the_change_that_was_shown_is_accepted() {
        let store = Store::memory().unwrap();
        list(&store, "one").await;
        assert_eq!(list(&store, "two").await.definition["description"], "one");
        let shown = store.changed_tools().await.unwrap().remove(0);
        assert_eq!((&shown.old["description"], &shown.new["description"]), (&json!("one"), &json!("two")));

        list(&store, "three").await;
        assert!(store.accept_tool("files", "read", shown.digest, "ann").await.is_err());
        let shown = store.changed_tools().await.unwrap().remove(0);
        assert!(store.accept_tool("files", "read", shown.digest, " ").await.is_err());
        store.accept_tool("files", "read", shown.digest, "ann").await.unwrap();

        let pin = list(&store, "three").await;
        assert_eq!((pin.definition, pin.accepted_by.as_deref()), (shown.new, Some("ann")));
        assert_eq!(store.changed_tools().await.unwrap(), []);
    }

    #[tokio::test]
    async fn a_change_that_is_undone_waits_no_longer() {
        let store = Store::memory().unwrap();
        for description in ["one", "two", "one"] {
            list(&store, description).await;
        }
        assert_eq!(store.changed_tools().await.unwrap(), []);
    }
}
