//! The folder that a tool is given.

use std::fmt;
use std::io::{self, ErrorKind, Read as _, Write as _};
use std::marker::PhantomData;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use cap_std::fs::{self, OpenOptions};
use serde::Serialize;

use super::{Call, TrustedDir};
use crate::ConfigError;
use crate::record::{Event, FileAccess, FileOperation, Fingerprint};

const MAX_FILE: u64 = 32 << 20;
const MAX_ENTRIES: usize = 100_000;
const MAX_PATH: usize = 4096;

/// A folder that no path or link leads out of. Each operation is recorded.
///
/// Declare it with [`#[trusted_dir]`](macro@crate::trusted_dir), and take it in a tool as `#[inject] files: Dir<Name>`.
/// Paths are relative to the folder. It and its clones stop working when the tool's call ends.
///
/// ```
/// use toolgate::prelude::*;
///
/// #[trusted_dir(path = "notes")]
/// struct Notes;
///
/// /// Read a note.
/// #[function_tool(side_effects = [])]
/// fn read_note(#[inject] notes: Dir<Notes>, path: String) -> std::io::Result<String> {
///     notes.read_to_string(path)
/// }
/// ```
///
/// The methods block, as those of [`std::fs`] do.
///
/// # Errors
///
/// Each error names the operation and the path. Beside the system's own, the kinds are:
///
/// - [`PermissionDenied`](ErrorKind::PermissionDenied) if the path leads outside, if a tool with no side effects asks
///   for a change, or if the call has ended.
/// - [`FileTooLarge`](ErrorKind::FileTooLarge) for a file over 32 MiB, or a folder of over 100,000 entries.
/// - [`InvalidInput`](ErrorKind::InvalidInput) for a pipe, a socket or a device.
/// - [`Other`](ErrorKind::Other) if the journal can no longer be written.
pub struct Dir<D> {
    opened: Arc<Opened>,
    name: PhantomData<fn() -> D>,
}

struct Opened {
    call: Arc<Call>,
    root: fs::Dir,
    path: String,
}

/// What is at a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FileKind {
    /// A regular file.
    File,
    /// A folder.
    Dir,
    /// A symbolic link.
    Link,
    /// A pipe, a socket or a device.
    Other,
}

impl FileKind {
    fn of(kind: fs::FileType) -> Self {
        if kind.is_file() {
            Self::File
        } else if kind.is_dir() {
            Self::Dir
        } else if kind.is_symlink() {
            Self::Link
        } else {
            Self::Other
        }
    }
}

/// One name in a folder.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DirEntry {
    /// The name. Bytes that are not UTF-8 are replaced.
    pub name: String,
    /// What it is. A link is not followed.
    pub kind: FileKind,
}

/// The kind and size of what a path leads to.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Metadata {
    /// What it is.
    pub kind: FileKind,
    /// Its size in bytes.
    pub size: u64,
}

impl<D: TrustedDir> Dir<D> {
    pub(crate) fn open(call: &Arc<Call>) -> Result<Self, ConfigError> {
        let place = call.settings.folder::<D>(call.tenant.as_deref())?;
        let path = place.path().display().to_string();
        let root = place
            .open_dir()
            .map_err(|error| ConfigError::new(format!("{path} cannot be opened: {error}")))?;
        let call = call.clone();
        Ok(Self {
            opened: Arc::new(Opened { call, root, path }),
            name: PhantomData,
        })
    }
}

impl<D> Dir<D> {
    /// Reads a whole file.
    pub fn read(&self, path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
        let path = path.as_ref();
        self.perform(FileOperation::Read, path, |root, record| {
            let bytes = read_file(root, path)?;
            record.content(&bytes);
            Ok(bytes)
        })
    }

    /// Reads a whole file of UTF-8.
    pub fn read_to_string(&self, path: impl AsRef<Path>) -> io::Result<String> {
        let path = path.as_ref();
        String::from_utf8(self.read(path)?).map_err(|_| {
            let problem = format!("cannot read {}: it is not UTF-8 text", path.display());
            io::Error::new(ErrorKind::InvalidData, problem)
        })
    }

