use toolgate::prelude::*;

#[function_tool(side_effects = [])]
async fn act(#[inject] #[destination] _call: CallInfo) {}

fn main() {
    let _ = tools![act];
}
