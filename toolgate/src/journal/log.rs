//! A worker's side of the journal: starting a run, or taking one up.

use std::sync::Arc;
use std::time::Duration;

use super::read_chain::ReadChain as _;
use super::seal::Chain;
use super::sessions::{RecentSessions, Snapshot};
use super::sql::blocking;
use super::store::{Access, Marked, RunRow, Sql, check_run_mark};
use super::unsettled::UnsettledReads;
use super::writer::{Tail, Writer};
use super::{KeyError, RunLog, Settings, Store, StoreError, TrustedKeys};
use crate::record::{
    Answer, ApprovalId, Event, PendingCall, PolicyRef, Redact as _, RunId, RunKind, RunState, Seal,
    Secrets, Start, Timestamp,
};

/// One worker's access to a store.
pub(crate) struct Journal {
    pub(crate) store: Store,
    /// This worker's own key and any others that it was told to trust, as of its start.
    pub(crate) keys: TrustedKeys,
    /// What is kept out of every run.
    secrets: Arc<Secrets>,
    lease: Duration,
    pub(super) writer: Writer,
    pub(super) sessions: RecentSessions,
    pub(super) unsettled: UnsettledReads,
}

/// A stored run, verified and folded, that nobody here holds yet.
pub(crate) struct Loaded {
    pub(crate) state: RunState,
    row: RunRow,
    /// A worker had the lease when the run was read.
    pub(crate) held: bool,
    /// When the store was put back from a backup, if the run has yet to record that.
    restored_at: Option<Timestamp>,
}

impl Loaded {
    fn new(
        sql: &mut dyn Sql,
        settings: &Settings,
        mut row: RunRow,
        state: RunState,
    ) -> Result<Self, StoreError> {
        if row.cancelled_by.is_none() {
            row.cancelled_by = settings.cancelled.get(&row.summary.id).map(Arc::to_string);
        }
        let is_news = |at: &Timestamp| state.started_at < *at && state.restored_at < Some(*at);
        Ok(Self {
            restored_at: settings.restored_at().filter(is_news),
            held: row.is_held(sql.now()?),
            state,
            row,
        })
    }

    pub(crate) fn id(&self) -> RunId {
        self.row.summary.id
    }

    pub(crate) fn tenant(&self) -> Option<&str> {
        self.row.summary.tenant.as_deref()
    }

    pub(crate) fn is_session(&self) -> bool {
        let start = self.state.start.as_ref();
        start.is_some_and(|start| start.kind == RunKind::Session)
    }

    pub(crate) fn cancelled_by(&self) -> Option<&str> {
        self.row.cancelled_by.as_deref()
    }
}

impl Journal {
    /// `store` must have a key of its own.
    pub(crate) fn new(
        store: Store,
        secrets: Arc<Secrets>,
        lease: Duration,
    ) -> Result<Arc<Self>, StoreError> {
        let given = store.keys()?;
        let own = given
            .own
            .clone()
            .ok_or_else(|| KeyError::new("the store has no signing key"))?;
        let retired = store.last_settings().unwrap_or_default().retired.clone();
        let keys = given.trusted().without(&retired);
        let writer = Writer::start(store.clone(), own, lease)?;
        Ok(Arc::new(Self {
            store,
            keys,
            secrets,
            lease,
            writer,
            sessions: RecentSessions::default(),
            unsettled: UnsettledReads::default(),
        }))
    }

    /// Starts a run on top of `session`, the state that earlier runs left. It is stored with its first commit.
    pub(crate) fn begin(self: &Arc<Self>, mut start: Start, session: RunState) -> RunLog {
        // The run reads its start from here, and must see what it would see after a resume.
        start.redact(&self.secrets);
        let start = Arc::new(start);
        let log = self.hold(start.clone(), Tail::new(session));
        log.append(Event::Started(start));
        log
    }

    /// Waits until the store has all that this worker knows of a run.
    pub(crate) async fn wait_for_writes(&self, id: RunId) {
        self.writer.wait_for_writes(|start| start.run == id).await;
    }

