//! Records each exchange once, however it ends: read to the end, dropped, or outlived by its call.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use base64::Engine as _;
use parking_lot::Mutex;

use serde_json::Value;
use sha2::Digest as _;

use super::config::Peer;
use super::error::BlockedBy;
use super::limits::is_query;
use super::outcome::{PossibleEffects, is_refusal};
use super::redact::{Author, BodyKind, CallTraffic, Redactor};
use super::{CallLimits, Client, HttpError, Network};
use crate::journal::RunLog;
use crate::record::{
    Body, CallId, Content, Digest, Ending, Event, Hasher, Intercept, Json, MAX_SECRET, Secrets,
};

/// A larger body is recorded as its digest alone.
pub(super) const MAX_KEPT: usize = 1 << 20;

/// On whose behalf requests are made, and for how long they may be.
pub(crate) struct Scope {
    pub(crate) network: Arc<Network>,
    pub(crate) secrets: Arc<Secrets>,
    agent: Arc<str>,
    action: Arc<str>,
    call: Option<(CallId, CallTraffic)>,
    /// Set for a tool that is handed clients, before it starts.
    pub(super) limits: OnceLock<CallLimits>,
    /// `None` once the scope has ended. No request starts after that.
    open: Mutex<Option<Open>>,
}

struct Open {
    log: RunLog,
    /// The exchanges that are not yet recorded, by id. Whoever removes one records it, so each is recorded once.
    drafts: BTreeMap<u64, Draft>,
    last_id: u64,
    effects: PossibleEffects,
}

/// Ends a scope when it is dropped.
pub(crate) struct ScopeGuard(pub(crate) Arc<Scope>);

impl Drop for ScopeGuard {
    fn drop(&mut self) {
        let Some(open) = self.0.open.lock().take() else {
            return;
        };
        for draft in open.drafts.into_values() {
            self.0.record(&open.log, draft, Ending::Unread);
        }
    }
}

impl Scope {
    pub(crate) fn new(
        network: &Arc<Network>,
        secrets: &Arc<Secrets>,
        log: &RunLog,
        agent: &Arc<str>,
        action: &Arc<str>,
        call: Option<(CallId, Arc<Value>)>,
    ) -> Arc<Self> {
        let open = Mutex::new(Some(Open {
            log: log.clone(),
            drafts: BTreeMap::new(),
            last_id: 0,
            effects: PossibleEffects::default(),
        }));
        Arc::new(Self {
            network: network.clone(),
            secrets: secrets.clone(),
            agent: agent.clone(),
            action: action.clone(),
            call: call.map(|(id, args)| (id, CallTraffic::new(args))),
            limits: OnceLock::new(),
            open,
        })
    }

    /// Holds every request from now on to a tool's declaration.
    pub(crate) fn limit_to(&self, limits: CallLimits) {
        self.limits.get_or_init(|| limits);
    }

    pub(crate) fn run_id(&self) -> Result<crate::record::RunId, HttpError> {
        Ok(self.log()?.id())
    }

    /// Removes from a tool's output the secret fields of the bodies that it hands on.
    pub(crate) fn redact(&self, output: Json) -> Json {
        let Some(clean) = self
            .traffic()
            .and_then(|traffic| traffic.redact(output.get()))
        else {
            return output;
        };
        Json::parse(&clean).unwrap_or_else(|_| Json::from(clean.as_str()))
    }

    /// The same for the text of a tool's error.
    pub(crate) fn redact_error(&self, error: String) -> String {
        self.traffic()
            .and_then(|traffic| traffic.redact(&error))
            .unwrap_or(error)
    }

    /// What became of the call's requests that may have changed something, such as "POST https://a.test/ got 504".
    /// It is `None` if each was clearly refused, or never left.
    pub(crate) fn unanswered(&self) -> Option<String> {
        self.open.lock().as_ref()?.effects.describe()
    }

    /// The same, only if one of a tool's own requests had no clear answer. Even a tool that succeeds cannot know then.
    pub(crate) fn in_doubt(&self) -> Option<String> {
        self.limits.get()?;
        let open = self.open.lock();
        let effects = &open.as_ref()?.effects;
        effects.is_any_in_doubt().then(|| effects.describe())?
    }

    fn traffic(&self) -> Option<&CallTraffic> {
        self.call.as_ref().map(|(_, traffic)| traffic)
    }

    pub(super) fn log(&self) -> Result<RunLog, HttpError> {
        self.open
            .lock()
            .as_ref()
            .map(|open| open.log.clone())
            .ok_or(HttpError::CallEnded)
    }

