//! The stored endpoint index. Every change to it stays in the log of changes.

use std::collections::HashSet;

use serde::Serialize;

use super::{Change, Settings, Store};
use crate::journal::StoreError;
use crate::record::{Digest, Endpoint, Overlap, Timestamp};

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
    /// A client declared it, and no operator has added it. A client with no endpoints does not reach it.
    pub is_only_declared: bool,
}

impl EndpointEntry {
    /// The other entries among `all` that are revoked and block requests of this one, those that block the most first.
    pub fn blockers<'a>(&self, all: &'a [Self]) -> Vec<(Overlap, &'a Endpoint)> {
        let mut blockers = Vec::new();
        for other in all.iter().filter(|other| other.revoked_at.is_some()) {
            let overlap = self.endpoint.blocked_by(&other.endpoint);
            if overlap != Overlap::None && other.endpoint != self.endpoint {
                blockers.push((overlap, &other.endpoint));
            }
        }
        blockers.sort_by_key(|(overlap, _)| std::cmp::Reverse(*overlap));
        blockers
    }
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

    /// Takes an entry out of the index, so that it neither allows nor blocks anything. A client that declares it adds
    /// it again when it next starts.
    ///
    /// # Errors
    ///
    /// The index has no such entry, there is no key to sign with, or the store cannot be written.
    pub async fn remove_endpoint(&self, endpoint: &Endpoint) -> Result<(), StoreError> {
        self.check_unconfined("a change to the endpoint index")?;
        let endpoint = endpoint.clone();
        self.change(move |_, settings| {
            let id = endpoint.to_string();
            let Some(entry) = settings.endpoints.get(&id) else {
                return Err(StoreError::NotFound {
                    what: "endpoint",
                    id,
                });
            };
            let mut changes = Vec::new();
            // A worker that does not trust this key passes over the removal, and must not go on allowing the entry.
            if entry.revoked_at.is_none() {
                changes.push(Change::EndpointRevoked(endpoint.clone()));
            }
            changes.push(Change::EndpointRemoved(endpoint));
            Ok((changes, ()))
        })
        .await
    }

    /// Adds the entries that the index does not have, as a runner does for those that its clients declare. One that
    /// was revoked stays revoked.
    ///
    /// # Errors
    ///
    /// There is no key to sign with, or the store cannot be written.
    pub async fn declare_endpoints(&self, endpoints: &[Endpoint]) -> Result<(), StoreError> {
        if declarations(&*self.settings().await?, endpoints).is_empty() {
            return Ok(());
        }
        self.check_unconfined("a change to the endpoint index")?;
        let endpoints = endpoints.to_vec();
        // Many runs may start at once, and only the first to get the lock finds them new.
        self.change(move |_, settings| Ok((declarations(settings, &endpoints), ())))
            .await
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

/// A declaration of each of the endpoints that the index lacks, once.
fn declarations(settings: &Settings, endpoints: &[Endpoint]) -> Vec<Change> {
    let mut seen = HashSet::new();
    let new = endpoints.iter().filter(|endpoint| {
        !settings.endpoints.contains_key(&endpoint.to_string()) && seen.insert(*endpoint)
    });
    new.cloned().map(Change::EndpointDeclared).collect()
}
