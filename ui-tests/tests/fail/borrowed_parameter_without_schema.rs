use toolgate::prelude::*;

struct Pool;

#[function_tool(side_effects = [])]
async fn act(_pool: &Pool) {}

fn main() {
    let _ = tools![act];
}
