//! Judges and records calls that another program will make.

mod catalogue;
mod constraints;
mod ledger;
mod redact;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

pub use self::constraints::Constraint;

use self::catalogue::Catalogue;
use self::ledger::Ledger;
use self::redact::Redactor;
use super::{Intent, Knowledge, Panel, Policy, ToolHost};
use crate::ConfigError;
use crate::journal::{Journal, PublicKey, SigningKey, Store, StoreError, TrustedKeys};
use crate::record::{Actor, Event, Fault, History, Judgement, Opinion, Ruling, RunId, Timestamp, Verdict};
use crate::tool::InvalidTool;

const LEASE: Duration = Duration::from_secs(10);

/// Puts calls that toolgate does not run to a policy, and records each decision. `POST /check` is built on it.
///
/// Each call is judged alone. A rule that reads the run's history or taint, or an argument that was not given, is a
/// fault, which denies the call. The signing key, the store's password and tokens are kept out of the recorded arguments.
///
/// ```
/// use toolgate::__command::{Checker, OutsideCall};
/// use toolgate::{Policy, Store, Verdict};
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let checker = Checker::new(Store::memory()?, Policy::builtin(), None, None).await?;
/// let mut call = OutsideCall::new("billing", "delete_file");
/// call.side_effects = Some(vec!["data_deletion".into()]);
/// assert_eq!(checker.check(&call).await?.judged.ruling.verdict, Verdict::Deny);
/// checker.close().await?;
/// # Ok(()) }
/// ```
pub struct Checker {
    panel: Panel,
    catalogue: Catalogue,
    ledger: Arc<Ledger>,
    redactor: Redactor,
    public_key: PublicKey,
}

/// A call as the program that will make it describes it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct OutsideCall {
    /// Who asks. Decisions are recorded in runs under this name.
    pub caller: Arc<str>,
    /// The agent that makes the call. The default is the caller.
    pub agent: Arc<str>,
    /// Whom it acts for.
    pub actor: Option<Arc<Actor>>,
    /// The tool's name.
    pub tool: String,
    /// The side effects that the caller declares. Those that the store has for the tool are added. If neither says
    /// anything, the tool is unlabelled, and the call is deferred.
    pub side_effects: Option<Vec<String>>,
    /// What the caller wants the call held to.
    pub constraints: Vec<Constraint>,
    /// The environments that the caller runs in and acts on.
    pub environments: Vec<String>,
    /// The arguments, if the caller gives them.
    pub args: Option<Value>,
}

impl OutsideCall {
    /// A call with no word on its side effects or its arguments.
    pub fn new(caller: impl Into<Arc<str>>, tool: impl Into<String>) -> Self {
        let (caller, tool) = (caller.into(), tool.into());
        Self {
            agent: caller.clone(),
            caller,
            actor: None,
            tool,
            side_effects: None,
            constraints: Vec::new(),
            environments: Vec::new(),
            args: None,
        }
    }
}

/// A recorded decision on an [`OutsideCall`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Checked {
    /// The run that holds the record.
    pub run: RunId,
    /// The call and the ruling.
    pub judged: Arc<Judgement>,
}

/// A call was not judged, and must not be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CheckError {
    /// The tool's name or a side effect is not valid.
    #[error(transparent)]
    Tool(#[from] InvalidTool),
    /// The store failed.
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Checker {
    /// A checker that follows edits to the policy files. Without a `key`, it seals with the store's own.
    ///
    /// A policy may name tools that the store does not know, since callers bring their own.
    pub async fn new(
        store: Store,
        policy: Policy,
        shadow: Option<Policy>,
        key: Option<SigningKey>,
    ) -> Result<Self, ConfigError> {
        let key = if let Some(key) = key { key } else { store.default_key().await? };
        let panel = Panel::for_checker(&policy, shadow.as_ref(), store.clone()).await?;
        let (public_key, catalogue) = (key.public_key(), Catalogue::new(store.clone()));
        let redactor = Redactor::new(&key, &store);
        let ledger = Ledger::new(Journal::new(store, key, TrustedKeys::default(), Arc::default(), LEASE)?);
        Ok(Self { panel, catalogue, ledger, redactor, public_key })
    }

    /// Judges a call. An ALLOW of a call with side effects is on disk when this returns; other records may trail.
    pub async fn check(&self, call: &OutsideCall) -> Result<Checked, CheckError> {
        let (tool, is_stored) = self.catalogue.define(&call.tool, call.side_effects.as_deref()).await?;
        let now = Timestamp::now();
        self.panel.refresh(now).await;
        let (log, id) = self.ledger.next_call(call, self.panel.policy()).await?;

        let sent = call.args.as_ref().map(Value::to_string);
        let (args, knowledge, mut problem) = match sent.as_ref().map(|sent| tool.schema().read(sent)) {
            None => (Value::Null, Knowledge::NameOnly, None),
            Some(Ok(args)) => (args, if is_stored { Knowledge::Arguments } else { Knowledge::LooseArguments }, None),
            Some(Err(problem)) => (Value::Null, Knowledge::NameOnly, Some(format!("invalid arguments: {problem}"))),
        };
        if let Some(gate) = self.panel.policy().required_gates().iter().find(|gate| *gate != "policy") {
            problem = Some(format!("the policy requires the gate `{gate}`, which only a runner can ask"));
        }
        let mut intent = Intent::in_run(log.start(), &call.agent, id, &tool, Arc::new(args), now);
        intent.knowledge = knowledge;
        intent.host = ToolHost::Other;
        let mut ruling = match problem {
            None => {
                let unmet = call.constraints.iter().filter_map(|constraint| constraint.objection(call, tool.spec()));
                let reviews = self.panel.review(&intent, &History::default()).and_from("constraints", unmet.map(Ok));
                self.panel.rule(&intent, reviews, None).await
            }
            Some(problem) => {
                let opinions = vec![Opinion::new(&"policy".into(), Err(Fault::new(problem)))];
                Ruling { verdict: Verdict::Deny, opinions, approval: None, shadow: None }
            }
        };

        self.redactor.clean(&sent.unwrap_or_default(), &mut intent.args, &mut ruling);
        let judged = intent.judged(ruling);
        log.append(Event::Decided(judged.clone()));
        if judged.effect && judged.ruling.verdict == Verdict::Allow {
            log.flush().await?;
        }
        Ok(Checked { run: log.id(), judged })
    }

    /// Its policy, with the latest edit taken up.
    pub async fn policy(&self) -> &Policy {
        self.panel.refresh(Timestamp::now()).await;
        self.panel.policy()
    }

    /// The key that verifies its seals.
    pub fn public_key(&self) -> PublicKey {
        self.public_key
    }

    /// Ends its open runs, and waits until every decision so far is on disk.
    pub async fn close(&self) -> Result<(), StoreError> {
        self.ledger.close().await
    }
}

impl fmt::Debug for Checker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checker").field("policy", self.panel.policy()).finish_non_exhaustive()
    }
}
