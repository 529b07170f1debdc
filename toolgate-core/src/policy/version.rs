//! What a version of a policy is known by.

use crate::record::Digest;

/// The text of one version of a policy.
#[derive(Debug, Clone)]
pub struct PolicyText {
    /// The digest of its lines.
    pub digest: Digest,
    /// What decisions call it.
    pub version: String,
    /// The text.
    pub text: String,
}

impl PolicyText {
    /// A text with its version, which neither line endings nor a byte order mark change.
    pub fn of(text: &str) -> Self {
        let lines: Vec<_> = text.trim_start_matches('\u{feff}').lines().collect();
        let digest = Digest::of(lines.join("\n").as_bytes());
        Self {
            digest,
            version: format!("{digest:.12}"),
            text: text.to_owned(),
        }
    }
}
