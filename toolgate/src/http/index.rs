//! Matches requests against endpoint entries, in a time that does not grow with their number.

use std::borrow::Cow;
use std::collections::HashMap;

use percent_encoding::percent_decode;
use url::{Host, Url};

use crate::journal::{EndpointEntry, Store, StoreError};
use crate::record::{Endpoint, HostPattern, Segment};

/// How many times a chain of servers might decode a path.
const DECODINGS: usize = 4;

/// A snapshot of an organisation's endpoint index.
///
/// ```
/// use toolgate::http::EndpointIndex;
///
/// let index = EndpointIndex::from_iter(["GET https://api.example.com/users/{id}".parse()?]);
/// assert!(index.check("GET", &"https://api.example.com/users/7?full=1".parse()?).is_allowed());
/// assert!(!index.check("GET", &"https://api.example.com/users/..%2fadmin".parse()?).is_allowed());
/// # anyhow::Ok(())
/// ```
#[derive(Debug, Default)]
pub struct EndpointIndex {
    active: Matcher,
    /// Held by their plainest spelling, so that no other spelling of a path gets round a revocation.
    revoked: Matcher,
}

/// What the index says of a request.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Admission<'a> {
    /// This active entry matches it, and no revoked one does.
    Allowed(&'a Endpoint),
    /// This revoked entry matches it.
    Revoked(&'a Endpoint),
    /// No entry matches it.
    Unlisted,
}

impl Admission<'_> {
    /// Whether the request may go out.
    pub fn is_allowed(self) -> bool {
        matches!(self, Self::Allowed(_))
    }
}

impl EndpointIndex {
    /// The index as a store has it now.
    pub async fn load(store: &Store) -> Result<Self, StoreError> {
        Ok(Self::new(store.endpoints().await?))
    }

    pub(crate) fn new(entries: Vec<EndpointEntry>) -> Self {
        let mut index = Self::default();
        for EndpointEntry { endpoint, revoked_at, .. } in entries {
            match revoked_at {
                None => index.active.insert(endpoint.segments.clone(), endpoint, false),
                Some(_) => {
                    let plain = endpoint.segments.iter().flat_map(|segment| match segment {
                        Segment::Literal(text) => plainest(text).into_iter().map(Segment::Literal).collect(),
                        wildcard => vec![wildcard.clone()],
                    });
                    index.revoked.insert(plain.collect(), endpoint, true);
                }
            }
        }
        index
    }

    /// Looks a request up.
    pub fn check(&self, method: &str, url: &Url) -> Admission<'_> {
        let (Some(host), "http" | "https") = (url.host_str(), url.scheme()) else { return Admission::Unlisted };
        let segments: Vec<Cow<'_, [u8]>> =
            url.path().split('/').skip(1).map(|raw| percent_decode(raw.as_bytes()).into()).collect();
        if !self.revoked.is_empty() {
            let plain: Vec<Cow<'_, [u8]>> =
                segments.iter().flat_map(|segment| plainest(segment)).map(Cow::Owned).collect();
            if let Some(entry) = self.revoked.find(&method.to_ascii_uppercase(), url, host, &plain, true) {
                return Admission::Revoked(entry);
            }
        }
        let has_credentials = !url.username().is_empty() || url.password().is_some();
        self.active
            .find(method, url, host, &segments, false)
            .filter(|_| !has_credentials)
            .map_or(Admission::Unlisted, Admission::Allowed)
    }
}

impl FromIterator<Endpoint> for EndpointIndex {
    /// An index in which all these entries are active.
    fn from_iter<I: IntoIterator<Item = Endpoint>>(endpoints: I) -> Self {
        let mut index = Self::default();
        endpoints.into_iter().for_each(|endpoint| index.active.insert(endpoint.segments.clone(), endpoint, false));
        index
    }
}

#[derive(Debug, Default)]
struct Matcher {
    hosts: HashMap<String, Node>,
    subdomains: HashMap<String, Node>,
}

/// The entries whose paths start with the segments that lead here.
#[derive(Debug, Default)]
struct Node {
    literal: HashMap<Vec<u8>, Node>,
    /// Some literal stands for a secret segment, by its digest.
    has_masks: bool,
    any: Option<Box<Node>>,
    ending_here: Vec<Endpoint>,
    taking_the_rest: Vec<Endpoint>,
}

impl Matcher {
    fn is_empty(&self) -> bool {
        self.hosts.is_empty() && self.subdomains.is_empty()
    }

    fn insert(&mut self, segments: Vec<Segment>, endpoint: Endpoint, loosely: bool) {
        let mut node = match &endpoint.host {
            HostPattern::Exact(host) => self.hosts.entry(spelling(host, loosely).to_owned()).or_default(),
            HostPattern::SubdomainsOf(domain) => {
                self.subdomains.entry(spelling(domain, loosely).to_owned()).or_default()
            }
        };
        for segment in segments {
            node = match segment {
                Segment::Literal(text) => {
                    node.has_masks |= Segment::is_mask(&text);
                    node.literal.entry(text).or_default()
                }
                Segment::One => node.any.get_or_insert_default(),
                Segment::Rest => return node.taking_the_rest.push(endpoint),
            };
        }
        node.ending_here.push(endpoint);
    }

