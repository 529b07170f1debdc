//! The integration tests, linked as one binary with a module for each area.

mod agents;
mod claims;
mod durable;
mod examples;
mod http;
mod models;
mod runner;
mod store;
mod support;
