//! HTTP answers from a table.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::ConfigError;
use crate::guard::Builder;
use crate::http::{EndpointIndex, Http, TrustedHttp};
use crate::record::Endpoint;

/// Answers requests in place of the network. They still pass the endpoint index and go on record.
///
/// ```
/// # use toolgate::prelude::*;
/// #[trusted_http(endpoints = ["GET https://api.example.com/price"], bearer_env = "SHOP_TOKEN")]
/// struct Shop;
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let canned = toolgate::testing::CannedHttp::new().on("GET https://api.example.com/price", json!(12));
/// let http = canned.client::<Shop>().await?;
/// assert_eq!(http.get("https://api.example.com/price").send().await?.text().await?, "12");
/// assert_eq!(canned.requests().len(), 1);
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct CannedHttp {
    answers: Vec<CannedAnswer>,
    requests: Arc<Mutex<Vec<CannedRequest>>>,
}

#[derive(Debug, Clone)]
struct CannedAnswer {
    /// An index of the one entry that it answers.
    endpoint: Arc<EndpointIndex>,
    status: u16,
    body: String,
}

/// A request that reached a [`CannedHttp`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct CannedRequest {
    /// The method.
    pub method: String,
    /// The URL.
    pub url: String,
    /// The body.
    pub body: Vec<u8>,
}

impl CannedHttp {
    /// An empty table, which answers 404 to everything.
    pub fn new() -> Self {
        Self::default()
    }

    /// Answers 200 with this body, given as text or a `Value`, to requests that match an endpoint entry.
    #[track_caller]
    pub fn on(self, endpoint: &str, body: impl ToString) -> Self {
        self.on_status(endpoint, 200, body)
    }

    /// The same with another status. The first entry that matches answers.
    ///
    /// # Panics
    /// If `endpoint` is not an entry.
    #[track_caller]
    pub fn on_status(mut self, endpoint: &str, status: u16, body: impl ToString) -> Self {
        let endpoint: Endpoint = endpoint.parse().unwrap_or_else(|error| panic!("{error}"));
        let endpoint = Arc::new(EndpointIndex::from_iter([endpoint]));
        self.answers.push(CannedAnswer {
            endpoint,
            status,
            body: body.to_string(),
        });
        self
    }

    /// The requests so far.
    pub fn requests(&self) -> Vec<CannedRequest> {
        self.requests.lock().clone()
    }

    /// A client, for calling a tool's function directly.
    ///
    /// # Errors
    ///
    /// The client's settings are not valid.
    pub async fn client<C: TrustedHttp>(&self) -> Result<Http<C>, ConfigError> {
        super::runner()
            .canned_http(self)
            .build()
            .await?
            .http()
            .await
    }

    fn answer(&self, request: &reqwest::Request) -> http::Response<Vec<u8>> {
        let method = request.method().as_str();
        let body = request
            .body()
            .and_then(reqwest::Body::as_bytes)
            .unwrap_or_default();
        self.requests.lock().push(CannedRequest {
            method: method.into(),
            url: request.url().to_string(),
            body: body.to_vec(),
        });
        let found = self
            .answers
            .iter()
            .find(|answer| answer.endpoint.check(method, request.url()).is_allowed());
        let (status, body) = match found {
            Some(answer) => (answer.status, answer.body.as_str()),
            None => (404, "no canned answer"),
        };
        let mut response = http::Response::new(body.into());
        *response.status_mut() = status
            .try_into()
            .unwrap_or(http::StatusCode::INTERNAL_SERVER_ERROR);
        response
    }
}

impl<For> Builder<For> {
    /// Answers every request of tools and models from a table, so that none reaches the network.
    pub fn canned_http(self, canned: &CannedHttp) -> Self {
        let canned = canned.clone();
        self.canned(Arc::new(move |request| canned.answer(request)))
    }
}
