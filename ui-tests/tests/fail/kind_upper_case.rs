use toolgate::prelude::*;

#[function_tool(side_effects = ["drive"], creates = [("File", "$.id")])]
async fn act() {}

fn main() {
    let _ = tools![act];
}
