//! Headless Chromium, driven through `chromedriver`.

use std::io::{BufRead as _, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use reqwest::Method;
use serde_json::{Value, json};

use super::server::{Got, client};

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
    "--host-resolver-rules=MAP gate.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    // Over a pipe, the browser ends when its driver does.
    "--remote-debugging-pipe",
    "--hide-scrollbars",
];

pub(super) struct Browser {
    driver: Child,
    session: String,
    http: reqwest::Client,
    /// It presses with a finger, not with a mouse.
    has_touch: bool,
}

/// A place in the window.
pub(super) type Point = [f64; 2];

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
            has_touch: false,
        };

        // Chromium will not start as root with its sandbox.
        let is_root = Command::new("id").arg("-u").output().unwrap().stdout == b"0\n";
        let flags: Vec<_> = FLAGS
            .iter()
            .chain(is_root.then_some(&"--no-sandbox"))
            .collect();
        let wishes = json!({"goog:chromeOptions": {"args": flags}, "timeouts": {"implicit": 30_000, "script": 120_000}, "acceptInsecureCerts": true});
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

    async fn devtools(&self, command: &str, settings: Value) -> Value {
        self.post(
            "/goog/cdp/execute",
            json!({"cmd": command, "params": settings}),
        )
        .await
    }

    /// Becomes a phone.
    pub(super) async fn use_touch(&mut self) {
        self.has_touch = true;
        self.devtools(
            "Emulation.setTouchEmulationEnabled",
            json!({"enabled": true}),
        )
        .await;
        self.emulate((360, 780), "light").await;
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

    /// Scrolls to an element, waits until it takes a press, and returns its middle.
    pub(super) async fn aim(&self, selector: &str) -> Point {
        let element = format!("document.querySelector({selector:?})");
        self.waits_for(&format!(
            "document.readyState == 'complete' && {element}.matches(':not([aria-disabled])')"
        ))
        .await;
        let middle = format!(
            "({element}.scrollIntoView({{block: 'center'}}), [{element}.getClientRects()[0]].flatMap(box => \
             [box.x + box.width / 2, box.y + box.height / 2]))"
        );
        serde_json::from_value(self.eval(&middle).await).unwrap()
    }

    pub(super) async fn mouse(&self, action: &str, [x, y]: Point) {
        let event = json!({"type": action, "x": x, "y": y, "button": "left", "clickCount": 1});
        self.devtools("Input.dispatchMouseEvent", event).await;
    }

    /// One click or tap, on whatever is there.
    pub(super) async fn press(&self, point @ [x, y]: Point) {
        if self.has_touch {
            for (action, points) in [
                ("touchStart", json!([{"x": x, "y": y}])),
                ("touchEnd", json!([])),
            ] {
                self.devtools(
                    "Input.dispatchTouchEvent",
                    json!({"type": action, "touchPoints": points}),
                )
                .await;
            }
        } else {
            self.mouse("mousePressed", point).await;
            self.mouse("mouseReleased", point).await;
        }
    }

    pub(super) async fn click(&self, selector: &str) {
        self.press(self.aim(selector).await).await;
    }

    /// Presses keys, wherever the focus is.
    pub(super) async fn keys(&self, keys: &str) {
        let strokes = keys.chars().flat_map(|key| {
            ["keyDown", "keyUp"].map(|action| json!({"type": action, "value": key}))
        });
        let keyboard =
            json!({"type": "key", "id": "keyboard", "actions": strokes.collect::<Vec<_>>()});
        self.post("/actions", json!({"actions": [keyboard]})).await;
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

    /// Waits until an expression is true.
    pub(super) async fn waits_for(&self, expression: &str) {
        let deadline = Instant::now() + Duration::from_secs(40);
        while self.eval(expression).await != true {
            if Instant::now() > deadline {
                panic!(
                    "never {expression}, in {}",
                    self.eval("document.body.innerText.slice(0, 3000)").await
                );
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Waits until an element shows these words.
    pub(super) async fn sees(&self, selector: &str, words: &str) {
        self.waits_for(&format!(
            "document.querySelector({selector:?}).innerText.includes({})",
            json!(words)
        ))
        .await;
    }

    /// Waits until this many elements match.
    pub(super) async fn counts(&self, selector: &str, count: usize) {
        let all = format!("document.querySelectorAll({selector:?})");
        self.waits_for(&format!(
            "document.readyState == 'complete' && {all}.length == {count}"
        ))
        .await;
    }

    /// The text of each element that matches.
    pub(super) async fn texts(&self, selector: &str) -> Vec<String> {
        let texts = format!(
            "[...document.querySelectorAll({selector:?})].map(element => element.innerText)"
        );
        serde_json::from_value(self.eval(&texts).await).unwrap()
    }

    /// What a field holds.
    pub(super) async fn value(&self, selector: &str) -> Value {
        self.eval(&format!("document.querySelector({selector:?}).value"))
            .await
    }

    /// Runs a script in each page that is opened from now on, whatever that page's policy allows.
    pub(super) async fn inject(&self, source: &str) {
        self.devtools(
            "Page.addScriptToEvaluateOnNewDocument",
            json!({"source": source}),
        )
        .await;
    }

    pub(super) async fn emulate(&self, (width, height): (u32, u32), scheme: &str) {
        let screen =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        let media = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        for (command, settings) in [
            ("Emulation.setDeviceMetricsOverride", screen),
            ("Emulation.setEmulatedMedia", media),
        ] {
            self.devtools(command, settings).await;
        }
    }

    pub(super) async fn screenshot(&self) -> Vec<u8> {
        let got = self.devtools("Page.captureScreenshot", json!({})).await;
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
