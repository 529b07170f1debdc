//! The settings of a guard, alone or inside a runner.

mod assemble;

use std::any::TypeId;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use secrecy::SecretString;

use super::{AnyApprover, Approver, Guard, OnPending, RunContext, States, ToolList};
use crate::ConfigError;
use crate::gate::{Gate, NamedGate, Policy, Stage0};
use crate::http::{Canned, ClientConfig, NetworkOptions, TrustedHttp};
use crate::journal::{AnySigner, Keys, OwnKey, PublicKey, Signer, SigningKey, Store};
use crate::record::PendingCall;
use crate::tool::Definition;

const LEASE: Duration = Duration::from_secs(10);
const MIN_LEASE: Duration = Duration::from_millis(20);
const APPROVAL_TTL: Duration = Duration::from_secs(24 * 3600);
const GATE_TIMEOUT: Duration = Duration::from_secs(60);

/// Builds a [`Guard`]. See [`Builder`] for its settings.
pub type GuardBuilder = Builder<ForGuard>;

/// Marks a [`Builder`] of a [`Guard`].
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct ForGuard;

/// The settings of a [`Guard`] or a [`Runner`](crate::Runner), as [`GuardBuilder`] or
/// [`RunnerBuilder`](crate::RunnerBuilder).
///
/// By default there are the built-in rules and the store `.toolgate/toolgate.db`. Most programs start from the
/// environment, and add what only code can give:
///
/// ```no_run
/// use toolgate::prelude::*;
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let guard = GuardBuilder::from_env()
///     .await?
///     .on_pending(|call| println!("{} waits for approval", call.tool))
///     .build()
///     .await?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// `build` fails if the policy misspells a tool or an argument, requires a gate that was not added, or is in a file
/// that this builder was not given. It also fails if the store or the signing key cannot be opened.
#[derive(Default)]
#[must_use]
pub struct Builder<For> {
    store: Option<Store>,
    policy: Option<Policy>,
    shadow: Option<Policy>,
    tools: Option<ToolList>,
    /// Tools that the policy may name beside those.
    more_tools: Vec<Arc<Definition>>,
    is_for_other_programs: bool,
    gates: Vec<NamedGate>,
    gate_timeout: Option<Duration>,
    secrets: Vec<SecretString>,
    states: States,
    keys: Keys,
    signer: Option<AnySigner>,
    lease: Option<Duration>,
    approver: Option<Box<dyn AnyApprover>>,
    approval_ttl: Option<Duration>,
    on_pending: Option<OnPending>,
    network: NetworkOptions,
    pub(super) sandbox: crate::sandbox::Declared,
    in_memory: bool,
    /// What only a runner has.
    pub(crate) own: For,
}

impl<For: Default> Builder<For> {
    /// A builder that starts from the environment, for adding to.
    ///
    /// It reads `TOOLGATE_STORE`, `TOOLGATE_ORG`, `TOOLGATE_POLICY` (else `toolgate.toml`), `TOOLGATE_SHADOW_POLICY`,
    /// `TOOLGATE_ENDPOINTS`, `TOOLGATE_SIGNING_KEY`, `TOOLGATE_PUBLIC_KEYS`, `TOOLGATE_APPROVER_KEYS`, `TOOLGATE_MARKS`,
    /// `TOOLGATE_LEASE`, the `STAGE0_` variables and the usual proxy variables.
    ///
    /// # Errors
    ///
    /// A variable, the policy or the signing key is not valid, or the store cannot be opened.
    pub async fn from_env() -> Result<Self, ConfigError> {
        Ok(Self::from_env_with(Policy::from_env()?)?.store(Store::from_env().await?))
    }

    /// The same for a program that chooses the policy and the store itself. It reads neither from the environment.
    ///
    /// # Errors
    ///
    /// A variable or the signing key is not valid.
    pub fn from_env_with(policy: Policy) -> Result<Self, ConfigError> {
        let builder = Self::settings_from_env()?.policy(policy);
        Ok(if crate::env("STAGE0_API_KEY").is_some() {
            builder.gate(Stage0::from_env()?)
        } else {
            builder
        })
    }

    /// The same without the store, the policy and Stage0.
    ///
    /// # Errors
    ///
    /// A variable or the signing key is not valid.
    pub fn settings_from_env() -> Result<Self, ConfigError> {
        let managed = match crate::env("TOOLGATE_ENDPOINTS")
            .map(|mode| mode.to_lowercase())
            .as_deref()
        {
            None | Some("declared") => false,
            Some("managed") => true,
            Some(other) => {
                return Err(ConfigError::new(format!(
                    "TOOLGATE_ENDPOINTS is {other:?}; set it to `managed` or `declared`"
                )));
            }
        };
        let lease = crate::env("TOOLGATE_LEASE")
            .map(|span| humantime::parse_duration(&span))
            .transpose();
        Ok(Self {
            shadow: crate::env("TOOLGATE_SHADOW_POLICY")
                .map(Policy::load)
                .transpose()?,
            keys: Keys::from_env()?,
            lease: lease.map_err(|error| {
                ConfigError::new(format!("TOOLGATE_LEASE is a span such as 10s: {error}"))
            })?,
            network: NetworkOptions {
                managed,
                proxies_from_env: true,
                ..NetworkOptions::default()
            },
            secrets: crate::env(SigningKey::VARIABLE)
                .map(Into::into)
                .into_iter()
                .collect(),
            ..Self::default()
        })
    }

