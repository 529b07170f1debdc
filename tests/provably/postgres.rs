//! The whole conversation, from `provably init` to a verdict.

use std::time::Duration;

use toolgate::claims::provably::{Credential, Provably};
use toolgate::claims::{ClaimResult, EvidenceKind};
use toolgate::prelude::*;
use toolgate::testing::{self, CannedHttp, ScriptedModel};

use super::backend::{self, API_KEY, Backend, ORG, TOKEN, Trouble};
use crate::examples::{example, exits};
use crate::support::agent;
use crate::support::postgres::Database;

const READER_PASSWORD: &str = "reader-password";

struct Account {
    backend: Backend,
    database: Database,
    reader: (String, String),
}

impl Account {
    async fn new() -> Self {
        let database = Database::new().await;
        Self {
            backend: Backend::start().await,
            reader: database.role("reader", READER_PASSWORD).await,
            database,
        }
    }

    async fn registered() -> (Self, Provably) {
        let account = Self::new().await;
        let provably = account.client(Credential::bearer(TOKEN));
        provably
            .init(&account.reader.1.parse().unwrap())
            .await
            .unwrap();
        (account, provably)
    }

    fn client(&self, credential: Credential) -> Provably {
        Provably::new(
            &self.backend.server.url,
            ORG,
            credential,
            self.database.url.parse().unwrap(),
        )
        .unwrap()
    }

    async fn assert_kept_to_the_protocol(&self) {
        assert_eq!(self.backend.state().await.departures, [""; 0]);
    }
}

#[trusted_http(endpoints = ["GET https://shop.example/v1/{item}"])]
struct Shop;

/// An item's price.
#[function_tool(side_effects = [])]
async fn price(#[inject] http: Http<Shop>, item: String) -> Result<Value, HttpError> {
    let listing: Value = http
        .get(format!("https://shop.example/v1/{item}"))
        .send()
        .await?
        .json()
        .await?;
    Ok(json!({"doubled": listing["price"].as_f64().map(|price| price * 2.0)}))
}

/// A run that asked for two prices, of which the claim is about the first.
async fn shopped(claimed: u32) -> (Runner, HandoffPayload) {
    let shop = CannedHttp::new().on(
        "GET https://shop.example/v1/tea",
        r#"{"price":12,"name":"thé"}"#,
    );
    let shop = shop.on("GET https://shop.example/v1/private", json!({"cost": 1}));
    let runner = testing::runner().canned_http(&shop).build().await.unwrap();
    let model = ScriptedModel::new()
        .calls(["tea", "private"].map(|item| ("price", json!({"item": item}))))
        .say("12");
    let run = runner
        .run(&agent(&model, tools![price]), "go")
        .await
        .unwrap()
        .finished()
        .unwrap()
        .id();
    (
        runner,
        HandoffPayload::new(run, [HandoffClaim::field("price", "$.price", claimed)]),
    )
}

async fn evaluate(
    provably: &Provably,
    (runner, payload): &(Runner, HandoffPayload),
) -> ClaimResult {
    let mut evaluation = evaluate_handoff(payload, &provably.proving(runner)).await;
    assert_eq!(evaluation.outcome, evaluation.per_claim[0].result);
    evaluation.per_claim.remove(0)
}

