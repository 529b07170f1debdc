//! Decides whether a declared path may be handed out.

use std::collections::BTreeSet;
use std::io;
use std::path::{Component, Path, PathBuf};

use crate::journal::store::FileId;

/// toolgate's own policies, settings, store and keys, whether they exist yet or not.
#[derive(Clone, Default)]
pub(crate) struct OwnPaths {
    files: Vec<PathBuf>,
    /// Folders that hold nothing but toolgate's files.
    folders: Vec<PathBuf>,
}

impl OwnPaths {
    pub(crate) fn new(files: &[PathBuf], folders: &[PathBuf]) -> Self {
        let absolute = |paths: &[PathBuf]| {
            let paths = paths.iter().flat_map(std::path::absolute);
            Vec::from_iter(paths.collect::<BTreeSet<_>>())
        };
        Self {
            files: absolute(files),
            folders: absolute(folders),
        }
    }

    #[cfg(feature = "mcp")]
    pub(super) fn with_file(&self, file: PathBuf) -> Self {
        let mut own = self.clone();
        own.files.push(file);
        own
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().chain(&self.folders)
    }

    /// One of them that can be reached, replaced or made through `path`, which has no link in it.
    fn reached_through(&self, path: &Path) -> Option<&PathBuf> {
        let id = FileId::of(path);
        // Ids find another letter case, a bind mount, and a way to our file that only passes through `path`.
        let is_same = |other: &Path| match id {
            Some(_) => FileId::of(other) == id,
            None => other.canonicalize().is_ok_and(|other| other == path),
        };
        let mut seen = BTreeSet::new();
        for own in self.all() {
            if own
                .ancestors()
                .any(|above| seen.insert(above) && is_same(above))
            {
                return Some(own);
            }
        }
        let holds_path = |own: &&PathBuf| own.canonicalize().is_ok_and(|own| path.starts_with(own));
        let is_linked = |own: &&PathBuf| has_other_names(own) && holds_file(path, FileId::of(own));
        let mut folders = self.folders.iter();
        folders
            .find(holds_path)
            .or_else(|| self.files.iter().find(is_linked))
    }
}

#[cfg(unix)]
fn has_other_names(file: &Path) -> bool {
    use std::os::unix::fs::MetadataExt as _;
    file.metadata()
        .is_ok_and(|file| file.is_file() && file.nlink() > 1)
}

#[cfg(not(unix))]
fn has_other_names(_file: &Path) -> bool {
    false
}

/// Searches a whole tree for a hard link. That is slow, and needed only for a file that has several names.
fn holds_file(root: &Path, file: Option<FileId>) -> bool {
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            match entry.file_type() {
                Ok(kind) if kind.is_dir() => folders.push(entry.path()),
                Ok(kind) if kind.is_file() && FileId::of(&entry.path()) == file => return true,
                _ => {}
            }
        }
    }
    false
}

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
