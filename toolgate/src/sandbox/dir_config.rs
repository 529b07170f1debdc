//! What a folder declares, and which folder that is for a run.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::place::Place;
use crate::gate::OwnPaths;

/// A type that names a folder. [`#[trusted_dir]`](macro@crate::trusted_dir) implements it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a trusted folder",
    note = "put `#[trusted_dir(path = \"..\")]` on `{Self}`"
)]
pub trait TrustedDir: 'static {
    /// What the attribute declares.
    fn config() -> DirConfig;
}

/// A folder's settings. The attribute sets them, and [`RunnerBuilder::dir`](crate::RunnerBuilder::dir) can change them
/// at run time.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct DirConfig {
    path: Option<PathBuf>,
    pub(super) is_per_tenant: bool,
}

impl DirConfig {
    /// The folder, which must exist. A relative path starts from the current folder.
    pub fn path(self, path: impl Into<PathBuf>) -> Self {
        Self {
            path: Some(path.into()),
            ..self
        }
    }

    /// Gives each tenant a subfolder of its own, which is made on first use. A run with no tenant gets none.
    pub fn per_tenant(self) -> Self {
        Self {
            is_per_tenant: true,
            ..self
        }
    }

    pub(super) fn root(&self, own: &OwnPaths) -> Result<Place, String> {
        let Some(path) = &self.path else {
            return Err(
                "it has no path; give one in the attribute, or with the builder's `dir`".into(),
            );
        };
        let root = Place::new(Path::new("."), path, own)?;
        if !root.path().is_dir() {
            return Err(format!("{} is not a folder", path.display()));
        }
        Ok(root)
    }

    pub(super) fn folder(&self, tenant: Option<&str>, own: &OwnPaths) -> Result<Place, String> {
        let root = self.root(own)?;
        if !self.is_per_tenant {
            return Ok(root);
        }
        let tenant =
            tenant.ok_or("it is `per_tenant`, and this run has no tenant; give the run one")?;
        let name = folder_name(tenant);
        match root.open_dir().and_then(|root| root.create_dir(&name)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                Err(format!("the tenant's folder cannot be made: {error}"))
            }
            _ => Place::new(root.path(), &root.path().join(name), own),
        }
    }
}

/// One path segment that no other tenant has, even where the file system ignores letter case.
fn folder_name(tenant: &str) -> String {
    let mut name = String::new();
    for byte in tenant.bytes() {
        match byte {
            b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' => name.push(byte.into()),
            _ => name.push_str(&format!("%{byte:02x}")),
        }
    }
    name
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_tenant_s_folder_is_one_segment_that_gives_back_its_name(tenant in "[aA./\\\\%é2e ]{1,8}") {
            let name = folder_name(&tenant);
            prop_assert!(!name.contains(['/', '\\', '.']) && name == name.to_lowercase());
            prop_assert_eq!(percent_encoding::percent_decode_str(&name).decode_utf8().unwrap(), tenant);
        }
    }
}
