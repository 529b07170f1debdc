//! Erases one person's or one tenant's content, so that no byte of it stays and the audit still passes.

#[cfg(feature = "postgres")]
pub(crate) mod provably_rows;
mod search;
mod traces;

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;

use self::search::Needle;
use super::marks::Marked;
use super::removal::{BATCH_EVENTS, Removal, VerifiedRun, note_blocked, pruned_actor};
use super::sql::{Access, Sql, blocking};
use super::{RunPages, RunRow, Settings, Store};
use crate::journal::evaluations::evaluation_runs;
use crate::journal::seal::Erasure;
use crate::journal::{AuditFailure, SigningKey, StoreError, TrustedKeys};
use crate::record::{RunId, is_same_person};

/// Whose content to erase. On a handle from [`Store::for_tenant`], it is only that tenant's.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Erase {
    /// The runs of this actor. An actor of a tenant needs that tenant's handle, since another may use the same id.
    Actor(String),
    /// The runs of this session. The same holds for it.
    Session(String),
    /// All the runs of the handle's tenant.
    Tenant,
    /// The runs that have this text anywhere, in any letter case. It has at least four characters.
    Containing(String),
}

/// What an erasure would do. [`Store::erase`] carries it out.
#[derive(Debug, Clone, Serialize)]
#[must_use]
#[non_exhaustive]
pub struct ErasurePlan {
    /// The runs. A session goes whole, since its later runs were shown the earlier ones.
    pub runs: Vec<RunId>,
    /// How many events they have.
    pub events: u64,
    /// How many of them have not ended, and would be cancelled.
    pub unfinished: u64,
    /// How many runs have the same actor or session in a tenant, and are left alone.
    pub in_tenants: u64,
    #[serde(skip)]
    which: Erase,
    /// How many of `runs` each session or lone run has, in order.
    #[serde(skip)]
    groups: Vec<usize>,
}

/// What [`Store::erase`] did.
#[derive(Debug, Clone, Default, Serialize)]
#[must_use]
#[non_exhaustive]
pub struct Erased {
    /// How many runs were erased.
    pub runs: u64,
    /// How many events they had.
    pub events: u64,
    /// The runs that stay, each with what to do before erasing again.
    pub kept: Vec<AuditFailure>,
    /// The entries in the log of changes that have the text, such as a token's name. Those cannot be erased.
    pub kept_changes: Vec<u64>,
    /// The stores that a restore has moved aside. They may have the content, and are for you to delete.
    pub kept_files: Vec<PathBuf>,
}

/// Tells what is to be erased from what is not.
struct Subject {
    which: Erase,
    needle: Option<Needle>,
}

impl Subject {
    fn new(which: Erase, store: &Store) -> Result<Self, StoreError> {
        let needle = match &which {
            Erase::Containing(text) => Some(Needle::new(text)?),
            Erase::Tenant if store.tenant().is_none() => {
                return Err(StoreError::Refused(
                    "name the tenant to erase, with `for_tenant`".into(),
                ));
            }
            _ => None,
        };
        Ok(Self { which, needle })
    }

    /// Whether a name that would otherwise stay, such as an approver's, is part of what is erased.
    fn covers(&self, name: &str) -> bool {
        match (&self.which, &self.needle) {
            (Erase::Actor(actor), _) => is_same_person(actor, name),
            (_, Some(needle)) => needle.is_in(name),
            _ => false,
        }
    }

    fn matches(&self, sql: &mut dyn Sql, org: &str, row: &RunRow) -> Result<bool, StoreError> {
        Ok(match (&self.which, &self.needle) {
            (Erase::Actor(actor), _) if row.tombstone.is_some() => {
                row.summary.actor == Some(pruned_actor(row.summary.id, actor))
            }
            (Erase::Actor(actor), _) => row.summary.actor.as_ref() == Some(actor),
            (Erase::Session(session), _) => row.summary.session.as_ref() == Some(session),
            (_, Some(needle)) => needle.is_in_run(sql, org, row)?,
            (_, None) => true,
        })
    }
}

