//! MCP in both directions. The tests that need real peers are ignored, and `.ci/services mcp` runs them.

#[cfg(unix)]
mod child;
mod client;
mod conformance;
mod labels;
mod limits;
mod peer;
mod proxy;
mod puppet;
mod real;
mod relay;
mod remote;
mod server;
mod sessions;
mod side_doors;
mod stateless;
mod wire;

use toolgate::mcp::{Client, Server};
use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

use crate::support::{Effects, agent};

const ALLOW_READS: &str = "[[rule]]\nname = 'reads'\nside_effects = []\nverdict = 'allow'\n";
const TOKEN: &str = "a-token-for-these-tests";

async fn runner(policy: &str) -> (Runner, Effects) {
    let effects = Effects::default();
    (
        testing::runner()
            .policy(policy.parse().unwrap())
            .state(effects.clone())
            .build()
            .await
            .unwrap(),
        effects,
    )
}

/// A proxy for one table, which tells its client of a deferred call at once.
async fn proxy(runner: &Runner, name: &str) -> Server {
    let table = runner.policy().mcp_servers().remove(name).unwrap();
    let proxy = Server::proxy(runner, name, table).await.unwrap();
    proxy.approval_wait(std::time::Duration::ZERO)
}

/// The export of the only session's run.
async fn record_of_the_session(runner: &Runner) -> String {
    let run = toolgate::mcp::sessions(runner).await.unwrap()[0].run;
    let mut record = Vec::new();
    runner
        .store()
        .read_run(run)
        .await
        .unwrap()
        .export(&mut record)
        .unwrap();
    String::from_utf8(record).unwrap()
}

/// Has an agent make these calls, one a turn, and returns how the run stopped and what the model was told.
async fn play(runner: &Runner, client: &Client, calls: &[(&str, Value)]) -> (Outcome, Vec<String>) {
    let model = calls
        .iter()
        .fold(ScriptedModel::new(), |model, (tool, args)| {
            model.call(tool, args)
        })
        .say("Done.");
    (
        runner
            .run(&agent(&model, client.tools().unwrap()), "Go.")
            .await
            .unwrap(),
        model.tool_results(),
    )
}

/// The folder that `.ci/services mcp` installs the real peers in.
fn peers() -> std::path::PathBuf {
    std::env::var_os("MCP_PEERS")
        .expect("run this through `.ci/services mcp`")
        .into()
}

/// A plain client, which needs a TLS configuration even where it makes no use of one.
fn http_client() -> reqwest::Client {
    #[allow(deprecated, reason = "it is the provider that is compiled in")]
    let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .build()
        .unwrap()
}
