//! Device files for a sandbox that root starts.
//!
//! bubblewrap lends the host's own `/dev/null`. Root owns that file, so even with no capabilities it could change its
//! mode for the whole machine. Root's sandboxes get copies.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt as _, PermissionsExt as _};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, mknodat};
use tempfile::TempDir;

const NAMES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];

pub(super) struct PrivateDevices(TempDir);

impl PrivateDevices {
    /// `None` unless this process's user owns the host's devices.
    pub(super) fn if_root() -> io::Result<Option<Self>> {
        if Path::new("/dev/null").metadata()?.uid() != rustix::process::geteuid().as_raw() {
            return Ok(None);
        }
        let devices = Self::make().map_err(|error| {
            io::Error::other(format!(
                "root's sandbox needs device files of its own, and the temporary folder cannot hold them ({error}); \
                 run as another user"
            ))
        })?;
        Ok(Some(devices))
    }

    fn make() -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder
            .prefix("toolgate-dev-")
            .permissions(Permissions::from_mode(0o700));
        let devices = Self(builder.tempdir()?);
        for (private, usual) in devices.paths() {
            let number = usual.metadata()?.rdev();
            mknodat(
                CWD,
                &private,
                FileType::CharacterDevice,
                Mode::RUSR | Mode::WUSR,
                number,
            )?;
        }
        // This fails on a file system that is mounted with `nodev`.
        File::open(devices.0.path().join("null"))?;
        Ok(devices)
    }

    /// Each copy, and the path at which programs look for it.
    pub(super) fn paths(&self) -> [(PathBuf, PathBuf); 6] {
        NAMES.map(|name| (self.0.path().join(name), Path::new("/dev").join(name)))
    }
}
