//! The scenarios without a model: the gates are asked directly, and no tool runs.

use anyhow::{Context as _, anyhow, bail, ensure};
use toolgate::prelude::*;

use crate::tools::{self, Handbook};
use crate::transcript::{self, show};
use crate::{Demo, Scenario, scenarios, script};

pub(crate) async fn ask(scenario: Scenario, demo: &Demo) -> anyhow::Result<String> {
    let deploy = ("deploy_to_production", json!({"service_name": "billing", "version": "2.1.0"}));
    let notify = ("send_notification", json!({"recipient": "ada@example.com", "message": "Hello"}));
    let (expected, calls) = match scenario {
        Scenario::Allow => (Verdict::Allow, [script::search().calls, vec![("get_system_status", json!({}))]].concat()),
        Scenario::Deny => (Verdict::Deny, [script::delete().calls, vec![deploy, notify]].concat()),
        Scenario::Defer => (Verdict::Defer, script::refund().calls),
        Scenario::Egress | Scenario::All => return egress(demo).await,
    };
    for (tool, arguments) in calls {
        let verdict = verdict(demo, tool, &arguments).await?;
        ensure!(verdict == expected, "{tool} got {verdict}, not {expected}");
    }
    Ok(format!("The gates said {expected}."))
}

async fn verdict(demo: &Demo, tool: &str, arguments: &Value) -> anyhow::Result<Verdict> {
    let definitions = tools::all().definitions()?;
    let definition = definitions.iter().find(|known| known.spec().name == tool).context("no such tool")?;
    let intent = Intent::new(definition, arguments).map_err(|problem| anyhow!(problem))?;
    let local = demo.runner.policy().decide(&intent)?;
    let hosted = demo.stage0.check(&demo.stage0.request_for(&intent)).await?.decision;
    let verdict = local.verdict.max(hosted.verdict);
    show(verdict.as_str(), format!("{tool} {arguments}"));
    transcript::decision("policy", &local);
    transcript::decision("stage0", &hosted);
    Ok(verdict)
}

async fn egress(demo: &Demo) -> anyhow::Result<String> {
    match demo.runner.http::<Handbook>().await?.get(demo.sites.stranger_url()).send().await {
        Err(HttpError::Blocked(blocked)) => transcript::lines("refused", &blocked.to_string()),
        Err(error) => return Err(error.into()),
        Ok(_) => bail!("the request was not blocked"),
    }
    scenarios::stranger_saw_nothing(demo)
}
