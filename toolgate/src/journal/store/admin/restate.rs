//! Settings as the changes that would make them: for those of format version 1, and for a key that is retired.

use super::settings::{Pin, Settings};
use super::{Change, Dated};
use crate::journal::store::sql::{Row, Sql, params};
use crate::journal::store::tools::spec_digest;
use crate::journal::{EndpointEntry, PinnedTool, StoreError, Token};
use crate::record::{Digest, Timestamp};

/// Tables that only format version 1 wrote to, and that are emptied at once.
const OLD_TABLES: [&str; 3] = ["toolgate_endpoints", "toolgate_pins", "toolgate_upgraded"];

impl Settings {
    /// The changes that keep all this in force once no entry so far counts, but for those that only narrow.
    pub(crate) fn restate(&self, now: Timestamp) -> Vec<Dated> {
        let mut changes = Vec::new();
        changes.extend(
            self.retired
                .iter()
                .map(|key| (now, Change::KeyRetired(*key))),
        );
        if self.generation > 0 {
            changes.push((
                now,
                Change::Restored {
                    generation: self.generation,
                },
            ));
        }
        for entry in self.endpoints.values() {
            restate_endpoint(entry, &mut changes);
        }
        // A revocation counts whoever signed it, so a removal that came after one needs signing again.
        for endpoint in self.removed_endpoints.values() {
            changes.push((now, Change::EndpointRemoved(endpoint.clone())));
        }
        for (digest, token) in &self.tokens {
            restate_token(*digest, token, &mut changes);
        }
        for (name, versions) in &self.tools {
            let mut versions: Vec<_> = versions.iter().collect();
            versions.sort_by_key(|(_, seq)| **seq);
            for (digest, _) in versions {
                changes.push((
                    now,
                    Change::ToolRecorded {
                        name: name.clone(),
                        digest: *digest,
                    },
                ));
            }
        }
        for ((server, _), pin) in &self.pins {
            restate_pin(server, pin, &mut changes);
        }
        changes.extend(
            self.accepted_policies
                .iter()
                .map(|digest| (now, Change::PolicyAccepted { digest: *digest })),
        );
        for (file, digest) in &self.policy_files {
            let in_force = Change::PolicyInForce {
                file: file.clone(),
                digest: *digest,
            };
            changes.push((now, in_force));
        }
        // A halt counts whoever signed it, so those that have ended need their end signed again.
        changes.extend(
            self.lifted
                .iter()
                .map(|scope| (now, Change::HaltLifted(scope.clone()))),
        );
        changes
    }
}

fn restate_endpoint(entry: &EndpointEntry, changes: &mut Vec<Dated>) {
    let endpoint = || entry.endpoint.clone();
    match entry.revoked_at {
        None if entry.is_only_declared => {
            changes.push((entry.added_at, Change::EndpointDeclared(endpoint())));
        }
        None => changes.push((entry.added_at, Change::EndpointAdded(endpoint()))),
        Some(revoked_at) => {
            changes.push((entry.added_at, Change::EndpointDeclared(endpoint())));
            changes.push((revoked_at, Change::EndpointRevoked(endpoint())));
        }
    }
}

fn restate_token(digest: Digest, token: &Token, changes: &mut Vec<Dated>) {
    let added = Change::TokenAdded {
        name: token.name.clone(),
        tenant: token.tenant.clone(),
        role: token.role,
        groups: token.groups.clone(),
        digest,
    };
    changes.push((token.created_at, added));
    if let Some(revoked_at) = token.revoked_at {
        let name = token.name.clone();
        changes.push((revoked_at, Change::TokenRevoked { digest, name }));
    }
}

fn restate_pin(server: &str, Pin { pinned, changed }: &Pin, changes: &mut Vec<Dated>) {
    let pin = Change::ToolPinned {
        server: server.to_owned(),
        tool: pinned.tool.clone(),
        definition: pinned.definition.clone(),
        accepted_by: pinned.accepted_by.clone(),
    };
    changes.push((pinned.pinned_at, pin));
    if let Some((definition, since)) = changed {
        let listed = Change::ToolListed {
            server: server.to_owned(),
            tool: pinned.tool.clone(),
            definition: definition.clone(),
        };
        changes.push((*since, listed));
    }
}

