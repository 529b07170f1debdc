//! `toolgate init`: a starter policy.

use std::io::Write;

use anyhow::Context;
use serde_json::json;

use crate::output::Output;

const FILE: &str = "toolgate.toml";

pub(crate) fn run(output: Output) -> anyhow::Result<()> {
    std::fs::File::create_new(FILE)
        .and_then(|mut file| file.write_all(include_bytes!("starter.toml")))
        .with_context(|| {
            format!("cannot create {FILE}, and one that exists is never overwritten")
        })?;
    output.show(&json!({"policy": FILE}), || {
        [format!(
            "Wrote {FILE}. Edit it, then run `toolgate policy check`."
        )]
    })
}
