//! Tokens, roles, sessions, and the guards around them.

use reqwest::Method;
use serde_json::json;
use toolgate::journal::Role;

use super::server::{Got, Served, eventually};
use super::shop::Shop;
use crate::support::Project;

#[tokio::test]
async fn every_route_takes_only_its_roles() {
    const READ: &[Role] = &[Role::Viewer, Role::Approver, Role::Admin];
    const ANSWER: &[Role] = &[Role::Approver, Role::Admin];
    let shop = Shop::open().await;
    let mut server = Served::start(&shop.project);
    let mut callers = vec![(None, None), (None, Some("tg_wrong".to_owned()))];
    for role in [Role::Viewer, Role::Check, Role::Approver, Role::Admin] {
        callers.push((
            Some(role),
            Some(
                shop.store()
                    .add_token(&format!("a {role}"), role)
                    .await
                    .unwrap(),
            ),
        ));
    }

    for (role, token) in callers {
        let by_form = shop.large_refund().await.0;
        let by_api = shop.large_refund().await.0;
        let name = role.map_or("nobody", Role::as_str);
        for version in ["old", name] {
            shop.store()
                .pin_tools(
                    "files",
                    vec![("read".into(), json!({"description": version}))],
                )
                .await
                .unwrap();
        }
        let digest = shop.store().changed_tools().await.unwrap()[0].digest;
        let endpoint = |verb| format!("endpoint=https://{name}.example/{verb}");
        let gone = format!("https://{name}.example/gone").parse().unwrap();
        shop.store().add_endpoint(&gone).await.unwrap();
        let routes: [(&str, String, String, &[Role], u16); 24] = [
            ("GET /", "".into(), "".into(), READ, 200),
            ("GET /runs", "".into(), "".into(), READ, 200),
            (
                "GET /runs/",
                by_form.run_id.to_string(),
                "".into(),
                READ,
                200,
            ),
            ("GET /overview", "".into(), "".into(), READ, 200),
            ("GET /endpoints", "".into(), "".into(), READ, 200),
            ("GET /tools", "".into(), "".into(), READ, 200),
            ("GET /metrics", "".into(), "".into(), READ, 200),
            ("GET /api/approvals", "".into(), "".into(), READ, 200),
            (
                "GET /api/approvals/",
                by_api.id.to_string(),
                "".into(),
                READ,
                200,
            ),
            (
                "POST /api/approvals/",
                by_api.id.to_string(),
                r#"{"choice": "approved"}"#.into(),
                ANSWER,
                200,
            ),
            (
                "POST /approvals/",
                by_form.id.to_string(),
                "choice=approved".into(),
                ANSWER,
                303,
            ),
            (
                "POST /tools/accept",
                "".into(),
                format!("server=files&tool=read&digest={digest}"),
                ANSWER,
                303,
            ),
            (
                "POST /endpoints/add",
                "".into(),
                endpoint("add"),
                &[Role::Admin],
                303,
            ),
            (
                "POST /endpoints/revoke",
                "".into(),
                endpoint("revoke"),
                &[Role::Admin],
                303,
            ),
            (
                "GET /approvals/",
                by_form.id.to_string(),
                "".into(),
                READ,
                200,
            ),
            (
                "GET /tools/pin",
                "?server=files&tool=read".into(),
                "".into(),
                READ,
                200,
            ),
            (
                "GET /endpoints/revoke?",
                endpoint("add"),
                "".into(),
                &[Role::Admin],
                200,
            ),
            (
                "POST /endpoints/remove",
                "".into(),
                endpoint("gone"),
                &[Role::Admin],
                303,
            ),
            ("GET /halt", "".into(), "".into(), READ, 200),
            (
                "POST /halt",
                "".into(),
                format!("tool={name}"),
                &[Role::Admin],
                303,
            ),
            (
                "POST /halt/lift",
                "".into(),
                "tool=other".into(),
                &[Role::Admin],
                303,
            ),
            (
                "POST /check",
                "".into(),
                r#"{"goal": "look"}"#.into(),
                &[Role::Check, Role::Admin],
                200,
            ),
            (
                "POST /login",
                "".into(),
                format!("token={}", token.as_deref().unwrap_or_default()),
                READ,
                303,
            ),
            ("POST /logout", "".into(), "".into(), READ, 303),
        ];
        let has = |roles: &[Role]| role.is_some_and(|role| roles.contains(&role));
        for (index, (route, id, body, roles, success)) in routes.into_iter().enumerate() {
            // One server refuses only 20 bad tokens before it throttles.
            if role.is_none() && index % 12 == 11 {
                server = Served::start(&shop.project);
            }
            let (method, path) = route.split_once(' ').unwrap();
            let request = server.request(method.parse().unwrap(), &format!("{path}{id}"));
            let request = request
                .header("content-type", "application/x-www-form-urlencoded")
                .body(body);
            let got = Got::of(
                token
                    .iter()
                    .fold(request, |request, token| request.bearer_auth(token)),
            )
            .await;
            let refusal = if role.is_some() { 403 } else { 401 };
            assert_eq!(
                got.status,
                if has(roles) { success } else { refusal },
                "{route} as {name}: {}",
                got.content()
            );
            assert!(
                has(roles) || !got.body.contains("A-1042"),
                "{route} as {name}"
            );
            assert!(
                got.header("content-security-policy")
                    .starts_with("default-src 'none'")
            );
        }

        for call in [by_form, by_api] {
            let by = shop
                .store()
                .approval(call.id)
                .await
                .unwrap()
                .answer
                .map(|answer| answer.by);
            assert_eq!(by, has(ANSWER).then(|| format!("a {name}")));
        }
        assert_eq!(
            shop.store().changed_tools().await.unwrap().is_empty(),
            has(ANSWER)
        );
        let entries = shop.store().endpoints().await.unwrap();
        let own = entries
            .iter()
            .filter(|entry| entry.endpoint.to_string().contains(name));
        let own: Vec<_> = own.map(|entry| entry.endpoint.to_string()).collect();
        let paths: &[&str] = if role == Some(Role::Admin) {
            &["add", "revoke"]
        } else {
            &["gone"]
        };
        let expected: Vec<_> = paths
            .iter()
            .map(|path| format!("https://{name}.example/{path}"))
            .collect();
        assert_eq!(own, expected);
        let halts = shop.store().halts().await.unwrap();
        assert_eq!(
            halts
                .iter()
                .any(|halt| halt.scope.tool.as_deref() == Some(name)),
            role == Some(Role::Admin)
        );
    }
    Got::of(server.request(Method::GET, "/healthz"))
        .await
        .has(200, &["ok"]);
}