/// Whether the organisation has settings of format version 1 that are not in its log yet.
pub(super) fn has_version_1(sql: &mut dyn Sql, org: &str) -> Result<bool, StoreError> {
    Ok(sql
        .first(
            "SELECT 1 FROM toolgate_upgraded WHERE org = ?1",
            params![org],
        )?
        .is_some())
}

/// The tokens that format version 1 stored, and that are not in the log yet.
pub(in crate::journal::store) fn old_tokens(
    sql: &mut dyn Sql,
    org: &str,
) -> Result<Vec<(Digest, Token)>, StoreError> {
    let statement = "SELECT digest, name, role, created_at, revoked_at FROM toolgate_tokens WHERE org = ?1 ORDER BY name";
    let read = |mut row: Row| {
        let digest = row.parsed()?;
        let token = Token {
            name: row.text()?,
            role: row.parsed()?,
            groups: Vec::new(),
            tenant: None,
            created_at: row.time()?,
            revoked_at: row.optional(Row::time)?,
        };
        Ok((digest, token))
    };
    sql.query(statement, params![org])?
        .into_iter()
        .map(read)
        .collect()
}

/// Takes one of those out of its table, and adds the changes that stand for it.
pub(in crate::journal::store) fn take_old_token(
    sql: &mut dyn Sql,
    org: &str,
    digest: Digest,
    token: &Token,
    changes: &mut Vec<Dated>,
) -> Result<(), StoreError> {
    restate_token(digest, token, changes);
    let statement = "DELETE FROM toolgate_tokens WHERE org = ?1 AND name = ?2";
    sql.execute(statement, params![org, &token.name])?;
    Ok(())
}

/// Takes those settings out of their tables. Nobody signed them, so they are taken on trust, this once.
pub(super) fn take_version_1(sql: &mut dyn Sql, org: &str) -> Result<Vec<Dated>, StoreError> {
    let mut changes = Vec::new();
    // A webhook's entry may be there in two spellings. The revoked one comes last, so that it stands.
    let statement = "SELECT entry, added_at, revoked_at FROM toolgate_endpoints WHERE org = ?1
                     ORDER BY COALESCE(revoked_at, 0)";
    for mut row in sql.query(statement, params![org])? {
        let entry = EndpointEntry {
            endpoint: row.parsed()?,
            added_at: row.time()?,
            revoked_at: row.optional(Row::time)?,
            is_only_declared: false,
        };
        restate_endpoint(&entry, &mut changes);
    }

    // A store's writer can pose as version 1 to a machine that has no marks. So a token that approves needs a person.
    for (digest, token) in old_tokens(sql, org)? {
        if !token.role.can_approve() || token.revoked_at.is_some() {
            take_old_token(sql, org, digest, &token, &mut changes)?;
        }
    }

    let statement =
        "SELECT name, spec, seen_at, digest FROM toolgate_tools WHERE org = ?1 ORDER BY seen_at";
    for mut row in sql.query(statement, params![org])? {
        let name = row.text()?;
        let digest = spec_digest(row.json()?);
        let seen_at = row.time()?;
        if digest == row.parsed()? {
            changes.push((seen_at, Change::ToolRecorded { name, digest }));
        }
    }

    let statement = "SELECT server, tool, pinned, pinned_at, accepted_by, changed, changed_at FROM toolgate_pins WHERE org = ?1";
    for mut row in sql.query(statement, params![org])? {
        let server = row.text()?;
        let pinned = PinnedTool {
            tool: row.text()?,
            definition: row.json()?,
            pinned_at: row.time()?,
            accepted_by: row.optional(Row::text)?,
        };
        let changed = row.optional(Row::json)?.zip(row.optional(Row::time)?);
        restate_pin(&server, &Pin { pinned, changed }, &mut changes);
    }

    let statement = "SELECT id, updated_at FROM toolgate_runs
                     WHERE org = ?1 AND cancelled_by IS NOT NULL AND status NOT IN ('finished', 'failed', 'cancelled')";
    for mut row in sql.query(statement, params![org])? {
        let run = row.parsed()?;
        changes.push((row.time()?, Change::RunCancelled(run)));
    }

    for table in OLD_TABLES {
        sql.execute(&format!("DELETE FROM {table} WHERE org = ?1"), params![org])?;
    }
    Ok(changes)
}
