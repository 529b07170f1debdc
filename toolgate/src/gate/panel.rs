//! Puts a call to every gate, and combines the answers so that none can widen another's.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::FutureExt as _;
use futures_util::future::{BoxFuture, join_all};
use tracing::Instrument as _;
use tracing::field::Empty;

use super::policy::{PolicyError, Review};
use super::{Gate, Intent, Policy};
use crate::journal::Store;
use crate::record::{ApprovalId, Decision, Fault, History, Opinion, Reason, Ruling, Timestamp, Verdict};

static POLICY: LazyLock<Arc<str>> = LazyLock::new(|| "policy".into());

trait AnyGate: Send + Sync {
    fn ask<'a>(&'a self, intent: &'a Intent) -> BoxFuture<'a, Result<Decision, Fault>>;
}

impl<G: Gate> AnyGate for G {
    fn ask<'a>(&'a self, intent: &'a Intent) -> BoxFuture<'a, Result<Decision, Fault>> {
        Box::pin(async move { self.check(intent).await })
    }
}

/// A gate other than the policy.
pub(crate) struct Seat {
    pub(crate) name: Arc<str>,
    gate: Box<dyn AnyGate>,
}

impl Seat {
    pub(crate) fn new(gate: impl Gate) -> Self {
        Self { name: gate.name().into(), gate: Box::new(gate) }
    }

    async fn ask(&self, intent: &Intent, patience: Duration) -> Opinion {
        let answer = match tokio::time::timeout(patience, AssertUnwindSafe(self.gate.ask(intent)).catch_unwind()).await
        {
            Ok(Ok(answer)) => answer.map(Arc::new),
            Ok(Err(_)) => Err(Fault::new("the gate panicked")),
            Err(_) => {
                Err(Fault::new(format_args!("the gate gave no answer in {}", humantime::format_duration(patience))))
            }
        };
        Opinion::new(&self.name, answer)
    }
}

/// An approval, and the reasons that its giver was shown.
#[derive(Clone, Copy)]
pub(crate) struct Approved<'a> {
    pub(crate) id: ApprovalId,
    pub(crate) reasons: &'a [Reason],
}

/// What the policy and its shadow make of a call, before any limit is looked up.
pub(crate) struct Reviews {
    enforced: Review,
    shadow: Option<Review>,
    objection: Option<Opinion>,
}

impl Reviews {
    /// Adds what the tool itself has against the call.
    pub(crate) fn and(self, objection: Option<Result<Decision, Fault>>) -> Self {
        Self { objection: objection.map(|answer| Opinion::new(&"tool".into(), answer.map(Arc::new))), ..self }
    }
}

pub(crate) struct Panel {
    pub(crate) policy: Policy,
    shadow: Option<Policy>,
    seats: Vec<Seat>,
    pub(crate) patience: Duration,
    /// Where windowed totals are kept.
    store: Store,
}

impl Panel {
    /// A panel of only a policy, which the caller has checked.
    pub(crate) fn alone(policy: Policy, store: Store) -> Self {
        Self { policy, shadow: None, seats: Vec::new(), patience: Duration::ZERO, store }
    }

    pub(crate) fn shadowed(self, shadow: Option<Policy>) -> Self {
        Self { shadow, ..self }
    }

    pub(crate) fn new(
        policy: Policy,
        shadow: Option<Policy>,
        seats: Vec<Seat>,
        patience: Duration,
        store: Store,
    ) -> Result<Self, PolicyError> {
        let gates: Vec<_> = seats.iter().map(|seat| seat.name.clone()).collect();
        let shadow = shadow.map(|shadow| shadow.watched(None)).transpose()?;
        Ok(Self { policy: policy.watched(Some(gates))?, shadow, seats, patience, store })
    }

    /// Whether any gate needs [`Intent::progress`], which the policy does not.
    pub(crate) fn wants_progress(&self) -> bool {
        !self.seats.is_empty()
    }

    /// Takes up edits to the policy files.
    pub(crate) fn refresh(&self, now: Timestamp) {
        [&self.policy].into_iter().chain(&self.shadow).for_each(|policy| policy.refresh(now));
    }

