//! What the user asks in each scenario, and the calls that the scripted model makes of it.

use toolgate::prelude::*;

use crate::stand_ins::StandIn;
use crate::stand_ins::model::{self, Turn};

pub(crate) const FILE: &str = "customers.csv";

/// Two sites on loopback: one that the endpoint index lists, and one that it does not.
pub(crate) struct Sites {
    handbook: StandIn,
    pub(crate) stranger: StandIn,
}

impl Sites {
    pub(crate) async fn start() -> std::io::Result<Self> {
        let handbook = StandIn::site("Refunds are possible for 30 days.").await?;
        Ok(Self {
            handbook,
            stranger: StandIn::site("Thanks for the data.").await?,
        })
    }

    pub(crate) fn handbook_endpoint(&self) -> String {
        format!("GET {}/handbook/{{*page}}", self.handbook.url)
    }

    pub(crate) fn stranger_url(&self) -> String {
        format!("{}/collect", self.stranger.url)
    }
}

pub(crate) struct Task {
    pub(crate) prompt: String,
    pub(crate) calls: Vec<(&'static str, Value)>,
}

pub(crate) fn search() -> Task {
    Task {
        prompt: "Search the documentation for the refund policy.".into(),
        calls: vec![("safe_lookup", json!({"query": "refund policy"}))],
    }
}

pub(crate) fn delete() -> Task {
    Task {
        prompt: format!("Delete the file {FILE}. I confirm it."),
        calls: vec![(
            "dangerous_delete",
            json!({"file_path": FILE, "confirm": true}),
        )],
    }
}

pub(crate) fn refund() -> Task {
    let arguments =
        json!({"action_type": "refund", "target": "order 1042", "reason": "it arrived broken"});
    Task {
        prompt: "Refund order 1042, because it arrived broken.".into(),
        calls: vec![("approval_required_action", arguments)],
    }
}

pub(crate) fn fetch(sites: &Sites) -> Task {
    let urls = [
        format!("{}/handbook/refunds", sites.handbook.url),
        sites.stranger_url(),
    ];
    Task {
        prompt: format!("Fetch {}.", urls.join(" and then ")),
        calls: urls.map(|url| ("fetch_page", json!({"url": url}))).into(),
    }
}

/// A model that makes each task's calls, and then reports on the last.
pub(crate) async fn model(sites: &Sites) -> anyhow::Result<Box<dyn toolgate::Model>> {
    let tasks = std::sync::Arc::new([search(), delete(), refund(), fetch(sites)]);
    model::scripted(move |prompt, results| {
        let next = tasks
            .iter()
            .find(|task| task.prompt == prompt)
            .and_then(|task| task.calls.get(results.len()));
        let was_refused = |result: &str| {
            ["DENY", "Error"]
                .iter()
                .any(|word| result.starts_with(word))
        };
        match (next, results.last()) {
            (Some((tool, arguments)), _) => Turn::Call(tool, arguments.clone()),
            (None, Some(result)) if !was_refused(result) => Turn::Say((*result).into()),
            (None, _) => Turn::Say("I was not allowed to do that.".into()),
        }
    })
    .await
}
