//! A server that is a child process.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use process_wrap::tokio::{ChildWrapper, CommandWrap, KillOnDrop};
use tokio::io::{AsyncBufReadExt as _, AsyncReadExt as _, BufReader};
use tokio::process::{ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::sync::watch;

use super::inbox::Failed;
use crate::gate::policy::McpServer;
use crate::mcp::protocol::{Object, Reply};
use crate::record::{RunKind, RunState, Secrets, Start};
use crate::sandbox::{ConfinedServer, RunningServer, ServerCommand, ServerEnd};
use crate::{ConfigError, Guard, visible};

/// All that a child gets of this process's environment unasked.
const INHERITED_VARIABLES: &[&str] = &[
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "SHELL",
    "TERM",
    "LANG",
    "LC_ALL",
    "TZ",
    "TMPDIR",
    "APPDATA",
    "LOCALAPPDATA",
    "PATHEXT",
    "PROGRAMFILES",
    "SYSTEMDRIVE",
    "SYSTEMROOT",
    "TEMP",
    "USERNAME",
    "USERPROFILE",
];
/// A longer line on standard error is left out, since a part of it could hold a part of a secret.
const MAX_LINE: u64 = 4096;
const LINES_KEPT: usize = 5;
/// How long a child is given to exit, after its input is closed and again after it is asked to.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a child that has just failed is given to finish its lines, and to be gone.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub(super) struct Program {
    path: PathBuf,
    args: Vec<String>,
    folder: Option<PathBuf>,
    env: Vec<(OsString, OsString)>,
    secrets: Arc<Secrets>,
    /// With one, the program is started in no other way.
    sandbox: Option<Box<Sandbox>>,
}

struct Sandbox {
    server: ConfinedServer,
    guard: Guard,
    /// That of the latest process.
    end: Mutex<Option<ServerEnd>>,
}

/// A program that has been started.
pub(super) struct Started {
    pub(super) process: Process,
    pub(super) input: ChildStdin,
    pub(super) output: ChildStdout,
    pub(super) stderr: StderrTail,
}

pub(super) enum Process {
    Unconfined(ProcessGroup),
    Confined(RunningServer),
}

impl Process {
    /// Waits for a child whose input has been closed, and ends it if it stays.
    pub(super) async fn stop(self) {
        match self {
            Self::Unconfined(group) => group.stop().await,
            Self::Confined(server) => server.stop(EXIT_TIMEOUT).await,
        }
    }
}

/// A child and its descendants, which are killed when this is dropped.
pub(super) struct ProcessGroup(Option<Box<dyn ChildWrapper>>);

impl ProcessGroup {
    async fn stop(mut self) {
        let Some(child) = &mut self.0 else { return };
        let has_exited = tokio::time::timeout(EXIT_TIMEOUT, child.wait())
            .await
            .is_ok();
        #[cfg(unix)]
        if !has_exited && child.signal(rustix::process::Signal::TERM.as_raw()).is_ok() {
            let _ = tokio::time::timeout(EXIT_TIMEOUT, child.wait()).await;
        }
        // Descendants may be left even if the child is not.
        if child.start_kill().is_ok() && !has_exited {
            let _ = child.wait().await;
        }
        self.0 = None;
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            // Tokio reaps a child that is dropped.
            let _ = child.start_kill();
        }
    }
}

/// The last lines that a child wrote to standard error.
pub(super) struct StderrTail(watch::Receiver<Vec<String>>);

impl Program {
    pub(super) fn new(
        program: &str,
        args: &[String],
        table: &McpServer,
        guard: &Guard,
    ) -> Result<Self, ConfigError> {
        let secrets = &guard.network().secrets;
        let mut env: Vec<(OsString, OsString)> = Vec::new();
        if table.sandbox.is_none() {
            let inherited = |name: &&str| Some((name.into(), std::env::var_os(name)?));
            env.extend(INHERITED_VARIABLES.iter().filter_map(inherited));
        }
        env.extend(
            table
                .env
                .iter()
                .map(|(name, value)| (name.into(), value.into())),
        );
        for name in &table.secret_env {
            let value = crate::required_env(name)?;
            secrets.learn(&value);
            env.push((name.into(), value.into()));
        }
        let path = match &table.folder {
            Some(folder) if Path::new(program).components().count() > 1 => folder.join(program),
            _ => program.into(),
        };
        let mut sandbox = None;
        if let Some(declared) = &table.sandbox {
            let command = ServerCommand {
                program: Path::new(program),
                args,
                folder: table.folder.as_deref(),
                env: env.clone(),
            };
            let server = ConfinedServer::new(declared, command, guard.sandbox(), guard.network());
            sandbox = Some(Box::new(Sandbox {
                server: server.map_err(ConfigError::new)?,
                guard: guard.clone(),
                end: Mutex::default(),
            }));
        }
        Ok(Self {
            sandbox,
            path,
            args: args.to_vec(),
            folder: table.folder.clone(),
            env,
            secrets: secrets.clone(),
        })
    }

    pub(super) async fn start(&self, server: &str) -> Result<Started, String> {
        match &self.sandbox {
            Some(sandbox) => self.start_confined(sandbox, server).await,
            None => self.start_unconfined(server),
        }
    }

