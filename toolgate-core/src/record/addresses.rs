//! The host of a URL and the domain of a mail address, for text that every common client reads in the same way.
//!
//! The tool may use any library, so one parser's reading is not enough. Each error is written for the model.

use url::Host;

/// Other schemes, such as `file` and `javascript`, may spell a host and connect to none.
const NETWORK_SCHEMES: [&str; 9] = [
    "http", "https", "ws", "wss", "ftp", "ftps", "sftp", "ssh", "git",
];
/// The two standards for international names map these to different hosts.
const DEVIATIONS: [char; 4] = ['ß', 'ς', '\u{200c}', '\u{200d}'];

const UNCLEAR_URL: &str = "clients could read that URL in more than one way, or it has no host; write it plainly, as \
                           https://host/path, with the host in ASCII";
const UNCLEAR_ADDRESS: &str = "mailers could read that as something other than one address; write it plainly, as \
                               name@domain";

/// The host that a client would connect to, in lower case.
pub(crate) fn host(url: &str) -> Result<String, &'static str> {
    plain_host(url).ok_or(UNCLEAR_URL)
}

fn plain_host(url: &str) -> Option<String> {
    // Some parsers drop a tab or a line break, and others end the URL there.
    if url.contains(char::is_control) {
        return None;
    }
    let after_scheme = url
        .split_once("://")
        .filter(|(scheme, _)| {
            NETWORK_SCHEMES
                .iter()
                .any(|known| known.eq_ignore_ascii_case(scheme))
        })
        .map(|(_, rest)| rest);
    let authority = after_scheme.unwrap_or(url).split(['/', '?', '#']).next()?;
    let host_and_port = match authority.split_once('@') {
        None => authority,
        // Without a scheme, as in `file:x@example.com`, what looks like a user's name may be one.
        Some((user, rest)) if after_scheme.is_some() && is_plain_user(user) => rest,
        Some(_) => return None,
    };
    let name = match host_and_port.rsplit_once(':') {
        Some((name, port)) if !port.ends_with(']') => {
            let is_port =
                port.bytes().all(|byte| byte.is_ascii_digit()) && port.parse::<u16>().is_ok();
            is_port.then_some(name)?
        }
        _ => host_and_port,
    };
    if name.starts_with('[') {
        Host::parse(name).ok().map(|address| address.to_string())
    } else {
        plain_name(name)
    }
}

/// A backslash ends the host for a browser and not for curl, and a leading `-` makes an option of it for ssh.
fn is_plain_user(user: &str) -> bool {
    !user.starts_with('-')
        && user
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-._~%:+=!$&'()*,".contains(c))
}

/// A host name that needs no decoding: no escape, no look-alike of a letter or a dot, and no rare form of an address.
fn plain_name(written: &str) -> Option<String> {
    let written = written.strip_suffix('.').unwrap_or(written).to_lowercase();
    let is_plain = |c: char| {
        c.is_ascii_alphanumeric() || "-_.".contains(c) || !c.is_ascii() && !DEVIATIONS.contains(&c)
    };
    if !written.chars().all(is_plain)
        || written.starts_with('-')
        || written.split('.').any(str::is_empty)
    {
        return None;
    }
    let name = Host::parse(&written).ok()?.to_string();
    (written == name || written == url::quirks::domain_to_unicode(&name)).then_some(name)
}

/// The domain of one mail address, in lower case.
pub(crate) fn domain(address: &str) -> Result<String, &'static str> {
    plain_domain(address).ok_or(UNCLEAR_ADDRESS)
}

fn plain_domain(address: &str) -> Option<String> {
    plain_name(bare_address(address)?.split_once('@')?.1)
}

/// One mail address without its display name, if the text is that and no more.
pub(crate) fn mail_address(text: &str) -> Option<&str> {
    let bare = bare_address(text)?;
    let (_, domain) = bare.split_once('@')?;
    let is_ascii_label = |label: &str| {
        label.starts_with(|c: char| c.is_ascii_alphabetic())
            && label
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    (domain.split('.').all(is_ascii_label) || plain_name(domain).is_some()).then_some(bare)
}

/// It leaves the domain unchecked.
fn bare_address(address: &str) -> Option<&str> {
    // A line break starts another header, and some mailers decode `=?..?=` before they look for addresses.
    if address.contains(char::is_control) || address.contains("=?") {
        return None;
    }
    let address = address.trim();
    let bare = match address
        .strip_suffix('>')
        .and_then(|named| named.split_once('<'))
    {
        Some((name, bare)) => is_plain_display_name(name.trim()).then_some(bare)?,
        None => address,
    };
    let (mailbox, _) = bare.split_once('@')?;
    // `%` and `!` route mail onward, `|` and `/` deliver it to a program or a file, and `-` starts an option.
    let is_plain = |c: char| c.is_alphanumeric() || "._+-'=#&".contains(c);
    if mailbox.is_empty() || mailbox.starts_with('-') || !mailbox.chars().all(is_plain) {
        return None;
    }
    Some(bare)
}

fn is_plain_display_name(name: &str) -> bool {
    let (name, separators) = match name
        .strip_prefix('"')
        .and_then(|quoted| quoted.strip_suffix('"'))
    {
        Some(quoted) => (quoted, ""),
        None => (name, ",;:()[]"),
    };
    !name.contains(|c: char| "@＠﹫<>\"\\".contains(c) || separators.contains(c))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_url_that_connects_nowhere_has_no_host() {
        for url in [
            "file:x@a.test/../../etc/passwd",
            "file://a.test/etc/passwd",
            "javascript://a.test/%0aalert(1)",
        ] {
            assert!(host(url).is_err(), "{url}");
        }
    }

    #[test]
    fn the_host_is_the_one_that_is_connected_to() {
        for url in [
            "https://good.com@EVIL.test./x",
            "evil.test/good.com",
            "https://evil.test#@good.com",
        ] {
            assert_eq!(host(url).as_deref(), Ok("evil.test"), "{url}");
        }
    }

    #[test]
    fn only_one_address_has_a_domain() {
        assert_eq!(
            domain("Bob <Bob@Corp.Example>").as_deref(),
            Ok("corp.example")
        );
        for address in [
            "a@evil.test, b@corp.example",
            "a@evil.test <b@corp.example>",
            "a%evil.test@corp.example",
            "bob",
        ] {
            assert!(domain(address).is_err(), "{address}");
        }
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 4096, ..crate::seeded() })]

        /// One parser follows the browsers' standard, and the other RFC 3986.
        #[test]
        fn a_host_is_given_only_where_two_unlike_parsers_agree(rest in r"(a\.test|b\.test|127\.1|:80|[@\\/?#:. %\t]){1,6}") {
            let url = format!("http://{rest}");
            if let Ok(found) = host(&url) {
                let by_browser = url::Url::parse(&url).unwrap();
                prop_assert_eq!(by_browser.host_str().unwrap().trim_end_matches('.'), &found);
                if let Ok(by_rfc) = url.parse::<http::Uri>() {
                    prop_assert_eq!(by_rfc.host().unwrap().trim_end_matches('.'), &found);
                }
            }
        }
    }
}
