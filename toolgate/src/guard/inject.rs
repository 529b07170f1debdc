//! Parameters that come from the runner, never from the model.

use std::any::{TypeId, type_name};
use std::fmt::Display;
use std::sync::{Arc, OnceLock};

use super::result_label::LabelSlot;
use super::{Failure, State, States};
use crate::ConfigError;
use crate::http::{Client, Http, Network, Scope, TrustedHttp};
use crate::record::{Actor, Answer, CallId, Digest, Endpoint, PolicyRef, RunId, RunKind, Start};

/// A type that an `#[inject]` parameter can have: [`Http<C>`], [`Dir<D>`](crate::Dir),
/// [`Command<C>`](crate::Command), [`State<T>`] or [`CallInfo`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be injected",
    note = "an `#[inject]` parameter is `Http<C>`, `Dir<D>`, `Command<C>`, `State<T>` or `CallInfo`; for a value of your own, write `State<{Self}>`"
)]
pub trait Inject: Sized + Send + 'static {
    /// Says what the runner must have before a run starts.
    #[doc(hidden)]
    fn declare(_needs: &mut Needs) {}

    /// Makes the value for one call.
    #[doc(hidden)]
    fn inject(context: &CallContext) -> Result<Self, Failure>;
}

type MakeClient = fn(&Network) -> Result<Arc<Client>, ConfigError>;

/// The one endpoint of a tool, which depends on its client's settings.
pub(crate) type Route = Arc<dyn Fn(&Network) -> Result<Endpoint, ConfigError> + Send + Sync>;

/// What a tool's injected parameters need of the runner.
#[derive(Clone, Default)]
pub struct Needs {
    pub(super) sandbox: super::handed::SandboxNeeds,
    pub(super) states: Vec<(TypeId, &'static str)>,
    pub(super) clients: Vec<MakeClient>,
    pub(super) route: Option<Route>,
    /// One of the clients is not `internal`.
    pub(super) has_outside_client: bool,
}

impl Needs {
    /// Adds those of one injected type.
    pub fn add<I: Inject>(&mut self) {
        I::declare(self);
    }
}

/// The call that injected values belong to.
pub struct CallContext {
    pub(super) info: CallInfo,
    pub(super) states: States,
    pub(super) sandbox: Option<Arc<crate::sandbox::Call>>,
    pub(crate) scope: Option<Arc<Scope>>,
    #[cfg_attr(not(feature = "mcp"), expect(dead_code))]
    pub(crate) served_as: Option<Digest>,
    pub(super) label: Option<LabelSlot>,
}

impl CallContext {
    /// Makes one injected value.
    pub fn take<I: Inject>(&self) -> Result<I, Failure> {
        I::inject(self)
    }
}

/// Which call a tool is serving.
#[derive(Debug, Clone)]
pub struct CallInfo {
    pub(super) start: Arc<Start>,
    pub(super) call: CallId,
    pub(super) agent: Arc<str>,
    pub(super) tool: Arc<str>,
    pub(super) approvals: Vec<Answer>,
    /// The cause, once the tool has said that its outcome is unknown.
    pub(super) unknown: Arc<OnceLock<String>>,
}

/// The error of a tool that cannot tell whether its effect happened. [`CallInfo::outcome_unknown`] makes it.
#[derive(Debug, Clone, thiserror::Error)]
#[error("the outcome is unknown: {0}")]
pub struct UnknownOutcome(String);

impl CallInfo {
    /// The first call of an imagined run, for calling a tool directly in a test.
    pub fn for_test(actor: impl Into<Actor>) -> Self {
        let policy = PolicyRef {
            version: PolicyRef::BUILTIN.into(),
        };
        let mut start = Start::new(RunKind::Direct, "test".into(), policy);
        start.actor = Some(Arc::new(actor.into()));
        Self {
            start: Arc::new(start),
            call: CallId::FIRST,
            agent: "test".into(),
            tool: "test".into(),
            approvals: Vec::new(),
            unknown: Arc::default(),
        }
    }

