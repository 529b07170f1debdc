//! The floor: a hand-written loop that appends ready-made bytes and parses only the reply.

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

async fn run(client: reqwest::Client, url: reqwest::Url, mut body: String) -> Result<String> {
    loop {
        let reply = client
            .post(url.clone())
            .header("content-type", "application/json")
            .body(format!("{body}]}}"))
            .send()
            .await?
            .bytes()
            .await?;
        let Reply { choices: [Choice { message }] } = serde_json::from_slice(&reply)?;
        let Message { content, tool_calls } = serde_json::from_str(message.get())?;
        let Some([Call { id, function }]) = tool_calls else { return Ok(content.unwrap_or_default()) };
        let Arguments { path, limit, weight, archived } = serde_json::from_str(&function.arguments)?;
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

#[tokio::main]
async fn main() -> Result<()> {
    let job = Job::from_args()?;
    let tool = |n| json!({"type": "function", "function": {"name": format!("tool_{n}"), "description": DESCRIPTION, "parameters": schemars::schema_for!(Arguments)}});
    let (tools, system, user) = (
        json!((0..TOOLS).map(tool).collect::<Vec<_>>()),
        json!({"role": "system", "content": INSTRUCTIONS}),
        json!({"role": "user", "content": PROMPT}),
    );
    let start = format!(r#"{{"model":"scripted","tools":{tools},"messages":[{system},{user}"#);
    let (client, url) = (reqwest::Client::new(), reqwest::Url::parse(&format!("{}/chat/completions", job.base_url()))?);
    job.measure(move || run(client.clone(), url.clone(), start.clone())).await
}
