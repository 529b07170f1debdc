//! Single sign-on against the real `oidc-provider`. `.ci/services browser` runs the tests that need it.

use std::collections::BTreeMap;
use std::io::{BufRead as _, BufReader, Lines, Write as _};
use std::process::{Child, ChildStdout, Command, Stdio};

use reqwest::{Method, RequestBuilder, Url};
use serde_json::{Value, json};
use toolgate::record::KnownBy;

use super::server::{Got, Served, client};
use super::shop::Shop;
use super::webdriver::Browser;
use crate::support::{Project, Ran};

const SECRET: &str = "client secret: hunter2+&";

struct IdentityProvider {
    process: Child,
    output: Lines<BufReader<ChildStdout>>,
    issuer: String,
    secret: Option<&'static str>,
}

impl IdentityProvider {
    fn start(secret: Option<&'static str>) -> Self {
        std::env::var("TOOLGATE_TEST_OIDC").expect("run this test with .ci/services browser");
        let script = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/cli/serve/identity_provider.mjs"
        );
        let mut command = Command::new("node");
        command
            .arg(script)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let mut output = BufReader::new(process.stdout.take().unwrap()).lines();
        Self {
            issuer: output.next().unwrap().unwrap(),
            process,
            output,
            secret,
        }
    }

    fn serve(&self, project: &Project, listen: &str, options: &[&str]) -> Served {
        let mut command = project.command(&[
            "serve",
            "--json",
            "--listen",
            listen,
            "--oidc-issuer",
            &self.issuer,
        ]);
        command.envs(
            self.secret
                .map(|secret| ("TOOLGATE_OIDC_CLIENT_SECRET", secret)),
        );
        Served::of(command.args(options))
    }

    fn register(&mut self, server: &Served) {
        let person = |email: &str, groups: Value| json!({"email": email, "email_verified": true, "groups": groups});
        let settings = json!({
            "redirect_uri": format!("{}/login/oidc/callback", server.url),
            "secret": self.secret,
            "accounts": {
                "u-ann": person("ann@example.com", json!(["finance", "toolgate-approver"])),
                "u-maya": person("Maya", json!(["toolgate-approver"])),
                "u-vic": {"roles": ["toolgate-viewer"], "company": "acme"},
                "u-guest": person("guest@example.com", json!(["admin"])),
                "altered": person("altered@example.com", json!(["toolgate-viewer"])),
            },
        });
        writeln!(self.process.stdin.as_mut().unwrap(), "{settings}").unwrap();
        assert_eq!(self.output.next().unwrap().unwrap(), "ready");
    }
}

impl Drop for IdentityProvider {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

/// A client that keeps cookies, and follows a redirect only when it is told to.
#[derive(Default)]
struct Visitor(BTreeMap<String, String>);

impl Visitor {
    async fn send(&mut self, request: RequestBuilder) -> Got {
        let cookies: Vec<_> = self
            .0
            .iter()
            .map(|(name, value)| format!("{name}={value}"))
            .collect();
        let got = Got::of(request.header("cookie", cookies.join("; "))).await;
        for line in got.headers.get_all("set-cookie") {
            let pair = line.to_str().unwrap().split(';').next().unwrap();
            match pair.split_once('=').unwrap() {
                (name, "") => self.0.remove(name),
                (name, value) => self.0.insert(name.into(), value.into()),
            };
        }
        got
    }

    async fn get(&mut self, server: &Served, path: &str) -> Got {
        self.send(server.request(Method::GET, path)).await
    }

    /// The provider's page that a sign-in leads to.
    async fn begin(&mut self, server: &Served, next: &str) -> Url {
        let got = self.get(server, &format!("/login/oidc?next={next}")).await;
        got.has(303, &[]).header("location").parse().unwrap()
    }

    /// Fills in the provider's forms, and gives the path that it sends the visitor back to.
    async fn authorize(&mut self, mut url: Url, account: &str) -> String {
        while url.path() != "/login/oidc/callback" {
            let mut got = self.send(client().get(url.clone())).await;
            if got.status == 200 {
                let prompt = if got.body.contains("name=\"login\"") {
                    "login"
                } else {
                    "consent"
                };
                let form = [("prompt", prompt), ("login", account), ("password", "any")];
                got = self.send(client().post(url.clone()).form(&form)).await;
            }
            url = url.join(got.has(303, &[]).header("location")).unwrap();
        }
        format!("{}?{}", url.path(), url.query().unwrap())
    }

