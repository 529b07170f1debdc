//! Matches requests against endpoint entries, in a time that does not grow with their number.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Deref;

use percent_encoding::percent_decode;
use url::{Host, Url};

use super::tunnel::Tunnels;
use super::{Endpoint, HostPattern, Segment, path};

/// The longest name that DNS has.
const MAX_HOST: usize = 253;

/// A snapshot of an organisation's endpoint index.
///
/// ```
/// # extern crate toolgate_core as toolgate;
/// use toolgate::record::EndpointIndex;
///
/// let index = EndpointIndex::from_iter(["GET https://api.example.com/users/{id}".parse()?]);
/// assert!(index.check("GET", &"https://api.example.com/users/7?full=1".parse()?).is_allowed());
/// assert!(!index.check("GET", &"https://api.example.com/users/..%2fadmin".parse()?).is_allowed());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct EndpointIndex {
    active: Matcher,
    revoked: Matcher,
    tunnels: Tunnels,
}

/// Where an index is kept. toolgate's `Store` is one.
pub trait EndpointSource {
    /// Why it could not be read.
    type Error;

    /// The index as it is now.
    fn endpoint_index(&self) -> impl Future<Output = Result<EndpointIndex, Self::Error>> + Send;
}

impl<P: Deref<Target: EndpointSource> + Sync> EndpointSource for P {
    type Error = <P::Target as EndpointSource>::Error;

    async fn endpoint_index(&self) -> Result<EndpointIndex, Self::Error> {
        let index = (**self).endpoint_index();
        index.await
    }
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
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn load<S: EndpointSource>(store: &S) -> Result<Self, S::Error> {
        store.endpoint_index().await
    }

    /// Adds an active entry to this snapshot. No store changes.
    pub fn add(&mut self, endpoint: Endpoint) {
        self.tunnels.add(&endpoint);
        self.active.insert(endpoint.segments.clone(), endpoint);
    }

    /// Adds a revoked entry to this snapshot. It blocks what it matches, whatever the active entries say.
    pub fn revoke(&mut self, endpoint: Endpoint) {
        let mut segments = Vec::new();
        for segment in &endpoint.segments {
            match segment {
                Segment::Literal(text) => {
                    segments.extend(path::normalize(text).into_iter().map(Segment::Literal))
                }
                wildcard => segments.push(wildcard.clone()),
            }
        }
        self.tunnels.revoke(&endpoint);
        self.revoked.insert(segments, endpoint);
    }

    /// Looks up an encrypted connection to a host and port, through which any request could go.
    ///
    /// Only an `https` entry with no method and the path `/{*rest}` allows it. Any revoked entry for that host and port
    /// blocks it.
    pub fn check_tunnel(&self, origin: &Url) -> Admission<'_> {
        self.tunnels.check(origin)
    }

    /// Looks a request up.
    pub fn check(&self, method: &str, url: &Url) -> Admission<'_> {
        if !matches!(url.scheme(), "http" | "https") {
            return Admission::Unlisted;
        }
        let segments: Vec<Cow<'_, [u8]>> = url
            .path()
            .split('/')
            .skip(1)
            .map(|raw| percent_decode(raw.as_bytes()).into())
            .collect();
        if !self.revoked.is_empty() {
            let normalized: Vec<_> = segments
                .iter()
                .flat_map(|segment| path::normalize(segment))
                .map(Cow::Owned)
                .collect();
            if let Some(entry) = self
                .revoked
                .find(&method.to_ascii_uppercase(), url, &normalized)
            {
                return Admission::Revoked(entry);
            }
        }
        // No entry has a user name or a password.
        if !url.username().is_empty() || url.password().is_some() {
            return Admission::Unlisted;
        }
        match self.active.find(method, url, &segments) {
            Some(entry) => Admission::Allowed(entry),
            None => Admission::Unlisted,
        }
    }
}

impl Default for EndpointIndex {
    /// An index with no entries, which allows nothing.
    fn default() -> Self {
        Self {
            active: Matcher::new(Matching::Strict),
            revoked: Matcher::new(Matching::Loose),
            tunnels: Tunnels::default(),
        }
    }
}

impl FromIterator<Endpoint> for EndpointIndex {
    /// An index in which all these entries are active.
    fn from_iter<I: IntoIterator<Item = Endpoint>>(endpoints: I) -> Self {
        let mut index = Self::default();
        for endpoint in endpoints {
            index.add(endpoint);
        }
        index
    }
}

/// Which way a spelling that servers read differently is decided. Both ways block the request.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Matching {
    /// For active entries: it does not match.
    Strict,
    /// For revoked entries: it matches, so that no other spelling gets round a revocation.
    Loose,
}

impl Matching {
    /// A name with a dot at its end is the same host, which a revocation must reach under either spelling.
    fn host(self, host: &str) -> &str {
        match self {
            Self::Strict => host,
            Self::Loose => host.trim_end_matches('.'),
        }
    }

    /// Whether `{name}` stands for this segment.
    fn fits_one(self, segment: &[u8]) -> bool {
        self == Self::Loose || path::is_one_segment(segment)
    }

