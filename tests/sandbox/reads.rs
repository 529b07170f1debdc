//! A read sends only safe methods, and a tool reaches only its own endpoints.

use axum::http::StatusCode;
use axum::response::IntoResponse as _;
use toolgate::testing::CannedHttp;

use super::*;
use crate::support::Server;

#[trusted_http]
struct Service;

/// Send a request, with a header if a third word names one.
#[function_tool(side_effects = [])]
async fn send_as_read(#[inject] http: Http<Service>, text: String) -> anyhow::Result<u16> {
    let words: Vec<_> = text.split(' ').collect();
    let mut request = http.request(words[0].parse()?, words[1]);
    if let Some(header) = words.get(2) {
        request = request.header(*header, "DELETE");
    }
    Ok(request.send().await?.status().as_u16())
}

#[tokio::test]
async fn a_read_sends_only_safe_methods_and_its_client_s_queries() {
    let server = Server::start(|seen| match seen.uri.path() {
        "/moved" => (StatusCode::TEMPORARY_REDIRECT, [("location", "/orders")]).into_response(),
        _ => "ok".into_response(),
    })
    .await;
    let url = &server.url;
    let builder = testing::runner().client::<Service>(|config| {
        let queries = [format!("{url}/search"), format!("POST {url}/moved")];
        config
            .base_url(url)
            .endpoints([format!("{url}/{{*rest}}")])
            .queries(queries)
    });
    let runner = builder.build().await.unwrap();
    let send = async |text: &str| play(&runner, tools![send_as_read], json!({"text": text})).await;

    let refused = [
        "POST /orders",
        "PUT /orders",
        "PATCH /orders",
        "DELETE /search",
        "PURGE /orders",
        "get /orders",
    ];
    for request in refused {
        assert!(
            send(request).await.told().contains("`queries`"),
            "{request}"
        );
    }
    assert!(
        send("GET /orders X-HTTP-Method-Override")
            .await
            .told()
            .contains("BLOCKED")
    );
    assert!(
        send("CONNECT /orders")
            .await
            .told()
            .contains("cannot be sent")
    );
    assert_eq!(server.connections(), 0);

    for request in [
        "GET /orders",
        "HEAD /orders",
        "OPTIONS /orders",
        "POST /search",
    ] {
        assert_eq!(send(request).await.told(), "200", "{request}");
    }
    assert!(send("POST /moved").await.told().contains("BLOCKED"));
    assert_eq!(server.requests().last().unwrap().uri, "/moved");
}

#[trusted_http(endpoints = ["https://shop.test/{*rest}"], queries = ["POST https://search.test/"])]
struct Shop;

/// Post to a URL.
#[function_tool(side_effects = ["data_modification"], endpoints = ["POST https://shop.test/notes/{id}", "https://other.test/"])]
async fn post_note(#[inject] http: Http<Shop>, url: String) -> Result<u16, HttpError> {
    Ok(http.post(url).send().await?.status().as_u16())
}

/// Search.
#[function_tool(side_effects = [])]
async fn search_shop(#[inject] http: Http<Shop>) -> Result<u16, HttpError> {
    Ok(http
        .post("https://search.test/")
        .send()
        .await?
        .status()
        .as_u16())
}

#[tokio::test]
async fn a_tool_s_endpoints_narrow_its_client_s_and_never_widen_them() {
    let canned = CannedHttp::new()
        .on("https://shop.test/{*rest}", "")
        .on("https://search.test/", "");
    let builder = testing::runner()
        .canned_http(&canned)
        .policy(ALLOW_ALL.parse().unwrap());
    let runner = builder.build().await.unwrap();
    let post = async |url: &str| play(&runner, tools![post_note], json!({"url": url})).await;
    assert!(
        post("https://shop.test/refunds")
            .await
            .told()
            .contains("the tool's `endpoints`")
    );
    assert!(
        post("https://other.test/")
            .await
            .told()
            .contains("the client's `endpoints`")
    );
    assert_eq!(canned.requests(), []);
    assert_eq!(post("https://shop.test/notes/7").await.told(), "200");
    assert_eq!(
        play(&runner, tools![search_shop], json!({})).await.told(),
        "200"
    );
}
