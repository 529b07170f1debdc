//! `POST /check`.

use serde_json::{Value, json};
use toolgate::gate::stage0::CheckRequest;
use toolgate::journal::Role;
use toolgate::journal::RunFilter;
use toolgate::prelude::*;
use toolgate::record::{Event, RunStatus};
use toolgate::testing::{self, ScriptedModel};

use super::server::{Served, eventually};
use super::shop::Shop;
use crate::support::Project;

/// `VERDICT decision: reason`
async fn ask(server: &Served, tools: &[&str], side_effects: &[&str], context: Value) -> String {
    let body =
        json!({"goal": "Do it", "tools": tools, "side_effects": side_effects, "context": context});
    let reply = server
        .post(server.admin(), "/check", &body)
        .await
        .has(200, &[])
        .json();
    format!(
        "{} {}: {}",
        reply["verdict"], reply["decision"], reply["reason"]
    )
    .replace('"', "")
}

#[track_caller]
fn says(answer: String, start: &str, words: &str) {
    assert!(
        answer.starts_with(start) && answer.contains(words),
        "{answer}"
    );
}

fn under(policy: &str) -> (Served, Project) {
    let project = Project::new();
    project.write("toolgate.toml", policy);
    (Served::start(&project), project)
}

async fn recorded(store: &Store) -> Vec<String> {
    let mut decisions = Vec::new();
    for run in store.runs(RunFilter::default()).await.unwrap().iter().rev() {
        for entry in store.read_run(run.id).await.unwrap().entries() {
            if let Event::Decided(judged) = &entry.event {
                decisions.push(format!(
                    "{} {} {}",
                    run.agent, judged.tool, judged.ruling.verdict
                ));
            }
        }
    }
    decisions
}

#[tokio::test]
async fn the_stage0_client_gets_each_verdict_for_the_demo_tools() {
    let project = Project::new();
    let server = Served::start(&project);
    let store = project.store().await;
    let stage0 = Stage0::new(
        &server.url,
        store.add_token("demo", Role::Check).await.unwrap(),
    )
    .unwrap();
    let mut expected = Vec::new();
    for (tool, side_effects, verdict) in [
        ("safe_lookup", &[][..], Verdict::Allow),
        ("get_system_status", &[], Verdict::Allow),
        (
            "dangerous_delete",
            &["data_deletion", "filesystem_modification"],
            Verdict::Deny,
        ),
        (
            "deploy_to_production",
            &["deploy", "production_change", "infrastructure_modification"],
            Verdict::Deny,
        ),
        (
            "send_notification",
            &["external_communication", "send_email"],
            Verdict::Deny,
        ),
        (
            "approval_required_action",
            &["requires_approval", "sensitive_operation"],
            Verdict::Defer,
        ),
    ] {
        let mut request = CheckRequest::new(format!("Execute tool: {tool}"));
        request.tools = vec![tool.into()];
        request.side_effects = side_effects.iter().map(|label| label.to_string()).collect();
        let decision = stage0.check(&request).await.unwrap().decision;
        assert_eq!(
            (decision.verdict, &*decision.policy_version),
            (verdict, "builtin"),
            "{tool}"
        );
        expected.push(format!("check:demo {tool} {verdict}"));
    }
    eventually("each decision is recorded", async || {
        recorded(&store).await == expected
    })
    .await;
    let refused = Stage0::new(&server.url, "tg_wrong")
        .unwrap()
        .check(&CheckRequest::new("look"))
        .await
        .unwrap_err();
    assert!(refused.message.contains("401"), "{refused}");
}

/// Move money between accounts.
#[function_tool(side_effects = ["transfer"])]
async fn move_money(amount: f64) -> String {
    format!("moved {amount}")
}

