//! Tools from an OpenAPI 3.0 or 3.1 description. Start at [`Tools::from_openapi`].

mod description;
mod encode;
mod request;
mod schema;

use std::fmt;
use std::sync::Arc;

use serde_json::Value;

use self::description::Description;
use self::request::Request;
use crate::gate::policy::UNLABELLED;
use crate::http::{Http, Network, TrustedHttp};
use crate::{ConfigError, Endpoint, Tool, ToolSpec, Tools};

type Change = Box<dyn FnOnce(&mut ToolSpec) + Send>;

/// One operation to make a tool of. Text converts to one with no labels.
#[must_use]
pub struct Operation {
    id: String,
    changes: Vec<Change>,
}

impl Operation {
    /// The operation with this `operationId`, or with this method and path, such as `GET /orders/{id}`.
    pub fn new(id: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            changes: Vec::new(),
        }
    }

    /// Labels what it changes. Without this a `GET` or a `HEAD` is a read, and any other call waits for a person.
    pub fn side_effects(self, labels: &[&str]) -> Self {
        let labels = labels.iter().map(|label| (*label).to_owned()).collect();
        self.with(|spec| spec.side_effects = labels)
    }

    /// Changes anything else that the tool declares, such as its name, its destinations or that it is private.
    pub fn with(mut self, change: impl FnOnce(&mut ToolSpec) + Send + 'static) -> Self {
        self.changes.push(Box::new(change));
        self
    }
}

impl From<&str> for Operation {
    fn from(id: &str) -> Self {
        Self::new(id)
    }
}

impl From<String> for Operation {
    fn from(id: String) -> Self {
        Self::new(id)
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Operation({:?})", self.id)
    }
}

impl Tools {
    /// A tool for each of these operations of an OpenAPI description, which is JSON or YAML.
    ///
    /// Requests go through the client `C` to its `base_url`, and never to a server that the description names. Each
    /// tool declares its own endpoint, and can reach no other.
    ///
    /// ```
    /// use toolgate::openapi::Operation;
    /// use toolgate::prelude::*;
    ///
    /// #[trusted_http(base_url = "https://api.example.com", bearer_env = "SHOP_TOKEN")]
    /// struct Shop;
    ///
    /// let description = "
    /// openapi: 3.1.0
    /// paths:
    ///   /orders/{id}:
    ///     parameters: [{name: id, in: path, schema: {type: string}}]
    ///     get: {operationId: getOrder}
    ///     delete: {operationId: cancelOrder}
    /// ";
    /// let operations = ["getOrder".into(), Operation::new("cancelOrder").side_effects(&["data_deletion"])];
    /// let tools = Tools::from_openapi::<Shop>(description, operations)?;
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    ///
    /// The description does not parse or is of another version, it has no such operation, or an operation needs what
    /// a tool cannot send, such as a file upload or a cookie.
    #[track_caller]
    pub fn from_openapi<C: TrustedHttp>(
        description: &str,
        operations: impl IntoIterator<Item = impl Into<Operation>>,
    ) -> Result<Self, ConfigError> {
        let description = Description::parse(description)
            .map_err(|problem| ConfigError::new(format!("the OpenAPI description: {problem}")))?;
        let client = C::config();
        let mut tools = Vec::new();
        for operation in operations {
            let Operation { id, changes } = operation.into();
            let unusable =
                |problem| ConfigError::new(format!("the OpenAPI operation `{id}`: {problem}"));
            let (mut spec, request) = description.read(&id, &client).map_err(unusable)?;
            if !request.is_read() {
                spec.side_effects = vec![UNLABELLED.into()];
            }
            for change in changes {
                change(&mut spec);
            }
            tools.push(tool::<C>(spec, request, description.server())?);
        }
        Ok(tools.into())
    }
}

#[track_caller]
fn tool<C: TrustedHttp>(
    spec: ToolSpec,
    request: Request,
    server: &str,
) -> Result<Tool, ConfigError> {
    let request = Arc::new(request);
    let sender = request.clone();
    let tool = Tool::injecting(spec, move |args: Value, http: Http<C>| {
        let request = sender.clone();
        async move { request.send(&http, &args).await }
    })?;
    let server = server.to_owned();
    Ok(tool.routed(Arc::new(move |network: &Network| {
        let client = network.client::<C>()?;
        let Some(base) = client.base_url() else {
            let name = crate::short_type_name::<C>();
            return Err(ConfigError::new(format!(
                "the client `{name}` has tools from an OpenAPI description, and needs `base_url = {server:?}`"
            )));
        };
        let entry = request.endpoint(base);
        entry.parse::<Endpoint>().map_err(|error| ConfigError::new(error.to_string()))
    })))
}
