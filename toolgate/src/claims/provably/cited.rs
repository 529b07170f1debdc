//! Fetches the query records that another program's payload cites, and has their proofs verified.

use std::collections::BTreeSet;

use ::http::Method;
use futures_util::StreamExt as _;
use serde::Deserialize as _;
use serde_json::Value;

use super::backend::Backend;
use super::prove::{CONCURRENCY, Table, verify};
use super::{Credential, Provably, ProvablyError, Scheme};
use crate::claims::query_records::QueryRecord;
use crate::claims::sdk::is_query_id;
use crate::claims::{
    ClaimOutcome, Evidence, EvidenceSource, HandoffPayload, NoEvidence, QueryRecords,
};
use crate::record::{EndpointIndex, Json, RunId};

/// On its own, the backend is a source for claims that cite a query record, as those of Provably's SDK do.
impl EvidenceSource for Provably {
    async fn evidence(&self, run: RunId) -> Result<Evidence, NoEvidence> {
        Err(NoEvidence::error(format_args!(
            "a claim with no query_id rests on the record of run {run}, and no store was given; \
             use `provably.proving(&runner)`"
        )))
    }

    async fn query_records(&self, payload: &HandoffPayload) -> QueryRecords {
        let claims = payload.claims.iter();
        let ids: BTreeSet<_> = claims.filter_map(|claim| claim.query_id.clone()).collect();
        if ids.is_empty() {
            return QueryRecords::default();
        }
        let deadline = self.deadline();
        let reader = &deadline.run(self.reader(payload)).await;
        let read = |id: String| async move {
            let record = match reader {
                Ok(reader) => deadline.run(reader.read(&id)).await,
                Err(error) => Err(error.clone()),
            };
            (
                id,
                record.unwrap_or_else(|error| Err(NoEvidence::error(error))),
            )
        };
        let records = futures_util::stream::iter(ids).map(read);
        QueryRecords(records.buffer_unordered(CONCURRENCY).collect().await)
    }
}

struct Reader {
    /// With an integration's key.
    backend: Backend,
    trusted: Option<EndpointIndex>,
}

impl Provably {
    async fn reader(&self, payload: &HandoffPayload) -> Result<Reader, ProvablyError> {
        // Anyone can open an organisation, and have whatever they like proved in it.
        let own = self.backend.org();
        if let Some(cited) = &payload.provably_org_id
            && !cited.eq_ignore_ascii_case(own)
        {
            return Err(ProvablyError::Setup(format!(
                "the payload cites records of the organisation {cited:.64}, and only those of {own} are trusted here; \
                 check PROVABLY_ORG_ID"
            )));
        }
        let credential = match &payload.integration_key {
            Some(key) => Credential {
                secret: key.0.clone(),
                scheme: Scheme::ApiKey,
            },
            None => self.setup().await?.integration.clone(),
        };
        Ok(Reader {
            backend: self.backend.with(credential),
            trusted: self.active_endpoints().await?,
        })
    }
}

impl Reader {
    /// The outer error is an outage, and the inner one a record that is no evidence.
    async fn read(&self, id: &str) -> Result<Result<QueryRecord, NoEvidence>, ProvablyError> {
        let caught = |problem| NoEvidence {
            outcome: ClaimOutcome::Caught,
            problem,
        };
        if !is_query_id(id) {
            return Ok(Err(NoEvidence::error("the query_id is not an id")));
        }
        let (proof, result) = verify(&self.backend, id).await?;
        if !proof.is_verified() {
            let problem = format!("Provably's proof of query {id} does not verify");
            return Ok(Err(caught(problem)));
        }
        let mut record = match unwrap(&result) {
            Ok(record) => record,
            Err(lack) => return Ok(Err(caught(format!("Provably's query {id} proves {lack}")))),
        };
        if record
            .source_url
            .as_ref()
            .is_some_and(|url| !self.trusts(url))
        {
            let problem = "the endpoint is not active in the table trusted_endpoints";
            return Ok(Err(caught(problem.into())));
        }
        // The SDK keeps a URL as it was requested, and its query may hold a key.
        if let Some(url) = &mut record.source_url {
            *url = without_secrets(url);
        }
        record.proof_time_ms = proof.execution_time_ms.unwrap_or_default();
        record.verify_time_ms = proof.verification_time_ms.unwrap_or_default();
        Ok(Ok(record))
    }

    /// The table's entries name no method.
    fn trusts(&self, source_url: &str) -> bool {
        let Some(index) = &self.trusted else {
            return true;
        };
        let url = source_url.parse();
        url.is_ok_and(|url| index.check(Method::GET.as_str(), &url).is_allowed())
    }
}

fn without_secrets(source_url: &str) -> String {
    match url::Url::parse(source_url) {
        Ok(url) if url.has_host() => url.origin().ascii_serialization() + url.path(),
        _ => source_url.to_owned(),
    }
}

/// As in the SDK, the evidence is an aggregate's value, or else the first row's `raw_response` or only cell.
fn unwrap(result: &Value) -> Result<QueryRecord, &'static str> {
    let of = |cell: &Value| QueryRecord {
        response: response_in(cell),
        action_name: None,
        call_ref: None,
        source_url: None,
        proof_time_ms: 0.0,
        verify_time_ms: 0.0,
    };
    if result["type"] == "aggregate" {
        return Ok(of(&result["value"]));
    }
    let table = Table::deserialize(&result["value"]).map_err(|_| "no table")?;
    let cells = table.rows.first().ok_or("no row")?;
    let response = match (table.cell(cells, "raw_response"), &cells[..]) {
        (Some(cell), _) | (None, [cell]) => cell,
        _ => return Err("a row with no raw_response"),
    };
    let text = |name| Some(table.cell(cells, name)?.as_str()?.to_owned());
    Ok(QueryRecord {
        action_name: text("action_name"),
        call_ref: text("call_ref"),
        source_url: text("source_url"),
        ..of(response)
    })
}

fn response_in(cell: &Value) -> Json {
    let text = cell.as_str().map(str::trim_start);
    let container = text.filter(|text| text.starts_with(['{', '[']));
    let parsed = container.and_then(|text| Json::parse(text).ok());
    parsed.unwrap_or_else(|| Json::from(cell))
}
