use toolgate::prelude::*;

pub struct Shop;

#[function_tools]
impl Shop {
    #[function_tool(side_effects = [])]
    pub fn act(&self) {}

    pub fn other(&self) {}
}

fn main() {
    let _ = tools![Shop::other];
}