impl Store {
    /// Finds what an erasure would remove. It changes nothing. `progress` is told how many runs it has looked at.
    ///
    /// ```
    /// use toolgate::journal::Erase;
    ///
    /// # #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// # let store = toolgate::Store::memory()?;
    /// let acme = store.for_tenant("acme");
    /// let plan = acme.plan_erasure(Erase::Actor("carl".into()), |_| {}).await?;
    /// let erased = acme.erase(plan, |_| {}).await?;
    /// assert!(erased.kept.is_empty());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The text is too short, the handle has no tenant to erase, or the store cannot be read.
    pub async fn plan_erasure(
        &self,
        which: Erase,
        mut progress: impl FnMut(u64),
    ) -> Result<ErasurePlan, StoreError> {
        let mut planner = Planner {
            subject: Subject::new(which.clone(), self)?,
            pages: RunPages::new(),
            seen: 0,
            planned: HashSet::new(),
            plan: ErasurePlan {
                runs: Vec::new(),
                events: 0,
                unfinished: 0,
                in_tenants: 0,
                which,
                groups: Vec::new(),
            },
        };
        while !planner.pages.is_done() {
            let plan_page = move |sql: &mut dyn Sql, store: &Self| {
                planner.plan_page(sql, store)?;
                Ok(planner)
            };
            planner = self.run_on(Access::Read, plan_page).await?;
            progress(planner.seen);
        }
        Ok(planner.plan)
    }

    /// Erases the runs of a plan, and what was derived from them. `progress` is told how many are done.
    ///
    /// Each run leaves a signed record of which tools were called, the verdicts, who approved and when, and who erased
    /// it: see [`Store::acting_as`] and [`Store::erasure`]. A SQLite file is then rewritten, while other writers wait.
    ///
    /// # Errors
    ///
    /// There is no key to sign with, or the store fails. It is safe to plan and erase again.
    pub async fn erase(
        &self,
        plan: ErasurePlan,
        mut progress: impl FnMut(u64),
    ) -> Result<Erased, StoreError> {
        #[cfg(feature = "postgres")]
        if self.spans_machines() {
            self.erase_provably_rows(&plan, &self.database).await?;
        }
        let store = self.clone();
        let ErasurePlan {
            runs,
            which,
            groups,
            ..
        } = plan;
        let start = move || {
            Ok(Eraser {
                subject: Subject::new(which, &store)?,
                key: store.signing_key()?,
                settings: store.read_settings()?,
                store,
                runs: runs.into_iter(),
                groups: groups.into_iter(),
                erased: Erased::default(),
            })
        };
        let mut eraser = blocking(start).await?;
        while eraser.groups.len() > 0 {
            eraser = blocking(move || eraser.erase_batch().map(|()| eraser)).await?;
            progress(eraser.erased.runs);
        }
        blocking(move || {
            eraser.erased.kept_changes =
                traces::erase(&eraser.store, &eraser.subject, eraser.erased.runs)?;
            eraser.erased.kept_files = eraser.store.location.replaced_files();
            Ok(eraser.erased)
        })
        .await
    }

    /// What stays of a run that was erased, or `None` if it was not.
    ///
    /// # Errors
    ///
    /// There is no such run, its tombstone does not verify, or the store cannot be read.
    pub async fn erasure(&self, id: RunId) -> Result<Option<Erasure>, StoreError> {
        self.run_with_settings(move |sql, store, settings| {
            store.read_erasure(sql, id, &settings.trusted)
        })
        .await
    }

    pub(in crate::journal) fn read_erasure(
        &self,
        sql: &mut dyn Sql,
        id: RunId,
        keys: &TrustedKeys,
    ) -> Result<Option<Erasure>, StoreError> {
        let row = self.row_even_if_pruned(sql, id)?;
        let Some(tombstone) = &row.tombstone else {
            return Ok(None);
        };
        tombstone.verify(row.sealed(self.org()), keys)?;
        Ok(tombstone.erasure())
    }
}

struct Planner {
    subject: Subject,
    pages: RunPages,
    seen: u64,
    /// The numbers of the runs that are in the plan.
    planned: HashSet<i64>,
    plan: ErasurePlan,
}

impl Planner {
    fn plan_page(&mut self, sql: &mut dyn Sql, store: &Store) -> Result<(), StoreError> {
        for row in self.pages.read_next(sql, store.org())? {
            let row = row?;
            self.seen += 1;
            let tenant = row.summary.tenant.as_deref();
            let is_erased = row
                .tombstone
                .as_ref()
                .is_some_and(|tombstone| tombstone.is_of_erasure());
            if is_erased
                || !store.can_reach(&row)
                || self.planned.contains(&row.no)
                || !self.subject.matches(sql, store.org(), &row)?
            {
                continue;
            }
            if store.tenant() != tenant && self.subject.needle.is_none() {
                self.plan.in_tenants += 1;
                continue;
            }
            let session = row.whole_session(sql, store.org())?;
            let group = if session.is_empty() {
                vec![row]
            } else {
                session
            };
            // An evaluation quotes its run. It goes first, so that it is still found if the erasure is cut short.
            for row in &group {
                for (id, _) in evaluation_runs(sql, store.org(), row.summary.id)? {
                    let evaluation = match store.row_even_if_pruned(sql, id) {
                        Err(StoreError::NotFound { .. }) => continue,
                        found => found?,
                    };
                    if !self.planned.contains(&evaluation.no) {
                        self.add_group(vec![evaluation]);
                    }
                }
            }
            self.add_group(group);
        }
        Ok(())
    }

