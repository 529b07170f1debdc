use toolgate::prelude::*;

#[trusted_http(endpoints = ["GET https://api.example.com/v1?key=1"])]
struct Api;

#[function_tool(side_effects = [])]
async fn act(#[inject] _http: Http<Api>) {}

fn main() {}
