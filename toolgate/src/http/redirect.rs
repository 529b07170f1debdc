//! Works out the next hop of a redirect, and what may go with it.

use std::borrow::Cow;

use ::http::header::{
    ACCEPT, ACCEPT_LANGUAGE, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, LOCATION,
    RANGE, USER_AGENT,
};
use bytes::Bytes;
use reqwest::{Method, Request, Response};

use super::redact::{BodyKind, Redactor};

/// The request that `response` redirects to, if it does. `body` is dropped if the method changes.
pub(super) fn follow(
    response: &Response,
    mut method: Method,
    mut headers: HeaderMap,
    body: &mut Option<Bytes>,
    redactor: &Redactor<'_>,
) -> Result<Option<Request>, &'static str> {
    let status = response.status().as_u16();
    if !matches!(status, 301..=303 | 307 | 308) {
        return Ok(None);
    }
    let Some(location) = response.headers().get(LOCATION) else {
        return Ok(None);
    };
    let from = response.url();
    let mut to = from
        .join(&String::from_utf8_lossy(location.as_bytes()))
        .map_err(|_| "its Location is not a URL")?;

    let becomes_get = match status {
        301 | 302 => method == Method::POST,
        303 => method != Method::HEAD,
        _ => false,
    };
    if becomes_get {
        method = Method::GET;
        *body = None;
        for name in [CONTENT_TYPE, CONTENT_LENGTH, CONTENT_ENCODING] {
            headers.remove(name);
        }
    }
    if to.origin() != from.origin() {
        if let Some(body) = body
            && let Cow::Owned(_redacted) = redactor.body(body, BodyKind::of(&headers))
        {
            return Err("it would take a body that holds a credential to another origin");
        }
        // Any other header may be a credential under a name of its own.
        let mut harmless = HeaderMap::new();
        for name in [
            ACCEPT,
            ACCEPT_LANGUAGE,
            CONTENT_TYPE,
            CONTENT_ENCODING,
            RANGE,
            USER_AGENT,
        ] {
            if let Some(value) = headers.remove(&name) {
                harmless.insert(name, value);
            }
        }
        headers = harmless;

        // Servers copy the query into the Location. What is new there, such as a signature, is for the new origin.
        let sent: Vec<_> = from
            .query_pairs()
            .filter(|(name, _)| redactor.is_secret_field(name))
            .map(|(_, value)| value)
            .collect();
        let is_ours = |pair: &str| {
            url::form_urlencoded::parse(pair.as_bytes()).any(|(_, value)| sent.contains(&value))
                || redactor.finds_value_in(pair.as_bytes())
        };
        let query = to.query().map(|query| {
            query
                .split('&')
                .filter(|pair| !is_ours(pair))
                .collect::<Vec<_>>()
                .join("&")
        });
        to.set_query(query.as_deref().filter(|query| !query.is_empty()));
        if redactor.finds_value_in(to.path().as_bytes()) {
            return Err("it would take a credential in its path to another origin");
        }
    }
    let mut next = Request::new(method, to);
    *next.headers_mut() = headers;
    Ok(Some(next))
}