#[tokio::test]
async fn a_token_is_printed_alone_stored_hashed_and_revoked_at_once() {
    let project = Project::new();
    let printed = project
        .run(&["tokens", "add", "ann", "--role", "Viewer"])
        .ok();
    let token = printed.strip_suffix('\n').unwrap();
    assert!(token.starts_with("tg_") && token.len() == 67, "{printed:?}");
    project
        .run(&["tokens", "add", "ann", "--role", "admin"])
        .fails_with("has a token already");
    project
        .run(&["tokens", "add", "a\u{202e}b", "--role", "admin"])
        .fails_with("the name of a token has");
    project
        .run(&["tokens", "revoke", "bob"])
        .fails_with("no token is named");
    for file in std::fs::read_dir(project.path(".toolgate")).unwrap() {
        assert!(
            !String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap())
                .contains(&token[3..])
        );
    }

    let server = Served::start(&project);
    assert!(
        server.greeting["token"].is_null(),
        "someone has a token, so none is made"
    );
    let session = server.sign_in(&[("token", &format!(" {token}\r\n"))]).await;
    let visit = || {
        Got::of(
            server
                .request(Method::GET, "/")
                .header("cookie", session.cookie()),
        )
    };
    visit().await.has(200, &["ann"]);
    let elsewhere = Served::of(Served::command(&project).args(["--org", "other"]));
    elsewhere.get(token, "/").await.has(401, &[]);

    project.run(&["tokens", "revoke", "ann"]).ok();
    server
        .get(token, "/api/approvals")
        .await
        .has(401, &["revoked"]);
    visit().await.has(401, &["Sign in"]);
    assert!(project.run(&["tokens", "list", "--json"]).json()[0]["revoked_at"].is_string());

    let second = project
        .run(&["tokens", "add", "ann", "--role", "check"])
        .ok();
    let check = async |token: &str| {
        server
            .post(token.trim(), "/check", &json!({"goal": "look"}))
            .await
            .status
    };
    assert_eq!((check(token).await, check(&second).await), (401, 200));
    project.run(&["tokens", "revoke", "ann"]).ok();
    eventually("/check refuses a revoked token", async || {
        check(&second).await == 401
    })
    .await;
}

