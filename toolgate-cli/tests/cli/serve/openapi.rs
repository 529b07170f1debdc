//! `docs/openapi.json`, against what the real server takes and answers.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use toolgate::journal::Role;

use super::server::{Got, Served};
use crate::support::Project;

static DOCUMENT: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../../../docs/openapi.json")).unwrap());

const POLICY: &str = r#"
[tools.refund]
side_effects = ["payment"]

[[rule]]
tools = ["refund"]
when = 'args.amount <= 100'
verdict = "allow"

[[rule]]
tools = ["refund"]
when = 'args.amount > 100 && args.amount <= 1000'
verdict = "defer"
"#;

const INPUT: &str = "/api/sessions/chat/input";
const CALLS: &str = "/api/sessions/chat/calls";

/// One method of one path in the document.
struct Operation {
    method: Method,
    template: &'static str,
    spec: &'static Value,
}

impl Operation {
    fn all() -> Vec<Self> {
        let mut all = Vec::new();
        for (template, item) in DOCUMENT["paths"].as_object().unwrap() {
            for (method, spec) in item
                .as_object()
                .unwrap()
                .iter()
                .filter(|(key, _)| *key != "parameters")
            {
                all.push(Self {
                    method: method.to_uppercase().parse().unwrap(),
                    template,
                    spec,
                });
            }
        }
        all
    }

    fn find(method: &Method, path: &str) -> Self {
        let found = Self::all()
            .into_iter()
            .find(|operation| operation.method == method && operation.serves(path));
        found.unwrap_or_else(|| panic!("{method} {path} is not documented"))
    }

    fn serves(&self, path: &str) -> bool {
        let mut segments = self.template.split('/').zip(path.split('/'));
        self.template.split('/').count() == path.split('/').count()
            && segments.all(|(wanted, given)| wanted == given || wanted.starts_with('{'))
    }

    /// A path that is well formed, and names no call or approval that exists.
    fn some_path(&self) -> String {
        let path = self
            .template
            .replace("{key}", "chat")
            .replace("{call}", "call_999");
        path.replace("{id}", "00000000-0000-4000-8000-000000000000")
    }

    fn takes(&self, body: &Value) -> bool {
        problems(
            &self.spec["requestBody"]["content"]["application/json"]["schema"],
            body,
        )
        .is_empty()
    }

    /// Asserts that the document has the answer's status, headers, media type and body.
    fn assert_describes(&self, got: &Got) {
        let label = format!(
            "{} {} gave {} {}",
            self.method, self.template, got.status, got.body
        );
        let response = resolve(&self.spec["responses"][got.status.to_string()]);
        assert!(
            response.is_object(),
            "{label}: the status is not documented"
        );
        for name in response["headers"]
            .as_object()
            .into_iter()
            .flat_map(|headers| headers.keys())
        {
            assert!(
                got.headers.contains_key(name),
                "{label}: there is no {name}"
            );
        }
        let media_type = got.header("content-type").split(';').next().unwrap();
        let schema = &response["content"][media_type]["schema"];
        assert!(
            schema.is_object(),
            "{label}: {media_type} is not documented"
        );

        let body = if media_type == "application/json" {
            got.json()
        } else {
            got.body.as_str().into()
        };
        assert_eq!(problems(schema, &body), [""; 0], "{label}");
        // Answers' schemas are open, so that clients survive a new field. This makes sure that it gets documented.
        if let Some(fields) = body.as_object() {
            assert_eq!(
                fields
                    .keys()
                    .find(|name| !properties(schema).contains(name.as_str())),
                None,
                "{label}"
            );
        }
    }
}

