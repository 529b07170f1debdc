//! Makes a guard from a builder's settings.

use std::sync::Arc;

use secrecy::ExposeSecret as _;

use crate::ConfigError;
use crate::gate::policy::{Followed, KnownTools, Purpose};
use crate::gate::{GateSet, Policy};
use crate::guard::check::OutsideChecks;
use crate::guard::{Guard, Observe, Shared, Tools};
use crate::http::Network;
use crate::journal::{Journal, Location, Store, StoreError};

use super::{APPROVAL_TTL, Builder, GATE_TIMEOUT, GuardBuilder, LEASE, MIN_LEASE};

/// The parts of a guard that had to be read or checked.
struct Opened {
    store: Store,
    policy: Followed,
    shadow: Option<Followed>,
    known_tools: Option<Arc<KnownTools>>,
    observe: Option<Observe>,
}

impl<For> Builder<For> {
    fn chosen_policy(&self) -> Result<Policy, ConfigError> {
        match (&self.policy, Policy::path_from_env()) {
            (Some(policy), _) => Ok(policy.clone()),
            // The built-in rules allow every read, so the file's denials would not hold.
            (None, Some(file)) if !self.in_memory => Err(ConfigError::new(format!(
                "`builder()` does not read the policy in {}; start from `RunnerBuilder::from_env()` or \
                 `GuardBuilder::from_env()`, or choose with `.policy(Policy::from_env()?)` or \
                 `.policy(Policy::builtin())`",
                file.display()
            ))),
            (None, _) => Ok(Policy::builtin()),
        }
    }

    fn known_tools(&mut self, policy: &Policy) -> Result<Option<Arc<KnownTools>>, ConfigError> {
        if self.is_for_other_programs {
            return Ok(None);
        }
        let names_no_tools =
            policy.reference().is_builtin() && policy.path().is_none() && self.shadow.is_none();
        let mut tools = match self.tools.take() {
            Some(given) => given.into_tools().definitions()?,
            None if names_no_tools => Vec::new(),
            // One that is not valid is an error for the agent that has it.
            None => Tools::registered().valid_definitions(),
        };
        tools.append(&mut self.more_tools);
        Ok(Some(Arc::new(KnownTools::new(tools))))
    }

    /// Opens the store, checks the policy, and starts to follow its file.
    pub(crate) async fn build_guard(
        mut self,
        observe: Option<Observe>,
    ) -> Result<Guard, ConfigError> {
        let policy = self.chosen_policy()?;
        let known_tools = self.known_tools(&policy)?;
        let store = match self.store.take() {
            Some(store) => store,
            None => {
                Store::open(if self.in_memory {
                    Location::Memory
                } else {
                    Location::default()
                })
                .await?
            }
        };
        store.check_unconfined("a guard or a runner")?;
        if let Some(signer) = self.signer.take() {
            self.keys.own = Some(store.start_signer(signer).await?);
        }
        let store = store.for_worker(std::mem::take(&mut self.keys)).await?;
        let gates = self.gates.iter().map(|gate| gate.name.clone()).collect();
        let policy = Followed::start(
            &policy,
            Purpose::Decide { gates },
            known_tools.clone(),
            &store,
        )
        .await?;
        let shadow = match &self.shadow {
            Some(shadow) => {
                Some(Followed::start(shadow, Purpose::Shadow, known_tools.clone(), &store).await?)
            }
            None => None,
        };
        Ok(self.assemble(Opened {
            store,
            policy,
            shadow,
            known_tools,
            observe,
        })?)
    }

    fn assemble(self, opened: Opened) -> Result<Guard, StoreError> {
        let Opened {
            store,
            policy,
            shadow,
            known_tools,
            observe,
        } = opened;
        let network = Network::new(store.clone(), self.network);
        for secret in &self.secrets {
            network.secrets.learn(secret.expose_secret());
        }
        let key = store.signing_key()?;
        store.share_secrets(&key, &network.secrets);
        let public_key = key.public_key();
        let lease = self.lease.unwrap_or(LEASE).max(MIN_LEASE);
        let journal = Journal::new(store, network.secrets.clone(), lease)?;
        let gate_timeout = self.gate_timeout.unwrap_or(GATE_TIMEOUT);
        let gates = GateSet::new(policy, shadow, self.gates, gate_timeout);
        Ok(Guard(Arc::new(Shared {
            sandbox: Arc::new(crate::sandbox::Settings {
                declared: self.sandbox,
                own: gates.own_paths(),
            }),
            gates,
            outside_checks: OutsideChecks::new(journal.clone(), network.secrets.clone()),
            journal,
            network,
            public_key,
            states: self.states,
            approver: self.approver,
            approval_ttl: self.approval_ttl.unwrap_or(APPROVAL_TTL),
            on_pending: self.on_pending,
            observe,
            known_tools,
            recorded_tools: Default::default(),
            catalog: Default::default(),
            session_locks: Default::default(),
            abandoned_effects: Default::default(),
            effects: Default::default(),
            runs: Default::default(),
            stopping: Default::default(),
        })))
    }
}

impl Guard {
    /// A guard that has only this policy, as it now is, and whose store is in memory.
    pub(crate) fn for_trials(policy: &Policy) -> Result<Self, StoreError> {
        let store = Store::memory()?;
        let policy = Followed::fixed(policy, &store);
        GuardBuilder::default().assemble(Opened {
            store,
            policy,
            shadow: None,
            known_tools: None,
            observe: None,
        })
    }
}
