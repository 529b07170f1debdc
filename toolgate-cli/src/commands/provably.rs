//! `toolgate provably`: sets the Provably backend up, and takes over its trusted endpoints.

use serde_json::json;
use toolgate::claims::provably::Provably;
use toolgate::journal::PostgresUrl;

use crate::output::{Output, count};
use crate::place::Place;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Create the intercepts table and register its database; this sends the reader's password to Provably
    Init {
        /// The postgres:// URL of a read-only role, with the host by which Provably reaches the database
        // Kept as text and never shown by clap, since it holds a password.
        #[arg(
            long,
            value_name = "URL",
            env = "PROVABLY_READER_URL",
            hide_env_values = true
        )]
        reader_url: String,
    },
    /// Add the active rows of an existing trusted_endpoints table to the endpoint index
    ImportEndpoints,
}

impl Command {
    pub(crate) async fn run(self, place: &Place, output: Output) -> anyhow::Result<()> {
        let provably = Provably::from_env()?;
        match self {
            Self::Init { reader_url } => {
                let reader: PostgresUrl = reader_url.parse()?;
                provably.init(&reader).await?;
                output.show(&json!({"reader": reader.to_string()}), || {
                    [format!("Provably is set up for {reader}.")]
                })
            }
            Self::ImportEndpoints => {
                let listed = provably.trusted_endpoints().await?.into_iter();
                let active: Vec<_> = listed
                    .filter(|row| row.revoked_at.is_none())
                    .map(|row| row.endpoint)
                    .collect();
                let store = place.open_or_create().await?;
                // This leaves an entry that is revoked here as it is.
                store.declare_endpoints(&active).await?;
                for entry in store.endpoints().await? {
                    let is_new = entry.is_only_declared && entry.revoked_at.is_none();
                    if is_new && active.contains(&entry.endpoint) {
                        store.add_endpoint(&entry.endpoint).await?;
                    }
                }
                let total = format!(
                    "The table gives {}. One that is revoked here stays revoked.",
                    count(active.len(), "entry")
                );
                output.show(&active, || {
                    active.iter().map(ToString::to_string).chain([total])
                })
            }
        }
    }
}
