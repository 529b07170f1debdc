//! Limits a sandbox's memory and processes, with no cgroup, since few users may make one.
//!
//! The kernel limits each process. The sum over all of them is counted here, several times a second.

use std::io;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::journal::store::FileId;
use crate::sandbox::plan::Plan;
use crate::sandbox::process::Reason;

/// Processes and threads together.
const MAX_TASKS: u64 = 1024;

/// Sets limits on the sandbox's first process, which all the others inherit and none can raise.
pub(super) fn limit(first: Pid, max_memory: u64) -> io::Result<()> {
    let limits = [
        (Resource::Data, max_memory),
        // Since Linux 5.14 this counts only the tasks in the sandbox's user namespace.
        (Resource::Nproc, MAX_TASKS),
        // At 1, and not at 0, the kernel also starts no crash handler outside the sandbox.
        (Resource::Core, 1),
    ];
    for (resource, wanted) in limits {
        let value = Some(wanted.min(getrlimit(resource).maximum.unwrap_or(u64::MAX)));
        prlimit(
            Some(first),
            resource,
            Rlimit {
                current: value,
                maximum: value,
            },
        )?;
    }
    Ok(())
}

/// The limit that the sandbox as a whole is over, if any.
pub(super) fn excess(first: Pid, plan: &Plan) -> Option<Reason> {
    let max_memory = plan.max_memory;
    let root = PathBuf::from(format!("/proc/{}/root", first.as_raw_nonzero()));
    let processes = root.join("proc");
    // Until bubblewrap has changed the root, this is the whole machine's list.
    if FileId::of(&processes)? == FileId::of(Path::new("/proc"))? {
        return None;
    }
    let mut memory = 0;
    for folder in ["tmp", "dev/shm"] {
        // One that is declared is the machine's own, with all that others keep there.
        if !plan.declares(&Path::new("/").join(folder)) {
            memory += used_space(&root.join(folder));
        }
    }
    let mut tasks = 0;
    for process in processes.read_dir().ok()?.flatten() {
        if process
            .file_name()
            .to_str()
            .is_none_or(|name| name.parse::<u32>().is_err())
        {
            continue;
        }
        let threads = process.path().join("task").read_dir();
        let threads: Vec<_> = threads.into_iter().flatten().flatten().collect();
        tasks += threads.len() as u64;
        // Threads share their memory, and one that has exited shows none.
        memory += threads
            .iter()
            .find_map(|thread| held_memory(&thread.path()))
            .unwrap_or(0);
    }
    if memory > max_memory {
        return Some(Reason::Memory(max_memory));
    }
    // The kernel does not hold root to the limit.
    (tasks > MAX_TASKS).then_some(Reason::Processes(MAX_TASKS))
}

/// The bytes that a task holds and that no file on disk backs.
fn held_memory(task: &Path) -> Option<u64> {
    // A task's name is in there too, and need not be UTF-8.
    let status = std::fs::read(task.join("status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let kibibytes = |field: &str| {
        let value = status.lines().find_map(|line| line.strip_prefix(field))?;
        value.split_whitespace().next()?.parse::<u64>().ok()
    };
    Some((kibibytes("RssAnon:")? + kibibytes("RssShmem:")? + kibibytes("VmSwap:")?) * 1024)
}

/// The bytes in one of the sandbox's own file systems, which are in memory.
fn used_space(folder: &Path) -> u64 {
    match rustix::fs::statvfs(folder) {
        Ok(space) => space.f_blocks.saturating_sub(space.f_bfree) * space.f_frsize,
        Err(_) => 0,
    }
}
