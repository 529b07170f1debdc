//! One question of the inbox, with all that is needed to answer it.

use std::collections::{BTreeSet, HashMap};

use maud::{Markup, PreEscaped, html};
use toolgate::journal::{ApprovalRecord, Role, StoreError};
use toolgate::record::{Choice, Digest, PendingCall, PendingKind, RunKind, Timestamp};
use toolgate::{Store, ToolSpec};

use super::{answer_form, failure, receipt, warnings};
use crate::commands::approvals::needs;
use crate::serve::App;
use crate::serve::access::Visitor;
use crate::serve::problem::Problem;
use crate::serve::view::{self, Line, Lines, Tone};

const MAX_PROMPT: usize = 600;
/// Where a card's arguments go. No other text can pass for it, since a `<` in text is escaped.
const ARGUMENTS: &str = "<!--arguments-->";
pub(super) const NEEDS_ROLE: &str = "answering needs the role `approver`";

/// Every definition that a tool has had, by its digest.
pub(super) struct Specs(HashMap<Digest, ToolSpec>);

impl Specs {
    pub(super) async fn load(store: &Store) -> Result<Self, StoreError> {
        Ok(Self(store.tool_versions().await?.into_iter().collect()))
    }

    /// The arguments that say where a call of this definition lands.
    pub(super) fn destinations(&self, definition: Digest) -> &[String] {
        self.0
            .get(&definition)
            .map_or(&[], |spec| &spec.destinations)
    }

    /// About how many bytes a call's arguments take on its card, or `None` if that is more than `most`.
    pub(super) fn size_within(&self, call: &PendingCall, most: u64) -> Option<u64> {
        let size = view::arguments_size(&call.args, self.destinations(call.definition), most);
        (size <= most).then_some(size)
    }
}

/// Which answers a visitor may give, and why no others.
enum Rights {
    All,
    OnlyReject(String),
    Nothing(String),
}

impl Rights {
    async fn of(
        store: &Store,
        visitor: &Visitor,
        record: &ApprovalRecord,
    ) -> Result<Self, Problem> {
        let call = &record.call;
        if !visitor.role.includes(Role::Approver) {
            return Ok(Self::Nothing(NEEDS_ROLE.into()));
        }
        let refusal = async |choice| match store.check_answer(call.id, visitor.answer(choice)).await
        {
            Ok(()) => Ok(None),
            Err(error @ StoreError::Database { .. }) => Err(error),
            Err(error) => Ok(Some(
                error
                    .to_string()
                    .replace(&format!("cannot answer {}: ", call.id), ""),
            )),
        };
        if call.kind == PendingKind::UnknownOutcome {
            return Ok(refusal(Choice::Happened)
                .await?
                .map_or(Self::All, Self::Nothing));
        }
        let why_not = match visitor.check_not_own(call) {
            Ok(()) => refusal(Choice::Approved).await?,
            Err(problem) => Some(problem.detail),
        };
        Ok(match why_not {
            None => Self::All,
            Some(why_not) if refusal(Choice::Rejected).await?.is_none() => {
                Self::OnlyReject(why_not)
            }
            Some(why_not) => Self::Nothing(why_not),
        })
    }
}

/// A question as one visitor sees it.
pub(super) struct Card<'a> {
    record: &'a ApprovalRecord,
    specs: &'a Specs,
    now: Timestamp,
    /// `None` once it no longer waits.
    rights: Option<Rights>,
    limits: Markup,
}

impl<'a> Card<'a> {
    pub(super) async fn load(
        app: &App,
        visitor: &Visitor,
        record: &'a ApprovalRecord,
        specs: &'a Specs,
    ) -> Result<Self, Problem> {
        let store = app.store_for(visitor);
        let mut card = Self {
            record,
            specs,
            now: store.now(),
            rights: None,
            limits: html! {},
        };
        if !record.open || record.answer.is_some() || record.call.is_expired(card.now) {
            return Ok(card);
        }
        card.rights = Some(Rights::of(&store, visitor, record).await?);
        let policy = app.guard.current_policy().await;
        card.limits = match policy.limit_totals(&store, &record.call).await {
            Ok(totals) => warnings::limits(
                &totals,
                record.policy_version.as_deref() != Some(&policy.version()),
            ),
            Err(error) => {
                html! { p.notice.bad { "The total behind its limit is not known: " (Line(&error.to_string())) } }
            }
        };
        Ok(card)
    }

    pub(super) fn waits(&self) -> bool {
        self.rights.is_some()
    }

    /// All of it, with an empty form.
    pub(super) fn whole(&self) -> Markup {
        PreEscaped(self.fill_in(self.outline(&[]).0, 0))
    }

    /// Writes the arguments, of about `size` bytes, into markup that holds this card's [`Self::outline`].
    ///
    /// Each template that wraps markup copies it. So they come last, and are written once.
    pub(super) fn fill_in(&self, html: String, size: u64) -> String {
        let Some((before, after)) = html.split_once(ARGUMENTS) else {
            return html;
        };
        let call = &self.record.call;
        let destinations = self.specs.destinations(call.definition);
        let mut filled = String::with_capacity(html.len() + size as usize);
        filled.push_str(before);
        // Never cut: what is left out would be approved unseen.
        view::write_arguments(&call.args, destinations, usize::MAX, &mut filled);
        filled.push_str(after);
        filled
    }