    /// The part of judging that needs the run's history, and does not wait.
    pub(crate) fn review(&self, intent: &Intent, history: &History) -> Reviews {
        let shadow = self.shadow.as_ref().map(|shadow| shadow.review(intent, history));
        Reviews { enforced: self.policy.review(intent, history), shadow, objection: None }
    }

    pub(crate) async fn rule(&self, intent: &Intent, reviews: Reviews, approved: Option<Approved<'_>>) -> Ruling {
        let span = tracing::info_span!(
            "stage0_policy_check",
            tool_name = &*intent.tool.name,
            verdict = Empty,
            fault = Empty,
            gate = Empty,
            request_id = Empty,
            policy_version = Empty,
            risk_score = Empty,
        );
        let ruling = self.combine(intent, reviews, approved).instrument(span.clone()).await;
        if !span.is_disabled() {
            trace(&span, intent, &ruling);
        }
        ruling
    }

    async fn combine(&self, intent: &Intent, reviews: Reviews, approved: Option<Approved<'_>>) -> Ruling {
        let Reviews { mut enforced, mut shadow, objection } = reviews;
        let mut opinions = vec![Opinion::new(&POLICY, enforced.decision(intent))];
        if !self.seats.is_empty() {
            opinions.extend(join_all(self.seats.iter().map(|seat| seat.ask(intent, self.patience))).await);
        }
        if intent.tool().requires_approval() {
            opinions
                .push(Opinion::new(&"tool".into(), Ok(Arc::new(Decision::defer("The tool always needs approval.")))));
        }
        opinions.extend(objection);
        let mut ruling = settle(opinions, approved);

        // Limits come last, so that a call is booked only if nothing else stops it.
        if enforced.has_limits() && ruling.verdict != Verdict::Deny {
            let waived = |reason: &Reason| approved.is_some_and(|approved| approved.reasons.contains(reason));
            Box::pin(enforced.apply_limits(&self.store, intent, "", ruling.verdict == Verdict::Allow, waived)).await;
            ruling.opinions[0] = Opinion::new(&POLICY, enforced.decision(intent));
            ruling = settle(ruling.opinions, approved);
        }
        if let Some(shadow) = &mut shadow {
            if shadow.has_limits() {
                Box::pin(
                    shadow.apply_limits(&self.store, intent, "shadow:", ruling.verdict == Verdict::Allow, |_| true),
                )
                .await;
            }
            ruling.shadow = Some(Opinion::new(&POLICY, shadow.decision(intent)));
        }
        ruling
    }
}

/// The strictest verdict wins. An approval lifts a DEFER only if its giver saw every reason that there now is.
fn settle(opinions: Vec<Opinion>, approved: Option<Approved<'_>>) -> Ruling {
    let verdict = opinions.iter().map(Opinion::verdict).max().unwrap_or(Verdict::Deny);
    let mut ruling = Ruling { verdict, opinions, approval: None, shadow: None };
    if let (Verdict::Defer, Some(approved)) = (verdict, approved)
        && ruling.reasons_to_defer().iter().all(|reason| approved.reasons.contains(reason))
    {
        (ruling.verdict, ruling.approval) = (Verdict::Allow, Some(approved.id));
    }
    ruling
}

fn trace(span: &tracing::Span, intent: &Intent, ruling: &Ruling) {
    // Among gates that agree, the one with a request id is the one that an operator can look the check up with.
    let deciding = ruling.deciding();
    let mut agreeing =
        ruling.opinions.iter().filter(|opinion| Some(opinion.verdict()) == deciding.map(Opinion::verdict));
    let Some(opinion) = agreeing.find(|opinion| !opinion.request_id().is_empty()).or(deciding) else { return };
    let decision = opinion.decision();
    span.record("verdict", ruling.verdict.as_str()).record("fault", ruling.is_fault()).record("gate", &*opinion.gate);
    match opinion.request_id() {
        "" => span.record("request_id", format!("{}/{}", intent.run, intent.call)),
        id => span.record("request_id", id),
    };
    span.record("policy_version", decision.map_or("", |decision| &decision.policy_version));
    span.record("risk_score", decision.and_then(|decision| decision.risk_score).unwrap_or(0.0));
}
