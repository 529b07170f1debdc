use toolgate::prelude::*;

#[function_tool(side_effects = [])]
async fn act(_names: Vec<&str>) {}

fn main() {
    let _ = tools![act];
}
