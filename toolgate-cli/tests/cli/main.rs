//! Tests of the real `toolgate` binary, with a module for each area.

mod approvals;
mod audit;
mod basics;
mod doctor;
mod doors;
mod endpoints;
mod files;
mod full_disk;
mod limits;
mod mcp;
mod policy;
mod runs;
mod serve;
mod shop;
mod store;
mod support;
mod upkeep;