    pub(crate) fn in_memory() -> Self {
        Self {
            in_memory: true,
            ..Self::default()
        }
    }
}

impl<For> Builder<For> {
    /// Where runs are kept.
    pub fn store(self, store: Store) -> Self {
        Self {
            store: Some(store),
            ..self
        }
    }

    /// The policy, in place of the built-in rules.
    pub fn policy(self, policy: Policy) -> Self {
        Self {
            policy: Some(policy),
            ..self
        }
    }

    /// A candidate policy, whose verdicts are recorded beside the real ones and decide nothing.
    pub fn shadow_policy(self, policy: Policy) -> Self {
        Self {
            shadow: Some(policy),
            ..self
        }
    }

    /// The tools that the policy may name, in place of every `#[function_tool]` in the program.
    ///
    /// The tools of an agent, a session or an MCP server count too, from when it is first used. So this is needed only
    /// for a tool that is made at run time, and is not among the first ones in use.
    pub fn tools(mut self, tools: impl Into<ToolList>) -> Self {
        self.tools.get_or_insert_default().append(tools.into());
        self
    }

    pub(crate) fn also_knowing(mut self, tools: Vec<Arc<Definition>>) -> Self {
        self.more_tools.extend(tools);
        self
    }

    /// Adds a gate beside the policy.
    pub fn gate(mut self, gate: impl Gate) -> Self {
        self.secrets
            .extend(gate.secrets().into_iter().map(Into::into));
        self.gates.push(NamedGate::new(gate));
        self
    }

    /// How long a gate may take before that is a fault, and a guardrail before that is an objection. The default is a minute.
    pub fn gate_timeout(self, timeout: Duration) -> Self {
        Self {
            gate_timeout: Some(timeout),
            ..self
        }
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
        self.states
            .make_with(move |start, states| make(&RunContext { start, states }));
        self
    }

    /// A value to keep out of the journal and away from the model, wherever a tool or an endpoint returns it.
    pub fn secret(mut self, value: impl Into<String>) -> Self {
        self.secrets.push(value.into().into());
        self
    }

    /// The key that seals runs. The default is the store's, which is made once in a private file beside the database.
    pub fn signing_key(mut self, key: SigningKey) -> Self {
        self.keys.own = Some(OwnKey::given(key));
        self.signer = None;
        self
    }

    /// Seals with short-lived working keys that a key service certifies, in place of a signing key.
    pub fn signer(mut self, signer: impl Signer) -> Self {
        self.signer = Some(AnySigner::new(signer));
        self
    }

    /// Also believes what these keys have signed, such as other workers'.
    pub fn trust(mut self, keys: impl IntoIterator<Item = PublicKey>) -> Self {
        self.keys.others.extend(keys);
        self
    }

    /// Takes approvals only from these keys, as with `TOOLGATE_APPROVER_KEYS`. Its own key then cannot approve.
    pub fn approver_keys(mut self, keys: impl IntoIterator<Item = PublicKey>) -> Self {
        self.keys.approvers.extend(keys);
        self
    }

    /// How long after a worker dies its runs can be taken over. The default is ten seconds.
    pub fn lease(self, term: Duration) -> Self {
        Self {
            lease: Some(term),
            ..self
        }
    }

    /// Answers pending calls in this process, so that runs need not pause.
    pub fn approver(self, approver: impl Approver) -> Self {
        Self {
            approver: Some(Box::new(approver)),
            ..self
        }
    }

    /// How long a call waits for approval, and an approval for its use. The default is a day from the asking.
    /// A rule's `ttl` comes before it.
    pub fn approval_ttl(self, ttl: Duration) -> Self {
        Self {
            approval_ttl: Some(ttl),
            ..self
        }
    }

    /// Is called for each new pending call, once that is on disk. It must not block; spawn a task for slow work.
    pub fn on_pending(self, notify: impl Fn(&PendingCall) + Send + Sync + 'static) -> Self {
        Self {
            on_pending: Some(Box::new(notify)),
            ..self
        }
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
    pub fn client<C: TrustedHttp>(
        mut self,
        change: impl FnOnce(ClientConfig) -> ClientConfig,
    ) -> Self {
        let config = self
            .network
            .configs
            .remove(&TypeId::of::<C>())
            .unwrap_or_else(C::config);
        self.network
            .configs
            .insert(TypeId::of::<C>(), change(config));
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

    pub(crate) fn with_states(self, states: States) -> Self {
        Self { states, ..self }
    }

    pub(crate) fn canned(mut self, canned: Canned) -> Self {
        self.network.canned = Some(canned);
        self
    }
}

impl GuardBuilder {
    /// Makes a guard for a server such as `toolgate serve`, whose callers bring tools that it cannot list.
    ///
    /// The policy may then name any tool. If it requires a gate that the guard lacks, every call is a fault.
    pub fn for_other_programs(self) -> Self {
        Self {
            is_for_other_programs: true,
            ..self
        }
    }

    /// Checks the policy against the tools and the gates, and opens the store.
    ///
    /// # Errors
    ///
    /// See [`Builder`].
    pub async fn build(self) -> Result<Guard, ConfigError> {
        self.build_guard(None).await
    }
}

impl<For> fmt::Debug for Builder<For> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("store", &self.store)
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}
