//! `toolgate tokens`: who may use `toolgate serve`.

use serde_json::json;
use toolgate::Store;
use toolgate::journal::Role;

use crate::output::{self, Output, Table};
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
        /// A group that they belong to, for a rule's `approvers`; may be repeated
        #[arg(long = "group", value_name = "NAME")]
        groups: Vec<String>,
    },
    /// Sign the tokens of these approvers and admins from version 0.1.0, so that they work again
    Adopt {
        /// Whose they are
        #[arg(required = true)]
        names: Vec<String>,
    },
    /// List tokens by name, without their secrets
    List,
    /// End a token, and every session that it opened
    Revoke {
        /// Whose it is
        name: String,
    },
    /// End every session that a person has, by single sign-on too; they can sign in again
    SignOut {
        /// The name that their answers are recorded under
        name: String,
    },
}

pub(crate) async fn run(command: Command, place: &Place, output: Output) -> anyhow::Result<()> {
    match command {
        Command::Add { name, role, groups } => {
            let store = place.open_or_create().await?;
            let groups: Vec<_> = groups.iter().map(|group| group.trim()).collect();
            let token = store.add_token_in_groups(&name, role, &groups).await?;
            output.show(
                &json!({"name": name.trim(), "role": role, "groups": groups, "tenant": store.tenant(), "token": token}),
                || [&token],
            )
        }
        Command::Adopt { names } => {
            let store = place.open_existing().await?;
            for name in &names {
                store.adopt_token(name).await?;
            }
            output.show(&json!({"adopted": names}), || {
                [format!("Adopted the tokens of {}.", names.join(", "))]
            })
        }
        Command::List => {
            let store = place.open_to_read().await?;
            note_unadopted(&store).await?;
            let tokens = store.tokens().await?;
            output.show(&tokens, || {
                let if_empty = "There are no tokens. Make one with `toolgate tokens add NAME --role approver`.";
                let mut table = Table::new(["NAME", "ROLE", "GROUPS", "TENANT", "CREATED", "REVOKED"], if_empty);
                for token in &tokens {
                    let revoked = token.revoked_at.map(|at| at.to_string()).unwrap_or_default();
                    let tenant = token.tenant.as_deref().unwrap_or_default();
                    table.row([&token.name, &token.role, &token.groups.join(", "), &tenant, &token.created_at, &revoked]);
                }
                table
            })
        }
        Command::SignOut { name } => {
            place
                .open_existing()
                .await?
                .sign_out_everywhere(&name)
                .await?;
            output.show(&json!({"name": name.trim(), "signed_out": true}), || {
                [format!("Ended any session that {name} had.")]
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

/// Names the tokens that wait to be adopted, and says whether there are any.
pub(crate) async fn note_unadopted(store: &Store) -> anyhow::Result<bool> {
    let tokens = store.unadopted_tokens().await?;
    for token in &tokens {
        output::note(format_args!(
            "The {} token of {} is from version 0.1.0, and is not signed. If you made it, run `toolgate tokens adopt {}`.",
            token.role, token.name, token.name
        ));
    }
    Ok(!tokens.is_empty())
}