    /// Lists a folder, in the order of the names. `"."` is this one.
    pub fn read_dir(&self, path: impl AsRef<Path>) -> io::Result<Vec<DirEntry>> {
        let path = path.as_ref();
        self.perform(FileOperation::List, path, |root, _| {
            let mut entries = Vec::new();
            for entry in root.read_dir(path)? {
                if entries.len() == MAX_ENTRIES {
                    let problem = format!("it has more than the limit of {MAX_ENTRIES} entries");
                    return Err(io::Error::new(ErrorKind::FileTooLarge, problem));
                }
                let entry = entry?;
                entries.push(DirEntry {
                    name: entry.file_name().to_string_lossy().into_owned(),
                    kind: FileKind::of(entry.file_type()?),
                });
            }
            entries.sort_by(|a, b| a.name.cmp(&b.name));
            Ok(entries)
        })
    }

    /// The kind and size of what a path leads to.
    pub fn metadata(&self, path: impl AsRef<Path>) -> io::Result<Metadata> {
        let path = path.as_ref();
        self.perform(FileOperation::Inspect, path, |root, _| {
            let found = root.metadata(path)?;
            Ok(Metadata {
                kind: FileKind::of(found.file_type()),
                size: found.len(),
            })
        })
    }

    /// Makes or replaces a file, whole or not at all. A file that was there keeps its permissions.
    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> io::Result<()> {
        let path = path.as_ref();
        let content = content.as_ref();
        self.perform(FileOperation::Write, path, |root, record| {
            replace_file(root, path, content)?;
            record.content(content);
            Ok(())
        })
    }

    /// Makes a folder, and any that are missing above it.
    pub fn create_dir_all(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let path = path.as_ref();
        self.perform(FileOperation::CreateDir, path, |root, _| {
            root.create_dir_all(path)
        })
    }

    /// Removes a file or a link.
    pub fn remove_file(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let path = path.as_ref();
        self.perform(FileOperation::Remove, path, |root, _| {
            root.remove_file(path)
        })
    }

    /// Removes a folder and all that it holds. It follows no link in it.
    pub fn remove_dir_all(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let path = path.as_ref();
        self.perform(FileOperation::Remove, path, |root, _| {
            let is_named = matches!(path.components().next_back(), Some(Component::Normal(_)));
            if !is_named || root.canonicalize(path)? == Path::new(".") {
                return Err(denied(
                    "only a folder inside this one can be removed, by its name",
                ));
            }
            root.remove_dir_all(path)
        })
    }

    /// Moves a file or a folder within this one.
    pub fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
        let from = from.as_ref();
        let to = to.as_ref();
        self.perform(FileOperation::Rename, from, |root, record| {
            record.access.to = Some(shown(to));
            check_path(to)?;
            root.rename(from, root, to)
        })
    }

    /// The one way to the folder: it checks that the call may do this, and records what came of it.
    fn perform<T>(
        &self,
        operation: FileOperation,
        path: &Path,
        work: impl FnOnce(&fs::Dir, &mut Record<'_>) -> io::Result<T>,
    ) -> io::Result<T> {
        let Opened {
            call,
            root,
            path: folder,
        } = &*self.opened;
        let outcome = call.while_open(|log| {
            // What cannot be recorded is not done.
            log.check_writable().map_err(io::Error::other)?;
            let mut record = Record {
                access: FileAccess::new(call.id, folder.clone(), operation, shown(path)),
                secrets: log.secrets(),
            };
            let outcome = if operation.is_change() && !call.may_write {
                Err(denied(
                    "a tool with no side effects may only read; declare its `side_effects`",
                ))
            } else {
                check_path(path).and_then(|()| work(root, &mut record))
            };
            record.access.error = outcome.as_ref().err().map(ToString::to_string);
            log.append(Event::Accessed(Box::new(record.access)));
            outcome
        });
        let outcome = outcome.unwrap_or_else(|| Err(denied("the tool's call has ended")));
        outcome.map_err(|error| {
            let problem = format!("cannot {} {}: {error}", operation.as_str(), shown(path));
            io::Error::new(error.kind(), problem)
        })
    }
}