#[tokio::test]
async fn the_first_start_prints_a_link_that_works_once() {
    let project = Project::new();
    let server = Served::start(&project);
    let link = server.greeting["sign_in"]
        .as_str()
        .unwrap()
        .strip_prefix(&server.url)
        .unwrap();
    for _ in 0..2 {
        let preview = Got::of(server.request(Method::GET, link)).await;
        assert!(!preview.has(200, &[]).headers.contains_key("set-cookie"));
    }
    let code = [("code", link.split_once("code=").unwrap().1)];
    let first = server.sign_in(&code).await;
    let cookie = first.has(303, &[]).header("set-cookie");
    assert!(
        cookie.contains("HttpOnly")
            && !cookie.contains(server.admin())
            && !link.contains(server.admin())
    );
    server.sign_in(&code).await.has(401, &["has been used"]);

    let with_cookie = |method, path| {
        server
            .request(method, path)
            .header("cookie", first.cookie())
            .header("origin", &server.url)
    };
    Got::of(with_cookie(Method::GET, "/"))
        .await
        .has(200, &["All clear"]);
    Got::of(with_cookie(Method::POST, "/logout"))
        .await
        .has(303, &[]);
    Got::of(with_cookie(Method::GET, "/"))
        .await
        .has(401, &["Sign in"]);
    assert!(Served::start(&project).greeting["sign_in"].is_null());

    for (next, goes_to) in [
        ("/runs?tool=x", "/runs?tool=x"),
        ("//b.example", "/"),
        ("/\\b.example", "/"),
        ("/\t/b.example", "/"),
    ] {
        assert_eq!(
            server
                .sign_in(&[("token", server.admin()), ("next", next)])
                .await
                .header("location"),
            goes_to
        );
    }
}

#[tokio::test]
async fn another_site_can_neither_answer_nor_read() {
    let shop = Shop::open().await;
    let (call, _) = shop.large_refund().await;
    let server = Served::of(Served::command(&shop.project).args(["--allow-host", "Gate.example"]));
    let session = server.sign_in(&[("token", server.admin())]).await;
    let approve = || {
        let request = server.request(Method::POST, &format!("/approvals/{}", call.id));
        request
            .header("cookie", session.cookie())
            .form(&[("choice", "approved")])
    };
    for (name, value) in [
        ("accept", "*/*"),
        ("origin", "null"),
        ("origin", "https://other.example"),
        ("origin", "http://127.0.0.1:1"),
        ("sec-fetch-site", "same-site"),
        ("sec-fetch-site", "cross-site"),
    ] {
        Got::of(approve().header(name, value))
            .await
            .has(403, &["own pages"]);
    }
    Got::of(
        approve()
            .header("host", "rebound.example")
            .header("origin", "http://rebound.example"),
    )
    .await
    .has(403, &["--allow-host"]);
    assert_eq!(shop.runner.pending().await.unwrap().len(), 1);

    for (host, status) in [
        ("rebound.example", 403),
        ("localhost.rebound.example", 403),
        ("gate.example:443", 200),
        ("[::1]:80", 200),
    ] {
        Got::of(
            server
                .request(Method::GET, "/")
                .bearer_auth(server.admin())
                .header("host", host),
        )
        .await
        .has(status, &[]);
    }
    Got::of(approve().header("origin", &server.url))
        .await
        .has(303, &[]);
    assert!(shop.runner.pending().await.unwrap().is_empty());
}

