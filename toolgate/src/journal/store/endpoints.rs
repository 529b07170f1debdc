//! The stored endpoint index. Entries are revoked, never deleted.

use serde::Serialize;

use super::{Change, Store};
use crate::journal::StoreError;
use crate::record::{Digest, Endpoint, Timestamp};

/// An entry of the endpoint index, with its history.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct EndpointEntry {
    /// What it matches.
    pub endpoint: Endpoint,
    /// When it was first stored.
    pub added_at: Timestamp,
    /// When it was revoked, if it is. It then blocks what it matches, whatever other entries say.
    pub revoked_at: Option<Timestamp>,
}

impl Store {
    /// Every entry, active and revoked.
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn endpoints(&self) -> Result<Vec<EndpointEntry>, StoreError> {
        Ok(self.settings().await?.endpoints.values().cloned().collect())
    }

    /// Adds an entry, or makes a revoked one active again.
    ///
    /// # Errors
    ///
    /// There is no key to sign with, or the store cannot be written.
    pub async fn add_endpoint(&self, endpoint: &Endpoint) -> Result<(), StoreError> {
        self.change_endpoints(vec![Change::EndpointAdded(endpoint.clone())])
            .await
    }

    /// Revokes an entry, whether or not it was added. Running processes obey within a second.
    ///
    /// # Errors
    ///
    /// There is no key to sign with, or the store cannot be written.
    pub async fn revoke_endpoint(&self, endpoint: &Endpoint) -> Result<(), StoreError> {
        self.change_endpoints(vec![Change::EndpointRevoked(endpoint.clone())])
            .await
    }

    /// Adds the entries that the index has never had, as a runner does for those that its clients declare. One that
    /// was revoked stays revoked.
    ///
    /// # Errors
    ///
    /// There is no key to sign with, or the store cannot be written.
    pub async fn declare_endpoints(&self, endpoints: &[Endpoint]) -> Result<(), StoreError> {
        let settings = self.settings().await?;
        let new = endpoints
            .iter()
            .filter(|endpoint| !settings.endpoints.contains_key(&endpoint.to_string()));
        let changes: Vec<_> = new.cloned().map(Change::EndpointDeclared).collect();
        if changes.is_empty() {
            return Ok(());
        }
        self.change_endpoints(changes).await
    }

    async fn change_endpoints(&self, changes: Vec<Change>) -> Result<(), StoreError> {
        self.check_unconfined("a change to the endpoint index")?;
        self.change(|_, _| Ok((changes, ()))).await
    }

    /// The index and its revision, unless that is still `known`.
    pub(crate) async fn endpoints_since(
        &self,
        known: Option<Digest>,
    ) -> Result<Option<(Digest, Vec<EndpointEntry>)>, StoreError> {
        let settings = self.settings().await?;
        let revision = settings.endpoints_changed_at;
        Ok((Some(revision) != known)
            .then(|| (revision, settings.endpoints.values().cloned().collect())))
    }
}
