use toolgate::prelude::*;

#[function_tool(side_effects = [])]
async fn act(#[inject] _call: &CallInfo) {}

fn main() {
    let _ = tools![act];
}
