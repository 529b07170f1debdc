use toolgate::prelude::*;

struct Oops;

#[function_tool(side_effects = [])]
async fn act() -> Result<u8, Oops> {
    Err(Oops)
}

fn main() {
    let _ = tools![act];
}
