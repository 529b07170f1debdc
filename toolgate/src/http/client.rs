//! The client that a tool is given.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use ::http::Method;
use url::Url;

use super::path::Target;
use super::{Client, HttpError, RequestBuilder, Scope};
use crate::record::RunId;

/// An HTTP client whose requests are checked against the endpoint index, and recorded.
///
/// Declare a client with [`#[trusted_http]`](macro@crate::trusted_http), and take it in a tool as
/// `#[inject] http: Http<Name>`. Requests are built as with reqwest. The client and its clones stop working when the
/// tool's call ends.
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
///
/// # What happens to a request
///
/// 1. Its URL must match an endpoint that the client declares and an active entry of the index, and no revoked one.
///    No name is looked up before that. Each redirect is checked in the same way.
///    A tool with no side effects may send only `GET`, `HEAD` and `OPTIONS`, but to the client's `queries`. A tool that
///    lists `endpoints` of its own may reach only those.
/// 2. The client's credential is added, if the request goes to the origin that the credential is for.
/// 3. The request and its response go into the run's journal, without their secrets. So does a blocked request.
///
/// To test a tool without a network, use [`CannedHttp`](crate::testing::CannedHttp).
///
/// # Errors
///
/// Building a request never fails. A mistake shows in [`RequestBuilder::send`], which returns an [`HttpError`]:
///
/// - [`Blocked`](HttpError::Blocked) if the index refuses the request or it is not safe to send. It names the fix.
/// - [`Invalid`](HttpError::Invalid) if the URL, a header or the body cannot be used.
/// - [`Store`](HttpError::Store) if the request cannot be checked or recorded, so it is not sent.
/// - [`Connection`](HttpError::Connection), [`Timeout`](HttpError::Timeout), [`Redirect`](HttpError::Redirect) or
///   [`TooLarge`](HttpError::TooLarge) if no whole answer can be had. The server may have acted on the request.
/// - [`CallEnded`](HttpError::CallEnded) if the tool has already returned.
///
/// A 4xx or 5xx status is an error only after [`error_for_status`](super::Response::error_for_status).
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
        Self {
            scope,
            client,
            run,
            name: PhantomData,
        }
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
        RequestBuilder::new(
            self.scope.clone(),
            self.client.clone(),
            url.map(|url| reqwest::Request::new(method, url)),
        )
    }

    /// The run whose journal its requests go to.
    pub fn run_id(&self) -> RunId {
        self.run
    }

    /// Whether the client sends this header by itself.
    #[cfg(feature = "openapi")]
    pub(crate) fn sets_header(&self, name: &str) -> bool {
        self.client.headers.contains_key(name)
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
