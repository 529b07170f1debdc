//! Lists the runs that match a filter.

use crate::journal::StoreError;
use crate::journal::store::Store;
use crate::journal::store::activity::{MINUTE, Trouble, blocked_tag, tag, trouble_tag};
use crate::journal::store::sql::{Access, Param, Sql, params};
use crate::record::{RunId, RunStatus, Timestamp, Verdict};

use super::{COLUMNS, RunRow, RunSummary};

/// How many runs are listed unless the filter says.
const DEFAULT_LIMIT: u32 = 50;
/// A run's status as its summary gives it.
const STATUS: &str = "CASE WHEN cancelled_by IS NOT NULL AND status NOT IN ('finished', 'failed') THEN 'cancelled' ELSE status END";

/// Which runs to list. Every field that is set must match.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct RunFilter {
    /// The agent that they began with.
    pub agent: Option<String>,
    /// The id of their actor.
    pub actor: Option<String>,
    /// Their session.
    pub session: Option<String>,
    /// Their status.
    pub status: Option<RunStatus>,
    /// A tool of which a call was judged, as far as [`Store::index_activity`] has come.
    pub tool: Option<String>,
    /// A verdict that a call got, as far as that has come: a call of `tool`, if that is set.
    pub verdict: Option<Verdict>,
    /// They had some trouble, as far as that has come.
    pub any_trouble: bool,
    /// They had this trouble.
    pub trouble: Option<Trouble>,
    /// This request was blocked in them, named as in [`Activity::blocked`](crate::journal::Activity::blocked).
    pub blocked: Option<String>,
    /// What the five fields above ask for happened in this minute or later. Without any of them, the run was last
    /// written no earlier than this.
    pub active_since: Option<Timestamp>,
    /// It happened before this minute. Without any of them, the run began before this.
    pub active_until: Option<Timestamp>,
    /// The earliest start.
    pub since: Option<Timestamp>,
    /// The moment before which they began.
    pub until: Option<Timestamp>,
    /// Only those listed after this run, for the next page.
    pub before: Option<RunId>,
    /// How many at most; 50 if unset.
    pub limit: Option<u32>,
}

impl RunFilter {
    /// The marks that a run must have, the rarest first.
    fn tags(&self) -> Vec<String> {
        let mut tags = Vec::from_iter(self.blocked.as_deref().map(blocked_tag));
        if self.any_trouble || self.trouble.is_some() {
            tags.push(trouble_tag(self.trouble));
        }
        if self.tool.is_some() || self.verdict.is_some() {
            tags.push(tag(self.tool.as_deref(), self.verdict));
        }
        tags
    }

    /// The condition that the tag `alias` is within the span.
    fn in_span(&self, alias: &str) -> String {
        let from = self.active_since.map_or(0, |since| since.millis() / MINUTE);
        let until = self
            .active_until
            .map_or(i64::MAX, |until| (until.millis() + MINUTE - 1) / MINUTE);
        format!("{alias}.minute >= {from} AND {alias}.minute < {until}")
    }
}

impl Store {
    /// Lists runs, the newest first.
    pub async fn runs(&self, filter: RunFilter) -> Result<Vec<RunSummary>, StoreError> {
        self.run_on(Access::Read, move |sql, store| {
            let rows = store.search_runs(sql, &filter)?;
            rows.into_iter().map(|row| Ok(row?.summary)).collect()
        })
        .await
    }

    /// The rows of the runs that match, the newest first. One that does not read is an error of its own.
    pub(in crate::journal::store) fn search_runs(
        &self,
        sql: &mut dyn Sql,
        filter: &RunFilter,
    ) -> Result<Vec<Result<RunRow, StoreError>>, StoreError> {
        let before = filter
            .before
            .map(|id| self.number_of(sql, id))
            .transpose()?;
        let tags = filter.tags();
        // The rows come in the order of an index, so that the first page needs no sort.
        let (source, number) = match (tags.first(), &filter.session) {
            (Some(_), _) => (
                "toolgate_run_tags t CROSS JOIN toolgate_runs WHERE no = t.run AND t.org = ?1",
                "t.run",
            ),
            (None, Some(_)) => ("toolgate_runs WHERE org = ?1", "no"),
            (None, None) if self.tenant().is_some() => {
                ("toolgate_runs WHERE org = ?1 AND tenant <> ''", "no")
            }
            (None, None) => ("toolgate_runs WHERE org || '' = ?1", "no"),
        };
        let mut clauses = source.to_owned();
        let mut values = params![self.org(), filter.limit.unwrap_or(DEFAULT_LIMIT)].to_vec();
        let without_tags = |time: Option<Timestamp>| time.filter(|_| tags.is_empty());
        for (column, operator, value) in [
            ("t.tag", "=", Param::from(tags.first())),
            ("tenant", "=", self.tenant().into()),
            ("agent", "=", filter.agent.as_ref().into()),
            ("actor", "=", filter.actor.as_ref().into()),
            ("session", "=", filter.session.as_ref().into()),
            (STATUS, "=", filter.status.map(RunStatus::as_str).into()),
            ("started_at", ">=", filter.since.into()),
            ("started_at", "<", filter.until.into()),
            ("updated_at", ">=", without_tags(filter.active_since).into()),
            ("started_at", "<", without_tags(filter.active_until).into()),
            (number, "<", before.into()),
        ] {
            if !matches!(value, Param::Null) {
                values.push(value);
                clauses += &format!(" AND {column} {operator} ?{}", values.len());
            }
        }
        if let Some((_, others)) = tags.split_first() {
            let another = format!(
                "SELECT 1 FROM toolgate_run_tags u WHERE u.org = ?1 AND u.run = t.run AND {}",
                filter.in_span("u")
            );
            // A run may have the tag in several minutes, and is listed for the first of them.
            clauses += &format!(
                " AND {} AND NOT EXISTS ({another} AND u.tag = t.tag AND u.minute < t.minute)",
                filter.in_span("t")
            );
            for tag in others {
                values.push(tag.into());
                clauses += &format!(" AND EXISTS ({another} AND u.tag = ?{})", values.len());
            }
        }
        let statement = format!(
            "SELECT {COLUMNS} FROM {clauses} AND tombstone IS NULL ORDER BY {number} DESC LIMIT ?2"
        );
        let rows = sql.query(&statement, &values)?;
        Ok(rows.into_iter().map(RunRow::read).collect())
    }

    /// A run's place in lists, whatever the rest of its row is like.
    fn number_of(&self, sql: &mut dyn Sql, id: RunId) -> Result<i64, StoreError> {
        let id = id.to_string();
        let found = sql.first(
            "SELECT no FROM toolgate_runs WHERE org = ?1 AND id = ?2 AND tenant = COALESCE(?3, tenant)",
            params![self.org(), &id, self.tenant()],
        )?;
        found.ok_or(StoreError::NotFound { what: "run", id })?.int()
    }
}
