//! Decides whether a declared path may be handed out.

use std::io;
use std::path::{Component, Path, PathBuf};

use crate::gate::OwnPaths;

/// An absolute path that exists, has no link in it, and leads to none of toolgate's own files.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place(PathBuf);

impl Place {
    /// Checks a path. A relative one starts from `base`.
    pub(super) fn new(base: &Path, declared: &Path, own: &OwnPaths) -> Result<Self, String> {
        let shown = declared.display();
        let unusable = |error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => {
                format!("{shown} does not exist; create it, or correct the path")
            }
            _ => format!("{shown} cannot be used: {error}"),
        };
        let mut reached = PathBuf::new();
        if declared.is_relative() {
            reached = base.canonicalize().map_err(unusable)?;
        }
        for part in declared.components() {
            // Only the system makes links at the top, such as `/lib`, or `/tmp` on macOS.
            let is_at_top = reached.parent().is_none();
            reached.push(part);
            // A command that can write where a link is could point it anywhere.
            if matches!(part, Component::Normal(_)) && !is_at_top && reached.is_symlink() {
                return Err(format!(
                    "{} is a symbolic link, which could be pointed elsewhere; declare the real path",
                    reached.display()
                ));
            }
        }
        // The links at the top were followed above, and nothing else in the path may be one.
        let path = without_links(&reached).map_err(unusable)?;
        match own.reached_through(&path) {
            Some(own) => Err(format!(
                "{shown} would give access to {}, where toolgate keeps its policy, settings or store; \
                 declare a folder that does not hold it, such as a subfolder",
                own.display()
            )),
            None => Ok(Self(path)),
        }
    }

    pub(super) fn path(&self) -> &Path {
        &self.0
    }

    /// A handle to it. This fails if a part of the path has become a link since it was checked.
    #[cfg(target_os = "linux")]
    pub(super) fn open(&self) -> io::Result<std::os::fd::OwnedFd> {
        use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        Ok(openat2(
            CWD,
            &self.0,
            flags,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )?)
    }

    #[cfg(target_os = "linux")]
    pub(super) fn open_dir(&self) -> io::Result<cap_std::fs::Dir> {
        Ok(cap_std::fs::Dir::from_std_file(self.open()?.into()))
    }

    #[cfg(not(target_os = "linux"))]
    pub(super) fn open_dir(&self) -> io::Result<cap_std::fs::Dir> {
        cap_std::fs::Dir::open_ambient_dir(&self.0, cap_std::ambient_authority())
    }
}

/// Resolves a link at the top of a path, and takes the rest as it is written. To canonicalize all of it would follow a
/// link that was made a moment after the path was checked.
fn without_links(path: &Path) -> io::Result<PathBuf> {
    let mut real = PathBuf::new();
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir => drop(real.pop()),
            Component::Normal(name) if real.parent().is_none() => {
                real = real.join(name).canonicalize()?
            }
            part => real.push(part),
        }
    }
    real.symlink_metadata()?;
    Ok(real)
}
