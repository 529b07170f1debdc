//! Keeps calls away from toolgate's own files, under any policy.
//!
//! No schema says which arguments are paths, so each text is tried as one. A command line that only contains a path is
//! not seen here. What that can do to the policy is caught in `policy::edits`.

use std::borrow::Cow;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde_json::Value;
use toolgate_core::tool::{ends_in_one_of, holds_prose};
use url::Url;

use super::paths::{resolve, tidy};
use super::{Intent, OwnPaths};
use crate::journal::store::{DEFAULT_FOLDER, FileId};
use crate::journal::{Location, Store};
use crate::record::Decision;
use toolgate_core::policy::Readings;

const SETTINGS_FILE: &str = ".env";

/// A parameter whose name ends in one of these holds a path.
const PLACES: &[&str] = &[
    "dest",
    "destination",
    "dir",
    "directory",
    "file",
    "folder",
    "from",
    "path",
    "paths",
    "source",
    "src",
    "target",
    "to",
];

pub(super) struct OwnFiles {
    /// The policies and `.env`, which a call may read.
    settings: Files,
    /// The database and the signing key, which it may not.
    store: Files,
    /// The last part of the path of each of those files.
    names: Vec<OsString>,
}

#[derive(Default)]
struct Files {
    files: Vec<PathBuf>,
    folders: Vec<PathBuf>,
}

impl OwnFiles {
    /// The files in use, and those at the default places, which the next process to start here would use.
    pub(super) fn new<'a>(policies: impl IntoIterator<Item = &'a Path>, store: &Store) -> Self {
        let mut settings = Files::default();
        for policy in policies
            .into_iter()
            .chain([Path::new(super::policy::DEFAULT_FILE)])
        {
            add(&mut settings.files, policy);
            add(&mut settings.files, &policy.with_file_name(SETTINGS_FILE));
        }
        let mut stored = Files::default();
        for location in [store.location(), &Location::default()] {
            for file in store.files() {
                add(&mut stored.files, &file);
            }
            if let Some(folder) = location.own_folder() {
                add(&mut stored.folders, &folder);
            }
        }
        let files = settings.files.iter().chain(&stored.files);
        Self {
            names: files
                .filter_map(|file| Some(file.file_name()?.to_owned()))
                .collect(),
            settings,
            store: stored,
        }
    }

    /// The same, for keeping them out of the folders that tools are handed. `written` has them by the paths that they
    /// are opened by, since a link on such a path could be replaced.
    pub(super) fn paths(&self, mut written: Vec<PathBuf>) -> OwnPaths {
        written.extend(self.settings.files.iter().chain(&self.store.files).cloned());
        OwnPaths::new(&written, &self.store.folders)
    }

    /// The denial of a call that is aimed at one of them.
    pub(super) fn objection(&self, intent: &Intent) -> Option<Decision> {
        let tool = intent.tool();
        let is_own = |text: &str, holds: Holds| {
            if self.is_a_plain_word(text) {
                return false;
            }
            let aim = Aim::of(text, holds);
            self.store.holds(&aim) || tool.has_effects() && self.settings.holds(&aim)
        };
        let is_aimed = intent.args().as_object()?.iter().any(|(name, value)| {
            let holds = if tool.destinations.contains(name) {
                Holds::Path
            } else {
                Holds::by_name(name)
            };
            any_path(value, holds, &is_own)
        });
        is_aimed.then(|| Decision::deny("It is aimed at toolgate's own policy, settings or store."))
    }

    /// Most arguments are one word that names no file here and none of ours. That costs one system call to tell.
    fn is_a_plain_word(&self, text: &str) -> bool {
        text.bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-'))
            && !self
                .names
                .iter()
                .any(|name| name.eq_ignore_ascii_case(text))
            && Path::new(text).symlink_metadata().is_err()
    }
}

fn add(places: &mut Vec<PathBuf>, path: &Path) {
    for place in resolve(path).iter().flat_map(Readings::all) {
        if !places.iter().any(|known| known == place) {
            places.push(place.to_owned());
        }
    }
}

/// What a parameter holds, as far as its name tells.
#[derive(Clone, Copy, PartialEq)]
enum Holds {
    Prose,
    Path,
    Anything,
}

