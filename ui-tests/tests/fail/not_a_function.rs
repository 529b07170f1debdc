use toolgate::prelude::*;

#[function_tool(side_effects = [])]
pub struct Act;

fn main() {}