    pub(super) fn redactor<'a>(&'a self, client: &'a Client, author: Author) -> Redactor<'a> {
        Redactor {
            secrets: &self.secrets,
            client,
            traffic: self.traffic(),
            author,
        }
    }

    fn record(&self, log: &RunLog, draft: Draft, ending: Ending) {
        let response = draft
            .response
            .finish(&self.redactor(&draft.client, Author::Server));
        let mut intercept = Intercept::new(
            self.agent.clone(),
            self.action.clone(),
            draft.method,
            draft.url,
            ending,
        );
        intercept.call = self.call.as_ref().map(|(call, _)| *call);
        intercept.status = draft.status;
        intercept.request = draft.request;
        intercept.response = response;
        intercept.duration_us = draft
            .started
            .elapsed()
            .as_micros()
            .try_into()
            .unwrap_or(u64::MAX);
        log.append(Event::Exchanged(Box::new(intercept)));
    }
}

struct Draft {
    client: Arc<Client>,
    method: String,
    url: String,
    started: Instant,
    request: Option<Body>,
    status: Option<u16>,
    response: Capture,
}

/// One request under way. Dropping it records what there is.
pub(super) struct Exchange {
    pub(super) scope: Arc<Scope>,
    /// The URL without its secrets.
    pub(super) url: String,
    client: Arc<Client>,
    id: u64,
}

impl Exchange {
    pub(super) fn begin(
        scope: &Arc<Scope>,
        client: &Arc<Client>,
        request: &reqwest::Request,
        body: &[u8],
        author: Author,
    ) -> Result<Self, HttpError> {
        let redactor = scope.redactor(client, author);
        redactor.learn_from_headers(request.headers());
        // The body goes first: a secret that it names may stand in the URL too.
        let body = if body.is_empty() {
            None
        } else {
            // A page that the model has read must not get to name the application's secrets.
            let writer = match client.peer {
                Peer::Model => Author::Server,
                Peer::Api | Peer::Mcp => author,
            };
            let kind = BodyKind::of(request.headers());
            Some(describe(&scope.redactor(client, writer).body(body, kind)))
        };
        let url = redactor.url(request.url());
        let method = request.method().to_string();
        let draft = Draft {
            client: client.clone(),
            method,
            url: url.clone(),
            started: Instant::now(),
            request: body,
            status: None,
            response: Capture::default(),
        };
        let mut open = scope.open.lock();
        let open = open.as_mut().ok_or(HttpError::CallEnded)?;
        if let Some(traffic) = scope.traffic() {
            traffic.add_names(&client.secret_fields);
        }
        open.last_id += 1;
        let id = open.last_id;
        open.drafts.insert(id, draft);
        Ok(Self {
            scope: scope.clone(),
            url,
            client: client.clone(),
            id,
        })
    }

    fn update_draft(&self, change: impl FnOnce(&mut Draft)) -> Result<(), HttpError> {
        let mut open = self.scope.open.lock();
        let draft = open
            .as_mut()
            .and_then(|open| open.drafts.get_mut(&self.id))
            .ok_or(HttpError::CallEnded)?;
        change(draft);
        Ok(())
    }

    fn update_effects(&self, change: impl FnOnce(&mut PossibleEffects)) {
        if let Some(open) = self.scope.open.lock().as_mut() {
            change(&mut open.effects);
        }
    }

    /// Notes that the request is about to leave. From here on it may have changed something, unless it is a query.
    pub(super) fn sending(&self, request: &reqwest::Request) {
        let method = request.method();
        if self.scope.call.is_some() && !method.is_safe() && !is_query(&self.client, request) {
            self.update_effects(|requests| requests.add(self.id, request, &self.url));
        }
    }

    /// Takes that back, for a request that got no connection.
    pub(super) fn never_left(&self) {
        self.update_effects(|requests| requests.remove(self.id));
    }

    pub(super) fn answered(&self, response: &reqwest::Response) -> Result<(), HttpError> {
        let status = response.status();
        // An MCP server's answer carries the tool's own result, which says how the call went.
        if is_refusal(status) || (self.client.peer == Peer::Mcp && status.is_success()) {
            self.update_effects(|requests| requests.remove(self.id));
        } else {
            self.update_effects(|requests| requests.answered(self.id, status));
        }
        if let Some(traffic) = self.scope.traffic() {
            traffic.received(response.headers().values().map(|value| value.as_bytes()));
        }
        self.response_redactor()
            .learn_from_headers(response.headers());
        self.update_draft(|draft| {
            draft.status = Some(status.as_u16());
            draft.response.kind = BodyKind::of(response.headers());
        })
    }

    pub(super) fn received(&self, chunk: &[u8]) -> Result<(), HttpError> {
        if let Some(traffic) = self.scope.traffic() {
            traffic.received([chunk]);
        }
        self.update_draft(|draft| draft.response.push(chunk, &self.response_redactor()))
    }

