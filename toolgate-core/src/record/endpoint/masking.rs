//! Secrets in the path of a URL. The index and the record hold such a segment as `{secret-DIGEST}`, which still tells
//! one webhook from another.

use std::borrow::Cow;
use std::ops::Range;

use percent_encoding::percent_decode_str;

use super::{Endpoint, Segment};
use crate::record::{Digest, Secrets};

const MASK_START: &str = "{secret-";
const MASK_DIGITS: usize = 32;
/// Shorter segments are taken for names and ids.
const MIN_TOKEN: usize = 16;
/// After one of these, as a segment or a label of the host, a token is all that it takes to use the webhook.
const HOOK_WORDS: [&str; 5] = ["hook", "hooks", "webhook", "webhooks", "webhookb2"];

impl Segment {
    /// What stands for a percent-decoded segment. Case is ignored, as it is by a revocation.
    pub(super) fn mask(segment: &[u8]) -> String {
        format!(
            "{MASK_START}{:.MASK_DIGITS$}}}",
            Digest::of(&segment.to_ascii_lowercase())
        )
    }

    pub(super) fn is_mask(segment: &[u8]) -> bool {
        let digits = segment
            .strip_prefix(MASK_START.as_bytes())
            .and_then(|rest| rest.strip_suffix(b"}"));
        digits.is_some_and(|digits| {
            digits.len() == MASK_DIGITS && digits.iter().all(u8::is_ascii_hexdigit)
        })
    }
}

impl Endpoint {
    /// The same entry, with each segment masked that holds one of these secrets.
    pub fn masked(&self, secrets: &Secrets) -> Self {
        let text = secrets.mask_path(&self.text).into_owned();
        Self {
            segments: super::segments(&text),
            text,
            ..self.clone()
        }
    }
}

impl Secrets {
    /// Masks a webhook's token in a URL, and each segment that holds one of these secrets.
    pub fn mask_path<'a>(&self, url: &'a str) -> Cow<'a, str> {
        mask(url, &self.find(url.as_bytes()))
    }

    /// Remembers a webhook's token, if `is_ours`. It is looked for only after the segment before it, since it was
    /// recognised by its form alone and may be a mere id.
    pub fn learn_webhook(&self, url: &str, mut is_ours: impl FnMut(&str) -> bool) {
        for token in webhook_tokens(url) {
            if is_ours(&url[token.clone()]) {
                self.learn_segment(url, token);
            }
        }
    }

    /// The same for each segment that looks like a token, for a URL that the application gave as a whole.
    pub fn learn_tokens_in_path(&self, url: &url::Url) {
        let url = url.as_str();
        for segment in path_segments(url).filter(|segment| is_token(&url[segment.clone()])) {
            self.learn_segment(url, segment);
        }
    }

    fn learn_segment(&self, url: &str, segment: Range<usize>) {
        let previous = url[..segment.start - 1].rfind('/').unwrap_or_default();
        self.learn_between(&url[previous..segment.start], &url[segment], "");
    }
}

/// Where each segment of the path is, in a whole URL or an entry.
fn path_segments(url: &str) -> impl Iterator<Item = Range<usize>> + Clone {
    let without_query = url.split(['?', '#']).next().unwrap_or(url);
    let starts = without_query.match_indices('/').map(|(slash, _)| slash + 1);
    let segments = without_query.split('/').skip(1);
    // The scheme's two slashes come first.
    starts
        .zip(segments)
        .skip(2)
        .map(|(start, segment)| start..start + segment.len())
}

/// Whether a segment looks made by a machine.
fn is_token(segment: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'=');
    let is_unlike_a_word = |byte: u8| byte.is_ascii_digit() || byte.is_ascii_uppercase();
    segment.len() >= MIN_TOKEN
        && segment.bytes().all(is_plain)
        && segment.bytes().any(is_unlike_a_word)
}

