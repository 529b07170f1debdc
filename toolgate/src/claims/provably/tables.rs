//! The tables that the backend reads, in its own layout.

use std::sync::Arc;

use uuid::Uuid;

use super::ProvablyError;
use crate::journal::sql::{Access, Database, Row, Sql, blocking, params};
use crate::journal::{EndpointEntry, Postgres, PostgresUrl, StoreError};
use crate::record::{Endpoint, Timestamp};

pub(super) const INTERCEPTS: &str = "intercepts";

const CREATE: &str = "
    CREATE TABLE intercepts (
        id UUID PRIMARY KEY DEFAULT gen_random_uuid(),
        agent_id VARCHAR(255) NOT NULL,
        action_name VARCHAR(255) NOT NULL,
        source_url TEXT NOT NULL,
        request_payload TEXT NOT NULL DEFAULT '{}',
        raw_response TEXT NOT NULL,
        response_hash VARCHAR(64) NOT NULL,
        call_ref UUID,
        created_at TIMESTAMP NOT NULL DEFAULT NOW()
    )";
const INDEX: &str = "CREATE INDEX ix_intercepts_agent_action ON intercepts (agent_id, action_name)";

/// The first thing that a role may do, itself or through a role that it can become, beyond reading.
const EXCESS_PRIVILEGE: &str = r"
    WITH roles AS (SELECT * FROM pg_roles WHERE pg_has_role(?1, oid, 'MEMBER')),
         tables AS (SELECT c.oid, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND nspname !~ '^(pg_|information_schema$)')
    SELECT 'administer the server or read all of it' FROM roles
    WHERE rolsuper OR rolcreaterole OR rolcreatedb OR rolreplication OR rolname ~ '^pg_.*_server_|^pg_.*_all_data'
    UNION ALL
    SELECT 'write to ' || relname FROM roles, tables
    WHERE has_table_privilege(roles.oid, tables.oid, 'DELETE, TRUNCATE, TRIGGER')
       OR has_any_column_privilege(roles.oid, tables.oid, 'INSERT, UPDATE')
    UNION ALL
    SELECT 'read ' || relname FROM roles, tables
    WHERE relname LIKE 'toolgate\_%' AND has_any_column_privilege(roles.oid, tables.oid, 'SELECT')
    LIMIT 1";

/// One row of `intercepts`.
#[derive(Debug, Clone)]
pub(super) struct InterceptRow {
    /// Also its id. It follows from the evidence's place in its run, so the same evidence has one row.
    pub(super) call_ref: Uuid,
    pub(super) agent_id: Arc<str>,
    pub(super) action_name: Arc<str>,
    pub(super) source_url: String,
    pub(super) request_payload: String,
    pub(super) raw_response: String,
    pub(super) response_hash: String,
}

#[derive(Clone)]
pub(super) struct Tables {
    pub(super) url: PostgresUrl,
    pub(super) database: Arc<dyn Database>,
}

impl Tables {
    pub(super) fn new(url: PostgresUrl) -> Result<Self, StoreError> {
        Ok(Self {
            database: Arc::new(Postgres::new(&url)?),
            url,
        })
    }

    async fn run<T: Send + 'static>(
        &self,
        access: Access,
        work: impl FnOnce(&mut dyn Sql) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, ProvablyError> {
        let database = self.database.clone();
        blocking(move || database.run(access, None, work))
            .await
            .map_err(|error| match error {
                StoreError::Refused(problem) => ProvablyError::Setup(problem),
                other => other.into(),
            })
    }

    /// Creates the table and lets `reader` read it, unless that role can do more than read.
    pub(super) async fn prepare(&self, reader: &str) -> Result<(), ProvablyError> {
        let reader = reader.to_owned();
        self.run(Access::Write, move |sql| {
            let refuse = |problem: String| {
                Err(StoreError::Refused(format!(
                    "the role {reader:?} {problem}, so nothing was sent to Provably; \
                     make one for it alone: CREATE ROLE provably_reader LOGIN PASSWORD '...'"
                )))
            };
            sql.lock(INTERCEPTS)?;
            let quoted = sql.first(
                "SELECT quote_ident(rolname) FROM pg_roles WHERE rolname = ?1",
                params![&reader],
            )?;
            let Some(quoted) = quoted
                .map(|mut row| row.text())
                .transpose()?
                .filter(|name| !name.contains('?'))
            else {
                return refuse("does not exist".into());
            };
            if !sql.has_table(INTERCEPTS)? {
                sql.execute(CREATE, &[])?;
                sql.execute(INDEX, &[])?;
            }
            // An application's own table of this name must not be opened to a third party.
            sql.query(
                "SELECT call_ref::text, raw_response, response_hash FROM intercepts LIMIT 0",
                &[],
            )?;
            if let Some(mut row) = sql.first(EXCESS_PRIVILEGE, params![&reader])? {
                return refuse(format!("can {}", row.text()?));
            }
            sql.execute(&format!("GRANT SELECT ON intercepts TO {quoted}"), &[])
                .map(drop)
        })
        .await
    }

