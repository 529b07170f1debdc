//! Has the backend prove the rows that claims rest on, and holds what it proves against the sealed record.

use std::collections::{BTreeMap, HashMap};

use futures_util::StreamExt as _;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use uuid::Uuid;

use super::backend::{Backend, poll};
use super::bootstrap::Setup;
use super::hash::response_hash;
use super::tables::InterceptRow;
use super::{Provably, ProvablyError};
use crate::claims::{
    ClaimOutcome, ClaimResult, Evaluation, Evidence, EvidenceKind, EvidenceSource, HandoffPayload,
    NoEvidence, QueryRecords,
};
use crate::journal::StoreError;
use crate::journal::provably_rows::{Piece, row_id};
use crate::record::{Content, Ending, Intercept, RunId};

/// How many rows are being proved at a time.
pub(super) const CONCURRENCY: usize = 8;

/// A source of evidence whose every piece the backend must prove. [`Provably::proving`] makes one.
///
/// A proof that fails, or that shows another row than the sealed one, is CAUGHT. An outage is ERROR.
#[derive(Debug)]
pub struct Proved<'a, S> {
    pub(super) provably: &'a Provably,
    pub(super) source: &'a S,
}

impl<S: EvidenceSource> EvidenceSource for Proved<'_, S> {
    async fn evidence(&self, run: RunId) -> Result<Evidence, NoEvidence> {
        let mut evidence = self.source.evidence(run).await?;
        let listed = self.provably.active_endpoints().await;
        evidence.also_listed = listed.map_err(NoEvidence::error)?;
        Ok(evidence)
    }

    async fn query_records(&self, payload: &HandoffPayload) -> QueryRecords {
        self.provably.query_records(payload).await
    }

    async fn record(&self, evidence: &Evidence, evaluation: &Evaluation) -> Result<(), StoreError> {
        self.source.record(evidence, evaluation).await
    }

    async fn confirm(&self, evidence: &Evidence, results: &mut [ClaimResult]) {
        self.source.confirm(evidence, results).await;
        let mut rows = BTreeMap::new();
        let mut claims = Vec::new();
        for result in results
            .iter_mut()
            .filter(|result| result.recorded.is_some() && result.query_id.is_none())
        {
            result.proof_time_ms = 0.0;
            result.verify_time_ms = 0.0;
            match rows_of(evidence, result) {
                Ok(own) => {
                    claims.push((
                        result,
                        own.iter().map(|row| row.call_ref).collect::<Vec<_>>(),
                    ));
                    rows.extend(own.into_iter().map(|row| (row.call_ref, row)));
                }
                Err(problem) => worsen(result, ClaimOutcome::Error, problem.to_string()),
            }
        }
        if rows.is_empty() {
            return;
        }
        let proofs = self.provably.prove_all(rows.into_values().collect()).await;
        for (result, own) in claims {
            for call_ref in own {
                match proofs
                    .as_ref()
                    .and_then(|proofs| proofs[&call_ref].as_ref())
                {
                    Err(error) => worsen(result, ClaimOutcome::Error, error.to_string()),
                    Ok(Finding { proof, objection }) => {
                        result.proof_time_ms += proof.execution_time_ms.unwrap_or_default();
                        result.verify_time_ms += proof.verification_time_ms.unwrap_or_default();
                        if let Some(objection) = objection {
                            worsen(result, ClaimOutcome::Caught, objection.clone());
                        }
                    }
                }
            }
        }
    }
}

fn worsen(result: &mut ClaimResult, outcome: ClaimOutcome, detail: String) {
    if outcome > result.result {
        result.result = outcome;
        result.detail = Some(detail);
    }
}