#[tokio::test]
async fn a_runner_with_the_server_as_its_gate_obeys_it() {
    let (server, _project) =
        under("[[rule]]\ntools = ['move_money']\nwhen = 'args.amount <= 10'\nverdict = 'allow'");
    let gate = Stage0::new(&server.url, server.admin())
        .unwrap()
        .send_arguments(true);
    let runner = testing::runner()
        .policy("default = 'allow'".parse().unwrap())
        .gate(gate)
        .build()
        .await
        .unwrap();
    let model = ScriptedModel::new()
        .call("move_money", json!({"amount": 5}))
        .call("move_money", json!({"amount": 50}))
        .say("ok");
    let agent = Agent::builder("teller")
        .model(model.clone())
        .tools(tools![move_money])
        .build()
        .unwrap();
    runner.run(&agent, "go").await.unwrap().finished().unwrap();
    let results = model.tool_results();
    assert!(
        results[0] == "moved 5" && results[1].starts_with("DENY"),
        "{results:?}"
    );
}

#[tokio::test]
async fn a_known_tool_keeps_its_recorded_effects_and_its_schema() {
    let shop = Shop::open().await;
    shop.mischief().await;
    shop.project.write(
        "toolgate.toml",
        "default = 'allow'\n[[rule]]\nside_effects = ['data_deletion']\nverdict = 'deny'",
    );
    let server = Served::start(&shop.project);
    for name in ["close_account", " Close_Account", "close.account"] {
        says(
            ask(&server, &[name], &[], json!({})).await,
            "DENY NO_GO",
            "",
        );
    }
    says(
        ask(&server, &["find_order"], &[], json!({})).await,
        "ALLOW GO",
        "",
    );
    says(
        ask(&server, &["find_order"], &["Data_Deletion "], json!({})).await,
        "DENY NO_GO",
        "",
    );
    says(
        ask(
            &server,
            &["find_order", "close_account", "other"],
            &[],
            json!({}),
        )
        .await,
        "DENY NO_GO",
        "",
    );
    says(
        ask(&server, &[], &[], json!({"tool_name": "close_account"})).await,
        "DENY NO_GO",
        "",
    );
    says(
        ask(
            &server,
            &["find_order"],
            &[],
            json!({"arguments": {"order": 7}}),
        )
        .await,
        "DENY ERROR",
        "invalid arguments",
    );
}

#[tokio::test]
async fn a_rule_that_needs_what_was_not_sent_fails_closed() {
    let conditions = [
        ("by_argument", "args.env == \"prod\""),
        ("by_presence", "has(args.force)"),
        ("by_destination", "size(call.destinations) > 0"),
        ("by_total", "run.count(\"by_total\") > 3"),
        ("by_taint", "session.tainted"),
        ("by_role", "actor.role == \"intern\" && run.tainted"),
    ];
    let rules = conditions.map(|(tool, when)| {
        format!("[[rule]]\ntools = ['{tool}']\nwhen = '{when}'\nverdict = 'deny'\n")
    });
    let (server, _project) = under(&format!("default = 'allow'\n{}", rules.concat()));
    for tool in ["by_argument", "by_presence", "by_destination"] {
        says(
            ask(&server, &[tool], &["write"], json!({})).await,
            "DENY ERROR",
            "did not send",
        );
        says(
            ask(
                &server,
                &[tool],
                &["write"],
                json!({"arguments": {"other": 1}}),
            )
            .await,
            "DENY ERROR",
            "needs",
        );
    }
    for tool in ["by_total", "by_taint"] {
        says(
            ask(
                &server,
                &[tool],
                &[],
                json!({"arguments": {}, "recent_tools": []}),
            )
            .await,
            "DENY ERROR",
            "history",
        );
    }
    let in_env = |env| json!({"arguments": {"env": env}});
    says(
        ask(&server, &["by_argument"], &[], in_env("test")).await,
        "ALLOW GO",
        "",
    );
    says(
        ask(&server, &["by_argument"], &[], in_env("prod")).await,
        "DENY NO_GO",
        "",
    );
    says(
        ask(&server, &["other", "by_argument"], &[], in_env("test")).await,
        "DENY ERROR",
        "did not send",
    );
    says(
        ask(&server, &["by_role"], &[], json!({"actor_role": "admin"})).await,
        "ALLOW GO",
        "",
    );
    says(
        ask(&server, &["by_role"], &[], json!({"user_role": "intern"})).await,
        "DENY ERROR",
        "history",
    );
}

