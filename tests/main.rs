//! The integration tests, linked as one binary with a module for each area.

mod durable;
mod runner;
mod support;
