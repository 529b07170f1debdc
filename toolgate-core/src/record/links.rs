//! Finds the words of a text that a mail or chat client might follow as links.
//!
//! Clients disagree on what a link is and where it ends, so this errs towards finding one, and takes the whole word.

use std::net::Ipv4Addr;

use percent_encoding::percent_decode_str;

use super::addresses::host;
use super::words::{is_gap, is_unspaced, offset_in};

/// Endings of file names that are not top-level domains, so that `report.pdf` is no link.
const NOT_DOMAINS: &[&str] = &[
    "txt", "pdf", "doc", "docx", "xls", "xlsx", "ppt", "pptx", "csv", "json", "yaml", "yml",
    "toml", "xml", "html", "log", "png", "jpg", "jpeg", "gif", "svg",
];
/// Top-level domains that the public suffix list lacks, since they are kept for tests and private networks.
const RESERVED: &[&str] = &[
    "test",
    "example",
    "invalid",
    "localhost",
    "local",
    "internal",
    "lan",
    "home",
    "corp",
    "intranet",
];
/// Top-level domains that also end file names. Whoever writes `notes.md` has named no site.
const ALSO_FILES: &[&str] = &[
    "md", "zip", "mov", "py", "rs", "sh", "pl", "pm", "ps", "so", "cc", "ai", "app", "tf", "mk",
    "ml", "am", "ac", "in", "pub", "map", "java", "run", "data", "prof", "mobi", "cab",
];
/// Schemes that reach someone without two slashes after them.
const SCHEMES: &[&str] = &["http:", "https:", "mailto:"];
const PUNCTUATION: &str = "'`()[]{}“”‘’«»*.,;:!?";
/// How many marks of punctuation may follow a link. More could spell data.
const MAX_TRAILING: usize = 6;

pub(crate) fn find_links(text: &str, links: &mut Vec<String>) {
    find_words(text, links);
    if text.contains(['"', '\'', '<', ']']) {
        find_enclosed(text, links);
        find_past_quotes(text, links);
    }
}

fn ends_word(c: char) -> bool {
    c.is_whitespace() || matches!(c, '<' | '>' | '"')
}

fn find_words(text: &str, links: &mut Vec<String>) {
    let is_around = |c: char| PUNCTUATION.contains(c) || is_gap(c);
    for word in text.split(ends_word).flat_map(|word| word.split("](")) {
        let opened = word.trim_start_matches(is_around);
        let link = opened.trim_end_matches(is_around);
        if is_link(link) {
            let has_long_tail = opened[link.len()..].chars().count() > MAX_TRAILING;
            let link = if has_long_tail { opened } else { link };
            links.push(without_unspaced_lead(link).to_owned());
        }
    }
}

/// Finds the addresses of HTML and Markdown that go on past their first word, up to their closing quote or bracket.
fn find_enclosed(text: &str, links: &mut Vec<String>) {
    let mut rest = text;
    while let Some(at) = rest.find(['=', '(', '<', ']']) {
        let from_mark = &rest[at..];
        rest = &from_mark[1..];
        let Some(address) = enclosed(from_mark) else {
            continue;
        };
        if address.contains(ends_word) || address.contains("](") {
            links.push(address.to_owned());
        }
        rest = &text[offset_in(text, address) + address.len()..];
    }
}

/// The URL that the mark at the start of `text` opens, if it opens one.
fn enclosed(text: &str) -> Option<&str> {
    let length = if text.starts_with("](") || text.starts_with("]:") {
        2
    } else {
        1
    };
    let (mark, rest) = text.split_at(length);
    let rest = rest.trim_start();
    let quote = rest.chars().next().filter(|c| matches!(c, '"' | '\''));
    let value = rest[usize::from(quote.is_some())..].trim_start();
    if !starts_with_a_url(value) {
        return None;
    }
    let end = match (mark, quote) {
        ("=" | "(", Some(quote)) => value.find(quote),
        ("=", None) => value.find(|c: char| c.is_whitespace() || c == '>'),
        ("<", None) => value.find(['>', '\n']),
        ("]:", None) => value.find(char::is_whitespace),
        ("](", None) => return Some(without_title(value[..address_length(value)].trim_end())),
        _ => return None,
    };
    Some(value[..end.unwrap_or(value.len())].trim_end())
}

