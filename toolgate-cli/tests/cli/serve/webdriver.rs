//! Headless Chromium, driven through `chromedriver`.

use std::io::{BufRead as _, BufReader};
use std::process::{Child, Command, Stdio};

use reqwest::Method;
use serde_json::{Value, json};

use super::server::{Got, client, eventually};

const FLAGS: &[&str] = &[
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    // Over a pipe, the browser ends when its driver does.
    "--remote-debugging-pipe",
    "--hide-scrollbars",
];

pub(super) struct Browser {
    driver: Child,
    session: String,
    http: reqwest::Client,
}

impl Browser {
    pub(super) async fn start() -> Self {
        let driver = Command::new("chromedriver")
            .arg("--port=0")
            .stdout(Stdio::piped())
            .spawn();
        let mut driver =
            driver.expect("chromedriver is on PATH; run this test with `.ci/services browser`");
        let mut lines = BufReader::new(driver.stdout.as_mut().unwrap())
            .lines()
            .map(Result::unwrap);
        let port = lines
            .find_map(|line| Some(line.split_once("successfully on port ")?.1.replace('.', "")))
            .unwrap();
        let mut browser = Self {
            driver,
            session: format!("http://127.0.0.1:{port}/session"),
            http: client(),
        };

        // Chromium will not start as root with its sandbox.
        let is_root = Command::new("id").arg("-u").output().unwrap().stdout == b"0\n";
        let flags: Vec<_> = FLAGS
            .iter()
            .chain(is_root.then_some(&"--no-sandbox"))
            .collect();
        let wishes =
            json!({"goog:chromeOptions": {"args": flags}, "timeouts": {"implicit": 30_000}});
        let session = browser
            .post("", json!({"capabilities": {"alwaysMatch": wishes}}))
            .await;
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    async fn send(&self, method: Method, path: &str, body: Value) -> Got {
        Got::of(
            self.http
                .request(method, format!("{}{path}", self.session))
                .body(body.to_string()),
        )
        .await
    }

    async fn post(&self, path: &str, body: Value) -> Value {
        self.send(Method::POST, path, body)
            .await
            .has(200, &[])
            .json()["value"]
            .take()
    }

    pub(super) async fn open(&self, url: &str) {
        self.post("/url", json!({"url": url})).await;
    }

    async fn act(&self, selector: &str, action: &str, body: Value) {
        let found = self
            .post(
                "/element",
                json!({"using": "css selector", "value": selector}),
            )
            .await;
        let id = found
            .as_object()
            .unwrap()
            .values()
            .next()
            .unwrap()
            .as_str()
            .unwrap();
        self.post(&format!("/element/{id}/{action}"), body).await;
    }

    pub(super) async fn click(&self, selector: &str) {
        self.act(selector, "click", json!({})).await;
    }

    pub(super) async fn write(&self, selector: &str, text: &str) {
        self.act(selector, "value", json!({"text": text})).await;
    }

    /// The value of an expression, or null while the page is between two documents.
    pub(super) async fn eval(&self, expression: &str) -> Value {
        let got = self
            .send(
                Method::POST,
                "/execute/sync",
                json!({"script": format!("return {expression}"), "args": []}),
            )
            .await;
        if got.status == 200 {
            got.json()["value"].take()
        } else {
            Value::Null
        }
    }

    /// Waits until an element shows these words.
    pub(super) async fn sees(&self, selector: &str, words: &str) {
        let expression =
            format!("document.querySelector({selector:?}).innerText.includes({words:?})");
        eventually(&format!("{selector} shows {words}"), async || {
            self.eval(&expression).await == true
        })
        .await;
    }

    pub(super) async fn emulate(&self, (width, height): (u32, u32), scheme: &str) {
        let screen =
            json!({"width": width, "height": height, "deviceScaleFactor": 1.5, "mobile": false});
        let media = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        for (command, settings) in [
            ("Emulation.setDeviceMetricsOverride", screen),
            ("Emulation.setEmulatedMedia", media),
        ] {
            self.post(
                "/goog/cdp/execute",
                json!({"cmd": command, "params": settings}),
            )
            .await;
        }
    }

    pub(super) async fn screenshot(&self) -> Vec<u8> {
        let got = self
            .post(
                "/goog/cdp/execute",
                json!({"cmd": "Page.captureScreenshot", "params": {}}),
            )
            .await;
        base64::Engine::decode(
            &base64::prelude::BASE64_STANDARD,
            got["data"].as_str().unwrap(),
        )
        .unwrap()
    }

    /// Ends the session, which also removes its profile.
    pub(super) async fn quit(self) {
        self.send(Method::DELETE, "", json!({})).await.has(200, &[]);
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        _ = self.driver.kill();
        _ = self.driver.wait();
    }
}
