//! What goes on the wire, and what comes back.

use std::io::Write as _;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::IntoResponse as _;
use futures_util::StreamExt as _;
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio_rustls::rustls;
use toolgate::prelude::*;
use toolgate::testing;

use super::{all_of, client, client_for, redirect};
use crate::support::Server;

#[tokio::test]
async fn queries_bodies_and_default_headers_arrive_over_one_connection() {
    let server = Server::start(|_| "hello").await;
    let settings = |config: toolgate::http::ClientConfig| {
        config
            .base_url(format!("{}/v1/", server.url))
            .endpoints([all_of(&server)])
    };
    let (_runner, http) = client(|config| {
        settings(config)
            .header("accept", "text/csv")
            .key("x-key", "the-key")
    })
    .await;
    http.get("/items?a=1")
        .query(&[("b", "x y&z")])
        .send()
        .await
        .unwrap();
    http.post("items")
        .json(&json!({"n": 1}))
        .header("accept", "*/*")
        .send()
        .await
        .unwrap();
    http.put("items")
        .form(&[("n", "1 2")])
        .send()
        .await
        .unwrap();
    http.patch("items").body(vec![0, 255]).send().await.unwrap();

    let seen = server.requests();
    assert_eq!(
        (
            seen[0].uri.to_string().as_str(),
            seen[0].header("accept"),
            seen[0].header("x-key")
        ),
        ("/v1/items?a=1&b=x+y%26z", Some("text/csv"), Some("the-key"))
    );
    assert_eq!(
        (
            seen[1].json(),
            seen[1].header("accept"),
            seen[1].header("content-type")
        ),
        (json!({"n": 1}), Some("*/*"), Some("application/json"))
    );
    assert_eq!(
        (
            &seen[2].body[..],
            &seen[3].body[..],
            seen[3].method.as_str()
        ),
        (&b"n=1+2"[..], &[0, 255][..], "PATCH")
    );
    assert_eq!(server.connections(), 1);
}

#[tokio::test]
async fn a_key_comes_from_its_variable_and_a_missing_one_is_an_error() {
    #[trusted_http(bearer_env = "CARGO_PKG_NAME")]
    struct Present;
    #[trusted_http(endpoints = ["https://api.test/"], key_header = "X-Key", key_env = "TOOLGATE_TEST_UNSET")]
    struct Missing;
    let server = Server::start(|_| "hello").await;
    let runner = testing::runner()
        .client::<Present>(|config| config.endpoints([all_of(&server)]))
        .build()
        .await
        .unwrap();
    runner
        .http::<Present>()
        .await
        .unwrap()
        .get(&server.url)
        .send()
        .await
        .unwrap();
    assert_eq!(
        server.requests()[0].header("authorization"),
        Some(concat!("Bearer ", env!("CARGO_PKG_NAME")))
    );

    assert!(
        runner
            .http::<Missing>()
            .await
            .unwrap_err()
            .to_string()
            .contains("TOOLGATE_TEST_UNSET is not set")
    );
    let unbounded = testing::runner()
        .build()
        .await
        .unwrap()
        .http::<Present>()
        .await;
    assert!(unbounded.unwrap_err().to_string().contains("any endpoint"));
}

#[tokio::test]
async fn redirects_change_the_method_as_browsers_do_and_come_to_an_end() {
    let server = Server::start(|seen| match seen.uri.path().trim_start_matches('/') {
        "end" => "hello".into_response(),
        "loop" => redirect(302, "/loop"),
        status => redirect(status.parse().unwrap(), "/end"),
    })
    .await;
    let (_runner, http) = client_for(&server).await;
    for (status, method, body) in [
        ("301", "GET", ""),
        ("303", "GET", ""),
        ("307", "POST", "data"),
        ("308", "POST", "data"),
    ] {
        assert_eq!(
            http.post(status)
                .body("data")
                .bearer_auth("token")
                .send()
                .await
                .unwrap()
                .url()
                .path(),
            "/end"
        );
        let last = server.requests().pop().unwrap();
        assert_eq!(
            (
                last.method.as_str(),
                &last.body[..],
                last.header("authorization"),
                last.header("referer")
            ),
            (method, body.as_bytes(), Some("Bearer token"), None)
        );
    }
    assert!(matches!(
        http.get("loop").send().await,
        Err(HttpError::Redirect { .. })
    ));
}

