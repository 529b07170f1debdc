//! `GET /metrics`, in Prometheus's text format.

use std::fmt::Write as _;
use std::sync::atomic::{AtomicU64, Ordering};

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use toolgate::Verdict;
use toolgate::record::Timestamp;

use super::App;
use super::problem::Problem;
use super::view::VERDICTS;

/// What this process has done.
#[derive(Default)]
pub(super) struct Counters {
    checks: [AtomicU64; 3],
}

impl Counters {
    pub(super) fn checked(&self, verdict: Verdict) {
        self.checks[verdict as usize].fetch_add(1, Ordering::Relaxed);
    }
}

pub(super) async fn show(State(app): State<App>) -> Result<impl IntoResponse, Problem> {
    app.catch_up().await;
    let (pending, changed, activity) =
        tokio::try_join!(app.store.pending(), app.store.changed_tools(), app.store.activity(Timestamp::default()))?;
    let waited = pending.first().map_or(0, |oldest| Timestamp::now().since(oldest.created_at).as_secs());
    let decisions = activity.verdicts();
    let checks = VERDICTS.map(|verdict| app.counters.checks[verdict as usize].load(Ordering::Relaxed));

    let mut text = String::new();
    let metrics: [(&str, &str, &[u64]); 7] = [
        ("pending_calls", "Calls that wait for a person.", &[pending.len() as u64]),
        ("oldest_pending_seconds", "How long the oldest of them has waited.", &[waited]),
        ("changed_tools", "MCP tools whose change waits for a person.", &[changed.len() as u64]),
        ("decisions_total", "Decisions in the store.", &VERDICTS.map(|verdict| decisions.of(verdict))),
        ("blocked_requests_total", "HTTP requests that never left.", &[activity.blocked_total]),
        ("checks_total", "Answers that this process gave on /check.", &checks),
        ("failed_sign_ins_total", "Tokens that this process refused.", &[app.access.strikes.total()]),
    ];
    for (name, help, values) in metrics {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        _ = writeln!(text, "# HELP toolgate_{name} {help}\n# TYPE toolgate_{name} {kind}");
        for (value, verdict) in values.iter().zip(VERDICTS) {
            let label = if values.len() == 1 { String::new() } else { format!("{{verdict=\"{verdict}\"}}") };
            _ = writeln!(text, "toolgate_{name}{label} {value}");
        }
    }
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}
