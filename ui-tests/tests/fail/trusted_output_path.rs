use toolgate::prelude::*;

#[function_tool(side_effects = [], trusted_output = ["id"])]
async fn act() {}

fn main() {
    let _ = tools![act];
}
