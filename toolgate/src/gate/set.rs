//! Puts a call to the policy and to every gate, and combines the answers so that none can widen another's.
//!
//! [`GateSet::judge`] is the only place where a call gets its verdict, whichever door it came through.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::FutureExt as _;
use futures_util::future::join_all;
use tracing::Instrument as _;
use tracing::field::Empty;

use super::own_files::OwnFiles;
use super::policy::{
    BeforeEffect, Followed, Review, UNLABELLED, apply_limits, apply_shadow_limits,
};
use super::{Gate, Intent, Policy};
use crate::REDACTED;
use crate::journal::{RunLog, StoreError};
use crate::record::{
    Answer, ApprovalId, CallId, Decision, Fault, Leaf, Opinion, Reason, Ruling, Timestamp, Verdict,
    for_each_leaf,
};

/// The name under which the policy's opinion is recorded.
pub(crate) const POLICY_GATE: &str = "policy";
static POLICY: LazyLock<Arc<str>> = LazyLock::new(|| POLICY_GATE.into());
/// The name under which a tool's own objections are recorded.
pub(crate) const TOOL: &str = "tool";
/// The name for those that toolgate has under any policy.
pub(crate) const TOOLGATE: &str = "toolgate";
/// [`REDACTED`] as it stands in a URL.
const REDACTED_IN_URL: &str = "%5BREDACTED%5D";

/// A gate other than the policy.
pub(crate) struct NamedGate {
    pub(crate) name: Arc<str>,
    gate: Box<dyn Gate>,
}

impl NamedGate {
    pub(crate) fn new(gate: impl Gate) -> Self {
        Self {
            name: gate.name().into(),
            gate: Box::new(gate),
        }
    }

    async fn check(&self, intent: &Intent, timeout: Duration) -> Opinion {
        let checking = AssertUnwindSafe((*self.gate).check_boxed(intent)).catch_unwind();
        let answer = match tokio::time::timeout(timeout, checking).await {
            Ok(Ok(answer)) => answer.map(Arc::new),
            Ok(Err(_)) => Err(Fault::new("the gate panicked")),
            Err(_) => Err(Fault::new(format_args!(
                "the gate gave no answer in {}",
                humantime::format_duration(timeout)
            ))),
        };
        Opinion::new(&self.name, answer)
    }

    /// Its opinion on an approved call, and whether it read the approval and deferred all the same.
    async fn check_approved(
        &self,
        intent: &Intent,
        approvals: &[Answer],
        timeout: Duration,
    ) -> (Opinion, bool) {
        let intent = intent.with_approvals(approvals);
        let opinion = self.check(&intent, timeout).await;
        let is_refused = opinion.verdict() == Verdict::Defer && intent.approvals_were_read();
        (opinion, is_refused)
    }
}

/// The approvals that count for a call.
#[derive(Clone, Copy)]
pub(crate) struct Approved<'a> {
    /// The question that the latest one answered.
    pub(crate) id: ApprovalId,
    /// Those that were given for this very call, and not remembered from another.
    pub(crate) answers: &'a [Answer],
    /// The reasons to defer that enough of the right people were shown.
    pub(crate) reasons: &'a [Reason],
}

/// What someone other than a gate has against a call.
pub(crate) fn objection(who: &str, answer: Result<Decision, Fault>) -> Opinion {
    Opinion::new(&who.into(), answer.map(Arc::new))
}

/// The policy, its shadow and the other gates.
pub(crate) struct GateSet {
    policy: Followed,
    shadow: Option<Followed>,
    gates: Vec<NamedGate>,
    own_files: OwnFiles,
    /// How long a gate or a guardrail may take.
    pub(crate) timeout: Duration,
}

impl GateSet {
    pub(crate) fn new(
        policy: Followed,
        shadow: Option<Followed>,
        gates: Vec<NamedGate>,
        timeout: Duration,
    ) -> Self {
        let files = [&policy]
            .into_iter()
            .chain(&shadow)
            .filter_map(|followed| followed.policy.path());
        let own_files = OwnFiles::new(files, policy.store());
        Self {
            policy,
            shadow,
            gates,
            own_files,
            timeout,
        }
    }

