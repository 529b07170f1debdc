//! `toolgate mcp proxy`. Standard output belongs to the protocol, so nothing else is printed there.

use std::pin::pin;
use std::time::Duration;

use anyhow::ensure;
use toolgate::GuardBuilder;
use toolgate::mcp::Server;

use super::target::{Chosen, Target};
use crate::place::Place;

#[derive(clap::Args)]
pub(crate) struct Proxy {
    /// How long a deferred call waits for a person before the client is told to repeat it [default: 45s]
    #[arg(long, value_name = "SPAN", value_parser = humantime::parse_duration)]
    wait: Option<Duration>,
    /// Whom the calls are made for
    #[arg(long, value_name = "ID")]
    actor: Option<String>,
    #[command(flatten)]
    target: Target,
}

impl Proxy {
    pub(super) async fn run(self, place: &Place) -> anyhow::Result<()> {
        let policy = self.target.load_policy()?;
        let guard = GuardBuilder::from_env_with(policy)?
            .store(place.open_or_create().await?)
            .build()
            .await?;
        let Chosen {
            name,
            server,
            left_out,
            ..
        } = self.target.choose(guard.policy())?;
        // Such a variable may be what keeps the server read-only.
        ensure!(
            left_out.is_empty(),
            "[mcp.{name}] sets {} for this command, and was not named; check the table, and give --server {name} in \
             place of the command",
            left_out.join(", ")
        );
        let proxy = Server::proxy(&guard, &name, server).await?;
        let proxy = self.wait.into_iter().fold(proxy, Server::approval_wait);
        let proxy = self.actor.into_iter().fold(proxy, Server::actor);

        let mut serving = pin!(proxy.stdio());
        tokio::select! {
            biased;
            () = crate::signal::stop_requested()? => {}
            served = &mut serving => return Ok(served?),
        }
        let (stopped, served) = tokio::join!(guard.shutdown(), serving);
        stopped?;
        served?;
        guard.flush().await?;
        // All is written. The runtime would now wait for a read of standard input that never ends.
        std::process::exit(0)
    }
}
