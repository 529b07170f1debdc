//! The `toolgate` command: approvals, audit, endpoints and policy tools for toolgate agents.

mod commands;
mod dotenv;
mod input;
mod moment;
mod output;
mod place;
mod serve;
mod signal;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};

use crate::dotenv::Dotenv;
use crate::output::Output;
use crate::place::Place;

/// Answer approvals, audit runs, keep the endpoint index and test policies for toolgate agents.
#[derive(Parser)]
#[command(name = "toolgate", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "Global options")]
    place: Place,
    #[command(flatten, next_help_heading = "Global options")]
    output: Output,
}

#[derive(Subcommand)]
enum Command {
    /// Write a starter policy to toolgate.toml
    Init,
    /// List, approve and reject the calls that wait for a person
    #[command(subcommand)]
    Approvals(commands::approvals::Command),
    /// List and show runs, settle unknown outcomes, and cancel
    #[command(subcommand)]
    Runs(commands::runs::Command),
    /// Stop new effects on every worker, or let them go on again
    Halt(commands::halt::Options),
    /// Check, test, replay and draft policies
    #[command(subcommand)]
    Policy(commands::policy::Command),
    /// Keep the index of endpoints that agents may reach
    #[command(subcommand)]
    Endpoints(commands::endpoints::Command),
    /// Verify seals, export evidence, list changes and retire keys
    #[command(subcommand)]
    Audit(commands::audit::Command),
    /// Check an agent's claims against the record
    #[command(subcommand)]
    Claims(commands::claims::Command),
    /// Back up, restore, copy and prune a store, and erase what it has of someone
    #[command(subcommand)]
    Store(commands::store::Command),
    /// Set up proofs from the Provably backend
    #[command(subcommand)]
    Provably(commands::provably::Command),
    /// Check the store, keys, policy and configured services, and say what to fix
    Doctor,
    /// Put the gate in front of an MCP server, draft its labels, and accept its changes
    #[command(subcommand)]
    Mcp(commands::mcp::Command),
    /// List the tools that runners have recorded
    Tools,
    /// Serve the dashboard, the approvals API and a Stage0-compatible /check
    Serve(serve::Options),
    /// Make, list and revoke the tokens that `serve` takes
    #[command(subcommand)]
    Tokens(commands::tokens::Command),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

impl Cli {
    async fn run(self, dotenv: Option<Dotenv>) -> anyhow::Result<()> {
        let Self {
            command,
            place,
            output,
        } = self;
        match command {
            Command::Init => commands::init::run(output),
            Command::Approvals(command) => command.run(&place, output).await,
            Command::Runs(command) => command.run(&place, output).await,
            Command::Halt(options) => commands::halt::run(options, &place, output).await,
            Command::Policy(command) => command.run(&place, output).await,
            Command::Endpoints(command) => command.run(&place, output).await,
            Command::Audit(command) => command.run(&place, output).await,
            Command::Claims(command) => command.run(&place, output).await,
            Command::Store(command) => command.run(&place, output).await,
            Command::Provably(command) => command.run(&place, output).await,
            Command::Doctor => commands::doctor::run(&place, dotenv.as_ref(), output).await,
            Command::Mcp(command) => command.run(&place, output).await,
            Command::Tools => commands::tools::run(&place, output).await,
            Command::Serve(options) => serve::run(options, &place, output).await,
            Command::Tokens(command) => commands::tokens::run(command, &place, output).await,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "toolgate", &mut script);
                output.verbatim(&script)
            }
        }
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    // The file may supply what the command line lacks, so a first reading only finds out what is there.
    let command_line = Cli::command()
        .ignore_errors(true)
        .try_get_matches()
        .unwrap_or_default();
    let dotenv = dotenv::load(&command_line);
    output::trace_to_stderr();
    let outcome = match (dotenv, Cli::try_parse()) {
        (Ok(dotenv), Ok(command)) => command.run(dotenv).await,
        // What the command line lacks may be in the file that could not be used.
        (Err(fault), Err(error)) if error.kind() == ErrorKind::MissingRequiredArgument => {
            Err(fault)
        }
        (_, Err(error)) => error.exit(),
        (Err(fault), Ok(_)) => Err(fault),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::failure(&error);
            ExitCode::FAILURE
        }
    }
}