    /// Whether `{*rest}` stands for these segments.
    fn fits_rest(self, segments: &[Cow<'_, [u8]>]) -> bool {
        self == Self::Loose
            || (!segments.is_empty() && segments.iter().all(|segment| path::stays_inside(segment)))
    }
}

/// A tree of path segments for each host.
#[derive(Debug)]
struct Matcher {
    matching: Matching,
    hosts: HashMap<String, Node>,
    subdomains: HashMap<String, Node>,
}

/// The entries whose paths start with the segments that lead here.
#[derive(Debug, Default)]
struct Node {
    literal: HashMap<Vec<u8>, Node>,
    /// Some literal stands for a secret segment, by its digest. Only then is a request's segment hashed.
    has_masks: bool,
    any: Option<Box<Node>>,
    ending_here: Vec<Endpoint>,
    taking_the_rest: Vec<Endpoint>,
}

impl Matcher {
    fn new(matching: Matching) -> Self {
        Self {
            matching,
            hosts: HashMap::new(),
            subdomains: HashMap::new(),
        }
    }

    fn is_empty(&self) -> bool {
        self.hosts.is_empty() && self.subdomains.is_empty()
    }

    fn insert(&mut self, segments: Vec<Segment>, endpoint: Endpoint) {
        let (roots, name) = match &endpoint.host {
            HostPattern::Exact(host) => (&mut self.hosts, host),
            HostPattern::SubdomainsOf(domain) => (&mut self.subdomains, domain),
        };
        let mut node = roots
            .entry(self.matching.host(name).to_owned())
            .or_default();
        for segment in segments {
            node = match segment {
                Segment::Literal(text) => {
                    node.has_masks |= Segment::is_mask(&text);
                    node.literal.entry(text).or_default()
                }
                Segment::One => node.any.get_or_insert_default(),
                Segment::Rest => {
                    node.taking_the_rest.push(endpoint);
                    return;
                }
            };
        }
        node.ending_here.push(endpoint);
    }

    /// An entry that names the host comes before one that has a wildcard for it.
    fn find(&self, method: &str, url: &Url, segments: &[Cow<'_, [u8]>]) -> Option<&Endpoint> {
        let host = self.matching.host(url.host_str()?);
        let https = url.scheme() == "https";
        let port = url.port_or_known_default()?;
        let fits = |entry: &Endpoint| {
            entry.https == https
                && entry.port == port
                && entry.method.as_ref().is_none_or(|own| own == method)
        };
        if let Some(root) = self.hosts.get(host)
            && let Some(entry) = root.find(segments, &fits, self.matching)
        {
            return Some(entry);
        }
        let is_name = matches!(url.host(), Some(Host::Domain(_)))
            && host.len() <= MAX_HOST
            && !host.starts_with('.');
        if !is_name {
            return None;
        }
        let mut parents = host
            .match_indices('.')
            .filter_map(|(dot, _)| self.subdomains.get(&host[dot + 1..]));
        parents.find_map(|root| root.find(segments, &fits, self.matching))
    }
}

impl Node {
    /// The most specific entry wins: a literal, then `{name}`, then `{*rest}`.
    fn find(
        &self,
        segments: &[Cow<'_, [u8]>],
        fits: &impl Fn(&Endpoint) -> bool,
        matching: Matching,
    ) -> Option<&Endpoint> {
        if let Some((first, rest)) = segments.split_first() {
            if let Some(child) = self.literal.get(&**first)
                && let Some(entry) = child.find(rest, fits, matching)
            {
                return Some(entry);
            }
            if self.has_masks
                && let Some(child) = self.literal.get(Segment::mask(first).as_bytes())
                && let Some(entry) = child.find(rest, fits, matching)
            {
                return Some(entry);
            }
            if let Some(child) = &self.any
                && matching.fits_one(first)
                && let Some(entry) = child.find(rest, fits, matching)
            {
                return Some(entry);
            }
        } else if let Some(entry) = self.ending_here.iter().find(|entry| fits(entry)) {
            return Some(entry);
        }
        let entry = self.taking_the_rest.iter().find(|entry| fits(entry))?;
        matching.fits_rest(segments).then_some(entry)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn index(active: &[&str], revoked: &[&str]) -> EndpointIndex {
        let mut index: EndpointIndex = active.iter().map(|text| text.parse().unwrap()).collect();
        for text in revoked {
            index.revoke(text.parse().unwrap());
        }
        index
    }

    fn allows(index: &EndpointIndex, request: &str) -> bool {
        let (method, url) = request.split_once(' ').unwrap();
        url.parse()
            .is_ok_and(|url| index.check(method, &url).is_allowed())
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
        let index = index(
            &["https://api.test/{*rest}"],
            &["https://api.test/admin/{*rest}"],
        );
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
            assert!(
                !allows(&index, &format!("GET https://api.test/{path}")),
                "{path}"
            );
        }
    }

    #[test]
    fn a_revocation_holds_with_or_without_a_dot_after_the_host() {
        let active = ["https://*.api.test/{*rest}", "https://*.api.test./{*rest}"];
        for host in ["a.api.test", "a.api.test.", "*.api.test", "*.api.test."] {
            let index = index(&active, &[&format!("https://{host}/admin")]);
            for asked in ["GET https://a.api.test", "GET https://a.api.test."] {
                assert!(
                    allows(&index, &format!("{asked}/open"))
                        && !allows(&index, &format!("{asked}/admin")),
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
