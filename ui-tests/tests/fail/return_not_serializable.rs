use toolgate::prelude::*;

struct Order;

#[function_tool(side_effects = [])]
async fn act() -> Order {
    Order
}

fn main() {
    let _ = tools![act];
}
