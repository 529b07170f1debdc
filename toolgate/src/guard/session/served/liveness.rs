//! Tells an effect that is still running from one whose process has died.
//!
//! A process that runs an effect either holds the session's lease, or holds the lease of an empty run whose id follows
//! from the call. So whoever finds the session free and that run unheld knows that no result will come.

use std::sync::Arc;

use super::Owner;
use super::lease::let_go;
use crate::guard::session::{DEFAULT_AGENT, Session};
use crate::guard::{Caller, Guard, GuardError};
use crate::journal::{Loaded, RunLog, StoreError};
use crate::record::{CallId, Event, OpenCall, RunId, RunKind, RunState, Stage, Start};

/// An attempt at an effect that toolgate runs for a client.
pub(super) struct Effect {
    call: CallId,
    agent: Arc<str>,
    tenant: Option<Arc<str>>,
    /// The id of the run that shows it to be alive.
    marker: RunId,
    /// That run, which finishes when this is dropped.
    alive: Option<RunLog>,
    /// Another request waits for its result.
    pub(super) was_resent: bool,
}

impl Effect {
    pub(super) fn of(start: &Start, open: &OpenCall) -> Option<Self> {
        let run = start.run;
        let judged = open.allowed.as_ref()?;
        let call = judged.call;
        (matches!(open.stage, Stage::Running) && open.is_served()).then(|| Self {
            call,
            agent: judged.agent.clone(),
            tenant: start.tenant.clone(),
            marker: RunId::from_key(&format!("{run}/{call}/{}", open.attempts)),
            alive: None,
            was_resent: false,
        })
    }

    fn all(state: &RunState) -> Vec<Self> {
        let open = state.open.values();
        open.filter_map(|open| Self::of(state.start.as_ref()?, open))
            .collect()
    }

    pub(super) fn is_shown_alive(&self) -> bool {
        self.alive.is_some()
    }

    pub(super) async fn show_alive(&mut self, guard: &Guard) -> Result<(), StoreError> {
        if self.alive.is_none() {
            let mut start = Start::new(
                RunKind::Direct,
                self.agent.clone(),
                guard.policy().reference(),
            );
            start.run = self.marker;
            start.tenant = self.tenant.clone();
            let log = guard.journal().begin(start, RunState::default());
            log.flush().await?;
            self.alive = Some(log);
        }
        Ok(())
    }
}

impl Session {
    /// A session that is only to be tidied, whoever it belongs to.
    pub(super) fn of_anyone(guard: &Guard, tenant: Option<Arc<str>>, key: String) -> Self {
        let owner = Owner {
            guard: guard.clone(),
            tenant,
            name: key,
            actor: None,
            agent: DEFAULT_AGENT.into(),
        };
        owner.generation(1)
    }

    /// Records as lost each effect whose process is gone. The caller has just taken the session's lease.
    pub(in crate::guard::session) async fn close_orphans(
        &self,
        caller: &Caller,
    ) -> Result<(), GuardError> {
        for effect in caller.log.read(Effect::all) {
            if !self.guard().store().is_held(effect.marker).await? {
                caller.record(Event::Lost {
                    call: effect.call,
                    cause: "the process that ran it stopped before it had a result".into(),
                });
            }
        }
        Ok(())
    }

    /// Puts this run's orphans to a person. It takes the lease only if there are some, and does not wait for it.
    pub(super) async fn ask_about_orphans(&self, last: Loaded) -> Result<(), GuardError> {
        let guard = self.guard();
        let mut has_orphan = false;
        if !last.held {
            for effect in Effect::all(&last.state) {
                has_orphan |= !guard.store().is_held(effect.marker).await?;
            }
        }
        if !has_orphan {
            guard.journal().put_back(last);
            return Ok(());
        }
        let caller = match guard.journal().take(last).await {
            Err(StoreError::Busy(_)) => return Ok(()),
            log => guard.caller(log?),
        };
        self.close_leftovers(&caller).await?;
        Ok(let_go(guard, &caller).await?)
    }
}

impl Guard {
    /// Puts into the inbox each effect that an MCP server was running when it died.
    pub(crate) async fn find_orphans(&self) -> Result<(), StoreError> {
        for (tenant, key) in self.store().unheld_served_sessions().await? {
            let session = Session::of_anyone(self, tenant, key);
            let asked = match self
                .journal()
                .load_session(session.0.tenant.as_ref(), &session.0.key)
                .await
            {
                Ok(Some(last)) => session.ask_about_orphans(last).await,
                Ok(None) => Ok(()),
                Err(error) => Err(error.into()),
            };
            if let Err(error) = asked {
                tracing::warn!(
                    "an effect of the session {:?} may be lost, and cannot be put to a person: {error}",
                    session.0.key
                );
            }
        }
        Ok(())
    }
}
