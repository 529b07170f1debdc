//! Puts a call to every gate, and combines the answers so that none can widen another's.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::FutureExt as _;
use futures_util::future::join_all;
use tracing::Instrument as _;
use tracing::field::Empty;

use super::own_files::OwnFiles;
use super::policy::{BeforeEffect, Followed, Purpose, Review, UNLABELLED, apply_limits};
use super::{Gate, Intent, Policy};
use crate::journal::{Store, StoreError};
use crate::record::{
    Answer, ApprovalId, CallId, Decision, Fault, History, Leaf, Opinion, Reason, Ruling, RunId, Timestamp, Verdict,
    for_each_leaf,
};
use crate::{ConfigError, REDACTED};

static POLICY: LazyLock<Arc<str>> = LazyLock::new(|| "policy".into());
/// The names under which the tool's own objections are recorded, and those that toolgate has under any policy.
const TOOL: &str = "tool";
const TOOLGATE: &str = "toolgate";
/// [`REDACTED`] as it stands in a URL.
const REDACTED_IN_URL: &str = "%5BREDACTED%5D";

/// A gate other than the policy.
pub(crate) struct Seat {
    pub(crate) name: Arc<str>,
    gate: Box<dyn Gate>,
}

impl Seat {
    pub(crate) fn new(gate: impl Gate) -> Self {
        Self { name: gate.name().into(), gate: Box::new(gate) }
    }

    async fn ask(&self, intent: &Intent, patience: Duration) -> Opinion {
        let answer =
            match tokio::time::timeout(patience, AssertUnwindSafe((*self.gate).check_boxed(intent)).catch_unwind())
                .await
            {
                Ok(Ok(answer)) => answer.map(Arc::new),
                Ok(Err(_)) => Err(Fault::new("the gate panicked")),
                Err(_) => {
                    Err(Fault::new(format_args!("the gate gave no answer in {}", humantime::format_duration(patience))))
                }
            };
        Opinion::new(&self.name, answer)
    }

    /// Its opinion, and whether it read the approval and deferred all the same.
    async fn ask_again(&self, intent: &Intent, approval: &Answer, patience: Duration) -> (Opinion, bool) {
        let intent = intent.with_approval(approval);
        let opinion = self.ask(&intent, patience).await;
        let is_refused = opinion.verdict() == Verdict::Defer && intent.approval_was_read();
        (opinion, is_refused)
    }
}

/// An approval, and the reasons that its giver was shown.
#[derive(Clone, Copy)]
pub(crate) struct Approved<'a> {
    pub(crate) id: ApprovalId,
    pub(crate) answer: &'a Answer,
    pub(crate) reasons: &'a [Reason],
}

/// What the policy and its shadow make of a call, before any limit is looked up.
pub(crate) struct Reviews {
    /// The policy's, and then that of an edit to it that waits.
    enforced: Vec<Review>,
    shadow: Vec<Review>,
    objections: Vec<Opinion>,
}

impl Reviews {
    /// Adds what the tool itself has against the call.
    pub(crate) fn and(self, objection: Option<Result<Decision, Fault>>) -> Self {
        self.and_from(TOOL, objection)
    }

    /// Adds what someone other than a gate has against the call.
    pub(crate) fn and_from(mut self, who: &str, objections: impl IntoIterator<Item = Result<Decision, Fault>>) -> Self {
        self.objections.extend(objections.into_iter().map(|answer| Opinion::new(&who.into(), answer.map(Arc::new))));
        self
    }
}

pub(crate) struct Panel {
    policy: Followed,
    shadow: Option<Followed>,
    own_files: Arc<OwnFiles>,
    seats: Vec<Seat>,
    pub(crate) patience: Duration,
    /// Where windowed totals are kept.
    store: Store,
}

impl Panel {
    /// A panel of only a policy, which the caller has checked and which stays as it is.
    pub(crate) fn alone(policy: &Policy, store: Store) -> Self {
        Self::of(Followed::fixed(policy, &store), None, store)
    }

    /// Such a panel again, with the totals of another store.
    pub(crate) fn alone_with(&self, store: Store) -> Self {
        let policy = Followed::fixed(self.policy(), &store);
        let own_files = self.own_files.clone();
        Self { policy, shadow: None, own_files, seats: Vec::new(), patience: Duration::ZERO, store }
    }

    /// A runner's panel, which follows its policy files.
    pub(crate) async fn for_runner(
        policy: &Policy,
        shadow: Option<&Policy>,
        seats: Vec<Seat>,
        patience: Duration,
        store: Store,
    ) -> Result<Self, ConfigError> {
        let gates = seats.iter().map(|seat| seat.name.clone()).collect();
        let panel = Self::following(policy, Purpose::Runner(gates), shadow, Purpose::RunnerShadow, store).await?;
        Ok(Self { seats, patience, ..panel })
    }

    /// The same for a process that judges other programs' calls.
    pub(crate) async fn for_checker(
        policy: &Policy,
        shadow: Option<&Policy>,
        store: Store,
    ) -> Result<Self, ConfigError> {
        Self::following(policy, Purpose::Checker, shadow, Purpose::CheckerShadow, store).await
    }

    async fn following(
        policy: &Policy,
        purpose: Purpose,
        shadow: Option<&Policy>,
        shadow_purpose: Purpose,
        store: Store,
    ) -> Result<Self, ConfigError> {
        let shadow = match shadow {
            Some(shadow) => Some(Followed::start(shadow, shadow_purpose, &store).await?),
            None => None,
        };
        Ok(Self::of(Followed::start(policy, purpose, &store).await?, shadow, store))
    }

