//! The client that a tool is given.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use reqwest::Method;
use url::Url;

use super::path::Target;
use super::{Client, HttpError, RequestBuilder, Scope};
use crate::record::RunId;

/// An HTTP client with reqwest's feel, whose requests pass the endpoint index and go on record.
///
/// A tool gets one through `#[inject]`, and it stops working when that call ends. Clones share that fate.
///
/// ```
/// use toolgate::prelude::*;
///
/// #[trusted_http(base_url = "https://api.github.com", endpoints = ["GET https://api.github.com/users/{name}"])]
/// struct GitHub;
///
/// /// Look up a GitHub user.
/// #[function_tool(side_effects = [])]
/// async fn user(#[inject] http: Http<GitHub>, name: String) -> Result<Value, HttpError> {
///     http.get("/users/{name}").path_param("name", name).send().await?.error_for_status()?.json().await
/// }
/// ```
pub struct Http<C> {
    scope: Arc<Scope>,
    client: Arc<Client>,
    run: RunId,
    name: PhantomData<fn() -> C>,
}

macro_rules! methods {
    ($($name:ident: $method:ident),*) => {$(
        #[doc = concat!("Starts a `", stringify!($method), "` request.")]
        pub fn $name(&self, url: impl AsRef<str>) -> RequestBuilder {
            self.request(Method::$method, url)
        }
    )*};
}

impl<C> Http<C> {
    pub(crate) fn new(scope: Arc<Scope>, client: Arc<Client>, run: RunId) -> Self {
        Self { scope, client, run, name: PhantomData }
    }

    methods!(get: GET, head: HEAD, post: POST, put: PUT, patch: PATCH, delete: DELETE, options: OPTIONS);

    /// Starts a request. A URL without a scheme goes after the client's `base_url`.
    ///
    /// Put values into the path with [`RequestBuilder::path_param`], not with `format!`.
    pub fn request(&self, method: Method, url: impl AsRef<str>) -> RequestBuilder {
        let target = Target::new(url.as_ref());
        let url = target.parse(self.client.base_url.as_ref());
        self.request_to(method, url).written_as(target)
    }

    pub(crate) fn request_to(&self, method: Method, url: Result<Url, HttpError>) -> RequestBuilder {
        RequestBuilder::new(self.scope.clone(), self.client.clone(), url.map(|url| reqwest::Request::new(method, url)))
    }

    /// The run whose journal its requests go to.
    pub fn run_id(&self) -> RunId {
        self.run
    }

    pub(crate) fn secrets(&self) -> &crate::record::Secrets {
        &self.scope.secrets
    }
}

impl<C> Clone for Http<C> {
    fn clone(&self) -> Self {
        Self::new(self.scope.clone(), self.client.clone(), self.run)
    }
}

impl<C> fmt::Debug for Http<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Http<{}>", std::any::type_name::<C>())
    }
}
