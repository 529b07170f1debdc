use toolgate::prelude::*;

#[function_tool(side_effects = ["write", "Requires_Approval"])]
async fn act() {}

fn main() {
    let _ = tools![act];
}
