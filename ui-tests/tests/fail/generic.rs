use toolgate::prelude::*;

#[function_tool(side_effects = [])]
async fn act<T: ToString>(_value: T) {}

fn main() {
    let _ = tools![act];
}
