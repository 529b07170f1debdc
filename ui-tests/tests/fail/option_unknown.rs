use toolgate::prelude::*;

#[function_tool(side_effects = [], colour = "red")]
async fn act() {}

fn main() {
    let _ = tools![act];
}
