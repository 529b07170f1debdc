//! MCP in both directions. The tests that need real peers are ignored, and `.ci/services mcp` runs them.

#[cfg(unix)]
mod child;
mod client;
mod conformance;
mod labels;
mod limits;
mod peer;
mod proxy;
mod real;
mod server;
mod wire;

use toolgate::mcp::Client;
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
