//! What makes a run's record tamper-evident: a hash chain over its events, and a signature over the chain's head.
//!
//! Nothing here reads a file or a store. It depends only on `record`.

mod answer;
mod certificate;
mod chain;
mod erasure;
mod error;
mod keys;
mod tombstone;

pub use error::KeyError;
pub use keys::{PublicKey, SigningKey, TrustedKeys};

pub use certificate::Certificate;
pub use chain::Chain;
pub use erasure::{ErasedAnswer, ErasedDecision, Erasure};
pub use error::{ChainError, ChainProblem, SignatureError};
pub use keys::Signed;
pub use tombstone::{SealedRun, Tombstone};
