//! What the tests of several areas share.

mod effects;
pub(crate) mod postgres;
mod server;

pub(crate) use effects::{Effects, lookup, refund};
pub(crate) use server::{Seen, Server};
use toolgate::prelude::*;
use toolgate::testing::ScriptedModel;

/// An agent named `test` that plays this script.
pub(crate) fn agent(model: &ScriptedModel, tools: Tools) -> Agent {
    Agent::builder("test")
        .model(model.clone())
        .tools(tools)
        .build()
        .unwrap()
}

/// The settings of every property test: the same cases on every run, and no files left behind.
pub(crate) fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    }
}
