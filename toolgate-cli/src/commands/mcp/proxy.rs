//! `toolgate mcp proxy`. Standard output belongs to the protocol, so nothing else is printed there.

use std::net::{Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::time::Duration;

use anyhow::ensure;
use toolgate::journal::Role;
use toolgate::mcp::{McpServer, Server};
use toolgate::{Guard, GuardBuilder, Policy};

use super::target::{Chosen, Target};
use super::variables;
use crate::output;
use crate::place::Place;

#[derive(clap::Args)]
pub(crate) struct Proxy {
    /// How long a deferred call waits for a person before the client is told to repeat it [default: 45s for a client
    /// that asks for progress, else 3s]
    #[arg(long, value_name = "SPAN", value_parser = humantime::parse_duration)]
    wait: Option<Duration>,
    /// Whom the calls are made for
    #[arg(long, value_name = "ID")]
    actor: Option<String>,
    /// The session that holds the calls' taint, totals and approvals [default: one for the store and actor, which ends
    /// after 30 idle minutes]
    #[arg(long, value_name = "KEY")]
    session: Option<String>,
    /// Serve streamable HTTP on this port of 127.0.0.1, to clients that have a token with the role `check`
    #[arg(long, value_name = "PORT", value_parser = port)]
    listen: Option<u16>,
    #[command(flatten)]
    target: Target,
}

/// A port, alone or after this machine's own address.
fn port(text: &str) -> Result<u16, &'static str> {
    let address = text
        .replace("localhost", "127.0.0.1")
        .parse::<SocketAddr>()
        .ok();
    let own = address.filter(|address| address.ip() == Ipv4Addr::LOCALHOST);
    let port = own
        .map(|address| address.port())
        .or_else(|| text.parse().ok());
    port.ok_or("the proxy listens only on 127.0.0.1; give a port such as 8931")
}

impl Proxy {
    pub(super) async fn run(self, place: &Place) -> anyhow::Result<()> {
        let (place, tenant) = self.target.place(place).split_tenant();
        let policy = self.target.load_policy()?;
        let guard = GuardBuilder::from_env_with(policy)?
            .store(place.open_or_create().await?)
            .build()
            .await?;
        let mut proxy = Server::gateway(&guard, servers(self.target, guard.policy())?).await?;
        if let Some(wait) = self.wait {
            proxy = proxy.approval_wait(wait);
        }
        if let Some(actor) = self.actor {
            proxy = proxy.actor(actor);
        }
        if let Some(key) = self.session {
            proxy = proxy.session(key);
        }
        if let Some(tenant) = tenant {
            proxy = proxy.tenant(tenant);
        }

        let stop_requested = crate::signal::stop_requested()?;
        let mut serving = pin!(serve(proxy, self.listen, &guard));
        let served = tokio::select! {
            biased;
            () = stop_requested => {
                let (stopped, served) = tokio::join!(guard.shutdown(), serving);
                stopped.map_err(anyhow::Error::from).and(served)
            }
            served = &mut serving => served,
        };
        let flushed = guard.flush().await;
        // All is written. The runtime may now wait for a read of standard input that never ends.
        if let Err(error) = served.and(flushed.map_err(Into::into)) {
            output::failure(&error);
            std::process::exit(1)
        }
        std::process::exit(0)
    }
}

fn servers(target: Target, policy: &Policy) -> anyhow::Result<Vec<(String, McpServer)>> {
    let is_wrapped = target.is_command();
    let servers = match target.choose(policy)? {
        None => Vec::from_iter(policy.mcp_servers()),
        Some(Chosen {
            name,
            server,
            left_out,
            ..
        }) => {
            // Such a variable may be what keeps the server read-only.
            ensure!(
                left_out.is_empty(),
                "[mcp.{name}] sets {} for this command, and was not named; check the table, and give --server {name} in \
                 place of the command",
                left_out.join(", ")
            );
            vec![(name, server)]
        }
    };
    variables::warn_of_withheld(servers.iter().map(|(_, server)| server), is_wrapped);
    Ok(servers)
}

async fn serve(proxy: Server, port: Option<u16>, guard: &Guard) -> anyhow::Result<()> {
    let Some(port) = port else {
        return Ok(proxy.stdio().await?);
    };
    let listener = proxy.listen_with_store_tokens(port).await?;
    output::note(format_args!("Listening on {}", listener.url()));
    let tokens = guard.store().tokens().await?;
    if !tokens
        .iter()
        .any(|token| token.revoked_at.is_none() && token.role.includes(Role::Check))
    {
        output::note(
            "No client can connect yet. Make a token for each with `toolgate tokens add NAME --role check`.",
        );
    }
    Ok(listener.serve().await?)
}
