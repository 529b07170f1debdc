//! The way of one call, from a name and some JSON to a recorded result. There is no other way to run a tool.

mod approver;
mod caller;
mod dispatcher;
mod execute;
mod guardrail;
mod inject;
mod parameters;
mod permit;
mod registry;
mod state;
mod terminal;
mod tool;

pub use approver::Approver;
pub use guardrail::ToolReturn;
pub use inject::{CallInfo, Inject, Needs, UnknownOutcome};
pub use parameters::{Arguments, Parameter};
pub use permit::Permit;
pub use registry::{Registration, ToolFn, Tools};
pub use state::State;
pub use terminal::{TerminalApprover, visible};
pub use tool::{Failure, Output, Tool};

pub(crate) use approver::AnyApprover;
pub(crate) use caller::{Caller, Observer};
pub(crate) use dispatcher::{Dispatcher, OnPending};
pub(crate) use guardrail::Guardrail;
pub(crate) use inject::CallContext;
pub(crate) use permit::Step;
pub(crate) use registry::Toolbox;
pub(crate) use state::States;
pub(crate) use tool::Standing;
