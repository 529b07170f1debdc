//! Matches an encrypted connection, of which only the host and the port can be seen.

use url::Url;

use super::{Admission, Endpoint, HostPattern, Segment};

impl Endpoint {
    /// The one method that it allows, if it names one.
    pub fn method(&self) -> Option<&str> {
        self.method.as_deref()
    }

    /// Whether its scheme is `https`.
    pub fn is_https(&self) -> bool {
        self.https
    }

    /// Whether it allows every method and every path of its hosts.
    pub fn covers_whole_origin(&self) -> bool {
        self.method.is_none() && self.segments == [Segment::Rest]
    }

    fn has_host_and_port(&self, host: &str, port: u16) -> bool {
        // A name with a dot at its end is the same host.
        let host = host.trim_end_matches('.');
        let has_host = match &self.host {
            HostPattern::Exact(own) => own.trim_end_matches('.') == host,
            HostPattern::SubdomainsOf(domain) => host
                .strip_suffix(domain.trim_end_matches('.'))
                .is_some_and(|start| start.len() > 1 && start.ends_with('.')),
        };
        has_host && self.port == port
    }
}

/// The entries of an index that bear on tunnels.
#[derive(Debug, Default)]
pub(super) struct Tunnels {
    active: Vec<Endpoint>,
    revoked: Vec<Endpoint>,
}

impl Tunnels {
    /// Any request can go through a tunnel, so only an entry that allows them all opens one.
    pub(super) fn add(&mut self, endpoint: &Endpoint) {
        if endpoint.https && endpoint.covers_whole_origin() {
            self.active.push(endpoint.clone());
        }
    }

    /// For the same reason, revoking any path closes it.
    pub(super) fn revoke(&mut self, endpoint: &Endpoint) {
        self.revoked.push(endpoint.clone());
    }

    pub(super) fn check(&self, origin: &Url) -> Admission<'_> {
        let (Some(host), Some(port)) = (origin.host_str(), origin.port_or_known_default()) else {
            return Admission::Unlisted;
        };
        let matches = |entry: &&Endpoint| entry.has_host_and_port(host, port);
        if let Some(entry) = self.revoked.iter().find(matches) {
            return Admission::Revoked(entry);
        }
        // An entry that names the host comes first, since it may reach a private address.
        let active = self.active.iter().filter(matches);
        match active.min_by_key(|entry| entry.has_wildcard_host()) {
            Some(entry) => Admission::Allowed(entry),
            None => Admission::Unlisted,
        }
    }
}