    pub(crate) fn own_paths(&self) -> super::OwnPaths {
        let mut written = self.policy.store().files();
        for followed in [&self.policy].into_iter().chain(&self.shadow) {
            written.extend(followed.policy.path().map(ToOwned::to_owned));
        }
        self.own_files.paths(written)
    }

    pub(crate) fn policy(&self) -> &Policy {
        &self.policy.policy
    }

    /// The policy and its shadow.
    pub(crate) fn policies(&self) -> impl Iterator<Item = &Policy> {
        [&self.policy]
            .into_iter()
            .chain(&self.shadow)
            .map(|followed| &followed.policy)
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
    pub(crate) async fn release(&self, log: &RunLog, call: CallId) -> Result<(), StoreError> {
        let limits = self.policy().limit_names();
        if limits.is_empty() {
            Ok(())
        } else {
            log.store().release_charges(limits, log.id(), call).await
        }
    }

    /// Judges a call with the history of the run in `log`, and books it against the limits if it is allowed.
    pub(crate) async fn judge(
        &self,
        intent: &mut Intent,
        log: &RunLog,
        objections: Vec<Opinion>,
        approved: Option<Approved<'_>>,
    ) -> Ruling {
        let span = tracing::info_span!(
            "stage0_policy_check",
            tool_name = &*intent.tool().name,
            verdict = Empty,
            fault = Empty,
            gate = Empty,
            request_id = Empty,
            policy_version = Empty,
            risk_score = Empty,
        );
        let ruling = self
            .rule(intent, log, objections, approved)
            .instrument(span.clone())
            .await;
        if !span.is_disabled() {
            trace(&span, intent, &ruling);
        }
        ruling
    }

    async fn rule(
        &self,
        intent: &mut Intent,
        log: &RunLog,
        objections: Vec<Opinion>,
        mut approved: Option<Approved<'_>>,
    ) -> Ruling {
        let (mut enforced, mut shadow) = log.read(|state| {
            if !self.gates.is_empty() {
                intent.set_progress(state);
            }
            let shadow = self
                .shadow
                .as_ref()
                .map(|shadow| shadow.policy.review(intent, &state.history));
            (
                self.policy().review(intent, &state.history),
                shadow.unwrap_or_default(),
            )
        });
        let intent = &*intent;
        let opinion_of = |review: &Review| Opinion::new(&POLICY, review.decision(intent));

        let mut opinions: Vec<_> = enforced.iter().map(opinion_of).collect();
        match approved {
            _ if self.gates.is_empty() => {}
            None => opinions.extend(
                join_all(
                    self.gates
                        .iter()
                        .map(|gate| gate.check(intent, self.timeout)),
                )
                .await,
            ),
            Some(Approved { answers, .. }) => {
                let checks = self
                    .gates
                    .iter()
                    .map(|gate| gate.check_approved(intent, answers, self.timeout));
                for (opinion, is_refused) in join_all(checks).await {
                    opinions.push(opinion);
                    if is_refused {
                        approved = None;
                    }
                }
            }
        }
        opinions.extend(objections);
        opinions.extend(may_repeat_a_lost_call(intent, log));
        self.add_fixed_objections(intent, &mut opinions);
        let mut ruling = combine(opinions, approved);

        // Limits come last, so that a call is booked only if nothing else stops it.
        if enforced.iter().any(Review::has_limits) && ruling.verdict != Verdict::Deny {
            let approved_reasons = approved.map_or(&[][..], |approved| approved.reasons);
            Box::pin(apply_limits(
                &mut enforced,
                log.store(),
                intent,
                ruling.verdict,
                approved_reasons,
            ))
            .await;
            ruling
                .opinions
                .splice(..enforced.len(), enforced.iter().map(opinion_of));
            ruling = combine(ruling.opinions, approved);
        }
        if shadow.iter().any(Review::has_limits) {
            Box::pin(apply_shadow_limits(
                &mut shadow,
                log.store(),
                intent,
                ruling.verdict,
            ))
            .await;
        }
        ruling.shadow = shadow.first().map(opinion_of);
        ruling
    }

    /// Adds what holds under any policy.
    fn add_fixed_objections(&self, intent: &Intent, opinions: &mut Vec<Opinion>) {
        let tool = intent.tool();
        // An MCP tool says this itself, and names its table.
        let has_objected = || opinions.iter().any(|opinion| &*opinion.gate == TOOL);
        if tool.side_effects.iter().any(|label| label == UNLABELLED) && !has_objected() {
            let reason = "Nobody has said what side effects this has, so it may do anything.";
            opinions.push(objection(TOOL, Ok(Decision::defer(reason))));
        }
        if tool.requires_approval() {
            opinions.push(objection(
                TOOL,
                Ok(Decision::defer("The tool always needs approval.")),
            ));
        }
        if let Some(denial) = self
            .own_files
            .objection(intent)
            .or_else(|| writes_a_redaction(intent))
        {
            opinions.push(objection(TOOLGATE, Ok(denial)));
        }
        if let Some(gate) = self.policy.missing_gate() {
            let problem =
                format!("the policy requires the gate `{gate}`, which this process cannot ask");
            opinions.push(objection(TOOLGATE, Err(Fault::new(problem))));
        }
    }
}

/// After a restore nobody knows what the run went on to do, so no earlier approval or ALLOW is enough.
fn may_repeat_a_lost_call(intent: &Intent, log: &RunLog) -> Option<Opinion> {
    if !intent.tool().has_effects() {
        return None;
    }
    let restored_at = log.read(|state| {
        state
            .restored_at
            .filter(|_| state.may_repeat_a_lost_call(intent.call_id(), intent.time()))
    })?;
    let reason = format!(
        "The store was restored from a backup at {restored_at}, and this call may have run after that backup was \
         made. Check that it did not."
    );
    Some(objection(TOOLGATE, Ok(Decision::defer(reason))))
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

/// The strictest verdict wins. Approvals lift a DEFER only if they answer every reason that there now is.
fn combine(opinions: Vec<Opinion>, approved: Option<Approved<'_>>) -> Ruling {
    let mut ruling = Ruling::of(opinions);
    if let (Verdict::Defer, Some(approved)) = (ruling.verdict, approved)
        && ruling
            .reasons_to_defer()
            .iter()
            .all(|reason| approved.reasons.contains(reason))
    {
        ruling.verdict = Verdict::Allow;
        ruling.approval = Some(approved.id);
    }
    ruling
}

fn trace(span: &tracing::Span, intent: &Intent, ruling: &Ruling) {
    // Among gates that agree, the one with a request id is the one that an operator can look the check up with.
    let deciding = ruling.deciding();
    let mut agreeing = ruling
        .opinions
        .iter()
        .filter(|opinion| Some(opinion.verdict()) == deciding.map(Opinion::verdict));
    let Some(opinion) = agreeing
        .find(|opinion| !opinion.request_id().is_empty())
        .or(deciding)
    else {
        return;
    };
    let decision = opinion.decision();
    span.record("verdict", ruling.verdict.as_str());
    span.record("fault", ruling.is_fault());
    span.record("gate", &*opinion.gate);
    match opinion.request_id() {
        "" => span.record(
            "request_id",
            format!("{}/{}", intent.run_id(), intent.call_id()),
        ),
        id => span.record("request_id", id),
    };
    span.record(
        "policy_version",
        decision.map_or("", |decision| &decision.policy_version),
    );
    span.record(
        "risk_score",
        decision
            .and_then(|decision| decision.risk_score)
            .unwrap_or(0.0),
    );
}