    fn add_group(&mut self, rows: Vec<RunRow>) {
        self.plan.groups.push(rows.len());
        for row in rows {
            self.planned.insert(row.no);
            self.plan.runs.push(row.summary.id);
            self.plan.events += if row.tombstone.is_none() {
                row.seal.events
            } else {
                0
            };
            self.plan.unfinished +=
                u64::from(row.tombstone.is_none() && !row.summary.status.is_final());
        }
    }
}

struct Eraser {
    store: Store,
    subject: Subject,
    key: SigningKey,
    settings: Arc<Settings>,
    runs: std::vec::IntoIter<RunId>,
    groups: std::vec::IntoIter<usize>,
    erased: Erased,
}

impl Eraser {
    fn erase_batch(&mut self) -> Result<(), StoreError> {
        let store = self.store.clone();
        let mut batch = Vec::new();
        store.transact(Access::Read, |sql, _| {
            let mut events = 0;
            while events < BATCH_EVENTS
                && let Some(size) = self.groups.next()
            {
                let ids: Vec<_> = self.runs.by_ref().take(size).collect();
                match self.prepare(sql, &ids) {
                    Ok(group) => {
                        events += group.iter().map(|removal| removal.seal.events).sum::<u64>();
                        batch.push(group);
                    }
                    Err(StoreError::Tampered { run, problem }) => {
                        self.erased.kept.push(AuditFailure { run, problem })
                    }
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        })?;

        let mut rows: Vec<_> = batch
            .iter()
            .flatten()
            .map(|removal| removal.row.clone())
            .collect();
        for group in store.remove_runs(batch)? {
            rows.retain(|row| group.iter().all(|removal| removal.row.no != row.no));
            self.erased
                .kept
                .extend(group.last().map(|removal| AuditFailure {
                    run: removal.row.summary.id,
                    problem: "it is under way; cancel it or let it end".into(),
                }));
        }
        for row in &rows {
            self.erased.runs += 1;
            self.erased.events += if row.tombstone.is_none() {
                row.seal.events
            } else {
                0
            };
            if let (Some(key), 0) = (&row.summary.session, row.position) {
                let tenant = row.summary.tenant.as_deref();
                store
                    .marks
                    .remove(store.org(), Marked::Session { tenant, key })?;
            }
        }
        traces::erase_charges(&store, &rows)
    }

    /// The removals of one group. A run that must stay is a [`StoreError::Tampered`], whatever the cause.
    fn prepare(&self, sql: &mut dyn Sql, ids: &[RunId]) -> Result<Vec<Removal>, StoreError> {
        let org = self.store.org();
        let now = sql.now()?;
        let mut group = Vec::new();
        for id in ids {
            let row = self.store.row_even_if_pruned(sql, *id)?;
            let mut erasure = Erasure::by(&self.store.author.name);
            if let Some(pruned) = &row.tombstone {
                pruned.verify(row.sealed(org), &self.settings.trusted)?;
                if !pruned.is_of_erasure() {
                    let tombstone = pruned.erased(&self.key, row.sealed(org), &erasure, now);
                    group.push(Removal {
                        seal: row.seal.clone(),
                        row,
                        tombstone,
                        blocked: BTreeSet::new(),
                    });
                }
                continue;
            }
            let mut blocked = BTreeSet::new();
            let run = VerifiedRun::read(sql, org, row, &self.settings.trusted, |entry| {
                erasure.note(entry);
                note_blocked(entry, &mut blocked);
            })?;
            let untaken = self.store.untaken_answers(sql, &self.settings, &run.row)?;
            for (asked, answer) in &untaken {
                erasure.note_answer(asked.call, answer);
            }
            if run.has_unknown_outcome(&untaken) {
                return Err(StoreError::tampered(
                    *id,
                    "an effect has no known outcome; settle it with `toolgate runs resolve`",
                ));
            }
            erasure.hide_names(|name| self.subject.covers(name));
            group.push(Removal {
                blocked,
                ..run.into_removal(org, &self.key, Some(&erasure), now)
            });
        }
        Ok(group)
    }
}