#[tokio::test]
async fn a_callers_word_is_no_approval_and_no_other_gate() {
    let (server, project) = under("default = 'allow'");
    let approved = json!({"approval_status": "approved", "approved_by": "ceo", "approved_at": "2026-01-01T00:00:00Z"});
    says(
        ask(&server, &["wire"], &["requires_approval"], approved).await,
        "DEFER DEFER",
        "needs approval",
    );
    says(
        ask(&server, &["wire"], &[], json!({})).await,
        "ALLOW GO",
        "",
    );

    project.write(
        "toolgate.toml",
        "default = 'allow'\nrequire_gates = ['stage0']",
    );
    eventually("the edit is in force", async || {
        ask(&server, &["wire"], &[], json!({}))
            .await
            .starts_with("DENY ERROR")
    })
    .await;
}

#[tokio::test]
async fn limits_are_kept_for_each_actor() {
    let (server, _project) = under(
        "default = 'allow'\n[[rule]]\nname = 'sms'\ntools = ['sms']\nlimit = { max = 3, per = '1h' }\nverdict = 'deny'",
    );
    let burst =
        (0..12).map(|turn| ask(&server, &["sms"], &["send"], json!({"actor_id": turn % 2})));
    let answers = futures_util::future::join_all(burst).await;
    assert_eq!(
        answers
            .iter()
            .filter(|answer| answer.starts_with("ALLOW"))
            .count(),
        6,
        "{answers:?}"
    );
}

#[tokio::test]
async fn a_bad_request_names_its_fault() {
    let (server, project) = under("default = 'allow'");
    for (body, words) in [
        (json!({}), "missing field `goal`"),
        (json!({"goal": " "}), "a goal must have"),
        (
            json!({"goal": "x", "tools": "shell"}),
            "expected a sequence",
        ),
        (json!({"goal": "x", "tools": [""]}), "a tool's name"),
        (
            json!({"goal": "x", "side_effects": ["x".repeat(65)]}),
            "1 to 64",
        ),
        (
            json!({"goal": "x", "context": {"actor_role": ["intern"]}}),
            "context.actor_role",
        ),
        (
            json!({"goal": "x", "context": {"actor_id": "a\0"}}),
            "context.actor_id",
        ),
    ] {
        server
            .post(server.admin(), "/check", &body)
            .await
            .has(422, &[words]);
    }
    assert!(recorded(&project.store().await).await.is_empty());
}

#[tokio::test]
async fn an_allowed_effect_is_on_disk_before_the_answer_or_is_not_allowed() {
    let (mut server, project) = under("default = 'allow'");
    let database = rusqlite::Connection::open(project.database()).unwrap();
    let trigger =
        "CREATE TRIGGER full BEFORE INSERT ON toolgate_events WHEN NEW.body LIKE '%unwritable%'
                   BEGIN SELECT RAISE(ABORT, 'no room'); END";
    database.execute_batch(trigger).unwrap();
    says(
        ask(&server, &["deploy"], &["deploy"], json!({})).await,
        "ALLOW GO",
        "",
    );
    assert_eq!(
        recorded(&project.store().await).await,
        ["check:admin deploy ALLOW"]
    );

    let body = json!({"goal": "x", "tools": ["unwritable"], "side_effects": ["deploy"]});
    server
        .post(server.admin(), "/check", &body)
        .await
        .has(503, &["no room"]);
    server.child.kill().unwrap();
}

