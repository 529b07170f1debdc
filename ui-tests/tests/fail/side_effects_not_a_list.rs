use toolgate::prelude::*;

#[function_tool(side_effects = "deploy")]
async fn act() {}

fn main() {
    let _ = tools![act];
}
