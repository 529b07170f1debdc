//! Signing in and out.

use std::net::SocketAddr;

use axum::Form;
use axum::extract::{Extension, Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{AppendHeaders, IntoResponse, Redirect, Response};
use maud::{Markup, html};
use serde::Deserialize;
use toolgate::journal::{Bearer, Role, Token};
use toolgate::listen::Peer;
use toolgate::record::Digest;

use crate::serve::App;
use crate::serve::access::is_https;
use crate::serve::access::oidc::{Callback, SingleSignOn};
use crate::serve::problem::Problem;
use crate::serve::view::{self, bare};

#[derive(Deserialize)]
pub(in crate::serve) struct Link {
    code: Option<String>,
}

#[derive(Deserialize)]
pub(in crate::serve) struct Credentials {
    #[serde(default)]
    token: String,
    /// That of a sign-in link, in place of a token.
    code: Option<String>,
    #[serde(default)]
    next: String,
}

#[derive(Deserialize)]
pub(in crate::serve) struct Destination {
    #[serde(default)]
    next: String,
}

/// A chat program fetches a link to preview it, so only the press of a button spends one.
pub(in crate::serve) async fn show(State(app): State<App>, Query(link): Query<Link>) -> Response {
    let Some(code) = link.code else {
        return form(&app, StatusCode::UNAUTHORIZED, None, "/");
    };
    let content = html! {
        p { "This link signs you in once." }
        form method="post" action="/login" { button.primary name="code" value=(code) autofocus { "Sign in" } }
    };
    bare("Sign in", content).into_response()
}

pub(in crate::serve) async fn submit(
    State(app): State<App>,
    Extension(Peer(peer)): Extension<Peer>,
    headers: HeaderMap,
    Form(Credentials { token, code, next }): Form<Credentials>,
) -> Response {
    let token = match code {
        Some(code) => app.access.sessions.redeem(&code),
        None => Some(Token::digest(&token)),
    };
    let Some(token) = token else {
        let problem = "that link has been used, or has lapsed";
        return form(&app, StatusCode::UNAUTHORIZED, Some(problem), "/");
    };
    begin(&app, token, peer, &headers, own_page(&next)).await
}

/// Sends a visitor to the identity provider.
pub(in crate::serve) async fn to_provider(
    State(app): State<App>,
    Query(Destination { next }): Query<Destination>,
) -> Response {
    let next = own_page(&next);
    let begun = async { single_sign_on(&app)?.begin(next).await };
    match begun.await {
        Ok((url, cookie)) => {
            ([(header::SET_COOKIE, cookie)], Redirect::to(url.as_str())).into_response()
        }
        Err(problem) => form(&app, problem.status, Some(&problem.detail), next),
    }
}

/// Takes a visitor back from the identity provider.
pub(in crate::serve) async fn from_provider(
    State(app): State<App>,
    headers: HeaderMap,
    Query(callback): Query<Callback>,
) -> Response {
    let found = single_sign_on(&app)
        .and_then(|provider| Ok((provider, provider.attempt(&callback, &headers)?)));
    let (provider, attempt) = match found {
        Ok(found) => found,
        Err(problem) => return form(&app, problem.status, Some(&problem.detail), "/"),
    };
    let session = async {
        let person = provider.finish(&attempt, callback).await?;
        app.access
            .sessions
            .begin(Bearer::Person(person), provider.is_https())
            .await
    };
    let response = go_on(&app, session.await, own_page(&attempt.next));
    (
        AppendHeaders([(header::SET_COOKIE, attempt.clear_cookie())]),
        response,
    )
        .into_response()
}

fn single_sign_on(app: &App) -> Result<&SingleSignOn, Problem> {
    let missing = || {
        Problem::new(
            StatusCode::NOT_FOUND,
            "this server was started without --oidc-issuer",
        )
    };
    app.access.single_sign_on.as_ref().ok_or_else(missing)
}

/// `next` if it is a page of this server, and else the inbox.
fn own_page(next: &str) -> &str {
    // A browser reads `//host` and `/\host` as another site.
    let is_own = next.starts_with('/')
        && !next.starts_with("//")
        && next.bytes().all(|b| b.is_ascii_graphic() && b != b'\\');
    if is_own { next } else { "/" }
}

async fn begin(
    app: &App,
    token: Digest,
    peer: SocketAddr,
    headers: &HeaderMap,
    next: &str,
) -> Response {
    go_on(app, session_cookie(app, token, peer, headers).await, next)
}

fn go_on(app: &App, session_cookie: Result<String, Problem>, next: &str) -> Response {
    match session_cookie {
        Ok(cookie) => ([(header::SET_COOKIE, cookie)], Redirect::to(next)).into_response(),
        Err(problem) => form(app, problem.status, Some(&problem.detail), next),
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
        .begin(Bearer::Token(token), is_https(headers))
        .await
}

pub(in crate::serve) async fn out(
    State(app): State<App>,
    headers: HeaderMap,
) -> Result<impl IntoResponse, Problem> {
    let cookie = app.access.sessions.end(&headers).await?;
    Ok(([(header::SET_COOKIE, cookie)], Redirect::to("/")))
}

fn form(app: &App, status: StatusCode, problem: Option<&str>, next: &str) -> Response {
    let notice = html! { @if let Some(problem) = problem { (view::problem(problem)) } };
    form_after(app, status, notice, next)
}

/// The sign-in form, below a notice.
pub(super) fn form_after(app: &App, status: StatusCode, notice: Markup, next: &str) -> Response {
    let provider = app.access.single_sign_on.as_ref();
    let content = html! {
        (notice)
        // It is a link, since the content security policy lets no form lead to another site.
        @if let Some(provider) = provider {
            a.button #single-sign-on href=(provider.start_url(next)) { "Continue with single sign-on" }
        }
        form method="post" action="/login" {
            input type="hidden" name="next" value=(next);
            label { "Token" input type="password" name="token" placeholder="tg_…" autocomplete="current-password" required autofocus[provider.is_none()]; }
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
