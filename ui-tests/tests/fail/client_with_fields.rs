use toolgate::prelude::*;

#[trusted_http]
pub struct Api {
    pub key: String,
}

#[function_tool(side_effects = [])]
async fn act(#[inject] _http: Http<Api>) {}

fn main() {}
