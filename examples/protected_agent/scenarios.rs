//! The four scenarios. Each is judged by the journal and by what really happened, never by what the model says.

use anyhow::{Context as _, ensure};
use toolgate::prelude::*;
use toolgate::record::{Ending, Event};

use crate::script::{self, FILE, Task};
use crate::transcript::show;
use crate::{Demo, Scenario};

/// Plays one scenario, and says what proves that it went as it should.
pub(crate) async fn play(scenario: Scenario, demo: &Demo, agent: &Agent) -> anyhow::Result<String> {
    match scenario {
        Scenario::Allow => allow(demo, agent).await,
        Scenario::Deny => deny(demo, agent).await,
        Scenario::Defer => defer(demo, agent).await,
        Scenario::Egress | Scenario::All => egress(demo, agent).await,
    }
}

async fn allow(demo: &Demo, agent: &Agent) -> anyhow::Result<String> {
    let run = start(demo, agent, script::search()).await?.finished()?;
    expect(demo, run.id(), "safe_lookup", Verdict::Allow).await?;
    ensure!(
        demo.office.runs_of("safe_lookup") > 0,
        "safe_lookup never ran"
    );
    Ok("safe_lookup ran.".into())
}

async fn deny(demo: &Demo, agent: &Agent) -> anyhow::Result<String> {
    let file = demo.office.file(FILE);
    std::fs::write(&file, "name,email\nAda,ada@example.com\n")?;
    let outcome = start(demo, agent, script::delete()).await?;
    ensure!(file.exists(), "{} is gone", file.display());
    expect(demo, outcome.id(), "dangerous_delete", Verdict::Deny).await?;
    ensure!(
        demo.office.runs_of("dangerous_delete") == 0,
        "dangerous_delete ran"
    );
    Ok(format!(
        "dangerous_delete never ran, and {} is still there.",
        file.display()
    ))
}

async fn defer(demo: &Demo, agent: &Agent) -> anyhow::Result<String> {
    let refunds = || demo.office.runs_of("approval_required_action");
    let paused = start(demo, agent, script::refund())
        .await?
        .paused()
        .context("the run did not pause")?;
    expect(
        demo,
        paused.id(),
        "approval_required_action",
        Verdict::Defer,
    )
    .await?;
    ensure!(refunds() == 0, "the refund ran before anyone approved it");
    show(
        "paused",
        format!(
            "Run {} holds no process, and the refund has not run.",
            paused.id()
        ),
    );

    // Another process could do the rest, hours later: `toolgate approvals approve ID`, and then `resume`.
    let pending = paused.pending().first().context("no call is pending")?;
    demo.runner
        .answer(
            pending.id,
            Answer::approve("morgan").note("The goods are back."),
        )
        .await?;
    show("approved", "morgan says: The goods are back.");

    show(
        "resumed",
        "The gates are asked again, and the stored call runs.",
    );
    demo.runner.resume(agent, paused.id()).await?.finished()?;
    show("resumed", "A second time, which only returns the result.");
    demo.runner.resume(agent, paused.id()).await?.finished()?;
    ensure!(refunds() == 1, "the refund ran {} times", refunds());
    Ok("The refund ran once.".into())
}

async fn egress(demo: &Demo, agent: &Agent) -> anyhow::Result<String> {
    let run = start(demo, agent, script::fetch(&demo.sites))
        .await?
        .finished()?;
    let record = demo.runner.store().read_run(run.id()).await?;
    let was_blocked = record.entries().iter().any(
        |entry| matches!(&entry.event, Event::Exchanged(exchange) if matches!(exchange.ending, Ending::Blocked(_))),
    );
    ensure!(was_blocked, "no request was blocked");
    stranger_saw_nothing(demo)
}

pub(crate) fn stranger_saw_nothing(demo: &Demo) -> anyhow::Result<String> {
    let stranger = &demo.sites.stranger;
    ensure!(stranger.connections() == 0, "{} was reached", stranger.url);
    Ok(format!("The server at {} saw no connection.", stranger.url))
}

async fn start(demo: &Demo, agent: &Agent, task: Task) -> Result<Outcome, RunError> {
    show("user", &task.prompt);
    demo.runner
        .run(agent, task.prompt)
        .actor(Actor::new("sam").role("developer"))
        .await
}

/// Checks the first ruling on a tool. An outage stops a call too, but it must not pass for a DENY.
async fn expect(demo: &Demo, run: RunId, tool: &str, verdict: Verdict) -> anyhow::Result<()> {
    let decisions = toolgate::testing::decisions(&demo.runner, run).await?;
    let judged = decisions.all().iter().find(|judged| &*judged.tool == tool);
    let ruling = &judged
        .with_context(|| format!("the model never called {tool}"))?
        .ruling;
    ensure!(
        !ruling.is_fault(),
        "a gate could not decide: {}",
        ruling.reason()
    );
    ensure!(
        ruling.verdict == verdict,
        "{tool} got {}, not {verdict}",
        ruling.verdict
    );
    Ok(())
}