fn without_title(target: &str) -> &str {
    let Some((address, rest)) = target.split_once(char::is_whitespace) else {
        return target;
    };
    let title = rest.trim_start();
    let is_in = |quote: char| title.len() > 1 && title.starts_with(quote) && title.ends_with(quote);
    if is_in('"') || is_in('\'') {
        address
    } else {
        target
    }
}

/// A quote ends only a link that a quote has opened.
fn find_past_quotes(text: &str, links: &mut Vec<String>) {
    for word in text.split(|c| c != '"' && ends_word(c)) {
        let mut unquoted = word.split('"').step_by(2);
        if word.contains('"')
            && let Some(link) = unquoted.find(|part| part.contains(['/', '?']) && is_link(part))
        {
            let whole = &word[offset_in(word, link)..];
            if whole[link.len()..].contains(char::is_alphanumeric) {
                links.push(whole.to_owned());
            }
        }
    }
}

/// Whether it starts with a link that has a scheme, or more than a host.
pub(crate) fn starts_with_a_url(text: &str) -> bool {
    // A browser drops a tab or a line break from a URL, so neither ends it.
    let end = text.find([' ', '"', '\'', '<', '>', '(', ')', ']', '=']);
    let start = &text[..end.unwrap_or(text.len())];
    if !start.contains([':', '/', '\\', '?', '#']) {
        return false;
    }
    let start = as_rendered(start);
    let has_scheme = start.split_once(':').is_some_and(|(scheme, rest)| {
        let is_name = |c: char| c.is_ascii_alphanumeric() || "+-.".contains(c);
        scheme.chars().all(is_name) && (rest.starts_with("//") || scheme.starts_with("http"))
    });
    let has_path = || split_site(&start).is_some_and(|(_, rest)| !rest.is_empty());
    (has_scheme || start.starts_with("//")) && is_link(&start) || has_path()
}

/// Whether all of it is a link to a site, and could not be the name of a file.
pub(crate) fn is_site(text: &str) -> bool {
    !text.contains(char::is_whitespace) && site_of(text).is_some()
}

fn site_of(link: &str) -> Option<String> {
    let (site, _) = split_site(link)?;
    let ending = site.rsplit('.').next().unwrap_or_default();
    let is_surely_a_site = strip_web_scheme(link).is_some()
        || link.starts_with("www.")
        || !ALSO_FILES.contains(&ending);
    is_surely_a_site.then_some(site)
}

/// Unspaced text before a scheme is no part of the link. Clients differ on what follows one, so that stays.
fn without_unspaced_lead(word: &str) -> &str {
    let rest = word.trim_start_matches(|c| is_unspaced(c) || is_gap(c));
    if strip_web_scheme(rest).is_some() {
        rest
    } else {
        word
    }
}

/// What follows `http://` or `https://`.
pub(crate) fn strip_web_scheme(link: &str) -> Option<&str> {
    link.strip_prefix("https://")
        .or_else(|| link.strip_prefix("http://"))
}

/// How much of a word is an address: all up to a bracket that closes something before it.
pub(crate) fn address_length(word: &str) -> usize {
    let mut depth = 0_usize;
    for (at, byte) in word.bytes().enumerate() {
        match byte {
            b'(' => depth += 1,
            b')' if depth == 0 => return at,
            b')' => depth -= 1,
            _ => {}
        }
    }
    word.len()
}

