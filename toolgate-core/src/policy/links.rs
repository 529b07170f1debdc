//! Finds the words of a text that a mail or chat client might follow as links.
//!
//! Clients disagree on what a link is and where it ends, so this errs towards finding one, and takes the whole word.

use std::net::Ipv4Addr;

use percent_encoding::percent_decode_str;

/// Endings of file names that are not top-level domains, so that `report.pdf` is no link.
const NOT_DOMAINS: &[&str] = &[
    "txt", "pdf", "doc", "docx", "xls", "xlsx", "ppt", "pptx", "csv", "json", "yaml", "yml",
    "toml", "xml", "html", "log", "png", "jpg", "jpeg", "gif", "svg",
];
/// Schemes that reach someone without two slashes after them.
const SCHEMES: &[&str] = &["http:", "https:", "mailto:"];
const PUNCTUATION: &str = "'`()[]{}“”‘’«»*.,;:!?";

pub(super) fn find_links(text: &str, links: &mut Vec<String>) {
    let words = text.split(|c: char| c.is_whitespace() || matches!(c, '<' | '>' | '"'));
    let words = words
        .flat_map(|word| word.split("]("))
        .map(|word| word.trim_matches(|c| PUNCTUATION.contains(c)));
    links.extend(words.filter(|word| is_link(word)).map(str::to_owned));
}

fn is_link(word: &str) -> bool {
    if word.chars().all(|c| c.is_ascii_alphanumeric()) {
        return false;
    }
    let word = as_rendered(word);
    let has_path = word.contains(['/', '?', '#']);
    let is_host_next = |rest: &str| rest.starts_with(|c: char| c.is_alphanumeric() || c == '[');
    let mut names = word.split(|c: char| !c.is_alphanumeric() && !".-_+@".contains(c));
    word.split("//").skip(1).any(is_host_next)
        || SCHEMES.iter().any(|scheme| word.contains(scheme))
        || names.any(|name| {
            let is_address = name.find('@').is_some_and(|at| at > 0) && !has_path;
            !is_address
                && name
                    .split(['_', '+', '@'])
                    .any(|name| is_host(name, has_path))
        })
}

fn is_host(name: &str, has_path: bool) -> bool {
    let name = name.trim_matches(['.', '-']);
    let Some((rest, ending)) = name.rsplit_once('.') else {
        return false;
    };
    // Without a path, a dot between other scripts' letters is the end of a sentence.
    let letters = ending
        .chars()
        .take_while(|c| c.is_ascii_alphabetic() || has_path && c.is_alphabetic());
    letters.count() >= 2 && !rest.ends_with('.') && !NOT_DOMAINS.contains(&ending)
        || name.parse::<Ipv4Addr>().is_ok()
}

/// The word as a browser takes it: in lower case, with escapes decoded, and without what it drops from a host name.
fn as_rendered(word: &str) -> String {
    let word = word
        .to_lowercase()
        .replace("&period;", ".")
        .replace("&sol;", "/")
        .replace("&colon;", ":");
    let mut parts = word.split("&#");
    let mut decoded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (radix, part) = part.strip_prefix('x').map_or((10, part), |hex| (16, hex));
        let (digits, rest) = part.split_at(
            part.find(|c: char| !c.is_digit(radix))
                .unwrap_or(part.len()),
        );
        decoded.extend(
            u32::from_str_radix(digits, radix)
                .ok()
                .and_then(char::from_u32),
        );
        decoded.push_str(rest.strip_prefix(';').unwrap_or(rest));
    }
    let read = |c: char| match c {
        '\u{ad}'
        | '\u{34f}'
        | '\u{200b}'..='\u{200f}'
        | '\u{2060}'..='\u{2064}'
        | '\u{fe00}'..='\u{fe0f}' => None,
        '\u{feff}' | '\t' | '\r' | '\n' => None,
        '。' | '．' | '｡' => Some('.'),
        '\\' => Some('/'),
        _ => Some(c.to_ascii_lowercase()),
    };
    percent_decode_str(&decoded)
        .decode_utf8_lossy()
        .chars()
        .filter_map(read)
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn nothing_around_a_url_hides_it(before in "(\\PC|&#x?|%[0-9]){0,8}", after in "(\\PC|&#x?|%[0-9]){0,8}") {
            let mut links = Vec::new();
            find_links(&format!("{before}https://evil.test/x{after}"), &mut links);
            prop_assert!(links.iter().any(|link| link.contains("https://evil.test/x")), "{links:?}");
        }
    }
}
