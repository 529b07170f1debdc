//! The syntax of an entry. All of it is `const`, which rules out most of `str`'s methods, hence the helpers at the end.

/// Checks an entry's syntax. It is `const` so that `#[trusted_http]` runs the same check at compile time.
pub const fn check_endpoint(text: &str) -> Result<(), &'static str> {
    match split(text.trim_ascii()) {
        Ok(_) => Ok(()),
        Err(problem) => Err(problem),
    }
}

/// Which hosts an entry's authority stands for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Hosts {
    One,
    /// It starts with `*.`.
    Subdomains,
}

pub(super) struct Parts<'a> {
    pub(super) method: &'a str,
    pub(super) https: bool,
    pub(super) hosts: Hosts,
    pub(super) authority: &'a str,
    pub(super) path: &'a str,
}

pub(super) const fn split(text: &str) -> Result<Parts<'_>, &'static str> {
    if text.len() > 2048 {
        return Err("an endpoint has at most 2048 bytes");
    }
    let (method, url) = if has(text, b' ') {
        text.split_at(find(text, b' '))
    } else {
        ("", text)
    };
    let url = url.trim_ascii();
    if !is_method(method) {
        return Err(
            "the method must be GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS or TRACE; leave it out to allow all",
        );
    }
    let (https, rest) = match (strip(url, "https://"), strip(url, "http://")) {
        (Some(rest), _) => (true, rest),
        (_, Some(rest)) => (false, rest),
        _ => {
            return Err(
                "an endpoint is `[METHOD ]https://host[:port]/path`, so start it with https:// or http://",
            );
        }
    };
    if has(rest, b'?') || has(rest, b'#') {
        return Err("an endpoint has no query or fragment, since any query matches; remove it");
    }
    if has(rest, b' ')
        || has(rest, b'\\')
        || has(rest, b'\t')
        || has(rest, b'\n')
        || has(rest, b'\r')
    {
        return Err("an endpoint has no white space or backslash in its URL; percent-encode it");
    }
    let (hosts, rest) = match strip(rest, "*.") {
        Some(rest) => (Hosts::Subdomains, rest),
        None => (Hosts::One, rest),
    };
    let (authority, path) = rest.split_at(find(rest, b'/'));
    match (check_authority(authority, hosts), check_path(path)) {
        (Err(problem), _) | (_, Err(problem)) => Err(problem),
        _ => Ok(Parts {
            method,
            https,
            hosts,
            authority,
            path,
        }),
    }
}

pub(super) const fn check_authority(authority: &str, hosts: Hosts) -> Result<(), &'static str> {
    if has(authority, b'@') {
        return Err(
            "an endpoint has no user name or password; give credentials to the client instead",
        );
    }
    if has(authority, b'*') || has(authority, b'{') {
        return Err("a host takes a wildcard only as a leading `*.`, as in https://*.example.com/");
    }
    let bracketed = has(authority, b']');
    let (host, port) = authority.split_at(if bracketed {
        find(authority, b']') + 1
    } else {
        find(authority, b':')
    });
    if host.is_empty() {
        return Err(
            "the host is missing; write it after the scheme, as in https://api.example.com/",
        );
    }
    if matches!(hosts, Hosts::Subdomains) && !has(host, b'.') {
        return Err(
            "`*.` before a top-level domain would trust anyone; name the domain, as in *.example.com",
        );
    }
    match strip(port, ":") {
        None if port.is_empty() => Ok(()),
        Some(port) if u16::from_str_radix(port, 10).is_ok() => Ok(()),
        _ => Err("the port must be a number from 0 to 65535"),
    }
}

const fn check_path(mut path: &str) -> Result<(), &'static str> {
    while let Some(rest) = strip(path, "/") {
        let (segment, after) = rest.split_at(find(rest, b'/'));
        path = after;
        match segment.as_bytes() {
            [b'{', b'*', name @ .., b'}'] if is_name(name) && path.is_empty() => {}
            [b'{', b'*', name @ .., b'}'] if is_name(name) => {
                return Err("`{*rest}` must be the last segment");
            }
            [b'{', name @ .., b'}'] if is_name(name) => {}
            [b'.'] | [b'.', b'.'] => {
                return Err("a path has no `.` or `..` segment; write the path that it leads to");
            }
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
    let mut methods: &[&str] = &[
        "", "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE",
    ];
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
    while let [
        b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'_' | b'-',
        others @ ..,
    ] = rest
    {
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
