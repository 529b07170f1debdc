//! The program that a tool is given.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt as _, AsyncWriteExt as _};

use super::plan::Plan;
use super::process::{self, Ended, Killer, Reason, Started};
use super::proxy::Proxy;
use super::{Call, CommandConfig, Output, ProxyOf, TrustedCommand};
use crate::ConfigError;
use crate::http::Scope;
use crate::journal::{RunLog, StoreError};
use crate::record::{Exit, Fingerprint};

const MAX_ARGUMENTS: usize = 128 << 10;

/// One program, which the kernel confines together with its descendants.
///
/// Declare it with [`#[trusted_command]`](macro@crate::trusted_command), and take it in a tool as
/// `#[inject] git: Command<Name>`. It is given a list of arguments, and no shell reads them.
///
/// ```
/// use toolgate::prelude::*;
///
/// #[trusted_dir(path = "workspace")]
/// struct Workspace;
///
/// #[trusted_command(program = "git", dir = Workspace)]
/// struct Git;
///
/// /// Show what changed.
/// #[function_tool(side_effects = [])]
/// async fn diff(#[inject] git: Command<Git>, path: String) -> anyhow::Result<String> {
///     Ok(git.args(["diff", "--", &path]).output().await?.text())
/// }
/// ```
///
/// # What the program has
///
/// - Its folder, which it can change only if the tool declares side effects. The system's programs, and an empty `/tmp`.
/// - None of this process's variables or open files, and no sight of any process outside.
/// - No network. If it declares `endpoints`, it has a proxy that checks the index and records each connection.
/// - Limited time, memory and output. All that it started is killed when it exits, or when the call ends.
///
/// # Errors
///
/// A run whose tools inject one does not start on a machine that cannot enforce this. See [`check`](super::check), and
/// [`CommandError`] for the errors of one command.
pub struct Command<C> {
    handed: Arc<Handed>,
    name: PhantomData<fn() -> C>,
}

struct Handed {
    call: Arc<Call>,
    config: CommandConfig,
    /// All but the arguments.
    plan: Plan,
}

/// Why a command gave no [`Output`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CommandError {
    /// The program did not run, for this reason.
    #[error("the command did not start: {0}")]
    NotStarted(String),
    /// It went over a limit, and was killed. It may have done a part of its work.
    #[error("the command was killed because {0}")]
    Killed(String),
    /// Its exit code was not 0. Only [`Output::error_for_status`] gives this.
    #[error("the command failed: {}", .0.text())]
    Failed(Output),
    /// It could not be recorded, so it was not started.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The tool has already returned.
    #[error("the tool's call has ended, so its commands no longer run")]
    CallEnded,
}

impl<C: TrustedCommand> Command<C> {
    pub(crate) fn new(call: &Arc<Call>, scope: Option<&Arc<Scope>>) -> Result<Self, ConfigError> {
        let settings = &call.settings;
        let config = settings.declared.command::<C>();
        let folder = settings.folder::<C::Dir>(call.tenant.as_deref())?;

        let mut plan = Plan::new(&config.program, folder.path(), &settings.own);
        plan.max_memory = config.max_memory;
        plan.read = config.readable(&settings.own).map_err(ConfigError::new)?;
        plan.add_programs_from_path();
        if call.may_write {
            plan.write.push(folder);
        } else {
            plan.read.push(folder);
        }
        // A client with no endpoints would reach all that an operator added.
        if let Some(scope) = scope.filter(|_| config.has_network()) {
            let client = scope.network.client::<ProxyOf<C>>()?;
            plan.set_proxy(Proxy::new(scope.clone(), client));
        }
        for (name, value) in &config.env {
            plan.env.insert(name.into(), value.into());
        }
        for name in &config.secret_env {
            let value = crate::required_env(name)?;
            // It may have changed since the tool was prepared.
            call.while_open(|log| log.secrets().learn(&value));
            plan.env.insert(name.into(), value.into());
        }
        let call = call.clone();
        Ok(Self {
            handed: Arc::new(Handed { call, config, plan }),
            name: PhantomData,
        })
    }
}

impl<C> Command<C> {
    /// Starts to build a command with one argument.
    pub fn arg(&self, arg: impl AsRef<OsStr>) -> CommandBuilder {
        self.args([arg])
    }

    /// Starts to build a command with these arguments.
    pub fn args(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> CommandBuilder {
        let builder = CommandBuilder {
            handed: self.handed.clone(),
            args: Vec::new(),
            input: Vec::new(),
        };
        builder.args(args)
    }

    /// Runs the program with no arguments.
    ///
    /// # Errors
    ///
    /// See [`CommandBuilder::output`].
    pub async fn output(&self) -> Result<Output, CommandError> {
        self.args([""; 0]).output().await
    }
}

/// A command being built.
#[must_use = "a command does nothing until `output` is awaited"]
pub struct CommandBuilder {
    handed: Arc<Handed>,
    args: Vec<OsString>,
    input: Vec<u8>,
}

impl CommandBuilder {
    /// Adds an argument.
    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    /// Adds arguments.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.args
            .extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    /// What the program reads on standard input. By default that is empty.
    pub fn stdin(self, input: impl Into<Vec<u8>>) -> Self {
        Self {
            input: input.into(),
            ..self
        }
    }

