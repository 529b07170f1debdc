//! One module for each subcommand. A command that returns an error prints it and exits with 1.

pub(crate) mod approvals;
pub(crate) mod audit;
pub(crate) mod claims;
pub(crate) mod doctor;
pub(crate) mod endpoints;
pub(crate) mod halt;
pub(crate) mod init;
pub(crate) mod mcp;
pub(crate) mod policy;
pub(crate) mod provably;
pub(crate) mod runs;
pub(crate) mod store;
pub(crate) mod tokens;
pub(crate) mod tools;
