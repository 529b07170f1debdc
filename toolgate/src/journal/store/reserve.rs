//! A file that holds a little of the disk, so that a store can be pruned once all the rest is full.
//!
//! Deleting rows takes room too, in the write-ahead log, and so does opening the database at all.

use std::io::Write as _;
use std::path::Path;

use super::Location;
use super::sqlite::companion;

const SUFFIX: &str = "-reserve";
const BYTES: usize = 4 << 20;

/// Makes the reserve if there is none. A store works without it, so a failure is no error.
pub(super) fn keep(database: &Path) {
    let path = companion(database, SUFFIX);
    if path.exists() || !has_room(database) {
        return;
    }
    let write = || -> std::io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
        file.write_all(&vec![0; BYTES])?;
        file.persist_noclobber(&path)?;
        Ok(())
    };
    if let Err(error) = write() {
        tracing::debug!("no room is kept for pruning the store: {error}");
    }
}

/// The reserve must not itself be what fills the disk.
#[cfg(unix)]
fn has_room(database: &Path) -> bool {
    let needed = 4 * BYTES as u64;
    let largest_file = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    let free =
        rustix::fs::statvfs(database).map_or(0, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
    free > needed && largest_file.is_none_or(|largest| largest > needed)
}

#[cfg(not(unix))]
fn has_room(_database: &Path) -> bool {
    true
}

impl Location {
    /// Gives up the few megabytes that a SQLite store keeps for pruning on a full disk.
    ///
    /// [`Store::prune`](crate::Store::prune) does so itself. Call this first if the store does not even open. The next
    /// worker to start makes the reserve again, once there is room.
    pub fn release_reserve(&self) {
        if let Self::Sqlite(database) = self {
            // There may be none, and pruning then says what is wrong.
            let _ = std::fs::remove_file(companion(database, SUFFIX));
        }
    }
}
