//! How much of an entry another one blocks once it is revoked.

use super::{Endpoint, HostPattern, Segment, path};

/// How many of an entry's requests a revocation blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Overlap {
    /// None of them.
    None,
    /// Some.
    Part,
    /// All.
    Whole,
}

impl Endpoint {
    /// How many of the requests that this entry matches are blocked by revoking `revoked`.
    pub fn blocked_by(&self, revoked: &Self) -> Overlap {
        if self.https != revoked.https || self.port != revoked.port {
            return Overlap::None;
        }
        let methods = match (&self.method, &revoked.method) {
            (_, None) => Overlap::Whole,
            (None, Some(_)) => Overlap::Part,
            (own, other) => whole_if(own == other),
        };
        let paths = paths(&normalized(self), &normalized(revoked));
        methods.min(hosts(&self.host, &revoked.host)).min(paths)
    }
}

fn whole_if(is_same: bool) -> Overlap {
    if is_same {
        Overlap::Whole
    } else {
        Overlap::None
    }
}

fn hosts(own: &HostPattern, revoked: &HostPattern) -> Overlap {
    use HostPattern::{Exact, SubdomainsOf};
    let (Exact(own_name) | SubdomainsOf(own_name)) = own;
    let (Exact(revoked_name) | SubdomainsOf(revoked_name)) = revoked;
    let own_name = own_name.trim_end_matches('.');
    let revoked_name = revoked_name.trim_end_matches('.');
    let is_below = |name: &str, domain: &str| name.ends_with(&format!(".{domain}"));
    match (own, revoked) {
        (Exact(_), Exact(_)) | (SubdomainsOf(_), SubdomainsOf(_)) if own_name == revoked_name => {
            Overlap::Whole
        }
        (_, SubdomainsOf(_)) if is_below(own_name, revoked_name) => Overlap::Whole,
        (SubdomainsOf(_), _) if is_below(revoked_name, own_name) => Overlap::Part,
        _ => Overlap::None,
    }
}

/// A revocation reaches every spelling of a path.
fn normalized(endpoint: &Endpoint) -> Vec<Segment> {
    let mut segments = Vec::new();
    for segment in &endpoint.segments {
        match segment {
            Segment::Literal(text) => {
                segments.extend(path::normalize(text).into_iter().map(Segment::Literal));
            }
            wildcard => segments.push(wildcard.clone()),
        }
    }
    segments
}

fn paths(own: &[Segment], revoked: &[Segment]) -> Overlap {
    match (own, revoked) {
        ([], []) | (_, [Segment::Rest, ..]) => Overlap::Whole,
        ([Segment::Rest, ..], _) => Overlap::Part,
        ([first, own @ ..], [other, revoked @ ..]) => {
            let here = match (first, other) {
                (_, Segment::One) => Overlap::Whole,
                (Segment::One, _) => Overlap::Part,
                _ => whole_if(first == other),
            };
            here.min(paths(own, revoked))
        }
        _ => Overlap::None,
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Admission, EndpointIndex};
    use super::*;

    #[test]
    fn the_overlap_is_what_the_index_blocks() {
        let combine = |methods: &[&str], hosts: &[&str], paths: &[&str]| {
            let mut all = Vec::new();
            for method in methods {
                for host in hosts {
                    all.extend(
                        paths
                            .iter()
                            .map(|path| format!("{method} https://{host}{path}")),
                    );
                }
            }
            all
        };
        let entries = combine(
            &["", "GET", "POST"],
            &["a.test", "b.a.test", "*.a.test", "*.b.a.test"],
            &[
                "/",
                "/u",
                "/U/",
                "/{id}",
                "/u/{id}",
                "/{*rest}",
                "/u/{*rest}",
            ],
        );
        let entries: Vec<Endpoint> = entries.iter().map(|text| text.parse().unwrap()).collect();
        let requests = combine(
            &["GET", "POST"],
            &["a.test", "b.a.test", "c.a.test", "c.b.a.test"],
            &["/", "/u", "/u/", "/U/", "/v", "/u/v", "/v/v", "/u/v/w"],
        );
        let requests = requests
            .iter()
            .map(|request| request.split_once(' ').unwrap());
        let requests: Vec<_> = requests
            .map(|(method, url)| (method, url.parse().unwrap()))
            .collect();

        for own in &entries {
            let active = EndpointIndex::from_iter([own.clone()]);
            let mut matched = requests.clone();
            matched.retain(|(method, url)| active.check(method, url).is_allowed());
            for revoked in &entries {
                let mut index = EndpointIndex::default();
                index.revoke(revoked.clone());
                let answers = matched.iter().map(|(method, url)| index.check(method, url));
                let expected = match answers
                    .filter(|answer| *answer != Admission::Unlisted)
                    .count()
                {
                    0 => Overlap::None,
                    blocked if blocked == matched.len() => Overlap::Whole,
                    _ => Overlap::Part,
                };
                assert_eq!(own.blocked_by(revoked), expected, "{own} by {revoked}");
            }
        }
    }
}
