//! Folders and commands for tools. Each is declared once, injected, limited by the tool's `side_effects`, recorded,
//! and dead when the call ends.
//!
//! [`Dir`] works on every system. [`Command`] needs Linux and bubblewrap, and never runs a program unconfined.

// Only Linux starts a process, so elsewhere nothing reads its plan.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

#[cfg(feature = "mcp")]
mod advice;
mod call;
mod command;
mod command_config;
mod dir;
mod dir_config;
#[cfg(feature = "mcp")]
mod draft;
#[cfg(target_os = "linux")]
mod linux;
mod output;
mod place;
mod plan;
mod process;
mod proxy;
#[cfg(feature = "mcp")]
mod server;
mod settings;
mod tenants;

pub use command::{Command, CommandBuilder, CommandError};
pub use command_config::{CommandConfig, TrustedCommand};
pub use dir::{Dir, DirEntry, FileKind, Metadata};
pub use dir_config::{DirConfig, TrustedDir};
pub use output::Output;
pub use process::{check, check_proxy};

pub(crate) use call::{Call, CallGuard};
pub(crate) use command_config::ProxyOf;
#[cfg(feature = "mcp")]
pub(crate) use server::{ConfinedServer, RunningServer, ServerCommand, ServerEnd};
pub(crate) use settings::{Declared, Settings};
