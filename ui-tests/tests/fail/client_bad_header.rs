use toolgate::prelude::*;

#[trusted_http(headers = [("Accept: text/csv", "")])]
struct Api;

#[function_tool(side_effects = [])]
async fn act(#[inject] _http: Http<Api>) {}

fn main() {}
