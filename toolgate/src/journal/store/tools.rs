//! The specs of the tools that runners have offered, for programs that do not link those tools.
//!
//! The log of changes has each one's digest. The table has its text, which counts only if it has that digest.

use std::sync::Arc;

use serde_json::Value;

use super::sql::{Sql, params};
use super::{Change, Store};
use crate::journal::StoreError;
use crate::record::Digest;
use crate::tool::{Definition, ToolSpec};

/// The digest of the definition with this stored spec.
pub(crate) fn spec_digest(mut spec: Value) -> Digest {
    spec.sort_all_objects();
    Digest::of(spec.to_string().as_bytes())
}

/// The spec with this digest, if the store has it unchanged.
pub(crate) fn read_spec(
    sql: &mut dyn Sql,
    org: &str,
    name: &str,
    digest: Digest,
) -> Result<Option<ToolSpec>, StoreError> {
    let statement = "SELECT spec FROM toolgate_tools WHERE org = ?1 AND name = ?2 AND digest = ?3";
    let row = sql.first(statement, params![org, name, &digest.to_string()])?;
    let spec = row.and_then(|mut row| row.json::<Value>().ok());
    let spec = spec.filter(|spec| spec_digest(spec.clone()) == digest);
    Ok(spec.and_then(|spec| serde_json::from_value(spec).ok()))
}

/// A tool whose spec is gone must not pass for one that nobody has labelled, or for one with fewer side effects.
fn require_spec(
    sql: &mut dyn Sql,
    org: &str,
    name: &str,
    digest: Digest,
) -> Result<ToolSpec, StoreError> {
    read_spec(sql, org, name, digest)?.ok_or_else(|| {
        StoreError::damaged(format_args!(
            "the recorded spec of the tool {name} was changed or removed"
        ))
    })
}

impl Store {
    /// The latest spec of each tool, by name.
    ///
    /// # Errors
    ///
    /// The store cannot be read, or a spec in it was changed.
    pub async fn tools(&self) -> Result<Vec<ToolSpec>, StoreError> {
        self.tools_where(|_| true).await
    }

    /// The same for the tools whose names are wanted.
    pub(crate) async fn tools_where(
        &self,
        is_wanted: impl Fn(&str) -> bool + Send + 'static,
    ) -> Result<Vec<ToolSpec>, StoreError> {
        self.run_with_settings(move |sql, store, settings| {
            let mut specs = Vec::new();
            for name in settings.tools.keys().filter(|name| is_wanted(name)) {
                if let Some(digest) = settings.latest_tool(name) {
                    specs.push(require_spec(sql, store.org(), name, digest)?);
                }
            }
            Ok(specs)
        })
        .await
    }

    /// Every spec that a tool has had, with its digest, the most recently offered last. A decision names the
    /// spec that it was made under by that digest. One that was changed in the store is left out.
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn tool_versions(&self) -> Result<Vec<(Digest, ToolSpec)>, StoreError> {
        self.run_with_settings(|sql, store, settings| {
            let mut versions = Vec::new();
            for (name, digests) in &settings.tools {
                for (digest, seq) in digests {
                    let spec = read_spec(sql, store.org(), name, *digest)?;
                    versions.extend(spec.map(|spec| (*seq, *digest, spec)));
                }
            }
            versions.sort_by_key(|(seq, ..)| *seq);
            Ok(versions
                .into_iter()
                .map(|(_, digest, spec)| (digest, spec))
                .collect())
        })
        .await
    }

    pub(crate) async fn record_tools(&self, tools: Vec<Arc<Definition>>) -> Result<(), StoreError> {
        let unrecorded = self.run_with_settings(|sql, store, settings| {
            let mut unrecorded = Vec::new();
            for tool in tools {
                let is_latest = settings.latest_tool(tool.name()) == Some(tool.digest());
                if !is_latest || read_spec(sql, store.org(), tool.name(), tool.digest())?.is_none()
                {
                    unrecorded.push(tool);
                }
            }
            Ok(unrecorded)
        });
        let unrecorded = unrecorded.await?;
        if unrecorded.is_empty() {
            return Ok(());
        }
        let org = self.org.clone();
        self.change(move |sql, settings| {
            let now = sql.now()?;
            let mut changes = Vec::new();
            for tool in &unrecorded {
                let name = tool.name().to_string();
                let digest = tool.digest();
                let spec = serde_json::to_string(tool.spec()).map_err(StoreError::damaged)?;
                sql.execute(
                    "INSERT INTO toolgate_tools (org, name, digest, spec, seen_at) VALUES (?1, ?2, ?3, ?4, ?5)
                     ON CONFLICT (org, name, digest) DO UPDATE SET spec = ?4, seen_at = ?5",
                    params![&*org, &name, &digest.to_string(), &spec, now],
                )?;
                if settings.latest_tool(&name) != Some(digest) {
                    changes.push(Change::ToolRecorded { name, digest });
                }
            }
            Ok((changes, ()))
        })
        .await
    }
}
