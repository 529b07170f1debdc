//! `toolgate approvals`: the calls that wait for a person.

use anyhow::Context;
use toolgate::journal::ApprovalRecord;
use toolgate::record::{Choice, PendingKind, Timestamp};
use toolgate::{Answer, ApprovalId, PendingCall, Store};

use crate::output::{Output, Table, short};
use crate::place::Place;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// List the calls that wait, oldest first
    List,
    /// Show one call in full, answered or not
    Show {
        /// The approval's id, or a unique start of it
        id: String,
    },
    /// Let a call run, once
    Approve(Reply),
    /// Refuse a call; the model reads the note
    Reject(Reply),
}

#[derive(clap::Args)]
pub(crate) struct Reply {
    /// The approval's id, or a unique start of it
    id: String,
    #[command(flatten)]
    options: AnswerOptions,
}

/// Who acts.
#[derive(clap::Args)]
pub(crate) struct Person {
    /// Who you are, for the record [default: the OS user]
    #[arg(long, value_name = "NAME")]
    by: Option<String>,
}

/// Who answers, and why.
#[derive(clap::Args)]
pub(crate) struct AnswerOptions {
    #[command(flatten)]
    person: Person,
    /// Why
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
}

impl Command {
    pub(crate) async fn run(self, place: &Place, output: Output) -> anyhow::Result<()> {
        let store = place.open_existing().await?;
        let (Reply { id, options }, choice) = match self {
            Self::List => {
                let pending = store.pending().await?;
                return output.show(&pending, || table(&pending));
            }
            Self::Show { id } => {
                let record = store.approval(store.find_approval(&id).await?).await?;
                return output.show(&record, || details(&record, store.now()));
            }
            Self::Approve(reply) => (reply, Choice::Approved),
            Self::Reject(reply) => (reply, Choice::Rejected),
        };
        options
            .answer(&store, store.find_approval(&id).await?, choice, output)
            .await
    }
}

impl Person {
    pub(crate) fn name(self) -> anyhow::Result<String> {
        let name = self
            .by
            .map_or_else(whoami::username, Ok)
            .ok()
            .filter(|name| !name.trim().is_empty());
        name.context("there is no name to put on the record; give one with --by")
    }
}

impl AnswerOptions {
    pub(crate) async fn answer(
        self,
        store: &Store,
        id: ApprovalId,
        choice: Choice,
        output: Output,
    ) -> anyhow::Result<()> {
        let mut answer = Answer::new(choice, self.person.name()?);
        answer.note = self.note;
        let PendingCall {
            tool, args, run_id, ..
        } = store.answer(id, answer).await?;
        output.show(&store.approval(id).await?, || {
            [
                format!("{tool}({args}) is {choice}."),
                format!("Run {run_id} goes on when it is resumed."),
            ]
        })
    }
}

fn table(pending: &[PendingCall]) -> Table<6> {
    let mut table = Table::new(
        ["ID", "RUN", "ASKED", "QUESTION", "TOOL", "ARGUMENTS"],
        "No call waits for a person.",
    );
    for call in pending {
        let question = match call.kind {
            PendingKind::Approval => "may it run?",
            PendingKind::UnknownOutcome => "did it happen?",
        };
        table.row([
            &short(call.id),
            &short(call.run_id),
            &call.created_at,
            &question,
            &call.tool,
            &call.args,
        ]);
    }
    table
}

fn details(record: &ApprovalRecord, now: Timestamp) -> Vec<String> {
    let call = &record.call;
    let status = match (&record.answer, call.kind) {
        (Some(answer), _) => format!("{} by {} at {}", answer.choice, answer.by, answer.at),
        _ if !record.open => "withdrawn, since its run has ended".into(),
        _ if call.is_expired(now) => "expired".into(),
        (None, PendingKind::Approval) if call.needs_other_person => {
            "waits for someone other than its actor".into()
        }
        (None, PendingKind::Approval) => "waits for approval".into(),
        (None, PendingKind::UnknownOutcome) => {
            "started and left no result; see `toolgate runs resolve`".into()
        }
    };
    let mut fields = vec![("id", call.id.to_string()), ("status", status)];
    if let Some(answer) = &record.answer
        && let Some(note) = &answer.note
    {
        fields.push(("note", note.clone()));
    }
    fields.push(("run", call.run_id.to_string()));
    fields.push(("agent", call.agent.to_string()));
    if let Some(actor) = &call.actor {
        fields.push(("actor", actor.id.clone()));
    }
    fields.push(("tool", call.tool.to_string()));
    fields.push(("arguments", call.args.to_string()));
    fields.push(("side effects", call.side_effects.join(", ")));
    for reason in &call.reasons {
        let rule = reason
            .rule
            .as_ref()
            .map(|rule| format!(", {rule}"))
            .unwrap_or_default();
        fields.push(("reason", format!("{} ({}{rule})", reason.text, reason.gate)));
    }
    for question in &call.questions {
        fields.push(("question", question.clone()));
    }
    for value in &call.unvouched {
        fields.push(("not vouched", value.clone()));
    }
    if let Some(expiry) = call.expires_at {
        fields.push(("expires", expiry.to_string()));
    }
    crate::output::fields(fields)
}