/// Why a claim's evidence cannot be put into a row.
#[derive(Debug, thiserror::Error)]
enum Unprovable {
    #[error("the claim's evidence is not in the record")]
    NotRecorded,
    #[error("the evidence cannot be hashed: {0}")]
    Hash(#[from] serde_json::Error),
    #[error("the claim's evidence has no body to prove")]
    NoBody,
}

/// The rows for what a claim was compared with. Nothing else of the run is copied out of the journal.
fn rows_of(evidence: &Evidence, result: &ClaimResult) -> Result<Vec<InterceptRow>, Unprovable> {
    let (name, actions) = evidence
        .by_action
        .get_key_value(result.action_name.as_str())
        .ok_or(Unprovable::NotRecorded)?;
    let action = actions
        .iter()
        .find(|action| action.call == result.call)
        .ok_or(Unprovable::NotRecorded)?;
    let row = |piece: Piece,
               source_url: String,
               request: Value,
               raw_response: String|
     -> Result<_, Unprovable> {
        let hash = response_hash(&raw_response)?;
        Ok(InterceptRow {
            call_ref: row_id(evidence.origin, action.call, piece),
            agent_id: action.agent.clone(),
            action_name: name.clone(),
            source_url,
            request_payload: request.to_string(),
            raw_response,
            response_hash: hash.to_string(),
        })
    };
    if result.evidence == Some(EvidenceKind::ToolOutput)
        && let Some(output) = &action.output
    {
        return Ok(vec![row(
            Piece::Output,
            format!("tool:{name}"),
            json!({}),
            output.get().into(),
        )?]);
    }
    let mut rows = Vec::new();
    for (index, seen) in action.intercepts.iter().enumerate() {
        if seen.ending == Ending::Complete
            && result.source_url.as_ref() == Some(&seen.url)
            && let Some(response) = raw_response(seen)
        {
            let request = json!({"method": seen.method, "url": seen.url});
            rows.push(row(
                Piece::Exchange(index),
                seen.url.clone(),
                request,
                response,
            )?);
        }
    }
    if rows.is_empty() {
        return Err(Unprovable::NoBody);
    }
    Ok(rows)
}

/// A response as its row holds it, unless the body was not kept.
fn raw_response(seen: &Intercept) -> Option<String> {
    let Some(body) = &seen.response else {
        return Some(json!({"text": ""}).to_string());
    };
    match body.content.as_ref()? {
        Content::Json(json) => Some(json.get().into()),
        Content::Text(text) | Content::Base64(text) => Some(json!({"text": text}).to_string()),
    }
}

/// What came of one row's proof.
struct Finding {
    proof: Proof,
    objection: Option<String>,
}

#[derive(Deserialize)]
struct Job {
    status: String,
    error: Option<String>,
    status_detail: Option<String>,
}

#[derive(Deserialize)]
struct Query {
    query_id: Uuid,
}

#[derive(Deserialize)]
struct Record {
    #[serde(default)]
    result: Value,
    proof: Option<Proof>,
}

#[derive(Deserialize)]
pub(super) struct Proof {
    status: String,
    verification_status: Option<String>,
    pub(super) execution_time_ms: Option<f64>,
    pub(super) verification_time_ms: Option<f64>,
}

impl Proof {
    fn has_verification(&self, word: &str) -> bool {
        let status = self.verification_status.as_ref();
        status.is_some_and(|status| status.eq_ignore_ascii_case(word))
    }

    fn has_failed(&self) -> bool {
        self.status.eq_ignore_ascii_case("failed") || self.has_verification("failed")
    }

    pub(super) fn is_verified(&self) -> bool {
        self.has_verification("verified") && !self.has_failed()
    }
}

#[derive(Deserialize)]
pub(super) struct Table {
    columns: Vec<Column>,
    pub(super) rows: Vec<Vec<Value>>,
}

impl Table {
    pub(super) fn cell<'a>(&self, row: &'a [Value], name: &str) -> Option<&'a Value> {
        let is_wanted = |column: &Column| column.name.eq_ignore_ascii_case(name);
        row.get(self.columns.iter().position(is_wanted)?)
    }
}

#[derive(Deserialize)]
struct Column {
    name: String,
}

fn is_one_of(status: &str, words: &[&str]) -> bool {
    words.iter().any(|word| status.eq_ignore_ascii_case(word))
}

type Findings = HashMap<Uuid, Result<Finding, ProvablyError>>;

impl Provably {
    async fn prove_all(&self, rows: Vec<InterceptRow>) -> Result<Findings, ProvablyError> {
        let deadline = self.deadline();
        let prepare = async {
            let setup = self.setup().await?;
            self.tables.insert(rows.clone()).await?;
            self.preprocess(setup).await?;
            Ok(setup)
        };
        let setup = deadline.run(prepare).await?;
        let prove = |row: InterceptRow| async move {
            (row.call_ref, deadline.run(self.prove(setup, &row)).await)
        };
        Ok(futures_util::stream::iter(rows)
            .map(prove)
            .buffer_unordered(CONCURRENCY)
            .collect()
            .await)
    }

