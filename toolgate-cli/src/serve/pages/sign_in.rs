//! Signing in and out, and the pages that say why a request failed.

use std::net::SocketAddr;

use axum::Form;
use axum::extract::{Extension, Query, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use maud::html;
use serde::Deserialize;
use toolgate::journal::{Role, Token};
use toolgate::listen::Peer;
use toolgate::record::Digest;

use crate::serve::App;
use crate::serve::problem::Problem;
use crate::serve::view::{Line, bare};

#[derive(Deserialize)]
pub(in crate::serve) struct Link {
    code: Option<String>,
}

#[derive(Deserialize)]
pub(in crate::serve) struct Credentials {
    token: String,
    #[serde(default)]
    next: String,
}

pub(in crate::serve) async fn by_link(
    State(app): State<App>,
    Extension(Peer(peer)): Extension<Peer>,
    headers: HeaderMap,
    Query(link): Query<Link>,
) -> Response {
    let Some(code) = link.code else {
        return form(StatusCode::UNAUTHORIZED, None, "/");
    };
    match app.access.sessions.redeem(&code) {
        Some(token) => begin(&app, token, peer, &headers, "/").await,
        None => form(
            StatusCode::UNAUTHORIZED,
            Some("that link has been used, or has lapsed"),
            "/",
        ),
    }
}

pub(in crate::serve) async fn by_token(
    State(app): State<App>,
    Extension(Peer(peer)): Extension<Peer>,
    headers: HeaderMap,
    Form(Credentials { token, next }): Form<Credentials>,
) -> Response {
    // A browser reads `//host` and `/\host` as another site.
    let is_local = next.starts_with('/')
        && !next.starts_with("//")
        && next.bytes().all(|b| b.is_ascii_graphic() && b != b'\\');
    begin(
        &app,
        Token::digest(&token),
        peer,
        &headers,
        if is_local { &next } else { "/" },
    )
    .await
}

async fn begin(
    app: &App,
    token: Digest,
    peer: SocketAddr,
    headers: &HeaderMap,
    next: &str,
) -> Response {
    match session_cookie(app, token, peer, headers).await {
        Ok(cookie) => ([(header::SET_COOKIE, cookie)], Redirect::to(next)).into_response(),
        Err(problem) => form(problem.status, Some(&problem.detail), next),
    }
}

async fn session_cookie(
    app: &App,
    token: Digest,
    peer: SocketAddr,
    headers: &HeaderMap,
) -> Result<String, Problem> {
    let found = app.access.look_up(token, peer.ip()).await?;
    if !found.role.includes(Role::Viewer) {
        return Err(Problem::new(
            StatusCode::FORBIDDEN,
            "that token is only for /check",
        ));
    }
    app.access
        .sessions
        .begin(token, headers)
        .map_err(|error| Problem::new(StatusCode::SERVICE_UNAVAILABLE, error))
}

pub(in crate::serve) async fn out(State(app): State<App>, headers: HeaderMap) -> impl IntoResponse {
    (
        [(header::SET_COOKIE, app.access.sessions.end(&headers))],
        Redirect::to("/"),
    )
}

/// Turns a page's [`Problem`] into the sign-in form, or into words for a person.
pub(in crate::serve) async fn explain_problems(request: Request, next: Next) -> Response {
    // After signing in, a visitor goes back only to a page that can be fetched again.
    let wanted = if request.method().is_safe() {
        request.uri().path_and_query().cloned()
    } else {
        None
    };
    let mut response = next.run(request).await;
    match response.extensions_mut().remove() {
        None => response,
        Some(Problem {
            status: status @ StatusCode::UNAUTHORIZED,
            ..
        }) => form(
            status,
            None,
            wanted.as_ref().map_or("/", |wanted| wanted.as_str()),
        ),
        Some(Problem { status, detail }) => {
            let content = html! { p.sentence role="alert" { (Line(&detail)) } a.button href="/" { "Go to the inbox" } };
            (status, bare("That did not work", content)).into_response()
        }
    }
}

fn form(status: StatusCode, problem: Option<&str>, next: &str) -> Response {
    let content = html! {
        @if let Some(problem) = problem { p.notice.bad.sentence role="alert" { (Line(problem)) } }
        form method="post" action="/login" {
            input type="hidden" name="next" value=(next);
            label { "Token" input type="password" name="token" placeholder="tg_…" autocomplete="current-password" required autofocus; }
            button.primary { "Sign in" }
        }
        p.muted { "No token yet? Where the store is, run" br; code { "toolgate tokens add NAME --role approver" } }
    };
    (
        status,
        [(header::WWW_AUTHENTICATE, "Bearer")],
        bare("Sign in", content),
    )
        .into_response()
}
