//! Provably, against a double of its backend and a real Postgres.

mod backend;
mod postgres;
