use toolgate::prelude::*;

pub struct Shop;

impl Shop {
    #[function_tool(side_effects = [])]
    pub fn act(#[inject] _this: State<Self>) {}
}

fn main() {}
