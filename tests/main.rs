//! The integration tests, linked as one binary with a module for each area.

mod ag_ui;
mod agents;
mod claims;
mod defaults;
mod durable;
mod examples;
mod formats;
mod gates;
mod guard;
mod http;
mod limits;
mod manual;
mod mcp;
mod models;
mod policy;
mod provably;
mod runner;
#[cfg(unix)]
mod sandbox;
mod stage0;
mod store;
mod support;
mod tools;
mod tracing;
