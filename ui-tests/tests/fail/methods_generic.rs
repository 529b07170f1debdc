use toolgate::prelude::*;

pub struct Shop<T>(pub T);

#[function_tools]
impl<T> Shop<T> {
    #[function_tool(side_effects = [])]
    pub fn act(&self) {}
}

fn main() {}
