//! A value in a path cannot lead the request to another endpoint.

use toolgate::prelude::*;
use toolgate::record::Ending;

use super::{Api, client, intercepts};
use crate::support::Server;

/// A client that several tools share, so that it declares more than any one of them uses.
async fn shop(server: &Server) -> (Runner, Http<Api>) {
    let paths = [
        "/customers/{id}",
        "/customers/{id}/notes",
        "/admin/export",
        "/files/{*rest}",
    ];
    client(|config| {
        config
            .base_url(&server.url)
            .endpoints(paths.map(|path| format!("{}{path}", server.url)))
    })
    .await
}

#[tokio::test]
async fn a_dot_segment_is_refused_in_every_spelling_and_recorded() {
    let server = Server::start(|_| "hello").await;
    let (runner, http) = shop(&server).await;
    let ids = [
        "../admin/export",
        "%2e%2e/admin/export",
        ".%2E/admin/export",
        "%2e./admin/export",
        "..\\admin\\export",
        ".\t./admin/export",
        ".\r\n./admin/export",
        "%2\te%2e/admin/export",
        "7/../../admin/export",
        "./7",
        "7/notes/../../8",
        "7\\notes",
        "../files/a/..\0",
        "../files/a/.. ",
        "..;/admin/export",
        "..%2fadmin%2fexport",
        "%252e%252e/admin/export",
    ];
    for id in ids {
        for url in [
            format!("/customers/{id}"),
            format!("{}/customers/{id}", server.url),
        ] {
            let error = http.get(&url).send().await.expect_err(&url);
            assert!(
                error.is_blocked() && error.to_string().contains("path_param"),
                "{url:?}: {error}"
            );
        }
    }
    assert_eq!(server.connections(), 0);
    let recorded = intercepts(&runner, http.run_id()).await;
    assert_eq!(
        recorded
            .iter()
            .filter(|seen| matches!(seen.ending, Ending::Blocked(_)))
            .count(),
        2 * ids.len()
    );

    for path in ["/files/.env", "/files/a..b/...", "/files/a?from=../b"] {
        http.get(path).send().await.unwrap();
        assert_eq!(server.requests().pop().unwrap().uri, path);
    }
}

#[tokio::test]
async fn a_fragment_cannot_cut_a_path_short_and_a_link_to_a_page_may_have_one() {
    let server = Server::start(|_| "hello").await;
    let (_runner, http) = shop(&server).await;
    let id = "7#";
    assert!(
        http.get(format!("/customers/{id}/notes"))
            .send()
            .await
            .unwrap_err()
            .is_blocked()
    );
    assert!(
        http.delete(format!("{}/customers/{id}/notes", server.url))
            .send()
            .await
            .unwrap_err()
            .is_blocked()
    );
    assert_eq!(server.connections(), 0);

    http.get(format!("{}/files/guide#install", server.url))
        .send()
        .await
        .unwrap();
}

#[tokio::test]
async fn a_path_parameter_stays_within_its_segment() {
    let server = Server::start(|_| "hello").await;
    let (_runner, http) = shop(&server).await;
    for (id, sent) in [
        ("7", "7"),
        ("7?", "7%3F"),
        ("7#", "7%23"),
        ("a b+é", "a%20b%2B%C3%A9"),
        ("{id}", "%7Bid%7D"),
    ] {
        http.get("/customers/{id}/notes?a=1")
            .query(&[("b", 2)])
            .path_param("id", id)
            .send()
            .await
            .unwrap();
        assert_eq!(
            server.requests().pop().unwrap().uri.to_string(),
            format!("/customers/{sent}/notes?a=1&b=2")
        );
    }
    http.get("/files/{*path}")
        .path_param("path", "a b/c?.txt")
        .send()
        .await
        .unwrap();
    assert_eq!(
        server.requests().pop().unwrap().uri,
        "/files/a%20b/c%3F.txt"
    );

    let sent = server.requests().len();
    for id in [
        "",
        ".",
        "..",
        "%2e%2e",
        "7/notes",
        "../admin/export",
        "7\\notes",
    ] {
        http.get("/customers/{id}")
            .path_param("id", id)
            .send()
            .await
            .expect_err(id);
    }
    for path in ["../admin/export", "a/../../admin/export", "/a"] {
        http.get("/files/{*path}")
            .path_param("path", path)
            .send()
            .await
            .expect_err(path);
    }
    assert_eq!(server.requests().len(), sent);
}

#[tokio::test]
async fn a_name_without_a_value_and_a_value_without_a_name_are_errors() {
    let server = Server::start(|_| "hello").await;
    let (_runner, http) = shop(&server).await;
    for (request, words) in [
        (http.get("/customers/{id}"), "no value"),
        (
            http.get("/customers/7?of={id}").path_param("id", 7),
            "has no {id}",
        ),
        (
            http.get("http://{host}/customers/7")
                .path_param("host", "127.0.0.1"),
            "not the host",
        ),
    ] {
        let error = request.send().await.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    assert_eq!(server.connections(), 0);
}
