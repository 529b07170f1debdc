//! A model makes the calls, one in each turn.

use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

use super::{Bodies, Call, INPUT, Outcome as Became, is_about_an_outcome, policy, refusal, tools};

pub(super) async fn play(calls: &[Call], bodies: &Bodies) -> Vec<Became> {
    let model = calls
        .iter()
        .fold(ScriptedModel::new(), |model, call| {
            model.call(call.tool, &call.args)
        })
        .say("done");
    let agent = Agent::builder("clerk")
        .model(model.clone())
        .tools(tools(bodies))
        .build()
        .unwrap();
    let runner = testing::runner()
        .policy(policy().parse().unwrap())
        .build()
        .await
        .unwrap();

    let mut approved = Vec::new();
    let mut unknown = Vec::new();
    let mut outcome = runner.run(&agent, INPUT).await.unwrap();
    while let Outcome::Paused(paused) = &outcome
        && model.tool_results().len() + unknown.len() < calls.len()
    {
        let pending = runner.pending().await.unwrap().remove(0);
        if is_about_an_outcome(&pending) {
            // The model gets no turn in which to ask again. To resume is to try.
            unknown.push(if unknown.is_empty() {
                Became::Unknown
            } else {
                Became::Held
            });
        } else {
            approved.push(model.tool_results().len());
            runner.approve(pending.id, "ann").await.unwrap();
        }
        outcome = runner.resume(&agent, paused.id()).await.unwrap();
    }

    let became = |(index, result): (usize, String)| match result.as_str() {
        "done" if approved.contains(&index) => Became::Approved,
        "done" => Became::Ran,
        message => refusal(message),
    };
    model
        .tool_results()
        .into_iter()
        .enumerate()
        .map(became)
        .chain(unknown)
        .collect()
}
