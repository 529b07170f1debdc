use toolgate::prelude::*;

#[function_tool(side_effects = [], name = "look up")]
async fn act() {}

fn main() {
    let _ = tools![act];
}
