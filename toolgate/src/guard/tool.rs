//! A tool that can be run: its definition and its entry point.

use std::any::Any;
use std::fmt::{self, Display};
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use serde::Serialize;
use serde_json::Value;

use super::{Inject, Needs, Parameter, Permit};
use crate::gate::ToolHost;
use crate::http::CredentialFields;
use crate::record::{CallResult, Decision, Digest, Event, Fault, Image, Json, Judgement};
use crate::tool::{Definition, InvalidTool, Reconcile, ToolSpec};

const TIMEOUT: Duration = Duration::from_secs(600);
const MAX_OUTPUT: usize = 32 << 20;

type Decode = Arc<dyn Fn(&Value) -> Result<Box<dyn Any + Send>, String> + Send + Sync>;
pub(crate) type Entry =
    Arc<dyn Fn(Permit) -> BoxFuture<'static, Result<Output, Failure>> + Send + Sync>;
/// What a tool itself has against being called just now. It counts as one more gate's answer.
pub(crate) type Objection = Arc<dyn Fn() -> BoxFuture<'static, Standing> + Send + Sync>;

/// From a call's arguments as written and as read, makes the text that another program is sent. It may change what
/// the gates see to match, and refuses arguments that it cannot make match.
pub(crate) type Relay = fn(&str, &mut Value) -> Result<String, String>;

/// How a tool that is served from elsewhere stands when a call is judged.
#[derive(Default)]
pub(crate) struct Standing {
    pub(crate) objection: Option<Result<Decision, Fault>>,
    /// Its definition there, which the call's permit takes along.
    pub(crate) served_as: Option<Digest>,
}

/// A tool that an agent can be given. `#[function_tool]` makes one from a function, and [`Tool::new`] at run time.
#[derive(Clone)]
pub struct Tool(pub(super) Arc<Parts>);

#[derive(Clone)]
pub(super) struct Parts {
    pub(super) definition: Arc<Definition>,
    pub(super) timeout: Duration,
    /// All that its clients may reach, if it narrows them.
    pub(super) endpoints: Option<Arc<crate::record::EndpointIndex>>,
    pub(super) location: &'static Location<'static>,
    pub(super) needs: Needs,
    pub(super) decode: Decode,
    /// `None` if someone else uses the permit: the runner for a handoff or a sub-agent, or a session's caller.
    pub(super) entry: Option<Entry>,
    pub(super) objection: Option<Objection>,
    pub(super) host: ToolHost,
    /// If it is set, the permit opens to the text that it makes.
    pub(super) relay: Option<Relay>,
}

/// What a tool returned.
#[derive(Debug)]
pub struct Output {
    pub(crate) value: Json,
    pub(crate) images: Vec<Image>,
}

impl Output {
    /// Encodes a tool's return value.
    pub fn of<T: Serialize, E: Display>(returned: Result<T, E>) -> Result<Self, Failure> {
        // The alternate form makes anyhow print its causes.
        let value = returned.map_err(|error| Failure::Error(format!("{error:#}")))?;
        let value = Json::encode(&value).map_err(|error| {
            Failure::Error(format!("the tool ran, but its output is not JSON: {error}"))
        })?;
        let (value, images) = value.without_pictures();
        Ok(Self { value, images })
    }

    fn size(&self) -> usize {
        self.value.get().len() + self.images.iter().map(Image::size).sum::<usize>()
    }
}

/// Why a tool gave no output.
#[derive(Debug)]
pub enum Failure {
    /// It said that it failed.
    Error(String),
    /// It never said how it went, so any effect may or may not have happened.
    Lost(String),
}

impl Tool {
    /// A tool from a spec and a closure. The closure gets arguments that fit the spec's schema and passed the gates.
    ///
    /// ```
    /// use toolgate::prelude::*;
    /// use toolgate::{Tool, ToolSpec};
    ///
    /// let schema = json!({"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]});
    /// let shout = Tool::new(ToolSpec::new("shout", "Shout some text.", schema, &[]), |args| async move {
    ///     args["text"].as_str().map(str::to_uppercase).ok_or("no text")
    /// })?;
    /// # anyhow::Ok(())
    /// ```
    #[track_caller]
    pub fn new<F, T, E>(
        spec: ToolSpec,
        run: impl Fn(Value) -> F + Send + Sync + 'static,
    ) -> Result<Self, InvalidTool>
    where
        F: Future<Output = Result<T, E>> + Send + 'static,
        T: Serialize,
        E: Display,
    {
        Self::injecting(spec, move |args, ()| run(args))
    }

