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

    /// `field` is the part of a stored record that is not toolgate's own making, if only a part is.
    fn is_in_record(&self, body: &[u8], field: &str) -> bool {
        let is_long_number =
            self.0.len() > MAX_EXACT_DIGITS && self.0.bytes().all(|byte| byte.is_ascii_digit());
        match serde_json::from_slice::<Value>(body) {
            Ok(record) if !is_long_number => {
                self.is_in_value(record.pointer(field).unwrap_or(&record))
            }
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
            is_found = is_found || self.is_in_record(body, "/event");
            Ok(())
        })?;
        let answers = "SELECT w.body FROM toolgate_approvals a CROSS JOIN toolgate_answers w
                       WHERE a.run = ?1 AND w.org = ?2 AND w.approval = a.id";
        for mut answer in sql.query(answers, params![row.no, org])? {
            is_found = is_found || self.is_in_record(&answer.bytes()?, "");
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

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_text_is_found_in_each_spelling_that_an_event_has(text in "[a-zé@\"\\\\/]{2}[a-zé @\"\n]{0,8}[a-z]{2}") {
            let needle = Needle::new(&text).unwrap();
            let arguments = json!({"to": format!("Dear {}!", text.to_uppercase())}).to_string();
            let url = format!("https://shop.test/?{}", serde_urlencoded::to_string([("q", &text)]).unwrap());
            for spelling in [json!([text]), json!({"arguments": arguments}), json!({"url": url})] {
                let body = json!({"event": spelling}).to_string();
                prop_assert!(needle.is_in_record(body.as_bytes(), "/event"), "{}", body);
            }
            let other = json!({"event": 1, "salt": text}).to_string();
            prop_assert!(!needle.is_in_record(other.as_bytes(), "/event"));
        }
    }
}
