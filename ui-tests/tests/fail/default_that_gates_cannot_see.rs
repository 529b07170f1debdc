use toolgate::{function_tool, schemars, serde};

#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(crate = "toolgate::serde")]
#[schemars(crate = "toolgate::schemars")]
enum Mode {
    Gentle,
    Force,
}

#[function_tool(side_effects = ["deploy"])]
fn deploy(#[default(Mode::Force)] _mode: Mode) {}

fn main() {}
