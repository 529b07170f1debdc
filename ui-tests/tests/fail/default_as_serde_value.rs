use toolgate::function_tool;

#[function_tool(side_effects = [])]
fn search(#[serde(default = 10)] limit: u32) -> u32 {
    limit
}

fn main() {}