    /// Like [`Tool::new`], for a closure that also takes what `#[inject]` would give it, or a tuple of those.
    #[track_caller]
    pub fn injecting<I, F, T, E>(
        spec: ToolSpec,
        run: impl Fn(Value, I) -> F + Send + Sync + 'static,
    ) -> Result<Self, InvalidTool>
    where
        I: Inject,
        F: Future<Output = Result<T, E>> + Send + 'static,
        T: Serialize,
        E: Display,
    {
        let entry = move |permit: Permit| -> BoxFuture<'static, _> {
            let started = permit
                .open::<Value>()
                .and_then(|(args, context)| Ok(run(args, I::inject(&context)?)));
            Box::pin(async move { Output::of(started?.await) })
        };
        let mut needs = Needs::default();
        needs.add::<I>();
        Self::untyped(spec, needs, Some(Arc::new(entry)))
    }

    /// A tool whose permit opens to a `Value`.
    #[track_caller]
    pub(crate) fn untyped(
        spec: ToolSpec,
        needs: Needs,
        entry: Option<Entry>,
    ) -> Result<Self, InvalidTool> {
        Self::assemble(spec, needs, decode_as_value(), None, entry)
    }

    /// A tool that is only judged here, and that its caller runs.
    #[track_caller]
    pub(super) fn declared(definition: Arc<Definition>) -> Self {
        Self::of(definition, Needs::default(), decode_as_value(), None)
    }

    /// What `#[function_tool]` expands to.
    #[doc(hidden)]
    #[track_caller]
    pub fn from_function(
        mut spec: ToolSpec,
        parameters: Vec<Parameter>,
        needs: Needs,
        entry: fn(Permit) -> BoxFuture<'static, Result<Output, Failure>>,
    ) -> Result<Self, InvalidTool> {
        spec.parameters = Parameter::schema_of(&parameters);
        let parameters: Arc<[Parameter]> = parameters.into();
        let reconcile = Parameter::reconciler(&parameters);
        let decode: Decode =
            Arc::new(move |args| Ok(Box::new(Parameter::decode_all(&parameters, args)?)));
        Self::assemble(spec, needs, decode, reconcile, Some(Arc::new(entry)))
    }

    #[track_caller]
    fn assemble(
        mut spec: ToolSpec,
        needs: Needs,
        decode: Decode,
        reconcile: Option<Box<dyn Reconcile>>,
        entry: Option<Entry>,
    ) -> Result<Self, InvalidTool> {
        if !needs.clients.is_empty() {
            spec.http = true;
            if !needs.has_outside_client {
                spec.trust_its_clients();
            }
        }
        let definition = Definition::reconciling(spec, reconcile)?;
        Ok(Self::of(definition, needs, decode, entry))
    }

    #[track_caller]
    fn of(definition: Arc<Definition>, needs: Needs, decode: Decode, entry: Option<Entry>) -> Self {
        Self(Arc::new(Parts {
            definition,
            timeout: TIMEOUT,
            endpoints: None,
            location: Location::caller(),
            needs,
            decode,
            entry,
            objection: None,
            host: ToolHost::ThisProcess,
            relay: None,
        }))
    }

    /// How long a call may take. The default is ten minutes.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        Arc::make_mut(&mut self.0).timeout = timeout;
        self
    }

    #[cfg(feature = "mcp")]
    pub(crate) fn relayed(mut self, relay: Relay, objection: Objection) -> Self {
        Arc::make_mut(&mut self.0).relay = Some(relay);
        Arc::make_mut(&mut self.0).objection = Some(objection);
        self.hosted_by(ToolHost::Other)
    }

    pub(super) fn hosted_by(mut self, host: ToolHost) -> Self {
        Arc::make_mut(&mut self.0).host = host;
        self
    }

    /// Whether a call that left no result may be made again without asking a person.
    pub(super) fn may_repeat(&self, judged: &Judgement) -> bool {
        self.spec().idempotent && self.definition().digest() == judged.definition
    }

    /// The event that records what came of a call. A model reads that record, so it sees the same after a resume.
    pub(super) fn ending(&self, judged: &Judgement, returned: Result<Output, Failure>) -> Event {
        let call = judged.call;
        let credentials = CredentialFields(self.definition());
        let result = match returned {
            Err(Failure::Lost(mut cause)) if judged.effect => {
                cause.truncate(cause.floor_char_boundary(MAX_OUTPUT));
                let cause = credentials.remove_from_error(cause);
                return Event::Lost { call, cause };
            }
            Err(Failure::Lost(error) | Failure::Error(error)) if error.len() <= MAX_OUTPUT => {
                CallResult::Error(credentials.remove_from_error(error))
            }
            Ok(output) if output.size() <= MAX_OUTPUT => CallResult::Output {
                value: credentials.remove_from_output(output.value),
                images: output.images,
                trust: self.spec().trusted_output.clone(),
            },
            _ => CallResult::Error(format!(
                "the tool ran, but its output is larger than the limit of {MAX_OUTPUT} bytes"
            )),
        };
        Event::Returned { call, result }
    }

    /// Its checked declaration.
    pub fn definition(&self) -> &Arc<Definition> {
        &self.0.definition
    }

    /// What it declares.
    pub fn spec(&self) -> &ToolSpec {
        self.0.definition.spec()
    }
}

fn decode_as_value() -> Decode {
    Arc::new(|value| Ok(Box::new(value.clone())))
}

impl fmt::Debug for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tool({} at {})", self.spec().name, self.0.location)
    }
}
