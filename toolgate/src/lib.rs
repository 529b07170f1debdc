//! An agent framework in which a model can act only with permission, and in which what it did and what it claims
//! can be checked afterwards.
//!
//! ```
//! use toolgate::prelude::*;
//! use toolgate::testing::{self, ScriptedModel};
//!
//! /// Delete a file.
//! #[function_tool(side_effects = ["data_deletion"])]
//! fn delete_file(path: String) -> std::io::Result<()> {
//!     std::fs::remove_file(path)
//! }
//!
//! # #[tokio::main] async fn main() -> anyhow::Result<()> {
//! let model = ScriptedModel::new().call("delete_file", json!({"path": "notes.txt"})).say("I may not.");
//! let agent = Agent::builder("assistant").model(model).tools(tools![delete_file]).build()?;
//! let runner = testing::runner().build().await?;
//!
//! let run = runner.run(&agent, "Delete my notes.").await?.finished()?;
//! testing::decisions(&runner, run.id()).await?.assert_denied("delete_file");
//! # Ok(()) }
//! ```
//!
//! Start with [`function_tool`], [`Agent`] and [`Runner`], or with [`Guard`] if you have an agent loop already.
//! [`gate`] decides what may run, [`http`] what may be
//! reached, [`sandbox`] which files and programs a tool has, [`journal`] keeps the record, and [`claims`] checks answers against it.
//!
//! # Features
//!
//! None is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `ag-ui` | The module `ag_ui`: an agent behind an axum handler, for a chat in a browser |
//! | `mcp` | The module `mcp`: a client, a server and a proxy for the Model Context Protocol. Also `listen`, the HTTP server under them |
//! | `openapi` | `Tools::from_openapi`, and the module `openapi` |
//! | `postgres` | `postgres://` stores, for workers on several machines |
//! | `provably` | The module `claims::provably`: proofs from the Provably backend. It turns `postgres` on |

extern crate self as toolgate;

#[cfg(feature = "ag-ui")]
pub mod ag_ui;
pub mod claims;
mod config;
pub mod gate;
pub mod guard;
pub mod http;
pub mod journal;
#[cfg(feature = "mcp")]
pub mod listen;
#[cfg(feature = "mcp")]
pub mod mcp;
pub mod model;
#[cfg(feature = "openapi")]
pub mod openapi;
mod plumbing;
pub mod record;
mod runner;
pub mod sandbox;
pub mod testing;
mod tls;

#[doc(hidden)]
#[path = "expansion.rs"]
pub mod __private;

pub use claims::{HandoffClaim, HandoffPayload, evaluate_handoff, post_handoff};
pub use config::ConfigError;
pub use gate::{Gate, Intent, Policy, Stage0};
pub use guard::{
    Admission, Approver, CallInfo, CallOutcome, Denial, Guard, GuardBuilder, GuardError, Inject,
    Permit, RunContext, Session, State, TerminalApprover, Tool, ToolReturn, Tools, UnknownOutcome,
    visible,
};
pub use http::{Http, HttpError};
pub use journal::Store;
pub use model::{Anthropic, ChatCompletions, Model, Responses};
pub use record::{
    Actor, Answer, ApprovalId, Cost, Decision, Endpoint, Fault, Image, Message, PendingCall, Price,
    RunId, Verdict,
};
pub use runner::{
    Agent, AgentBuilder, Attached, CostLimit, CostScope, Cursor, FinishedRun, ForRunner, Input,
    Outcome, PausedRun, Run, RunError, RunErrorKind, RunEvent, RunStream, Runner, RunnerBuilder,
    SessionMessages, Worker,
};
pub use sandbox::{Command, CommandError, Dir};
#[doc(inline)]
pub use toolgate_core::tool::{Definition, InvalidArguments, InvalidTool, Schema, ToolSpec};
pub use toolgate_macros::{
    function_tool, function_tools, tool_type, trusted_command, trusted_dir, trusted_http,
};
pub use {schemars, serde, serde_json};

use config::required_env;
use plumbing::{env, short_type_name};
use toolgate_core::{MIN_SECRET, REDACTED, tool};

/// What most programs need.
pub mod prelude {
    pub use serde_json::{Value, json};

    pub use crate::claims::ClaimOutcome;
    pub use crate::sandbox::{Command, CommandError, Dir};
    pub use crate::{
        Actor, Admission, Agent, Answer, Anthropic, ApprovalId, Approver, CallInfo,
        ChatCompletions, Decision, Fault, Gate, Guard, GuardBuilder, HandoffClaim, HandoffPayload,
        Http, HttpError, Intent, Message, Outcome, PendingCall, Policy, Responses, RunError,
        RunErrorKind, RunEvent, RunId, Runner, RunnerBuilder, Stage0, State, Store,
        TerminalApprover, Tools, Verdict, evaluate_handoff, function_tool, function_tools,
        tool_type, tools, trusted_command, trusted_dir, trusted_http,
    };
}

/// The settings of every property test: the same cases on every run, and no files left behind.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    }
}