    async fn preprocess(&self, setup: &Setup) -> Result<(), ProvablyError> {
        let path = format!(
            "middlewares/{}/tables/{}/preprocess",
            setup.middleware, setup.table
        );
        let is_over = |job: &Job| !is_one_of(&job.status, &["pending", "processing"]);
        let _preprocessing = self.preprocessing.lock().await;
        // Another process may have a job under way, which began before these rows were written.
        poll(|| async {
            Ok(self
                .backend
                .find(&path)
                .await?
                .as_ref()
                .is_none_or(is_over)
                .then_some(()))
        })
        .await?;
        self.backend
            .post::<IgnoredAny>(&path, &json!({"force": true}))
            .await?;
        let job = poll(|| async { Ok(self.backend.find(&path).await?.filter(is_over)) }).await?;
        if is_one_of(&job.status, &["completed"]) {
            return Ok(());
        }
        let cause = self
            .backend
            .quote(job.error.or(job.status_detail).unwrap_or(job.status));
        Err(ProvablyError::Backend(format!(
            "could not preprocess the table ({cause})"
        )))
    }

    async fn prove(&self, setup: &Setup, row: &InterceptRow) -> Result<Finding, ProvablyError> {
        let query = json!({
            "query": format!("SELECT * FROM intercepts WHERE call_ref = '{}'", row.call_ref),
            "require_proof": true,
            "collection_id": setup.collection,
        });
        let Query { query_id } = self
            .backend
            .post(&format!("middlewares/{}/query", setup.middleware), &query)
            .await?;
        let path = format!("queries/{query_id}");
        let (proof, _) = poll_proof(&self.backend, &path, |proof| {
            is_one_of(&proof.status, &["completed", "failed"])
        })
        .await?;
        if is_one_of(&proof.status, &["failed"]) {
            return Ok(Finding {
                proof,
                objection: Some(format!("Provably's proof of query {query_id} failed")),
            });
        }

        let verifier = self.backend.with(setup.integration.clone());
        let (proof, result) = verify(&verifier, &query_id.to_string()).await?;
        let objection = if proof.is_verified() {
            difference(&result, row)?
                .map(|what| format!("{what} in Provably's query {query_id} is not the sealed one"))
        } else {
            Some(format!(
                "Provably's proof of query {query_id} does not verify"
            ))
        };
        Ok(Finding { proof, objection })
    }
}

/// Has a query's proof verified, and waits for the verdict. Gives the proof and the query's result.
pub(super) async fn verify(
    verifier: &Backend,
    query_id: &str,
) -> Result<(Proof, Value), ProvablyError> {
    let path = format!("queries/{query_id}");
    verifier
        .post::<IgnoredAny>(&format!("{path}/verify"), &json!({}))
        .await?;
    poll_proof(verifier, &path, |proof| {
        proof.is_verified() || proof.has_failed()
    })
    .await
}

async fn poll_proof(
    backend: &Backend,
    path: &str,
    is_done: impl Fn(&Proof) -> bool,
) -> Result<(Proof, Value), ProvablyError> {
    poll(|| async {
        let Record { result, proof } = backend.get(path).await?;
        Ok(proof.filter(&is_done).map(|proof| (proof, result)))
    })
    .await
}

/// What of the proven result is not the row that the sealed record gives.
fn difference(result: &Value, row: &InterceptRow) -> Result<Option<String>, ProvablyError> {
    let unusable = |what: &str| {
        ProvablyError::Backend(format!("proved {what}; check that it reads this database"))
    };
    let table = Table::deserialize(&result["value"]).map_err(|_| unusable("no table"))?;
    let cells = match &table.rows[..] {
        [] => return Err(unusable("no row")),
        [cells] => cells,
        _ => {
            return Ok(Some(
                "more than one row has its call_ref, so the result".into(),
            ));
        }
    };
    let cell = |name: &str| table.cell(cells, name);
    let sealed = [
        ("raw_response", &*row.raw_response),
        ("response_hash", &row.response_hash),
        ("agent_id", &row.agent_id),
        ("action_name", &row.action_name),
        ("source_url", &row.source_url),
        ("request_payload", &row.request_payload),
    ];
    if cell("raw_response").is_none() {
        return Err(unusable("a row with no raw_response"));
    }
    let changed = sealed
        .into_iter()
        .find(|(name, value)| cell(name).is_some_and(|cell| cell != value));
    Ok(changed.map(|(name, _)| format!("the {name}")))
}
