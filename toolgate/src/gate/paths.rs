//! Where a path leads.

use std::io;
use std::path::{Component, Path, PathBuf};

use toolgate_core::policy::Readings;

/// How many links the kernel follows in one path.
const MAX_LINKS: usize = 40;
/// The kernel refuses a longer path.
const MAX_BYTES: usize = 4096;

/// Follows a path from the current folder. What does not exist yet is taken as it is written.
pub(super) fn resolve(path: &Path) -> io::Result<Readings> {
    if path.as_os_str().len() > MAX_BYTES {
        return Err(io::Error::other("the path is too long"));
    }
    let path = std::path::absolute(path)?;
    let mut walk = Walk::default();
    let entry = match (path.parent(), path.file_name()) {
        (Some(folder), Some(name)) => walk.follow(folder)?.join(name),
        _ => walk.follow(&path)?,
    };
    let target = if entry.is_symlink() {
        walk.follow(&entry)?
    } else {
        entry.clone()
    };
    let goes_up = path.components().any(|part| part == Component::ParentDir);
    let tidied = if goes_up {
        walk.follow(&tidy(&path))?
    } else {
        target.clone()
    };
    Ok(Readings {
        target,
        entry,
        tidied,
        depends_on_process: walk.passed_proc,
    })
}
/// The path with `.` and `..` taken out of its text. A `..` that would leave it is dropped.
pub(super) fn tidy(path: &Path) -> PathBuf {
    let mut tidied = PathBuf::new();
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir => drop(tidied.pop()),
            part => tidied.push(part),
        }
    }
    tidied
}

#[derive(Default)]
struct Walk {
    links: usize,
    passed_proc: bool,
}

impl Walk {
    /// An absolute path with every link followed, one part at a time as the kernel does it.
    fn follow(&mut self, path: &Path) -> io::Result<PathBuf> {
        let mut reached = PathBuf::new();
        self.links = 0;
        self.step(&mut reached, path)?;
        Ok(reached)
    }

    fn step(&mut self, reached: &mut PathBuf, path: &Path) -> io::Result<()> {
        for part in path.components() {
            match part {
                Component::CurDir => {}
                Component::ParentDir => drop(reached.pop()),
                Component::Prefix(_) | Component::RootDir => reached.push(part),
                Component::Normal(name) => {
                    reached.push(name);
                    self.passed_proc |= reached.as_os_str() == "/proc";
                    // This fails for anything but a link, such as a file that the tool has yet to make.
                    let Ok(target) = reached.read_link() else {
                        continue;
                    };
                    self.links += 1;
                    if self.links > MAX_LINKS {
                        let problem =
                            format!("it has more than {MAX_LINKS} links, or they go in a circle");
                        return Err(io::Error::other(problem));
                    }
                    reached.pop();
                    self.step(reached, &target)?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(all(test, unix))]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_path_that_exists_leads_where_the_kernel_says(
            parts in prop::collection::vec(prop::sample::select(&["a", "b", "up", "deep", "..", "."][..]), 0..6),
        ) {
            let root = tempfile::tempdir().unwrap();
            std::fs::create_dir_all(root.path().join("a/b")).unwrap();
            std::os::unix::fs::symlink("..", root.path().join("a/up")).unwrap();
            std::os::unix::fs::symlink(root.path().join("a/up/a/b"), root.path().join("deep")).unwrap();
            let path = root.path().join(parts.join("/"));
            if let Ok(real) = path.canonicalize() {
                prop_assert_eq!(resolve(&path).unwrap().target, real);
            }
        }
    }
}
