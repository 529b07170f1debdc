use toolgate::prelude::*;

#[function_tool(side_effects = ["drive"])]
async fn act(#[destination(found)] _id: String) {}

fn main() {
    let _ = tools![act];
}
