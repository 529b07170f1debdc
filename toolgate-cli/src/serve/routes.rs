//! Every route, and the role that it needs.

use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Extension, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use toolgate::journal::Role;
use toolgate::listen::Peer;

use super::access::oidc;
use super::pages::{
    changed_tools, endpoints, failure, halts, inbox, overview, question, run, runs, sign_in, tools,
};
use super::problem::Problem;
use super::{App, api, budget, check, metrics, session_api, view};

/// A form or an answer: room for the longest note, percent-encoded.
const MAX_BODY: usize = 64 << 10;
/// The cap that Stage0's clients keep to.
const MAX_CHECK: usize = 1_000_000;
/// A user's input or a tool's output.
const MAX_SESSION_BODY: usize = 32 << 20;
const SESSIONS: &str = "/api/sessions/";
/// Stage0's clients ask for the second when their base URL ends in a slash.
const CHECK_PATHS: [&str; 2] = ["/check", "//check"];
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) fn all(app: App) -> Router {
    let program = |role: Role, route: MethodRouter<App>| {
        route.route_layer(from_fn_with_state((app.clone(), role), admit))
    };
    let page = |role, route| {
        program(role, route).route_layer(from_fn_with_state(app.clone(), failure::explain))
    };
    let budgeted = |route: MethodRouter<App>| {
        route.route_layer(from_fn_with_state(app.clone(), budget::within))
    };
    let view = |route| page(Role::Viewer, budgeted(route));
    let check = program(Role::Check, post(check::judge)).layer(DefaultBodyLimit::max(MAX_CHECK));
    let session =
        |route| program(Role::Check, route).layer(DefaultBodyLimit::max(MAX_SESSION_BODY));
    Router::new()
        .route("/healthz", get(health))
        .route("/login", get(sign_in::show).post(sign_in::submit))
        .route(oidc::START, get(sign_in::to_provider))
        .route(oidc::CALLBACK, get(sign_in::from_provider))
        .route("/logout", page(Role::Viewer, post(sign_in::out)))
        .route("/", view(get(inbox::show)))
        .route("/approvals/{id}", view(get(question::show)))
        .route(
            "/approvals/{id}",
            page(Role::Approver, budgeted(post(question::answer))),
        )
        .route("/runs", view(get(runs::show)))
        .route("/runs/{id}", view(get(run::show)))
        .route("/overview", view(get(overview::show)))
        .route("/endpoints", view(get(endpoints::show)))
        .route("/endpoints/add", page(Role::Admin, post(endpoints::add)))
        .route(
            "/endpoints/revoke",
            page(
                Role::Admin,
                get(endpoints::confirm_revoke).post(endpoints::revoke),
            ),
        )
        .route(
            "/endpoints/remove",
            page(
                Role::Admin,
                get(endpoints::confirm_remove).post(endpoints::remove),
            ),
        )
        .route("/tools", view(get(tools::show)))
        .route("/tools/pin", view(get(changed_tools::show_pin)))
        .route(
            "/tools/accept",
            page(Role::Approver, post(changed_tools::accept)),
        )
        .route("/halt", view(get(halts::show)))
        .route("/halt", page(Role::Admin, post(halts::halt)))
        .route("/halt/lift", page(Role::Admin, post(halts::lift)))
        .route(
            "/api/approvals",
            program(Role::Viewer, budgeted(get(api::pending))),
        )
        .route(
            "/api/approvals/{id}",
            program(Role::Viewer, budgeted(get(api::approval))),
        )
        .route(
            "/api/approvals/{id}",
            program(Role::Approver, post(api::answer)),
        )
        .route(
            "/api/sessions/{key}/input",
            session(post(session_api::input)),
        )
        .route(
            "/api/sessions/{key}/calls",
            session(post(session_api::call)),
        )
        .route(
            "/api/sessions/{key}/calls/{call}/result",
            session(post(session_api::result)),
        )
        .route("/metrics", program(Role::Viewer, get(metrics::show)))
        .route(CHECK_PATHS[0], check.clone())
        .route(CHECK_PATHS[1], check)
        .fallback(Problem::new(
            StatusCode::NOT_FOUND,
            "there is nothing at this address; start at /",
        ))
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .layer(from_fn_with_state(app.clone(), screen))
        .with_state(app)
}

/// Anyone may ask, so it sends no query of its own and does not say where the store is.
async fn health(State(app): State<App>) -> (StatusCode, &'static str) {
    if app.store.check_present().is_ok() && app.store_answers.load(Ordering::Relaxed) {
        (StatusCode::OK, "ok\n")
    } else {
        (
            StatusCode::SERVICE_UNAVAILABLE,
            "the store is gone or does not answer; see the server's log\n",
        )
    }
}

/// Lets a request through if its sender has the role, and says who that is.
async fn admit(
    State((app, needed)): State<(App, Role)>,
    Extension(Peer(peer)): Extension<Peer>,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let visitor = app
        .access
        .identify(request.method(), request.headers(), peer.ip(), needed)
        .await?;
    if !visitor.role.includes(needed) {
        let detail = format!(
            "this needs the role `{needed}`, and {} has `{}`",
            visitor.name, visitor.role
        );
        return Err(Problem::new(StatusCode::FORBIDDEN, detail));
    }
    request.extensions_mut().insert(visitor);
    Ok(next.run(request).await)
}

/// Answers in time, even if the body never comes, and names the limit that a request is past.
async fn within_limits(request: Request, next: Next) -> Result<Response, Problem> {
    let most = match request.uri().path() {
        path if CHECK_PATHS.contains(&path) => MAX_CHECK,
        path if path.starts_with(SESSIONS) => MAX_SESSION_BODY,
        _ => MAX_BODY,
    };
    match tokio::time::timeout(REQUEST_TIMEOUT, next.run(request)).await {
        Ok(response) if response.status() == StatusCode::PAYLOAD_TOO_LARGE => Err(Problem::new(
            response.status(),
            format_args!("the body is larger than the limit of {most} bytes"),
        )),
        Ok(response) => Ok(response),
        Err(_) => Err(Problem::new(
            StatusCode::REQUEST_TIMEOUT,
            "the request took more than 30 seconds",
        )),
    }
}

/// Refuses what another site has made a browser send, and tells browsers to trust nothing in the answer.
async fn screen(State(app): State<App>, request: Request, next: Next) -> Response {
    let is_from_browser = failure::wants_page(request.headers());
    let mut response = match app.access.check_source(request.method(), request.headers()) {
        Ok(()) => within_limits(request, next).await.into_response(),
        Err(problem) => problem.into_response(),
    };
    if is_from_browser {
        response = failure::as_page(response, &[]);
    }
    let headers = response.headers_mut();
    headers.insert(
        header::CONTENT_SECURITY_POLICY,
        view::CONTENT_POLICY.clone(),
    );
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(
        header::X_CONTENT_TYPE_OPTIONS,
        HeaderValue::from_static("nosniff"),
    );
    // `no-referrer` would also blank the `Origin` of our own forms.
    headers.insert(
        header::REFERRER_POLICY,
        HeaderValue::from_static("same-origin"),
    );
    response
}
