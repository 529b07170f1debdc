use toolgate::prelude::*;

#[function_tool(side_effects = [])]
async fn act(_value: impl ToString) {}

fn main() {
    let _ = tools![act];
}
