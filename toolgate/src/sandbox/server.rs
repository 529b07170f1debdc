//! A program that serves many calls, confined as a command is. Its limits come from a table in the policy.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::process::{ChildStderr, ChildStdin, ChildStdout};

use super::place::Place;
use super::plan::Plan;
use super::process::{self, End, Ended, Killer, Process, Reason};
use super::proxy::{Proxy, check_endpoints};
use super::{Settings, advice};
use crate::gate::policy::McpSandbox;
use crate::http::{Client, ClientConfig, Network, Scope, ScopeGuard};
use crate::journal::RunLog;
use crate::record::{Event, Exit, ExitStatus};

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
    record: Arc<ExitRecord>,
    _scope: ScopeGuard,
}

/// The run in which a server's end has yet to be recorded. Whoever takes it out records that.
struct ExitRecord(Mutex<Option<RunLog>>);

impl ExitRecord {
    fn write(&self, ended: &Ended) {
        let status = match ended {
            Ended::Killed(Reason::Abandoned) => {
                ExitStatus::Killed("its connection was closed".into())
            }
            ended => ended.status(),
        };
        if let Some(log) = self.0.lock().take() {
            log.append(Event::Exited(Box::new(Exit::new(None, 1, status))));
        }
    }
}

/// Tells why a server has ended.
#[derive(Clone)]
pub(crate) struct ServerEnd(End);

impl ServerEnd {
    /// Waits for that. It names the line of the table to change, if there is one.
    pub(crate) async fn describe(mut self) -> String {
        match self.0.wait().await {
            Ended::Code(code) => format!("it exited with {code}"),
            Ended::Killed(Reason::Abandoned) => "it was closed".into(),
            Ended::Killed(reason @ Reason::Memory(_)) => {
                format!("it was killed because {reason}; {}", advice::MORE_MEMORY)
            }
            Ended::Killed(reason) => format!("it was killed because {reason}"),
            Ended::NotStarted(problem) => format!("{problem}, in `sandbox.read`"),
        }
    }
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
        let given = [&plan.read[..], &plan.write].concat();
        settings.declared.tenants.add_program(given, &own)?;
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

    /// Starts it. What confines it, each of its connections and its end are recorded in `log`.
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
            process::check_proxy()
                .await
                .map_err(|error| error.to_string())?;
            let declared = self.network.declare(std::slice::from_ref(client)).await;
            declared.map_err(|error| error.to_string())?;
            plan.set_proxy(Proxy::new(scope.0.clone(), client.clone()));
        }
        let mut spawn = plan.record(None);
        spawn.args.clear();
        spawn.number = 1;
        log.append(Event::Spawned(Box::new(spawn)));
        log.flush().await.map_err(|error| error.to_string())?;

        let record = Arc::new(ExitRecord(Mutex::new(Some(log.clone()))));
        let started = process::start(plan, Killer::default()).await;
        let started =
            started.inspect_err(|problem| record.write(&Ended::NotStarted(problem.clone())))?;
        let mut end = started.process.end.clone();
        let on_end = record.clone();
        tokio::spawn(async move { on_end.write(&end.wait().await) });
        let running = RunningServer {
            process: started.process,
            record,
            _scope: scope,
        };
        Ok((running, started.stdin, started.stdout, started.stderr))
    }

    /// Which line of the table would cure an error that the server answered with.
    pub(crate) fn advise(&self, error: &str) -> Option<String> {
        advice::for_error(&self.plan, error)
    }

    /// Makes a function that says which line of the table would cure an error that the server prints.
    pub(crate) fn adviser(&self) -> impl Fn(&str) -> Option<String> + Send + 'static + use<> {
        let plan = self.plan.clone();
        move |line| advice::for_error(&plan, line)
    }
}

impl Drop for RunningServer {
    fn drop(&mut self) {
        let reason = self.process.killer().reason();
        self.record
            .write(&Ended::Killed(reason.unwrap_or(Reason::Abandoned)));
    }
}

impl RunningServer {
    pub(crate) fn end(&self) -> ServerEnd {
        ServerEnd(self.process.end.clone())
    }

    /// Waits for a server whose input has been closed, and kills it if it stays.
    pub(crate) async fn stop(mut self, timeout: Duration) {
        if tokio::time::timeout(timeout, self.process.wait())
            .await
            .is_err()
        {
            self.process.killer().kill(Reason::Abandoned);
        }
        self.record.write(&self.process.wait().await);
    }
}
