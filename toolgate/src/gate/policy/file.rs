//! Reads a policy from its file, or from text.

use std::io::{ErrorKind, Read as _};
use std::path::{Path, PathBuf};

use toolgate_core::policy::{Paths, PolicyError, PolicyText, Rules};

use super::servers::read_servers;
use crate::gate::paths::resolve;
use crate::record::{PolicyRef, Timestamp};

/// What a policy file holds.
#[derive(Debug, PartialEq)]
pub(super) enum Content {
    Text(String),
    Missing,
    Unreadable(String),
}

impl Content {
    pub(super) fn of(path: &Path) -> Self {
        let mut bytes = Vec::new();
        match std::fs::File::open(path).and_then(|file| {
            file.take(Rules::MAX_BYTES as u64 + 1)
                .read_to_end(&mut bytes)
        }) {
            Err(error) if error.kind() == ErrorKind::NotFound => Self::Missing,
            Err(error) => Self::Unreadable(format!("cannot read the policy: {error}")),
            Ok(size) if size > Rules::MAX_BYTES => Self::Unreadable(Rules::too_large()),
            Ok(_) => match String::from_utf8(bytes) {
                Ok(text) => Self::Text(text),
                Err(error) => Self::Unreadable(format!("{error}; save it as UTF-8")),
            },
        }
    }
}

/// When the file at a path, or the link to it, last changed. For a file that is gone, that is when its folder did.
pub(super) fn changed_at(path: &Path) -> Timestamp {
    /// Unlike the time of modification, no program can set this one.
    #[cfg(unix)]
    fn time(file: std::fs::Metadata) -> Timestamp {
        use std::os::unix::fs::MetadataExt as _;
        Timestamp::from_millis(
            file.ctime()
                .saturating_mul(1000)
                .saturating_add(file.ctime_nsec() / 1_000_000),
        )
    }
    #[cfg(not(unix))]
    fn time(file: std::fs::Metadata) -> Timestamp {
        file.modified()
            .map_or_else(|_| Timestamp::now(), Timestamp::from)
    }
    let of_file = [path.metadata(), path.symlink_metadata()]
        .into_iter()
        .flatten()
        .map(time)
        .max();
    of_file
        .or_else(|| folder_of(path).metadata().ok().map(time))
        .unwrap_or_else(Timestamp::now)
}

fn folder_of(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    path.parent().map(Path::to_owned).unwrap_or_default()
}

pub(super) fn builtin() -> Rules {
    Rules::builtin(Paths {
        folder: PathBuf::new(),
        resolve,
    })
}

/// `folder` is where a relative folder in a condition starts.
pub(super) fn parse(text: &str, origin: &str, folder: PathBuf) -> Result<Rules, PolicyError> {
    let rules = Rules::parse(text, origin, Paths { folder, resolve })?;
    read_servers(&rules)?;
    Ok(rules)
}

pub(super) fn parse_file(content: &Content, path: &Path) -> Result<Rules, PolicyError> {
    let origin = path.display().to_string();
    match content {
        Content::Text(text) => parse(text, &origin, folder_of(path)),
        Content::Missing => Err(PolicyError::of_file(
            origin,
            "cannot read the policy: there is no such file",
        )),
        Content::Unreadable(problem) => Err(PolicyError::of_file(origin, problem)),
    }
}

/// The rules of an earlier version of the file at `path`, from the store.
pub(super) fn parse_recorded(recorded: &PolicyText, path: &Path) -> Result<Rules, PolicyError> {
    if recorded.version == PolicyRef::BUILTIN {
        return Ok(builtin());
    }
    let origin = format!(
        "version {} of {}, which holds until `toolgate policy accept`",
        recorded.version,
        path.display()
    );
    parse(&recorded.text, &origin, folder_of(path))
}
