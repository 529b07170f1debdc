//! Sets up a runner.

use std::any::TypeId;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::stream::Hook;
use super::{RunContext, RunEvent, Runner, Shared};
use crate::ConfigError;
use crate::dispatch::{AnyApprover, Approver, Dispatcher, OnPending, States, Tools};
use crate::gate::{Gate, Panel, Policy, Seat, Stage0};
use crate::http::{Canned, ClientConfig, Network, NetworkOptions, TrustedHttp};
use crate::journal::{Journal, Location, PublicKey, SigningKey, Store, TrustedKeys};
use crate::record::{PendingCall, RunId};

const LEASE: Duration = Duration::from_secs(10);
const MIN_LEASE: Duration = Duration::from_millis(20);
const APPROVAL_TTL: Duration = Duration::from_secs(24 * 3600);
const GATE_TIMEOUT: Duration = Duration::from_secs(60);

/// Builds a [`Runner`]. By default it has the built-in rules and the store `.toolgate/toolgate.db`.
#[derive(Default)]
#[must_use]
pub struct RunnerBuilder {
    store: Option<Store>,
    policy: Option<Policy>,
    shadow: Option<Policy>,
    seats: Vec<Seat>,
    gate_timeout: Option<Duration>,
    secrets: Vec<secrecy::SecretString>,
    states: States,
    key: Option<SigningKey>,
    trusted: TrustedKeys,
    lease: Option<Duration>,
    approver: Option<Box<dyn AnyApprover>>,
    approval_ttl: Option<Duration>,
    on_pending: Option<OnPending>,
    hooks: Vec<Hook>,
    network: NetworkOptions,
    in_memory: bool,
}

impl RunnerBuilder {
    /// A builder that starts from the environment, for adding to.
    ///
    /// It reads `TOOLGATE_STORE`, `TOOLGATE_ORG`, `TOOLGATE_POLICY` (else `toolgate.toml`), `TOOLGATE_SHADOW_POLICY`,
    /// `TOOLGATE_ENDPOINTS`, `TOOLGATE_SIGNING_KEY`, `TOOLGATE_PUBLIC_KEYS`, `TOOLGATE_LEASE`, the `STAGE0_` variables
    /// and the usual proxy variables.
    pub async fn from_env() -> Result<Self, ConfigError> {
        Ok(Self::from_env_with(Policy::from_env()?)?.store(Store::from_env().await?))
    }

    /// The same for a program that chooses the policy and the store itself. It reads neither from the environment.
    #[doc(hidden)]
    pub fn from_env_with(policy: Policy) -> Result<Self, ConfigError> {
        let builder = Self::settings_from_env()?.policy(policy);
        Ok(if crate::env("STAGE0_API_KEY").is_some() { builder.gate(Stage0::from_env()?) } else { builder })
    }

    /// Checks the variables that [`Self::from_env`] reads, but for those of the store, the policy and Stage0.
    #[doc(hidden)]
    pub fn check_env() -> Result<(), ConfigError> {
        Self::settings_from_env().map(drop)
    }

    fn settings_from_env() -> Result<Self, ConfigError> {
        let managed = match crate::env("TOOLGATE_ENDPOINTS").map(|mode| mode.to_lowercase()).as_deref() {
            None | Some("declared") => false,
            Some("managed") => true,
            Some(other) => {
                return Err(ConfigError::new(format!(
                    "TOOLGATE_ENDPOINTS is {other:?}; set it to `managed` or `declared`"
                )));
            }
        };
        let lease = crate::env("TOOLGATE_LEASE").map(|span| humantime::parse_duration(&span)).transpose();
        Ok(Self {
            shadow: crate::env("TOOLGATE_SHADOW_POLICY").map(Policy::load).transpose()?,
            key: SigningKey::from_env()?,
            trusted: TrustedKeys::from_env()?,
            lease: lease.map_err(|error| ConfigError::new(format!("TOOLGATE_LEASE is a span such as 10s: {error}")))?,
            network: NetworkOptions { managed, proxies_from_env: true, ..NetworkOptions::default() },
            secrets: crate::env(SigningKey::VARIABLE).map(Into::into).into_iter().collect(),
            ..Self::default()
        })
    }

    pub(crate) fn in_memory() -> Self {
        Self { in_memory: true, ..Self::default() }
    }

    /// Where runs are kept.
    pub fn store(self, store: Store) -> Self {
        Self { store: Some(store), ..self }
    }

