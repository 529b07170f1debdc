//! Short messages for an incoming webhook of Slack's.
//!
//! Slack reads `<!channel>` as a mention and `<url|words>` as a link, and makes links of bare URLs. So all that comes
//! from a run is escaped and sent as plain text, and the only markup is toolgate's own link.

use serde_json::{Value, json};
use toolgate::journal::{ApprovalEvent, News};
use toolgate::record::PendingKind;
use toolgate::visible;

use super::{Content, Site};

/// Slack refuses a section of more than 3,000 characters.
const MAX_SECTION: usize = 2900;

/// `None` for a call that no longer waits by the time that people would be asked to look at it.
pub(super) fn body(site: &Site, news: &News, content: Content) -> Option<String> {
    let record = &news.record;
    let call = &record.call;
    let (headline, outcome) = match &news.event {
        ApprovalEvent::Waiting if !record.open || record.answer.is_some() => return None,
        ApprovalEvent::Waiting if call.kind == PendingKind::UnknownOutcome => (
            "A call's outcome is unknown",
            "started and left no result. Did it happen?".to_owned(),
        ),
        ApprovalEvent::Waiting => (
            "A call waits for approval",
            "waits for approval.".to_owned(),
        ),
        ApprovalEvent::Answered(answer) => {
            let edited = if answer.args.is_some() {
                ", with other arguments"
            } else {
                ""
            };
            let is_final = record.answer.as_ref() == Some(answer);
            let rest = if is_final {
                ""
            } else {
                " It needs more approvals."
            };
            (
                "A call was answered",
                format!("was {} by {}{edited}.{rest}", answer.choice, answer.by),
            )
        }
        ApprovalEvent::NotRun => (
            "An approved call could not run",
            "was approved, and could not run.".to_owned(),
        ),
        ApprovalEvent::Lapsed => (
            "A call has lapsed",
            "was not approved in time, and will not run.".to_owned(),
        ),
    };
    let mut sentence = format!("{}, called by {}", call.tool, call.agent);
    if let Some(actor) = &call.actor {
        sentence += &format!(" for {}", actor.id);
    }
    if let Some(tenant) = &call.tenant {
        sentence += &format!(" of {tenant}");
    }
    let mut blocks = vec![plain_section(&format!("{sentence}, {outcome}"))];
    if content == Content::Arguments {
        blocks.push(plain_section(&call.args.to_string()));
        let more = match &news.event {
            ApprovalEvent::Waiting => call.reasons.first().map(|reason| &reason.text),
            ApprovalEvent::Answered(answer) => answer.note.as_ref(),
            ApprovalEvent::NotRun => record.not_run.as_ref(),
            ApprovalEvent::Lapsed => None,
        };
        blocks.extend(
            more.filter(|text| !text.is_empty())
                .map(|text| plain_section(text)),
        );
    }
    let link = format!("<{}|Open in toolgate>", site.link(news));
    blocks.push(
        json!({"type": "section", "text": {"type": "mrkdwn", "text": link, "verbatim": true}}),
    );
    // `text` is for notifications. Slack reads markup in it, so it has nothing from the run.
    let message =
        json!({"text": headline, "blocks": blocks, "unfurl_links": false, "unfurl_media": false});
    Some(message.to_string())
}

fn plain_section(text: &str) -> Value {
    json!({"type": "section", "text": {"type": "plain_text", "text": escaped(text), "emoji": false}})
}

fn escaped(text: &str) -> String {
    let start: String = text.chars().take(MAX_SECTION + 1).collect();
    let mut escaped = String::new();
    for character in visible(&start).chars() {
        if escaped.len() >= MAX_SECTION {
            return escaped + "… (cut)";
        }
        match character {
            '&' => escaped.push_str("&amp;"),
            '<' => escaped.push_str("&lt;"),
            '>' => escaped.push_str("&gt;"),
            _ => escaped.push(character),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_has_no_markup_and_fits_a_section() {
        assert_eq!(
            escaped("<!channel> &amp; \u{202e}"),
            r"&lt;!channel&gt; &amp;amp; \u{202e}"
        );
        for piece in ["x", "<", "é", "\u{200b}"] {
            let long = escaped(&piece.repeat(5000));
            assert!(long.len() < 3000 && long.ends_with("(cut)"), "{piece}");
        }
    }
}
