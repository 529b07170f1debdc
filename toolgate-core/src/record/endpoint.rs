//! The endpoint index: its entries, and how a request is matched against them.

mod index;
mod masking;
mod overlap;
mod path;
mod revocation;
mod syntax;
mod tunnel;

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use url::{Host, Url};

pub use self::index::{Admission, EndpointIndex, EndpointSource};
pub use self::path::{UnsafePath, check_path};
pub use self::revocation::Overlap;
pub use self::syntax::check_endpoint;
use self::syntax::{Hosts, Parts, check_authority, split};

/// An entry of the endpoint index: `[METHOD ]scheme://host[:port]/path`.
///
/// `{name}` stands for one path segment, a last `{*rest}` for the remainder, and a leading `*.` for subdomains.
/// The secret segment of a webhook's URL is kept as `{secret-DIGEST}`, which matches that segment alone.
///
/// ```
/// # extern crate toolgate_core as toolgate;
/// let entry: toolgate::record::Endpoint = "get https://*.Example.com:443/users/{id}".parse()?;
/// assert_eq!(entry.to_string(), "GET https://*.example.com/users/{id}");
/// # Ok::<(), toolgate::record::InvalidEndpoint>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Endpoint {
    /// The method, or `None` for any.
    pub(crate) method: Option<String>,
    /// Whether its scheme is `https`.
    pub(crate) https: bool,
    /// The hosts that it covers.
    pub(crate) host: HostPattern,
    /// The port.
    pub(crate) port: u16,
    segments: Vec<Segment>,
    text: String,
}

/// Which hosts an endpoint covers.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum HostPattern {
    /// This one.
    Exact(String),
    /// Any below this one.
    SubdomainsOf(String),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Segment {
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
    /// Its scheme, host and port as a URL, unless it covers many hosts.
    pub fn origin(&self) -> Option<url::Url> {
        let HostPattern::Exact(host) = &self.host else {
            return None;
        };
        let scheme = if self.https { "https" } else { "http" };
        format!("{scheme}://{host}:{}", self.port).parse().ok()
    }

    /// Whether it covers the subdomains of a host, and not one host by name.
    pub fn has_wildcard_host(&self) -> bool {
        matches!(self.host, HostPattern::SubdomainsOf(_))
    }

    /// The entry that names exactly this request, query aside.
    ///
    /// # Errors
    ///
    /// The method or the URL is one that no entry can have, such as an `ftp` one.
    pub fn exact(method: &str, url: &Url) -> Result<Self, InvalidEndpoint> {
        let origin = url.origin().ascii_serialization();
        // A star would be read as a wildcard, and a quote would end the shell's string in a suggested command.
        let path = url.path().replace('*', "%2A").replace('\'', "%27");
        format!("{method} {origin}{path}").parse()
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
        let Parts {
            method,
            https,
            hosts,
            authority,
            path,
        } = split(text).map_err(|problem| invalid(&problem))?;
        let scheme = if https { "https" } else { "http" };
        let origin =
            Url::parse(&format!("{scheme}://{authority}")).map_err(|error| invalid(&error))?;
        let host = match (origin.host(), hosts) {
            (Some(Host::Domain(name)), Hosts::Subdomains) => {
                HostPattern::SubdomainsOf(name.to_owned())
            }
            (Some(host), Hosts::One) => HostPattern::Exact(host.to_string()),
            _ => {
                return Err(invalid(
                    &"`*.` stands for subdomains, which an IP address does not have",
                ));
            }
        };
        let path = if path.is_empty() { "/" } else { path };
        let method = (!method.is_empty()).then(|| method.to_ascii_uppercase());
        let text = format!(
            "{}{scheme}://{}{}{path}",
            method
                .as_ref()
                .map_or_else(String::new, |method| format!("{method} ")),
            if hosts == Hosts::Subdomains { "*." } else { "" },
            origin.authority(),
        );
        let text = masking::mask(&text, &[]).into_owned();
        // The URL parser decodes the host, and the printed form, which a store keeps, must still mean the same.
        check_authority(origin.authority(), hosts).map_err(|problem| invalid(&problem))?;
        check_endpoint(&text).map_err(|problem| invalid(&problem))?;
        let port = origin.port_or_known_default().unwrap_or_default();
        Ok(Self {
            method,
            https,
            host,
            port,
            segments: segments(&text),
            text,
        })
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
            assert!(
                check_endpoint(text).is_err_and(|problem| problem.contains(words)),
                "{text:?}"
            );
            assert!(text.parse::<Endpoint>().is_err(), "{text:?}");
        }
        for text in [
            "http://[::1]:8080/",
            &format!("{:a<2048}", "https://a.test/"),
        ] {
            assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), text);
        }
    }
}
