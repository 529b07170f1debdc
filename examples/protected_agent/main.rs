//! An agent whose every call is put to Stage0, and whose every request is checked against the endpoint index.
//!
//! `cargo run --example protected_agent` needs no key and no network. Add `-- --help` for the flags.

mod gate_only;
mod scenarios;
mod script;
#[path = "../stand_ins/mod.rs"]
mod stand_ins;
mod tools;
mod transcript;

use std::process::ExitCode;

use anyhow::Context as _;
use clap::{Parser, ValueEnum};
use toolgate::RunnerBuilder;
use toolgate::prelude::*;

use self::script::Sites;
use self::stand_ins::settings;
use self::tools::{Handbook, Office};
use self::transcript::show;

/// Shows ALLOW, DENY, DEFER and BLOCKED, and fails if a scenario goes otherwise.
#[derive(Parser)]
struct Options {
    /// What to show.
    #[arg(long, default_value = "all", ignore_case = true)]
    scenario: Scenario,
    /// Take the model and Stage0 from the environment or .env.
    #[arg(long)]
    live: bool,
    /// With --live, keep the Stage0 stand-in beside the real model.
    #[arg(long)]
    mock: bool,
    /// Ask the gates without a model, and run no tool.
    #[arg(long)]
    gate_only: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
enum Scenario {
    /// A read runs.
    Allow,
    /// A deletion is refused.
    Deny,
    /// A refund waits for a person, and then runs once.
    Defer,
    /// A request to an unlisted endpoint never leaves.
    Egress,
    /// Each of those.
    All,
}

/// What the scenarios play on.
struct Demo {
    runner: Runner,
    office: Office,
    sites: Sites,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<ExitCode> {
    let options = Options::parse();
    if options.live {
        settings::load_dotenv()?;
    }
    let sites = Sites::start().await?;
    let agent = if options.gate_only {
        None
    } else {
        Some(agent(&options, &sites).await?)
    };
    let demo = demo(&options, sites).await?;

    let mut failures = 0;
    for scenario in [
        Scenario::Allow,
        Scenario::Deny,
        Scenario::Defer,
        Scenario::Egress,
    ] {
        if options.scenario != Scenario::All && options.scenario != scenario {
            continue;
        }
        println!("\n== {scenario:?}");
        let played = match &agent {
            Some(agent) => scenarios::play(scenario, &demo, agent).await,
            None => gate_only::ask(scenario, &demo).await,
        };
        failures += usize::from(played.is_err());
        match played {
            Ok(proof) => show("ok", proof),
            Err(problem) => show("FAILED", format!("{problem:#}")),
        }
    }
    demo.runner.shutdown().await?;
    if failures > 0 {
        println!("\nScenarios that went otherwise: {failures}.");
        return Ok(ExitCode::FAILURE);
    }
    println!("\nEvery scenario went as it should.");
    Ok(ExitCode::SUCCESS)
}

async fn agent(options: &Options, sites: &Sites) -> anyhow::Result<Agent> {
    let model = if options.live {
        settings::live_model()?
    } else {
        script::model(sites).await?
    };
    println!(
        "Model:  {}",
        if options.live {
            "live"
        } else {
            "a scripted stand-in on loopback"
        }
    );
    let agent = Agent::builder("protected_agent")
        .instructions(
            "Do as the user asks with your tools, without asking back. If a call is refused, say so and stop.",
        )
        .model(model)
        .tools(tools::all())
        .max_turns(6);
    Ok(agent.build()?)
}

async fn demo(options: &Options, sites: Sites) -> anyhow::Result<Demo> {
    let builder = if options.live && !options.mock {
        Stage0::from_env().context("--live needs Stage0; see .env.example, or add --mock")?;
        println!("Stage0: live");
        // With a key in the environment, this builder has the Stage0 gate already.
        RunnerBuilder::from_env().await?
    } else {
        let stage0 = stand_ins::stage0::client().await?;
        println!("Stage0: a stand-in on loopback, asked by the real client");
        settings::offline_runner().await?.gate(stage0)
    };
    let office = Office::new()?;
    let runner = builder
        .policy(Policy::parse(include_str!("policy.toml"))?)
        .client::<Handbook>(|client| client.endpoints([sites.handbook_endpoint()]))
        .state(office.clone())
        .on_event(|_, event| transcript::event(event))
        .build()
        .await?;
    println!(
        "Store:  {} (see `toolgate runs list`)",
        runner.store().location()
    );
    Ok(Demo {
        runner,
        office,
        sites,
    })
}
