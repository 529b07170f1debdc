//! Decisions and approvals as OCSF API Activity events, one to a line. They hold no arguments and no notes.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{Context as _, ensure};
use serde::Serialize;
use serde_json::{Value, json};
use toolgate::journal::{Period, RunRecord};
use toolgate::record::{CallId, Choice, Event, Judgement, Start, Timestamp};
use toolgate::{Answer, ApprovalId, Store, Verdict};

use crate::output::{self, Progress};

const VERSION: &str = "1.4.0";
const CATEGORY: u32 = 6;
const CLASS: u32 = 6003;
/// None of create, read, update and delete says what a verdict is.
const OTHER_ACTIVITY: u32 = 99;

/// The profile `security_control`'s word for what was done.
#[derive(Clone, Copy)]
enum Disposition {
    Allowed = 1,
    Blocked = 2,
    Approved = 8,
    Delayed = 14,
    Logged = 17,
    Rejected = 25,
    Error = 27,
}

impl Disposition {
    fn of_ruling(judged: &Judgement) -> Self {
        match judged.ruling.verdict {
            Verdict::Allow => Self::Allowed,
            Verdict::Defer => Self::Delayed,
            Verdict::Deny if judged.ruling.is_fault() => Self::Error,
            Verdict::Deny => Self::Blocked,
        }
    }

    fn of_answer(answer: &Answer) -> Self {
        match answer.choice {
            Choice::Approved => Self::Approved,
            Choice::Rejected | Choice::Expired => Self::Rejected,
            Choice::Happened | Choice::DidNotHappen => Self::Logged,
        }
    }

    /// Its `action_id`: allowed, denied or observed.
    fn action(self) -> u8 {
        match self {
            Self::Allowed | Self::Approved => 1,
            Self::Blocked | Self::Delayed | Self::Rejected | Self::Error => 2,
            Self::Logged => 3,
        }
    }

    /// Its `severity_id`: informational, low or medium.
    fn severity(self) -> u8 {
        match self {
            Self::Allowed | Self::Approved | Self::Logged => 1,
            Self::Delayed | Self::Rejected => 2,
            Self::Blocked | Self::Error => 3,
        }
    }
}

/// What differs between a decision and an answer.
struct Step<'a> {
    /// The same in every export that has this step.
    uid: String,
    activity: &'static str,
    at: Timestamp,
    call: CallId,
    tool: &'a str,
    agent: &'a str,
    user: Option<&'a str>,
    disposition: Disposition,
    message: String,
    details: Details<'a>,
}

/// What OCSF has no field for.
#[derive(Serialize)]
#[serde(untagged)]
enum Details<'a> {
    Decision {
        rules: Vec<&'a str>,
        policy_version: Option<&'a str>,
    },
    Answer {
        known_by: toolgate::record::KnownBy,
        groups: &'a [String],
        edited: bool,
    },
}

pub(super) async fn export(
    store: &Store,
    period: Period,
    mut to: impl Write,
) -> anyhow::Result<()> {
    let keys = store.trusted_keys().await?;
    let mut progress = Progress::new("runs exported");
    let mut runs = 0;
    let mut unverified = 0;
    let mut written = Ok(());
    let export_run = async |record: RunRecord| {
        runs += 1;
        progress.set(runs);
        match record.verify(&keys) {
            Ok(()) if written.is_ok() => written = write_run(store, &record, period, &mut to).await,
            Ok(()) => {}
            Err(error) => {
                unverified += 1;
                output::note(format_args!("warning: {error}"));
            }
        }
    };
    store.each_run_in(period, export_run).await?;
    written
        .and_then(|()| Ok(to.flush()?))
        .context("cannot write the export")?;
    ensure!(
        unverified == 0,
        "runs that do not verify, and were left out: {unverified}"
    );
    Ok(())
}

