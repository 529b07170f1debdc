//! Signing in and out, and the pages that say why a request failed.

use std::net::SocketAddr;

use axum::Form;
use axum::extract::{Extension, Query, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{AppendHeaders, IntoResponse, Redirect, Response};
use maud::html;
use serde::Deserialize;
use toolgate::journal::{Bearer, Role, Token};
use toolgate::listen::Peer;
use toolgate::record::Digest;

use crate::serve::App;
use crate::serve::access::is_https;
use crate::serve::access::oidc::{Callback, SingleSignOn};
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

#[derive(Deserialize)]
pub(in crate::serve) struct Destination {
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
        return form(&app, StatusCode::UNAUTHORIZED, None, "/");
    };
    match app.access.sessions.redeem(&code) {
        Some(token) => begin(&app, token, peer, &headers, "/").await,
        None => form(
            &app,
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
    begin(&app, Token::digest(&token), peer, &headers, own_page(&next)).await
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

/// Turns a page's [`Problem`] into the sign-in form, or into words for a person.
pub(in crate::serve) async fn explain_problems(
    State(app): State<App>,
    request: Request,
    next: Next,
) -> Response {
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
            &app,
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

fn form(app: &App, status: StatusCode, problem: Option<&str>, next: &str) -> Response {
    let provider = app.access.single_sign_on.as_ref();
    let content = html! {
        @if let Some(problem) = problem { p.notice.bad.sentence role="alert" { (Line(problem)) } }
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
