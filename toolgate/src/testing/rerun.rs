//! Runs recorded calls again, against the responses that they had.

use std::collections::HashMap;
use std::sync::Arc;

use base64::Engine as _;
use http::header::{CONTENT_TYPE, LOCATION};
use parking_lot::Mutex;

use super::{ScriptedModel, TestError};
use crate::guard::{States, Tool, Toolbox};
use crate::journal::RunRecord;
use crate::record::{
    Answer, CallId, CallResult, Content, Ending, Entry, Event, Intercept, Json, Judgement, Start,
    is_same_value,
};
use crate::{Agent, Policy};

pub(super) struct Rerun {
    pub(super) tools: Toolbox,
    pub(super) states: States,
}

/// What one call of a tool did.
struct Call {
    judged: Arc<Judgement>,
    exchanges: Vec<Intercept>,
    result: CallResult,
}

fn calls(entries: &[Entry]) -> Vec<Call> {
    let mut open: HashMap<CallId, (Arc<Judgement>, Vec<Intercept>)> = HashMap::new();
    let mut calls = Vec::new();
    for entry in entries {
        match &entry.event {
            Event::Decided(judged) => drop(open.insert(judged.call, (judged.clone(), Vec::new()))),
            Event::Exchanged(exchange)
                if let Some((_, exchanges)) =
                    exchange.call.and_then(|call| open.get_mut(&call)) =>
            {
                exchanges.push(Intercept::clone(exchange));
            }
            Event::Returned { call, result }
                if let Some((judged, exchanges)) = open.remove(call) =>
            {
                calls.push(Call {
                    judged,
                    exchanges,
                    result: result.clone(),
                })
            }
            _ => {}
        }
    }
    calls
}

impl Rerun {
    pub(super) async fn check(&self, runs: &[RunRecord]) -> Result<(), TestError> {
        let mut unused: Vec<_> = self
            .tools
            .all()
            .iter()
            .map(|tool| tool.spec().name.as_str())
            .collect();
        for record in runs {
            for then in calls(record.entries()) {
                let (Some(tool), Some(start)) = (self.tools.get(&then.judged.tool), record.start())
                else {
                    continue;
                };
                unused.retain(|name| **name != *then.judged.tool);
                let Judgement {
                    call, tool: name, ..
                } = &*then.judged;
                let about = |problem| {
                    format!(
                        "run {} differs at {call} of `{name}`: {problem}",
                        record.id()
                    )
                };
                let now = self
                    .run(tool, start, &then)
                    .await
                    .map_err(|error| TestError::Input(about(error.to_string())))?;
                compare(&then, &now).map_err(|how| TestError::Unmet(about(how)))?;
            }
        }
        match unused.first() {
            Some(name) => Err(TestError::Input(format!(
                "the record has no call of `{name}` to run again"
            ))),
            None => Ok(()),
        }
    }

    async fn run(
        &self,
        tool: &Tool,
        start: &Start,
        then: &Call,
    ) -> Result<Call, Box<dyn std::error::Error + Send + Sync>> {
        if tool.has_sandbox() {
            return Err("it has a folder or a command, which no record can stand in for".into());
        }
        let responses = Mutex::new(responses(&then.exchanges));
        let runner = super::runner()
            .policy(Policy::parse("default = 'allow'")?)
            .with_states(self.states.clone())
            .canned(Arc::new(move |request| {
                take_response(&mut responses.lock(), request)
            }))
            .build()
            .await?;
        let model = ScriptedModel::new()
            .call(&then.judged.tool, &then.judged.args)
            .say("");
        let agent = Agent::builder(&*then.judged.agent)
            .model(model)
            .tools(tool.clone())
            .build()?;
        let mut run = runner.run(&agent, "Replay.");
        if let Some(actor) = &start.actor {
            run = run.actor(actor.as_ref().clone());
        }
        if let Some(tenant) = &start.tenant {
            run = run.tenant(&**tenant);
        }
        let outcome = run.await?;
        let id = outcome.id();
        // It ran then, so it had any approval that it needs.
        if let Some(paused) = outcome.paused() {
            for pending in paused.pending() {
                if runner
                    .answer(pending.id, Answer::approve("the record"))
                    .await
                    .is_ok()
                {
                    drop(runner.resume(&agent, id).await?);
                }
            }
        }
        let record = runner.store().read_run(id).await?;
        Ok(calls(record.entries())
            .pop()
            .ok_or("it now leaves no result")?)
    }
}

