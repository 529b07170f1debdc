//! The call that folders and commands are handed to. They work until it ends.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Settings;
use super::process::{Killer, Reason};
use crate::journal::RunLog;
use crate::record::{CallId, Endpoint, Event, Exit, ExitStatus, Spawn};

pub(crate) struct Call {
    pub(super) settings: Arc<Settings>,
    pub(super) id: CallId,
    pub(super) tenant: Option<Arc<str>>,
    /// The tool declares side effects.
    pub(super) may_write: bool,
    /// The tool's own endpoints, if it lists any.
    pub(super) endpoints: Option<Arc<[Endpoint]>>,
    /// `None` once the call has ended.
    open: Mutex<Option<Open>>,
}

struct Open {
    log: RunLog,
    /// The commands whose end is not yet recorded, by number. Whoever removes one records it.
    running: BTreeMap<u32, Killer>,
    last_number: u32,
    /// Why a command was last killed.
    interrupted: Option<String>,
}

/// Ends a call when it is dropped, and kills its commands.
pub(crate) struct CallGuard(pub(crate) Arc<Call>);

impl CallGuard {
    pub(crate) fn new(
        settings: &Arc<Settings>,
        log: &RunLog,
        id: CallId,
        may_write: bool,
        endpoints: Option<Arc<[Endpoint]>>,
    ) -> Self {
        Self(Arc::new(Call {
            settings: settings.clone(),
            id,
            tenant: log.start().tenant.clone(),
            may_write,
            endpoints,
            open: Mutex::new(Some(Open {
                log: log.clone(),
                running: BTreeMap::new(),
                last_number: 0,
                interrupted: None,
            })),
        }))
    }

    /// What became of a command that could write and was cut short, if there was one.
    pub(crate) fn interrupted(&self) -> Option<String> {
        let open = self.0.open.lock();
        let open = open.as_ref().filter(|_| self.0.may_write)?;
        if !open.running.is_empty() {
            return Some("a command was left unfinished".into());
        }
        let reason = open.interrupted.as_ref()?;
        Some(format!("a command was killed because {reason}"))
    }
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        let Some(open) = self.0.open.lock().take() else {
            return;
        };
        for (number, killer) in open.running {
            killer.kill(Reason::Abandoned);
            let status = ExitStatus::Killed(Reason::Abandoned.to_string());
            let exit = Exit::new(Some(self.0.id), number, status);
            open.log.append(Event::Exited(Box::new(exit)));
        }
    }
}

impl Call {
    /// Does `work` unless the call has ended. The call cannot end meanwhile, so what `work` does is never unrecorded.
    pub(super) fn while_open<T>(&self, work: impl FnOnce(&RunLog) -> T) -> Option<T> {
        self.open.lock().as_ref().map(|open| work(&open.log))
    }

    /// Records a command that is about to start, and gives its number. `None` if the call has ended.
    pub(super) fn spawning(&self, mut spawn: Spawn, killer: &Killer) -> Option<u32> {
        let mut open = self.open.lock();
        let open = open.as_mut()?;
        open.last_number += 1;
        open.running.insert(open.last_number, killer.clone());
        spawn.call = Some(self.id);
        spawn.number = open.last_number;
        open.log.append(Event::Spawned(Box::new(spawn)));
        Some(open.last_number)
    }

    pub(super) fn exited(&self, exit: Exit) {
        if let Some(open) = self.open.lock().as_mut()
            && open.running.remove(&exit.number).is_some()
        {
            if let ExitStatus::Killed(reason) = &exit.status {
                open.interrupted = Some(reason.clone());
            }
            open.log.append(Event::Exited(Box::new(exit)));
        }
    }
}
