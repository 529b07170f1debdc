//! Tools from an OpenAPI description, against canned responses. A scripted model stands in for a real one.

use toolgate::Image;
use toolgate::prelude::*;
use toolgate::testing::{self, CannedHttp, ScriptedModel};

const DESCRIPTION: &str = "
openapi: 3.0.3
paths:
  /orders/{id}:
    parameters:
      - {name: id, in: path, required: true, schema: {type: string}}
    get:
      operationId: getOrder
      summary: Look an order up.
    delete:
      operationId: cancelOrder
      summary: Cancel an order.
";

#[trusted_http(base_url = "https://shop.example/v1")]
struct Shop;

/// Show the photo that the customer sent of the parcel.
#[function_tool(side_effects = [])]
fn parcel_photo() -> Image {
    Image::from_bytes(
        "image/gif",
        b"GIF89a\x01\0\x01\0\0\0\0,\0\0\0\0\x01\0\x01\0\0\x02\0;",
    )
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let model = ScriptedModel::new()
        .call("getOrder", json!({"id": "A 1"}))
        .call("parcel_photo", json!({}))
        .call("cancelOrder", json!({"id": "A 1"}));
    let agent = Agent::builder("support")
        .model(model)
        .tools(Tools::from_openapi::<Shop>(
            DESCRIPTION,
            ["getOrder", "cancelOrder"],
        )?)
        .tools(tools![parcel_photo])
        .build()?;
    let shop = CannedHttp::new().on(
        "GET https://shop.example/v1/orders/{id}",
        json!({"status": "sent"}),
    );
    let runner = testing::runner().canned_http(&shop).build().await?;

    let mut events = runner
        .run(&agent, "My parcel is damaged. Cancel order A 1.")
        .stream();
    while let Some(event) = events.next().await {
        match event? {
            RunEvent::Decision(call) => println!(
                "{} {}: {}",
                call.ruling.verdict,
                call.tool,
                call.ruling.reason()
            ),
            RunEvent::ToolResult { result, .. } => println!(
                "  {}, with {} picture(s)",
                result.content,
                result.images.len()
            ),
            _ => {}
        }
    }
    for request in shop.requests() {
        println!("The shop was sent {} {}", request.method, request.url);
    }
    Ok(())
}
