//! Checks an agent with no model, network or environment. In your own crate, this `main` is a `#[tokio::test]`.

use toolgate::prelude::*;
use toolgate::testing::{self, CannedHttp, ScriptedModel};

#[trusted_http(endpoints = ["GET https://shop.example/price", "POST https://shop.example/orders"])]
struct Shop;

/// The price of tea.
#[function_tool(side_effects = [])]
async fn price(#[inject] http: Http<Shop>) -> Result<Value, HttpError> {
    http.get("https://shop.example/price")
        .send()
        .await?
        .json()
        .await
}

/// Order tea.
#[function_tool(side_effects = ["payment"])]
async fn buy(#[inject] http: Http<Shop>) -> Result<Value, HttpError> {
    http.post("https://shop.example/orders")
        .send()
        .await?
        .json()
        .await
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let model = ScriptedModel::new()
        .call("price", json!({}))
        .call("buy", json!({}))
        .say("I may not buy it.");
    let agent = Agent::builder("shopper")
        .model(model.clone())
        .tools(tools![price, buy])
        .build()?;
    let shop = CannedHttp::new().on("GET https://shop.example/price", json!(12));
    let runner = testing::runner().canned_http(&shop).build().await?;

    let run = runner.run(&agent, "Buy tea if it is cheap.").await?;

    testing::decisions(&runner, run.id())
        .await?
        .assert_allowed("price")
        .assert_denied("buy");
    assert_eq!(model.tool_results()[0], "12");
    assert_eq!(shop.requests().len(), 1);
    println!("The price was read, and no order was sent.");
    Ok(())
}
