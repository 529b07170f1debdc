use toolgate::prelude::*;

#[function_tool(side_effects = [])]
async fn act(_name: std::borrow::Cow<'_, str>) {}

fn main() {
    let _ = tools![act];
}
