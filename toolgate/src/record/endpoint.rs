//! An entry of the endpoint index, and its syntax.

mod masking;

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use url::{Host, Url};

/// An entry of the endpoint index: `[METHOD ]scheme://host[:port]/path`.
///
/// `{name}` stands for one path segment, a last `{*rest}` for the remainder, and a leading `*.` for subdomains.
/// The secret segment of a webhook's URL is kept as `{secret-DIGEST}`, which matches that segment alone.
///
/// ```
/// let entry: toolgate::Endpoint = "get https://*.Example.com:443/users/{id}".parse()?;
/// assert_eq!(entry.to_string(), "GET https://*.example.com/users/{id}");
/// # Ok::<(), toolgate::record::InvalidEndpoint>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub(crate) method: Option<String>,
    pub(crate) https: bool,
    pub(crate) host: HostPattern,
    pub(crate) port: u16,
    pub(crate) segments: Vec<Segment>,
    text: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum HostPattern {
    Exact(String),
    SubdomainsOf(String),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Segment {
    /// Percent-decoded.
    Literal(Vec<u8>),
    One,
    Rest,
}

/// Text that is not an [`Endpoint`].
#[derive(Debug, Clone, thiserror::Error)]
#[error("bad endpoint {text:?}: {problem}")]
pub struct InvalidEndpoint {
    text: String,
    problem: String,
}

impl Endpoint {
    /// The entry that names exactly this request, query aside.
    pub fn exact(method: &str, url: &Url) -> Result<Self, InvalidEndpoint> {
        format!(
            "{method} {}{}",
            url.origin().ascii_serialization(),
            url.path().replace('*', "%2A").replace('\'', "%27")
        )
        .parse()
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl FromStr for Endpoint {
    type Err = InvalidEndpoint;

    fn from_str(text: &str) -> Result<Self, InvalidEndpoint> {
        let text = text.trim();
        let invalid = |problem: &dyn fmt::Display| InvalidEndpoint {
            text: masking::quotable(text),
            problem: problem.to_string(),
        };
        let Parts { method, https, subdomains, authority, path } = split(text).map_err(|problem| invalid(&problem))?;
        let scheme = if https { "https" } else { "http" };
        let origin = Url::parse(&format!("{scheme}://{authority}")).map_err(|error| invalid(&error))?;
        let host = match (origin.host(), subdomains) {
            (Some(Host::Domain(name)), true) => HostPattern::SubdomainsOf(name.to_owned()),
            (Some(host), false) => HostPattern::Exact(host.to_string()),
            _ => return Err(invalid(&"`*.` stands for subdomains, which an IP address does not have")),
        };
        let path = if path.is_empty() { "/" } else { path };
        let method = (!method.is_empty()).then(|| method.to_ascii_uppercase());
        let text = format!(
            "{}{scheme}://{}{}{path}",
            method.as_ref().map_or_else(String::new, |method| format!("{method} ")),
            if subdomains { "*." } else { "" },
            origin.authority(),
        );
        let text = masking::mask(&text, &[]).into_owned();
        // The URL parser decodes the host, and the printed form, which a store keeps, must still mean the same.
        check_authority(origin.authority(), subdomains)
            .and(check_endpoint(&text))
            .map_err(|problem| invalid(&problem))?;
        let port = origin.port_or_known_default().unwrap_or_default();
        Ok(Self { method, https, host, port, segments: segments(&text), text })
    }
}

/// The path of an entry in its printed form.
fn segments(entry: &str) -> Vec<Segment> {
    let segment = |text: &str| match text.as_bytes() {
        [b'{', b'*', ..] => Segment::Rest,
        bytes @ [b'{', ..] if !Segment::is_mask(bytes) => Segment::One,
        _ => Segment::Literal(percent_decode_str(text).collect()),
    };
    // The scheme's two slashes and the host come first.
    entry.split('/').skip(3).map(segment).collect()
}

/// Checks an entry's syntax. It is `const` so that `#[trusted_http]` runs the same check at compile time.
pub(crate) const fn check_endpoint(text: &str) -> Result<(), &'static str> {
    match split(text.trim_ascii()) {
        Ok(_) => Ok(()),
        Err(problem) => Err(problem),
    }
}

struct Parts<'a> {
    method: &'a str,
    https: bool,
    subdomains: bool,
    authority: &'a str,
    path: &'a str,
}

const fn split(text: &str) -> Result<Parts<'_>, &'static str> {
    if text.len() > 2048 {
        return Err("an endpoint has at most 2048 bytes");
    }
    let (method, url) = if has(text, b' ') { text.split_at(find(text, b' ')) } else { ("", text) };
    let url = url.trim_ascii();
    if !is_method(method) {
        return Err(
            "the method must be GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS or TRACE; leave it out to allow all",
        );
    }
    let (https, rest) = match (strip(url, "https://"), strip(url, "http://")) {
        (Some(rest), _) => (true, rest),
        (_, Some(rest)) => (false, rest),
        _ => return Err("an endpoint is `[METHOD ]https://host[:port]/path`, so start it with https:// or http://"),
    };
    if has(rest, b'?') || has(rest, b'#') {
        return Err("an endpoint has no query or fragment, since any query matches; remove it");
    }
    if has(rest, b' ') || has(rest, b'\\') || has(rest, b'\t') || has(rest, b'\n') || has(rest, b'\r') {
        return Err("an endpoint has no white space or backslash in its URL; percent-encode it");
    }
    let (subdomains, rest) = match strip(rest, "*.") {
        Some(rest) => (true, rest),
        None => (false, rest),
    };
    let (authority, path) = rest.split_at(find(rest, b'/'));
    match (check_authority(authority, subdomains), check_path(path)) {
        (Err(problem), _) | (_, Err(problem)) => Err(problem),
        _ => Ok(Parts { method, https, subdomains, authority, path }),
    }
}

const fn check_authority(authority: &str, subdomains: bool) -> Result<(), &'static str> {
    if has(authority, b'@') {
        return Err("an endpoint has no user name or password; give credentials to the client instead");
    }
    if has(authority, b'*') || has(authority, b'{') {
        return Err("a host takes a wildcard only as a leading `*.`, as in https://*.example.com/");
    }
    let bracketed = has(authority, b']');
    let (host, port) = authority.split_at(if bracketed { find(authority, b']') + 1 } else { find(authority, b':') });
    if host.is_empty() {
        return Err("the host is missing; write it after the scheme, as in https://api.example.com/");
    }
    if subdomains && !has(host, b'.') {
        return Err("`*.` before a top-level domain would trust anyone; name the domain, as in *.example.com");
    }
    match strip(port, ":") {
        None if port.is_empty() => Ok(()),
        Some(port) if u16::from_str_radix(port, 10).is_ok() => Ok(()),
        _ => Err("the port must be a number from 0 to 65535"),
    }
}

