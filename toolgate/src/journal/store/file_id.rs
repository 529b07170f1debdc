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

    /// The same with the file's size, for a file that is being written.
    pub(super) fn with_size(path: &Path) -> Option<(Self, u64)> {
        // Once a file's times have been read, Linux updates them at its next write, and the next sync must write that too.
        #[cfg(target_os = "linux")]
        {
            use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statx};
            if let Ok(file) = statx(
                CWD,
                path,
                AtFlags::empty(),
                StatxFlags::INO | StatxFlags::SIZE,
            ) {
                let device = makedev(file.stx_dev_major, file.stx_dev_minor);
                return Some((Self(device, file.stx_ino), file.stx_size));
            }
        }
        let file = path.metadata().ok()?;
        Some((Self::from_metadata(&file)?, file.len()))
    }

    #[cfg(unix)]
    fn from_metadata(file: &Metadata) -> Option<Self> {
        use std::os::unix::fs::MetadataExt as _;
        Some(Self(file.dev(), file.ino()))
    }

    /// Windows does not let a database that is open be removed or replaced.
    #[cfg(not(unix))]
    fn from_metadata(_file: &Metadata) -> Option<Self> {
        None
    }
}
