//! Where runs are kept: the hash chain, seals, leases and the writer, over a SQLite, Postgres or in-memory store.
//!
//! [`Store`] is also the operator's API. It lists runs, answers approvals, keeps the endpoint index and audits.

mod audit;
mod bundle;
mod clock;
mod error;
mod evaluations;
mod export;
mod inspection;
mod key_file;
mod keys;
mod log;
mod news;
mod read_chain;
mod run_log;
#[cfg(feature = "mcp")]
mod served;
mod sessions;
pub(crate) mod store;
mod unsettled;
mod writer;

pub use audit::{Audit, AuditFailure, Checkpoint, CheckpointedRun};
pub use bundle::{Bundled, Period, is_bundle, verify_bundle};
pub use clock::Clock;
pub use error::StoreError;
pub use evaluations::RecordedEvaluation;
pub use export::RunRecord;
pub use inspection::{Inspection, RequestedCall};
pub use keys::{APPROVER_KEYS_VARIABLE, Signer};
pub use store::{
    Activity, ApprovalEvent, ApprovalRecord, Author, Bearer, Change, ChangedTool, Disagreement,
    EndpointEntry, Erase, Erased, ErasurePlan, Halt, HaltScope, Inbox, LimitTotal, Location,
    LoggedChange, News, Notice, Person, PinnedTool, Prune, Pruned, Ranked, Restored, Retired, Role,
    RunFilter, RunPreview, RunSummary, SignIn, Store, Subscription, Token, Trouble, VerdictCounts,
};
#[cfg(feature = "postgres")]
pub use store::{Copied, PostgresUrl};
#[doc(inline)]
pub use toolgate_core::seal::{
    ErasedAnswer, ErasedDecision, Erasure, KeyError, PublicKey, SigningKey, TrustedKeys,
};

use toolgate_core::seal;

pub(crate) use keys::{AnySigner, Keys, OwnKey};
pub(crate) use log::{Journal, Loaded};
pub(crate) use news::Position;
pub(crate) use run_log::{Recorded, RunLog};
#[cfg(feature = "mcp")]
pub(crate) use served::{SessionKey, generation_key};
#[cfg(feature = "provably")]
pub(crate) use store::{Postgres, provably_rows};
pub(crate) use store::{Settings, sql};
pub(crate) use unsettled::{Question, Unsettled};

/// The version of the stored format. A store with a higher one is refused.
pub const FORMAT_VERSION: u32 = 2;

/// Random text to hash along with a record, so that no guess at the record can be checked against its hash.
fn random_salt() -> String {
    base64::Engine::encode(
        &base64::prelude::BASE64_URL_SAFE,
        rand::random::<[u8; 12]>(),
    )
}
