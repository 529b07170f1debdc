//! The three model APIs, against a loopback double of each and against real peers.

#[macro_use]
mod stage;

mod behaviour;
mod quirks;
mod real;
mod retries;
mod settings;
mod streams;
mod wire;
mod wire_types;
