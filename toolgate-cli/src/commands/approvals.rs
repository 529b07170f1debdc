//! `toolgate approvals`: the calls that wait for a person.

use std::sync::Arc;

use anyhow::{Context, ensure};
use serde_json::Value;
use toolgate::journal::{ApprovalRecord, Role, Token};
use toolgate::record::{KnownBy, PendingKind, Timestamp, is_same_person};
use toolgate::{Answer, ApprovalId, PendingCall, Store};

use crate::moment::Moment;
use crate::output::{self, Output, Table, count, short};
use crate::place::Place;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// List the calls that wait, oldest first
    List {
        /// List those that have their answer instead
        #[arg(long)]
        answered: bool,
        /// Only those asked since a date, or within a span such as 7d
        #[arg(long, value_name = "WHEN", requires = "answered")]
        since: Option<Moment>,
    },
    /// Show one call in full, answered or not
    Show {
        /// The approval's id, or a unique start of it
        id: String,
    },
    /// Let a call run, once
    Approve {
        #[command(flatten)]
        reply: Reply,
        /// Values to run it with in place of its own, as a JSON object; a rule must name them as `editable`
        #[arg(long, value_name = "JSON", value_parser = edited_values)]
        args: Option<Value>,
        /// Also approve later calls of this tool to the same destinations in this session, if a rule has `remember`
        #[arg(long)]
        remember: bool,
        /// Also vouch for its destinations for the rest of the session, as if the user had named them
        #[arg(long)]
        vouch: bool,
    },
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
    /// Your token, which shows who you are and in which groups; a rule with `approvers` or `quorum` needs one
    #[arg(
        long,
        value_name = "TOKEN",
        env = "TOOLGATE_TOKEN",
        hide_env_values = true
    )]
    token: Option<String>,
    /// Why
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
}

impl Command {
    pub(crate) async fn run(self, place: &Place, output: Output) -> anyhow::Result<()> {
        let store = match self {
            Self::List { .. } | Self::Show { .. } => place.open_to_read().await?,
            _ => place.open_existing().await?,
        };
        if matches!(self, Self::List { .. }) {
            super::mcp::find_lost_calls(place).await;
        }
        let (Reply { id, options }, answer) = match self {
            Self::List {
                answered: false, ..
            } => return list_waiting(&store, output).await,
            Self::List { since, .. } => {
                let since = since.map_or_else(Timestamp::default, |since| since.start(store.now()));
                let records = store.answered(since).await?;
                return output.show(&records, || answered_table(&records));
            }
            Self::Show { id } => {
                let record = store.approval(store.find_approval(&id).await?).await?;
                return output.show(&record, || details(&record, store.now()));
            }
            Self::Approve {
                reply,
                args,
                remember,
                vouch,
            } => {
                let mut answer = Answer::approve("");
                answer.args = args.map(Arc::new);
                answer.remember = remember;
                answer.vouch = vouch;
                (reply, answer)
            }
            Self::Reject(reply) => (reply, Answer::reject("")),
        };
        options
            .answer(&store, store.find_approval(&id).await?, answer, output)
            .await
    }
}

