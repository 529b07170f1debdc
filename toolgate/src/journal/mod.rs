//! Where runs are kept: the hash chain, seals, leases and the writer, over a SQLite, Postgres or in-memory store.
//!
//! [`Store`] is also the operator's API. It lists runs, answers approvals, keeps the endpoint index and audits.

mod audit;
mod error;
mod export;
mod keys;
mod log;
mod sessions;
pub(crate) mod store;
mod tombstone;
mod writer;

pub use audit::{Audit, AuditFailure, Checkpoint, CheckpointedRun};
pub use error::StoreError;
pub use export::RunRecord;
pub use keys::{KeyError, PublicKey, SigningKey, TrustedKeys};
#[cfg(feature = "postgres")]
pub use store::PostgresUrl;
pub use store::{ApprovalRecord, ChangedTool, EndpointEntry, Location, Prune, Pruned, RunFilter, RunSummary, Store};

pub(crate) use log::{Journal, Loaded, Recorded, RunLog};
#[cfg(feature = "provably")]
pub(crate) use store::Postgres;
pub(crate) use store::{Charge, sql};

/// The version of the stored format. A store with a higher one is refused.
pub const FORMAT_VERSION: u32 = 2;