#[tokio::test]
async fn failed_sign_ins_and_bodies_are_limited() {
    let project = Project::new();
    let server = Served::start(&project);
    let unused = project
        .store()
        .await
        .add_token("bob", Role::Viewer)
        .await
        .unwrap();
    let padded = |bytes: usize| json!({"goal": "look", "context": {"padding": "x".repeat(bytes)}});
    server
        .post(server.admin(), "/check", &padded(999_000))
        .await
        .has(200, &[]);
    server
        .post(server.admin(), "/check", &padded(1_000_000))
        .await
        .has(413, &["limit"]);
    server
        .sign_in(&[("token", &"x".repeat(64 << 10))])
        .await
        .has(413, &[]);

    for _ in 0..20 {
        server
            .sign_in(&[("token", "tg_mistyped")])
            .await
            .has(401, &["not known"]);
    }
    server
        .sign_in(&[("token", "tg_mistyped")])
        .await
        .has(429, &["wait a minute"]);
    server.get(&unused, "/api/approvals").await.has(429, &[]);
    server
        .get(server.admin(), "/metrics")
        .await
        .has(200, &["toolgate_failed_sign_ins_total 20\n"]);
}

#[test]
fn a_bad_address_or_policy_stops_the_start() {
    let project = Project::new();
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    project
        .run(&[
            "serve",
            "--listen",
            &taken.local_addr().unwrap().to_string(),
        ])
        .fails_with("a free address");
    project.write("toolgate.toml", "defualt = 'allow'");
    project
        .run(&["serve", "--listen", "127.0.0.1:0"])
        .fails_with("defualt");
}

#[test]
fn a_first_start_puts_a_link_into_a_log_and_no_lasting_token() {
    use std::io::BufRead as _;
    let project = crate::support::Project::new();
    let mut command = project.command(&["serve", "--listen", "127.0.0.1:0"]);
    let mut server = command
        .stdout(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    let log: Vec<_> = std::io::BufReader::new(server.stdout.take().unwrap())
        .lines()
        .take(3)
        .map(Result::unwrap)
        .collect();
    server.kill().and_then(|()| server.wait()).unwrap();
    assert!(
        log[1].contains("/login?code=") && log[2].ends_with("--role admin`."),
        "{log:?}"
    );
}

#[tokio::test]
async fn a_sign_in_works_on_every_server_and_after_a_restart_until_its_holder_signs_out() {
    let project = Project::new();
    let first = Served::start(&project);
    let session = first.sign_in(&[("token", first.admin())]).await;
    drop(first);
    let servers = [Served::start(&project), Served::start(&project)];
    let visit = async |server: &Served, method, path| {
        let request = server.request(method, path).header("origin", &server.url);
        Got::of(request.header("cookie", session.cookie()))
            .await
            .status
    };
    assert_eq!(visit(&servers[0], Method::GET, "/").await, 200);
    assert_eq!(visit(&servers[1], Method::GET, "/").await, 200);
    assert_eq!(visit(&servers[1], Method::POST, "/logout").await, 303);
    assert_eq!(visit(&servers[0], Method::GET, "/").await, 401);
}

#[test]
fn a_server_whose_key_may_not_approve_starts_and_makes_no_token() {
    let project = Project::new();
    let approver = toolgate::journal::SigningKey::generate()
        .unwrap()
        .public_key();
    let server =
        Served::of(Served::command(&project).env("TOOLGATE_APPROVER_KEYS", approver.to_string()));
    assert!(server.greeting["token"].is_null());
}
