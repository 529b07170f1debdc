//! Guesses a server's sandbox from its command, for a person to check.

use std::path::{Path, PathBuf};

use super::advice;
use super::place::Place;
use crate::gate::OwnPaths;
use crate::gate::policy::McpSandbox;

impl McpSandbox {
    /// A guess at what a command needs: to read its own code, and the paths among its arguments.
    ///
    /// `folder` is the one that it starts in. Nothing is guessed to be written to, and no endpoint is. What
    /// [no sandbox may have](Self::left_out_of_draft) is left out.
    pub fn draft(command: &[String], folder: &Path) -> Self {
        Self {
            read: guess(command, folder).allowed,
            ..Self::default()
        }
    }

    /// The paths that the command seems to need, and that hold toolgate's own files.
    pub fn left_out_of_draft(command: &[String], folder: &Path) -> Vec<PathBuf> {
        guess(command, folder).refused
    }
}

struct Guess {
    allowed: Vec<PathBuf>,
    refused: Vec<PathBuf>,
}

fn guess(command: &[String], folder: &Path) -> Guess {
    let mut needed = Vec::new();
    if let Some((program, args)) = command.split_first() {
        needed = advice::installed_in(Path::new(program), folder);
        let args = args.iter().filter(|arg| !arg.is_empty());
        needed.extend(args.filter_map(|arg| advice::to_declare(&folder.join(arg))));
    }
    let folder = folder.canonicalize().unwrap_or_else(|_| folder.to_owned());
    let in_both = |name: &str| [folder.join(name), PathBuf::from(name)];
    let files = [in_both("toolgate.toml"), in_both(".env")].concat();
    let own = OwnPaths::new(&files, &in_both(".toolgate"));
    let is_allowed = |path: &PathBuf| Place::new(&folder, path, &own).is_ok();
    let (allowed, refused) = needed.into_iter().partition(is_allowed);
    Guess {
        allowed: as_written(allowed, &folder),
        refused: as_written(refused, &folder),
    }
}

/// The outermost of these paths, relative to `folder` where they are inside it.
fn as_written(mut paths: Vec<PathBuf>, folder: &Path) -> Vec<PathBuf> {
    paths.sort();
    paths.dedup_by(|inner, outer| inner.starts_with(outer));
    for path in &mut paths {
        if let Ok(relative) = path.strip_prefix(folder) {
            *path = Path::new(".").join(relative).components().collect();
        }
    }
    paths
}
