//! What the examples take from the environment: next to nothing beside stand-ins, and keys with `--live`.

use anyhow::{Context as _, bail};
use toolgate::RunnerBuilder;
use toolgate::journal::SigningKey;
use toolgate::prelude::*;

/// Takes only the store and its signing key from the environment, so that the `toolgate` command can show and verify
/// the runs. A program of your own would start from [`RunnerBuilder::from_env`].
pub(crate) async fn offline_runner() -> anyhow::Result<RunnerBuilder> {
    let builder = Runner::builder().store(Store::from_env().await?);
    Ok(match SigningKey::from_env()? {
        Some(key) => builder.signing_key(key),
        None => builder,
    })
}

/// Loads `.env`, if there is one.
pub(crate) fn load_dotenv() -> anyhow::Result<()> {
    match dotenvy::from_path(".env") {
        // That error quotes the line, which may hold a key.
        Err(dotenvy::Error::LineParse(..)) => {
            bail!("a line of .env is not NAME=value; compare it with .env.example")
        }
        Err(error) if !error.not_found() => Err(error).context("cannot read .env"),
        _ => Ok(()),
    }
}

/// A variable's value, unless it is unset or blank.
pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name)
        .ok()
        .filter(|value| !value.trim().is_empty())
}

/// The model that the environment names.
pub(crate) fn live_model() -> anyhow::Result<Box<dyn toolgate::Model>> {
    toolgate::model::from_env().context("--live needs a model; see .env.example")
}
