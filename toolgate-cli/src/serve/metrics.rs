//! `GET /metrics`, in Prometheus's text format.

use std::sync::atomic::{AtomicU64, Ordering};

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use toolgate::Verdict;
use toolgate::record::Timestamp;

use super::App;
use super::access::Visitor;
use super::problem::Problem;
use super::view::VERDICTS;

/// What this process has done.
#[derive(Default)]
pub(super) struct Counters {
    allowed: AtomicU64,
    deferred: AtomicU64,
    denied: AtomicU64,
}

impl Counters {
    pub(super) fn checked(&self, verdict: Verdict) {
        self.checks(verdict).fetch_add(1, Ordering::Relaxed);
    }

    fn checks(&self, verdict: Verdict) -> &AtomicU64 {
        match verdict {
            Verdict::Allow => &self.allowed,
            Verdict::Defer => &self.deferred,
            Verdict::Deny => &self.denied,
        }
    }
}

pub(super) async fn show(
    State(app): State<App>,
    visitor: Visitor,
) -> Result<impl IntoResponse, Problem> {
    let store = app.store_for(&visitor);
    app.catch_up().await;
    let (pending, changed, activity) = tokio::try_join!(
        store.pending(),
        store.changed_tools(),
        store.activity(Timestamp::default())
    )?;
    let waited = pending
        .first()
        .map_or(0, |oldest| store.now().since(oldest.created_at).as_secs());
    let decisions = activity.verdicts();
    let checks = |verdict| app.counters.checks(verdict).load(Ordering::Relaxed);
    let failed_sign_ins = app.access.login_throttle.total_failures();

    let mut metrics = vec![
        single(
            "pending_calls",
            "Calls that wait for a person.",
            pending.len() as u64,
        ),
        single(
            "oldest_pending_seconds",
            "How long the oldest of them has waited.",
            waited,
        ),
        single(
            "changed_tools",
            "MCP tools whose change waits for a person.",
            changed.len() as u64,
        ),
        by_verdict("decisions_total", "Decisions in the store.", |verdict| {
            decisions.of(verdict)
        }),
        single(
            "blocked_requests_total",
            "HTTP requests that never left.",
            activity.blocked_total,
        ),
        single(
            "halts",
            "Halts that are in force.",
            store.halts().await?.len() as u64,
        ),
    ];
    // These are not kept by tenant.
    let of_process = [
        by_verdict(
            "checks_total",
            "Answers that this process gave on /check.",
            checks,
        ),
        single(
            "failed_sign_ins_total",
            "Tokens that this process refused.",
            failed_sign_ins,
        ),
    ];
    if store.tenant().is_none() {
        metrics.extend(of_process);
    }
    Ok((
        [(
            header::CONTENT_TYPE,
            "text/plain; version=0.0.4; charset=utf-8",
        )],
        metrics.concat(),
    ))
}

fn single(name: &str, help: &str, value: u64) -> String {
    format!("{}toolgate_{name} {value}\n", heading(name, help))
}

fn by_verdict(name: &str, help: &str, value: impl Fn(Verdict) -> u64) -> String {
    let mut text = heading(name, help);
    for verdict in VERDICTS {
        text += &format!(
            "toolgate_{name}{{verdict=\"{verdict}\"}} {}\n",
            value(verdict)
        );
    }
    text
}

fn heading(name: &str, help: &str) -> String {
    let kind = if name.ends_with("_total") {
        "counter"
    } else {
        "gauge"
    };
    format!("# HELP toolgate_{name} {help}\n# TYPE toolgate_{name} {kind}\n")
}