    /// An entry that names the host comes before one that has a wildcard for it.
    fn find(
        &self,
        method: &str,
        url: &Url,
        host: &str,
        segments: &[Cow<'_, [u8]>],
        loosely: bool,
    ) -> Option<&Endpoint> {
        let host = spelling(host, loosely);
        let (https, port) = (url.scheme() == "https", url.port_or_known_default()?);
        let fits = |entry: &Endpoint| {
            entry.https == https && entry.port == port && entry.method.as_ref().is_none_or(|own| own == method)
        };
        let is_name = matches!(url.host(), Some(Host::Domain(_))) && host.len() <= 253 && !host.starts_with('.');
        let parents =
            host.match_indices('.').filter(|_| is_name).filter_map(|(dot, _)| self.subdomains.get(&host[dot + 1..]));
        self.hosts.get(host).into_iter().chain(parents).find_map(|node| node.find(segments, &fits, loosely))
    }
}

impl Node {
    fn find(&self, segments: &[Cow<'_, [u8]>], fits: &impl Fn(&Endpoint) -> bool, loosely: bool) -> Option<&Endpoint> {
        let deeper = match segments.split_first() {
            None => self.ending_here.iter().find(|entry| fits(entry)),
            Some((first, rest)) => {
                let below = |literal: &[u8]| self.literal.get(literal)?.find(rest, fits, loosely);
                let masked = || if self.has_masks { below(Segment::mask(first).as_bytes()) } else { None };
                below(first).or_else(masked).or_else(|| {
                    self.any.as_ref().filter(|_| loosely || is_one_segment(first))?.find(rest, fits, loosely)
                })
            }
        };
        deeper.or_else(|| {
            let stays_inside = || {
                !segments.is_empty()
                    && segments.iter().all(|segment| decoded(segment).is_some_and(|text| !climbs(&text)))
            };
            self.taking_the_rest.iter().find(|entry| fits(entry)).filter(|_| loosely || stays_inside())
        })
    }
}

/// A name with a dot at its end is the same host, which a revocation must reach under either spelling.
fn spelling(host: &str, loosely: bool) -> &str {
    if loosely { host.trim_end_matches('.') } else { host }
}

/// A segment with every layer of percent-encoding removed, unless it has too many.
fn decoded(segment: &[u8]) -> Option<Cow<'_, [u8]>> {
    let mut text = Cow::Borrowed(segment);
    for _ in 0..DECODINGS {
        match Cow::from(percent_decode(&text)) {
            Cow::Borrowed(_) => return Some(text),
            Cow::Owned(plainer) => text = Cow::Owned(plainer),
        }
    }
    None
}

/// The segments that some server would see in one, each without its `;parameters`.
fn pieces(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|byte| matches!(byte, b'/' | b'\\'))
        .map(|piece| piece.split(|byte| matches!(byte, b';' | b'?' | b'#')).next().unwrap_or(piece).trim_ascii())
}

/// Whether some server would see `.` or `..` in this segment.
pub(super) fn has_dot_segment(segment: &[u8]) -> bool {
    decoded(segment).is_some_and(|text| pieces(&text).any(|piece| matches!(piece, b"." | b"..")))
}

fn climbs(text: &[u8]) -> bool {
    // Bytes that are not UTF-8 may be an over-long spelling of a dot or a slash.
    text.iter().any(u8::is_ascii_control)
        || std::str::from_utf8(text).is_err()
        || pieces(text).any(|piece| matches!(piece, b"." | b".."))
}

fn is_one_segment(segment: &[u8]) -> bool {
    decoded(segment).is_some_and(|text| !climbs(&text) && pieces(&text).map(|piece| piece.is_empty()).eq([false]))
}