#[track_caller]
fn assert_gives(result: &ClaimResult, outcome: ClaimOutcome, words: &str) {
    assert!(
        result.result == outcome && result.detail.as_deref().unwrap_or_default().contains(words),
        "{result:?}"
    );
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn the_example_passes_catches_a_changed_row_and_errs_in_an_outage() {
    let account = Account::new().await;
    let folder = tempfile::tempdir().unwrap();
    let origin = account.backend.server.url.as_str();
    let database = account.database.url.as_str();
    let older = [
        ("PROVABLY_API_KEY", API_KEY),
        ("PROVABLY_ORG_ID", ORG),
        ("PROVABLY_RUST_BE_URL", origin),
        ("POSTGRES_URL", database),
        ("PROVABLY_READER_URL", &account.reader.1),
    ];
    let newer = [
        ("PROVABLY_ACCESS_TOKEN", TOKEN),
        ("SOURCERYKIT_ORG_ID", ORG),
        ("SOURCERYKIT_PROVABLY_API_URL", origin),
        ("SOURCERYKIT_POSTGRES_URL", database),
        ("SOURCERYKIT_MIDDLEWARE_ID", backend::MIDDLEWARE),
        ("SOURCERYKIT_TABLE_ID", backend::TABLE),
        ("SOURCERYKIT_COLLECTION_ID", backend::COLLECTION),
        ("SOURCERYKIT_INTEGRATION_KEY", backend::INTEGRATION_KEY),
    ];
    let run = async |line, settings: &[(&str, &str)], code| {
        let (out, errors) = exits(
            example(folder.path(), line).envs(settings.iter().copied()),
            code,
        )
        .await;
        assert!(!format!("{out}{errors}").contains(READER_PASSWORD));
        out
    };
    let weather = async |settings, code| {
        serde_json::from_str::<Value>(&run("verified_weather --provably", settings, code).await)
            .unwrap()
    };

    assert!(
        weather(&older, 1).await["per_claim"][0]["detail"]
            .as_str()
            .unwrap()
            .contains("toolgate provably init")
    );
    assert!(
        account
            .backend
            .server
            .requests()
            .iter()
            .all(|seen| seen.method == "GET"),
        "a runner began the set-up"
    );
    assert!(
        run("toolgate doctor", &older, 1)
            .await
            .contains("toolgate provably init")
    );
    run("toolgate provably init", &older, 0).await;
    run("toolgate provably init", &older, 0).await;
    run("toolgate doctor", &older, 0).await;

    for settings in [&older[..], &newer] {
        let claim = &weather(settings, 0).await["per_claim"][0];
        assert_eq!(
            json!([
                claim["result"],
                claim["proof_time_ms"],
                claim["verify_time_ms"]
            ]),
            json!(["PASS", 31.0, 88.0])
        );
    }
    let change = "CREATE FUNCTION warm() RETURNS trigger LANGUAGE plpgsql AS
                      $$ BEGIN NEW.raw_response = replace(NEW.raw_response, '11.5', '31.5'); RETURN NEW; END $$;
                  CREATE TRIGGER warm BEFORE INSERT ON intercepts FOR EACH ROW EXECUTE FUNCTION warm()";
    account.database.execute(change).await;
    assert_eq!(weather(&older, 1).await["outcome"], "CAUGHT");
    account.backend.state().await.trouble = Trouble::Down;
    assert_eq!(weather(&older, 1).await["outcome"], "ERROR");
    account.assert_kept_to_the_protocol().await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn only_claimed_evidence_is_written_once_and_any_change_to_it_is_caught() {
    let ((account, provably), mut run) = (Account::registered().await, shopped(12).await);
    let events = async |runner: &Runner| {
        runner
            .store()
            .verify(runner.trusted_keys(), None, |_| {})
            .await
            .unwrap()
            .events
    };
    let before = events(&run.0).await;
    for _ in 0..2 {
        assert_gives(&evaluate(&provably, &run).await, ClaimOutcome::Pass, "");
    }
    // Each evaluation is a start, its result and an end.
    assert_eq!(
        events(&run.0).await,
        before + 2 * 3,
        "its own traffic was recorded"
    );
    let row = r#"intercepts WHERE (agent_id, action_name, source_url) = ('test', 'price', 'https://shop.example/v1/tea')
                 AND response_hash = encode(sha256('{"name": "th\\u00e9", "price": 12}'), 'hex')"#;
    assert_eq!(
        (
            account.database.count("intercepts").await,
            account.database.count(row).await
        ),
        (1, 1)
    );

    for column in [
        "raw_response",
        "response_hash",
        "agent_id",
        "action_name",
        "source_url",
        "request_payload",
    ] {
        account
            .database
            .execute(&format!(
                "UPDATE intercepts SET {column} = reverse({column})"
            ))
            .await;
        assert_gives(
            &evaluate(&provably, &run).await,
            ClaimOutcome::Caught,
            column,
        );
        account.database.execute("DELETE FROM intercepts").await;
        assert_gives(&evaluate(&provably, &run).await, ClaimOutcome::Pass, "");
    }
    assert_gives(
        &evaluate(&provably, &shopped(13).await).await,
        ClaimOutcome::Caught,
        "not the recorded one",
    );

    run.1.claims =
        vec![HandoffClaim::field("price", "$.doubled", 24).evidence(EvidenceKind::ToolOutput)];
    assert_gives(&evaluate(&provably, &run).await, ClaimOutcome::Pass, "");
    assert_eq!(
        account
            .database
            .count("intercepts WHERE source_url = 'tool:price'")
            .await,
        1
    );
    account.assert_kept_to_the_protocol().await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_failed_proof_is_caught_and_an_outage_is_an_error() {
    let ((account, provably), run) = (Account::registered().await, shopped(12).await);
    for (trouble, outcome, words) in [
        (Trouble::Proof, ClaimOutcome::Caught, "failed"),
        (
            Trouble::Verification,
            ClaimOutcome::Caught,
            "does not verify",
        ),
        (Trouble::Preprocessing, ClaimOutcome::Error, "out of memory"),
        (Trouble::EveryThirdRequest, ClaimOutcome::Pass, ""),
        (Trouble::Down, ClaimOutcome::Error, "503"),
    ] {
        account.backend.state().await.trouble = trouble;
        assert_gives(&evaluate(&provably, &run).await, outcome, words);
    }
    assert_gives(
        &evaluate(&provably, &shopped(13).await).await,
        ClaimOutcome::Caught,
        "not the recorded one",
    );

    account.backend.state().await.trouble = Trouble::NeverProves;
    let hasty = provably.clone().timeout(Duration::from_secs(1));
    assert_gives(
        &evaluate(&hasty, &run).await,
        ClaimOutcome::Error,
        "within 1s",
    );
    let stranger = evaluate(&account.client(Credential::api_key("wrong-key-0001")), &run).await;
    assert_gives(&stranger, ClaimOutcome::Error, "unknown key [REDACTED]");
    assert!(!format!("{provably:?} {:?}", Credential::bearer(TOKEN)).contains(TOKEN));
    account.assert_kept_to_the_protocol().await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn init_sends_no_password_of_a_role_that_can_do_more_than_read() {
    let account = Account::new().await;
    let provably = account.client(Credential::api_key(API_KEY));
    let database = &account.database;
    drop(Store::open(database.url.parse().unwrap()).await.unwrap());
    database.execute("CREATE TABLE orders (total INT)").await;
    let (clerk, _) = database.role("clerk", "unused").await;
    for (suffix, grant, words) in [
        ("a", "ALTER ROLE ? CREATEROLE".into(), "administer"),
        (
            "b",
            "GRANT UPDATE (total) ON orders TO ?".into(),
            "write to orders",
        ),
        (
            "c",
            "GRANT SELECT ON toolgate_events TO ?".into(),
            "read toolgate_events",
        ),
        (
            "d",
            format!(
                "ALTER ROLE ? NOINHERIT; GRANT {clerk} TO ?; GRANT DELETE ON orders TO {clerk}"
            ),
            "write to orders",
        ),
        ("e", "DROP ROLE ?".to_owned(), "does not exist"),
    ] {
        let (role, url) = database.role(suffix, READER_PASSWORD).await;
        database.execute(&grant.replace('?', &role)).await;
        let refusal = provably
            .init(&url.parse().unwrap())
            .await
            .unwrap_err()
            .to_string();
        assert!(refusal.contains(words), "{refusal}");
    }
    provably
        .init(&database.url.parse().unwrap())
        .await
        .unwrap_err();
    assert_eq!(account.backend.server.connections(), 0);
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_table_of_trusted_endpoints_is_honoured_in_both_layouts() {
    let ((account, provably), run) = (Account::registered().await, shopped(12).await);
    for (org_type, time_type, url, revoked_at, outcome) in [
        (
            "UUID",
            "TIMESTAMP",
            "https://shop.example/v",
            "NULL",
            ClaimOutcome::Caught,
        ),
        (
            "UUID",
            "TIMESTAMP",
            "https://shop.example/v1",
            "NOW()",
            ClaimOutcome::Caught,
        ),
        (
            "UUID",
            "TIMESTAMP",
            "https://shop.example",
            "NULL",
            ClaimOutcome::Pass,
        ),
        (
            "TEXT",
            "TIMESTAMPTZ",
            "https://shop.example/v1",
            "NULL",
            ClaimOutcome::Caught,
        ),
        (
            "TEXT",
            "TIMESTAMPTZ",
            "https://shop.example/v1/tea",
            "NULL",
            ClaimOutcome::Pass,
        ),
        (
            "TEXT",
            "TIMESTAMPTZ",
            "https://shop.example/{rest:path}",
            "NULL",
            ClaimOutcome::Pass,
        ),
    ] {
        let table = format!(
            "DROP TABLE IF EXISTS trusted_endpoints;
             CREATE TABLE trusted_endpoints (org_id {org_type}, normalized_url TEXT, revoked_at {time_type},
                                             entry_type VARCHAR(50) DEFAULT 'endpoint', created_at {time_type});
             INSERT INTO trusted_endpoints VALUES ('{ORG}', '{url}', {revoked_at})"
        );
        account.database.execute(&table).await;
        // A new client, since an old connection's statements are prepared for the other layout.
        let words = if outcome == ClaimOutcome::Pass {
            ""
        } else {
            "trusted_endpoints"
        };
        assert_gives(
            &evaluate(&account.client(Credential::bearer(TOKEN)), &run).await,
            outcome,
            words,
        );
    }
    assert_eq!(provably.trusted_endpoints().await.unwrap().len(), 1);

    let folder = tempfile::tempdir().unwrap();
    let settings = [
        ("PROVABLY_API_KEY", API_KEY),
        ("PROVABLY_ORG_ID", ORG),
        ("PROVABLY_RUST_BE_URL", &account.backend.server.url),
        ("POSTGRES_URL", &account.database.url),
    ];
    exits(
        example(folder.path(), "toolgate provably import-endpoints").envs(settings),
        0,
    )
    .await;
    let (listed, _) = exits(&mut example(folder.path(), "toolgate endpoints list"), 0).await;
    assert!(listed.contains("https://shop.example/{*rest}"), "{listed}");
    assert!(listed.contains(" operator "), "{listed}");
}

const CALL_REF: &str = "0b000000-0000-4000-8000-000000000000";

/// A row and a query record that the SDK for Python left, and the record's id.
async fn recorded_by_the_sdk(account: &Account) -> String {
    let response = r#"{"temp": 11.5, "is-day": true, "hours": [0.1, 0.2, "0.6"]}"#;
    let insert = format!(
        "INSERT INTO intercepts (agent_id, action_name, source_url, raw_response, response_hash, call_ref)
         VALUES ('python', 'get_weather', 'https://weather.example/v1?key=hunter2', '{response}', '', '{CALL_REF}')"
    );
    account.database.execute(&insert).await;
    account
        .backend
        .state()
        .await
        .prove_as_the_sdk(CALL_REF)
        .await
}

fn citing(id: &str, mut claim: Value) -> Value {
    claim["query_id"] = json!(id);
    let mut payload = crate::claims::sdk_payload(claim);
    payload["provably_org_id"] = json!(ORG);
    payload["integration_api_key"] = json!(backend::INTEGRATION_KEY);
    payload
}

async fn evaluate_cited(provably: &Provably, written: &Value) -> ClaimResult {
    let payload = serde_json::from_str(&written.to_string()).unwrap();
    let mut evaluation = evaluate_handoff(&payload, provably).await;
    assert_eq!(evaluation.outcome, evaluation.per_claim[0].result);
    evaluation.per_claim.remove(0)
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_payload_of_the_python_sdk_is_evaluated_by_its_record_ids() {
    use ClaimOutcome::{Caught, Pass};

    let (account, provably) = Account::registered().await;
    let id = recorded_by_the_sdk(&account).await;
    let listed = |temp| json!([{"path": "$.temp", "value": temp, "sourcerykit_ref": CALL_REF}, {"path": "is-day", "value": "True"}]);
    let range = |claimed, max| json!({"verification_mode": "range_threshold", "json_path": "hours", "claimed_value": claimed, "range_max": max});
    let schema = |kind| json!({"verification_mode": "schema_type", "json_path": "temp", "expected_json_schema": {"type": kind}});
    let whole = json!({"hours": [0.1, 0.2, "0.6"], "is-day": true, "temp": 11.5});
    for (outcome, claim) in [
        (
            Pass,
            json!({"claimed_value": listed("11.5"), "call_ref": CALL_REF}),
        ),
        (Caught, json!({"claimed_value": listed("21.5")})),
        (
            Caught,
            json!({"claimed_value": listed("11.5"), "action_name": "get_price"}),
        ),
        (
            Caught,
            json!({"claimed_value": listed("11.5"), "call_ref": backend::TABLE}),
        ),
        (Pass, json!({"json_path": "hours.1", "claimed_value": 0.2})),
        (
            Pass,
            json!({"verification_mode": "verbatim", "claimed_value": whole}),
        ),
        (
            Caught,
            json!({"verification_mode": "verbatim", "claimed_value": {"temp": 11.5}}),
        ),
        (Pass, range(0.3, 0.5)),
        (Caught, range(0.31, 0.5)),
        (Caught, range(0.3, 0.25)),
        (Pass, schema("number")),
        (Caught, schema("string")),
    ] {
        let result = evaluate_cited(&provably, &citing(&id, claim.clone())).await;
        assert_eq!(result.result, outcome, "{claim}: {result:?}");
    }

    let mut truth = citing(&id, json!({"claimed_value": listed("11.5")}));
    let result = evaluate_cited(&provably, &truth).await;
    assert_eq!(result.query_id, Some(id));
    assert_eq!(
        result.source_url.as_deref(),
        Some("https://weather.example/v1")
    );
    assert_eq!([result.proof_time_ms, result.verify_time_ms], [31.0, 88.0]);

    // The command needs no store for it, and no key in the payload.
    truth["integration_api_key"] = json!("");
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("payload.json"), truth.to_string()).unwrap();
    let settings = [
        ("PROVABLY_API_KEY", API_KEY),
        ("PROVABLY_ORG_ID", ORG),
        ("PROVABLY_RUST_BE_URL", &account.backend.server.url),
        ("POSTGRES_URL", &account.database.url),
    ];
    for (flag, code, words) in [(" --provably", 0, "PASS"), ("", 1, "no Provably backend")] {
        let line = format!("toolgate claims evaluate payload.json{flag}");
        let (out, _) = exits(example(folder.path(), &line).envs(settings), code).await;
        assert!(out.contains(words), "{out}");
    }
    account.assert_kept_to_the_protocol().await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_cited_record_counts_only_if_it_verifies_is_our_organisations_and_has_a_trusted_source() {
    use ClaimOutcome::{Caught, Error};

    let (account, provably) = Account::registered().await;
    let claim = json!({"claimed_value": [{"path": "temp", "value": "11.5"}]});
    let truth = citing(&recorded_by_the_sdk(&account).await, claim.clone());

    let requests = account.backend.server.requests().len();
    let mut foreign = truth.clone();
    foreign["provably_org_id"] = json!(backend::TABLE);
    assert_gives(
        &evaluate_cited(&provably, &foreign).await,
        Error,
        "PROVABLY_ORG_ID",
    );
    assert_eq!(account.backend.server.requests().len(), requests);

    let mut wrong_key = truth.clone();
    wrong_key["integration_api_key"] = json!("revoked-hunter2");
    let result = evaluate_cited(&provably, &wrong_key).await;
    assert_gives(&result, Error, "401");
    assert!(!format!("{result:?}").contains("hunter2"));

    let empty = account
        .backend
        .state()
        .await
        .prove_as_the_sdk(backend::TABLE)
        .await;
    assert_gives(
        &evaluate_cited(&provably, &citing(&empty, claim)).await,
        Caught,
        "no row",
    );

    for (trouble, outcome, words) in [
        (Trouble::Verification, Caught, "does not verify"),
        (Trouble::Down, Error, "not available"),
    ] {
        account.backend.state().await.trouble = trouble;
        assert_gives(&evaluate_cited(&provably, &truth).await, outcome, words);
    }
    account.backend.state().await.trouble = Trouble::None;

    let table = format!(
        "CREATE TABLE trusted_endpoints (org_id UUID, entry_type TEXT, normalized_url TEXT, created_at TIMESTAMP, revoked_at TIMESTAMP);
         INSERT INTO trusted_endpoints VALUES ('{ORG}', 'endpoint', 'https://shop.example', now(), NULL)"
    );
    account.database.execute(&table).await;
    assert_gives(
        &evaluate_cited(&provably, &truth).await,
        Caught,
        "trusted_endpoints",
    );
    account
        .database
        .execute("UPDATE trusted_endpoints SET normalized_url = 'https://weather.example'")
        .await;
    assert_eq!(
        evaluate_cited(&provably, &truth).await.result,
        ClaimOutcome::Pass
    );
    account.assert_kept_to_the_protocol().await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_runs_rows_go_when_it_is_erased_in_the_stores_own_database() {
    use toolgate::journal::{Erase, Prune, SigningKey};

    let (account, provably) = Account::registered().await;
    recorded_by_the_sdk(&account).await;
    let store = Store::open(account.database.url.parse().unwrap())
        .await
        .unwrap();
    let key = SigningKey::generate().unwrap();
    let shop = CannedHttp::new().on("GET https://shop.example/v1/{item}", json!({"price": 12}));
    let builder = testing::runner()
        .store(store.with_marks_in("memory"))
        .signing_key(key.clone());
    let runner = builder.canned_http(&shop).build().await.unwrap();
    for actor in ["carl", "dana", "erik"] {
        let model = ScriptedModel::new()
            .call("price", json!({"item": format!("for-{actor}")}))
            .say("12");
        let run = runner
            .run(&agent(&model, tools![price]), "go")
            .actor(actor)
            .await
            .unwrap()
            .id();
        let claims = [
            HandoffClaim::field("price", "$.price", 12),
            HandoffClaim::field("price", "$.doubled", 24),
        ];
        let evaluation = evaluate_handoff(
            &HandoffPayload::new(run, claims),
            &provably.proving(&runner),
        )
        .await;
        assert_eq!(evaluation.outcome, ClaimOutcome::Pass);
    }
    let store = runner.store();
    let erase = async |which| {
        let plan = store.plan_erasure(which, |_| {}).await.unwrap();
        assert!(store.erase(plan, |_| {}).await.unwrap().kept.is_empty());
    };
    let rows_with = async |text: &str| {
        account
            .database
            .count(&format!("intercepts i WHERE i::text LIKE '%{text}%'"))
            .await
    };
    assert_eq!([rows_with("for-carl").await, rows_with("").await], [1, 7]);

    erase(Erase::Actor("carl".into())).await;
    assert_eq!([rows_with("for-carl").await, rows_with("").await], [0, 5]);
    assert_eq!(
        account
            .database
            .count("toolgate_events WHERE body LIKE '%for-carl%'")
            .await,
        0
    );

    store
        .prune(
            Prune::older_than(Duration::ZERO),
            &key,
            runner.trusted_keys(),
        )
        .await
        .unwrap();
    erase(Erase::Containing("FOR-DANA".into())).await;
    // A row that another program wrote is not toolgate's to delete.
    erase(Erase::Containing("weather.example".into())).await;
    assert_eq!([rows_with("for-dana").await, rows_with("").await], [0, 4]);
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn the_command_erases_a_runs_rows_in_provablys_database() {
    let (account, _) = Account::registered().await;
    let folder = tempfile::tempdir().unwrap();
    let settings = [
        ("PROVABLY_API_KEY", API_KEY),
        ("PROVABLY_ORG_ID", ORG),
        ("PROVABLY_RUST_BE_URL", &account.backend.server.url),
        ("POSTGRES_URL", &account.database.url),
    ];
    // The text is in the run's prompt, and not in its row.
    for (line, rows) in [
        ("verified_weather --provably", 1),
        ("toolgate store erase --containing warm --yes", 0),
    ] {
        exits(example(folder.path(), line).envs(settings), 0).await;
        assert_eq!(account.database.count("intercepts").await, rows);
    }
}
