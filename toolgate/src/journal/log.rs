//! A worker's side of the journal: starting a run, or taking one up.

use std::sync::Arc;
use std::time::Duration;

use super::read_chain::ReadChain as _;
use super::seal::Chain;
use super::sessions::{RecentSessions, Snapshot};
use super::store::{Access, RunRow, Sql};
use super::writer::{Tail, Writer};
use super::{RunLog, SigningKey, Store, StoreError, TrustedKeys};
use crate::record::{
    Answer, ApprovalId, Event, PendingCall, PolicyRef, Redact as _, RunId, RunKind, RunState, Seal,
    Secrets, Start,
};

/// One worker's access to a store.
pub(crate) struct Journal {
    pub(crate) store: Store,
    /// This worker's own key and any others that it was told to trust.
    pub(crate) keys: TrustedKeys,
    /// What is kept out of every run.
    secrets: Arc<Secrets>,
    lease: Duration,
    pub(super) writer: Writer,
    pub(super) sessions: RecentSessions,
}

/// A stored run, verified and folded, that nobody here holds yet.
pub(crate) struct Loaded {
    pub(crate) state: RunState,
    row: RunRow,
    /// A worker had the lease when the run was read.
    pub(crate) held: bool,
}

impl Loaded {
    pub(crate) fn id(&self) -> RunId {
        self.row.summary.id
    }

    pub(crate) fn cancelled_by(&self) -> Option<&str> {
        self.row.cancelled_by.as_deref()
    }
}

impl Journal {
    pub(crate) fn new(
        store: Store,
        key: SigningKey,
        mut keys: TrustedKeys,
        secrets: Arc<Secrets>,
        lease: Duration,
    ) -> Result<Arc<Self>, StoreError> {
        keys.extend([key.public_key()]);
        let writer = Writer::start(store.clone(), key, lease)?;
        Ok(Arc::new(Self {
            store,
            keys,
            secrets,
            lease,
            writer,
            sessions: RecentSessions::default(),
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
        let journal = self.clone();
        self.store
            .run_in(Access::Read, move |sql, org| {
                let row = RunRow::get(sql, org, id)?;
                journal.fold(sql, org, row)
            })
            .await
    }

    /// Reads the latest run of a session, after all its others.
    pub(crate) async fn load_session(
        self: &Arc<Self>,
        session: &str,
    ) -> Result<Option<Loaded>, StoreError> {
        self.writer
            .wait_for_writes(|start| start.session.as_deref() == Some(session))
            .await;
        let journal = self.clone();
        let session = session.to_owned();
        self.store
            .run_in(Access::Read, move |sql, org| {
                let Some(row) = RunRow::last_of_session(sql, org, &session)? else {
                    return Ok(None);
                };
                match journal.catch_up(sql, org, &row) {
                    Some(state) => Ok(Some(Loaded {
                        held: row.lease_until > sql.now()?,
                        state,
                        row,
                    })),
                    None => journal.fold(sql, org, row).map(Some),
                }
            })
            .await
    }

    /// The state that this worker kept of a run, with what others have added since.
    ///
    /// `None` if it kept none, or if anything is amiss. Reading the run from its start then says what.
    fn catch_up(&self, sql: &mut dyn Sql, org: &str, row: &RunRow) -> Option<RunState> {
        let Snapshot {
            run,
            events,
            head,
            mut state,
        } = self.sessions.take(row.summary.id)?;
        if head != row.seal.head {
            let chain = Chain::resume(org, run, events, head);
            let chain = chain
                .read_rest(sql, row, |chain, body| apply(&mut state, chain, body))
                .ok()?;
            chain.verify(&row.seal, &self.keys).ok()?;
        }
        (state.status == row.seal.status).then_some(state)
    }

    fn fold(&self, sql: &mut dyn Sql, org: &str, row: RunRow) -> Result<Loaded, StoreError> {
        let earlier = row.earlier_in_session(sql, org)?;
        let mut state = RunState::default();
        for (position, row) in earlier.iter().chain([&row]).enumerate() {
            let chain = Chain::read(sql, org, row, |chain, body| apply(&mut state, chain, body))?;
            chain.verify(&row.seal, &self.keys)?;
            if state
                .start
                .as_ref()
                .is_none_or(|start| start.position as usize != position)
            {
                return Err(StoreError::Tampered {
                    run: row.summary.id,
                    problem: "an earlier run of its session is missing".into(),
                });
            }
        }
        Ok(Loaded {
            held: row.lease_until > sql.now()?,
            state,
            row,
        })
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
            if start.kind == RunKind::Session {
                self.sessions.keep(Snapshot {
                    run: id,
                    events,
                    head,
                    state: run.state,
                });
            }
            return Err(StoreError::Busy(id));
        };
        let mut tail = Tail::new(run.state);
        tail.events = events;
        tail.head = head;
        tail.status = tail.state.status;
        tail.lease = Some(taken.lease);
        tail.cancelled_by = taken.cancelled_by;
        Ok(self.hold(start, tail))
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
