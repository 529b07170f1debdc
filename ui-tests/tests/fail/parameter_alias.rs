use toolgate::prelude::*;

#[function_tool(side_effects = [])]
async fn act(#[serde(alias = "recipient")] _to: String) {}

fn main() {
    let _ = tools![act];
}
