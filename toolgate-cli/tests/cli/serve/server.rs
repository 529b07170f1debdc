//! The real server on a free loopback port, and a client for it.

use std::io::{BufRead as _, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use reqwest::header::HeaderMap;
use reqwest::{Method, RequestBuilder};
use serde_json::Value;

use crate::support::Project;

/// It is killed when it is dropped.
pub(crate) struct Served {
    pub(crate) child: Child,
    pub(crate) url: String,
    /// What it printed when it started.
    pub(crate) greeting: Value,
    http: reqwest::Client,
}

impl Served {
    pub(crate) fn start(project: &Project) -> Self {
        Self::of(&mut Self::command(project))
    }

    pub(crate) fn command(project: &Project) -> Command {
        project.command(&["serve", "--json", "--listen", "127.0.0.1:0"])
    }

    pub(crate) fn of(command: &mut Command) -> Self {
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let line = BufReader::new(child.stdout.take().unwrap())
            .lines()
            .next()
            .expect("the server starts")
            .unwrap();
        let greeting: Value = serde_json::from_str(&line).unwrap();
        Self {
            child,
            url: greeting["url"].as_str().unwrap().to_owned(),
            greeting,
            http: client(),
        }
    }

    /// The token that a first start prints.
    pub(crate) fn admin(&self) -> &str {
        self.greeting["token"].as_str().unwrap()
    }

    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.url))
    }

    pub(crate) async fn get(&self, token: &str, path: &str) -> Got {
        Got::of(self.request(Method::GET, path).bearer_auth(token)).await
    }

    pub(crate) async fn post(&self, token: &str, path: &str, body: &Value) -> Got {
        Got::of(
            self.request(Method::POST, path)
                .bearer_auth(token)
                .body(body.to_string()),
        )
        .await
    }

    pub(crate) async fn submit(&self, token: &str, path: &str, form: &[(&str, &str)]) -> Got {
        Got::of(
            self.request(Method::POST, path)
                .bearer_auth(token)
                .form(form),
        )
        .await
    }

    pub(crate) async fn sign_in(&self, form: &[(&str, &str)]) -> Got {
        Got::of(self.request(Method::POST, "/login").form(form)).await
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

pub(crate) fn client() -> reqwest::Client {
    #[allow(deprecated, reason = "it is the provider that is compiled in")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder = reqwest::Client::builder().no_proxy().tls_certs_only([]);
    builder
        .redirect(reqwest::redirect::Policy::none())
        .build()
        .unwrap()
}

#[derive(Debug)]
pub(crate) struct Got {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: String,
}

impl Got {
    pub(crate) async fn of(request: RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        Self {
            status: response.status().as_u16(),
            headers: response.headers().clone(),
            body: response.text().await.unwrap(),
        }
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    pub(crate) fn header(&self, name: &str) -> &str {
        self.headers[name].to_str().unwrap()
    }

    pub(crate) fn cookie(&self) -> &str {
        self.header("set-cookie").split(';').next().unwrap()
    }

    /// The body without a page's style.
    pub(crate) fn content(&self) -> &str {
        self.body.rsplit("</head>").next().unwrap()
    }

    #[track_caller]
    pub(crate) fn has(&self, status: u16, words: &[&str]) -> &Self {
        assert_eq!(self.status, status, "{}", self.content());
        words.iter().for_each(|words| {
            assert!(
                self.content().contains(words),
                "no {words:?} in {}",
                self.content()
            )
        });
        self
    }
}

/// Waits until something holds, for long enough that a loaded machine does not matter.
pub(crate) async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    for _ in 0..600 {
        if holds().await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    panic!("it never came to pass that {what}");
}
