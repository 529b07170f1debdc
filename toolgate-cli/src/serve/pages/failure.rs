//! Tells a person why a request failed, and hands back what they had written.

use axum::body::{Body, Bytes};
use axum::extract::{FromRequest as _, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use maud::{Markup, html};

use super::sign_in;
use crate::serve::App;
use crate::serve::problem::Problem;
use crate::serve::view::{self, Line, bare};

/// The fields that people type into.
const TYPED: [&str; 3] = ["note", "endpoint", "reason"];

/// Turns a page's failure into the sign-in form, or into words for a person.
pub(in crate::serve) async fn explain(
    State(app): State<App>,
    request: Request,
    next: Next,
) -> Response {
    let is_change = !request.method().is_safe();
    let uri = request.uri().clone();
    let (head, body) = request.into_parts();
    let body = match Bytes::from_request(Request::from_parts(head.clone(), body), &()).await {
        Ok(body) => body,
        Err(rejection) => return rejection.into_response(),
    };
    let response = next
        .run(Request::from_parts(head, Body::from(body.clone())))
        .await;
    let sent: Vec<_> = url::form_urlencoded::parse(&body).into_owned().collect();
    if response.status() != StatusCode::UNAUTHORIZED {
        return as_page(response, &sent);
    }

    // After signing in, a visitor goes back only to a page that can be fetched again.
    let wanted = match uri.path_and_query() {
        Some(wanted) if !is_change || uri.path().starts_with("/approvals/") => wanted.as_str(),
        _ => "/",
    };
    let notice = html! {
        @if is_change && uri.path() != "/logout" {
            (view::problem("what you sent was not recorded, since you were signed out. Sign in, and send it again."))
            (written(&sent))
        }
    };
    sign_in::form_after(&app, response.status(), notice, wanted)
}

pub(in crate::serve) fn wants_page(headers: &HeaderMap) -> bool {
    is_html(headers, header::ACCEPT)
}

fn is_html(headers: &HeaderMap, name: header::HeaderName) -> bool {
    let value = headers.get(name).and_then(|value| value.to_str().ok());
    value.is_some_and(|value| value.contains("text/html"))
}

/// A failure as a page, unless it is one already. Any other response stays as it is.
pub(in crate::serve) fn as_page(response: Response, sent: &[(String, String)]) -> Response {
    let status = response.status();
    if status.as_u16() < 400 || is_html(response.headers(), header::CONTENT_TYPE) {
        return response;
    }
    let (mut head, _) = response.into_parts();
    let detail = match (head.extensions.get::<Problem>(), status) {
        (Some(problem), _) => &problem.detail,
        (None, StatusCode::METHOD_NOT_ALLOWED) => "this address is not a page to open",
        (None, StatusCode::BAD_REQUEST) => {
            "a part of this address does not read; check that it was copied whole"
        }
        (None, _) if status.is_client_error() => {
            "the form is incomplete; reload its page, and send it again"
        }
        (None, _) => "the server cannot answer now; see its log",
    };
    let content =
        html! { (view::problem(detail)) (written(sent)) a.button href="/" { "Go to the inbox" } };
    let page = bare("That did not work", content);
    head.headers.remove(header::CONTENT_TYPE);
    head.headers.remove(header::CONTENT_LENGTH);
    (head, page).into_response()
}

/// What someone typed into a form, for them to copy.
pub(super) fn written(sent: &[(String, String)]) -> Markup {
    let is_typed = |name: &str| TYPED.contains(&name) || name.starts_with("edit.");
    html! {
        @for (name, text) in sent.iter().filter(|(name, text)| is_typed(name) && !text.trim().is_empty()) {
            label { span { "Your " (Line(name)) } textarea readonly rows="3" { "\n" (text) } }
        }
    }
}
