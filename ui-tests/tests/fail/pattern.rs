use toolgate::prelude::*;

#[function_tool(side_effects = [])]
async fn act((x, y): (u8, u8)) -> u8 {
    x + y
}

fn main() {
    let _ = tools![act];
}
