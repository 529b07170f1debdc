//! What a command declares.

use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::TrustedDir;
use super::place::Place;
use super::plan::MAX_MEMORY;
use super::proxy::check_endpoints;
use crate::ConfigError;
use crate::gate::OwnPaths;
use crate::http::{ClientConfig, TrustedHttp};
use crate::record::Secrets;

const TIMEOUT: Duration = Duration::from_secs(120);
const MAX_OUTPUT: u64 = 8 << 20;

/// A type that names a program. [`#[trusted_command]`](macro@crate::trusted_command) implements it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a trusted command",
    note = "put `#[trusted_command(program = \"..\", dir = ..)]` on `{Self}`"
)]
pub trait TrustedCommand: 'static {
    /// The folder that it starts in, and the only one that it may change.
    type Dir: TrustedDir;

    /// What the attribute declares.
    fn config() -> CommandConfig;
}

/// A command's settings. The attribute sets them, and [`RunnerBuilder::command`](crate::RunnerBuilder::command) can
/// change them at run time.
#[derive(Clone)]
#[must_use]
pub struct CommandConfig {
    pub(super) program: PathBuf,
    read: Vec<PathBuf>,
    pub(super) env: Vec<(String, String)>,
    pub(super) secret_env: Vec<String>,
    endpoints: Vec<String>,
    queries: Vec<String>,
    pub(super) timeout: Duration,
    pub(super) max_memory: u64,
    pub(super) max_output: u64,
}

impl CommandConfig {
    /// The settings of a program that sees only its folder and the system's programs, and has no network.
    pub fn new(program: impl Into<PathBuf>) -> Self {
        Self {
            program: program.into(),
            read: Vec::new(),
            env: Vec::new(),
            secret_env: Vec::new(),
            endpoints: Vec::new(),
            queries: Vec::new(),
            timeout: TIMEOUT,
            max_memory: MAX_MEMORY,
            max_output: MAX_OUTPUT,
        }
    }

    /// Another program: a name on the sandbox's `PATH`, or a path that the sandbox can see.
    pub fn program(self, program: impl Into<PathBuf>) -> Self {
        Self {
            program: program.into(),
            ..self
        }
    }

    /// One more file or folder that it may read, such as a toolchain.
    pub fn read(mut self, path: impl Into<PathBuf>) -> Self {
        self.read.push(path.into());
        self
    }

    /// Sets a variable.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Hands on one of this process's variables, whose value is kept out of the journal.
    pub fn secret_env(mut self, name: impl Into<String>) -> Self {
        self.secret_env.push(name.into());
        self
    }

    /// What it may reach through toolgate's proxy. At run time this can only replace a list that the attribute has.
    pub fn endpoints(self, endpoints: impl IntoIterator<Item = impl ToString>) -> Self {
        Self {
            endpoints: endpoints
                .into_iter()
                .map(|entry| entry.to_string())
                .collect(),
            ..self
        }
    }

    /// More endpoints, which change nothing whatever is sent to them. A tool with no side effects may use them.
    pub fn queries(self, queries: impl IntoIterator<Item = impl ToString>) -> Self {
        Self {
            queries: queries.into_iter().map(|entry| entry.to_string()).collect(),
            ..self
        }
    }

    /// How long it may run. The default is two minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How much memory it and its descendants may use together. The default is 2 GiB.
    pub fn max_memory_bytes(self, max_memory: u64) -> Self {
        Self { max_memory, ..self }
    }

    /// How much it may write to standard output, and to standard error. The default is 8 MiB.
    pub fn max_output_bytes(self, max_output: u64) -> Self {
        Self { max_output, ..self }
    }

    pub(crate) fn has_network(&self) -> bool {
        !self.endpoints.is_empty() || !self.queries.is_empty()
    }

    /// The settings of the client that its proxy goes through.
    pub(crate) fn client(&self) -> ClientConfig {
        ClientConfig::default()
            .endpoints(&self.endpoints)
            .queries(&self.queries)
    }

    pub(super) fn readable(&self, own: &OwnPaths) -> Result<Vec<Place>, String> {
        let place = |path: &PathBuf| Place::new(Path::new("."), path, own);
        self.read.iter().map(place).collect()
    }

    /// Gets ready before a run: keeps its variables' values out of every record, and tries a sandbox.
    pub(crate) async fn prepare(&self, secrets: &Secrets) -> Result<(), ConfigError> {
        for name in &self.secret_env {
            secrets.learn(&crate::required_env(name)?);
        }
        super::check().await?;
        if self.has_network() {
            super::check_proxy().await?;
        }
        Ok(())
    }

    /// Gives what it may read beside its folder.
    pub(super) fn check(&self, attribute: &Self, own: &OwnPaths) -> Result<Vec<Place>, String> {
        // The gates go by the tool's definition, which says that it sends nothing.
        if self.has_network() && !attribute.has_network() {
            return Err(
                "it is given endpoints only at run time; list some in the attribute too".into(),
            );
        }
        check_endpoints(self.endpoints.iter().chain(&self.queries))?;
        for name in &self.secret_env {
            crate::required_env(name).map_err(|error| error.to_string())?;
        }
        self.readable(own)
    }
}

/// Shows no variable or address, since any of them may hold a key.
impl std::fmt::Debug for CommandConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CommandConfig")
            .field("program", &self.program)
            .field("read", &self.read)
            .finish_non_exhaustive()
    }
}

/// Names the HTTP client that the proxy of `C` goes through.
pub(crate) struct ProxyOf<C>(PhantomData<fn() -> C>);

impl<C: TrustedCommand> TrustedHttp for ProxyOf<C> {
    fn config() -> ClientConfig {
        C::config().client()
    }
}
