//! Reads what a run has recorded since a reader last looked.

use std::sync::Arc;

use super::read_chain::ReadChain as _;
use super::seal::Chain;
use super::sql::blocking;
use super::store::Access;
use super::{Journal, StoreError};
use crate::record::{Digest, Entry, RunId};

/// How far a reader has followed a run's chain.
#[derive(Clone, Copy, Default)]
pub(crate) struct Position(Option<(u64, Digest)>);

/// The events after a position, which have verified.
pub(crate) struct NewEvents {
    pub(crate) entries: Vec<Entry>,
    pub(crate) position: Position,
    /// A worker has the run's lease.
    pub(crate) is_held: bool,
    pub(crate) cancelled_by: Option<String>,
}

impl Journal {
    pub(crate) async fn read_from(
        self: &Arc<Self>,
        id: RunId,
        from: Position,
    ) -> Result<NewEvents, StoreError> {
        self.wait_for_writes(id).await;
        let store = self.store.clone();
        blocking(move || {
            let settings = store.read_recent_settings()?;
            store.transact(Access::Read, |sql, org| {
                let row = store.run_row(sql, id)?;
                let reached = (row.seal.events, row.seal.head);
                let mut entries = Vec::new();
                if from.0 != Some(reached) {
                    let chain = match from.0 {
                        Some((events, head)) => Chain::resume(org, id, events, head),
                        None => Chain::new(org, id),
                    };
                    let chain = chain.read_rest(sql, &row, |chain, body| {
                        entries.push(chain.parse(body)?);
                        Ok(())
                    })?;
                    chain.verify(&row.seal, &settings.trusted)?;
                }
                Ok(NewEvents {
                    entries,
                    position: Position(Some(reached)),
                    is_held: row.is_held(sql.now()?),
                    cancelled_by: row.cancelled_by,
                })
            })
        })
        .await
    }
}
