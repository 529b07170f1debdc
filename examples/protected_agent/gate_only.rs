//! The scenarios without a model: the gates are asked directly, and no tool runs.

use anyhow::{bail, ensure};
use toolgate::prelude::*;

use crate::tools::{self, Handbook};
use crate::transcript;
use crate::{Demo, Scenario, scenarios, script};

pub(crate) async fn ask(scenario: Scenario, demo: &Demo) -> anyhow::Result<String> {
    let deploy = (
        "deploy_to_production",
        json!({"service_name": "billing", "version": "2.1.0"}),
    );
    let notify = (
        "send_notification",
        json!({"recipient": "ada@example.com", "message": "Hello"}),
    );
    let (expected, calls) = match scenario {
        Scenario::Allow => (
            Verdict::Allow,
            [
                script::search().calls,
                vec![("get_system_status", json!({}))],
            ]
            .concat(),
        ),
        Scenario::Deny => (
            Verdict::Deny,
            [script::delete().calls, vec![deploy, notify]].concat(),
        ),
        Scenario::Defer => (Verdict::Defer, script::refund().calls),
        Scenario::Egress | Scenario::All => return egress(demo).await,
    };
    for (tool, arguments) in calls {
        let verdict = verdict(demo, tool, &arguments).await?;
        ensure!(verdict == expected, "{tool} got {verdict}, not {expected}");
    }
    Ok(format!("The gates said {expected}."))
}

/// Asks the runner's guard, as an agent loop of your own would. The runner's hook prints each gate's answer.
async fn verdict(demo: &Demo, tool: &str, arguments: &Value) -> anyhow::Result<Verdict> {
    let guard = demo.runner.guard();
    let key = format!("{tool} at {}", toolgate::record::Timestamp::now());
    let session = guard.session(key).tools(tools::all()).await?;
    Ok(match session.admit(tool, arguments).await? {
        Admission::Permitted(permit) => {
            permit
                .finish("not run, since this example only asks")
                .await?;
            Verdict::Allow
        }
        Admission::Denied(_) => Verdict::Deny,
        Admission::Waiting(pending) => {
            guard
                .reject(pending.id, "the example", "It only asks.")
                .await?;
            Verdict::Defer
        }
    })
}

async fn egress(demo: &Demo) -> anyhow::Result<String> {
    match demo
        .runner
        .http::<Handbook>()
        .await?
        .get(demo.sites.stranger_url())
        .send()
        .await
    {
        Err(HttpError::Blocked(blocked)) => transcript::lines("refused", &blocked.to_string()),
        Err(error) => return Err(error.into()),
        Ok(_) => bail!("the request was not blocked"),
    }
    scenarios::stranger_saw_nothing(demo)
}
