use toolgate::prelude::*;

#[function_tool(side_effects = [])]
async fn act(_count: State<u8>) {}

fn main() {
    let _ = tools![act];
}