    /// All but its arguments, with its form filled in as in `fields`. It must go through [`Self::fill_in`].
    pub(super) fn outline(&self, fields: &[(String, String)]) -> Markup {
        let record = self.record;
        let call = &record.call;
        let destinations = self.specs.destinations(call.definition);
        let spec = self.specs.0.get(&call.definition);
        self.article(html! {
            div.warnings {
                (warnings::of(call, destinations))
                div.stack id={ "l-" (call.id) } data-live=[self.waits().then_some("swap")] { (self.limits) }
            }
            div.halves {
                section {
                    h3 { @if call.kind == PendingKind::Approval { "The call" } @else { "What may have happened" } }
                    (PreEscaped(ARGUMENTS))
                }
                section {
                    h3 { "What the tool does" }
                    @if let Some(spec) = spec.filter(|spec| !spec.description.is_empty()) { p { (Lines(&spec.description)) } }
                    p.effects { span.muted { "Side effects " } (view::effects(&call.side_effects)) }
                    @if !call.requirements.is_empty() { div id={ "a-" (call.id) } data-live="swap" { (approvers(record)) } }
                    h3 { "Who asked" }
                    p {
                        (view::actor(call.actor.as_deref()))
                        small { @if let Some(tenant) = &call.tenant { "tenant " (Line(tenant)) " · " } "agent " (Line(&call.agent)) " · run " (view::run_link(call.run_id)) " · " (call.call) }
                    }
                    @if let Some(prompt) = &record.prompt { blockquote { (view::clipped(prompt, MAX_PROMPT)) } }
                }
            }
            footer {
                @if !self.waits() || !record.approvals.is_empty() { (receipt::of(record, destinations, self.now)) }
                (self.actions(fields))
            }
        })
    }

    /// For a call that is too long for a list.
    pub(super) fn stub(&self) -> Markup {
        let id = self.record.call.id;
        self.gist(html! {
            "This call is too long for the list. " a href={ "/approvals/" (id) } { "Open it" } " to read all of it and answer."
        })
    }

    /// For a call that is too long for a page of its own.
    pub(super) fn too_long(&self) -> Markup {
        let id = self.record.call.id;
        self.gist(html! {
            "This call is too long for a page. Read it with " code { "toolgate approvals show " (id) } ", and answer it there."
        })
    }

    /// It has no form, since it does not show all that would be approved.
    fn gist(&self, next: Markup) -> Markup {
        let call = &self.record.call;
        self.article(html! {
            div.halves.whole { p { (view::gist(&call.args, self.specs.destinations(call.definition))) } }
            footer { p { (next) } }
        })
    }

    fn article(&self, content: Markup) -> Markup {
        let call = &self.record.call;
        let address = format!("/approvals/{}", call.id);
        html! {
            article.card.question.done[!self.waits()] id={ "q-" (call.id) } data-href=(address) tabindex="-1" {
                header {
                    h2 { a.address href=(address) title="This call's own page" { code { (Line(&call.tool)) } } }
                    @if self.waits() { (kind_badge(call.kind)) } @else { (view::badge(Tone::Plain, "No longer waiting")) }
                    span.when id={ "t-" (call.id) } data-live="swap" {
                        (view::relative(call.created_at))
                        @if let Some(expiry) = call.expires_at.filter(|_| self.waits()) { " · lapses " (view::relative(expiry)) }
                    }
                    // In the receipt, which takes the buttons' place, the second tap of a double one would follow it.
                    @if !self.waits() { a.follow href={ "/runs/" (call.run_id) } { "Follow the run" } }
                }
                (content)
            }
        }
    }

    fn actions(&self, fields: &[(String, String)]) -> Markup {
        let call = &self.record.call;
        let why_not = match &self.rights {
            None => return failure::written(fields),
            Some(Rights::Nothing(why_not)) => {
                return html! { (refusal(why_not)) (failure::written(fields)) };
            }
            Some(Rights::OnlyReject(why_not)) => Some(why_not),
            Some(Rights::All) => None,
        };
        let may_approve = why_not.is_none();
        html! {
            @if let Some(why_not) = why_not { (refusal(why_not)) }
            @if may_approve && call.kind == PendingKind::Approval && self.record.run_kind == RunKind::Session {
                p.muted { "An approval does not run this call. Its client must send it again, unless it is still waiting." }
            }
            form.actions method="post" action={ "/approvals/" (call.id) } data-guard {
                @if may_approve { (answer_form::options(call, fields)) }
                // In a one-line field, Enter would press the first button.
                textarea name="note" rows="1" aria-label="Note" placeholder="Add a note (optional)" {
                    @if let Some(note) = answer_form::sent(fields, "note") { "\n" (note) }
                }
                @match call.kind {
                    PendingKind::Approval => {
                        button name="choice" value="rejected" { "Reject" }
                        @if may_approve { button.primary name="choice" value="approved" { "Approve" } }
                    },
                    PendingKind::UnknownOutcome => {
                        button name="choice" value="did_not_happen" { "It did not happen" }
                        button name="choice" value="happened" { "It happened" }
                    },
                }
            }
        }
    }
}

pub(super) fn kind_badge(kind: PendingKind) -> Markup {
    match kind {
        PendingKind::Approval => view::badge(Tone::Wait, "Needs approval"),
        PendingKind::UnknownOutcome => view::badge(Tone::Bad, "Outcome unknown"),
    }
}

pub(super) fn refusal(why_not: &str) -> Markup {
    html! { p.muted.refusal { "Not yours to approve: " (Line(why_not)) "." } }
}

/// Who has approved, and who still must.
fn approvers(record: &ApprovalRecord) -> Markup {
    let earlier = record
        .call
        .requirements
        .iter()
        .flat_map(|requirement| &requirement.approved_by);
    let names: BTreeSet<_> = earlier
        .chain(record.approvals.iter().map(|answer| &answer.by))
        .collect();
    html! {
        @if !record.call.requirements.is_empty() {
            h3 { "Who must approve" }
            @for need in needs(record) { p { (Line(&need)) } }
            @for name in names { p { (view::badge(Tone::Good, "approved")) " " (Line(name)) } }
        }
    }
}
