//! Evaluates a payload: finds the evidence for its claims, checks each, and records the result.

use std::time::Instant;

use super::check::{Check, Finding};
use super::compare::Records;
use super::{
    Evidence, EvidenceSource, HandoffClaim, HandoffPayload, NoEvidence, QueryRecords, sdk,
};
use crate::record::ClaimOutcome::Error;
use crate::record::{ClaimResult, Evaluation};

/// Each of a claim's listed values counts as one.
const MAX_CLAIMS: usize = 1000;

/// Checks a payload's claims against its run's sealed record. CAUGHT beats ERROR beats PASS.
///
/// A [`Runner`](crate::Runner) also seals the result beside the run, where
/// [`Store::evaluations`](crate::Store::evaluations) finds it. If that fails, the outcome stands and `errors` says so.
///
/// ```
/// # use toolgate::prelude::*;
/// # use toolgate::testing::{self, ScriptedModel};
/// /// The temperature in London.
/// #[function_tool(side_effects = [])]
/// fn weather() -> Value { json!({"celsius": 12}) }
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// # let model = ScriptedModel::new().call("weather", json!({})).say("It is 12 °C.");
/// # let agent = Agent::builder("forecaster").model(model).tools(tools![weather]).build()?;
/// # let runner = testing::runner().build().await?;
/// let run = runner.run(&agent, "Is it warm?").await?.finished()?;
/// let payload = HandoffPayload::new(run.id(), [HandoffClaim::field("weather", "$.celsius", 21)]);
/// assert_eq!(evaluate_handoff(&payload, &runner).await.outcome, ClaimOutcome::Caught);
/// # Ok(()) }
/// ```
pub async fn evaluate_handoff(
    payload: &HandoffPayload,
    source: &impl EvidenceSource,
) -> Evaluation {
    let (mut evaluation, evidence) = evaluate(payload, source).await;
    if let Some(evidence) = evidence
        && let Err(error) = source.record(&evidence, &evaluation).await
    {
        let problem = format!("this evaluation was not recorded: {error}");
        tracing::warn!("{problem}");
        evaluation.errors.push(problem);
    }
    evaluation
}

/// For a run that checks its own answer, and records the result among its own events.
pub(crate) async fn evaluate_unrecorded(
    payload: &HandoffPayload,
    source: &impl EvidenceSource,
) -> Evaluation {
    evaluate(payload, source).await.0
}

/// Also gives the run's evidence, if that was needed and is authentic.
async fn evaluate(
    payload: &HandoffPayload,
    source: &impl EvidenceSource,
) -> (Evaluation, Option<Evidence>) {
    let started = Instant::now();
    let size = check_size(payload);
    let is_within_limits = size.is_ok();
    let cited = match size {
        Ok(()) => source.query_records(payload).await,
        Err(_) => QueryRecords::default(),
    };
    let needs_run = payload.claims.iter().any(|claim| {
        let id = claim.query_id.as_ref();
        id.is_none_or(|id| !cited.0.contains_key(id))
    });
    let run = match (size, payload.run_id) {
        (Err(unusable), _) => Err(unusable),
        (Ok(()), _) if !needs_run => Ok(None),
        (Ok(()), Some(run)) => source.evidence(run).await.map(Some),
        (Ok(()), None) => Err(NoEvidence::error(
            "the payload has no run_id, so there is no record to check it against",
        )),
    };
    let found = Found {
        is_within_limits,
        run,
        cited,
        proof_time_ms: millis_since(started),
    };
    let mut per_claim = found.check_all(&payload.claims);

    let left_out = payload.build_errors.iter().take(MAX_CLAIMS);
    let mut errors: Vec<_> = left_out
        .map(|problem| format!("the sender left a claim out: {problem:.500}"))
        .collect();
    let at_least = (!errors.is_empty()).then_some(Error);
    let evidence = found.run.unwrap_or_else(|missing| {
        errors.push(missing.problem);
        None
    });
    if let Some(evidence) = &evidence {
        source.confirm(evidence, &mut per_claim).await;
    }
    let outcomes = per_claim.iter().map(|claim| claim.result).chain(at_least);
    let outcome = outcomes.max().unwrap_or(Error);
    (Evaluation::new(outcome, per_claim, errors), evidence)
}

fn check_size(payload: &HandoffPayload) -> Result<(), NoEvidence> {
    let weight = |claim| sdk::listed_values(claim).len().max(1);
    match payload.claims.iter().map(weight).sum() {
        0 => Err(NoEvidence::error(
            "the payload has no claims, so nothing was checked",
        )),
        1..=MAX_CLAIMS => Ok(()),
        count => Err(NoEvidence::error(format_args!(
            "the payload has {count} claims, and the limit is {MAX_CLAIMS}"
        ))),
    }
}

/// All the evidence for one payload.
struct Found {
    /// `None` if every claim cites a query record that the source knows of.
    run: Result<Option<Evidence>, NoEvidence>,
    cited: QueryRecords,
    /// If not, the source was asked for nothing.
    is_within_limits: bool,
    proof_time_ms: f64,
}

impl Found {
    fn check_all(&self, claims: &[HandoffClaim]) -> Vec<ClaimResult> {
        let records = Records::default();
        let claims = claims.iter().take(MAX_CLAIMS);
        claims.map(|claim| self.check(claim, &records)).collect()
    }

    fn check(&self, claim: &HandoffClaim, records: &Records) -> ClaimResult {
        let started = Instant::now();
        let check = |against: &dyn Fn(Check<'_>) -> Finding| match Check::new(claim, records) {
            Ok(check) => against(check),
            Err(problem) => Finding::new(Error, problem.to_string()),
        };
        let cited = claim.query_id.as_ref().and_then(|id| self.cited.0.get(id));
        let finding = match (cited, &self.run, &claim.query_id) {
            (Some(Ok(record)), ..) => check(&|check| check.against_query_record(record)),
            (Some(Err(missing)), ..) => Finding::new(missing.outcome, &missing.problem),
            (None, Ok(Some(evidence)), _) => check(&|check| check.against(evidence)),
            (None, Err(missing), Some(id)) if missing.outcome == Error && self.is_within_limits => {
                Finding::new(
                    Error,
                    format!(
                        "its evidence is query record {id} at Provably, and no Provably backend was given; \
                     evaluate it with `Provably::from_env()`, or with --provably"
                    ),
                )
            }
            (None, Err(missing), _) => Finding::new(missing.outcome, &missing.problem),
            (None, Ok(None), _) => Finding::new(Error, "there is no evidence for it"),
        };
        let mut result = ClaimResult::new(claim.action_name.clone(), finding.outcome, claim.mode());
        if !claim.json_path.trim().is_empty() {
            result.json_path = claim.json_path.trim().to_owned();
        }
        result.call = finding.call.or(claim.call);
        result.evidence = finding.kind;
        result.source_url = finding.url;
        result.query_id = cited.and(claim.query_id.clone());
        result.claimed = claim.claimed_value.clone();
        result.recorded = finding.recorded;
        result.detail = Some(finding.detail).filter(|detail| !detail.is_empty());
        result.proof_time_ms = self.proof_time_ms;
        result.verify_time_ms = millis_since(started);
        if let Some(Ok(record)) = cited {
            result.proof_time_ms = record.proof_time_ms;
            result.verify_time_ms = record.verify_time_ms;
        }
        result
    }
}

fn millis_since(start: Instant) -> f64 {
    start.elapsed().as_micros() as f64 / 1000.0
}
