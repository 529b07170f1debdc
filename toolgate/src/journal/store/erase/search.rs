//! Looks for a text in a run, however its events spell it.

use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::journal::StoreError;
use crate::journal::store::sql::{Sql, params};
use crate::journal::store::{RunRow, for_each_line};
use crate::record::{fold_name, for_each_leaf};

/// A shorter text would be found in ids and common words.
const MIN_CHARS: usize = 4;
/// A number with more digits may not come out of a JSON parser as it was written.
const MAX_EXACT_DIGITS: usize = 15;

/// The fields of a stored record whose JSON is someone else's, keys and all.
const FREE_FIELDS: [&str; 10] = [
    "actor",
    "args",
    "claimed",
    "content",
    "delegated",
    "native",
    "output",
    "recorded",
    "request",
    "response",
];
/// The fields whose text only toolgate chooses.
const OWN_FIELDS: [&str; 21] = [
    "at",
    "approval",
    "call",
    "choice",
    "created_at",
    "definition",
    "event",
    "expires_at",
    "first_call",
    "gate",
    "kind",
    "known_by",
    "policy_version",
    "run",
    "run_id",
    "salt",
    "signature",
    "thread",
    "trust",
    "verdict",
    "version",
];

pub(super) struct Needle(String);

impl Needle {
    pub(super) fn new(text: &str) -> Result<Self, StoreError> {
        let folded = fold(text.trim());
        if folded.chars().count() < MIN_CHARS {
            return Err(StoreError::Refused(format!(
                "give a text of at least {MIN_CHARS} characters, since a shorter one is in most runs"
            )));
        }
        Ok(Self(folded))
    }

    /// Whether a text has it: as it is, encoded as in a URL, or in JSON that the text holds.
    pub(super) fn is_in(&self, text: &str) -> bool {
        let has = |text: &str| fold(text).contains(&self.0);
        let is_in_url = || has(&percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy());
        let is_in_json = || serde_json::from_str(text).is_ok_and(|value| self.is_in_value(&value));
        has(text) || text.contains(['%', '+']) && is_in_url() || text.contains('\\') && is_in_json()
    }

    fn is_in_value(&self, value: &Value) -> bool {
        let mut is_found = false;
        for_each_leaf(value, &mut |leaf| {
            is_found = is_found || self.is_in(&leaf.text())
        });
        is_found
    }

    /// Like [`Self::is_in_value`], but passes over toolgate's own words and ids. `Ling` is not in every `ruling`.
    fn is_in_content(&self, record: &Value) -> bool {
        let is_in_field = |(name, value): (&String, &Value)| {
            let is_our_name = name
                .bytes()
                .all(|byte| byte.is_ascii_lowercase() || byte == b'_');
            if FREE_FIELDS.contains(&name.as_str()) {
                self.is_in_value(value)
            } else if OWN_FIELDS.contains(&name.as_str()) && value.is_string() {
                false
            } else {
                !is_our_name && self.is_in(name) || self.is_in_content(value)
            }
        };
        match record {
            Value::Object(fields) => fields.iter().any(is_in_field),
            Value::Array(items) => items.iter().any(|item| self.is_in_content(item)),
            Value::Bool(_) => false,
            other => self.is_in_value(other),
        }
    }

    fn is_in_record(&self, body: &[u8]) -> bool {
        let is_long_number =
            self.0.len() > MAX_EXACT_DIGITS && self.0.bytes().all(|byte| byte.is_ascii_digit());
        match serde_json::from_slice::<Value>(body) {
            Ok(record) if !is_long_number => self.is_in_content(&record),
            _ => self.is_in(&String::from_utf8_lossy(body)),
        }
    }

    pub(super) fn is_in_run(
        &self,
        sql: &mut dyn Sql,
        org: &str,
        row: &RunRow,
    ) -> Result<bool, StoreError> {
        let summary = &row.summary;
        let names = [
            Some(&summary.agent),
            summary.tenant.as_ref(),
            summary.session.as_ref(),
            row.cancelled_by.as_ref(),
        ];
        let mut is_found = names.into_iter().flatten().any(|name| self.is_in(name));
        for_each_line(sql, row.no, |_, _, body| {
            is_found = is_found || self.is_in_record(body);
            Ok(())
        })?;
        let answers = "SELECT w.body FROM toolgate_approvals a CROSS JOIN toolgate_answers w
                       WHERE a.run = ?1 AND w.org = ?2 AND w.approval = a.id";
        for mut answer in sql.query(answers, params![row.no, org])? {
            is_found = is_found || self.is_in_record(&answer.bytes()?);
        }
        Ok(is_found)
    }
}

fn fold(text: &str) -> String {
    if text.is_ascii() {
        text.to_ascii_lowercase()
    } else {
        fold_name(text)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_name_is_not_found_in_toolgates_own_words() {
        let is_found = |name, event: Value| {
            let body = json!({"event": event}).to_string();
            Needle::new(name).unwrap().is_in_record(body.as_bytes())
        };
        let decided = |args| json!({"decided": {"args": args, "ruling": {"verdict": "ALLOW"}}});
        assert!(!is_found("Ling", decided(json!({}))) && !is_found("Allo", decided(json!({}))));
        assert!(!is_found("Paus", json!("paused")));
        assert!(is_found("Ling", decided(json!({"ling": 5}))));
        assert!(is_found("Ling", decided(json!({"kind": "for Ling"}))));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_text_is_found_in_each_spelling_that_an_event_has(text in "[a-zé@\"\\\\/]{2}[a-zé @\"\n]{0,8}[a-z]{2}") {
            let needle = Needle::new(&text).unwrap();
            let arguments = json!({"to": format!("Dear {}!", text.to_uppercase())}).to_string();
            let url = format!("https://shop.test/?{}", serde_urlencoded::to_string([("q", &text)]).unwrap());
            for spelling in [json!([text]), json!({"arguments": arguments}), json!({"url": url})] {
                let body = json!({"event": spelling}).to_string();
                prop_assert!(needle.is_in_record(body.as_bytes()), "{}", body);
            }
            let other = json!({"event": 1, "salt": text}).to_string();
            prop_assert!(!needle.is_in_record(other.as_bytes()));
        }
    }
}