    fn response_redactor(&self) -> Redactor<'_> {
        self.scope.redactor(&self.client, Author::Server)
    }

    /// The text of an error without the secrets that this client knows of.
    pub(super) fn scrub(&self, text: String) -> String {
        self.response_redactor().text(text)
    }

    pub(super) fn withhold(&self, withheld: bool) {
        let _ = self.update_draft(|draft| draft.response.withheld = withheld);
    }

    pub(super) fn end(&self, ending: Ending) {
        // The lock is kept while recording, so that a call cannot end ahead of its exchange's record.
        if let Some(open) = self.scope.open.lock().as_mut()
            && let Some(draft) = open.drafts.remove(&self.id)
        {
            self.scope.record(&open.log, draft, ending);
        }
    }

    /// Records the error as the ending, and hands it back.
    pub(super) fn fail(&self, error: HttpError) -> HttpError {
        self.end(match &error {
            HttpError::Blocked(blocked) => Ending::Blocked(blocked.detail.clone()),
            other => Ending::Failed(other.to_string()),
        });
        error
    }

    /// Fails for the index's reason.
    pub(super) fn blocked(&self, detail: String) -> HttpError {
        self.refuse(BlockedBy::Index, self.scrub(detail))
    }

    /// Fails for a fault in the request itself.
    pub(super) fn unsafe_to_send(&self, problem: &str) -> HttpError {
        self.refuse(BlockedBy::Request, problem.to_owned())
    }

    fn refuse(&self, by: BlockedBy, detail: String) -> HttpError {
        let org = self.scope.network.store.org().to_owned();
        self.fail(
            super::Blocked {
                url: self.url.clone(),
                org,
                detail,
                by,
            }
            .into(),
        )
    }

    pub(super) fn transport_failed(&self, error: reqwest::Error) -> HttpError {
        let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| {
            error.source()
        });
        if let Some(forbidden) =
            causes.find_map(|cause| cause.downcast_ref::<super::address::ForbiddenAddress>())
        {
            return self.blocked(forbidden.0.clone());
        }
        let url = self.url.clone();
        if error.is_timeout() {
            return self.fail(HttpError::Timeout { url });
        }
        self.fail(HttpError::Connection {
            url,
            cause: self.scrub(crate::tls::describe(error)),
        })
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.end(Ending::Unread);
    }
}

/// A response's body as it arrives, in bounded memory.
#[derive(Default)]
struct Capture {
    size: u64,
    /// All of it, or once it is too large, enough of its end to find a secret that spans two chunks.
    kept: Vec<u8>,
    overflow: Option<Box<Hasher>>,
    holds_secret: bool,
    kind: BodyKind,
    withheld: bool,
}

impl Capture {
    fn push(&mut self, chunk: &[u8], redactor: &Redactor<'_>) {
        self.size += chunk.len() as u64;
        self.kept.extend_from_slice(chunk);
        if self.kept.len() > MAX_KEPT {
            self.holds_secret |= redactor.finds_secret_in(&self.kept, self.kind);
            // Percent-encoding makes a secret up to three times as long.
            let passed = self.kept.len() - MAX_SECRET * 3;
            self.overflow
                .get_or_insert_default()
                .update(&self.kept[..passed]);
            self.kept.drain(..passed);
        }
    }

    fn finish(self, redactor: &Redactor<'_>) -> Option<Body> {
        if self.withheld {
            return Some(Body::new(self.size, None, None));
        }
        let Some(hasher) = self.overflow else {
            return (self.size > 0).then(|| describe(&redactor.body(&self.kept, self.kind)));
        };
        let holds_secret = redactor.finds_secret_in(&self.kept, self.kind) || self.holds_secret;
        // A digest would confirm a guess at a secret, so it is kept only for a body that cannot have held one.
        let is_clean = !holds_secret
            && self.kind != BodyKind::Form
            && redactor.client.secret_fields.is_empty();
        let digest = is_clean.then(|| Digest(hasher.chain_update(&self.kept).finalize().into()));
        Some(Body::new(self.size, digest, None))
    }
}

fn describe(bytes: &[u8]) -> Body {
    let content = (bytes.len() <= MAX_KEPT).then(|| match std::str::from_utf8(bytes) {
        Ok(text) => {
            Json::parse(text).map_or_else(|_| Content::Text(text.to_owned()), Content::Json)
        }
        Err(_) => Content::Base64(base64::prelude::BASE64_STANDARD.encode(bytes)),
    });
    Body::new(bytes.len() as u64, Some(Digest::of(bytes)), content)
}
