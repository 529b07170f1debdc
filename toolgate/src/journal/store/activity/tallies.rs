//! Reads the counts.

use std::collections::BTreeMap;

use super::{HOUR, Tally};
use crate::journal::store::sql::{Access, Row, Sql, params};
use crate::journal::{Store, StoreError};
use crate::record::{Cost, RunId, Timestamp, Verdict};

/// How many names a ranking has.
const RANKED: u32 = 10;

/// What an organisation's runs have done since some time.
///
/// ```
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// # let store = toolgate::Store::memory()?;
/// while store.index_activity().await? {}
/// let yesterday = store.now().minus(std::time::Duration::from_secs(24 * 3600));
/// let activity = store.activity(yesterday).await?;
/// println!("{} denied", activity.verdicts().of(toolgate::Verdict::Deny));
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Activity {
    /// The decisions of each hour that had any, by the hour's start.
    pub hours: BTreeMap<Timestamp, VerdictCounts>,
    /// The ten most denied tools.
    pub denied: Vec<Ranked<String>>,
    /// The ten most blocked requests, each as a method and a URL without its query.
    pub blocked: Vec<Ranked<String>>,
    /// How many requests were blocked in all.
    pub blocked_total: u64,
    /// The ten most common ways in which a shadow policy differs.
    pub disagreements: Vec<Ranked<Disagreement>>,
    /// What each model cost. Only a runner that was given prices records that.
    pub costs: BTreeMap<String, Cost>,
    /// How many requests such a runner made to each model that had no price.
    pub unpriced: Vec<Ranked<String>>,
}

impl Activity {
    /// The decisions of all its hours.
    pub fn verdicts(&self) -> VerdictCounts {
        let mut all = VerdictCounts::default();
        for hour in self.hours.values() {
            all += *hour;
        }
        all
    }
}

/// How many decisions had each verdict.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct VerdictCounts([u64; 3]);

impl VerdictCounts {
    /// How many had this verdict.
    pub fn of(self, verdict: Verdict) -> u64 {
        self.0[verdict as usize]
    }

    /// How many there were.
    pub fn total(self) -> u64 {
        self.0.iter().sum()
    }
}

impl std::ops::AddAssign for VerdictCounts {
    fn add_assign(&mut self, more: Self) {
        for (count, more) in self.0.iter_mut().zip(more.0) {
            *count += more;
        }
    }
}

/// Something that happened often.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Ranked<T> {
    /// What it is.
    pub what: T,
    /// How often it happened.
    pub count: u64,
    /// A run in which it did.
    pub example: RunId,
}

/// A way in which a shadow policy differs from the one in force.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Disagreement {
    /// The tool's name.
    pub tool: String,
    /// What the policy in force said.
    pub enforced: Verdict,
    /// What the shadow would have said.
    pub shadow: Verdict,
}

impl Disagreement {
    fn read(row: &mut Row) -> Result<Self, StoreError> {
        let verdict = |word: &str| word.parse().map_err(StoreError::damaged);
        match row.text()?.split(' ').collect::<Vec<_>>()[..] {
            [tool, enforced, shadow] => Ok(Self {
                tool: tool.to_owned(),
                enforced: verdict(enforced)?,
                shadow: verdict(shadow)?,
            }),
            _ => Err(StoreError::damaged(
                "a count of shadow verdicts does not read",
            )),
        }
    }
}

impl Store {
    /// Counts from the start of the hour that holds `since`, as far as [`Store::index_activity`] has come.
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn activity(&self, since: Timestamp) -> Result<Activity, StoreError> {
        let from = since.millis() / HOUR;
        self.run_on(Access::Read, move |sql, store| {
            let mut counts = Counts { sql, store, from };
            let mut hours = BTreeMap::<_, VerdictCounts>::new();
            // A count that does not read is left out, so that the others still show.
            for mut row in counts.select("hour, name, total", Tally::Verdict, "")? {
                if let (Ok(hour), Ok(verdict), Ok(total)) =
                    (row.int::<i64>(), row.parsed::<Verdict>(), row.int::<u64>())
                {
                    let hour = Timestamp::from_millis(hour.saturating_mul(HOUR));
                    hours.entry(hour).or_default().0[verdict as usize] += total;
                }
            }
            let blocked_total = counts
                .select(
                    "CAST(COALESCE(SUM(total), 0) AS BIGINT)",
                    Tally::Blocked,
                    "",
                )?
                .pop();
            let mut costs = BTreeMap::<_, Cost>::new();
            for mut row in counts.select("name, total", Tally::Cost, "")? {
                if let (Ok(model), Ok(billionths)) = (row.text(), row.int()) {
                    *costs.entry(model).or_default() += Cost::from_billionths(billionths);
                }
            }
            Ok(Activity {
                costs,
                unpriced: counts.rank(Tally::Unpriced, Row::text)?,
                hours,
                blocked_total: blocked_total.map_or(Ok(0), |mut row| row.int())?,
                denied: counts.rank(Tally::Denied, Row::text)?,
                blocked: counts.rank(Tally::Blocked, Row::text)?,
                disagreements: counts.rank(Tally::Shadow, Disagreement::read)?,
            })
        })
        .await
    }
}

/// The counts that a handle can see, from one hour on.
struct Counts<'a> {
    sql: &'a mut dyn Sql,
    store: &'a Store,
    from: i64,
}

impl Counts<'_> {
    fn select(&mut self, columns: &str, kind: Tally, rest: &str) -> Result<Vec<Row>, StoreError> {
        let mut values = params![self.store.org(), kind.as_str(), self.from].to_vec();
        let mut condition = "org = ?1 AND kind = ?2 AND hour >= ?3".to_owned();
        if let Some(tenant) = self.store.tenant() {
            values.push(tenant.into());
            condition += " AND tenant = ?4";
        }
        self.sql.query(
            &format!("SELECT {columns} FROM toolgate_counts WHERE {condition} {rest}"),
            &values,
        )
    }

    fn rank<T>(
        &mut self,
        kind: Tally,
        read: fn(&mut Row) -> Result<T, StoreError>,
    ) -> Result<Vec<Ranked<T>>, StoreError> {
        let rest = format!("GROUP BY name ORDER BY 2 DESC, 1 LIMIT {RANKED}");
        let mut ranking = Vec::new();
        for mut row in self.select("name, CAST(SUM(total) AS BIGINT), MAX(run_id)", kind, &rest)? {
            if let (Ok(what), Ok(count), Ok(example)) = (read(&mut row), row.int(), row.parsed()) {
                ranking.push(Ranked {
                    what,
                    count,
                    example,
                });
            }
        }
        Ok(ranking)
    }
}