async fn write_run(
    store: &Store,
    record: &RunRecord,
    period: Period,
    to: &mut impl Write,
) -> anyhow::Result<()> {
    let Some(start) = record.start() else {
        return Ok(());
    };
    let mut write = |step: Step<'_>| -> io::Result<()> {
        if period.contains(step.at) {
            serde_json::to_writer(&mut *to, &event(record.org(), start, &step))?;
            to.write_all(b"\n")?;
        }
        Ok(())
    };
    let mut judged_calls: HashMap<CallId, &Arc<Judgement>> = HashMap::new();
    let mut unanswered = Vec::new();
    for (seq, entry) in record.entries().iter().enumerate() {
        match &entry.event {
            Event::Decided(judged) => {
                judged_calls.insert(judged.call, judged);
                write(decision(start, judged, seq, entry.at))?;
            }
            Event::Asked(asked) => unanswered.push(asked.id),
            Event::Answered {
                call,
                approval,
                answer: given,
            }
            | Event::PartlyApproved {
                call,
                approval,
                answer: given,
            } if let Some(judged) = judged_calls.get(call) => {
                unanswered.retain(|id| id != approval);
                write(answer(judged, *approval, given))?;
            }
            _ => {}
        }
    }
    // An answer joins its run only when a worker takes it up, and that may be never.
    for id in unanswered {
        let asked = store.approval(id).await?;
        let Some(judged) = judged_calls.get(&asked.call.call) else {
            continue;
        };
        for given in asked.approvals.iter().chain(&asked.answer) {
            write(answer(judged, id, given))?;
        }
    }
    Ok(())
}

fn decision<'a>(start: &'a Start, judged: &'a Judgement, seq: usize, at: Timestamp) -> Step<'a> {
    let deciding = judged
        .ruling
        .deciding()
        .and_then(|opinion| opinion.decision());
    let rules = deciding.into_iter().flat_map(|decision| &decision.rules);
    Step {
        uid: format!("{}/{seq}", start.run),
        activity: "Tool Call Decision",
        at,
        call: judged.call,
        tool: &judged.tool,
        agent: &judged.agent,
        user: start.actor.as_ref().map(|actor| actor.id.as_str()),
        disposition: Disposition::of_ruling(judged),
        message: format!("{} {}", judged.ruling.verdict, judged.tool),
        details: Details::Decision {
            rules: rules.map(|rule| rule.name.as_str()).collect(),
            policy_version: deciding.map(|decision| decision.policy_version.as_str()),
        },
    }
}

fn answer<'a>(judged: &'a Judgement, approval: ApprovalId, answer: &'a Answer) -> Step<'a> {
    Step {
        uid: format!("{approval}/{}/{}", answer.at.millis(), answer.by),
        activity: "Tool Call Approval",
        at: answer.at,
        call: judged.call,
        tool: &judged.tool,
        agent: &judged.agent,
        user: Some(&answer.by),
        disposition: Disposition::of_answer(answer),
        message: format!("{} was {}", judged.tool, answer.choice),
        details: Details::Answer {
            known_by: answer.known_by,
            groups: &answer.groups,
            edited: answer.args.is_some(),
        },
    }
}

fn event(org: &str, start: &Start, step: &Step<'_>) -> Value {
    let mut event = json!({
        "category_uid": CATEGORY,
        "class_uid": CLASS,
        "activity_id": OTHER_ACTIVITY,
        "activity_name": step.activity,
        "type_uid": CLASS * 100 + OTHER_ACTIVITY,
        "time": step.at.millis(),
        "severity_id": step.disposition.severity(),
        "action_id": step.disposition.action(),
        "disposition_id": step.disposition as u8,
        "message": step.message,
        "metadata": {
            "version": VERSION,
            "profiles": ["security_control"],
            "product": {"name": "toolgate", "vendor_name": "toolgate", "version": env!("CARGO_PKG_VERSION")},
            "uid": step.uid,
            "correlation_uid": start.run,
            "log_name": org,
        },
        "actor": {"app_name": step.agent},
        "api": {"operation": step.tool, "request": {"uid": format!("{}/{}", start.run, step.call)}},
        "src_endpoint": {"name": step.agent},
        "unmapped": step.details,
    });
    if let Some(user) = step.user {
        event["actor"]["user"] = json!({"name": user});
    }
    if let Some(session) = &start.session {
        event["actor"]["session"] = json!({"uid": session});
    }
    if let Some(tenant) = &start.tenant {
        event["metadata"]["tenant_uid"] = json!(tenant);
    }
    event
}
