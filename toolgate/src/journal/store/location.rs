//! Where a store is, and which files on this machine belong to it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

#[cfg(feature = "postgres")]
use super::postgres::{self, PostgresUrl};
use super::sqlite;
use crate::journal::{Keys, PublicKey, SigningKey, StoreError, TrustedKeys, key_file};

pub(crate) const DEFAULT_FOLDER: &str = ".toolgate";
const DEFAULT_PATH: &str = ".toolgate/toolgate.db";
const KEY_FILE: &str = "toolgate.key";
/// What a folder that toolgate makes has in its `.gitignore`.
const IGNORE_ALL: &str = "*\n";

/// Where a store is. It parses from what `TOOLGATE_STORE` holds.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Location {
    /// In this process, and gone with it.
    Memory,
    /// In a SQLite file.
    Sqlite(PathBuf),
    /// In a Postgres database, which many machines can share.
    #[cfg(feature = "postgres")]
    Postgres(PostgresUrl),
}

impl Location {
    /// The place that `TOOLGATE_STORE` names, by default `.toolgate/toolgate.db`.
    pub fn from_env() -> Result<Self, StoreError> {
        match crate::env("TOOLGATE_STORE") {
            Some(text) => text.parse(),
            None => Ok(Self::default()),
        }
    }
}

impl Default for Location {
    fn default() -> Self {
        Self::Sqlite(DEFAULT_PATH.into())
    }
}

impl FromStr for Location {
    type Err = StoreError;

    fn from_str(text: &str) -> Result<Self, StoreError> {
        let text = text.trim();
        if text.is_empty() {
            return Ok(Self::default());
        }
        if text.trim_matches(':').eq_ignore_ascii_case("memory") {
            return Ok(Self::Memory);
        }
        let scheme = text.split_once("://").map(|(scheme, _)| scheme);
        #[cfg(feature = "postgres")]
        if scheme.is_some_and(postgres::is_scheme) {
            return text.parse().map(Self::Postgres);
        }
        // As a file's name, this would put the password on the disk and into messages.
        if text.contains("password=") || text.starts_with("host=") {
            return Err(StoreError::Location(
                "a Postgres store is named by a URL: postgres://USER:PASSWORD@HOST:PORT/DATABASE"
                    .into(),
            ));
        }
        // Only the scheme is shown, since the rest may hold a password.
        if let Some(scheme) = scheme {
            return Err(StoreError::Location(format!(
                "this build of toolgate has no store for {scheme}:// URLs; give a file path, `memory`, or with the feature `postgres` a postgres:// URL"
            )));
        }
        Ok(Self::Sqlite(text.into()))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Memory => f.write_str("memory"),
            Self::Sqlite(path) => path.display().fmt(f),
            #[cfg(feature = "postgres")]
            Self::Postgres(url) => url.fmt(f),
        }
    }
}

impl Location {
    pub(super) fn key_file(&self) -> Option<PathBuf> {
        match self {
            Self::Memory => None,
            Self::Sqlite(path) => Some(path.with_file_name(KEY_FILE)),
            #[cfg(feature = "postgres")]
            Self::Postgres(_) => Some(Path::new(DEFAULT_PATH).with_file_name(KEY_FILE)),
        }
    }

    /// Where its high-water marks are by default.
    pub(super) fn marks_file(&self) -> Option<PathBuf> {
        match self {
            Self::Memory => None,
            Self::Sqlite(path) => {
                let mut file = path.clone().into_os_string();
                file.push("-marks");
                Some(file.into())
            }
            #[cfg(feature = "postgres")]
            Self::Postgres(url) => {
                let schema = url.schema();
                let database = crate::record::Digest::of(format!("{url} {schema}").as_bytes());
                Some(Path::new(DEFAULT_FOLDER).join(format!("postgres-{database:.16}-marks")))
            }
        }
    }

    /// The file that holds the tokens of `toolgate mcp login`.
    pub(crate) fn logins_file(&self) -> Option<PathBuf> {
        Some(self.key_file()?.with_file_name("toolgate.logins"))
    }

    /// The files on this machine that make up the store, its key included.
    pub(super) fn files(&self) -> Vec<PathBuf> {
        let mut files = Vec::from_iter(self.key_file());
        files.extend(self.logins_file());
        if let Self::Sqlite(path) = self {
            files.push(path.clone());
            files.extend(
                ["-wal", "-shm", "-journal", "-reserve"]
                    .map(|suffix| sqlite::companion(path, suffix)),
            );
        }
        files
    }

    /// The folder of those files, if it is the default one or toolgate made it. Any other may hold the user's files too.
    pub(crate) fn own_folder(&self) -> Option<PathBuf> {
        let folder = self.key_file()?.parent()?.to_owned();
        let is_made_here = || {
            std::fs::read_to_string(folder.join(".gitignore")).is_ok_and(|text| text == IGNORE_ALL)
        };
        (folder.ends_with(DEFAULT_FOLDER) || is_made_here()).then_some(folder)
    }

    /// The key that a runner here would sign with: `TOOLGATE_SIGNING_KEY`, or else the key file. It creates none.
    ///
    /// # Errors
    ///
    /// A variable or the key file holds something that is not a key, or the file cannot be read.
    pub fn signing_key(&self) -> Result<Option<SigningKey>, StoreError> {
        if let Some(key) = SigningKey::from_env()? {
            return Ok(Some(key));
        }
        match self.key_file() {
            Some(path) => Ok(key_file::read(&path)?),
            None => Ok(None),
        }
    }

    /// The keys that a runner here would trust: its own, from `TOOLGATE_SIGNING_KEY` or else the key file, and
    /// those in `TOOLGATE_PUBLIC_KEYS` and `TOOLGATE_APPROVER_KEYS`. It creates no key.
    ///
    /// # Errors
    ///
    /// A variable or the key file holds something that is not a key, or the file cannot be read.
    pub fn trusted_keys(&self) -> Result<TrustedKeys, StoreError> {
        let mut keys = Keys::from_env()?.trusted();
        keys.extend(self.public_key()?);
        Ok(keys)
    }

    /// The public half of the key that a runner here would sign with, if there is one yet.
    ///
    /// # Errors
    ///
    /// A variable or the key file holds something that is not a key, or the file cannot be read.
    pub fn public_key(&self) -> Result<Option<PublicKey>, StoreError> {
        Ok(self.signing_key()?.map(|key| key.public_key()))
    }
}

/// Makes sure that the folder of `file` exists. One that is made here is private, and ignored by git.
pub(crate) fn create_private_folder(file: &Path) -> std::io::Result<&Path> {
    let folder = file
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    if !folder.exists() {
        let mut builder = std::fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(folder)?;
        std::fs::write(folder.join(".gitignore"), IGNORE_ALL)?;
    }
    Ok(folder)
}
