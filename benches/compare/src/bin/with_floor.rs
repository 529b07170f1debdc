//! The floor: a hand-written loop that appends ready-made bytes and parses only the reply.

use std::fs::File;
use std::os::unix::fs::FileExt as _;
use std::sync::Arc;

use anyhow::Result;
use compare::{DESCRIPTION, INSTRUCTIONS, Job, PROMPT, TOOLS};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

#[derive(Deserialize)]
struct Reply<'a> {
    #[serde(borrow)]
    choices: [Choice<'a>; 1],
}

#[derive(Deserialize)]
struct Choice<'a> {
    #[serde(borrow)]
    message: &'a RawValue,
}

#[derive(Deserialize)]
struct Message {
    content: Option<String>,
    tool_calls: Option<[Call; 1]>,
}

#[derive(Deserialize)]
struct Call {
    id: String,
    function: Function,
}

#[derive(Deserialize)]
struct Function {
    arguments: String,
}

#[derive(Deserialize, schemars::JsonSchema)]
struct Arguments {
    path: String,
    limit: u32,
    weight: f64,
    archived: bool,
}

/// The least that puts a call on disk before it runs: one write and one sync, off the executor.
async fn record(log: &Arc<File>, call: String) -> Result<()> {
    let log = log.clone();
    Ok(tokio::task::spawn_blocking(move || {
        log.write_all_at(call.as_bytes(), 0)
            .and_then(|()| log.sync_all())
    })
    .await??)
}

async fn run(
    client: reqwest::Client,
    url: reqwest::Url,
    log: Option<Arc<File>>,
    mut body: String,
) -> Result<String> {
    loop {
        let reply = client
            .post(url.clone())
            .header("content-type", "application/json")
            .body(format!("{body}]}}"))
            .send()
            .await?
            .bytes()
            .await?;
        let Reply {
            choices: [Choice { message }],
        } = serde_json::from_slice(&reply)?;
        let Message {
            content,
            tool_calls,
        } = serde_json::from_str(message.get())?;
        let Some([Call { id, function }]) = tool_calls else {
            return Ok(content.unwrap_or_default());
        };
        let Arguments {
            path,
            limit,
            weight,
            archived,
        } = serde_json::from_str(&function.arguments)?;
        if let Some(log) = &log {
            record(log, message.get().to_owned()).await?;
        }
        let result = compare::work(&path, limit, weight, archived);
        body.extend([
            ",",
            message.get(),
            r#",{"role":"tool","tool_call_id":""#,
            &id,
            r#"","content":""#,
            &result,
            "\"}",
        ]);
    }
}

fn main() -> Result<()> {
    Job::main(start)
}

async fn start(job: Job) -> Result<()> {
    let tool = |n| json!({"type": "function", "function": {"name": format!("tool_{n}"), "description": DESCRIPTION, "parameters": schemars::schema_for!(Arguments)}});
    let (tools, system, user) = (
        json!((0..TOOLS).map(tool).collect::<Vec<_>>()),
        json!({"role": "system", "content": INSTRUCTIONS}),
        json!({"role": "user", "content": PROMPT}),
    );
    let start = format!(r#"{{"model":"scripted","tools":{tools},"messages":[{system},{user}"#);
    let (client, url) = (
        reqwest::Client::new(),
        reqwest::Url::parse(&format!("{}/chat/completions", job.base_url()))?,
    );
    let log = job
        .effects
        .then(|| tempfile::tempfile_in("."))
        .transpose()?
        .map(Arc::new);
    job.measure(move || run(client.clone(), url.clone(), log.clone(), start.clone()))
        .await
}
