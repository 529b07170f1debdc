//! How servers may read a URL's path. They differ in how often they decode it and where they split it, so each check
//! here assumes the most careless one.

use std::borrow::Cow;

use percent_encoding::percent_decode;

/// How many times a chain of servers might decode a path.
const DECODINGS: usize = 4;

/// The text of a URL leads elsewhere than it appears to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum UnsafePath {
    /// The URL parser would turn it into a slash, or drop it.
    #[error("Its path has a backslash or a control character. Fill values in with `path_param`.")]
    HiddenCharacter,
    /// It has `.` or `..` in some spelling.
    #[error(
        "Its path has a `.` or `..` segment, which leads to another endpoint. Write the path without it, \
         and fill values in with `path_param`."
    )]
    DotSegment,
}

/// Checks the text of a URL, as every request does before it is looked up in the index.
///
/// It takes text because parsing a URL resolves `..` and drops tabs without a trace.
///
/// ```
/// # extern crate toolgate_core as toolgate;
/// use toolgate::record::{UnsafePath, check_path};
///
/// assert_eq!(check_path("https://api.example.com/users/7"), Ok(()));
/// assert_eq!(check_path("https://api.example.com/users/%2e%2e/admin"), Err(UnsafePath::DotSegment));
/// ```
///
/// # Errors
///
/// The path has a dot segment, a backslash or a control character. The query is not checked.
pub fn check_path(url: &str) -> Result<(), UnsafePath> {
    let path = url.split(['?', '#']).next().unwrap_or(url);
    if path
        .bytes()
        .any(|byte| byte == b'\\' || byte.is_ascii_control())
    {
        return Err(UnsafePath::HiddenCharacter);
    }
    if path
        .split('/')
        .any(|segment| decoded(segment.as_bytes()).is_some_and(|text| has_dot_segment(&text)))
    {
        return Err(UnsafePath::DotSegment);
    }
    Ok(())
}

/// Whether no server would see this segment lead out of the path before it.
pub(super) fn stays_inside(segment: &[u8]) -> bool {
    decoded(segment).is_some_and(|text| !may_traverse(&text))
}

/// Whether it stays inside, and every server would see exactly one segment in it.
pub(super) fn is_one_segment(segment: &[u8]) -> bool {
    let Some(text) = decoded(segment) else {
        return false;
    };
    let mut pieces = pieces(&text);
    let has_one_piece =
        pieces.next().is_some_and(|piece| !piece.is_empty()) && pieces.next().is_none();
    has_one_piece && !may_traverse(&text)
}

/// The segments that some server would see in one, decoded and in lower case.
pub(super) fn normalize(segment: &[u8]) -> Vec<Vec<u8>> {
    let text = decoded(segment).unwrap_or(Cow::Borrowed(segment));
    pieces(&text)
        .filter(|piece| !piece.is_empty())
        .map(<[u8]>::to_ascii_lowercase)
        .collect()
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

/// The segments that some server would see in a decoded one, each without its `;parameters`.
fn pieces(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|byte| matches!(byte, b'/' | b'\\'))
        .map(|piece| {
            piece
                .split(|byte| matches!(byte, b';' | b'?' | b'#'))
                .next()
                .unwrap_or(piece)
                .trim_ascii()
        })
}

fn has_dot_segment(text: &[u8]) -> bool {
    pieces(text).any(|piece| matches!(piece, b"." | b".."))
}

fn may_traverse(text: &[u8]) -> bool {
    // Bytes that are not UTF-8 may be an over-long spelling of a dot or a slash.
    text.iter().any(u8::is_ascii_control)
        || std::str::from_utf8(text).is_err()
        || has_dot_segment(text)
}
