use toolgate::prelude::*;

#[function_tool(side_effects = [])]
unsafe fn act() {}

fn main() {
    let _ = tools![act];
}
