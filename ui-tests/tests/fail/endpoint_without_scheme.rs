use toolgate::prelude::*;

#[trusted_http(endpoints = ["api.example.com/v1"])]
struct Api;

#[function_tool(side_effects = [])]
async fn act(#[inject] _http: Http<Api>) {}

fn main() {}
