use toolgate::prelude::*;

#[function_tool(side_effects = [])]
async fn act(_to: String, #[serde(rename = "to")] _recipient: String) {}

fn main() {
    let _ = tools![act];
}
