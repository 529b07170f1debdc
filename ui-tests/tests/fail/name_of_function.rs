use toolgate::prelude::*;

#[function_tool(side_effects = [])]
async fn größe() {}

fn main() {
    let _ = tools![größe];
}
