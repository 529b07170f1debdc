//! Confines a program with bubblewrap and seccomp, and watches it until nothing of it is left.
//!
//! Only a process with one thread can enter a user namespace, and code between `fork` and `exec` is `unsafe`. So
//! bubblewrap makes the namespaces. It waits for our word before it runs the program, and by then we hold a pidfd of
//! the sandbox's first process. When that process dies, the kernel kills all the others.

mod devices;
mod launch;
mod listener;
mod seccomp;
mod usage;

use std::io::{self, BufRead as _, BufReader, PipeReader, Read as _, Write as _};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Child;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::Deserialize;

use self::launch::Launched;
use super::plan::Plan;
use super::process::{Ended, Killer, NEEDS, Pipes};

const START_TIMEOUT: Duration = Duration::from_secs(30);
/// How often the sandbox's memory and processes are counted.
const WATCH_EVERY: Duration = Duration::from_millis(100);

/// One line that bubblewrap writes to its status pipe.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Status {
    child_pid: Option<i32>,
    /// It is given only if the program was run.
    exit_code: Option<i32>,
}

/// Runs a program to its end. `started` is called once it is confined.
pub(super) fn supervise(plan: &Plan, killer: &Killer, started: impl FnOnce(Pipes)) -> Ended {
    let mut launched = match launch::launch(plan) {
        Ok(launched) => launched,
        Err(error) => return Ended::NotStarted(error.to_string()),
    };
    let mut first = None;
    let watched = watch(plan, killer, &mut launched, &mut first, started);
    if let Some(first) = &first {
        let _ = pidfd_send_signal(first, Signal::KILL);
        // It ends only after every other process in its namespace has.
        let _ = is_ready(&[first], START_TIMEOUT);
    }
    if watched.is_err() {
        // A sandbox that we have no pidfd of has not yet left bubblewrap's process group.
        let _ = rustix::process::kill_process_group(
            Pid::from_child(&launched.bubblewrap),
            Signal::KILL,
        );
    }
    let _ = launched.bubblewrap.wait();

    if let Some(reason) = killer.reason() {
        return Ended::Killed(reason);
    }
    match watched.map(|()| exit_code(&mut launched.status)) {
        Ok(Some(code)) => Ended::Code(code),
        Ok(None) => Ended::NotStarted(format!(
            "the sandbox sees only the system's programs and what is declared, so check that {} is among them",
            plan.program.display()
        )),
        Err(error) => match last_words(&mut launched.bubblewrap) {
            said if said.is_empty() => Ended::NotStarted(error.to_string()),
            said if first.is_some() => Ended::NotStarted(format!("{said}; {error}")),
            said => Ended::NotStarted(format!("{said}; {NEEDS}")),
        },
    }
}

/// Limits the sandbox, lets the program start, and returns when bubblewrap has exited.
fn watch(
    plan: &Plan,
    killer: &Killer,
    launched: &mut Launched,
    first: &mut Option<Arc<OwnedFd>>,
    started: impl FnOnce(Pipes),
) -> io::Result<()> {
    let bubblewrap = pidfd_open(Pid::from_child(&launched.bubblewrap), PidfdFlags::empty())?;
    is_ready(&[launched.status.get_ref(), &bubblewrap], START_TIMEOUT)?;
    let pid = next_status(&mut launched.status)
        .and_then(|status| Pid::from_raw(status.child_pid?))
        .ok_or_else(|| io::Error::other("bubblewrap made no sandbox"))?;
    let pidfd = first
        .insert(Arc::new(pidfd_open(pid, PidfdFlags::empty())?))
        .clone();
    usage::limit(pid, plan.max_memory)?;
    let proxy_socket = plan.listens.then(|| listener::open(&pidfd)).transpose()?;
    killer.aim(move || {
        let _ = pidfd_send_signal(&pidfd, Signal::KILL);
    });
    launched.release.write_all(b"1")?;

    let missing = || io::Error::other("it was started without its pipes");
    started(Pipes {
        stdin: launched.bubblewrap.stdin.take().ok_or_else(missing)?,
        stdout: launched.bubblewrap.stdout.take().ok_or_else(missing)?,
        stderr: launched.bubblewrap.stderr.take().ok_or_else(missing)?,
        listener: proxy_socket,
    });

    // From here on the program may have run, so an error must not be reported as a failure to start.
    while !is_ready(&[&bubblewrap], WATCH_EVERY).unwrap_or(true) {
        if let Some(reason) = usage::excess(pid, plan) {
            killer.kill(reason);
        }
    }
    Ok(())
}

/// Waits until one of these can be read. A pidfd can when its process has ended.
fn is_ready(sources: &[&dyn AsFd], timeout: Duration) -> io::Result<bool> {
    let fds: Vec<_> = sources.iter().map(|source| source.as_fd()).collect();
    let mut polled: Vec<_> = fds
        .iter()
        .map(|fd| PollFd::new(fd, PollFlags::IN))
        .collect();
    let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
    Ok(rustix::io::retry_on_intr(|| poll(&mut polled, Some(&timeout)))? > 0)
}

/// The next status, if bubblewrap has begun to write one. It never waits for the pipe to close, since a program that
/// another thread started at the same moment may hold a copy of it.
fn next_status(pipe: &mut BufReader<PipeReader>) -> Option<Status> {
    if pipe.buffer().is_empty() && !is_ready(&[pipe.get_ref()], Duration::ZERO).ok()? {
        return None;
    }
    let mut line = String::new();
    pipe.read_line(&mut line).ok()?;
    serde_json::from_str(&line).ok()
}

fn exit_code(pipe: &mut BufReader<PipeReader>) -> Option<i32> {
    std::iter::from_fn(|| next_status(pipe)).find_map(|status| status.exit_code)
}

/// What a bubblewrap that has exited wrote to standard error.
fn last_words(bubblewrap: &mut Child) -> String {
    let mut said = [0; 4096];
    let mut length = 0;
    if let Some(stderr) = &mut bubblewrap.stderr
        && is_ready(&[&*stderr], Duration::ZERO).unwrap_or(false)
    {
        length = stderr.read(&mut said).unwrap_or(0);
    }
    String::from_utf8_lossy(&said[..length]).trim().to_owned()
}