    /// Reads a run, after its session's earlier ones.
    pub(crate) async fn load(self: &Arc<Self>, id: RunId) -> Result<Loaded, StoreError> {
        self.wait_for_writes(id).await;
        let store = self.store.clone();
        blocking(move || {
            let settings = store.read_settings()?;
            let mark = store.run_mark(&settings, id)?;
            let loaded = store.transact(Access::Read, |sql, org| {
                let row = store.run_row(sql, id);
                if matches!(row, Ok(_) | Err(StoreError::NotFound { .. })) {
                    check_run_mark(id, row.as_ref().ok(), mark.as_ref())?;
                }
                let row = row?;
                let state = row.fold(sql, org, &settings.trusted)?;
                Loaded::new(sql, &settings, row, state)
            })?;
            store.mark_seen(&settings, &loaded.row, &loaded.state)?;
            Ok(loaded)
        })
        .await
    }

    /// Reads the latest run of a session, after all its others.
    pub(crate) async fn load_session(
        self: &Arc<Self>,
        tenant: Option<&Arc<str>>,
        session: &str,
    ) -> Result<Option<Loaded>, StoreError> {
        let is_of_session = |start: &Start| {
            start.session.as_deref() == Some(session) && start.tenant.as_ref() == tenant
        };
        self.writer.wait_for_writes(is_of_session).await;
        let journal = self.clone();
        let tenant = tenant.cloned();
        let session = session.to_owned();
        blocking(move || journal.read_session(tenant.as_deref(), &session)).await
    }

    fn read_session(
        &self,
        tenant: Option<&str>,
        session: &str,
    ) -> Result<Option<Loaded>, StoreError> {
        let store = &self.store;
        let settings = store.read_recent_settings()?;
        let mark = store.session_mark(&settings, tenant, session)?;
        let loaded = store.transact(Access::Read, |sql, org| {
            let row = RunRow::last_of_session(sql, org, tenant, session)?;
            if let Some(mark) = &mark
                && let Err(behind) = mark.check(row.as_ref())
            {
                // The key of a session that was erased, on another machine, is free again.
                if !matches!(
                    store.read_erasure(sql, mark.run(), &settings.trusted),
                    Ok(Some(_))
                ) {
                    return Err(behind);
                }
                store.marks().remove(
                    org,
                    Marked::Session {
                        tenant,
                        key: session,
                    },
                )?;
            }
            let Some(row) = row else {
                return Ok(None);
            };
            let state = match self.catch_up(sql, &settings, &row) {
                Some(state) => state,
                None => row.fold(sql, org, &settings.trusted)?,
            };
            Loaded::new(sql, &settings, row, state).map(Some)
        })?;
        if let Some(loaded) = &loaded {
            store.mark_seen(&settings, &loaded.row, &loaded.state)?;
        }
        Ok(loaded)
    }

    /// The state that this worker kept of a session, with what others have added since, up to this run's end.
    ///
    /// `None` if it kept none, or if anything is amiss. Reading the session from its start then says what.
    fn catch_up(&self, sql: &mut dyn Sql, settings: &Settings, row: &RunRow) -> Option<RunState> {
        let org = self.store.org();
        let Snapshot {
            run,
            events,
            head,
            mut state,
        } = self.sessions.take(&row.summary)?;
        let position = state.start.as_ref()?.position;
        let between = match position == row.position {
            true => Vec::new(),
            false => row.earlier_in_session_from(sql, org, position).ok()?,
        };
        let mut rows = between.iter().chain([row]);
        let known = rows.next().filter(|known| known.summary.id == run)?;
        if head != known.seal.head {
            let chain = Chain::resume(org, run, events, head);
            let chain = chain
                .read_rest(sql, known, |chain, body| apply(&mut state, chain, body))
                .ok()?;
            chain.verify(&known.seal, &settings.trusted).ok()?;
        }
        for later in rows {
            later
                .fold_onto(&mut state, sql, org, &settings.trusted)
                .ok()?;
        }
        // The row was found by columns that no seal covers.
        let start = state.start.as_ref()?;
        let is_its_session = start.session == row.summary.session
            && start.tenant.as_deref() == row.summary.tenant.as_deref();
        (is_its_session && start.position == row.position && state.status == row.seal.status)
            .then_some(state)
    }