fn resolve(value: &'static Value) -> &'static Value {
    match value["$ref"].as_str() {
        Some(reference) => DOCUMENT.pointer(reference.trim_start_matches('#')).unwrap(),
        None => value,
    }
}

fn properties(schema: &'static Value) -> BTreeSet<&'static str> {
    let schema = resolve(schema);
    let own = schema["properties"]
        .as_object()
        .into_iter()
        .flat_map(|properties| properties.keys());
    let of_parts = schema["allOf"]
        .as_array()
        .into_iter()
        .flatten()
        .flat_map(properties);
    own.map(String::as_str).chain(of_parts).collect()
}

fn problems(schema: &Value, instance: &Value) -> Vec<String> {
    let rooted = json!({"allOf": [schema], "components": DOCUMENT["components"]});
    let validator = jsonschema::draft202012::options()
        .should_validate_formats(true)
        .build(&rooted)
        .unwrap();
    validator
        .iter_errors(instance)
        .map(|error| error.to_string())
        .collect()
}

/// A client that checks every answer against the document.
struct Api {
    server: Served,
    project: Project,
}

impl Api {
    fn start() -> Self {
        let project = Project::new();
        project.write("toolgate.toml", POLICY);
        Self {
            server: Served::start(&project),
            project,
        }
    }

    fn as_admin(&self, method: Method, path: &str) -> RequestBuilder {
        self.server
            .request(method, path)
            .bearer_auth(self.server.admin())
    }

    async fn send(&self, request: RequestBuilder) -> Got {
        let (client, request) = request.build_split();
        let request = request.unwrap();
        let operation = Operation::find(request.method(), request.url().path());
        let got = Got::of(RequestBuilder::from_parts(client, request)).await;
        operation.assert_describes(&got);
        got
    }

    async fn get(&self, path: &str, status: u16) -> Got {
        let got = self.send(self.as_admin(Method::GET, path)).await;
        got.has(status, &[]);
        got
    }

    /// Posts a body that the document allows.
    async fn post(&self, path: &str, body: Value, status: u16) -> Value {
        assert!(
            Operation::find(&Method::POST, path).takes(&body),
            "the document refuses {body}"
        );
        self.send(self.as_admin(Method::POST, path).body(body.to_string()))
            .await
            .has(status, &[])
            .json()
    }

    async fn refund(&self, amount: u32, verdict: &str) -> Value {
        let decision = self
            .post(
                CALLS,
                json!({"tool": "refund", "args": {"amount": amount}}),
                200,
            )
            .await;
        assert_eq!(decision["verdict"], verdict, "{decision}");
        assert_eq!(
            decision.get("question").is_some(),
            verdict == "DEFER",
            "{decision}"
        );
        decision
    }
}

fn result_path(decision: &Value) -> String {
    format!("{CALLS}/{}/result", decision["call"].as_str().unwrap())
}

fn approval_path(decision: &Value) -> String {
    format!("/api/approvals/{}", decision["approval"].as_str().unwrap())
}

#[test]
fn the_document_has_this_version_and_every_route_of_the_api() {
    assert_eq!(DOCUMENT["info"]["version"], env!("CARGO_PKG_VERSION"));
    let literals = include_str!("../../../src/serve/routes.rs")
        .split(".route(")
        .skip(1);
    let routes = literals
        .filter_map(|rest| rest.trim_start().strip_prefix('"')?.split('"').next())
        .filter(|path| path.starts_with("/api/"));
    let served: BTreeSet<_> = routes.chain(["/check", "/healthz"]).collect();
    assert_eq!(
        served,
        Operation::all()
            .iter()
            .map(|operation| operation.template)
            .collect()
    );
}

#[tokio::test]
async fn each_verdict_and_result_of_a_session_is_as_documented() {
    let api = Api::start();
    api.post(INPUT, json!({"text": "Refund me.", "actor": "ann"}), 200)
        .await;
    api.post(INPUT, json!({"text": "Please.", "actor": null}), 200)
        .await;
    api.post(INPUT, json!({"text": "Me too.", "actor": "bob"}), 409)
        .await;

    for result in [
        json!({"output": {"id": 7}}),
        json!({"output": null}),
        json!({"error": "declined"}),
    ] {
        let allowed = api.refund(40, "ALLOW").await;
        api.post(&result_path(&allowed), result.clone(), 200).await;
        api.post(&result_path(&allowed), result, 409).await;
    }
    let denied = api.refund(5000, "DENY").await;
    api.post(&result_path(&denied), json!({"output": 1}), 409)
        .await;
    api.post(&format!("{CALLS}/first/result"), json!({"output": 1}), 404)
        .await;

    assert_eq!(
        api.post(CALLS, json!({"tool": "refund", "args": [40]}), 200)
            .await["verdict"],
        "DENY"
    );
    assert_ne!(
        api.post(CALLS, json!({"tool": "unlabelled"}), 200).await["verdict"],
        "ALLOW"
    );
}

#[tokio::test]
async fn approvals_and_unknown_outcomes_are_as_documented() {
    let api = Api::start();
    api.post(
        INPUT,
        json!({"text": "Refund me.", "actor": {"id": "ann", "role": "clerk", "desk": 4}}),
        200,
    )
    .await;
    let deferred = api.refund(500, "DEFER").await;
    let approval = approval_path(&deferred);
    assert_eq!(
        api.get("/api/approvals", 200).await.json()[0]["id"],
        deferred["approval"]
    );
    assert_eq!(api.get(&approval, 200).await.json()["answer"], Value::Null);

    api.post(&approval, json!({"choice": "happened"}), 409)
        .await;
    api.post(
        &approval,
        json!({"choice": "approved", "note": "x".repeat(16 << 10)}),
        409,
    )
    .await;
    api.post(
        &approval,
        json!({"choice": "approved", "note": "Saw the photo."}),
        200,
    )
    .await;
    api.post(&approval, json!({"choice": "rejected"}), 409)
        .await;
    let allowed = api.refund(500, "ALLOW").await;
    assert_eq!(allowed["approval"], deferred["approval"]);

    api.post(&result_path(&allowed), json!({"unknown": "timed out"}), 200)
        .await;
    let question = approval_path(&api.refund(500, "DEFER").await);
    assert_eq!(
        api.post(&question, json!({"choice": "happened"}), 200)
            .await["kind"],
        "unknown_outcome"
    );
    api.refund(500, "DENY").await;

    let missing = Operation::find(&Method::GET, &approval).some_path();
    api.get(&missing, 404).await;
    api.post(&missing, json!({"choice": "approved"}), 404).await;
}

#[tokio::test]
async fn check_and_health_are_as_documented() {
    let api = Api::start();
    for (amount, decision) in [
        (json!(40), "GO"),
        (json!(500), "DEFER"),
        (json!(5000), "NO_GO"),
        (json!([]), "ERROR"),
    ] {
        let context = json!({"arguments": {"amount": amount}, "actor_id": 7});
        let body = json!({"goal": "Refund", "tools": ["refund"], "side_effects": ["payment"], "context": context});
        assert_eq!(api.post("/check", body, 200).await["decision"], decision);
    }
    api.send(api.server.request(Method::GET, "/healthz"))
        .await
        .has(200, &[]);
    std::fs::remove_file(api.project.database()).unwrap();
    api.get("/healthz", 503).await;
}

#[tokio::test]
async fn the_document_and_the_server_refuse_the_same_bodies() {
    let api = Api::start();
    let result = "/api/sessions/chat/calls/call_1/result";
    let refused = [
        (INPUT, json!({})),
        (INPUT, json!({"text": "Hi", "actor": 7})),
        (INPUT, json!({"text": "Hi", "actor": "a".repeat(513)})),
        (CALLS, json!({"args": {}})),
        (CALLS, json!({"tool": "refund", "side_effects": []})),
        (CALLS, json!({"tool": "a".repeat(257)})),
        (result, json!({})),
        (result, json!({"output": 1, "error": "and not"})),
        (result, json!({"unknown": true})),
        ("/api/approvals/any", json!({"choice": "expired"})),
        (
            "/api/approvals/any",
            json!({"choice": "approved", "by": "ann"}),
        ),
        ("/check", json!({"goal": ""})),
        ("/check", json!({"goal": "a".repeat(8001)})),
        (
            "/check",
            json!({"goal": "Refund", "tools": vec!["refund"; 201]}),
        ),
        (
            "/check",
            json!({"goal": "Refund", "context": {"actor_id": ["ann"]}}),
        ),
    ];
    for (path, body) in refused {
        assert!(
            !Operation::find(&Method::POST, path).takes(&body),
            "the document allows {body}"
        );
        api.send(api.as_admin(Method::POST, path).body(body.to_string()))
            .await
            .has(422, &[]);
    }
}

#[tokio::test]
async fn a_key_has_the_documented_limits() {
    let api = Api::start();
    let longest = DOCUMENT["components"]["parameters"]["Key"]["schema"]["maxLength"]
        .as_u64()
        .unwrap() as usize;
    let keys = [
        ("k".repeat(longest), 200),
        ("k".repeat(longest + 1), 422),
        ("a%2Fb".into(), 200),
        ("%00".into(), 422),
    ];
    for (key, status) in keys {
        api.post(
            &format!("/api/sessions/{key}/input"),
            json!({"text": "Hi"}),
            status,
        )
        .await;
    }
    api.send(api.as_admin(Method::POST, "/api/sessions/%FF/input"))
        .await
        .has(400, &[]);
}

#[tokio::test]
async fn each_body_has_the_documented_limit() {
    let api = Api::start();
    for operation in Operation::all()
        .iter()
        .filter(|operation| operation.method == Method::POST)
    {
        let limit = operation.spec["requestBody"]["x-max-bytes"]
            .as_u64()
            .unwrap() as usize;
        // A body that is read whole is then refused for not being JSON.
        for (size, status) in [(limit, 422), (limit + 1, 413)] {
            let request = api
                .as_admin(Method::POST, &operation.some_path())
                .body("x".repeat(size));
            api.send(request).await.has(status, &[]);
        }
    }
}

#[tokio::test]
async fn each_operation_needs_the_documented_role() {
    let api = Api::start();
    let store = api.project.store().await;
    let mut tokens = Vec::new();
    for role in [Role::Check, Role::Viewer, Role::Approver] {
        tokens.push((
            role,
            store.add_token(&role.to_string(), role).await.unwrap(),
        ));
    }
    for operation in Operation::all()
        .iter()
        .filter(|operation| operation.template != "/healthz")
    {
        let request = || {
            api.server
                .request(operation.method.clone(), &operation.some_path())
        };
        let needed: Role =
            serde_json::from_value(operation.spec["security"][0]["bearer"][0].clone()).unwrap();
        api.send(request()).await.has(401, &[]);
        for (role, token) in &tokens {
            let got = api.send(request().header("x-api-key", token)).await;
            assert_eq!(
                got.status == 403,
                !role.includes(needed),
                "{role} on {}",
                operation.template
            );
        }
    }
    for status in [401; 20].into_iter().chain([429]) {
        api.send(api.server.request(Method::POST, CALLS).bearer_auth("wrong"))
            .await
            .has(status, &[]);
    }
}