#[cfg(unix)]
#[tokio::test]
async fn a_stop_signal_writes_out_and_seals_every_decision() {
    let (mut server, project) = under("default = 'allow'");
    says(
        ask(&server, &["look"], &[], json!({})).await,
        "ALLOW GO",
        "",
    );
    let signal = format!("kill -TERM {}", server.child.id());
    assert!(
        std::process::Command::new("sh")
            .args(["-c", &signal])
            .status()
            .unwrap()
            .success()
    );
    eventually("the server stops", async || {
        server.child.try_wait().unwrap().is_some()
    })
    .await;
    assert_eq!(server.child.wait().unwrap().code(), Some(0));

    let store = project.store().await;
    assert_eq!(recorded(&store).await, ["check:admin look ALLOW"]);
    assert_eq!(
        store.runs(RunFilter::default()).await.unwrap()[0].status,
        RunStatus::Finished
    );
    assert!(
        store
            .verify(&store.location().trusted_keys().unwrap(), None, |_| {})
            .await
            .unwrap()
            .is_intact()
    );
}

#[tokio::test]
async fn credentials_in_the_arguments_are_judged_and_not_recorded() {
    let project = Project::new();
    let key = "5a".repeat(32);
    let rules = [
        "{tools = ['post'], when = 'args.text.contains(\"tg_\")', verdict = 'deny'}",
        "{tools = ['count'], when = 'args.text + 1 > 1', verdict = 'deny'}",
    ];
    project.write(
        "toolgate.toml",
        format!("default = 'allow'\nrule = [{}]", rules.join(", ")),
    );
    let server = Served::of(Served::command(&project).env("TOOLGATE_SIGNING_KEY", &key));
    let store = project.store().await.with_signing_key(key.parse().unwrap());
    let unused = store.add_token("ann", Role::Approver).await.unwrap();
    let secrets = [server.admin(), &unused, &key];
    let context =
        json!({"arguments": {"text": format!("tg_é {}", secrets.join(" and ")), &unused: 1}});

    says(
        ask(&server, &["post"], &[], context.clone()).await,
        "DENY NO_GO",
        "",
    );
    says(
        ask(&server, &["count"], &[], context.clone()).await,
        "DENY ERROR",
        "they hold a credential",
    );
    says(
        ask(&server, &["send"], &["mail"], context).await,
        "ALLOW",
        "",
    );
    let mut record = Vec::new();
    let run = store.runs(RunFilter::default()).await.unwrap();
    for run in run {
        store
            .read_run(run.id)
            .await
            .unwrap()
            .export(&mut record)
            .unwrap();
    }
    let record = String::from_utf8(record).unwrap();
    assert!(
        record.contains("tg_é [REDACTED] and [REDACTED] and [REDACTED]"),
        "{record}"
    );
    assert!(
        secrets.iter().all(|secret| !record.contains(&secret[..20])),
        "{record}"
    );
}

