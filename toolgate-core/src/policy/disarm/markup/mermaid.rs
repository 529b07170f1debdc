//! Takes made-up pictures out of Mermaid's shapes, such as `A@{ img: "https://.." }`. What the braces hold is YAML.

use std::sync::LazyLock;

use regex::Regex;

use super::{Ahead, MayShow, Step, Undecided, is_kept};

/// The key of a picture, or an escape that could spell it.
static MAY_LOAD: LazyLock<Regex> = LazyLock::new(|| pattern(r"img|\\[xuU][0-9a-fA-F]{2}|\\[\r\n]"));
static PLAIN_PICTURE: LazyLock<Regex> = LazyLock::new(|| pattern(r#"[{,\s]img: *"([^"]*)""#));
/// A comment, or what may be taken out of the text. Either could take the closing brace with it.
static MAY_SHRINK: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?s)%%|\]\s*[(:]|<.*="));

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// At an `@`.
pub(super) fn at_shape(
    ahead: Ahead<'_>,
    is_in_tag: bool,
    may_show: MayShow<'_>,
) -> Result<Step, Undecided> {
    // With a space after it, it starts no shape.
    let parted = Ok(Step::Replace(1, "@ "));
    match ahead.char_at(1)? {
        Some('{') => {}
        // Mermaid drops a directive, and so joins what stands around it.
        Some('%') if ahead.char_at(2)? == Some('%') => return parted,
        _ => return Ok(Step::Keep),
    }
    let mut is_quoted = false;
    let end = ahead.find(2, |c| {
        is_quoted ^= c == '"';
        c == '}' && !is_quoted
    })?;
    if end == ahead.text.len() {
        return parted;
    }
    let shape = &ahead.text[..=end];
    let is_harmless = match PLAIN_PICTURE.captures(shape) {
        Some(picture) => {
            let mut around = shape.splitn(2, &picture[0]);
            is_kept(&picture[1], may_show) && !around.any(|text| MAY_LOAD.is_match(text))
        }
        None => !MAY_LOAD.is_match(shape),
    };
    if !is_harmless {
        return Ok(Step::Replace(end + 1, r#"@{ label: "picture removed" }"#));
    }
    if MAY_SHRINK.is_match(shape) || is_in_tag && shape.contains('=') {
        return parted;
    }
    Ok(Step::Keep)
}