/// A web link's host and port, without `www.`, and what follows them. `None` if clients could differ on those.
pub(crate) fn split_site(link: &str) -> Option<(String, &str)> {
    let bare = strip_web_scheme(link).unwrap_or(link);
    let (authority, rest) = bare.split_at(bare.find(['/', '?', '#']).unwrap_or(bare.len()));
    if authority.contains('@') || !is_link(link) {
        return None;
    }
    let name = host(authority).ok()?;
    let port = authority
        .rsplit_once(':')
        .filter(|(_, port)| !port.ends_with(']'));
    let name = name.strip_prefix("www.").unwrap_or(&name);
    match port {
        Some((_, port)) => Some((format!("{name}:{port}"), rest)),
        None if name.contains('.') || bare.len() < link.len() => Some((name.to_owned(), rest)),
        None => None,
    }
}

/// The sites of the links in a text.
pub(super) fn named_sites(text: &str) -> Vec<String> {
    let mut links = Vec::new();
    for piece in text.split(|c| is_gap(c) || is_unspaced(c)) {
        find_words(piece, &mut links);
    }
    links.iter().filter_map(|link| site_of(link)).collect()
}

pub(crate) fn is_link(word: &str) -> bool {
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
            let after = &word[offset_in(&word, name) + name.len()..];
            let is_used_as_host = after.starts_with(['/', '?', '#'])
                || after
                    .strip_prefix(':')
                    .is_some_and(|port| port.starts_with(|c: char| c.is_ascii_digit()));
            !is_address
                && name
                    .split(['_', '+', '@'])
                    .any(|part| is_host(part, is_used_as_host || name.starts_with("www.")))
        })
}

/// A name that is used as a host, as with a path after it, needs no known ending: a private network may resolve it.
fn is_host(name: &str, is_used_as_host: bool) -> bool {
    let name = name.trim_matches(['.', '-']);
    let Some((rest, ending)) = name.rsplit_once('.') else {
        return false;
    };
    if name.parse::<Ipv4Addr>().is_ok() {
        return true;
    }
    if rest.ends_with('.') || NOT_DOMAINS.contains(&ending) {
        return false;
    }
    let has_letters = ending.chars().take_while(|c| c.is_alphabetic()).count() >= 2;
    // A client may end the link early, as in `example.com.Next`.
    is_used_as_host && has_letters || name.split('.').skip(1).any(starts_with_a_top_level_domain)
}

/// Only ASCII counts, since a dot between other scripts' letters is the end of a sentence.
fn starts_with_a_top_level_domain(label: &str) -> bool {
    let letters = label
        .split(|c: char| !c.is_ascii_alphabetic())
        .next()
        .unwrap_or_default();
    // Some countries' domains are listed only by what stands below them, as `co.za` is.
    let is_listed = || {
        psl::suffix(format!("a.co.{letters}").as_bytes()).is_some_and(|suffix| suffix.is_known())
    };
    label.starts_with("xn--") || RESERVED.contains(&letters) || letters.len() >= 2 && is_listed()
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

    #[test]
    fn a_bare_name_is_a_link_only_if_it_ends_as_a_public_or_reserved_domain_does() {
        for word in [
            "emma.student",
            "os.path.join",
            "docs/emma.student",
            "John.Smith",
            "v1.beta2",
            "index.js",
        ] {
            assert!(!is_link(word), "{word}");
        }
        for word in [
            "evil.com",
            "evil.co.za",
            "evil.photography",
            "evil.com.Next",
            "evil.test",
            "www.evil.student",
            "evil.student/x",
            "evil.student:80",
            "https://evil.student",
            "notes.md",
        ] {
            assert!(is_link(word), "{word}");
        }
    }

    #[test]
    fn a_site_is_named_by_a_link_and_not_by_a_file_or_a_mail_address() {
        let text = "See www.a.com, https://b.org:8443/x and c.de. 打开https://d.md看看 Zip notes.md to report.zip for e@f.com.";
        assert_eq!(named_sites(text), ["a.com", "b.org:8443", "c.de", "d.md"]);
    }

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