    fn of(policy: Followed, shadow: Option<Followed>, store: Store) -> Self {
        let files = [&policy].into_iter().chain(&shadow).filter_map(|followed| followed.policy.path());
        let own_files = Arc::new(OwnFiles::new(files, &store));
        Self { policy, shadow, own_files, seats: Vec::new(), patience: Duration::ZERO, store }
    }

    pub(crate) fn policy(&self) -> &Policy {
        &self.policy.policy
    }

    /// Whether any gate needs [`Intent::progress`], which the policy does not.
    pub(crate) fn wants_progress(&self) -> bool {
        !self.seats.is_empty()
    }

    /// Takes up edits to the policy files.
    pub(crate) async fn refresh(&self, now: Timestamp) {
        self.policy.refresh(now).await;
        if let Some(shadow) = &self.shadow {
            shadow.refresh(now).await;
        }
    }

    pub(crate) fn before_effect(&self) -> BeforeEffect {
        self.policy.before_effect()
    }

    /// Makes an edit to the policy wait for a person, if the effect may have made it.
    pub(crate) async fn after_effect(&self, before: BeforeEffect) {
        self.policy.after_effect(before).await;
    }

    /// Takes a call that was allowed and never started out of the totals of limits.
    pub(crate) async fn release(&self, run: RunId, call: CallId) -> Result<(), StoreError> {
        let limits = self.policy().limit_names();
        if limits.is_empty() { Ok(()) } else { self.store.release_charges(limits, run, call).await }
    }

    /// The part of judging that needs the run's history, and does not wait.
    pub(crate) fn review(&self, intent: &Intent, history: &History) -> Reviews {
        let shadow = self.shadow.as_ref().map(|shadow| shadow.policy.review(intent, history)).unwrap_or_default();
        Reviews { enforced: self.policy().review(intent, history), shadow, objections: Vec::new() }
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

    async fn combine(&self, intent: &Intent, reviews: Reviews, mut approved: Option<Approved<'_>>) -> Ruling {
        let Reviews { mut enforced, mut shadow, objections } = self.add_fixed_objections(intent, reviews);
        let opinion_of = |review: &Review| Opinion::new(&POLICY, review.decision(intent));
        let mut opinions: Vec<_> = enforced.iter().map(opinion_of).collect();
        match approved {
            _ if self.seats.is_empty() => {}
            None => opinions.extend(join_all(self.seats.iter().map(|seat| seat.ask(intent, self.patience))).await),
            Some(Approved { answer, .. }) => {
                let asked = self.seats.iter().map(|seat| seat.ask_again(intent, answer, self.patience));
                for (opinion, is_refused) in join_all(asked).await {
                    opinions.push(opinion);
                    if is_refused {
                        approved = None;
                    }
                }
            }
        }
        opinions.extend(objections);
        let mut ruling = settle(opinions, approved);

        // Limits come last, so that a call is booked only if nothing else stops it.
        if enforced.iter().any(Review::has_limits) && ruling.verdict != Verdict::Deny {
            let book = ruling.verdict == Verdict::Allow;
            let waived = |reason: &Reason| approved.is_some_and(|approved| approved.reasons.contains(reason));
            Box::pin(apply_limits(&mut enforced, &self.store, intent, "", book, waived)).await;
            ruling.opinions.splice(..enforced.len(), enforced.iter().map(opinion_of));
            ruling = settle(ruling.opinions, approved);
        }
        if shadow.iter().any(Review::has_limits) {
            let book = ruling.verdict == Verdict::Allow;
            Box::pin(apply_limits(&mut shadow, &self.store, intent, "shadow:", book, |_| true)).await;
        }
        ruling.shadow = shadow.first().map(opinion_of);
        ruling
    }

    /// Adds what holds under any policy.
    fn add_fixed_objections(&self, intent: &Intent, mut reviews: Reviews) -> Reviews {
        let tool = intent.tool();
        // An MCP tool says this itself, and names its table.
        let has_objected = reviews.objections.iter().any(|objection| &*objection.gate == TOOL);
        if !has_objected && tool.side_effects.iter().any(|label| label == UNLABELLED) {
            let reason = "Nobody has said what side effects this has, so it may do anything.";
            reviews = reviews.and(Some(Ok(Decision::defer(reason))));
        }
        if tool.requires_approval() {
            reviews = reviews.and(Some(Ok(Decision::defer("The tool always needs approval."))));
        }
        let denial = self.own_files.objection(intent).or_else(|| writes_a_redaction(intent));
        reviews.and_from(TOOLGATE, denial.map(Ok))
    }
}

/// An effect that writes back what the model read would put the marker in the place of the secret.
fn writes_a_redaction(intent: &Intent) -> Option<Decision> {
    if !intent.tool().has_effects() {
        return None;
    }
    let mut has_marker = false;
    for_each_leaf(intent.args(), &mut |leaf| {
        if let Leaf::Key(text) | Leaf::Text(text) = leaf {
            has_marker |= text.contains(REDACTED) || text.contains(REDACTED_IN_URL);
        }
    });
    has_marker.then(|| {
        Decision::deny(format!(
            "Its arguments hold {REDACTED}, which stands for a secret that is kept from you. Writing it would destroy \
             that secret, so leave that part as it is."
        ))
    })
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
