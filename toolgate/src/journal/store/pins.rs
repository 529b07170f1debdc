//! The definitions that MCP servers' tools had when first seen, and the changes that wait for someone to accept them.

use serde::Serialize;
use serde_json::Value;

use super::{Change, Settings, Store};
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
        mut listed: Vec<(String, Value)>,
    ) -> Result<Vec<PinnedTool>, StoreError> {
        // The order of keys must not change a definition's text, nor so its digest.
        for (_, definition) in &mut listed {
            definition.sort_all_objects();
        }
        let mut settings = self.settings().await?;
        let changes = news(&settings, server, &listed);
        if !changes.is_empty() {
            self.check_unconfined("pinning a tool")?;
            self.change(|_, _| Ok((changes, ()))).await?;
            settings = self.settings().await?;
        }
        let pin_of = |(tool, _): (String, Value)| {
            let pin = settings.pins.get(&(server.to_owned(), tool));
            pin.map(|pin| pin.pinned.clone())
                .ok_or_else(|| StoreError::damaged("a tool's pin is gone"))
        };
        listed.into_iter().map(pin_of).collect()
    }

    /// The definition that a server's tool is held to, if it has one. A tenant sees none.
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn pinned_tool(
        &self,
        server: &str,
        tool: &str,
    ) -> Result<Option<PinnedTool>, StoreError> {
        let settings = self.settings().await?;
        let pin = settings.pins.get(&(server.to_owned(), tool.to_owned()));
        Ok(pin
            .filter(|_| self.tenant.is_none())
            .map(|pin| pin.pinned.clone()))
    }

    /// The tools whose definitions differ from their pins, oldest change first. A tenant has none to accept.
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn changed_tools(&self) -> Result<Vec<ChangedTool>, StoreError> {
        if self.tenant.is_some() {
            return Ok(Vec::new());
        }
        let settings = self.settings().await?;
        let mut changed: Vec<_> = settings
            .pins
            .keys()
            .filter_map(|key| change_of(&settings, key))
            .collect();
        changed.sort_by_key(|change| change.changed_at);
        Ok(changed)
    }

    /// Pins a tool's changed definition. `digest` names the one that `by` was shown, so that no later one slips in.
    pub async fn accept_tool(
        &self,
        server: &str,
        tool: &str,
        digest: Digest,
        by: &str,
    ) -> Result<ChangedTool, StoreError> {
        self.check_unconfined("accepting a tool")?;
        let key = (server.to_owned(), tool.to_owned());
        let by = by.trim().to_owned();
        self.named(&by)
            .change(move |_, settings| {
                let (server, tool) = &key;
                let refused = |problem: &str| {
                    StoreError::Refused(format!(
                        "cannot accept the tool {tool:?} of {server:?}: {problem}"
                    ))
                };
                if by.is_empty() || by.len() > MAX_NAME {
                    return Err(refused(&format!(
                        "say who accepts it, in up to {MAX_NAME} bytes"
                    )));
                }
                let Some(change) = change_of(settings, &key) else {
                    return Err(refused(
                        "no change to it waits; list those that do with `toolgate mcp changes`",
                    ));
                };
                if change.digest != digest {
                    return Err(refused(
                        "that is not its latest definition; read that with `toolgate mcp changes`",
                    ));
                }
                let pinned = Change::ToolPinned {
                    server: server.clone(),
                    tool: tool.clone(),
                    definition: change.new.clone(),
                    accepted_by: Some(by),
                };
                Ok((vec![pinned], change))
            })
            .await
    }
}

/// The definitions that are not what the server listed last.
fn news(settings: &Settings, server: &str, listed: &[(String, Value)]) -> Vec<Change> {
    let mut changes = Vec::new();
    for (tool, definition) in listed {
        let pin = settings.pins.get(&(server.to_owned(), tool.clone()));
        let last = pin.map(|pin| {
            pin.changed
                .as_ref()
                .map_or(&pin.pinned.definition, |(changed, _)| changed)
        });
        if last != Some(definition) {
            changes.push(Change::ToolListed {
                server: server.to_owned(),
                tool: tool.clone(),
                definition: definition.clone(),
            });
        }
    }
    changes
}

fn change_of(settings: &Settings, key: &(String, String)) -> Option<ChangedTool> {
    let pin = settings.pins.get(key)?;
    let (new, changed_at) = pin.changed.clone()?;
    Some(ChangedTool {
        server: key.0.clone(),
        tool: key.1.clone(),
        old: pin.pinned.definition.clone(),
        digest: Digest::of(new.to_string().as_bytes()),
        new,
        changed_at,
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
