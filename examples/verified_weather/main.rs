//! An agent reports London's temperature, and its answer is checked against what the weather service really said.
//!
//! `cargo run --example verified_weather` needs no key and no network. The evaluation goes to standard output as
//! JSON, and the story to standard error.

mod offline;
#[path = "../stand_ins/mod.rs"]
mod stand_ins;

use anyhow::{Context as _, ensure};
use clap::Parser;
use toolgate::claims::provably::Provably;
use toolgate::prelude::*;
use toolgate::record::{Ending, Event};
use toolgate::{Model, RunnerBuilder, visible};

use self::stand_ins::settings;

/// Gives PASS, CAUGHT or BLOCKED, and fails if that is not what the flags should give.
#[derive(Parser)]
struct Options {
    /// Use OpenRouter (OPENROUTER_API_KEY, from the environment or .env) and Open-Meteo.
    #[arg(long)]
    live: bool,
    /// Make the scripted model misreport, which gives CAUGHT.
    #[arg(long, conflicts_with_all = ["live", "untrusted"])]
    lie: bool,
    /// Leave the weather service out of a managed endpoint index, which gives BLOCKED.
    #[arg(long)]
    untrusted: bool,
    /// Have the Provably backend prove the evidence. See docs/provably.md for its settings.
    #[arg(long)]
    provably: bool,
}

#[trusted_http(base_url = "https://api.open-meteo.com", endpoints = ["GET https://api.open-meteo.com/v1/forecast"])]
struct OpenMeteo;

/// The current temperature at a place.
#[function_tool(side_effects = [])]
async fn get_temperature(
    #[inject] http: Http<OpenMeteo>,
    latitude: f64,
    longitude: f64,
) -> Result<Value, HttpError> {
    let place = [("latitude", latitude), ("longitude", longitude)];
    http.get("/v1/forecast?current=temperature_2m")
        .query(&place)
        .send()
        .await?
        .error_for_status()?
        .json()
        .await
}

#[tool_type]
struct Report {
    /// Degrees Celsius, exactly as the tool gave them. Null if it gave none.
    temperature: Option<f64>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let provably = options.provably.then(provably).transpose()?;
    let (builder, model) = if options.live {
        live(&options).await?
    } else {
        offline::set_up(&options).await?
    };
    let builder = if options.untrusted {
        builder.managed_endpoints(true)
    } else {
        builder
    };
    let runner = builder.policy(Policy::builtin()).build().await?;
    if options.untrusted {
        // An operator keeps a managed index. This one lists the model, and nothing else.
        for endpoint in model.endpoints() {
            runner.store().add_endpoint(&endpoint).await?;
        }
    }
    let agent = Agent::builder("verified_weather")
        .instructions("Look the temperature up. Never guess it.")
        .model(model)
        .tools(tools![get_temperature])
        .output::<Report>()
        .build()?;

    let run = runner
        .run(&agent, "How warm is it in London (51.5074, -0.1278)?")
        .await?
        .finished()?;
    eprintln!("Run {} is in {}.", run.id(), runner.store().location());
    if let Some(refusal) = refusal(&runner, run.id()).await? {
        refusal
            .lines()
            .for_each(|line| println!("{}", visible(line)));
        ensure!(
            options.untrusted,
            "the endpoint index refused the weather service"
        );
        return Ok(());
    }
    ensure!(!options.untrusted, "no request was blocked");

    let temperature = run
        .output()
        .temperature
        .context("the agent reported no temperature")?;
    eprintln!("The agent says that it is {temperature} °C in London.");
    let claim = HandoffClaim::field("get_temperature", "$.current.temperature_2m", temperature);
    let payload = HandoffPayload::new(run.id(), [claim]);
    let evaluation = match &provably {
        Some(provably) => evaluate_handoff(&payload, &provably.proving(&runner)).await,
        None => evaluate_handoff(&payload, &runner).await,
    };
    println!("{}", serde_json::to_string_pretty(&evaluation)?);
    eprintln!("The result is sealed beside the run, and `toolgate runs show` has it.");

    let expected = if options.lie {
        ClaimOutcome::Caught
    } else {
        ClaimOutcome::Pass
    };
    ensure!(
        evaluation.outcome == expected,
        "the claim gave {}, not {expected}",
        evaluation.outcome
    );
    Ok(())
}

fn provably() -> anyhow::Result<Provably> {
    settings::load_dotenv()?;
    Provably::from_env().context("--provably needs an account; see docs/provably.md")
}

/// The runner's builder and the model.
type Services = (RunnerBuilder, Box<dyn Model>);

async fn live(options: &Options) -> anyhow::Result<Services> {
    settings::load_dotenv()?;
    let name = format!(
        "openrouter:{}",
        settings::variable("OPENROUTER_MODEL").unwrap_or_default()
    );
    let model = toolgate::model::named(&name).context("--live needs a model; see .env.example")?;
    let mut builder = RunnerBuilder::from_env().await?;
    if options.untrusted {
        // An earlier live run has put Open-Meteo into the usual organisation's index.
        builder = builder.store(Store::from_env().await?.for_org("untrusted-demo"));
        eprintln!("This run belongs to TOOLGATE_ORG=untrusted-demo.");
    }
    Ok((builder, model))
}

/// What the record says of a request that the endpoint index refused.
async fn refusal(runner: &Runner, run: RunId) -> anyhow::Result<Option<String>> {
    let org = runner.store().org();
    Ok(runner
        .store()
        .read_run(run)
        .await?
        .entries()
        .iter()
        .find_map(|entry| match &entry.event {
            Event::Exchanged(exchange) if let Ending::Blocked(fix) = &exchange.ending => {
                Some(format!(
                    "BLOCKED: endpoint {} not in trusted index for org {org}\n{fix}",
                    exchange.url
                ))
            }
            _ => None,
        }))
}
