use toolgate::prelude::*;

#[function_tool(side_efects = [])]
async fn act() {}

fn main() {
    let _ = tools![act];
}
