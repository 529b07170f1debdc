use toolgate::prelude::*;

#[function_tool(side_effects = ["write"], side_effects = [])]
async fn act() {}

fn main() {
    let _ = tools![act];
}
