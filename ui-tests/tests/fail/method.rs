use toolgate::prelude::*;

pub struct Shop;

impl Shop {
    #[function_tool(side_effects = [])]
    pub async fn act(&self) {}
}

fn main() {}
