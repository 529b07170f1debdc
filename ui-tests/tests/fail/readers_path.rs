use toolgate::prelude::*;

#[function_tool(side_effects = [], readers = ["email"])]
async fn act() {}

fn main() {
    let _ = tools![act];
}
