//! Records each exchange once, however it ends: read to the end, dropped, or outlived by its call.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use base64::Engine as _;
use parking_lot::Mutex;
use reqwest::header::{CONTENT_TYPE, HeaderMap};
use serde_json::Value;
use sha2::Digest as _;

use super::redact::Redactor;
use super::{Client, HttpError, Network};
use crate::journal::RunLog;
use crate::record::{Body, CallId, Content, Digest, Ending, Event, Hasher, Intercept, Json, MAX_SECRET, Secrets};

/// A larger body is recorded as its digest alone.
pub(super) const MAX_KEPT: usize = 1 << 20;

/// On whose behalf requests are made, and for how long they may be.
pub(crate) struct Scope {
    pub(crate) network: Arc<Network>,
    pub(crate) secrets: Arc<Secrets>,
    agent: Arc<str>,
    action: Arc<str>,
    call: Option<(CallId, Arc<Value>)>,
    open: Mutex<Option<Open>>,
}

struct Open {
    log: RunLog,
    drafts: BTreeMap<u64, Draft>,
    next: u64,
    /// The secret fields of the clients that were used.
    named: Vec<String>,
    /// Requests that may have changed something, and got no answer.
    unanswered: Vec<(String, String)>,
}

/// Ends a scope when it is dropped.
pub(crate) struct ScopeGuard(pub(crate) Arc<Scope>);

impl Drop for ScopeGuard {
    fn drop(&mut self) {
        let Some(open) = self.0.open.lock().take() else { return };
        open.drafts.into_values().for_each(|draft| self.0.record(&open.log, draft, Ending::Unread));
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
            next: 0,
            named: Vec::new(),
            unanswered: Vec::new(),
        }));
        Arc::new(Self {
            network: network.clone(),
            secrets: secrets.clone(),
            agent: agent.clone(),
            action: action.clone(),
            call,
            open,
        })
    }

    /// Removes from a tool's output the fields that its clients name as secret.
    pub(crate) fn redact(&self, output: Json) -> Json {
        match self.open.lock().as_ref().filter(|open| !open.named.is_empty()) {
            Some(Open { named, .. }) => Redactor { secrets: &self.secrets, named, args: None }.output(output),
            None => output,
        }
    }

    /// A request that may have changed something and got no answer.
    pub(crate) fn unanswered(&self) -> Option<String> {
        self.open.lock().as_ref()?.unanswered.first().map(|(method, url)| format!("{method} {url}"))
    }

    pub(super) fn log(&self) -> Result<RunLog, HttpError> {
        self.open.lock().as_ref().map(|open| open.log.clone()).ok_or(HttpError::CallEnded)
    }

    pub(super) fn redactor<'a>(&'a self, client: &'a Client) -> Redactor<'a> {
        Redactor {
            secrets: &self.secrets,
            named: &client.secret_fields,
            args: self.call.as_ref().map(|(_, args)| &**args),
        }
    }

    fn record(&self, log: &RunLog, draft: Draft, ending: Ending) {
        let response = draft.response.finish(&self.redactor(&draft.client));
        log.append(Event::Exchanged(Box::new(Intercept {
            agent: self.agent.clone(),
            action_name: self.action.clone(),
            call: self.call.as_ref().map(|(call, _)| *call),
            method: draft.method,
            url: draft.url,
            status: draft.status,
            request: draft.request,
            response,
            ending,
            duration_us: draft.started.elapsed().as_micros().try_into().unwrap_or(u64::MAX),
        })));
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
    id: u64,
}

impl Exchange {
    pub(super) fn begin(
        scope: &Arc<Scope>,
        client: &Arc<Client>,
        request: &reqwest::Request,
        body: &[u8],
    ) -> Result<Self, HttpError> {
        let redactor = scope.redactor(client);
        redactor.headers(request.headers());
        // The body goes first: a secret that it names may stand in the URL too.
        let body = (!body.is_empty()).then(|| describe(&redactor.body(body, is_form(request.headers()))));
        let (url, method) = (redactor.url(request.url()), request.method().to_string());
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
        for name in &client.secret_fields {
            if !open.named.contains(name) {
                open.named.push(name.clone());
            }
        }
        open.next += 1;
        open.drafts.insert(open.next, draft);
        Ok(Self { scope: scope.clone(), url, id: open.next })
    }

