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
    ///
    /// # Errors
    ///
    /// The store cannot be written.
    pub async fn pin_tools(
        &self,
        server: &str,
        listed: Vec<(String, Value)>,
    ) -> Result<Vec<PinnedTool>, StoreError> {
        let server = server.to_owned();
        self.run_in(Access::Write, move |sql, org| {
            sql.lock("pins")?;
            let mut pins = Vec::new();
            for (tool, definition) in listed {
                pins.push(pin(sql, org, &server, tool, definition)?);
            }
            Ok(pins)
        })
        .await
    }

    /// The tools whose definitions differ from their pins, oldest change first.
    pub async fn changed_tools(&self) -> Result<Vec<ChangedTool>, StoreError> {
        self.run_in(Access::Read, |sql, org| {
            let statement = "SELECT server, tool, pinned, changed, changed_at FROM toolgate_pins
                             WHERE org = ?1 AND changed IS NOT NULL ORDER BY changed_at, server, tool";
            sql.query(statement, params![org])?.into_iter().map(read_change).collect()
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
        let server = server.to_owned();
        let tool = tool.to_owned();
        let by = by.trim().to_owned();
        self.run_in(Access::Write, move |sql, org| {
            let refused = |problem: &str| {
                StoreError::Refused(format!("cannot accept the tool {tool:?} of {server:?}: {problem}"))
            };
            if by.is_empty() || by.len() > MAX_NAME {
                return Err(refused(&format!("say who accepts it, in up to {MAX_NAME} bytes")));
            }
            sql.lock("pins")?;
            let statement = "SELECT server, tool, pinned, changed, changed_at FROM toolgate_pins
                             WHERE org = ?1 AND server = ?2 AND tool = ?3 AND changed IS NOT NULL";
            let Some(row) = sql.first(statement, params![org, &server, &tool])? else {
                return Err(refused("no change to it waits; list those that do with `toolgate mcp changes`"));
            };
            let change = read_change(row)?;
            if change.digest != digest {
                return Err(refused("that is not its latest definition; read that with `toolgate mcp changes`"));
            }
            let now = sql.now()?;
            sql.execute(
                "UPDATE toolgate_pins
                 SET pinned = changed, pinned_at = ?1, accepted_by = ?2, changed = NULL, changed_at = NULL
                 WHERE org = ?3 AND server = ?4 AND tool = ?5",
                params![now, &by, org, &server, &tool],
            )?;
            Ok(change)
        })
        .await
    }
}

fn pin(
    sql: &mut dyn Sql,
    org: &str,
    server: &str,
    tool: String,
    mut listed: Value,
) -> Result<PinnedTool, StoreError> {
    // The order of keys must not change the text, nor so its digest.
    listed.sort_all_objects();
    let text = listed.to_string();
    let now = sql.now()?;
    let statement = "SELECT pinned, pinned_at, accepted_by, changed FROM toolgate_pins
                     WHERE org = ?1 AND server = ?2 AND tool = ?3";
    let Some(mut row) = sql.first(statement, params![org, server, &tool])? else {
        let statement = "INSERT INTO toolgate_pins (org, server, tool, pinned, pinned_at) VALUES (?1, ?2, ?3, ?4, ?5)";
        sql.execute(statement, params![org, server, &tool, &text, now])?;
        return Ok(PinnedTool {
            tool,
            definition: listed,
            pinned_at: now,
            accepted_by: None,
        });
    };
    let definition: Value = row.json()?;
    let pinned_at = row.time()?;
    let accepted_by = row.optional(Row::text)?;
    let stored_change = row.optional(Row::text)?;

    let changed = (definition != listed).then_some(text);
    if changed != stored_change {
        let statement = "UPDATE toolgate_pins SET changed = ?1, changed_at = ?2 WHERE org = ?3 AND server = ?4 AND tool = ?5";
        sql.execute(
            statement,
            params![changed.as_ref(), now, org, server, &tool],
        )?;
    }
    Ok(PinnedTool {
        tool,
        definition,
        pinned_at,
        accepted_by,
    })
}

fn read_change(mut row: Row) -> Result<ChangedTool, StoreError> {
    let server = row.text()?;
    let tool = row.text()?;
    let old = row.json()?;
    let new: Value = row.json()?;
    let digest = Digest::of(new.to_string().as_bytes());
    Ok(ChangedTool {
        server,
        tool,
        old,
        new,
        digest,
        changed_at: row.time()?,
    })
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
        assert_eq!(
            (&shown.old["description"], &shown.new["description"]),
            (&json!("one"), &json!("two"))
        );

        list(&store, "three").await;
        assert!(
            store
                .accept_tool("files", "read", shown.digest, "ann")
                .await
                .is_err()
        );
        let shown = store.changed_tools().await.unwrap().remove(0);
        assert!(
            store
                .accept_tool("files", "read", shown.digest, " ")
                .await
                .is_err()
        );
        store
            .accept_tool("files", "read", shown.digest, "ann")
            .await
            .unwrap();

        let pin = list(&store, "three").await;
        assert_eq!(
            (pin.definition, pin.accepted_by.as_deref()),
            (shown.new, Some("ann"))
        );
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