    async fn sign_in(server: &Served, account: &str) -> (Self, Got) {
        let mut visitor = Self::default();
        let url = visitor.begin(server, "/").await;
        let callback = visitor.authorize(url, account).await;
        let got = visitor.get(server, &callback).await;
        (visitor, got)
    }

    async fn approve(&mut self, server: &Served, id: toolgate::ApprovalId) -> Got {
        let request = server.request(Method::POST, &format!("/approvals/{id}"));
        self.send(
            request
                .header("origin", &server.url)
                .form(&[("choice", "approved")]),
        )
        .await
    }

    async fn assert_not_signed_in(&mut self, server: &Served) {
        self.get(server, "/").await.has(401, &["Sign in"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium and oidc-provider"]
async fn in_a_browser_a_link_leads_through_the_provider_to_the_call_and_the_sign_in_outlives_the_server()
 {
    let shop = Shop::open().await;
    let (call, _) = shop.large_refund().await;
    let mut provider = IdentityProvider::start(Some(SECRET));
    let first = provider.serve(&shop.project, "127.0.0.1:0", &[]);
    provider.register(&first);

    let browser = Browser::start().await;
    browser.emulate((1280, 900), "light").await;
    browser
        .open(&format!("{}/approvals/{}", first.url, call.id))
        .await;
    browser.click("#single-sign-on").await;
    browser.write("[name=login]", "u-ann").await;
    browser.write("[name=password]", "any\n").await;
    browser.sees("h1", "Authorize").await;
    browser.click("button[type=submit]").await;
    browser.sees(".who", "ann@example.com").await;
    assert_eq!(
        browser.eval("location.pathname").await,
        format!("/approvals/{}", call.id)
    );

    // Another server takes over, on another port.
    drop(first);
    let second = provider.serve(&shop.project, "127.0.0.1:0", &[]);
    browser.open(&second.url).await;
    browser
        .click(&format!("#q-{} [value=approved]", call.id))
        .await;
    browser.sees(".receipt", "approved by u-ann").await;
    let answer = shop
        .store()
        .approval(call.id)
        .await
        .unwrap()
        .answer
        .unwrap();
    assert_eq!(answer.known_by, KnownBy::SingleSignOn);
    assert_eq!(answer.groups, ["finance", "toolgate-approver"]);

    browser.click(".who button").await;
    browser.sees("h1", "Sign in").await;
    browser.quit().await;
}

#[tokio::test]
#[ignore = "needs oidc-provider"]
async fn claims_decide_who_may_do_what() {
    let shop = Shop::open().await;
    let (call, _) = shop.large_refund().await;
    let mut provider = IdentityProvider::start(None);
    let server = provider.serve(&shop.project, "127.0.0.1:0", &[]);
    provider.register(&server);

    let (mut guest, got) = Visitor::sign_in(&server, "u-guest").await;
    got.has(403, &["has no role"]);
    guest.assert_not_signed_in(&server).await;

    let (mut viewer, _) = Visitor::sign_in(&server, "u-vic").await;
    viewer.get(&server, "/").await.has(200, &["A-1042"]);
    viewer
        .approve(&server, call.id)
        .await
        .has(403, &["approver"]);

    // The run knows her by another name than her subject.
    let (mut actor, _) = Visitor::sign_in(&server, "u-maya").await;
    actor
        .approve(&server, call.id)
        .await
        .has(403, &["their own run"]);
    assert_eq!(shop.runner.pending().await.unwrap().len(), 1);

    shop.project.run(&["tokens", "sign-out", "U-Maya"]).ok();
    actor.assert_not_signed_in(&server).await;
    viewer.get(&server, "/").await.has(200, &[]);

    // A sign-in is good only under the settings that it was made under.
    let listen = server.url.replace("http://", "");
    drop(server);
    let options = ["--oidc-tenant-claim", "company", "--oidc-scope", "company"];
    let server = provider.serve(&shop.project, &listen, &options);
    viewer.assert_not_signed_in(&server).await;
    Visitor::sign_in(&server, "u-ann")
        .await
        .1
        .has(403, &["company"]);
    let (mut tenant, _) = Visitor::sign_in(&server, "u-vic").await;
    tenant.get(&server, "/").await.has(200, &["All clear"]);
    tenant
        .get(&server, &format!("/runs/{}", call.run_id))
        .await
        .has(404, &[]);
    tenant
        .assert_not_signed_in(&Served::start(&shop.project))
        .await;

    drop(server);
    let options = [
        "--oidc-name-claim",
        "email",
        "--oidc-role",
        "approver=finance",
    ];
    let server = provider.serve(&shop.project, &listen, &options);
    Visitor::sign_in(&server, "u-maya")
        .await
        .1
        .has(403, &["has no role"]);
    let (mut ann, _) = Visitor::sign_in(&server, "u-ann").await;
    ann.approve(&server, call.id).await.has(303, &[]);
    let answer = shop
        .store()
        .approval(call.id)
        .await
        .unwrap()
        .answer
        .unwrap();
    assert_eq!(answer.by, "ann@example.com");
}

#[tokio::test]
#[ignore = "needs oidc-provider"]
async fn a_sign_in_finishes_on_any_server_but_only_once_and_in_the_browser_that_began_it() {
    let project = Project::new();
    let mut provider = IdentityProvider::start(Some(SECRET));
    let first = provider.serve(&project, "127.0.0.1:0", &[]);
    provider.register(&first);
    let second = provider.serve(&project, "127.0.0.1:0", &["--public-url", &first.url]);

    let mut ann = Visitor::default();
    let url = ann.begin(&first, "//elsewhere.example").await;
    let callback = ann.authorize(url, "u-ann").await;
    let mut other = Visitor::default();
    other.begin(&first, "/").await;
    other
        .get(&first, &callback)
        .await
        .has(401, &["not begun in this browser"]);
    other.assert_not_signed_in(&first).await;

    let mut copy = Visitor(ann.0.clone());
    assert_eq!(
        ann.get(&second, &callback)
            .await
            .has(303, &[])
            .header("location"),
        "/"
    );
    ann.get(&first, "/").await.has(200, &["ann@example.com"]);
    let again = copy.get(&first, &callback).await;
    assert!(
        !again
            .has(502, &["did not take the code"])
            .body
            .contains("hunter2")
    );
    copy.assert_not_signed_in(&first).await;

    for (parameter, words) in [
        ("nonce", "does not verify"),
        ("code_challenge", "did not take the code"),
    ] {
        let mut visitor = Visitor::default();
        let mut url = visitor.begin(&first, "/").await;
        let mut query: BTreeMap<_, _> = url.query_pairs().into_owned().collect();
        query.insert(parameter.into(), "x".repeat(43)).unwrap();
        url.query_pairs_mut().clear().extend_pairs(query);
        let callback = visitor.authorize(url, "u-ann").await;
        visitor.get(&first, &callback).await.has(502, &[words]);
        visitor.assert_not_signed_in(&first).await;
    }
    let (mut altered, got) = Visitor::sign_in(&first, "altered").await;
    got.has(502, &["does not verify"]);
    altered.assert_not_signed_in(&first).await;
}

#[tokio::test]
async fn with_its_provider_down_the_server_says_so_and_still_takes_tokens() {
    let project = Project::new();
    // Another server stands for a provider that has no settings to give.
    let no_provider = Served::start(&Project::new());
    let server = Served::of(Served::command(&project).args(["--oidc-issuer", &no_provider.url]));
    let mut visitor = Visitor::default();
    visitor
        .get(&server, "/runs")
        .await
        .has(401, &["/login/oidc?next=%2Fruns"]);
    visitor
        .get(&server, "/login/oidc")
        .await
        .has(502, &["--oidc-issuer"]);
    visitor
        .get(&no_provider, "/login/oidc")
        .await
        .has(404, &["--oidc-issuer"]);

    assert!(server.greeting["token"].is_null() && server.greeting["sign_in"].is_null());
    let token = project
        .run(&["tokens", "add", "ann", "--role", "viewer"])
        .ok();
    server.sign_in(&[("token", &token)]).await.has(303, &[]);
}

#[test]
fn settings_that_would_send_a_code_in_the_clear_or_astray_stop_the_start() {
    let project = Project::new();
    let local = "http://127.0.0.1:1";
    for (options, words) in [
        (
            &["--oidc-issuer", "http://id.invalid"][..],
            "--oidc-issuer must be an https://",
        ),
        (
            &[
                "--oidc-issuer",
                local,
                "--public-url",
                "http://gate.invalid",
            ],
            "--public-url must be an https://",
        ),
        (
            &["--oidc-issuer", local, "--allow-host", "gate.invalid"],
            "give --public-url",
        ),
    ] {
        Ran::of(Served::command(&project).args(options)).fails_with(words);
    }
}
