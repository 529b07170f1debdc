//! Guesses what a server's sandbox lacks. A guess is only ever shown to a person, and allows nothing.

use std::fs::File;
use std::io::{BufRead as _, BufReader, Read as _};
use std::path::{Path, PathBuf};

use super::plan::{Plan, SYSTEM};

pub(super) const MORE_MEMORY: &str = "if it needs more memory, raise `sandbox.max_memory_bytes`";

/// The line to add to the table, for an error that a confined program printed.
pub(super) fn for_error(plan: &Plan, line: &str) -> Option<String> {
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| line.contains(phrase));
    let mut named = line
        .split(|c: char| c.is_whitespace() || "'\"`:,()[]\\".contains(c))
        .filter(|word| word.contains('/') && !word.starts_with("//"))
        .map(|word| plan.folder.join(word));

    if says(&["MemoryError", "out of memory", "Cannot allocate memory"]) {
        return Some(MORE_MEMORY.into());
    }
    if says(&["Read-only file system", "EROFS"]) {
        return Some(match named.next().as_deref().and_then(Path::parent) {
            Some(folder) => add(plan, &[folder.to_owned()], "write"),
            None => "if it must write there, add the folder to `sandbox.write`".into(),
        });
    }
    if says(&[
        "Network is unreachable",
        "ENETUNREACH",
        "EAI_AGAIN",
        "name resolution",
        "resolve host",
    ]) {
        return Some("if it needs the network, add \"https://HOST/{*rest}\" to `sandbox.endpoints`; it must obey HTTPS_PROXY".into());
    }
    if !says(&[
        "No such file",
        "ENOENT",
        "not found",
        "Cannot find",
        "Cannot access",
        "cannot open",
        "does not exist",
    ]) {
        return None;
    }
    let mut missing = installed_in(&plan.program, &plan.folder);
    missing.extend(named.filter_map(|path| to_declare(&path)));
    missing.retain(|path| !plan.declares(path));
    missing.sort();
    missing.dedup_by(|inner, outer| inner.starts_with(outer));
    (!missing.is_empty()).then(|| add(plan, &missing, "read"))
}

fn add(plan: &Plan, paths: &[PathBuf], key: &str) -> String {
    if let Some(path) = paths.iter().find(|path| plan.folder.starts_with(path)) {
        return format!(
            "no sandbox may have {path:?}, which holds the policy; give it a subfolder, and add that to `sandbox.{key}`"
        );
    }
    let paths: Vec<_> = paths.iter().map(|path| format!("{path:?}")).collect();
    format!(
        "if it needs that, add {} to `sandbox.{key}`",
        paths.join(", ")
    )
}

/// The real path of something that exists and that a sandbox does not have unasked.
pub(super) fn to_declare(path: &Path) -> Option<PathBuf> {
    let real = path.canonicalize().ok()?;
    let mut given = SYSTEM.iter().chain(&["/proc", "/dev"]);
    let is_given = given.any(|system| real.starts_with(system));
    (!is_given && real.parent().is_some()).then_some(real)
}

/// The folders that hold a program, its interpreter and their libraries.
pub(super) fn installed_in(program: &Path, folder: &Path) -> Vec<PathBuf> {
    let Some(program) = find(program, folder) else {
        return Vec::new();
    };
    let interpreter = interpreter_of(&program).and_then(|name| find(&name, folder));
    let mut roots = Vec::new();
    for file in [program].into_iter().chain(interpreter) {
        // A virtual environment's Python is a link, and needs what is around both ends of it.
        roots.extend(
            file.canonicalize()
                .ok()
                .and_then(|real| to_declare(package_of(&real))),
        );
        roots.extend(to_declare(package_of(&file)));
    }
    roots
}

fn find(program: &Path, folder: &Path) -> Option<PathBuf> {
    if program.components().count() > 1 {
        return Some(folder.join(program));
    }
    let path = std::env::var_os("PATH")?;
    std::env::split_paths(&path)
        .map(|bin| bin.join(program))
        .find(|file| file.is_file())
}

/// The program that a script's first line names, directly or through `env`.
fn interpreter_of(script: &Path) -> Option<PathBuf> {
    let mut first_line = String::new();
    let file = File::open(script).ok()?;
    BufReader::new(file.take(256))
        .read_line(&mut first_line)
        .ok()?;
    let mut words = first_line.strip_prefix("#!")?.split_whitespace();
    words
        .find(|word| !word.ends_with("/env") && !word.starts_with('-'))
        .map(PathBuf::from)
}

/// The outermost `node_modules` above a file, or else the folder above its `bin`, or else the file itself.
fn package_of(file: &Path) -> &Path {
    if let Some(modules) = file
        .ancestors()
        .filter(|above| above.ends_with("node_modules"))
        .last()
    {
        return modules;
    }
    let prefix = file
        .parent()
        .filter(|bin| bin.ends_with("bin"))
        .and_then(Path::parent);
    // A home folder, `~/.local` and `~/.cargo` have a `bin` too, and hold far more than one program.
    let is_package = |prefix: &&Path| {
        prefix.join("lib").is_dir()
            && !prefix.ends_with(".local")
            && std::env::home_dir().as_deref() != Some(prefix)
    };
    prefix.filter(is_package).unwrap_or(file)
}
