//! A confined program, as the async side sees it. A thread of its own starts it and watches it.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::AsyncReadExt as _;
use tokio::process::{ChildStderr, ChildStdin, ChildStdout};
use tokio::sync::{oneshot, watch};
use tokio_util::task::AbortOnDropHandle;

use super::plan::{ENFORCED_BY, Plan};
use crate::ConfigError;
use crate::record::ExitStatus;

/// Why toolgate killed a program.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Reason {
    Time(Duration),
    Memory(u64),
    Output(u64),
    Processes(u64),
    Abandoned,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Time(limit) => {
                let limit = humantime::format_duration(*limit);
                write!(f, "it ran for longer than its `timeout` of {limit}")
            }
            Self::Memory(limit) => write!(f, "it used more than its `max_memory_bytes` of {limit}"),
            Self::Output(limit) => {
                write!(f, "it wrote more than its `max_output_bytes` of {limit}")
            }
            Self::Processes(limit) => write!(
                f,
                "it had more than the limit of {limit} processes and threads"
            ),
            Self::Abandoned => f.write_str("its call ended"),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Ended {
    Code(i32),
    Killed(Reason),
    NotStarted(String),
}

impl Ended {
    pub(super) fn status(&self) -> ExitStatus {
        match self {
            Self::Code(code) => ExitStatus::Code(*code),
            Self::Killed(reason) => ExitStatus::Killed(reason.to_string()),
            Self::NotStarted(problem) => ExitStatus::NotStarted(problem.clone()),
        }
    }
}

/// Kills a program and all its descendants. If the program has not started yet, it never will.
#[derive(Clone, Default)]
pub(super) struct Killer(Arc<Mutex<Target>>);

#[derive(Default)]
struct Target {
    reason: Option<Reason>,
    kill: Option<Box<dyn Fn() + Send>>,
}

impl Killer {
    /// The first reason is the one that is kept.
    pub(super) fn kill(&self, reason: Reason) {
        let mut target = self.0.lock();
        target.reason.get_or_insert(reason);
        if let Some(kill) = &target.kill {
            kill();
        }
    }

    /// Says how to kill the program, and does so at once if that was asked for already.
    pub(super) fn aim(&self, kill: impl Fn() + Send + 'static) {
        let mut target = self.0.lock();
        if target.reason.is_some() {
            kill();
        }
        target.kill = Some(Box::new(kill));
    }

    pub(super) fn reason(&self) -> Option<Reason> {
        self.0.lock().reason
    }
}

/// Our ends of a program's pipes.
pub(super) struct Pipes {
    pub(super) stdin: std::process::ChildStdin,
    pub(super) stdout: std::process::ChildStdout,
    pub(super) stderr: std::process::ChildStderr,
    /// The proxy's socket, which listens inside the sandbox.
    pub(super) listener: Option<std::net::TcpListener>,
}

pub(super) struct Started {
    pub(super) process: Process,
    pub(super) stdin: ChildStdin,
    pub(super) stdout: ChildStdout,
    pub(super) stderr: ChildStderr,
}

/// A program and its descendants, which are killed when this is dropped.
pub(super) struct Process {
    killer: Killer,
    pub(super) end: End,
    proxy: Option<AbortOnDropHandle<()>>,
}

impl Process {
    pub(super) fn killer(&self) -> Killer {
        self.killer.clone()
    }

    /// Waits until nothing is left in the sandbox.
    pub(super) async fn wait(&mut self) -> Ended {
        self.end.wait().await
    }
}

/// Learns how a program ended, and does not keep it alive.
#[derive(Clone)]
pub(super) struct End(watch::Receiver<Option<Ended>>);

impl End {
    pub(super) async fn wait(&mut self) -> Ended {
        let ended = self.0.wait_for(Option::is_some).await;
        let ended = ended.ok().and_then(|ended| ended.clone());
        ended.unwrap_or(Ended::Killed(Reason::Abandoned))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.killer.kill(Reason::Abandoned);
    }
}