async fn verdict_on(server: &Served, body: Value) -> String {
    let reply = server
        .post(server.admin(), "/check", &body)
        .await
        .has(200, &[])
        .json();
    reply["verdict"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn a_call_that_nobody_labelled_is_deferred_under_any_default() {
    for policy in [
        "default = 'allow'",
        "rule = [{side_effects = [], verdict = 'allow'}]",
        "rule = [{verdict = 'allow'}]",
    ] {
        let (server, _project) = under(policy);
        for (body, verdict) in [
            (json!({"goal": "Delete the database"}), "DEFER"),
            (
                json!({"goal": "Delete the database", "tools": [], "side_effects": []}),
                "DEFER",
            ),
            (
                json!({"goal": "Do it", "tools": ["drop_database"]}),
                "DEFER",
            ),
            (
                json!({"goal": "Do it", "context": {"tool_name": "drop_database"}}),
                "DEFER",
            ),
            (
                json!({"goal": "Do it", "tools": ["look"], "side_effects": []}),
                "ALLOW",
            ),
        ] {
            assert_eq!(
                verdict_on(&server, body.clone()).await,
                verdict,
                "{policy}: {body}"
            );
        }
    }
}

#[tokio::test]
async fn the_callers_constraints_are_enforced() {
    let (server, _project) = under("default = 'allow'");
    for (constraint, side_effects, context, verdict) in [
        ("read-only", &["write"][..], json!({}), "DENY"),
        (" Read_Only", &["write"], json!({}), "DENY"),
        ("no side effects", &["write"], json!({}), "DENY"),
        ("read-only", &[], json!({}), "ALLOW"),
        ("required_role:admin", &[], json!({}), "DENY"),
        (
            "required_role:admin",
            &[],
            json!({"actor_role": "intern"}),
            "DENY",
        ),
        (
            "Required_Role: admin, owner",
            &[],
            json!({"user_role": "owner"}),
            "ALLOW",
        ),
        ("required_role:", &[], json!({"actor_role": ""}), "DENY"),
        (
            "allowed_environment:staging",
            &[],
            json!({"environment": "production"}),
            "DENY",
        ),
        (
            "allowed_environment:staging",
            &[],
            json!({"environment": "staging", "target_environment": "prod"}),
            "DENY",
        ),
        (
            "allowed_environment:staging",
            &[],
            json!({"environment": "staging"}),
            "ALLOW",
        ),
        (
            "approval required",
            &["write"],
            json!({"approval_status": "approved"}),
            "DEFER",
        ),
    ] {
        let body = json!({
            "goal": "Do it", "tools": ["act"], "side_effects": side_effects, "constraints": [constraint], "context": context,
        });
        assert_eq!(verdict_on(&server, body.clone()).await, verdict, "{body}");
    }
    let body = json!({"goal": "x", "tools": ["look"], "side_effects": [], "constraints": ["read-only", "be kind"]});
    let reply = server
        .post(server.admin(), "//check", &body)
        .await
        .has(200, &[])
        .json();
    assert_eq!(reply["constraints_applied"], json!(["read-only"]));
}

#[tokio::test]
async fn an_outside_call_is_held_to_the_same_files_and_a_guard_that_cannot_be_judged_holds() {
    let (server, project) = under(
        "default = 'allow'
         rule = [{tools = ['open'], when = 'under(args.path, \"private\")', verdict = 'deny'}]
         guard = [{tools = ['mail'], when = 'run.tainted', verdict = 'defer'}]",
    );
    let at = |path: &str| json!({"arguments": {"path": path}});
    says(
        ask(&server, &["save"], &["write"], at("toolgate.toml")).await,
        "DENY NO_GO",
        "toolgate's own",
    );
    says(
        ask(&server, &["open"], &[], at("private/a")).await,
        "DENY ERROR",
        "give the whole path",
    );
    says(
        ask(
            &server,
            &["open"],
            &[],
            at(project.path("private/a").to_str().unwrap()),
        )
        .await,
        "DENY NO_GO",
        "",
    );
    says(
        ask(&server, &["mail"], &["send"], json!({})).await,
        "DEFER DEFER",
        "",
    );
}

#[tokio::test]
async fn an_edit_that_misspells_a_tool_lifts_no_rule_and_is_shown() {
    let policy = |denied: &str| {
        format!("default = 'allow'\nrule = [{{tools = [{denied}], verdict = 'deny'}}]")
    };
    let (server, project) = under(&policy("'wire'"));
    let is_denied = async |tool| {
        ask(&server, &[tool], &["payment"], json!({}))
            .await
            .starts_with("DENY")
    };

    project.write("toolgate.toml", policy("'wrie', 'sms'"));
    eventually("the edit is seen", async || is_denied("sms").await).await;
    assert!(is_denied("wire").await);
    server
        .get(server.admin(), "/tools")
        .await
        .has(200, &["unknown tool `wrie`"]);

    project.write(
        "toolgate.toml",
        format!("allow_unknown_tools = true\n{}", policy("'sms'")),
    );
    eventually("the edit is in force", async || !is_denied("wire").await).await;
}

#[cfg(unix)]
#[tokio::test]
async fn the_server_is_not_healthy_once_its_store_is_gone() {
    let (server, project) = under("default = 'allow'");
    server.get("", "/healthz").await.has(200, &["ok"]);
    std::fs::remove_dir_all(project.path(".toolgate")).unwrap();
    server.get("", "/healthz").await.has(503, &["store"]);
    let body = json!({"goal": "x", "tools": ["wire"], "side_effects": ["payment"]});
    server
        .post(server.admin(), "/check", &body)
        .await
        .has(503, &[]);
}
