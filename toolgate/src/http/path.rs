//! A request's URL as the caller wrote it. The URL parser resolves `..` and drops tabs without a trace, so the text is
//! what has to be checked.

use ::http::Method;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use url::Url;

use super::HttpError;
use crate::record::{UnsafePath, check_path};

/// All but the unreserved characters of RFC 3986.
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

/// Why the text of a URL is not sent.
#[derive(Debug, Clone, Copy, thiserror::Error)]
pub(super) enum UnsafeTarget {
    #[error(transparent)]
    Path(#[from] UnsafePath),
    #[error(
        "Its URL has a `#`, and what follows that is never sent. Fill values in with `path_param`."
    )]
    Fragment,
}

/// A URL or a path, and the values for its `{name}`s.
pub(super) struct Target {
    text: String,
    params: Vec<(String, String)>,
}

impl Target {
    pub(super) fn new(text: &str) -> Self {
        // This is what the URL parser trims too.
        Self {
            text: text.trim_matches(|c| c <= ' ').to_owned(),
            params: Vec::new(),
        }
    }

    pub(super) fn set(&mut self, name: &str, value: String) {
        self.params.retain(|(known, _)| known != name);
        self.params.push((name.to_owned(), value));
    }

    pub(super) fn parse(&self, base: Option<&Url>) -> Result<Url, HttpError> {
        let url = match (Url::parse(&self.text), base) {
            (Err(url::ParseError::RelativeUrlWithoutBase), Some(base)) => Url::parse(&format!(
                "{}/{}",
                base.as_str().trim_end_matches('/'),
                self.text.trim_start_matches('/')
            )),
            (parsed, _) => parsed,
        };
        // The text is not shown, since there is no telling where a secret is in a URL that does not parse.
        url.map_err(|error| {
            HttpError::Invalid(format!(
                "the URL does not parse: {error}; give a whole URL, or the client a `base_url`"
            ))
        })
    }

    /// Puts the values into the text, and into the path of `url`, which was parsed from it.
    pub(super) fn fill_in(self, url: &mut Url, base: Option<&Url>) -> Result<Self, HttpError> {
        let (path, query) = split_query(&self.text);
        if self.params.is_empty() && !path.contains('{') {
            return Ok(self);
        }
        let path = expand(path, &self.params)?;
        let filled = Self {
            text: path + query,
            params: Vec::new(),
        };
        let parsed = filled.parse(base)?;
        if parsed.origin() != url.origin() {
            return Err(HttpError::Invalid(
                "`path_param` fills in the path, not the host".into(),
            ));
        }
        url.set_path(parsed.path());
        Ok(filled)
    }

    /// Refuses a URL that leads elsewhere than its text appears to.
    pub(super) fn check(&self, method: &Method) -> Result<(), UnsafeTarget> {
        check_path(&self.text)?;
        // A link to a page may have a fragment. Anywhere else a `#` came with a value, and cuts the path short.
        if self.text.contains('#') && !(method.is_safe() && Url::parse(&self.text).is_ok()) {
            return Err(UnsafeTarget::Fragment);
        }
        Ok(())
    }
}

fn split_query(url: &str) -> (&str, &str) {
    url.split_at(url.find(['?', '#']).unwrap_or(url.len()))
}

/// Fills a template in, in one pass, so that no value is taken for a name.
fn expand(template: &str, params: &[(String, String)]) -> Result<String, HttpError> {
    let mut pieces = template.split('{');
    let mut path = pieces.next().unwrap_or_default().to_owned();
    let mut unused: Vec<_> = params.iter().map(|(name, _)| name.as_str()).collect();
    for piece in pieces {
        let Some((placeholder, rest)) = piece
            .split_once('}')
            .filter(|(placeholder, _)| is_name(placeholder))
        else {
            path.extend(["{", piece]);
            continue;
        };
        let name = placeholder.trim_start_matches('*');
        let Some((_, value)) = params.iter().find(|(known, _)| known == name) else {
            let problem = format!(
                "the path has {{{placeholder:.40}}}, and no value for it; give one with `path_param`"
            );
            return Err(HttpError::Invalid(problem));
        };
        let segments: Vec<_> = if placeholder.starts_with('*') {
            value.split('/').collect()
        } else {
            vec![value]
        };
        // Without a value the path is another one: `/customers/` is the list of them all.
        if segments[0].is_empty() {
            let problem =
                format!("the value for {{{placeholder}}} is empty, or starts with a slash");
            return Err(HttpError::Invalid(problem));
        }
        let encoded: Vec<_> = segments
            .iter()
            .map(|part| utf8_percent_encode(part, ENCODED).to_string())
            .collect();
        path.extend([encoded.join("/").as_str(), rest]);
        unused.retain(|known| *known != name);
    }
    if let Some(name) = unused.first() {
        let problem =
            format!("the path has no {{{name}}} to fill in; for a value in the query, use `query`");
        return Err(HttpError::Invalid(problem));
    }
    Ok(path)
}

fn is_name(placeholder: &str) -> bool {
    let name = placeholder.strip_prefix('*').unwrap_or(placeholder);
    !name.is_empty()
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-'))
}

#[cfg(test)]
mod tests {
    use percent_encoding::percent_decode_str;
    use proptest::prelude::*;

    use super::*;

    const AWKWARD: &str =
        "(\\.|\\.\\.|/|\\\\|%2e|%2E|%2f|%|\\?|#|;|\t|\n|\\x00| |\\{id\\}|a|é){0,6}";

    fn sent(target: Target) -> Option<Url> {
        let base = Url::parse("https://api.test/v1").unwrap();
        let mut url = target.parse(Some(&base)).ok()?;
        target
            .fill_in(&mut url, Some(&base))
            .ok()?
            .check(&Method::GET)
            .ok()?;
        Some(url)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, ..crate::seeded() })]

        #[test]
        fn a_value_arrives_as_its_own_segment_or_not_at_all(id in AWKWARD) {
            let mut target = Target::new("/customers/{id}/notes");
            target.set("id", id.clone());
            if let Some(url) = sent(target) {
                let segments = url.path_segments().unwrap();
                let segments: Vec<_> = segments.map(|segment| percent_decode_str(segment).decode_utf8_lossy()).collect();
                prop_assert_eq!(segments, ["v1", "customers", &id, "notes"]);
                prop_assert_eq!(url.query(), None);
            }
        }

        #[test]
        fn a_value_that_was_pasted_in_never_climbs(id in AWKWARD) {
            if let Some(url) = sent(Target::new(&format!("/customers/{id}"))) {
                prop_assert!(url.path().starts_with("/v1/customers/"), "{}", url);
            }
        }
    }
}
