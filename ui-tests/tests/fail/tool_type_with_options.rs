use toolgate::prelude::*;

#[tool_type(strict)]
pub struct Order;

fn main() {}
