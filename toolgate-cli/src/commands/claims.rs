//! `toolgate claims`: holds a payload's claims against the sealed record.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use toolgate::claims::provably::Provably;
use toolgate::claims::{ClaimOutcome, Evaluation, EvidenceKind, EvidenceSource, Exported, Stored};
use toolgate::journal::RunRecord;
use toolgate::record::Json;
use toolgate::{HandoffPayload, evaluate_handoff};

use super::audit::Keys;
use crate::input;
use crate::output::{Output, Table};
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
        /// Also have the Provably backend prove the evidence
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
            None => {
                let store = place.open_existing().await?;
                evaluate(
                    &payload,
                    &Stored {
                        store: &store,
                        keys: &keys.trusted(place)?,
                    },
                    provably,
                )
                .await
            }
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
