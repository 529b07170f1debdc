//! Conditions, which are written in CEL. Nothing outside this folder names the `cel` crate.

mod condition;
mod facts;
mod functions;
mod numbers;
mod rewrite;

pub(super) use condition::{Condition, Unjudged};
pub(super) use facts::{Facts, Settings};
pub(super) use rewrite::Subject;