    /// Runs the program, and waits until it and all that it started have ended. Dropping the future kills them.
    ///
    /// # Errors
    ///
    /// The program cannot be started or confined, goes over a limit, or outlives the call. An exit code other than 0
    /// is not an error.
    pub async fn output(self) -> Result<Output, CommandError> {
        let Handed { call, config, plan } = &*self.handed;
        if self.args.iter().map(|arg| arg.len() + 1).sum::<usize>() > MAX_ARGUMENTS {
            return Err(CommandError::NotStarted(format!(
                "its arguments are longer than the limit of {MAX_ARGUMENTS} bytes; use standard input"
            )));
        }
        let mut plan = plan.clone();
        plan.args = self.args;

        // What cannot be recorded does not start.
        let log = call
            .while_open(RunLog::clone)
            .ok_or(CommandError::CallEnded)?;
        let secrets = log.secrets().clone();
        log.ready().await?;
        drop(log);
        let killer = Killer::default();
        let number = call
            .spawning(plan.record(call.endpoints.as_deref()), &killer)
            .ok_or(CommandError::CallEnded)?;

        let ran = match process::start(plan, killer).await {
            Ok(started) => collect(started, &self.input, config).await,
            Err(problem) => Ran::without_output(Ended::NotStarted(problem)),
        };
        let Ran {
            ended,
            stdout,
            stderr,
        } = ran;
        let mut exit = Exit::new(Some(call.id), number, ended.status());
        exit.stdout = Some(Fingerprint::of(&stdout, &secrets));
        exit.stderr = Some(Fingerprint::of(&stderr, &secrets));
        call.exited(exit);
        match ended {
            Ended::Code(code) => Ok(Output {
                code,
                stdout,
                stderr,
            }),
            Ended::Killed(Reason::Abandoned) => Err(CommandError::CallEnded),
            Ended::Killed(reason) => Err(CommandError::Killed(reason.to_string())),
            Ended::NotStarted(problem) => Err(CommandError::NotStarted(problem)),
        }
    }
}

struct Ran {
    ended: Ended,
    stdout: Vec<u8>,
    stderr: Vec<u8>,
}

impl Ran {
    fn without_output(ended: Ended) -> Self {
        Self {
            ended,
            stdout: Vec::new(),
            stderr: Vec::new(),
        }
    }
}

/// Feeds a program and reads its output, within the limits.
async fn collect(started: Started, input: &[u8], config: &CommandConfig) -> Ran {
    let Started {
        mut process,
        mut stdin,
        stdout,
        stderr,
    } = started;
    let killer = process.killer();
    let feed = async move {
        // A program need not read its input.
        let _ = stdin.write_all(input).await;
    };
    let wait = async {
        if tokio::time::timeout(config.timeout, process.wait())
            .await
            .is_err()
        {
            killer.kill(Reason::Time(config.timeout));
        }
        process.wait().await
    };
    let (mut ended, (), stdout, stderr) = tokio::join!(
        wait,
        feed,
        read_limited(stdout, config.max_output, &killer),
        read_limited(stderr, config.max_output, &killer),
    );
    // A program may have exited by itself before its output was found to be too long.
    if stdout.len().max(stderr.len()) as u64 > config.max_output {
        ended = Ended::Killed(Reason::Output(config.max_output));
    }
    if let Ended::NotStarted(problem) = &mut ended {
        *problem = format!("{}; {problem}", String::from_utf8_lossy(&stderr).trim());
    }
    Ran {
        ended,
        stdout,
        stderr,
    }
}

async fn read_limited(pipe: impl AsyncRead + Unpin, limit: u64, killer: &Killer) -> Vec<u8> {
    let mut bytes = Vec::new();
    // Reading a pipe fails only when the runtime stops.
    let _ = pipe
        .take(limit.saturating_add(1))
        .read_to_end(&mut bytes)
        .await;
    if bytes.len() as u64 > limit {
        killer.kill(Reason::Output(limit));
    }
    bytes
}

impl<C> Clone for Command<C> {
    fn clone(&self) -> Self {
        Self {
            handed: self.handed.clone(),
            name: PhantomData,
        }
    }
}

impl<C> fmt::Debug for Command<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Command<{}>", std::any::type_name::<C>())
    }
}

impl fmt::Debug for CommandBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CommandBuilder")
            .field(&self.handed.config.program)
            .finish()
    }
}