#[tokio::test]
async fn a_body_streams_and_a_time_out_covers_it() {
    let first = || futures_util::stream::iter([Ok::<_, std::io::Error>("first")]);
    let server =
        Server::start(move |_| Body::from_stream(first().chain(futures_util::stream::pending())))
            .await;
    let (_runner, http) = client_for(&server).await;
    assert_eq!(
        http.get("/")
            .send()
            .await
            .unwrap()
            .bytes_stream()
            .next()
            .await
            .unwrap()
            .unwrap(),
        "first"
    );
    let whole = async {
        http.get("/")
            .timeout(Duration::from_millis(50))
            .send()
            .await?
            .text()
            .await
    };
    assert!(whole.await.unwrap_err().is_timeout());
}

#[tokio::test]
async fn a_response_past_the_limit_is_refused_after_decompression() {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&[b'a'; 200_000]).unwrap();
    let packed = gzip.finish().unwrap();
    let server = Server::start(move |seen| match seen.uri.path() {
        "/packed" => ([("content-encoding", "gzip")], packed.clone()).into_response(),
        "/endless" => Body::from_stream(
            futures_util::stream::repeat("data".repeat(1000)).map(Ok::<_, std::io::Error>),
        )
        .into_response(),
        size => "a".repeat(size[1..].parse().unwrap()).into_response(),
    })
    .await;
    let (_runner, http) = client(|config| {
        config
            .base_url(&server.url)
            .endpoints([all_of(&server)])
            .max_response_bytes(100_000)
    })
    .await;
    let get = async |path| http.get(path).send().await?.bytes().await;
    assert_eq!(get("100000").await.unwrap().len(), 100_000);
    for path in ["100001", "packed", "endless"] {
        assert!(
            matches!(
                get(path).await,
                Err(HttpError::TooLarge { limit: 100_000, .. })
            ),
            "{path}"
        );
    }
}

#[tokio::test]
async fn a_private_certificate_is_trusted_only_when_given() {
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let key = rustls::pki_types::PrivateKeyDer::Pkcs8(issued.signing_key.serialize_der().into());
    #[allow(deprecated, reason = "it is the provider that is compiled in")]
    let config = rustls::ServerConfig::builder_with_provider(Arc::new(
        rustls::crypto::ring::default_provider(),
    ));
    let config = config
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![issued.cert.der().clone()], key);
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config.unwrap()));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}/", listener.local_addr().unwrap());
    tokio::spawn(async move {
        loop {
            if let Ok(mut stream) = acceptor.accept(listener.accept().await.unwrap().0).await {
                assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
                stream
                    .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 6\r\n\r\nsecure")
                    .await
                    .unwrap();
                stream.shutdown().await.unwrap();
            }
        }
    });
    let roots = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&roots, issued.cert.pem()).unwrap();

    let (_runner, http) = client(|config| config.endpoints([&url])).await;
    assert!(
        http.get(&url)
            .send()
            .await
            .unwrap_err()
            .to_string()
            .contains("certificate")
    );
    let (_runner, http) =
        client(|config| config.endpoints([&url]).root_certificates(roots.path())).await;
    assert_eq!(
        http.get(&url).send().await.unwrap().text().await.unwrap(),
        "secure"
    );
}

/// The variables are the whole process's, so the test runs itself again with them set.
#[tokio::test]
async fn the_proxy_variables_are_obeyed_and_the_index_still_is() {
    if std::env::var_os("TOOLGATE_TEST_BEHIND_PROXY").is_some() {
        let runner = toolgate::RunnerBuilder::from_env()
            .await
            .unwrap()
            .resolver(|_| async { Ok(vec![[127, 0, 0, 1].into()]) });
        let runner = runner.client::<super::Api>(|config| {
            config.endpoints(["http://named.test/", "http://*.cdn.test/"])
        });
        let http = runner
            .build()
            .await
            .unwrap()
            .http::<super::Api>()
            .await
            .unwrap();
        assert_eq!(
            http.get("http://named.test/")
                .send()
                .await
                .unwrap()
                .text()
                .await
                .unwrap(),
            "proxied"
        );
        for url in ["http://unlisted.test/", "http://a.cdn.test/"] {
            assert!(http.get(url).send().await.unwrap_err().is_blocked());
        }
        return;
    }
    let proxy = Server::start(|_| "proxied").await;
    let mut again = tokio::process::Command::new(std::env::current_exe().unwrap());
    again.arg("the_proxy_variables_are_obeyed").env_clear();
    let output = again
        .envs([
            ("TOOLGATE_TEST_BEHIND_PROXY", "1"),
            ("TOOLGATE_STORE", "memory"),
            ("http_proxy", &proxy.url),
        ])
        .output()
        .await
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stdout)
    );
    assert_eq!(
        proxy
            .requests()
            .iter()
            .map(|seen| seen.uri.to_string())
            .collect::<Vec<_>>(),
        ["http://named.test/"]
    );
}
