//! Tells from a parameter's name whether it holds prose: what is written or looked for, and not where it goes.

/// A parameter whose name ends in one of these words does.
const ENDINGS: &[&str] = &[
    "body",
    "comment",
    "content",
    "contents",
    "description",
    "message",
    "prompt",
    "query",
    "reason",
    "subject",
    "summary",
    "text",
];
/// So do these whole names, which editing tools use.
const NAMES: &[&str] = &["old_string", "new_string", "old_str", "new_str"];

/// Whether a parameter of this name holds prose, which may mention a path or an address without being aimed at it.
pub fn holds_prose(name: &str) -> bool {
    ends_in_one_of(name, ENDINGS) || NAMES.contains(&name)
}

/// Whether the last word of `file_text`, `file-text` or `fileText` is among these.
pub fn ends_in_one_of(name: &str, words: &[&str]) -> bool {
    let start = name.rfind(|c: char| !c.is_ascii_lowercase()).unwrap_or(0);
    let last_word = name[start..].trim_start_matches(['_', '-']);
    words
        .iter()
        .any(|word| word.eq_ignore_ascii_case(last_word))
}
