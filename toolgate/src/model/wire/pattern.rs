//! Which regular expressions every provider can compile.

/// Whether a pattern has no look-around, back-reference, named group, flag, word boundary or Unicode class.
pub(super) fn is_portable(pattern: &str) -> bool {
    let mut rest = pattern.chars();
    let mut in_class = false;
    while let Some(character) = rest.next() {
        match character {
            '\\' => {
                let is_known = match rest.next() {
                    Some('u' | 'x') => !rest.as_str().starts_with('{'),
                    Some(escaped) => {
                        !escaped.is_ascii_alphanumeric() || "dDsSwWfnrtv".contains(escaped)
                    }
                    None => false,
                };
                if !is_known {
                    return false;
                }
            }
            '[' => in_class = true,
            ']' => in_class = false,
            '(' if !in_class
                && rest.as_str().starts_with('?')
                && !rest.as_str().starts_with("?:") =>
            {
                return false;
            }
            _ => {}
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_an_engine_would_read_as_a_construct_counts() {
        for portable in [
            r"^(?:a|\d)+$",
            r"[(?=]",
            r"\(?=",
            r"\\p{2}",
            r"\u00e9\.\x41",
        ] {
            assert!(is_portable(portable), "{portable}");
        }
        for local in [
            "a(?=b)", "(?<!a)b", "(?<n>a)", "(?i)a", r"(a)\1", r"[\p{L}]", r"\bword", r"\u{e9}",
            r"\\(?!a)",
        ] {
            assert!(!is_portable(local), "{local}");
        }
    }
}
