use toolgate::prelude::*;

#[trusted_http]
struct Api;

#[function_tool(side_effects = [])]
async fn act(_http: Http<Api>) {}

fn main() {
    let _ = tools![act];
}
