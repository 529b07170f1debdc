//! The three model APIs, against a loopback double of each and against real peers.

#[macro_use]
mod stage;

mod behaviour;
mod content;
mod first_program;
mod keys;
mod overflow;
mod quirks;
mod real;
mod refusals;
mod replies;
mod retries;
mod rules;
mod schemas;
mod settings;
mod streams;
mod wire;
mod wire_types;
