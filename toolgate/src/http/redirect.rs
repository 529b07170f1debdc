//! Works out the next hop of a redirect, and what may go with it.

use std::borrow::Cow;

use bytes::Bytes;
use reqwest::header::{
    ACCEPT, ACCEPT_LANGUAGE, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, LOCATION, RANGE, USER_AGENT,
};
use reqwest::{Method, Request, Response};

use super::exchange::is_form;
use super::redact::Redactor;

/// The request that `response` redirects to, if it does. `body` is dropped if the method changes.
pub(super) fn follow(
    response: &Response,
    mut method: Method,
    mut headers: HeaderMap,
    body: &mut Option<Bytes>,
    redactor: &Redactor<'_>,
) -> Result<Option<Request>, &'static str> {
    let status = response.status().as_u16();
    let (301..=303 | 307 | 308, Some(location)) = (status, response.headers().get(LOCATION)) else { return Ok(None) };
    let from = response.url();
    let mut to = from.join(&String::from_utf8_lossy(location.as_bytes())).map_err(|_| "its Location is not a URL")?;

    if status == 303 && method != Method::HEAD || matches!(status, 301 | 302) && method == Method::POST {
        (method, *body) = (Method::GET, None);
        [CONTENT_TYPE, CONTENT_LENGTH, CONTENT_ENCODING].iter().for_each(|name| drop(headers.remove(name)));
    }
    if to.origin() != from.origin() {
        if body.as_ref().is_some_and(|body| matches!(redactor.body(body, is_form(&headers)), Cow::Owned(_))) {
            return Err("it would take a body that holds a credential to another origin");
        }
        // Any other header may be a credential under a name of its own.
        let harmless = [ACCEPT, ACCEPT_LANGUAGE, CONTENT_TYPE, CONTENT_ENCODING, RANGE, USER_AGENT];
        headers = harmless.into_iter().filter_map(|name| Some((name.clone(), headers.remove(name)?))).collect();

        // Servers copy the query into the Location. What is new there, such as a signature, is for the new origin.
        let sent: Vec<_> =
            from.query_pairs().filter(|(name, _)| redactor.is_secret_field(name)).map(|(_, value)| value).collect();
        let is_ours = |pair: &str| {
            url::form_urlencoded::parse(pair.as_bytes()).any(|(_, value)| sent.contains(&value))
                || redactor.finds_value_in(pair.as_bytes())
        };
        let query =
            to.query().map(|query| query.split('&').filter(|pair| !is_ours(pair)).collect::<Vec<_>>().join("&"));
        to.set_query(query.as_deref().filter(|query| !query.is_empty()));
        if redactor.finds_value_in(to.path().as_bytes()) {
            return Err("it would take a credential in its path to another origin");
        }
    }
    let mut next = Request::new(method, to);
    *next.headers_mut() = headers;
    Ok(Some(next))
}
