use toolgate::prelude::*;

pub struct Shop;

#[function_tools]
impl Shop {
    #[function_tool(side_effects = [])]
    pub async fn act(&mut self, #[destination] to: String) -> String {
        to
    }
}

fn main() {
    let _ = tools![Shop::act];
}
