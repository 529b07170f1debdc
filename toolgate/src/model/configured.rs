//! A model as an agent holds it.

use std::sync::Arc;

use secrecy::SecretString;

use super::interface::Model;
use crate::record::Endpoint;

/// A model, with what it said of itself when it was given to the agent.
#[derive(Clone)]
pub(crate) struct ConfiguredModel {
    pub(crate) model: Arc<dyn Model>,
    pub(crate) name: String,
    pub(crate) provider: String,
    pub(crate) endpoints: Vec<Endpoint>,
    pub(crate) secrets: Vec<SecretString>,
}

impl ConfiguredModel {
    pub(crate) fn new(model: impl Model) -> Self {
        Self {
            name: model.name().into(),
            provider: model.provider().into(),
            secrets: model.secrets().into_iter().map(Into::into).collect(),
            endpoints: model.endpoints(),
            model: Arc::new(model),
        }
    }
}
