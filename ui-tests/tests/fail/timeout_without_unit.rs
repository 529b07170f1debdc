use toolgate::prelude::*;

#[function_tool(side_effects = [], timeout = "soon")]
async fn act() {}

fn main() {
    let _ = tools![act];
}