const fn check_path(mut path: &str) -> Result<(), &'static str> {
    while let Some(rest) = strip(path, "/") {
        let segment;
        (segment, path) = rest.split_at(find(rest, b'/'));
        match segment.as_bytes() {
            [b'{', b'*', name @ .., b'}'] if is_name(name) && path.is_empty() => {}
            [b'{', b'*', name @ .., b'}'] if is_name(name) => return Err("`{*rest}` must be the last segment"),
            [b'{', name @ .., b'}'] if is_name(name) => {}
            [b'.'] | [b'.', b'.'] => return Err("a path has no `.` or `..` segment; write the path that it leads to"),
            _ if has(segment, b'{') || has(segment, b'}') || has(segment, b'*') => {
                return Err(
                    "a wildcard is a whole segment: write `{name}` for one, or a last `{*rest}` for the remainder",
                );
            }
            _ => {}
        }
    }
    Ok(())
}

const fn is_method(word: &str) -> bool {
    let mut methods: &[&str] = &["", "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE"];
    while let [method, others @ ..] = methods {
        if word.eq_ignore_ascii_case(method) {
            return true;
        }
        methods = others;
    }
    false
}

const fn is_name(name: &[u8]) -> bool {
    let mut rest = name;
    while let [b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'_' | b'-', others @ ..] = rest {
        rest = others;
    }
    rest.is_empty() && !name.is_empty()
}

const fn strip<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    match text.split_at_checked(prefix.len()) {
        Some((start, rest)) if start.eq_ignore_ascii_case(prefix) => Some(rest),
        _ => None,
    }
}

/// The position of the first `byte`, or the length.
const fn find(text: &str, byte: u8) -> usize {
    let mut at = 0;
    while at < text.len() && text.as_bytes()[at] != byte {
        at += 1;
    }
    at
}

const fn has(text: &str, byte: u8) -> bool {
    find(text, byte) < text.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_that_could_be_read_in_two_ways_is_refused() {
        for (text, words) in [
            ("FETCH https://a.test/", "the method"),
            ("https://a.test?admin=0", "no query"),
            ("https://a.test/#top", "no query"),
            ("GET https://a.test/a b", "white space"),
            ("https://a.test\\b.test/", "backslash"),
            ("https://a.\ttest/", "white space"),
            ("https://a.\ntest/", "white space"),
            ("https://a.\rtest/", "white space"),
            ("https://a.test@b.test/", "user name"),
            ("https://*.test/", "top-level"),
            ("https://a.test:/", "the port"),
            ("https://[::1]80/", "the port"),
            ("https://a.test/{*rest}/public", "must be the last"),
            ("https://a.test/{*}", "whole segment"),
            ("https://a.test/{*}/public", "whole segment"),
            ("https://a.test/{}", "whole segment"),
            ("https://a.test/{a}.{b}", "whole segment"),
            ("https://a.test/{id", "whole segment"),
            ("https://a.test/id}", "whole segment"),
            ("https://a.test/*", "whole segment"),
            ("https://a.test/a/..", "`..` segment"),
            ("https://a.test/./a", "`..` segment"),
            (&format!("{:a<2049}", "https://a.test/"), "2048 bytes"),
        ] {
            assert!(check_endpoint(text).is_err_and(|problem| problem.contains(words)), "{text:?}");
            assert!(text.parse::<Endpoint>().is_err(), "{text:?}");
        }
        for text in ["http://[::1]:8080/", &format!("{:a<2048}", "https://a.test/")] {
            assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), text);
        }
    }
}
