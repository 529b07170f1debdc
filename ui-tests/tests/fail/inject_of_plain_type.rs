use toolgate::prelude::*;

#[function_tool(side_effects = [])]
async fn act(#[inject] _name: String) {}

fn main() {
    let _ = tools![act];
}
