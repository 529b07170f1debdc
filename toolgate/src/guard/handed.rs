//! Holds what a tool is handed to what the tool declares: its clients, its folders and its commands.

use std::sync::Arc;

use super::builder::Builder;
use super::{CallContext, Failure, Guard, Inject, Needs, Permit, Tool, Toolbox};
use crate::ConfigError;
use crate::http::{CallLimits, Http};
use crate::journal::RunLog;
use crate::record::Endpoint;
use crate::sandbox::{
    Call, CallGuard, Command, CommandConfig, Dir, DirConfig, ProxyOf, Settings, TrustedCommand,
    TrustedDir,
};

type Check = fn(&Settings) -> Result<(), ConfigError>;

/// What a tool's folders and commands need of the runner.
#[derive(Clone, Default)]
pub(super) struct SandboxNeeds {
    /// One for each folder and each command.
    checks: Vec<Check>,
    /// Each gives a command's settings.
    commands: Vec<fn(&Settings) -> CommandConfig>,
    /// The tool's own endpoints, for the record of its commands.
    endpoints: Option<Arc<[Endpoint]>>,
}

#[diagnostic::do_not_recommend]
impl<D: TrustedDir> Inject for Dir<D> {
    fn declare(needs: &mut Needs) {
        needs.sandbox.checks.push(Settings::check_dir::<D>);
    }

    fn inject(context: &CallContext) -> Result<Self, Failure> {
        Self::open(sandbox_of(context)?).map_err(|error| Failure::Error(error.to_string()))
    }
}

#[diagnostic::do_not_recommend]
impl<C: TrustedCommand> Inject for Command<C> {
    fn declare(needs: &mut Needs) {
        needs.sandbox.checks.push(Settings::check_command::<C>);
        needs
            .sandbox
            .commands
            .push(|settings| settings.declared.command::<C>());
        // To the gates, a command that has endpoints is a client.
        if C::config().has_network() {
            Http::<ProxyOf<C>>::declare(needs);
        }
    }

    fn inject(context: &CallContext) -> Result<Self, Failure> {
        Self::new(sandbox_of(context)?, context.scope.as_ref())
            .map_err(|error| Failure::Error(error.to_string()))
    }
}

fn sandbox_of(context: &CallContext) -> Result<&Arc<Call>, Failure> {
    let undeclared = || Failure::Error("the tool did not declare its folder or command".into());
    context.sandbox.as_ref().ok_or_else(undeclared)
}

impl Guard {
    #[cfg(feature = "mcp")]
    pub(crate) fn sandbox(&self) -> &Settings {
        &self.0.sandbox
    }

    /// Fails if a folder cannot be handed out, or a command cannot be confined.
    pub(super) async fn check_sandboxes(&self, tools: &Toolbox) -> Result<(), ConfigError> {
        for tool in tools.all() {
            let needs = &tool.0.needs.sandbox;
            for check in &needs.checks {
                check(&self.0.sandbox)?;
            }
            for config in &needs.commands {
                let config = config(&self.0.sandbox);
                config.prepare(&self.network().secrets).await?;
            }
        }
        Ok(())
    }

    /// Limits a call that is about to start. Its folders and commands work until the guard is dropped.
    pub(super) fn hand_over(&self, log: &RunLog, permit: &mut Permit) -> Option<CallGuard> {
        let tool = &permit.tool().0;
        let needs_sandbox = !tool.needs.sandbox.checks.is_empty();
        let judged = permit.judged();
        let sandbox = needs_sandbox.then(|| {
            let endpoints = tool.needs.sandbox.endpoints.clone();
            CallGuard::new(&self.0.sandbox, log, judged.call, judged.effect, endpoints)
        });
        // A remote MCP tool has a scope and no client. Its calls are all POSTs, to the one address of its server.
        let limits = (!tool.needs.clients.is_empty()).then(|| CallLimits {
            is_read: !judged.effect,
            endpoints: match &tool.needs.route {
                // One that cannot be made leaves the tool nothing to reach.
                Some(route) => Some(Arc::new(route(self.network()).into_iter().collect())),
                None => tool.endpoints.clone(),
            },
        });

        let context = permit.context_mut();
        context.sandbox = sandbox.as_ref().map(|sandbox| sandbox.0.clone());
        if let Some((scope, limits)) = context.scope.as_ref().zip(limits) {
            scope.limit_to(limits);
        }
        sandbox
    }
}

impl Tool {
    /// Gives it one endpoint, which it declares and is held to.
    #[cfg(feature = "openapi")]
    pub(crate) fn routed(mut self, route: super::inject::Route) -> Self {
        Arc::make_mut(&mut self.0).needs.route = Some(route);
        self
    }

    pub(crate) fn has_sandbox(&self) -> bool {
        !self.0.needs.sandbox.checks.is_empty()
    }

    /// Narrows what its clients and commands may reach to these endpoints. It can add nothing to theirs.
    #[must_use]
    pub fn endpoints(mut self, endpoints: impl IntoIterator<Item = Endpoint>) -> Self {
        let listed: Arc<[Endpoint]> = endpoints.into_iter().collect();
        let tool = Arc::make_mut(&mut self.0);
        tool.endpoints = Some(Arc::new(listed.iter().cloned().collect()));
        tool.needs.sandbox.endpoints = Some(listed);
        self
    }
}

impl<For> Builder<For> {
    /// Changes a folder's settings, such as for a path that is known only at run time.
    ///
    /// ```
    /// use toolgate::prelude::*;
    ///
    /// #[trusted_dir(per_tenant)]
    /// struct Uploads;
    ///
    /// let builder = Runner::builder().dir::<Uploads>(|config| config.path("/srv/uploads"));
    /// ```
    pub fn dir<D: TrustedDir>(mut self, change: impl FnOnce(DirConfig) -> DirConfig) -> Self {
        let config = change(self.sandbox.dir::<D>());
        self.sandbox.set_dir::<D>(config);
        self
    }

    /// Changes a command's settings.
    pub fn command<C: TrustedCommand>(
        mut self,
        change: impl FnOnce(CommandConfig) -> CommandConfig,
    ) -> Self {
        let config = change(self.sandbox.command::<C>());
        let client = config.client();
        self.sandbox.set_command::<C>(config);
        self.client::<ProxyOf<C>>(|_| client)
    }
}
