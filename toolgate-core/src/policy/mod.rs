//! The policy engine: TOML rules with CEL conditions.
//!
//! [`Rules::parse`] compiles a text, [`Rules::check`] checks its names against tools, and a [`Review`] judges one
//! [`Intent`]. The totals of limits and the places that paths lead to come from the caller.

mod approval;
mod argument_paths;
mod cel;
mod check;
mod destinations;
mod disarm;
mod error;
mod intent;
mod labels;
mod parse;
mod paths;
mod patterns;
mod readers;
mod review;
mod rules;
mod tool_tables;
mod version;
mod vouching;

pub use approval::Terms;
pub use check::{RuleSummary, ToolCoverage, ToolsSoFar};
pub use destinations::Destinations;
pub use disarm::{Disarmer, Form, Reach, may_show};
pub use error::PolicyError;
pub use intent::{Intent, Knowledge, Progress, ToolHost};
pub use labels::{McpLabels, McpServers, UNLABELLED, legal_name};
pub use paths::{Paths, Readings};
pub use review::{Charge, Review};
pub use rules::Rules;
pub use tool_tables::ToolTables;
pub use version::PolicyText;