    /// The same call in a run of this tenant, for calling a tool directly in a test.
    #[must_use]
    pub fn in_tenant(mut self, tenant: &str) -> Self {
        Arc::make_mut(&mut self.start).tenant = Some(tenant.into());
        self
    }

    /// The run.
    pub fn run_id(&self) -> RunId {
        self.start.run
    }

    /// The call within the run.
    pub fn call_id(&self) -> CallId {
        self.call
    }

    /// The name of the agent that made it.
    pub fn agent(&self) -> &str {
        &self.agent
    }

    /// The tool's name.
    pub fn tool(&self) -> &str {
        &self.tool
    }

    /// Whom the run acts for.
    pub fn actor(&self) -> Option<&Actor> {
        self.start.actor.as_deref()
    }

    /// The tenant that the run belongs to.
    pub fn tenant(&self) -> Option<&str> {
        self.start.tenant.as_deref()
    }

    /// The session that the run belongs to.
    pub fn session(&self) -> Option<&str> {
        self.start.session.as_deref()
    }

    /// The approvals that people gave this very call, oldest first.
    pub fn approvals(&self) -> &[Answer] {
        &self.approvals
    }

    /// A key that is the same for every attempt at this call, in any process, and for no other call.
    pub fn idempotency_key(&self) -> String {
        format!("{}-{}", self.start.run, self.call)
    }

    /// Says that the effect may or may not have happened, and gives an error to return.
    ///
    /// The run then waits for a person to say which, so the model cannot repeat the effect. That holds whatever the
    /// tool goes on to return, so the error may be wrapped or replaced.
    ///
    /// ```
    /// use toolgate::prelude::*;
    /// # fn charge(_: u64) -> std::io::Result<()> { Ok(()) }
    ///
    /// /// Charge the card.
    /// #[function_tool(side_effects = ["payment"])]
    /// fn pay(#[inject] call: CallInfo, cents: u64) -> anyhow::Result<()> {
    ///     match charge(cents) {
    ///         Err(error) if error.kind() == std::io::ErrorKind::TimedOut => Err(call.outcome_unknown(error).into()),
    ///         other => Ok(other?),
    ///     }
    /// }
    /// ```
    pub fn outcome_unknown(&self, cause: impl Display) -> UnknownOutcome {
        UnknownOutcome(self.unknown.get_or_init(|| cause.to_string()).clone())
    }
}

impl Inject for CallInfo {
    fn inject(context: &CallContext) -> Result<Self, Failure> {
        Ok(context.info.clone())
    }
}

impl<T: Send + Sync + 'static> Inject for State<T> {
    fn declare(needs: &mut Needs) {
        needs.states.push((TypeId::of::<T>(), type_name::<T>()));
    }

    fn inject(context: &CallContext) -> Result<Self, Failure> {
        context
            .states
            .get()
            .ok_or_else(|| Failure::Error(format!("the runner has no State<{}>", type_name::<T>())))
    }
}

impl<C: TrustedHttp> Inject for Http<C> {
    fn declare(needs: &mut Needs) {
        needs.clients.push(Network::client::<C>);
        needs.has_outside_client |= !C::INTERNAL;
    }

    fn inject(context: &CallContext) -> Result<Self, Failure> {
        let scope = context
            .scope
            .clone()
            .ok_or_else(|| Failure::Error("the tool did not declare its HTTP client".into()))?;
        let client = scope
            .network
            .client::<C>()
            .map_err(|error| Failure::Error(error.to_string()))?;
        Ok(Self::new(scope, client, context.info.run_id()))
    }
}

macro_rules! inject_tuples {
    ($(($($part:ident),*)),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($part: Inject),*> Inject for ($($part,)*) {
            fn declare(_needs: &mut Needs) {
                $($part::declare(_needs);)*
            }

            fn inject(_context: &CallContext) -> Result<Self, Failure> {
                Ok(($($part::inject(_context)?,)*))
            }
        }
    )*};
}

inject_tuples!((), (A, B), (A, B, C), (A, B, C, D));