    /// Its sandbox and its connections belong to no call, and are recorded in a run of their own.
    async fn start_confined(&self, sandbox: &Sandbox, server: &str) -> Result<Started, String> {
        let agent = crate::mcp::agent_name(server);
        let start = Start::new(RunKind::Direct, agent, sandbox.guard.policy().reference());
        let log = sandbox.guard.journal().begin(start, RunState::default());
        let started = sandbox.server.start(&log).await;
        let (running, input, output, stderr) =
            started.map_err(|problem| format!("cannot be started in its sandbox: {problem}"))?;
        let (kept, stderr_tail) = watch::channel(Vec::new());
        let advise = sandbox.server.adviser();
        let reading = read_stderr(
            server.to_owned(),
            stderr,
            self.secrets.clone(),
            kept.clone(),
            advise,
        );
        let end = running.end();
        *sandbox.end.lock() = Some(end.clone());
        tokio::spawn(async move {
            reading.await;
            let why = end.describe().await;
            kept.send_modify(|lines| lines.push(why));
        });
        Ok(Started {
            process: Process::Confined(running),
            input,
            output,
            stderr: StderrTail(stderr_tail),
        })
    }

    /// Says what a confined server's sandbox had to do with a request that failed.
    ///
    /// Advice on a path goes to the log alone, since it would tell the model what exists outside the sandbox.
    pub(super) async fn explain(
        &self,
        server: &str,
        answer: &mut Result<Reply, Failed>,
        has_ended: bool,
    ) {
        let Some(sandbox) = &self.sandbox else { return };
        match answer {
            Ok(reply) => {
                if let Some(advice) = error_in(reply).and_then(|error| sandbox.server.advise(error))
                {
                    let advice = visible(&self.secrets.scrub_text(advice));
                    tracing::warn!(server, "the server is confined; {advice}");
                }
            }
            Err(Failed::Lost(problem) | Failed::NotSent(problem)) if has_ended => {
                let Some(end) = sandbox.end.lock().clone() else {
                    return;
                };
                if let Ok(why) = tokio::time::timeout(LAST_WORDS, end.describe()).await {
                    *problem = format!("{problem}: {why}");
                }
            }
            Err(_) => {}
        }
    }

    fn start_unconfined(&self, server: &str) -> Result<Started, String> {
        let mut command = Command::new(&self.path);
        command
            .args(&self.args)
            .env_clear()
            .envs(self.env.iter().cloned())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        if let Some(folder) = &self.folder {
            command.current_dir(folder);
        }
        let mut command = CommandWrap::from(command);
        command.wrap(KillOnDrop);
        #[cfg(unix)]
        command.wrap(process_wrap::tokio::ProcessGroup::leader());
        #[cfg(windows)]
        command.wrap(process_wrap::tokio::JobObject);
        let mut child = command.spawn().map_err(|error| {
            format!(
                "cannot be started as {:?}: {error}; install it, or give its whole path",
                self.path
            )
        })?;
        let (kept, stderr_tail) = watch::channel(Vec::new());
        if let Some(stderr) = child.stderr().take() {
            tokio::spawn(read_stderr(
                server.to_owned(),
                stderr,
                self.secrets.clone(),
                kept,
                |_| None,
            ));
        }
        let pipes = child.stdin().take().zip(child.stdout().take());
        let (input, output) = pipes.ok_or("was started without its pipes")?;
        Ok(Started {
            process: Process::Unconfined(ProcessGroup(Some(child))),
            input,
            output,
            stderr: StderrTail(stderr_tail),
        })
    }
}

/// The start of a reply that is an error, or the result of a tool that failed.
fn error_in(reply: &Reply) -> Option<&str> {
    let text = match reply {
        Ok(result) if Object::of(result).ok()?.get("isError")?.get() != "true" => return None,
        Ok(failure) | Err(failure) => failure.get(),
    };
    Some(&text[..text.floor_char_boundary(MAX_LINE as usize)])
}

impl StderrTail {
    /// The end of an error message. A child that has just failed is given a moment to finish its lines.
    pub(super) async fn describe(mut self) -> String {
        // No value will do, so this waits until standard error is closed.
        let _ = tokio::time::timeout(LAST_WORDS, self.0.wait_for(|_| false)).await;
        match self.0.borrow().join(" | ") {
            lines if lines.is_empty() => lines,
            lines => format!("; its last output was: {lines}"),
        }
    }
}

/// Logs each line of a child's standard error, and keeps the last few. What `advise` says of a line is kept after them.
async fn read_stderr(
    server: String,
    stderr: ChildStderr,
    secrets: Arc<Secrets>,
    kept: watch::Sender<Vec<String>>,
    advise: impl Fn(&str) -> Option<String>,
) {
    let mut stderr = BufReader::new(stderr);
    let mut bytes = Vec::new();
    let mut previous_was_cut = false;
    let mut last_advice = None;
    while let Ok(read @ 1..) = (&mut stderr)
        .take(MAX_LINE)
        .read_until(b'\n', &mut bytes)
        .await
    {
        let is_cut = read as u64 == MAX_LINE && !bytes.ends_with(b"\n");
        let is_whole_line = !is_cut && !previous_was_cut;
        if is_whole_line && !bytes.trim_ascii().is_empty() {
            let line = visible(&String::from_utf8_lossy(secrets.scrub(&bytes).trim_ascii()));
            tracing::info!(server, "{line}");
            if let Some(advice) = advise(&line) {
                tracing::warn!(server, "the server is confined; {advice}");
                last_advice = Some(advice);
            }
            kept.send_modify(|lines| {
                if lines.len() == LINES_KEPT {
                    lines.remove(0);
                }
                lines.push(line);
            });
        }
        previous_was_cut = is_cut;
        bytes.clear();
    }
    if let Some(advice) = last_advice {
        kept.send_modify(|lines| lines.push(format!("it is confined; {advice}")));
    }
}
