//! The specs of the tools that runners have offered, for programs that do not link those tools.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Store;
use super::sql::{Access, params};
use crate::journal::StoreError;
use crate::record::Digest;
use crate::tool::{Definition, ToolSpec};

impl Store {
    /// The latest spec of each tool, by name.
    pub async fn tools(&self) -> Result<Vec<ToolSpec>, StoreError> {
        let latest: BTreeMap<_, _> = self
            .tool_versions()
            .await?
            .into_iter()
            .map(|(_, spec)| (spec.name.clone(), spec))
            .collect();
        Ok(latest.into_values().collect())
    }

    /// Every spec that a tool has had, with its digest, the most recently offered last. A decision names the
    /// spec that it was made under by that digest.
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn tool_versions(&self) -> Result<Vec<(Digest, ToolSpec)>, StoreError> {
        self.run_in(Access::Read, |sql, org| {
            let rows = sql.query(
                "SELECT digest, spec FROM toolgate_tools WHERE org = ?1 ORDER BY seen_at",
                params![org],
            )?;
            rows.into_iter()
                .map(|mut row| Ok((row.parsed()?, row.json()?)))
                .collect()
        })
        .await
    }

    pub(crate) async fn record_tools(&self, tools: Vec<Arc<Definition>>) -> Result<(), StoreError> {
        self.run_in(Access::WriteAhead, move |sql, org| {
            sql.lock("tools")?;
            let now = sql.now()?;
            for tool in &tools {
                let spec = serde_json::to_string(tool.spec()).map_err(StoreError::damaged)?;
                sql.execute(
                    "INSERT INTO toolgate_tools (org, name, digest, spec, seen_at) VALUES (?1, ?2, ?3, ?4, ?5)
                     ON CONFLICT (org, name, digest) DO UPDATE SET seen_at = ?5",
                    params![org, &tool.spec().name, &tool.digest().to_string(), &spec, now],
                )?;
            }
            Ok(())
        })
        .await
    }
}
