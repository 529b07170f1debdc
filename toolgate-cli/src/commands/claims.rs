//! `toolgate claims`: holds a payload's claims against the sealed record.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use toolgate::claims::provably::Provably;
use toolgate::claims::{ClaimOutcome, Evaluation, EvidenceKind, EvidenceSource, Exported, Stored};
use toolgate::journal::{
    Location, RecordedEvaluation, RunRecord, SigningKey, StoreError, TrustedKeys,
};
use toolgate::record::Json;
use toolgate::{HandoffPayload, Store, evaluate_handoff};

use super::audit::Keys;
use crate::input;
use crate::output::{self, Output, Table};
use crate::place::Place;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Evaluate a payload's claims; exits with 1 unless the outcome is PASS
    Evaluate {
        /// The payload, as JSON; `-` for standard input
        file: PathBuf,
        /// A file from `audit export`, to take the evidence from in place of the store
        #[arg(long, value_name = "EXPORT")]
        run: Option<PathBuf>,
        /// Also have the Provably backend prove the evidence, and fetch the query records that claims cite
        #[arg(long)]
        provably: bool,
        #[command(flatten)]
        keys: Keys,
    },
}

impl Command {
    pub(crate) async fn run(self, place: &Place, output: Output) -> anyhow::Result<()> {
        let Self::Evaluate {
            file,
            run,
            provably,
            keys,
        } = self;
        let payload: HandoffPayload =
            input::json(&file, "a payload, {\"run_id\": .., \"claims\": [..]}")?;
        let provably = provably.then(Provably::from_env).transpose()?;
        let evaluation = match run {
            Some(export) => {
                let run = RunRecord::import(&input::text(&export)?)
                    .context(export.display().to_string())?;
                evaluate(
                    &payload,
                    &Exported {
                        run: &run,
                        keys: &keys.trusted(place)?,
                    },
                    provably,
                )
                .await
            }
            None => against_store(&payload, place, &keys, provably).await?,
        };
        output.show(&evaluation, || report(&evaluation))?;
        ensure!(
            evaluation.outcome == ClaimOutcome::Pass,
            "the outcome is {}",
            evaluation.outcome
        );
        Ok(())
    }
}

async fn against_store(
    payload: &HandoffPayload,
    place: &Place,
    keys: &Keys,
    provably: Option<Provably>,
) -> anyhow::Result<Evaluation> {
    let cites_records = payload.claims.iter().any(|claim| claim.query_id.is_some());
    let store = match place.open_existing().await {
        // A payload from Provably's SDK rests on no store.
        Err(StoreError::Missing(_)) if cites_records => Store::memory()?,
        store => store?,
    };
    let keys = match keys.trusted(place) {
        // A claim that does need a key then says so itself.
        Err(_) if cites_records => TrustedKeys::default(),
        keys => keys?,
    };
    let stored = Stored {
        store: &store,
        keys: &keys,
    };
    let key = match store.location() {
        // A key file on this machine need not be one that the fleet's audits trust.
        Location::Postgres(_) => SigningKey::from_env()?,
        location => location.signing_key()?,
    };
    if let Some(key) = &key {
        return Ok(evaluate(payload, &stored.recording(key), provably).await);
    }
    if !cites_records {
        output::note(format_args!(
            "The result is not recorded with the run, since {} is not set.",
            SigningKey::VARIABLE
        ));
    }
    Ok(evaluate(payload, &stored, provably).await)
}

async fn evaluate(
    payload: &HandoffPayload,
    source: &impl EvidenceSource,
    provably: Option<Provably>,
) -> Evaluation {
    match provably {
        Some(provably) => evaluate_handoff(payload, &provably.proving(source)).await,
        None => evaluate_handoff(payload, source).await,
    }
}

/// What `runs show` says of an evaluation that was recorded beside its run.
pub(super) fn describe(recorded: &RecordedEvaluation) -> String {
    let RecordedEvaluation { at, id, .. } = recorded;
    let Some(evaluation) = &recorded.evaluation else {
        let problem = recorded.problem.as_deref().unwrap_or_default();
        return format!("NOT VERIFIED: {problem}");
    };
    let mut text = format!("{} at {at}, in run {id}", evaluation.outcome);
    let mut claims = evaluation.per_claim.iter();
    if let Some(claim) = claims.find(|claim| claim.result == evaluation.outcome)
        && claim.result != ClaimOutcome::Pass
    {
        let claimed = claim.claimed.as_ref().map_or("nothing", Json::get);
        let found = claim.recorded.as_ref().map_or("nothing", Json::get);
        text += &format!(
            ": {} {} is claimed as {claimed:.80}, and recorded as {found:.80}",
            claim.action_name, claim.json_path
        );
    }
    text
}

fn report(evaluation: &Evaluation) -> impl Iterator<Item = String> {
    let mut table = Table::new(
        [
            "RESULT", "ACTION", "PATH", "CLAIMED", "RECORDED", "EVIDENCE", "DETAIL",
        ],
        "No claims.",
    );
    for claim in &evaluation.per_claim {
        let claimed = claim.claimed.as_ref().map_or("-", Json::get);
        let recorded = claim.recorded.as_ref().map_or("-", Json::get);
        let evidence = match claim.evidence {
            Some(EvidenceKind::HttpIntercept) => claim.source_url.as_deref().unwrap_or("HTTP"),
            Some(EvidenceKind::ToolOutput) => "tool output",
            None => "-",
        };
        let detail = claim.detail.as_deref().unwrap_or_default();
        table.row([
            &claim.result,
            &claim.action_name,
            &claim.json_path,
            &claimed,
            &recorded,
            &evidence,
            &detail,
        ]);
    }
    let outcome = format!(
        "{}. Only the listed claims are checked, not the prose.",
        evaluation.outcome
    );
    table
        .into_iter()
        .chain(evaluation.errors.clone())
        .chain([outcome])
}
