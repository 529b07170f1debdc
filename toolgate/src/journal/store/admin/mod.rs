//! The sealed log of administrative changes: tokens, endpoints, tools and their pins, cancellations and halts.
//!
//! The log is the state. Each process folds it into [`Settings`], and reads only what others have added since. A change
//! that widens counts only with a signature that is trusted, and the log may never be behind its high-water mark.

mod change;
mod entry;
mod listing;
mod restate;
mod settings;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::RwLock;

pub use self::change::{Author, Change, LoggedChange};
pub(crate) use self::entry::{LogEnd, StoredChange};
pub(crate) use self::listing::LogReader;
pub(super) use self::restate::{old_tokens, take_old_token};
pub(crate) use self::settings::Settings;
use super::Store;
use super::marks::{HighWater, Marked};
use super::sql::{Access, Sql, blocking};
use crate::journal::StoreError;
use crate::journal::keys::Keys;
use crate::record::{KnownBy, Timestamp};

/// How long a worker goes by what it last read. A halt must take hold within a second.
const RECENT: Duration = Duration::from_millis(500);
const MAX_AUTHOR: usize = 4096;

/// A change, with the time that it is recorded under.
pub(crate) type Dated = (Timestamp, Change);

/// The latest fold of a log.
#[derive(Default)]
pub(super) struct SettingsCache {
    latest: RwLock<Option<Folded>>,
    /// Tasks that find the fold stale at the same moment share one read.
    reading: tokio::sync::Mutex<()>,
}

#[derive(Clone)]
struct Folded {
    settings: Arc<Settings>,
    keys: Arc<Keys>,
    /// From before the read, since a change may come during it.
    read_at: Instant,
}

impl Store {
    /// The same store, with its administrative changes recorded as this person's. The default is the application.
    #[must_use]
    pub fn acting_as(&self, name: impl Into<String>, known_by: KnownBy) -> Self {
        self.with_author(Author {
            name: name.into(),
            known_by,
            reason: None,
        })
    }

    pub(super) fn with_author(&self, author: Author) -> Self {
        Self {
            author: Arc::new(author),
            ..self.clone()
        }
    }

    /// The same store, with changes recorded under this name. How the name is known stays as it is.
    pub(super) fn named(&self, by: &str) -> Self {
        self.acting_as(by.trim(), self.author.known_by)
    }

    /// The settings as they are now.
    pub(crate) async fn settings(&self) -> Result<Arc<Settings>, StoreError> {
        let store = self.clone();
        blocking(move || store.read_settings()).await
    }

    /// The settings as they were at most half a second ago.
    pub(crate) async fn recent_settings(&self) -> Result<Arc<Settings>, StoreError> {
        if let Some(settings) = self.settings_if_recent() {
            return Ok(settings);
        }
        let _reading = self.cache.settings.reading.lock().await;
        match self.settings_if_recent() {
            Some(settings) => Ok(settings),
            None => Box::pin(self.settings()).await,
        }
    }

    /// The same, with every change that a process on this machine has made. It blocks.
    pub(in crate::journal) fn read_recent_settings(&self) -> Result<Arc<Settings>, StoreError> {
        if let Some(settings) = self.settings_if_recent() {
            let mark = self.marks.get(&self.org, Marked::Changes, 0)?;
            if mark.is_none_or(|mark| settings.has_reached(&mark)) {
                return Ok(settings);
            }
        }
        self.read_settings()
    }

    /// The settings as they were last read, however long ago.
    pub(in crate::journal) fn last_settings(&self) -> Option<Arc<Settings>> {
        Some(self.cache.settings.latest.read().as_ref()?.settings.clone())
    }

    fn settings_if_recent(&self) -> Option<Arc<Settings>> {
        let latest = self.cache.settings.latest.read();
        let latest = latest
            .as_ref()
            .filter(|latest| latest.read_at.elapsed() < RECENT)?;
        Arc::ptr_eq(&latest.keys, &self.keys.read()).then(|| latest.settings.clone())
    }

    /// [`Self::settings`], blocking. No transaction may be open.
    pub(in crate::journal) fn read_settings(&self) -> Result<Arc<Settings>, StoreError> {
        let read_at = Instant::now();
        let keys = self.keys()?;
        let known = self.known_settings(&keys);
        let mark = self.marks.get(&self.org, Marked::Changes, 0)?;
        let (settings, has_version_1) = self.transact(Access::Read, |sql, org| {
            let settings = catch_up(sql, org, known, &keys)?;
            check_mark(&settings, mark.as_ref())?;
            let is_empty = settings.end().entries == 0;
            Ok((settings, is_empty && restate::has_version_1(sql, org)?))
        })?;
        // With no key nothing would count, and the store would look as if it were empty.
        if settings.end().entries > 0 && keys.trusted().keys().is_empty() {
            return Err(self.lost_key().into());
        }
        if has_version_1 {
            self.append_changes(|_, _| Ok((Vec::new(), ())))?;
            return self.read_settings();
        }

        let end = settings.end();
        let is_higher =
            |mark: HighWater| (mark.generation, mark.count) < (settings.generation, end.entries);
        if end.entries > 0 && mark.is_none_or(is_higher) {
            self.mark_log(end, settings.generation)?;
        }
        let mut latest = self.cache.settings.latest.write();
        if latest
            .as_ref()
            .is_none_or(|latest| latest.read_at <= read_at)
        {
            *latest = Some(Folded {
                settings: settings.clone(),
                keys,
                read_at,
            });
        }
        Ok(settings)
    }