fn edited_values(text: &str) -> Result<Value, String> {
    match serde_json::from_str(text) {
        Ok(object @ Value::Object(_)) => Ok(object),
        _ => Err(r#"give a JSON object, such as '{"amount": 50}'"#.into()),
    }
}

async fn list_waiting(store: &Store, output: Output) -> anyhow::Result<()> {
    let inbox = store.inbox().await?;
    let pending: Vec<_> = inbox
        .waiting
        .into_iter()
        .map(|record| record.call)
        .collect();
    output.show(&pending, || table(&pending))?;
    for ApprovalRecord { call, not_run, .. } in &inbox.not_run {
        let cause = not_run.as_deref().unwrap_or_default();
        output::note(format_args!(
            "warning: {} ({}) was approved and could not run: {cause}",
            short(call.id),
            call.tool
        ));
    }
    for failure in &inbox.unverified {
        output::note(format_args!(
            "warning: run {} is not shown, since it does not verify: {}",
            failure.run, failure.problem
        ));
    }
    for halt in store.halts().await? {
        output::note(format_args!("warning: {halt}"));
    }
    Ok(())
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
    /// Gives `answer` under this person's name.
    pub(crate) async fn answer(
        self,
        store: &Store,
        id: ApprovalId,
        mut answer: Answer,
        output: Output,
    ) -> anyhow::Result<()> {
        answer.note = self.note;
        let mut store = store.clone();
        match self.token.filter(|token| !token.trim().is_empty()) {
            None => {
                answer.by = self.person.name()?;
                answer.known_by = KnownBy::TypedName;
            }
            Some(secret) => {
                let token = store.token(Token::digest(&secret)).await?;
                let token = token.context("that token is not known, or was revoked")?;
                ensure!(
                    token.role.includes(Role::Approver),
                    "answering needs the role `approver`, and that token has `{}`",
                    token.role
                );
                let is_theirs = self
                    .person
                    .by
                    .is_none_or(|by| is_same_person(&by, &token.name));
                ensure!(is_theirs, "that token is {}'s; leave out --by", token.name);
                if let Some(tenant) = &token.tenant {
                    store = store.for_tenant(tenant);
                }
                answer.by = token.name;
                answer.groups = token.groups;
                answer.known_by = KnownBy::Token;
            }
        }
        store.answer(id, answer).await?;
        let record = store.approval(id).await?;
        let PendingCall {
            tool, args, run_id, ..
        } = &record.call;
        output.show(&record, || match &record.answer {
            Some(answer) => vec![
                format!(
                    "{tool}({}) is {}.",
                    answer.args.as_ref().unwrap_or(args),
                    answer.choice
                ),
                format!("Run {run_id} goes on when it is resumed."),
            ],
            None => {
                let mut lines = vec![format!(
                    "Your approval of {tool}({args}) is recorded, and it still waits."
                )];
                lines.extend(needs(&record));
                lines
            }
        })
    }
}

/// What each rule that names its approvers still waits for.
pub(crate) fn needs(record: &ApprovalRecord) -> Vec<String> {
    let mut lines = Vec::new();
    for requirement in &record.call.requirements {
        let missing = requirement.missing(&record.approvals);
        if missing > 0 {
            let who = requirement
                .approvers
                .as_ref()
                .map(|condition| format!(", where {condition}"));
            let more = if missing < requirement.quorum as usize {
                "more approval"
            } else {
                "approval"
            };
            lines.push(format!(
                "Rule {} needs {}{}.",
                requirement.rule,
                count(missing, more),
                who.unwrap_or_default()
            ));
        }
    }
    lines
}

fn answered_table(records: &[ApprovalRecord]) -> Table<6> {
    let mut table = Table::new(
        ["ID", "ANSWERED", "ANSWER", "BY", "TOOL", "ARGUMENTS"],
        "No question has been answered.",
    );
    for record in records {
        let Some(answer) = &record.answer else {
            continue;
        };
        let agreeing = record
            .approvals
            .iter()
            .filter(|earlier| earlier.choice == answer.choice);
        let names: Vec<_> = agreeing
            .chain([answer])
            .map(|answer| answer.by.as_str())
            .collect();
        let args = answer.args.as_ref().unwrap_or(&record.call.args);
        table.row([
            &short(record.call.id),
            &answer.at,
            &answer.choice,
            &names.join(", "),
            &record.call.tool,
            args,
        ]);
    }
    table
}

fn describe(answer: &Answer) -> String {
    format!(
        "{} by {} at {}, known by {}",
        answer.choice, answer.by, answer.at, answer.known_by
    )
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
        (Some(answer), _) => describe(answer),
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
    if let Some(edited) = record
        .answer
        .as_ref()
        .and_then(|answer| answer.args.as_ref())
    {
        fields.push(("edited to", edited.to_string()));
    }
    if let Some(cause) = &record.not_run {
        fields.push(("did not run", cause.clone()));
    }
    fields.extend(
        record
            .approvals
            .iter()
            .map(|approval| ("so far", describe(approval))),
    );
    if record.answer.is_none() {
        fields.extend(needs(record).into_iter().map(|need| ("needs", need)));
    }
    if let Some(tenant) = &call.tenant {
        fields.push(("tenant", tenant.to_string()));
    }
    fields.push(("run", call.run_id.to_string()));
    fields.push(("agent", call.agent.to_string()));
    if let Some(actor) = &call.actor {
        fields.push(("actor", actor.id.clone()));
    }
    fields.push(("tool", call.tool.to_string()));
    fields.push(("arguments", call.args.to_string()));
    fields.push(("side effects", call.side_effects.join(", ")));
    for editable in &call.editable {
        fields.push((
            "editable",
            format!("{} ({})", editable.argument, editable.rule),
        ));
    }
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
    for each in &call.vouchable {
        if let Some(source) = &each.first_seen {
            fields.push((
                "first seen",
                format!("{} in the output of {source}", each.value),
            ));
        }
    }
    if let Some(leak) = &call.leak {
        fields.push(("private data", leak.to_string()));
    }
    if let Some(expiry) = call.expires_at {
        fields.push(("expires", expiry.to_string()));
    }
    output::fields(fields)
}
