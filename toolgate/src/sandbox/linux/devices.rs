//! The device files that a sandbox has.
//!
//! Most sandboxes borrow the host's own. Root owns those files, so even with no capabilities it could change the mode
//! of `/dev/null` for the whole machine. Root's sandboxes get copies.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt as _, PermissionsExt as _};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, mknodat};
use tempfile::TempDir;

const NAMES: [&str; 4] = ["null", "zero", "random", "urandom"];

pub(super) enum Devices {
    OfHost,
    Copies(TempDir),
}

impl Devices {
    pub(super) fn for_this_user() -> io::Result<Self> {
        if Path::new("/dev/null").metadata()?.uid() != rustix::process::geteuid().as_raw() {
            return Ok(Self::OfHost);
        }
        Self::copy().map_err(|error| {
            io::Error::other(format!(
                "root's sandbox needs device files of its own, and the temporary folder cannot hold them ({error}); \
                 run as another user"
            ))
        })
    }

    fn copy() -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder
            .prefix("toolgate-dev-")
            .permissions(Permissions::from_mode(0o700));
        let devices = Self::Copies(builder.tempdir()?);
        for (copy, usual) in devices.paths() {
            let number = usual.metadata()?.rdev();
            mknodat(
                CWD,
                &copy,
                FileType::CharacterDevice,
                Mode::RUSR | Mode::WUSR,
                number,
            )?;
        }
        // This fails on a file system that is mounted with `nodev`.
        File::open(devices.folder().join("null"))?;
        Ok(devices)
    }

    fn folder(&self) -> &Path {
        match self {
            Self::OfHost => Path::new("/dev"),
            Self::Copies(folder) => folder.path(),
        }
    }

    /// Each device, and the path at which programs look for it.
    pub(super) fn paths(&self) -> [(PathBuf, PathBuf); NAMES.len()] {
        NAMES.map(|name| (self.folder().join(name), Path::new("/dev").join(name)))
    }
}
