//! Sets of tools, and the list of all that were linked into the program.

use std::any::TypeId;
use std::collections::HashMap;
use std::sync::Arc;

use super::Tool;
use crate::ConfigError;
use crate::tool::{Definition, InvalidTool, ToolSpec};

/// What `#[function_tool]` implements for the struct that shares its function's name.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a tool",
    note = "put `#[function_tool(side_effects = [..])]` on the function"
)]
pub trait ToolFn {
    /// The tool, built on first use.
    fn tool() -> Result<Tool, InvalidTool>;
}

/// What `#[function_tools]` implements for each tool of a type. `NAME` is a hash of the method's name.
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no tool of this name",
    label = "not a tool",
    note = "put `#[function_tool(side_effects = [..])]` on the method, and `#[function_tools]` on its `impl` block"
)]
pub trait ToolMethod<const NAME: u64> {
    /// The tool, built on first use.
    fn tool() -> Result<Tool, InvalidTool>;
}

/// A tool that is found at link time.
pub struct Registration {
    /// The type whose method it is, or the struct that shares its function's name.
    owner: fn() -> TypeId,
    tool: fn() -> Result<Tool, InvalidTool>,
}

impl Registration {
    /// A tool of `Owner`.
    pub const fn new<Owner: 'static>(tool: fn() -> Result<Tool, InvalidTool>) -> Self {
        Self {
            owner: TypeId::of::<Owner>,
            tool,
        }
    }
}

inventory::collect!(Registration);

/// Tools for an agent. [`tools!`](crate::tools) lists them by name.
#[derive(Debug, Clone, Default)]
pub struct Tools(Vec<Result<Tool, InvalidTool>>);

impl Tools {
    /// Every `#[function_tool]` in the program, by name.
    ///
    /// The linker leaves out a crate that nothing refers to, so write `use that_crate as _;` for one that only has tools.
    pub fn registered() -> Self {
        Self::registered_where(|_| true)
    }

    fn registered_where(wanted: impl Fn(&Registration) -> bool) -> Self {
        let mut tools: Vec<_> = inventory::iter::<Registration>()
            .filter(|registration| wanted(registration))
            .map(|registration| (registration.tool)())
            .collect();
        tools.sort_by_cached_key(|tool| tool.as_ref().ok().map(|tool| tool.spec().name.clone()));
        Self(tools)
    }

    /// Adds the tool of a `#[function_tool]`.
    #[must_use]
    pub fn with<T: ToolFn>(mut self) -> Self {
        self.0.push(T::tool());
        self
    }

    /// What `tools![Type::method]` expands to.
    #[doc(hidden)]
    #[must_use]
    pub fn with_method<T: ToolMethod<NAME>, const NAME: u64>(mut self) -> Self {
        self.0.push(T::tool());
        self
    }

    /// What `tools![Type]` expands to.
    #[doc(hidden)]
    #[must_use]
    pub fn with_all_of<T: 'static>(self) -> Self {
        let mut tools =
            Self::registered_where(|registration| (registration.owner)() == TypeId::of::<T>());
        if tools.0.is_empty() {
            let problem = "this type has no tools; put `#[function_tools]` on its `impl` block";
            tools.0.push(Err(InvalidTool::new(
                crate::short_type_name::<T>(),
                problem,
            )));
        }
        self.and(tools)
    }

    /// Adds more tools.
    #[must_use]
    pub fn and(mut self, more: impl Into<Self>) -> Self {
        self.0.extend(more.into().0);
        self
    }

    /// Those whose declarations are valid.
    pub(super) fn valid_definitions(&self) -> Vec<Arc<Definition>> {
        self.0
            .iter()
            .flatten()
            .map(|tool| tool.definition().clone())
            .collect()
    }

    /// Their checked declarations.
    pub fn definitions(&self) -> Result<Vec<Arc<Definition>>, InvalidTool> {
        self.0
            .iter()
            .cloned()
            .map(|tool| Ok(tool?.definition().clone()))
            .collect()
    }
}

impl From<Tool> for Tools {
    fn from(tool: Tool) -> Self {
        Self(vec![Ok(tool)])
    }
}

impl From<Vec<Tool>> for Tools {
    fn from(tools: Vec<Tool>) -> Self {
        tools.into_iter().collect()
    }
}

impl FromIterator<Tool> for Tools {
    fn from_iter<I: IntoIterator<Item = Tool>>(tools: I) -> Self {
        Self(tools.into_iter().map(Ok).collect())
    }
}

/// Tools to judge calls of: [`ToolSpec`]s, or whatever an agent takes.
#[derive(Debug, Clone, Default)]
pub struct ToolList(Tools);

impl ToolList {
    pub(super) fn append(&mut self, more: Self) {
        self.0.0.extend(more.0.0);
    }

    pub(super) fn into_tools(self) -> Tools {
        self.0
    }
}

impl<T: Into<Tools>> From<T> for ToolList {
    fn from(tools: T) -> Self {
        Self(tools.into())
    }
}

impl From<Vec<ToolSpec>> for ToolList {
    #[track_caller]
    fn from(specs: Vec<ToolSpec>) -> Self {
        let mut tools = Vec::new();
        for spec in specs {
            tools.push(Definition::new(spec).map(Tool::declared));
        }
        Self(Tools(tools))
    }
}

impl<const N: usize> From<[ToolSpec; N]> for ToolList {
    #[track_caller]
    fn from(specs: [ToolSpec; N]) -> Self {
        Vec::from(specs).into()
    }
}

/// Lists tools: functions as `refund`, methods as `Billing::refund`, and all of a type's methods as `Billing`.
#[macro_export]
macro_rules! tools {
    ($($tool:path),* $(,)?) => {
        $crate::__private::list_tools!($crate $($tool),*)
    };
}

/// Tools with distinct names.
#[derive(Debug, Default)]
pub(crate) struct Toolbox {
    tools: Vec<Tool>,
    by_name: HashMap<Arc<str>, usize>,
}

impl Toolbox {
    pub(crate) fn new(tools: Tools) -> Result<Self, ConfigError> {
        let mut toolbox = Self::default();
        for tool in tools.0 {
            let tool = tool?;
            match toolbox.get(&tool.spec().name) {
                Some(first) if Arc::ptr_eq(&first.0, &tool.0) => {}
                Some(first) => {
                    let name = &tool.spec().name;
                    let first = first.0.location;
                    let second = tool.0.location;
                    return Err(ConfigError::new(format!(
                        "two tools are named `{name}`, at {first} and at {second}; rename one with `name = \"..\"`"
                    )));
                }
                None => {
                    toolbox
                        .by_name
                        .insert(tool.definition().name().clone(), toolbox.tools.len());
                    toolbox.tools.push(tool);
                }
            }
        }
        Ok(toolbox)
    }

    pub(super) fn of(tool: Tool) -> Self {
        let by_name = HashMap::from([(tool.definition().name().clone(), 0)]);
        Self {
            tools: vec![tool],
            by_name,
        }
    }

    pub(crate) fn definitions(&self) -> Vec<Arc<Definition>> {
        self.tools
            .iter()
            .map(|tool| tool.definition().clone())
            .collect()
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Tool> {
        self.by_name.get(name).map(|index| &self.tools[*index])
    }

    pub(crate) fn all(&self) -> &[Tool] {
        &self.tools
    }
}
