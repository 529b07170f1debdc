//! What makes a run's record tamper-evident: a hash chain over its events, and a signature over the chain's head.
//!
//! Nothing here reads a file or a store. It depends only on `record`.

mod chain;
mod error;
mod keys;
mod tombstone;

pub use error::KeyError;
pub use keys::{PublicKey, SigningKey, TrustedKeys};

pub(crate) use chain::Chain;
pub(crate) use error::ChainError;
pub(crate) use tombstone::{SealedRun, Tombstone};