    /// What has been folded so far with these keys.
    fn known_settings(&self, keys: &Arc<Keys>) -> Option<Arc<Settings>> {
        let latest = self.cache.settings.latest.read();
        let latest = latest
            .as_ref()
            .filter(|latest| Arc::ptr_eq(&latest.keys, keys))?;
        Some(latest.settings.clone())
    }

    fn mark_log(&self, end: LogEnd, generation: i64) -> Result<(), StoreError> {
        let mark = HighWater {
            generation,
            count: end.entries,
            detail: end.head.to_string(),
        };
        self.marks.raise(&self.org, &[(Marked::Changes, mark)])
    }

    /// Gives the log its first entry. From then on nothing is taken from the unsigned tables of format version 1.
    pub(super) fn begin_log(&self) -> Result<(), StoreError> {
        if self.is_in_memory() || self.read_settings()?.end().entries > 0 {
            return Ok(());
        }
        self.append_changes(|_, _| Ok((Vec::new(), ())))
    }

    /// Adds the changes that `decide` makes of the latest settings, in one transaction with its own writes.
    pub(crate) async fn change<T: Send + 'static>(
        &self,
        decide: impl FnOnce(&mut dyn Sql, &Settings) -> Result<(Vec<Change>, T), StoreError>
        + Send
        + 'static,
    ) -> Result<T, StoreError> {
        let store = self.clone();
        blocking(move || {
            store.write_changes(|sql, settings| {
                let (changes, result) = decide(sql, settings)?;
                let now = sql.now()?;
                Ok((
                    changes.into_iter().map(|change| (now, change)).collect(),
                    result,
                ))
            })
        })
        .await
    }

    /// The same for changes that have their own times. It blocks.
    pub(in crate::journal) fn write_changes<T>(
        &self,
        decide: impl FnOnce(&mut dyn Sql, &Settings) -> Result<(Vec<Dated>, T), StoreError>,
    ) -> Result<T, StoreError> {
        // Most of the log is then folded before the write lock is taken, and version 1's settings are in it.
        self.read_settings()?;
        let result = self.append_changes(decide)?;
        self.read_settings()?;
        Ok(result)
    }

    fn append_changes<T>(
        &self,
        decide: impl FnOnce(&mut dyn Sql, &Settings) -> Result<(Vec<Dated>, T), StoreError>,
    ) -> Result<T, StoreError> {
        let Author { name, reason, .. } = &*self.author;
        if name.len() + reason.as_ref().map_or(0, String::len) > MAX_AUTHOR {
            let problem = format!("a name and its reason have at most {MAX_AUTHOR} bytes");
            return Err(StoreError::Refused(problem));
        }
        let key = self.signing_key()?;
        let keys = self.keys()?;
        let known = self.known_settings(&keys);
        if !self.spans_machines() {
            self.marks.create()?;
        }
        let (end, generation, result) = self.transact(Access::Write, |sql, org| {
            sql.lock(&format!("changes {org}"))?;
            let mark = self.marks.get(org, Marked::Changes, 0)?;
            let settings = catch_up(sql, org, known, &keys)?;
            check_mark(&settings, mark.as_ref())?;
            let now = sql.now()?;
            settings.check_key(&key, now)?;

            let mut end = settings.end();
            let mut changes = Vec::new();
            if end.entries == 0 {
                changes.push((now, Change::LogBegan));
                if restate::has_version_1(sql, org)? {
                    changes.extend(restate::take_version_1(sql, org)?);
                }
            }
            let (decided, result) = decide(sql, &settings)?;
            for (at, change) in changes.into_iter().chain(decided) {
                StoredChange::sign(org, &mut end, &key, &self.author, at, change)?
                    .insert(sql, org)?;
            }
            Ok((end, settings.generation, result))
        })?;
        self.mark_log(end, generation)?;
        Ok(result)
    }

    /// Fails for a handle that is confined to a tenant, since `what` is the whole organisation's.
    pub(crate) fn check_unconfined(&self, what: &str) -> Result<(), StoreError> {
        match &self.tenant {
            Some(tenant) => Err(StoreError::Refused(format!(
                "{what} would reach every tenant, and this is confined to {tenant:?}; ask an operator"
            ))),
            None => Ok(()),
        }
    }
}

/// Folds the rows that follow `known`, or all of them if the log no longer has its last one.
fn catch_up(
    sql: &mut dyn Sql,
    org: &str,
    known: Option<Arc<Settings>>,
    keys: &Keys,
) -> Result<Arc<Settings>, StoreError> {
    if let Some(mut settings) = known.filter(|known| known.end().entries > 0) {
        let mut goes_on = None;
        StoredChange::for_each(sql, org, settings.end().entries - 1, |row| {
            match goes_on {
                None => goes_on = Some(settings.ends_with(&row)),
                Some(true) => Arc::make_mut(&mut settings).fold(org, &row)?,
                Some(false) => {}
            }
            Ok(())
        })?;
        if goes_on == Some(true) {
            return Ok(settings);
        }
    }
    let mut settings = Settings::new(keys);
    StoredChange::for_each(sql, org, 0, |row| settings.fold(org, &row))?;
    Ok(Arc::new(settings))
}

fn check_mark(settings: &Settings, mark: Option<&HighWater>) -> Result<(), StoreError> {
    match mark {
        Some(mark) if !settings.has_reached(mark) => Err(StoreError::PutBack(
            "the log of administrative changes".into(),
        )),
        _ => Ok(()),
    }
}
