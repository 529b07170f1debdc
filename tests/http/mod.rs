//! `Http<C>` against real servers on loopback: the index, redirects, bodies, the record and secrets.

mod credentials;
mod index;
mod outcomes;
mod paths;
mod record;
mod redaction;
mod requests;
mod secrets;
mod webhooks;

use axum::http::StatusCode;
use axum::response::IntoResponse;
use toolgate::http::ClientConfig;
use toolgate::prelude::*;
use toolgate::record::{Event, Intercept};
use toolgate::testing;

use crate::support::Server;

#[trusted_http]
pub(crate) struct Api;

/// The entry for everything on a server.
pub(crate) fn all_of(server: &Server) -> String {
    format!("{}/{{*rest}}", server.url)
}

/// A runner, and a client of it with these settings.
async fn client(settings: impl FnOnce(ClientConfig) -> ClientConfig) -> (Runner, Http<Api>) {
    let runner = testing::runner()
        .client::<Api>(settings)
        .build()
        .await
        .unwrap();
    let http = runner.http().await.unwrap();
    (runner, http)
}

/// All of the server counts as a query, so that the reads in these tests may post to it.
async fn client_for(server: &Server) -> (Runner, Http<Api>) {
    client(|config| config.base_url(&server.url).queries([all_of(server)])).await
}

async fn intercepts(runner: &Runner, run: RunId) -> Vec<Intercept> {
    runner.flush().await.unwrap();
    let record = runner.store().read_run(run).await.unwrap();
    let exchange = |event: &Event| {
        if let Event::Exchanged(intercept) = event {
            Some((**intercept).clone())
        } else {
            None
        }
    };
    record
        .entries()
        .iter()
        .filter_map(|entry| exchange(&entry.event))
        .collect()
}

/// Every event of a run, as JSON.
async fn journal(runner: &Runner, run: RunId) -> String {
    runner.flush().await.unwrap();
    let record = runner.store().read_run(run).await.unwrap();
    record
        .entries()
        .iter()
        .map(|entry| serde_json::to_string(&entry.event).unwrap())
        .collect()
}

fn redirect(status: u16, to: &str) -> axum::response::Response {
    (StatusCode::from_u16(status).unwrap(), [("location", to)]).into_response()
}

/// Fetch a URL.
#[function_tool(side_effects = [])]
pub(crate) async fn fetch(#[inject] http: Http<Api>, url: String) -> Result<Value, HttpError> {
    let text = http.get(url).send().await?.text().await?;
    Ok(serde_json::from_str(&text).unwrap_or(text.into()))
}