    /// Takes the lease of a run, unless another worker has it or has added to the run since it was loaded.
    pub(crate) async fn take(self: &Arc<Self>, run: Loaded) -> Result<RunLog, StoreError> {
        let id = run.id();
        let start = run.state.start.clone().ok_or(StoreError::Busy(id))?;
        let taken = if run.held {
            None
        } else {
            self.store.acquire(&run.row, self.lease).await?
        };
        let Seal { events, head, .. } = run.row.seal;
        let Some(taken) = taken else {
            self.put_back(run);
            return Err(StoreError::Busy(id));
        };
        let mut tail = Tail::new(run.state);
        tail.events = events;
        tail.head = head;
        tail.status = tail.state.status;
        tail.lease = Some(taken.lease);
        tail.cancelled_by = taken.cancelled_by.or(run.row.cancelled_by);
        let log = self.hold(start, tail);
        if let Some(at) = run.restored_at {
            log.append(Event::Restored { at });
        }
        Ok(log)
    }

    /// Marks a run that has just begun, if a restore lost an earlier one with its key or its session.
    pub(crate) async fn note_if_lost(&self, log: &RunLog) -> Result<(), StoreError> {
        let Some(at) = self
            .store
            .last_settings()
            .and_then(|settings| settings.restored_at())
        else {
            return Ok(());
        };
        let store = self.store.clone();
        let start = log.start().clone();
        let find_mark = move || {
            let marked = match (&start.session, start.kind) {
                (Some(key), RunKind::Session) => Marked::Session {
                    tenant: start.tenant.as_deref(),
                    key,
                },
                _ => Marked::Run(start.run),
            };
            store.marks().get(store.org(), marked, 0)
        };
        if blocking(find_mark)
            .await?
            .is_some_and(|mark| mark.generation < at.millis())
        {
            log.append(Event::Restored { at });
        }
        Ok(())
    }

    /// Leaves the state of a session that was only read where the next load finds it.
    pub(crate) fn put_back(&self, run: Loaded) {
        if run.row.summary.session.is_some() {
            self.sessions.keep(Snapshot {
                run: run.id(),
                events: run.row.seal.events,
                head: run.row.seal.head,
                state: run.state,
            });
        }
    }

    /// Takes a run whose last worker is gone, and with it all that that worker had under way.
    pub(crate) async fn resume(
        self: &Arc<Self>,
        run: Loaded,
        policy: PolicyRef,
    ) -> Result<RunLog, StoreError> {
        let log = self.take(run).await?;
        log.append(Event::Resumed { policy });
        Ok(log)
    }

    fn hold(self: &Arc<Self>, start: Arc<Start>, tail: Tail) -> RunLog {
        let secrets = Secrets::for_run(&self.secrets);
        RunLog::stored(self.writer.add(start, tail), self.clone(), secrets)
    }

    /// Stores an answer beside its run, for a worker to take up.
    pub(crate) async fn answer(
        &self,
        id: ApprovalId,
        mut answer: Answer,
    ) -> Result<PendingCall, StoreError> {
        answer.redact(&self.secrets);
        self.store.answer(id, answer).await
    }

    /// Waits until all that this worker has appended is on disk.
    pub(crate) async fn flush(&self) -> Result<(), StoreError> {
        self.writer.flush_all().await
    }
}

fn apply(state: &mut RunState, chain: &Chain<'_>, body: &[u8]) -> Result<(), StoreError> {
    state.apply(&chain.parse(body)?);
    Ok(())
}
