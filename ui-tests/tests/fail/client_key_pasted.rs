use toolgate::prelude::*;

#[trusted_http(bearer_env = "sk-not-a-variable")]
struct Api;

#[function_tool(side_effects = [])]
async fn act(#[inject] _http: Http<Api>) {}

fn main() {}
