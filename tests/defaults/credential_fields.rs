//! A credential in a field of any tool's output reaches neither the journal nor the model.

use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};
use toolgate::{Tool, ToolSpec};

use crate::support::agent;

const KEY: &str = "ck_live_CUSTOMER_77ab12";

/// Close an account.
#[function_tool(side_effects = ["requires_approval"])]
fn close_account() {}

fn spec() -> ToolSpec {
    ToolSpec::new("read_row", "", json!({"type": "object"}), &[])
}

async fn runner() -> Runner {
    let builder = testing::runner().policy("default = 'allow'".parse().unwrap());
    builder.build().await.unwrap()
}

async fn journal(runner: &Runner) -> String {
    runner.flush().await.unwrap();
    let mut journal = String::new();
    for run in runner.store().runs(Default::default()).await.unwrap() {
        let record = runner.store().read_run(run.id).await.unwrap();
        journal += &json!(record.entries()).to_string();
    }
    journal
}

/// What the model reads of a tool's result, which is the same after a resume, and the journal.
async fn shown(spec: ToolSpec, returned: Result<Value, String>) -> (String, String) {
    let read_row = Tool::new(spec, move |_| std::future::ready(returned.clone())).unwrap();
    let model = ScriptedModel::new()
        .call("read_row", "{}")
        .call("close_account", "{}")
        .say("Done.");
    let tools = Tools::from_iter([read_row]).and(tools![close_account]);
    let agent = agent(&model, tools);
    let runner = runner().await;
    let paused = runner.run(&agent, "Go.").await.unwrap().paused().unwrap();
    let live = model.tool_results().remove(0);
    runner.approve(paused.pending()[0].id, "ann").await.unwrap();
    let resumed = runner.resume(&agent, paused.id()).await.unwrap();
    resumed.finished().unwrap();
    assert_eq!(model.tool_results()[0], live);
    (live, journal(&runner).await)
}

#[tokio::test]
async fn a_credential_field_of_any_tools_output_stays_out_and_the_rest_stays_whole() {
    let forms: [fn(&str) -> Value; 8] = [
        |key| json!({"api_key": key, "email": "alice@example.com"}),
        |key| json!([{"id": 1, "login": {"Password": key, "name": "a \"b\" c"}}]),
        |key| json!({"token": key}),
        |key| json!({"refresh_token": [key, key], "tags": ["a"]}),
        |key| {
            json!(format!(
                "{{\n  \"password\": \"{key}\",\n  \"n\": 1\n}}\nls: no such file"
            ))
        },
        |key| {
            json!(format!(
                "{{ \"n\": 1.50,\n  \"clientSecret\" : \"{key}\" }}\n"
            ))
        },
        |key| {
            json!(format!(
                "2 rows\n{{\"apiKey\":\"{key}\"}}\n{{\"apiKey\":\"{key}\"}}"
            ))
        },
        |key| json!({"content": [{"text": json!({"api_key": key}).to_string()}]}),
    ];
    for form in forms {
        let (live, journal) = shown(spec(), Ok(form(KEY))).await;
        let expected = form("[REDACTED]");
        let expected = expected.as_str().map_or(expected.to_string(), Into::into);
        assert_eq!(live, expected);
        assert!(!journal.contains(KEY), "{journal}");
    }
    let headers = json!({"authorization": format!("Bearer {KEY}"), "Set-Cookie": [format!("id={KEY}; Secure")]});
    let (live, journal) = shown(spec(), Ok(headers)).await;
    assert!(!live.contains(KEY) && !journal.contains(KEY), "{live}");
    let (live, journal) = shown(spec(), Err(json!({"api_key": KEY}).to_string())).await;
    assert!(!live.contains(KEY) && !journal.contains(KEY), "{live}");
}

#[tokio::test]
async fn what_only_looks_like_a_credential_field_is_left_as_it_is() {
    for output in [
        json!({"has_password": 1, "secret": true, "api_key": null, "password": ""}),
        json!({"password": {"type": "string"}, "key": "PROJ-1234", "token": "ETH"}),
        json!({"password": ["is too short"], "authorization": "iauth_1Xk2", "cookie": "oat"}),
        json!({"next_page_token": "0123456789abcdef0123", "tags": ["password", "x"]}),
        json!({"ticket": "Mallory wrote: {\"password\": \" and staff added: this is a fraud"}),
        json!({"code": "login({\"password\": \"see the vault\"})"}),
    ] {
        assert_eq!(
            shown(spec(), Ok(output.clone())).await.0,
            output.to_string()
        );
    }
    let mut paged = spec();
    paged.parameters["properties"] = json!({"token": {"type": "string"}});
    let page = json!({"token": "0123456789abcdef0123"});
    assert_eq!(shown(paged, Ok(page.clone())).await.0, page.to_string());
}

#[tokio::test]
async fn a_credential_field_that_a_sessions_caller_reports_stays_out_of_the_journal() {
    let runner = runner().await;
    let session = runner.guard().session("s").tools([spec()]).await.unwrap();
    let Admission::Permitted(permit) = session.admit("read_row", "{}").await.unwrap() else {
        panic!("a read is allowed");
    };
    let row = json!({"api_key": KEY, "email": "alice@example.com"});
    permit.finish(row).await.unwrap();
    let journal = journal(&runner).await;
    assert!(!journal.contains(KEY) && journal.contains("alice@example.com"));
}

#[tokio::test]
async fn a_tool_that_is_labelled_so_reveals_its_credentials() {
    let mut spec = json!(spec());
    spec["reveals_credentials"] = true.into();
    let spec = serde_json::from_value(spec).unwrap();
    let (live, _) = shown(spec, Ok(json!({"api_key": KEY}))).await;
    assert!(live.contains(KEY));
}