/// Where the tokens are, if the URL has the form of a webhook's.
fn webhook_tokens(url: &str) -> Vec<Range<usize>> {
    let is_hook_word = |word: &str| {
        HOOK_WORDS
            .iter()
            .any(|hook| hook.eq_ignore_ascii_case(word))
    };
    let host = url.split('/').nth(2).unwrap_or_default();
    let mut is_hook = host.split('.').any(is_hook_word);
    let mut before = [""; 3];
    let mut tokens = Vec::new();
    for place in path_segments(url) {
        let segment = &url[place.clone()];
        let is_secret = match before {
            // Slack's form, and Zapier's.
            ["services", team, bot] if team.starts_with('T') && bot.starts_with('B') => true,
            ["hooks", "catch", _] => true,
            // Telegram's is `bot123:TOKEN`.
            _ if segment.starts_with("bot")
                && segment
                    .split_once(':')
                    .is_some_and(|(_, key)| is_token(key)) =>
            {
                true
            }
            _ => is_hook && is_token(segment),
        };
        if is_secret && is_maskable(segment) {
            tokens.push(place);
        }
        is_hook |= is_hook_word(segment);
        before = [before[1], before[2], segment];
    }
    tokens
}

/// A wildcard or a mask holds nothing to hide.
fn is_maskable(segment: &str) -> bool {
    !segment.is_empty() && !segment.starts_with('{')
}

/// Masks a webhook's token, and the segments that these places of known secrets reach into.
pub(super) fn mask<'a>(url: &'a str, secrets: &[Range<usize>]) -> Cow<'a, str> {
    let mut hidden = webhook_tokens(url);
    for secret in secrets {
        let overlaps =
            |segment: &Range<usize>| segment.start < secret.end && secret.start < segment.end;
        let reached = path_segments(url)
            .filter(overlaps)
            .filter(|segment| is_maskable(&url[segment.clone()]));
        let tokens = reached
            .clone()
            .filter(|segment| is_token(&url[segment.clone()]));
        // Of a whole URL that is secret only the tokens are hidden, if it has any, so that the rest stays readable.
        let is_whole_url = url.as_bytes()[secret.clone()].starts_with(b"http");
        if is_whole_url && tokens.clone().next().is_some() {
            hidden.extend(tokens);
        } else {
            hidden.extend(reached);
        }
    }
    if hidden.is_empty() {
        return Cow::Borrowed(url);
    }
    hidden.sort_unstable_by_key(|segment| segment.start);
    hidden.dedup();
    let mut masked = url.to_owned();
    for segment in hidden.into_iter().rev() {
        let decoded = Cow::from(percent_decode_str(&url[segment.clone()]));
        masked.replace_range(segment, &Segment::mask(&decoded));
    }
    Cow::Owned(masked)
}

/// As much of a faulty entry as an error may quote: no user, password, query or webhook's token.
pub(super) fn quotable(entry: &str) -> String {
    let mut shown = mask(entry, &[]).into_owned();
    if let Some(query) = shown.find(['?', '#']) {
        shown.replace_range(query + 1.., "..");
    }
    let host = shown.find("://").map_or(0, |scheme| scheme + "://".len());
    if let Some(user) = shown[host..]
        .split('/')
        .next()
        .and_then(|authority| authority.rfind('@'))
    {
        shown.replace_range(host..host + user, "..");
    }
    shown.chars().take(200).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn masking_twice_is_masking_once_and_no_text_panics(
            url in "(POST |)(https?://|)(hooks\\.|é|u:p@|)a\\.test(/hooks|/catch|/services/T/B|/Tok3nTok3nTok3nTok3n|/\\{id\\}|/é|/|\\?|#|@){0,7}",
        ) {
            let secrets = Secrets::default();
            secrets.learn_webhook(&url, |_| true);
            let once = secrets.mask_path(&url);
            prop_assert_eq!(mask(&once, &[]), &*once);
            prop_assert!(!quotable(&url).contains("u:p"));
        }
    }
}