impl Holds {
    fn by_name(name: &str) -> Self {
        // So `.env` may be the content of a `.gitignore`.
        if holds_prose(name) {
            Self::Prose
        } else if ends_in_one_of(name, PLACES) {
            Self::Path
        } else {
            Self::Anything
        }
    }
}

/// Whether any text that may be a path passes the test. The keys of a map may be paths too.
fn any_path(value: &Value, holds: Holds, test: &impl Fn(&str, Holds) -> bool) -> bool {
    match value {
        Value::String(text) => holds != Holds::Prose && test(text, holds),
        Value::Array(items) => items.iter().any(|item| any_path(item, holds, test)),
        Value::Object(fields) => fields.iter().any(|(key, field)| {
            test(key, Holds::Anything) || any_path(field, Holds::by_name(key), test)
        }),
        Value::Null | Value::Bool(_) | Value::Number(_) => false,
    }
}

/// A text, taken as a path.
struct Aim {
    /// The path without `.` and `..`.
    written: PathBuf,
    /// Where it leads from this process. A word that names no file here has none.
    readings: Option<Readings>,
    /// The file that is there, by which a hard link or another letter case is known.
    file: Option<FileId>,
}

impl Aim {
    fn of(text: &str, holds: Holds) -> Self {
        let path = expand(text.trim());
        let mut written = tidy(&path);
        let is_one_name = written == *path && written.components().nth(1).is_none();
        // The word `data` is not aimed at a store in `data/`, unless it is given as a path.
        let is_only_a_word = || {
            path.symlink_metadata()
                .map_or(true, |found| found.is_dir() && holds != Holds::Path)
        };
        if is_one_name && is_only_a_word() {
            return Self {
                written,
                readings: None,
                file: None,
            };
        }
        let readings = resolve(&path).or_else(|_| resolve(&written)).ok();
        // For another process, only the end of such a path is known.
        if readings
            .as_ref()
            .is_some_and(|readings| readings.depends_on_process)
        {
            written = written
                .iter()
                .skip_while(|part| *part != "cwd")
                .skip(1)
                .collect();
        }
        let file = readings
            .as_ref()
            .and_then(|readings| FileId::of(&readings.target));
        Self {
            written,
            readings,
            file,
        }
    }
}

/// The path that a tool would make of `~/..` or of a `file:` URL.
fn expand(text: &str) -> Cow<'_, Path> {
    if let Some(rest) = text.strip_prefix("~/")
        && let Some(home) = std::env::home_dir()
    {
        return home.join(rest).into();
    }
    if text
        .get(..5)
        .is_some_and(|scheme| scheme.eq_ignore_ascii_case("file:"))
        && let Some(path) = Url::parse(text)
            .ok()
            .and_then(|url| url.to_file_path().ok())
    {
        return path.into();
    }
    Path::new(text).into()
}

impl Files {
    fn holds(&self, aim: &Aim) -> bool {
        // A tool may put a relative path under a folder of its own choice, so one that any folder would do for counts.
        if aim.written.is_relative() && self.could_end_in(&aim.written) {
            return true;
        }
        let is_own = |place: &Path| {
            self.files.iter().any(|file| file == place)
                || self.folders.iter().any(|folder| place.starts_with(folder))
        };
        if aim.readings.iter().flat_map(Readings::all).any(is_own) {
            return true;
        }
        aim.file.is_some() && self.files.iter().any(|file| FileId::of(file) == aim.file)
    }

    fn could_end_in(&self, relative: &Path) -> bool {
        let Some(name) = relative.file_name() else {
            return false;
        };
        let is_end_of = |file: &PathBuf| {
            file.file_name()
                .is_some_and(|own| own.eq_ignore_ascii_case(name))
                && file
                    .iter()
                    .rev()
                    .zip(relative.iter().rev())
                    .all(|(own, given)| own.eq_ignore_ascii_case(given))
        };
        let is_in_default_folder = || {
            relative
                .iter()
                .any(|part| part.eq_ignore_ascii_case(DEFAULT_FOLDER))
        };
        self.files.iter().any(is_end_of) || !self.folders.is_empty() && is_in_default_folder()
    }
}
