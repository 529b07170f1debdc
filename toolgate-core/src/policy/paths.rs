//! What the engine is told of the file system, which it does not read itself.

use std::io;
use std::path::{Path, PathBuf};

/// How the paths in a policy's conditions are read.
#[derive(Debug, Clone)]
pub struct Paths {
    /// Where a relative folder starts. If it is empty, that is the current folder.
    pub folder: PathBuf,
    /// Follows a path's links.
    pub resolve: fn(&Path) -> io::Result<Readings>,
}

impl Paths {
    /// For conditions that are known to ask about no path.
    pub(super) fn none() -> Self {
        Self {
            folder: PathBuf::new(),
            resolve: |_| Err(io::ErrorKind::Unsupported.into()),
        }
    }
}

/// The places that one path can stand for. They are the same unless the path has a link.
#[derive(Debug)]
pub struct Readings {
    /// What opening it reaches.
    pub target: PathBuf,
    /// What deleting or renaming it reaches: a link at its end is not followed.
    pub entry: PathBuf,
    /// What a program reaches that takes `..` out of the text first, as those in Node and Go do.
    pub tidied: PathBuf,
    /// It goes through `/proc`, as `/proc/self/cwd` does, and so leads elsewhere from another process.
    pub depends_on_process: bool,
}

impl Readings {
    /// Each of the places.
    pub fn all(&self) -> [&Path; 3] {
        [&self.target, &self.entry, &self.tidied]
    }
}
