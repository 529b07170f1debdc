//! Evidence that another program left at Provably, which a claim cites by its id.

use std::collections::HashMap;

use super::NoEvidence;
use crate::record::Json;

/// The query records that a payload cites, each with its proof verified, or else the reason why it is no evidence.
#[derive(Debug, Default)]
pub struct QueryRecords(pub(super) HashMap<String, Result<QueryRecord, NoEvidence>>);

#[derive(Debug)]
#[cfg_attr(not(feature = "provably"), allow(dead_code))]
pub(super) struct QueryRecord {
    /// What a claim is compared with.
    pub(super) response: Json,
    /// These three are the proven row's, if the query selected them.
    pub(super) action_name: Option<String>,
    pub(super) call_ref: Option<String>,
    pub(super) source_url: Option<String>,
    pub(super) proof_time_ms: f64,
    pub(super) verify_time_ms: f64,
}
