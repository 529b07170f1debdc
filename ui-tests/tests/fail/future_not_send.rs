use toolgate::prelude::*;

#[function_tool(side_effects = [])]
async fn act() -> u8 {
    let shared = std::rc::Rc::new(1);
    tokio::task::yield_now().await;
    *shared
}

fn main() {
    let _ = tools![act];
}
