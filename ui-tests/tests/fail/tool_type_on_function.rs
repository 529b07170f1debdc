use toolgate::prelude::*;

#[tool_type]
pub fn order() {}

fn main() {}
