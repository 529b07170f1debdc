use toolgate::prelude::*;

pub struct Shop;

pub trait Act {
    fn act(&self);
}

#[function_tools]
impl Act for Shop {
    #[function_tool(side_effects = [])]
    fn act(&self) {}
}

fn main() {}
