//! Where toolgate's own files are, so that no folder that a tool is handed leads to them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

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
    pub(crate) fn with_file(&self, file: PathBuf) -> Self {
        let mut own = self.clone();
        own.files.push(file);
        own
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().chain(&self.folders)
    }

    /// One of them that can be reached, replaced or made through `path`, which has no link in it.
    pub(crate) fn reached_through(&self, path: &Path) -> Option<&PathBuf> {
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
