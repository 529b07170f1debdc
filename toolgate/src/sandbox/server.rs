//! A program that serves many calls, confined as a command is. Its limits come from a table in the policy.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::process::{ChildStderr, ChildStdin, ChildStdout};

use super::place::Place;
use super::plan::Plan;
use super::process::{self, Killer, Process, Reason};
use super::proxy::{Proxy, check_endpoints};
use super::{Settings, advice};
use crate::gate::policy::McpSandbox;
use crate::http::{Client, ClientConfig, Network, Scope, ScopeGuard};
use crate::journal::RunLog;
use crate::record::Event;

impl McpSandbox {
    /// A guess at what a command needs: to read its own code, and the paths among its arguments.
    ///
    /// `folder` is the one that it starts in. Nothing is guessed to be written to, and no endpoint is.
    pub fn draft(command: &[String], folder: &Path) -> Self {
        let mut read = Vec::new();
        if let Some((program, args)) = command.split_first() {
            read = advice::installed_in(Path::new(program), folder);
            let paths = args
                .iter()
                .filter(|arg| !arg.is_empty())
                .map(|arg| folder.join(arg));
            read.extend(paths.filter_map(|path| advice::to_declare(&path)));
        }
        read.sort();
        read.dedup_by(|inner, outer| inner.starts_with(outer));
        let folder = folder.canonicalize().unwrap_or_else(|_| folder.to_owned());
        for path in &mut read {
            if let Ok(relative) = path.strip_prefix(&folder) {
                *path = Path::new(".").join(relative).components().collect();
            }
        }
        Self {
            read,
            ..Self::default()
        }
    }
}

/// What a server's table says of its program.
pub(crate) struct ServerCommand<'a> {
    pub(crate) program: &'a Path,
    pub(crate) args: &'a [String],
    /// The folder of the policy file, if the table is in one.
    pub(crate) folder: Option<&'a Path>,
    pub(crate) env: Vec<(OsString, OsString)>,
}

/// A server whose sandbox has been checked. It can be started many times.
pub(crate) struct ConfinedServer {
    plan: Plan,
    network: Arc<Network>,
    /// `None` if it has no network.
    client: Option<Arc<Client>>,
}

/// A server that is running. It is killed when this is dropped.
pub(crate) struct RunningServer {
    process: Process,
    _scope: ScopeGuard,
}

impl ConfinedServer {
    pub(crate) fn new(
        sandbox: &McpSandbox,
        command: ServerCommand<'_>,
        settings: &Settings,
        network: &Arc<Network>,
    ) -> Result<Self, String> {
        let folder = command.folder.unwrap_or(Path::new("."));
        let folder = folder
            .canonicalize()
            .map_err(|error| format!("its folder cannot be used: {error}"))?;
        // `mcp scan` has a guard that does not know the table's own file.
        let own = match command.folder {
            Some(_) => settings.own.with_file(folder.join(".env")),
            None => settings.own.clone(),
        };
        let places = |key: &str, paths: &[PathBuf]| -> Result<Vec<Place>, String> {
            let place = |path: &PathBuf| Place::new(&folder, path, &own);
            let places: Result<_, _> = paths.iter().map(place).collect();
            places.map_err(|problem| format!("`sandbox.{key}`: {problem}"))
        };
        let mut plan = Plan::new(command.program, &folder, &own);
        plan.args = command.args.iter().map(Into::into).collect();
        plan.read = places("read", &sandbox.read)?;
        plan.write = places("write", &sandbox.write)?;
        plan.max_memory = sandbox.max_memory_bytes.unwrap_or(plan.max_memory);
        plan.add_programs_from_path();
        plan.env.extend(command.env);

        check_endpoints(&sandbox.endpoints)?;
        let mut client = None;
        if !sandbox.endpoints.is_empty() {
            let config = ClientConfig::default().endpoints(&sandbox.endpoints);
            client = Some(
                network
                    .client_from("sandbox", config)
                    .map_err(|error| error.to_string())?,
            );
        }
        Ok(Self {
            plan,
            network: network.clone(),
            client,
        })
    }

    /// Starts it. What confines it, and each of its connections, are recorded in `log`.
    pub(crate) async fn start(
        &self,
        log: &RunLog,
    ) -> Result<(RunningServer, ChildStdin, ChildStdout, ChildStderr), String> {
        process::check().await.map_err(|error| error.to_string())?;
        let agent = &log.start().agent;
        let scope = ScopeGuard(Scope::new(
            &self.network,
            log.secrets(),
            log,
            agent,
            &"sandbox".into(),
            None,
        ));
        let mut plan = self.plan.clone();
        if let Some(client) = &self.client {
            let declared = self.network.declare(std::slice::from_ref(client)).await;
            declared.map_err(|error| error.to_string())?;
            plan.set_proxy(Proxy::new(scope.0.clone(), client.clone()));
        }
        let mut spawn = plan.record();
        spawn.args.clear();
        spawn.number = 1;
        log.append(Event::Spawned(Box::new(spawn)));
        log.flush().await.map_err(|error| error.to_string())?;

        let started = process::start(plan, Killer::default()).await?;
        let running = RunningServer {
            process: started.process,
            _scope: scope,
        };
        Ok((running, started.stdin, started.stdout, started.stderr))
    }

    /// Makes a function that says which line of the table would cure an error that the server prints.
    pub(crate) fn adviser(&self) -> impl Fn(&str) -> Option<String> + Send + 'static + use<> {
        let plan = self.plan.clone();
        move |line| advice::for_error(&plan, line)
    }
}

impl RunningServer {
    /// Waits for a server whose input has been closed, and kills it if it stays.
    pub(crate) async fn stop(mut self, timeout: Duration) {
        if tokio::time::timeout(timeout, self.process.wait())
            .await
            .is_err()
        {
            self.process.killer().kill(Reason::Abandoned);
            self.process.wait().await;
        }
    }
}
