//! `toolgate tokens`: who may use `toolgate serve`.

use serde_json::json;
use toolgate::journal::Role;

use crate::output::{Output, Table};
use crate::place::Place;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Make a token and print it; it cannot be shown again
    Add {
        /// Whose it is; approvals are recorded under this name
        name: String,
        /// viewer, approver, admin or check
        #[arg(long)]
        role: Role,
    },
    /// List tokens by name, without their secrets
    List,
    /// End a token, and every session that it opened
    Revoke {
        /// Whose it is
        name: String,
    },
}

pub(crate) async fn run(command: Command, place: &Place, output: Output) -> anyhow::Result<()> {
    match command {
        Command::Add { name, role } => {
            let token = place.open_or_create().await?.add_token(&name, role).await?;
            output.show(
                &json!({"name": name.trim(), "role": role, "token": token}),
                || [&token],
            )
        }
        Command::List => {
            let tokens = place.open_existing().await?.tokens().await?;
            output.show(&tokens, || {
                let if_empty = "There are no tokens. Make one with `toolgate tokens add NAME --role approver`.";
                let mut table = Table::new(["NAME", "ROLE", "CREATED", "REVOKED"], if_empty);
                for token in &tokens {
                    let revoked = token.revoked_at.map(|at| at.to_string()).unwrap_or_default();
                    table.row([&token.name, &token.role, &token.created_at, &revoked]);
                }
                table
            })
        }
        Command::Revoke { name } => {
            place.open_existing().await?.revoke_token(&name).await?;
            output.show(&json!({"name": name.trim(), "revoked": true}), || {
                [format!("Revoked the token of {name}.")]
            })
        }
    }
}