    /// The policy, in place of the built-in rules.
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy: Some(policy), ..self }
    }

    /// A candidate policy, whose verdicts are recorded beside the real ones and decide nothing.
    pub fn shadow_policy(self, policy: Policy) -> Self {
        Self { shadow: Some(policy), ..self }
    }

    /// Adds a gate beside the policy.
    pub fn gate(mut self, gate: impl Gate) -> Self {
        self.secrets.extend(gate.secrets().into_iter().map(Into::into));
        self.seats.push(Seat::new(gate));
        self
    }

    /// How long a gate may take before that is a fault, and a guardrail before that is an objection. The default is a minute.
    pub fn gate_timeout(self, timeout: Duration) -> Self {
        Self { gate_timeout: Some(timeout), ..self }
    }

    /// A value for tools that inject `State<T>`.
    pub fn state<T: Send + Sync + 'static>(mut self, value: T) -> Self {
        self.states.share(value);
        self
    }

    /// Makes a `State<T>` for each run, when it starts and whenever it is resumed, by a worker too.
    ///
    /// ```
    /// use toolgate::prelude::*;
    ///
    /// struct Customer(Option<String>);
    ///
    /// let builder = Runner::builder().state_with(|run| Customer(run.actor().map(|actor| actor.id.clone())));
    /// ```
    pub fn state_with<T: Send + Sync + 'static>(
        mut self,
        make: impl Fn(&RunContext<'_>) -> T + Send + Sync + 'static,
    ) -> Self {
        self.states.make_with(move |start, states| make(&RunContext { start, states }));
        self
    }

    /// A value to keep out of the journal and away from the model, wherever a tool or an endpoint returns it.
    pub fn secret(mut self, value: impl Into<String>) -> Self {
        self.secrets.push(value.into().into());
        self
    }

    /// The key that seals runs. The default is made once, in a private file beside the database.
    pub fn signing_key(self, key: SigningKey) -> Self {
        Self { key: Some(key), ..self }
    }

    /// Also believes seals by these keys: other workers', or retired ones.
    pub fn trust(mut self, keys: impl IntoIterator<Item = PublicKey>) -> Self {
        self.trusted.extend(keys);
        self
    }

    /// How long after a worker dies its runs can be taken over. The default is ten seconds.
    pub fn lease(self, term: Duration) -> Self {
        Self { lease: Some(term), ..self }
    }

    /// Answers pending calls in this process, so that runs need not pause.
    pub fn approver(self, approver: impl Approver) -> Self {
        Self { approver: Some(Box::new(approver)), ..self }
    }

    /// How long a call waits for approval, and an approval for its use. The default is a day from the asking.
    pub fn approval_ttl(self, ttl: Duration) -> Self {
        Self { approval_ttl: Some(ttl), ..self }
    }

    /// Is called for each new pending call, once that is on disk. It must not block; spawn a task for slow work.
    pub fn on_pending(self, notify: impl Fn(&PendingCall) + Send + Sync + 'static) -> Self {
        Self { on_pending: Some(Box::new(notify)), ..self }
    }

    /// Is shown what happens in every run, text deltas and the outcome aside. It only observes, and must not block.
    pub fn on_event(mut self, hook: impl Fn(RunId, &RunEvent) + Send + Sync + 'static) -> Self {
        self.hooks.push(Arc::new(hook));
        self
    }

    /// Adds no declared endpoint to the index, and leaves that to an operator.
    pub fn managed_endpoints(mut self, managed: bool) -> Self {
        self.network.managed = managed;
        self
    }

    /// Obeys `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY`, as a builder from the environment does already.
    pub fn proxies_from_env(mut self, obey: bool) -> Self {
        self.network.proxies_from_env = obey;
        self
    }

    /// Changes a client's settings, such as for an address that is known only at run time.
    pub fn client<C: TrustedHttp>(mut self, change: impl FnOnce(ClientConfig) -> ClientConfig) -> Self {
        let config = self.network.configs.remove(&TypeId::of::<C>()).unwrap_or_else(C::config);
        self.network.configs.insert(TypeId::of::<C>(), change(config));
        self
    }

    /// Looks host names up with this, not with the system's resolver. Its answers are checked like any other's.
    pub fn resolver<F>(mut self, lookup: impl Fn(String) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = std::io::Result<Vec<IpAddr>>> + Send + 'static,
    {
        self.network.lookup = Some(Arc::new(move |host| Box::pin(lookup(host))));
        self
    }

    pub(crate) fn canned(mut self, canned: Canned) -> Self {
        self.network.canned = Some(canned);
        self
    }

    /// Checks the policy against the program's tools and the gates, and opens the store.
    pub async fn build(self) -> Result<Runner, ConfigError> {
        // The built-in rules allow every read, so the file's denials would not hold.
        if self.policy.is_none()
            && !self.in_memory
            && let Some(file) = Policy::path_from_env()
        {
            return Err(ConfigError::new(format!(
                "`Runner::builder()` does not read the policy in {}; start from `RunnerBuilder::from_env()`, or \
                 choose with `.policy(Policy::from_env()?)` or `.policy(Policy::builtin())`",
                file.display()
            )));
        }
        let policy = self.policy.unwrap_or_default();
        // Building the linked tools is what makes them known to the check.
        if !policy.reference().is_builtin() || self.shadow.is_some() {
            drop(Tools::registered());
        }
        let store = match self.store {
            Some(store) => store,
            None => Store::open(if self.in_memory { Location::Memory } else { Location::default() }).await?,
        };
        let timeout = self.gate_timeout.unwrap_or(GATE_TIMEOUT);
        let panel = Panel::for_runner(&policy, self.shadow.as_ref(), self.seats, timeout, store.clone()).await?;
        let key = match self.key {
            Some(key) => key,
            None => store.default_key().await?,
        };
        let (public_key, network) = (key.public_key(), Network::new(store.clone(), self.network));
        self.secrets.iter().for_each(|secret| network.secrets.learn(secrecy::ExposeSecret::expose_secret(secret)));
        store.share_secrets(&key, &network.secrets);
        let lease = self.lease.unwrap_or(LEASE).max(MIN_LEASE);
        let dispatcher = Arc::new(Dispatcher {
            panel,
            journal: Journal::new(store, key, self.trusted, network.secrets.clone(), lease)?,
            network,
            approver: self.approver,
            on_pending: self.on_pending,
            approval_ttl: self.approval_ttl.unwrap_or(APPROVAL_TTL),
            effects: Default::default(),
            recorded: Default::default(),
        });
        let (runs, stopping) = Default::default();
        Ok(Runner(Arc::new(Shared {
            dispatcher,
            states: self.states,
            hooks: self.hooks.into(),
            public_key,
            runs,
            stopping,
        })))
    }
}

impl std::fmt::Debug for RunnerBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RunnerBuilder")
            .field("store", &self.store)
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}
