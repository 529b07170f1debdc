use toolgate::prelude::*;

#[function_tool]
async fn act() {}

fn main() {
    let _ = tools![act];
}
