//! What is checked and recorded before tools are offered to a model or a client.

use std::sync::Arc;

use super::{Guard, States, Tool, Toolbox};
use crate::ConfigError;
use crate::gate::policy::ToolsSoFar;
use crate::http::Client;
use crate::tool::Definition;

impl Guard {
    /// Checks the policy against these tools and all that this guard has been given before.
    pub(crate) fn check_policy(
        &self,
        tools: &[Arc<Definition>],
        so_far: ToolsSoFar,
    ) -> Result<(), ConfigError> {
        match &self.0.known_tools {
            Some(known) => Ok(known.add(tools, so_far, self.gates().policies())?),
            None => Ok(()),
        }
    }

    /// Gets ready to run tools: makes their clients, and puts their endpoints and specs in the store.
    pub(crate) async fn prepare(
        &self,
        tools: &Toolbox,
        mut clients: Vec<Arc<Client>>,
    ) -> Result<(), ConfigError> {
        for make in tools.all().iter().flat_map(|tool| &tool.0.needs.clients) {
            clients.push(make(self.network())?);
        }
        let routes = tools.all().iter().flat_map(|tool| &tool.0.needs.route);
        let routes: Vec<_> = routes
            .map(|route| route(self.network()))
            .collect::<Result<_, _>>()?;
        self.check_sandboxes(tools).await?;
        self.network().declare_endpoints(&routes).await?;
        self.network().declare(&clients).await?;
        self.record_tools(tools).await
    }

    /// Gets ready to run tools for a client, with no model.
    #[cfg(feature = "mcp")]
    pub(crate) async fn offer(&self, tools: super::Tools) -> Result<Toolbox, ConfigError> {
        let tools = Toolbox::new(tools)?;
        self.states().check(&tools)?;
        self.prepare(&tools, Vec::new()).await?;
        Ok(tools)
    }

    pub(super) async fn record_tools(&self, tools: &Toolbox) -> Result<(), ConfigError> {
        let recorded = &self.0.recorded_tools;
        // They are marked first, so that of many runs that start together only one writes them.
        let mut new = Vec::new();
        for tool in tools.all().iter().map(Tool::definition) {
            if recorded.lock().insert(tool.digest()) {
                new.push(tool.clone());
            }
        }
        if new.is_empty() {
            return Ok(());
        }
        let written = self.store().record_tools(new.clone()).await;
        if written.is_err() {
            for tool in new {
                recorded.lock().remove(&tool.digest());
            }
        }
        Ok(written?)
    }
}

impl States {
    /// Fails if a tool needs a state that a run would not have.
    pub(crate) fn check(&self, tools: &Toolbox) -> Result<(), ConfigError> {
        for tool in tools.all() {
            let Some((_, kind)) = tool.0.needs.states.iter().find(|(id, _)| !self.has(*id)) else {
                continue;
            };
            let name = &tool.spec().name;
            let given = self.kinds().join(", ");
            let given = if given.is_empty() {
                given
            } else {
                format!(". The types that were given are: {given}")
            };
            return Err(ConfigError::new(format!(
                "tool `{name}` injects State<{kind}>; give one to the runner or the run with `.state(..)`{given}"
            )));
        }
        Ok(())
    }
}
