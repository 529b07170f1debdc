//! Messages in the Standard Webhooks format: a typed JSON body, and an HMAC over it in the headers.

use anyhow::ensure;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine as _};
use hmac::{Hmac, KeyInit as _, Mac as _};
use reqwest::RequestBuilder;
use serde::Serialize;
use serde_json::Value;
use sha2::Sha256;
use toolgate::journal::{ApprovalEvent, News};
use toolgate::record::{CallId, Choice, KnownBy, PendingKind, Reason, Timestamp};
use toolgate::{ApprovalId, RunId};

use super::{Content, Site};

const VARIABLE: &str = "TOOLGATE_WEBHOOK_SECRET";
const MAX_SECRETS: usize = 4;

/// The keys that sign. There are several while one replaces another.
pub(super) struct Secrets(Vec<Hmac<Sha256>>);

impl Secrets {
    pub(super) fn from_env() -> anyhow::Result<Self> {
        Self::parse(&std::env::var(VARIABLE).unwrap_or_default())
    }

    fn parse(list: &str) -> anyhow::Result<Self> {
        let texts = list
            .split([',', ' ', '\n', '\r'])
            .filter(|text| !text.is_empty());
        let keys: Option<Vec<_>> = texts.map(key).collect();
        let keys = keys.unwrap_or_default();
        ensure!(
            !keys.is_empty(),
            "--webhook needs {VARIABLE}: `whsec_` and 24 to 64 bytes in base64, as from \
             `echo whsec_$(openssl rand -base64 32)`"
        );
        ensure!(
            keys.len() <= MAX_SECRETS,
            "{VARIABLE} may list at most {MAX_SECRETS} secrets"
        );
        Ok(Self(keys))
    }

    /// The time is that of this attempt, since a receiver refuses an old one.
    pub(super) fn sign(&self, request: RequestBuilder, id: &str, body: String) -> RequestBuilder {
        let seconds = Timestamp::now().millis() / 1000;
        request
            .header("webhook-id", id)
            .header("webhook-timestamp", seconds)
            .header("webhook-signature", self.signatures(id, seconds, &body))
            .body(body)
    }

    fn signatures(&self, id: &str, seconds: i64, body: &str) -> String {
        let signed = format!("{id}.{seconds}.{body}");
        let sign = |key: &Hmac<Sha256>| {
            let code = key.clone().chain_update(&signed).finalize();
            format!("v1,{}", BASE64_STANDARD.encode(code.into_bytes()))
        };
        self.0.iter().map(sign).collect::<Vec<_>>().join(" ")
    }
}

fn key(text: &str) -> Option<Hmac<Sha256>> {
    let encoded = text
        .strip_prefix("whsec_")
        .unwrap_or(text)
        .trim_end_matches('=');
    let bytes = BASE64_STANDARD_NO_PAD.decode(encoded).ok()?;
    if !(24..=64).contains(&bytes.len()) {
        return None;
    }
    Hmac::new_from_slice(&bytes).ok()
}

#[derive(Serialize)]
struct Message<'a> {
    r#type: &'static str,
    timestamp: Timestamp,
    data: Data<'a>,
}

/// The fields are listed one by one, so that nothing that is added to a question leaves unasked.
#[derive(Serialize)]
struct Data<'a> {
    id: ApprovalId,
    url: String,
    kind: PendingKind,
    org: &'a str,
    tenant: Option<&'a str>,
    run_id: RunId,
    call: CallId,
    agent: &'a str,
    actor: Option<&'a str>,
    tool: &'a str,
    expires_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    answer: Option<Given<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    args: Option<&'a Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasons: Option<&'a [Reason]>,
    /// Why an approved call could not run.
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<&'a str>,
}

#[derive(Serialize)]
struct Given<'a> {
    choice: Choice,
    by: &'a str,
    known_by: KnownBy,
    /// It ended the question. Under a quorum the earlier approvals do not.
    is_final: bool,
    is_edited: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    args: Option<&'a Value>,
}

pub(super) fn body(site: &Site, news: &News, content: Content) -> String {
    let call = &news.record.call;
    let has_arguments = content == Content::Arguments;
    let (r#type, answer) = match &news.event {
        ApprovalEvent::Waiting => ("approval.waiting", None),
        ApprovalEvent::Answered(answer) => ("approval.answered", Some(&**answer)),
        ApprovalEvent::Lapsed => ("approval.lapsed", None),
        ApprovalEvent::NotRun => ("approval.not_run", None),
    };
    let answer = answer.map(|answer| Given {
        choice: answer.choice,
        by: &answer.by,
        known_by: answer.known_by,
        is_final: news.record.answer.as_ref() == Some(answer),
        is_edited: answer.args.is_some(),
        note: answer.note.as_deref().filter(|_| has_arguments),
        args: answer.args.as_deref().filter(|_| has_arguments),
    });
    let has_cause = has_arguments && news.event == ApprovalEvent::NotRun;
    let data = Data {
        id: call.id,
        url: site.link(news),
        kind: call.kind,
        org: site.store.org(),
        tenant: call.tenant.as_deref(),
        run_id: call.run_id,
        call: call.call,
        agent: &call.agent,
        actor: call.actor.as_ref().map(|actor| actor.id.as_str()),
        tool: &call.tool,
        expires_at: call.expires_at,
        answer,
        args: has_arguments.then_some(&call.args),
        reasons: has_arguments.then_some(&call.reasons),
        cause: news.record.not_run.as_deref().filter(|_| has_cause),
    };
    let message = Message {
        r#type,
        timestamp: news.at,
        data,
    };
    serde_json::to_string(&message).expect("a message has only string keys, so it encodes")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_that_is_short_or_not_base64_is_refused_without_being_shown() {
        let good = format!("whsec_{}", BASE64_STANDARD.encode([7; 32]));
        assert_eq!(
            Secrets::parse(&format!("{good}, {good}\n"))
                .unwrap()
                .0
                .len(),
            2
        );
        for list in [
            String::new(),
            "whsec_hunter2hunter2".into(),
            format!("{good},hunter2!"),
        ] {
            let message = Secrets::parse(&list).err().unwrap().to_string();
            assert!(message.contains("openssl rand") && !message.contains("hunter2"));
        }
    }
}
