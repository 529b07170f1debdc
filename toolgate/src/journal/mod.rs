//! Where runs are kept: the hash chain, seals, leases and the writer, over a SQLite, Postgres or in-memory store.
//!
//! [`Store`] is also the operator's API. It lists runs, answers approvals, keeps the endpoint index and audits.

mod audit;
mod clock;
mod error;
mod export;
mod key_file;
mod log;
mod read_chain;
mod run_log;
mod sessions;
pub(crate) mod store;
mod writer;

pub use audit::{Audit, AuditFailure, Checkpoint, CheckpointedRun};
pub use clock::Clock;
pub use error::StoreError;
pub use export::RunRecord;
pub use store::{
    Activity, ApprovalRecord, ChangedTool, Disagreement, EndpointEntry, Location, PinnedTool,
    Prune, Pruned, Ranked, Role, RunFilter, RunSummary, Store, Token, VerdictCounts,
};
#[cfg(feature = "postgres")]
pub use store::{Copied, PostgresUrl};
#[doc(inline)]
pub use toolgate_core::seal::{KeyError, PublicKey, SigningKey, TrustedKeys};

use toolgate_core::seal;

pub(crate) use log::{Journal, Loaded};
pub(crate) use run_log::{Recorded, RunLog};
#[cfg(feature = "provably")]
pub(crate) use store::Postgres;
pub(crate) use store::sql;

/// The version of the stored format. A store with a higher one is refused.
pub const FORMAT_VERSION: u32 = 2;