/// Starts a program in a sandbox. There is no other way in this module to start one.
pub(super) async fn start(plan: Plan, killer: Killer) -> Result<Started, String> {
    let (give_pipes, pipes) = oneshot::channel();
    let (give_end, ended) = watch::channel(None);
    let mut process = Process {
        killer: killer.clone(),
        end: End(ended),
        proxy: None,
    };
    let proxy = plan.proxy.clone();
    // The kernel kills the sandbox when the thread that started it ends, so no pool's thread will do.
    let supervisor = move || {
        let ended = supervise(&plan, &killer, |pipes| drop(give_pipes.send(pipes)));
        give_end.send_replace(Some(ended));
    };
    let thread = std::thread::Builder::new().name("toolgate-sandbox".into());
    thread
        .spawn(supervisor)
        .map_err(|error| error.to_string())?;

    let Ok(pipes) = pipes.await else {
        return Err(match process.wait().await {
            Ended::NotStarted(problem) => problem,
            Ended::Killed(reason) => reason.to_string(),
            Ended::Code(code) => format!("its sandbox exited with {code}"),
        });
    };
    let adopt = |pipes: Pipes| -> std::io::Result<Started> {
        if let Some((proxy, listener)) = proxy.zip(pipes.listener) {
            listener.set_nonblocking(true)?;
            let serving = proxy.serve(tokio::net::TcpListener::from_std(listener)?);
            process.proxy = Some(AbortOnDropHandle::new(tokio::spawn(serving)));
        }
        Ok(Started {
            process,
            stdin: ChildStdin::from_std(pipes.stdin)?,
            stdout: ChildStdout::from_std(pipes.stdout)?,
            stderr: ChildStderr::from_std(pipes.stderr)?,
        })
    };
    adopt(pipes).map_err(|error| error.to_string())
}

#[cfg(target_os = "linux")]
use super::linux::supervise;
use crate::gate::OwnPaths;

#[cfg(not(target_os = "linux"))]
fn supervise(_plan: &Plan, _killer: &Killer, _started: impl FnOnce(Pipes)) -> Ended {
    Ended::NotStarted(
        "only Linux can confine a program; use a Linux container or virtual machine".into(),
    )
}

/// Tries a sandbox on this machine, and says what enforces it.
///
/// # Errors
///
/// This machine cannot confine a program. The error says what it lacks.
pub async fn check() -> Result<&'static str, ConfigError> {
    static HAS_WORKED: AtomicBool = AtomicBool::new(false);
    if !HAS_WORKED.load(Ordering::Relaxed) {
        try_sandbox(trial_plan()).await.map_err(|problem| {
            ConfigError::new(format!(
                "this machine cannot confine a program, so none is run: {problem}"
            ))
        })?;
        HAS_WORKED.store(true, Ordering::Relaxed);
    }
    Ok(ENFORCED_BY)
}

/// Tries what a sandbox with `endpoints` needs beside that.
///
/// # Errors
///
/// The proxy's port cannot be opened in a sandbox, as when Perl is not installed.
pub async fn check_proxy() -> Result<(), ConfigError> {
    static HAS_WORKED: AtomicBool = AtomicBool::new(false);
    if !HAS_WORKED.load(Ordering::Relaxed) {
        let mut plan = trial_plan();
        plan.listens = true;
        try_sandbox(plan).await.map_err(|problem| {
            ConfigError::new(format!("a sandbox cannot have endpoints here: {problem}"))
        })?;
        HAS_WORKED.store(true, Ordering::Relaxed);
    }
    Ok(())
}

/// The plan for a program that does nothing.
fn trial_plan() -> Plan {
    let own = OwnPaths::default();
    let mut plan = Plan::new(Path::new("true"), Path::new("/"), &own);
    // An old bubblewrap lacks the option that a declared path needs.
    plan.read.extend(super::place::Place::new(
        Path::new("/"),
        Path::new("/usr/bin"),
        &own,
    ));
    plan
}

async fn try_sandbox(plan: Plan) -> Result<(), String> {
    let mut started = start(plan, Killer::default()).await?;
    drop(started.stdin);
    if started.process.wait().await == Ended::Code(0) {
        return Ok(());
    }
    let mut said = String::new();
    let _ = started.stderr.read_to_string(&mut said).await;
    Err(format!("{}; {NEEDS}", said.trim()))
}

/// What to do about a sandbox that bubblewrap could not make.
pub(super) const NEEDS: &str = "it needs bubblewrap 0.10 or later, and leave to make user namespaces, which a \
                                container's seccomp profile or AppArmor may withhold";
