//! What two entries both allow.

use super::{Endpoint, HostPattern, Segment};

impl Endpoint {
    /// The entry that allows just the requests that both of these do, if there are any.
    pub fn overlap(&self, other: &Self) -> Option<Self> {
        if self.https != other.https || self.port != other.port {
            return None;
        }
        let method = match (self.method(), other.method()) {
            (Some(ours), Some(theirs)) if ours != theirs => return None,
            (Some(method), _) | (_, Some(method)) => format!("{method} "),
            (None, None) => String::new(),
        };
        let (origin, _) = if other.host.covers(&self.host) {
            self.origin_and_path()?
        } else if self.host.covers(&other.host) {
            other.origin_and_path()?
        } else {
            return None;
        };
        let path = self.shared_path(other)?.join("/");
        format!("{method}{origin}/{path}").parse().ok()
    }

    /// As they are written, without the slash between them.
    fn origin_and_path(&self) -> Option<(&str, &str)> {
        let url = self.text.rsplit(' ').next()?;
        Some(match url.match_indices('/').nth(2) {
            Some((slash, _)) => (&url[..slash], &url[slash + 1..]),
            None => (url, ""),
        })
    }

    fn shared_path<'a>(&'a self, other: &'a Self) -> Option<Vec<&'a str>> {
        let our_texts: Vec<_> = self.origin_and_path()?.1.split('/').collect();
        let their_texts: Vec<_> = other.origin_and_path()?.1.split('/').collect();
        let mut path = Vec::new();
        for (at, pair) in self.segments.iter().zip(&other.segments).enumerate() {
            match pair {
                (Segment::Rest, _) => return Some([&path, their_texts.get(at..)?].concat()),
                (_, Segment::Rest) => return Some([&path, our_texts.get(at..)?].concat()),
                (Segment::One, _) => path.push(*their_texts.get(at)?),
                (ours, theirs) if ours == theirs || *theirs == Segment::One => {
                    path.push(*our_texts.get(at)?);
                }
                _ => return None,
            }
        }
        (self.segments.len() == other.segments.len()).then_some(path)
    }
}

impl HostPattern {
    fn covers(&self, other: &Self) -> bool {
        let (Self::Exact(name) | Self::SubdomainsOf(name)) = other;
        match self {
            _ if self == other => true,
            Self::Exact(_) => false,
            Self::SubdomainsOf(domain) => name.ends_with(&format!(".{domain}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_overlap_has_the_narrower_method_host_and_path() {
        for (one, other, both) in [
            (
                "https://*.a.test/{*rest}",
                "https://b.a.test/{*rest}",
                Some("https://b.a.test/{*rest}"),
            ),
            (
                "GET http://a.test:81/{*rest}",
                "http://a.test:81/x/{id}",
                Some("GET http://a.test:81/x/{id}"),
            ),
            (
                "http://a.test/{id}/y",
                "http://a.test/x/{*rest}",
                Some("http://a.test/x/y"),
            ),
            (
                "http://a.test/",
                "http://a.test/{*rest}",
                Some("http://a.test/"),
            ),
            ("https://*.a.test/", "https://a.test/", None),
            ("GET http://a.test/", "POST http://a.test/", None),
            ("http://a.test/x", "http://a.test/x/y", None),
            ("http://a.test/", "https://a.test/", None),
        ] {
            let [one, other] = [one, other].map(|text| text.parse::<Endpoint>().unwrap());
            for overlap in [one.overlap(&other), other.overlap(&one)] {
                assert_eq!(overlap.map(|entry| entry.to_string()).as_deref(), both);
            }
        }
    }
}
