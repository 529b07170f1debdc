//! A crate with neither serde nor schemars has typed tools, and its runs can be spawned.
#![deny(warnings)]

use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

#[tool_type]
#[derive(Debug)]
#[serde(rename_all = "camelCase")]
struct Page<T> {
    #[schemars(length(max = 3))]
    first_items: Vec<T>,
}

#[function_tool(side_effects = [])]
async fn reverse(mut page: Page<u8>) -> Result<Page<u8>, Box<dyn std::error::Error>> {
    page.first_items.reverse();
    Ok(page)
}

#[tokio::main]
async fn main() {
    let model = ScriptedModel::new().call("reverse", json!({"page": {"firstItems": [1, 2]}})).say("done");
    let agent = Agent::builder("pages").model(model.clone()).tools(Tools::registered()).build().unwrap();
    let runner = testing::runner().build().await.unwrap();
    tokio::spawn(runner.run(&agent, "go").into_future()).await.unwrap().unwrap().finished().unwrap();
    assert_eq!(model.tool_results(), [r#"{"firstItems":[2,1]}"#]);
}