    fn draft<T>(&self, change: impl FnOnce(&mut Draft) -> T) -> Result<T, HttpError> {
        self.scope
            .open
            .lock()
            .as_mut()
            .and_then(|open| open.drafts.get_mut(&self.id))
            .map(change)
            .ok_or(HttpError::CallEnded)
    }

    /// Notes whether the request is out with no answer, if it is of a kind that changes things and a call made it.
    pub(super) fn awaits_answer(&self, awaits: bool) {
        if let Some(Open { drafts, unanswered, .. }) =
            self.scope.open.lock().as_mut().filter(|_| self.scope.call.is_some())
            && let Some(Draft { method, url, .. }) = drafts.get(&self.id)
            && !matches!(method.as_str(), "GET" | "HEAD" | "OPTIONS")
        {
            let request = (method.clone(), url.clone());
            match unanswered.iter().rposition(|known| *known == request) {
                _ if awaits => unanswered.push(request),
                Some(at) => drop(unanswered.remove(at)),
                None => {}
            }
        }
    }

    pub(super) fn answered(&self, response: &reqwest::Response) -> Result<(), HttpError> {
        self.draft(|draft| {
            self.scope.redactor(&draft.client).headers(response.headers());
            (draft.status, draft.response.is_form) = (Some(response.status().as_u16()), is_form(response.headers()));
        })
    }

    pub(super) fn received(&self, chunk: &[u8]) -> Result<(), HttpError> {
        self.draft(|draft| draft.response.push(chunk, &self.scope.secrets))
    }

    pub(super) fn withhold(&self, withheld: bool) {
        let _ = self.draft(|draft| draft.response.withheld = withheld);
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

    pub(super) fn blocked(&self, detail: String) -> HttpError {
        let (url, org) = (self.url.clone(), self.scope.network.store.org().to_owned());
        self.fail(super::Blocked { url, org, detail: self.scope.secrets.scrub_text(detail) }.into())
    }

    pub(super) fn broke(&self, error: reqwest::Error) -> HttpError {
        let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        if let Some(forbidden) = causes.find_map(|cause| cause.downcast_ref::<super::address::ForbiddenAddress>()) {
            return self.blocked(forbidden.0.clone());
        }
        let url = self.url.clone();
        self.fail(match error.is_timeout() {
            true => HttpError::Timeout { url },
            false => HttpError::Connection { url, cause: self.scope.secrets.scrub_text(crate::tls::describe(error)) },
        })
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.end(Ending::Unread);
    }
}

pub(super) fn is_form(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/x-www-form-urlencoded"))
}

/// A response's body as it arrives, in bounded memory.
#[derive(Default)]
struct Capture {
    size: u64,
    /// All of it, or once it is too large, enough of its end to find a secret that spans two chunks.
    kept: Vec<u8>,
    overflow: Option<Box<Hasher>>,
    holds_secret: bool,
    is_form: bool,
    withheld: bool,
}

impl Capture {
    fn push(&mut self, chunk: &[u8], secrets: &Secrets) {
        self.size += chunk.len() as u64;
        self.kept.extend_from_slice(chunk);
        if self.kept.len() > MAX_KEPT {
            self.holds_secret |= secrets.occurs_in(&self.kept);
            let passed = self.kept.len() - MAX_SECRET * 3;
            self.overflow.get_or_insert_default().update(&self.kept[..passed]);
            self.kept.drain(..passed);
        }
    }

    fn finish(self, redactor: &Redactor<'_>) -> Option<Body> {
        if self.withheld {
            return Some(Body { size: self.size, digest: None, content: None });
        }
        let Some(hasher) = self.overflow else {
            return (self.size > 0).then(|| describe(&redactor.body(&self.kept, self.is_form)));
        };
        let is_clean =
            !self.holds_secret && !self.is_form && redactor.named.is_empty() && !redactor.secrets.occurs_in(&self.kept);
        Some(Body {
            size: self.size,
            digest: is_clean.then(|| Digest(hasher.chain_update(&self.kept).finalize().into())),
            content: None,
        })
    }
}

fn describe(bytes: &[u8]) -> Body {
    let content = (bytes.len() <= MAX_KEPT).then(|| match std::str::from_utf8(bytes) {
        Ok(text) => Json::parse(text).map_or_else(|_| Content::Text(text.to_owned()), Content::Json),
        Err(_) => Content::Base64(base64::prelude::BASE64_STANDARD.encode(bytes)),
    });
    Body { size: bytes.len() as u64, digest: Some(Digest::of(bytes)), content }
}
