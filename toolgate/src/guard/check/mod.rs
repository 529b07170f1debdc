//! Judges and records single calls that another program will make, with no session.

mod constraints;
mod ledger;
mod redact;

use std::sync::Arc;

use serde_json::Value;

pub use self::constraints::Constraint;

use self::ledger::Ledger;
use self::redact::Redactor;
use super::catalog::Listed;
use super::{Guard, GuardError};
use crate::gate::{Intent, Knowledge, ToolHost, objection};
use crate::journal::Journal;
use crate::record::{Actor, Decision, Event, Fault, Judgement, Ruling, RunId, Secrets, Verdict};

pub(super) struct OutsideChecks {
    ledger: Arc<Ledger>,
    redactor: Redactor,
}

impl OutsideChecks {
    pub(super) fn new(journal: Arc<Journal>, secrets: Arc<Secrets>) -> Self {
        Self {
            ledger: Ledger::new(journal),
            redactor: Redactor::new(secrets),
        }
    }

    pub(super) fn end_runs(&self) {
        self.ledger.end_runs();
    }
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
    /// The tenant that it is made in.
    pub tenant: Option<Arc<str>>,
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
        let caller = caller.into();
        let tool = tool.into();
        Self {
            agent: caller.clone(),
            caller,
            actor: None,
            tenant: None,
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

impl Guard {
    /// Judges one call alone, and records the decision. `POST /check` is built on it.
    ///
    /// Prefer a [session](Guard::session). Here, a rule that reads the history or the taint, or an argument that was not
    /// given, is a fault, and a deferred call does not join the inbox.
    ///
    /// An ALLOW of a call with side effects is on disk when this returns. Other records may trail.
    ///
    /// ```
    /// use toolgate::guard::OutsideCall;
    /// use toolgate::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// let guard = Guard::builder().policy(Policy::builtin()).store(Store::memory()?).build().await?;
    /// let mut call = OutsideCall::new("billing", "delete_file");
    /// call.side_effects = Some(vec!["data_deletion".into()]);
    /// assert_eq!(guard.check(&call).await?.judged.ruling.verdict, Verdict::Deny);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The tool's name or a side effect is not valid, or the store fails. The call must then not be made.
    pub async fn check(&self, call: &OutsideCall) -> Result<Checked, GuardError> {
        super::check_tenant(call.tenant.as_deref())?;
        let OutsideChecks { ledger, redactor } = &self.0.outside_checks;
        let Listed { tool, has_schema } = self
            .look_up(&call.tool, call.side_effects.as_deref())
            .await?;
        let (log, id) = ledger.next_call(call, self.policy()).await?;

        let sent = call.args.as_ref().map(Value::to_string);
        let read = sent
            .as_ref()
            .map(|sent| tool.definition().schema().read(sent))
            .transpose();
        let (args, knowledge) = match &read {
            Ok(Some(args)) if has_schema => (args.clone(), Knowledge::Arguments),
            Ok(Some(args)) => (args.clone(), Knowledge::LooseArguments),
            Ok(None) | Err(_) => (Value::Null, Knowledge::NameOnly),
        };
        let mut intent = Intent::in_run(
            log.start(),
            &call.agent,
            id,
            tool.definition(),
            Arc::new(args),
            log.now(),
        );
        intent.set_host(ToolHost::Other);
        intent.set_knowledge(knowledge);
        let ruling = match read {
            Ok(_) => {
                let unmet = call
                    .constraints
                    .iter()
                    .filter_map(|constraint| constraint.objection(call, tool.spec()));
                let mut objections: Vec<_> = unmet
                    .map(|decision| objection("constraints", Ok(decision)))
                    .collect();
                if tool.spec().has_effects() {
                    let settings = self.store().recent_settings().await?;
                    let halt = settings.halt_on(&[&call.agent, &call.caller], &tool.spec().name);
                    objections.extend(
                        halt.map(|halt| objection("halt", Ok(Decision::deny(format!("{halt}."))))),
                    );
                }
                self.gates()
                    .judge(&mut intent, &log, objections, None)
                    .await
            }
            Err(problem) => Ruling::of(vec![objection(
                "policy",
                Err(Fault::new(format!("invalid arguments: {problem}"))),
            )]),
        };

        let mut judged = intent.judged(ruling);
        let Judgement { args, ruling, .. } = Arc::make_mut(&mut judged);
        redactor.clean(&sent.unwrap_or_default(), args, ruling);
        log.append(Event::Decided(judged.clone()));
        if judged.effect && judged.ruling.verdict == Verdict::Allow {
            log.flush().await?;
        }
        Ok(Checked {
            run: log.id(),
            judged,
        })
    }
}