    pub(super) async fn check(&self) -> Result<(), ProvablyError> {
        self.run(Access::Read, require_table).await
    }

    /// A row that is there already stays as it is, so that a change to it is caught and not repaired.
    pub(super) async fn insert(&self, rows: Vec<InterceptRow>) -> Result<(), ProvablyError> {
        self.run(Access::Write, move |sql| {
            require_table(sql)?;
            for row in &rows {
                sql.execute(
                    "INSERT INTO intercepts
                         (id, call_ref, agent_id, action_name, source_url, request_payload, raw_response, response_hash)
                     VALUES (?1::text::uuid, ?1::text::uuid, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT DO NOTHING",
                    params![
                        &row.call_ref.to_string(),
                        &*row.agent_id,
                        &*row.action_name,
                        &row.source_url,
                        &row.request_payload,
                        &row.raw_response,
                        &row.response_hash,
                    ],
                )?;
            }
            Ok(())
        })
        .await
    }

    pub(super) async fn trusted_endpoints(
        &self,
        org: &str,
    ) -> Result<Vec<EndpointEntry>, ProvablyError> {
        let org = org.to_owned();
        self.run(Access::Read, move |sql| {
            if !sql.has_table("trusted_endpoints")? {
                return Ok(Vec::new());
            }
            // A URL that was revoked and then added again has two rows, and is active.
            let rows = sql.query(
                "SELECT normalized_url, bool_and(pg_typeof(org_id) = 'uuid'::regtype),
                        (date_part('epoch', COALESCE(MIN(created_at), 'epoch')) * 1000)::int8,
                        CASE WHEN bool_and(revoked_at IS NOT NULL)
                             THEN (date_part('epoch', MAX(revoked_at)) * 1000)::int8 END
                 FROM trusted_endpoints
                 WHERE entry_type = 'endpoint'
                   AND (org_id::text = ?1 OR pg_typeof(org_id) = 'uuid'::regtype AND org_id::text = lower(?1))
                 GROUP BY normalized_url ORDER BY normalized_url",
                params![&org],
            )?;
            let mut entries = Vec::new();
            for mut row in rows {
                let url = row.text()?;
                let has_uuid_org = row.int::<u8>()? == 1;
                let layout = if has_uuid_org { Layout::Prefixes } else { Layout::WholeUrls };
                let added_at: Timestamp = row.time()?;
                let revoked_at = row.optional(Row::time)?;
                let entry = |endpoint| EndpointEntry { endpoint, added_at, revoked_at, is_only_declared: false };
                entries.extend(endpoints(&url, layout)?.into_iter().map(entry));
            }
            Ok(entries)
        })
        .await
    }
}

fn require_table(sql: &mut dyn Sql) -> Result<(), StoreError> {
    if !sql.has_table(INTERCEPTS)? {
        return Err(StoreError::Refused(
            "the database has no table intercepts; run `toolgate provably init`".into(),
        ));
    }
    Ok(())
}

/// What a row of `trusted_endpoints` stands for.
#[derive(Clone, Copy, PartialEq)]
enum Layout {
    /// Its URL alone.
    WholeUrls,
    /// Its URL and all below it, which here goes by whole segments. This is the newer layout, whose
    /// organisations are UUIDs.
    Prefixes,
}

fn endpoints(url: &str, layout: Layout) -> Result<Vec<Endpoint>, StoreError> {
    let spellings = match url
        .strip_suffix(":path}")
        .and_then(|start| start.rsplit_once('{'))
    {
        Some((start, name)) => vec![format!("{start}{{*{name}}}")],
        None if layout == Layout::Prefixes => vec![url.to_owned(), format!("{url}/{{*rest}}")],
        None => vec![url.to_owned()],
    };
    spellings
        .iter()
        .map(|spelling| spelling.parse())
        .collect::<Result<_, _>>()
        .map_err(|error| {
            StoreError::Refused(format!(
                "a row of trusted_endpoints is not usable: {error}; correct it or delete it"
            ))
        })
}
