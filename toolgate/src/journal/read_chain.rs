//! Follows a run's chain through the store's rows.

use super::StoreError;
use super::seal::Chain;
use super::store::{RunRow, Sql, for_each_line_from};
use crate::record::Event;

/// Reads stored events into a [`Chain`], which itself knows of no store. The caller still has to verify the result.
pub(super) trait ReadChain<'a>: Sized {
    /// Follows a whole run. `visit` gets each event's body, and the chain as of that event.
    fn read(
        sql: &mut dyn Sql,
        org: &'a str,
        row: &RunRow,
        visit: impl FnMut(&Self, &[u8]) -> Result<(), StoreError>,
    ) -> Result<Self, StoreError>;

    /// The same for the events that this chain has not passed yet, as after [`Chain::resume`].
    fn read_rest(
        self,
        sql: &mut dyn Sql,
        row: &RunRow,
        visit: impl FnMut(&Self, &[u8]) -> Result<(), StoreError>,
    ) -> Result<Self, StoreError>;
}

impl<'a> ReadChain<'a> for Chain<'a> {
    fn read(
        sql: &mut dyn Sql,
        org: &'a str,
        row: &RunRow,
        visit: impl FnMut(&Self, &[u8]) -> Result<(), StoreError>,
    ) -> Result<Self, StoreError> {
        Self::new(org, row.summary.id).read_rest(sql, row, visit)
    }

    fn read_rest(
        mut self,
        sql: &mut dyn Sql,
        row: &RunRow,
        mut visit: impl FnMut(&Self, &[u8]) -> Result<(), StoreError>,
    ) -> Result<Self, StoreError> {
        let from = match self.events() {
            // A row that was put in before position 0 must be seen, and refused.
            0 => i64::MIN,
            passed => i64::try_from(passed).unwrap_or(i64::MAX),
        };
        let read = for_each_line_from(sql, row.no, from, |seq, hash, body| {
            self.link_stored(seq, hash, body)?;
            if seq == 0 {
                check_start(row, &self.parse(body)?.event)?;
            }
            visit(&self, body)
        });
        match read {
            Ok(()) => Ok(self),
            Err(StoreError::Damaged(problem)) => Err(StoreError::tampered(row.summary.id, problem)),
            Err(error) => Err(error),
        }
    }
}

/// Runs are looked up by columns that no seal covers, so those must agree with the first event, which one does.
fn check_start(row: &RunRow, first: &Event) -> Result<(), StoreError> {
    let summary = &row.summary;
    let Event::Started(start) = first else {
        return Err(StoreError::tampered(summary.id, "its start is missing"));
    };
    let actor = start.actor.as_ref().map(|actor| &actor.id);
    if *start.agent != *summary.agent
        || actor != summary.actor.as_ref()
        || start.tenant.as_deref() != summary.tenant.as_deref()
        || start.session != summary.session
        || start.position != row.position
    {
        return Err(StoreError::tampered(
            summary.id,
            "its agent, actor, tenant or session was changed",
        ));
    }
    Ok(())
}
