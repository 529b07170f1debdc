//! A support desk as a web service: one shared runner, an actor for each request, a chat page, and approval over HTTP.
//!
//! `cargo run --example support_server` needs no key and no network, and prints requests to try.

mod routes;
mod script;
mod shop;
#[path = "../stand_ins/mod.rs"]
mod stand_ins;

use anyhow::Context as _;
use clap::Parser;
use toolgate::RunnerBuilder;
use toolgate::prelude::*;

use self::script::Script;
use self::shop::Shop;
use self::stand_ins::settings;

/// Serves a support agent on loopback. Refunds above 100 a day wait for a finance manager, and above 1,000 for two.
#[derive(Parser)]
struct Options {
    /// The port. 0 takes any that is free.
    #[arg(long, default_value_t = 3000)]
    port: u16,
    /// Take the model from the environment or .env.
    #[arg(long)]
    live: bool,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let (model, builder) = if options.live {
        settings::load_dotenv()?;
        (settings::live_model()?, RunnerBuilder::from_env().await?)
    } else {
        eprintln!(
            "The model is a scripted stand-in. It knows \"Show ORDER\" and \"Refund AMOUNT on ORDER\"."
        );
        (
            Box::new(Script) as Box<dyn toolgate::Model>,
            settings::offline_runner().await?,
        )
    };
    let agent = Agent::builder("support")
        .instructions("Help the customer with their orders.")
        .model(model)
        .tools(tools![Shop])
        .build()?;
    let runner = builder
        .policy(Policy::parse(include_str!("policy.toml"))?)
        .state(Shop::new())
        .on_pending(|call| {
            eprintln!(
                "A manager is needed: approval {} of {}.",
                call.id, call.tool
            )
        })
        .build()
        .await?;
    // The worker resumes a run when its answer arrives, whether over HTTP or from `toolgate serve`.
    tokio::spawn(runner.worker().agent(&agent).into_future());

    // The demo's tokens are public, so it listens on loopback only.
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", options.port)).await;
    let listener = listener.with_context(|| {
        format!(
            "cannot listen on port {}; give another --port",
            options.port
        )
    })?;
    let url = format!("http://{}", listener.local_addr()?);
    println!(
        r#"Listening on {url}

Open that to chat as a customer, or try:

  curl {url}/runs -H 'Authorization: Bearer alice-token' --json '{{"message": "Refund 250 on A-1"}}'
  curl {url}/approvals -H 'Authorization: Bearer morgan-token'
  curl {url}/approvals/APPROVAL_ID -H 'Authorization: Bearer morgan-token' --json '{{"approve": true}}'
  curl {url}/runs/RUN_ID -H 'Authorization: Bearer alice-token'

A refund above 1,000, as on A-2, also needs noor-token. sam-token is a manager's who is not in finance."#
    );
    let interrupted = async { drop(tokio::signal::ctrl_c().await) };
    axum::serve(listener, routes::router(runner.clone(), agent))
        .with_graceful_shutdown(interrupted)
        .await?;
    Ok(runner.shutdown().await?)
}
