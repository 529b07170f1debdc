//! `toolgate mcp login` and `logout`.

use std::io::IsTerminal as _;
use std::process::{Command, Stdio};

use anyhow::ensure;
use serde_json::json;
use toolgate::Store;
use toolgate::http::Url;
use toolgate::mcp::{self, McpServer};

use super::PolicyFile;
use super::target::table_named;
use crate::output::{self, Output};
use crate::place::Place;

#[derive(clap::Args)]
pub(crate) struct Remote {
    /// The server of the policy's [mcp.NAME] table
    name: String,
    #[command(flatten)]
    policy: PolicyFile,
}

impl Remote {
    async fn open(&self, place: &Place) -> anyhow::Result<(Store, McpServer)> {
        let policy = self.policy.load()?;
        let server = table_named(&policy, &self.name)?;
        let store = place
            .beside(self.policy.named())
            .split_tenant()
            .0
            .open_or_create()
            .await?;
        ensure!(
            policy.waits_to_replace(&store).await?.is_none(),
            "a tool may have edited [mcp.{}]; read the edit with `toolgate policy check`, and accept or undo it first",
            self.name
        );
        Ok((store, server))
    }

    pub(super) async fn login(self, place: &Place, output: Output) -> anyhow::Result<()> {
        let (store, server) = self.open(place).await?;
        let name = &self.name;
        mcp::login(&store, name, &server, |page| {
            output::note(format_args!(
                "To sign in to {name}, open this in a browser on this machine:\n{page}"
            ));
            open_browser(page);
        })
        .await?;
        output.show(&json!({"server": name, "signed_in": true}), || {
            [format!("Signed in to {name}.")]
        })
    }

    pub(super) async fn logout(self, place: &Place, output: Output) -> anyhow::Result<()> {
        let (store, server) = self.open(place).await?;
        let name = &self.name;
        let had_login = mcp::logout(&store, name, &server).await?;
        output.show(&json!({"server": name, "signed_in": false}), || {
            [if had_login {
                format!("Forgot the login for {name}. A proxy that is running keeps its token until that lapses.")
            } else {
                format!("There was no login for {name}.")
            }]
        })
    }
}

/// Only for a person at a terminal. They have the address too, so a failure does not matter.
fn open_browser(page: &Url) {
    if !std::io::stderr().is_terminal() {
        return;
    }
    let opener = match std::env::consts::OS {
        "macos" => "open",
        "windows" => "explorer",
        _ => "xdg-open",
    };
    let mut command = Command::new(opener);
    command
        .arg(page.as_str())
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    if let Ok(mut child) = command.spawn() {
        std::thread::spawn(move || child.wait());
    }
}
