//! An agent's tools and output schema, each with a cache of the forms in which it goes to a provider.
//!
//! Nothing is rendered until a hosted model asks for it, and then only once for the agent.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use super::wire::WireSchema;
use crate::guard::{Tool, Toolbox};
use crate::tool::Schema;

/// The tools that a model is offered.
pub(crate) struct OfferedTools {
    toolbox: Toolbox,
    schemas: OnceLock<HashMap<String, WireSchema>>,
    size: OnceLock<usize>,
    chat: RenderedLists,
    responses: RenderedLists,
    messages: RenderedLists,
}

/// Which API a list of tools is written for.
#[derive(Debug, Clone, Copy)]
pub enum ApiKind {
    Chat,
    Responses,
    Messages,
}

/// The whole list of tools as JSON for one API, in the two forms that nearly every request has.
#[derive(Default)]
pub(super) struct RenderedLists {
    pub(super) strict: OnceLock<Arc<str>>,
    pub(super) loose: OnceLock<Arc<str>>,
}

impl OfferedTools {
    pub(crate) fn new(toolbox: Toolbox) -> Self {
        Self {
            toolbox,
            schemas: OnceLock::new(),
            size: OnceLock::new(),
            chat: RenderedLists::default(),
            responses: RenderedLists::default(),
            messages: RenderedLists::default(),
        }
    }

    pub(crate) fn toolbox(&self) -> &Toolbox {
        &self.toolbox
    }

    pub(crate) fn all(&self) -> &[Tool] {
        self.toolbox.all()
    }

    /// About how many bytes they take in a request.
    pub(crate) fn size(&self) -> usize {
        let size = |tool: &Tool| {
            let spec = tool.spec();
            spec.name.len() + spec.description.len() + spec.parameters.to_string().len()
        };
        *self.size.get_or_init(|| self.all().iter().map(size).sum())
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Tool> {
        self.toolbox.get(name)
    }

    pub(super) fn rendered(&self, api: ApiKind) -> &RenderedLists {
        match api {
            ApiKind::Chat => &self.chat,
            ApiKind::Responses => &self.responses,
            ApiKind::Messages => &self.messages,
        }
    }

    /// The forms of the schema of `tool`, which must be one of these.
    pub(super) fn wire_schema(&self, tool: &Tool) -> &WireSchema {
        let schemas = self.schemas.get_or_init(|| {
            let entry = |tool: &Tool| {
                (
                    tool.spec().name.clone(),
                    WireSchema::of(tool.definition().schema()),
                )
            };
            self.all().iter().map(entry).collect()
        });
        &schemas[&tool.spec().name]
    }
}

/// The schema that an agent's answer must fit.
pub(crate) struct OutputSchema {
    declared: Schema,
    wire: OnceLock<WireSchema>,
}

impl OutputSchema {
    pub(crate) fn new(declared: Schema) -> Self {
        Self {
            declared,
            wire: OnceLock::new(),
        }
    }

    pub(crate) fn declared(&self) -> &Schema {
        &self.declared
    }

    pub(super) fn wire_schema(&self) -> &WireSchema {
        self.wire.get_or_init(|| WireSchema::of(&self.declared))
    }
}
