//! The file that holds the signing key of a runner that is given none.

use std::fmt::Display;
use std::io::{self, Write as _};
use std::path::Path;

use super::store::create_private_folder;
use super::{KeyError, SigningKey};

/// The key in a file, or `None` if there is no such file.
pub(super) fn read(path: &Path) -> Result<Option<SigningKey>, KeyError> {
    let text = match std::fs::read_to_string(path) {
        Ok(text) => text,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(unreadable(path, error)),
    };
    let key = text
        .parse::<SigningKey>()
        .map_err(|error| unreadable(path, error))?;
    Ok(Some(key))
}

pub(super) fn read_or_create(path: &Path) -> Result<SigningKey, KeyError> {
    if let Some(key) = read(path)? {
        return Ok(key);
    }
    let key = SigningKey::generate()?;
    let Err(error) = write(path, &key) else {
        return Ok(key);
    };

    // Another process may have been first, and then both must use its key.
    read(path)?.ok_or_else(|| {
        let variable = SigningKey::VARIABLE;
        KeyError::new(format!(
            "cannot write the signing key {}: {error}; set {variable} instead",
            path.display()
        ))
    })
}

/// Writes a file that only its owner can read, whole or not at all, and never over another.
fn write(path: &Path, key: &SigningKey) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(create_private_folder(path)?)?;
    writeln!(file, "{}", key.secret_hex())?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path)?;
    Ok(())
}

fn unreadable(path: &Path, cause: impl Display) -> KeyError {
    KeyError::new(format!(
        "cannot read the signing key {}: {cause}",
        path.display()
    ))
}