fn plainest(segment: &[u8]) -> Vec<Vec<u8>> {
    let text = decoded(segment).unwrap_or(Cow::Borrowed(segment));
    pieces(&text).filter(|piece| !piece.is_empty()).map(<[u8]>::to_ascii_lowercase).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::record::Timestamp;

    fn index(active: &[&str], revoked: &[&str]) -> EndpointIndex {
        let entry = |text: &&str, revoked_at| EndpointEntry {
            endpoint: text.parse().unwrap(),
            added_at: Timestamp::default(),
            revoked_at,
        };
        let revoked = revoked.iter().map(|text| entry(text, Some(Timestamp::default())));
        EndpointIndex::new(active.iter().map(|text| entry(text, None)).chain(revoked).collect())
    }

    fn allows(index: &EndpointIndex, request: &str) -> bool {
        let (method, url) = request.split_once(' ').unwrap();
        url.parse().is_ok_and(|url| index.check(method, &url).is_allowed())
    }

    #[test]
    fn entries_match_by_method_origin_and_segment() {
        let index = index(
            &[
                "GET https://api.test/v1",
                "https://api.test/u/{id}/mail",
                "https://api.test/u/me",
                "https://*.cdn.test/{*rest}",
            ],
            &[],
        );
        for request in [
            "GET https://API.test:443/v1?a=b#c",
            "PUT https://api.test/u/me/mail",
            "GET https://a.b.cdn.test/",
            "GET https://a.cdn.test/x%2Fy/z",
        ] {
            assert!(allows(&index, request), "{request}");
        }
        for request in [
            "POST https://api.test/v1",
            "GET http://api.test:443/v1",
            "GET https://api.test:444/v1",
            "GET https://api.test/v1-admin",
            "GET https://api.test/v1/x",
            "GET https://api.test.evil.test/v1",
            "GET https://api.test@evil.test/v1",
            "GET https://me@api.test/v1",
            "GET https://api.test/u//mail",
            "GET https://api.test/u/a%2Fb/mail",
            "GET https://api.test/u/..;/mail",
            "GET https://cdn.test/x",
            "GET https://evilcdn.test/x",
            "GET https://a.cdn.test/..%2fx",
            "GET https://a.cdn.test/%252e%252e/x",
            "GET https://a.cdn.test/a%00",
            "GET https://a.cdn.test/%c0%ae%c0%ae/x",
            "GET https://.cdn.test/x",
            "GET ftp://api.test:443/v1",
        ] {
            assert!(!allows(&index, request), "{request}");
        }
    }

    #[test]
    fn an_entry_whose_host_decodes_to_a_wildcard_is_refused() {
        assert!("https://%2A.example.com/".parse::<Endpoint>().is_err());
        assert!("https://a%2Ab.example.com/".parse::<Endpoint>().is_err());
    }

    #[test]
    fn no_spelling_gets_round_a_revocation() {
        let index = index(&["https://api.test/{*rest}"], &["https://api.test/admin/{*rest}"]);
        assert!(allows(&index, "GET https://api.test/administration"));
        for path in [
            "admin",
            "admin/",
            "admin/x",
            "%61dmin/x",
            "/admin/x",
            "ADMIN/x",
            "admin;v=1/x",
            "admin%2Fx",
            "x/../admin/y",
        ] {
            assert!(!allows(&index, &format!("GET https://api.test/{path}")), "{path}");
        }
    }

    #[test]
    fn a_revocation_holds_with_or_without_a_dot_after_the_host() {
        let active = ["https://*.api.test/{*rest}", "https://*.api.test./{*rest}"];
        for host in ["a.api.test", "a.api.test.", "*.api.test", "*.api.test."] {
            let index = index(&active, &[&format!("https://{host}/admin")]);
            for asked in ["GET https://a.api.test", "GET https://a.api.test."] {
                assert!(
                    allows(&index, &format!("{asked}/open")) && !allows(&index, &format!("{asked}/admin")),
                    "{host}"
                );
            }
        }
    }

    /// Where a careless server ends up: it decodes twice, splits on both slashes, drops `;parameters` and resolves dots.
    fn as_served(url: &Url) -> Vec<String> {
        let once = percent_decode(url.path().as_bytes()).collect::<Vec<_>>();
        let mut served = Vec::new();
        for piece in percent_decode(&once).decode_utf8_lossy().split(['/', '\\']) {
            match piece.split(';').next().unwrap() {
                "" | "." => {}
                ".." => drop(served.pop()),
                name => served.push(name.to_owned()),
            }
        }
        served
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, ..crate::seeded() })]

        #[test]
        fn no_spelling_reaches_a_host_or_path_that_no_entry_names(
            url in "https://(api\\.test|API\\.TEST|api\\.test:443|api\\.test[.@#\\\\]evil\\.test|evil\\.test[/#?\\\\]@api\\.test)(/files|/users)?\
                    (/|\\\\|\\.\\.|\\.|%2e|%2E%2e|%2f|%5c|%252e|%252f|;|/a|/b|/admin|/files|/profile|\t|%20){0,7}",
        ) {
            let index = index(&["https://api.test/files/{*rest}", "https://api.test/users/{id}/profile"], &["https://api.test/files/admin"]);
            if let Ok(url) = Url::parse(&url) && index.check("GET", &url).is_allowed() {
                prop_assert_eq!(url.origin().ascii_serialization(), "https://api.test");
                let served = as_served(&url);
                let served: Vec<_> = served.iter().map(String::as_str).collect();
                prop_assert!(matches!(served[..], ["files", ..] | ["users", _, "profile"]) && served != ["files", "admin"], "{:?}", served);
            }
        }

        #[test]
        fn an_entry_that_parses_prints_as_itself(text in "(GET |get  |)https?://(\\*\\.|)[a-zA-Z.:0-9\\[\\]é]{0,9}(/[a-z{}*.%é]{0,5}){0,3}") {
            if let Ok(entry) = text.parse::<Endpoint>() {
                prop_assert_eq!(entry.to_string().parse::<Endpoint>().ok(), Some(entry));
            }
        }
    }
}