/// The record of an operation that is under way.
struct Record<'a> {
    access: FileAccess,
    secrets: &'a crate::record::Secrets,
}

impl Record<'_> {
    fn content(&mut self, bytes: &[u8]) {
        self.access.content = Some(Fingerprint::of(bytes, self.secrets));
    }
}

fn denied(problem: &str) -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, problem)
}

fn too_large() -> io::Error {
    let problem = format!("it is larger than the limit of {MAX_FILE} bytes");
    io::Error::new(ErrorKind::FileTooLarge, problem)
}

fn not_a_file() -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, "it is not a regular file")
}

fn shown(path: &Path) -> String {
    match path.as_os_str().len() {
        0..=MAX_PATH => path.display().to_string(),
        length => format!("(a path of {length} bytes)"),
    }
}

/// Gives a better message for the common mistakes. What keeps a path inside is cap-std.
fn check_path(path: &Path) -> io::Result<()> {
    if path.as_os_str().len() > MAX_PATH {
        let problem = format!("the path is longer than the limit of {MAX_PATH} bytes");
        return Err(io::Error::new(ErrorKind::InvalidFilename, problem));
    }
    if path.has_root() {
        return Err(denied(
            "the path is absolute; give one that is relative to the folder",
        ));
    }
    Ok(())
}

fn read_file(root: &fs::Dir, path: &Path) -> io::Result<Vec<u8>> {
    let mut options = OpenOptions::new();
    options.read(true);
    // Opening a pipe would otherwise wait for a writer.
    #[cfg(unix)]
    fs::OpenOptionsExt::custom_flags(
        &mut options,
        rustix::fs::OFlags::NONBLOCK.bits().cast_signed(),
    );
    let file = root.open_with(path, &options)?;
    if !file.metadata()?.is_file() {
        return Err(not_a_file());
    }
    let mut bytes = Vec::new();
    if file.take(MAX_FILE + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE {
        return Err(too_large());
    }
    Ok(bytes)
}

/// Writes a new file and moves it into place. A write to the old one would also change its hard links outside.
fn replace_file(root: &fs::Dir, path: &Path, content: &[u8]) -> io::Result<()> {
    if content.len() as u64 > MAX_FILE {
        return Err(too_large());
    }
    let (target, permissions): (PathBuf, _) = match root.metadata(path) {
        Ok(old) if !old.is_file() => return Err(not_a_file()),
        Ok(old) if old.permissions().readonly() => return Err(denied("the file is read-only")),
        Ok(old) => (root.canonicalize(path)?, Some(old.permissions())),
        Err(error) if error.kind() == ErrorKind::NotFound => (path.to_owned(), None),
        Err(error) => return Err(error),
    };
    let draft = target.with_file_name(format!(".draft-{}", uuid::Uuid::new_v4().simple()));
    let mut file = root.open_with(&draft, OpenOptions::new().write(true).create_new(true))?;
    let finish = || {
        if let Some(permissions) = permissions {
            file.set_permissions(without_set_id(permissions))?;
        }
        file.write_all(content)?;
        drop(file);
        root.rename(&draft, root, &target)
    };
    finish().inspect_err(|_| drop(root.remove_file(&draft)))
}

/// New content must not run as the file's owner.
#[cfg(unix)]
fn without_set_id(permissions: fs::Permissions) -> fs::Permissions {
    use cap_std::fs::PermissionsExt as _;
    fs::Permissions::from_mode(permissions.mode() & 0o777)
}

#[cfg(not(unix))]
fn without_set_id(permissions: fs::Permissions) -> fs::Permissions {
    permissions
}

impl<D> Clone for Dir<D> {
    fn clone(&self) -> Self {
        Self {
            opened: self.opened.clone(),
            name: PhantomData,
        }
    }
}

impl<D> fmt::Debug for Dir<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Dir<{}>", std::any::type_name::<D>())
    }
}
