//! Groups, quorums, edits and tenants, through the API, the inbox and the command.

use serde_json::{Value, json};

use super::server::Served;
use crate::support::{Project, Ran};

const POLICY: &str = r#"
default = "allow"

[tools.refund]
side_effects = ["payment"]
destinations = ["order"]
arguments = ["amount", "memo"]

[[rule]]
name = "large"
tools = ["refund"]
when = "args.amount > 100"
verdict = "defer"
approvers = '"finance" in approver.groups'
editable = ["amount", "memo"]
remember = "session"

[[rule]]
name = "huge"
tools = ["refund"]
when = "args.amount > 1000"
verdict = "defer"
approvers = '"finance" in approver.groups'
quorum = 2
"#;

struct Desk {
    project: Project,
    server: Served,
}

impl Desk {
    fn open() -> Self {
        let project = Project::new();
        project.write("toolgate.toml", POLICY);
        Self {
            server: Served::start(&project),
            project,
        }
    }

    fn token(&self, name: &str, options: &str) -> String {
        let args: Vec<_> = ["tokens", "add", name]
            .into_iter()
            .chain(options.split(' '))
            .collect();
        self.project.run(&args).ok().trim().to_owned()
    }

    fn finance(&self, name: &str) -> String {
        self.token(name, "--role approver --group staff --group finance")
    }

    async fn refund(&self, token: &str, amount: u32) -> Value {
        let call = json!({"tool": "refund", "args": {"order": "A-1", "amount": amount, "memo": "\nTwo\nlines"}});
        self.server
            .post(token, "/api/sessions/chat/calls", &call)
            .await
            .json()
    }

    /// The id of the question that a refund is deferred with.
    async fn question(&self, token: &str, amount: u32) -> String {
        self.refund(token, amount).await["approval"]
            .as_str()
            .unwrap()
            .to_owned()
    }
}

#[tokio::test]
async fn a_quorum_is_reached_through_the_api_and_the_command() {
    let desk = Desk::open();
    let admin = desk.server.admin();
    let emile = desk.finance("Émile");
    let sean = desk.finance("Sean O'Brien");
    desk.project
        .run(&["tokens", "add", "émile", "--role", "approver"])
        .fails_with("has a token already");
    let id = desk.question(admin, 5000).await;
    let path = format!("/api/approvals/{id}");
    let yes = json!({"choice": "approved"});

    desk.server
        .post(admin, &path, &yes)
        .await
        .has(403, &["admin may not answer it", "finance"]);
    let record = desk.server.post(&emile, &path, &yes).await.json();
    assert_eq!(
        json!([record["answer"], record["approvals"][0]["known_by"]]),
        json!([null, "token"])
    );
    desk.server
        .post(&emile, &path, &yes)
        .await
        .has(409, &["approved it already"]);
    desk.server
        .get(&sean, "/")
        .await
        .has(200, &["Rule huge needs 1 more approval", "Émile"]);
    assert_eq!(desk.question(admin, 5000).await, id);

    desk.project
        .run(&["approvals", "approve", &id, "--by", "Sean O'Brien"])
        .fails_with("answer with your token");
    let approve = |token: &str| {
        Ran::of(
            desk.project
                .command(&["approvals", "approve", &id])
                .env("TOOLGATE_TOKEN", token),
        )
    };
    approve(&desk.token("vi", "--role viewer --group finance"))
        .fails_with("needs the role `approver`");
    assert!(approve(&sean).ok().contains("is approved"));
    assert_eq!(desk.refund(admin, 5000).await["verdict"], "ALLOW");
}

#[tokio::test]
async fn an_http_caller_is_never_told_allow_for_arguments_that_were_edited_away() {
    let desk = Desk::open();
    let admin = desk.server.admin();
    let ann = desk.finance("auth0|123");
    let path = format!("/api/approvals/{}", desk.question(admin, 900).await);
    desk.server
        .post(
            &ann,
            &path,
            &json!({"choice": "approved", "args": {"order": "B"}}),
        )
        .await
        .has(403, &["may not edit"]);
    let edit = json!({"choice": "approved", "args": {"amount": 200}, "remember": true});
    desk.server.post(&ann, &path, &edit).await.has(200, &[]);

    for _ in 0..2 {
        let repeated = desk.refund(admin, 900).await;
        assert_eq!(
            json!([repeated["verdict"], repeated["args"]["amount"]]),
            json!(["DEFER", 200])
        );
    }
    assert_eq!(desk.refund(admin, 200).await["verdict"], "ALLOW");
    assert_eq!(
        desk.refund(admin, 300).await["verdict"],
        "ALLOW",
        "it was remembered"
    );
}

