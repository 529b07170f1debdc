use toolgate::prelude::*;

struct Order;

#[function_tool(side_effects = [])]
async fn act(_order: Order) {}

fn main() {
    let _ = tools![act];
}
