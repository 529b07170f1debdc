use toolgate::prelude::*;

struct Api;

#[function_tool(side_effects = [])]
async fn act(#[inject] _http: Http<Api>) {}

fn main() {
    let _ = tools![act];
}