/// A recorded response, and the method and URL that it answered.
struct Recorded {
    request: String,
    response: http::Response<Vec<u8>>,
}

fn request_line(exchange: &Intercept) -> String {
    format!("{} {}", exchange.method, exchange.url)
}

/// The record has no headers. The two that a client acts on are made up from it.
fn responses(exchanges: &[Intercept]) -> Vec<Recorded> {
    let mut responses = Vec::new();
    for (index, exchange) in exchanges.iter().enumerate() {
        let Some(status) = exchange.status else {
            continue;
        };
        let (media_type, body) = match exchange
            .response
            .as_ref()
            .and_then(|body| body.content.as_ref())
        {
            Some(Content::Json(json)) => ("application/json", json.get().into()),
            Some(Content::Text(text)) => ("text/plain", text.as_bytes().to_vec()),
            Some(Content::Base64(data)) => (
                "application/octet-stream",
                base64::prelude::BASE64_STANDARD
                    .decode(data)
                    .unwrap_or_default(),
            ),
            None => ("text/plain", Vec::new()),
        };
        let mut response = http::Response::builder()
            .status(status)
            .header(CONTENT_TYPE, media_type);
        if let (Ending::Redirected, Some(next)) = (&exchange.ending, exchanges.get(index + 1)) {
            response = response.header(LOCATION, &next.url);
        }
        responses.extend(response.body(body).ok().map(|response| Recorded {
            request: request_line(exchange),
            response,
        }));
    }
    responses
}

/// A URL that had a secret is recorded without it, so failing a match the next in order answers.
fn take_response(
    responses: &mut Vec<Recorded>,
    request: &reqwest::Request,
) -> http::Response<Vec<u8>> {
    if responses.is_empty() {
        let mut none = http::Response::new("the record has no more responses".into());
        *none.status_mut() = http::StatusCode::NOT_FOUND;
        return none;
    }
    let line = format!("{} {}", request.method(), request.url());
    let index = responses
        .iter()
        .position(|recorded| recorded.request == line);
    responses.remove(index.unwrap_or(0)).response
}

fn compare(then: &Call, now: &Call) -> Result<(), String> {
    // Requests that were made together may end in any order.
    let requests = |call: &Call| {
        let describe = |exchange: &Intercept| match exchange
            .request
            .as_ref()
            .and_then(|body| body.content.as_ref())
        {
            Some(Content::Json(json)) => format!("{} {json}", request_line(exchange)),
            Some(Content::Text(text) | Content::Base64(text)) => {
                format!("{} {text}", request_line(exchange))
            }
            None => request_line(exchange),
        };
        call.exchanges.iter().map(describe).collect::<Vec<_>>()
    };
    let mut missing = requests(then);
    for request in requests(now) {
        match (
            missing.iter().position(|recorded| *recorded == request),
            missing.first(),
        ) {
            (Some(index), _) => drop(missing.remove(index)),
            (None, Some(recorded)) => {
                return Err(format!(
                    "it sent {recorded:.300}, and now sends {request:.300}"
                ));
            }
            (None, None) => return Err(format!("it now also sends {request:.300}")),
        }
    }
    if let Some(recorded) = missing.first() {
        return Err(format!("it no longer sends {recorded:.300}"));
    }
    let is_same = |left: &Json, right: &Json| {
        let values = left.decode().ok().zip(right.decode().ok());
        values.is_some_and(|(left, right)| is_same_value(&left, &right))
    };
    let describe = |result: &CallResult| match result {
        CallResult::Output { value, .. } | CallResult::Delegated(value) => {
            format!("{:.300}", value.get())
        }
        CallResult::Error(error) | CallResult::Invalid(error) => format!("the error {error:.300}"),
    };
    match (&then.result, &now.result) {
        (CallResult::Output { value: was, .. }, CallResult::Output { value: is, .. })
            if is_same(was, is) =>
        {
            Ok(())
        }
        (was, is) if was == is => Ok(()),
        (was, is) => Err(format!(
            "it returned {}, and now returns {}",
            describe(was),
            describe(is)
        )),
    }
}