#[tokio::test]
async fn the_inbox_and_the_command_take_an_edit() {
    let desk = Desk::open();
    let admin = desk.server.admin();
    let ann = desk.finance("ann");
    let edited = async |id: &str| {
        desk.server
            .get(&ann, &format!("/api/approvals/{id}"))
            .await
            .json()["answer"]["args"]
            .take()
    };

    let id = desk.question(admin, 900).await;
    desk.server
        .get(&ann, "/")
        .await
        .has(200, &["name=\"edit.amount\"", "name=\"remember\""]);
    let path = format!("/approvals/{id}");
    let form = |amount| {
        [
            ("edit.amount", amount),
            ("edit.memo", "\r\nTwo\r\nlines"),
            ("note", ""),
            ("choice", "approved"),
        ]
    };
    desk.server
        .submit(&ann, &path, &form("1,50"))
        .await
        .has(422, &["is not a value for", "\n1,50</textarea>"]);
    desk.server
        .submit(&ann, &path, &form("150"))
        .await
        .has(303, &[]);
    assert_eq!(
        edited(&id).await,
        json!({"order": "A-1", "amount": 150, "memo": "\nTwo\nlines"})
    );

    let id = desk.question(admin, 800).await;
    desk.project
        .run(&[
            "approvals",
            "approve",
            &id,
            "--token",
            &ann,
            "--args",
            r#"{"amount": 120}"#,
        ])
        .ok();
    assert_eq!(edited(&id).await["amount"], 120);
}

#[tokio::test]
async fn a_tenants_token_is_confined_in_every_page_count_and_api() {
    let desk = Desk::open();
    let server = &desk.server;
    let acme = desk.token("ann", "--role admin --group finance --tenant acme");
    let globex = desk.token("ann", "--role admin --group finance --tenant globex");
    server
        .post(
            &acme,
            "/api/sessions/chat/input",
            &json!({"text": "Acme's secret"}),
        )
        .await
        .has(200, &[]);
    let id = desk.question(&acme, 900).await;
    let run = server.get(&acme, "/api/approvals").await.json()[0]["run_id"]
        .as_str()
        .unwrap()
        .to_owned();
    server
        .get(&acme, "/metrics")
        .await
        .has(200, &["toolgate_pending_calls 1", "{verdict=\"DEFER\"} 1"]);

    for path in [
        "/",
        "/runs",
        "/?view=compact",
        "/runs?tool=refund",
        "/runs?session=chat",
        "/overview",
        "/api/approvals",
        "/metrics",
        "/tools",
        "/endpoints",
    ] {
        let page = server.get(&globex, path).await;
        let has_none = [&run[..8], &id[..8], "Acme", "A-1", "\"DEFER\"} 1"]
            .iter()
            .all(|text| !page.body.contains(text));
        assert!(page.status == 200 && has_none, "{path}: {}", page.body);
    }
    for path in [
        format!("/runs/{run}"),
        format!("/api/approvals/{id}"),
        format!("/approvals/{id}"),
        format!("/approvals/{}", &id[..8]),
        format!("/runs?before={run}"),
    ] {
        server.get(&globex, &path).await.has(404, &[]);
    }
    server
        .post(
            &globex,
            &format!("/api/approvals/{id}"),
            &json!({"choice": "approved"}),
        )
        .await
        .has(404, &[]);
    server
        .submit(
            &globex,
            &format!("/approvals/{id}"),
            &[("choice", "approved")],
        )
        .await
        .has(404, &[]);
    server
        .submit(
            &globex,
            "/endpoints/add",
            &[("endpoint", "https://evil.example/")],
        )
        .await
        .has(409, &["every tenant"]);
    assert_ne!(
        desk.question(&globex, 900).await,
        id,
        "the same key is another session"
    );
    assert_eq!(
        server
            .get(server.admin(), "/api/approvals")
            .await
            .json()
            .as_array()
            .unwrap()
            .len(),
        2
    );
}
