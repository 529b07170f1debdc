//! What differs between two texts, word by word.

use std::time::Duration;

use maud::{Markup, html};
use similar::{ChangeTag, TextDiff};

use super::Lines;

/// Past this, the diff is still right, and only coarser.
const TIMEOUT: Duration = Duration::from_millis(100);

/// All of both texts, with what was removed and added set off.
pub(in crate::serve) fn diff(old: &str, new: &str) -> Markup {
    let diff = TextDiff::configure().timeout(TIMEOUT).diff_words(old, new);
    let mut parts: Vec<(ChangeTag, String)> = Vec::new();
    for change in diff.iter_all_changes() {
        match parts.last_mut() {
            Some((tag, text)) if *tag == change.tag() => text.push_str(change.value()),
            _ => parts.push((change.tag(), change.value().to_owned())),
        }
    }
    html! {
        p.diff {
            @for (tag, text) in &parts {
                @match tag {
                    ChangeTag::Equal => (Lines(text)),
                    ChangeTag::Delete => del.bad { (Lines(text)) },
                    ChangeTag::Insert => ins.good { (Lines(text)) },
                }
            }
        }
    }
}
