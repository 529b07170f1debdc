//! Tells one file from another that has taken its name.

use std::fs::Metadata;
use std::path::Path;

/// A file's device and inode.
///
/// It comes from the path alone. Opening and closing a database's file would drop this process's locks on it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct FileId(u64, u64);

impl FileId {
    /// `None` if nothing is there, or the system has no such ids.
    pub(crate) fn of(path: &Path) -> Option<Self> {
        Self::from_metadata(&path.metadata().ok()?)
    }

    #[cfg(unix)]
    pub(super) fn from_metadata(file: &Metadata) -> Option<Self> {
        use std::os::unix::fs::MetadataExt as _;
        Some(Self(file.dev(), file.ino()))
    }

    /// Windows does not let a database that is open be removed or replaced.
    #[cfg(not(unix))]
    pub(super) fn from_metadata(_file: &Metadata) -> Option<Self> {
        None
    }
}
