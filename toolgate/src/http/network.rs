//! What all of a runner's clients share: the live endpoint index, connection pools and known secrets.

use std::any::TypeId;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper_util::client::proxy::matcher::Matcher;
use parking_lot::{Mutex, RwLock};
use url::{Host, Url};

use super::address::{ForbiddenAddress, Lookup, Reach};
use super::pools::{CONNECT_TIMEOUT, Pools, Route};
use super::{Admission, Client, ClientConfig, EndpointIndex, TrustedHttp};
use crate::ConfigError;
use crate::journal::{Store, StoreError};
use crate::record::{Endpoint, HostPattern, Secrets};

/// The index is read again before a request if it is older than this.
const FRESH: Duration = Duration::from_millis(500);
/// If it cannot be read, requests go on by the old one until it is this old.
const STALE: Duration = Duration::from_secs(5);

/// Answers in place of the network.
pub(crate) type Canned = Arc<dyn Fn(&reqwest::Request) -> ::http::Response<Vec<u8>> + Send + Sync>;

#[derive(Default)]
pub(crate) struct NetworkOptions {
    /// Declared endpoints are not added to the index.
    pub(crate) managed: bool,
    pub(crate) proxies_from_env: bool,
    pub(crate) lookup: Option<Lookup>,
    pub(crate) canned: Option<Canned>,
    pub(crate) configs: HashMap<TypeId, ClientConfig>,
}

struct Snapshot {
    index: Arc<EndpointIndex>,
    revision: i64,
    read_at: Option<Instant>,
}

pub(crate) struct Network {
    pub(super) store: Store,
    pub(crate) secrets: Arc<Secrets>,
    pub(super) pools: Arc<Pools>,
    pub(super) lookup: Option<Lookup>,
    pub(super) canned: Option<Canned>,
    managed: bool,
    proxies: Option<Matcher>,
    configs: HashMap<TypeId, ClientConfig>,
    clients: RwLock<HashMap<TypeId, Arc<Client>>>,
    declared: Mutex<HashSet<Endpoint>>,
    snapshot: RwLock<Snapshot>,
    refreshing: tokio::sync::Mutex<()>,
}

/// Why a request may not leave.
pub(super) enum Refusal {
    Blocked(String),
    Store(StoreError),
}

impl Network {
    pub(crate) fn new(store: Store, options: NetworkOptions) -> Arc<Self> {
        let NetworkOptions { managed, proxies_from_env, lookup, canned, configs } = options;
        let has_proxy = ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY"]
            .iter()
            .any(|name| proxies_from_env && crate::env(name).or_else(|| crate::env(&name.to_lowercase())).is_some());
        Arc::new(Self {
            store,
            secrets: Arc::default(),
            pools: Arc::new(Pools::new(lookup.clone(), Vec::new(), CONNECT_TIMEOUT)),
            proxies: has_proxy.then(Matcher::from_env),
            lookup,
            canned,
            managed,
            configs,
            clients: RwLock::default(),
            declared: Mutex::default(),
            snapshot: RwLock::new(Snapshot { index: Arc::default(), revision: -1, read_at: None }),
            refreshing: tokio::sync::Mutex::default(),
        })
    }

    /// The client that `C` names, made on first use.
    pub(crate) fn client<C: TrustedHttp>(&self) -> Result<Arc<Client>, ConfigError> {
        let id = TypeId::of::<C>();
        if let Some(client) = self.clients.read().get(&id) {
            return Ok(client.clone());
        }
        let client =
            self.client_from(std::any::type_name::<C>(), self.configs.get(&id).cloned().unwrap_or_else(C::config))?;
        Ok(self.clients.write().entry(id).or_insert(client).clone())
    }

    pub(crate) fn client_from(&self, name: &str, config: ClientConfig) -> Result<Arc<Client>, ConfigError> {
        Client::new(config, self)
            .map(Arc::new)
            .map_err(|problem| ConfigError::new(format!("HTTP client `{name}`: {problem}")))
    }

    /// Adds the clients' endpoints to the index, unless an operator keeps it.
    pub(crate) async fn declare(&self, clients: &[Arc<Client>]) -> Result<(), StoreError> {
        let endpoints = clients.iter().flat_map(|client| &client.endpoints);
        let new: Vec<_> =
            endpoints.filter(|endpoint| !self.managed && !self.declared.lock().contains(*endpoint)).cloned().collect();
        if !new.is_empty() {
            self.store.declare_endpoints(&new).await?;
            let _refreshing = self.refreshing.lock().await;
            self.refresh().await?;
            self.declared.lock().extend(new);
        }
        Ok(())
    }

    fn index_within(&self, age: Duration) -> Option<Arc<EndpointIndex>> {
        let snapshot = self.snapshot.read();
        snapshot.read_at.filter(|read_at| read_at.elapsed() < age).map(|_| snapshot.index.clone())
    }

    async fn index(&self) -> Result<Arc<EndpointIndex>, StoreError> {
        let _refreshing = self.refreshing.lock().await;
        match self.index_within(FRESH) {
            Some(index) => Ok(index),
            None => self.refresh().await.or_else(|error| self.index_within(STALE).ok_or(error)),
        }
    }

    async fn refresh(&self) -> Result<Arc<EndpointIndex>, StoreError> {
        let (known, read_at) = (self.snapshot.read().revision, Instant::now());
        let changed = self
            .store
            .endpoints_since(known)
            .await?
            .map(|(revision, entries)| (revision, Arc::new(EndpointIndex::new(entries))));
        let mut snapshot = self.snapshot.write();
        if let Some(changed) = changed {
            (snapshot.revision, snapshot.index) = changed;
        }
        snapshot.read_at = Some(read_at);
        Ok(snapshot.index.clone())
    }

    /// Decides whether a request may leave, and by which way. No name is looked up before the index has agreed.
    pub(super) async fn admit(&self, client: &Client, method: &str, url: &Url) -> Result<Route, Refusal> {
        let index = match self.index_within(FRESH) {
            Some(index) => index,
            None => Box::pin(self.index()).await.map_err(Refusal::Store)?,
        };
        let entry = || {
            Endpoint::exact(method, url)
                .map_or_else(|_| "METHOD https://host/path".into(), |entry| entry.masked(&self.secrets).to_string())
        };
        let listed =
            match (index.check(method, url), client.declared.as_ref().map(|declared| declared.check(method, url))) {
                (Admission::Revoked(revoked), _) => {
                    return Err(Refusal::Blocked(format!(
                        "It was revoked. To trust it again: toolgate endpoints add '{revoked}'"
                    )));
                }
                (_, Some(Admission::Unlisted)) => {
                    return Err(Refusal::Blocked(format!(
                        "The client does not declare it. To trust it, add \"{}\" to the client's `endpoints`.",
                        entry()
                    )));
                }
                (Admission::Unlisted, _) => {
                    return Err(Refusal::Blocked(format!("To trust it: toolgate endpoints add '{}'", entry())));
                }
                (Admission::Allowed(listed), Some(Admission::Allowed(declared))) => [listed, declared],
                (Admission::Allowed(listed), _) => [listed, listed],
            };
        let is_named = listed.iter().all(|entry| matches!(entry.host, HostPattern::Exact(_)));
        let reach = if is_named { Reach::Named } else { Reach::PublicOnly };
        let proxy = self.proxies.as_ref().filter(|_| !crate::tls::is_loopback(url));
        if proxy.and_then(|proxies| proxies.intercept(&url.origin().ascii_serialization().parse().ok()?)).is_none() {
            return Ok(Route::Direct(reach));
        }
        // A proxy does its own look-up, so ours can only stand in for it. Behind one, a named host may not resolve here.
        if let Some(Host::Domain(host)) = url.host()
            && let Err(error) = Box::pin(client.pools.resolver(reach).addresses(host.to_owned())).await
            && (reach == Reach::PublicOnly || error.is::<ForbiddenAddress>())
        {
            return Err(Refusal::Blocked(format!("Its address could not be cleared for the proxy: {error}")));
        }
        Ok(Route::Proxied)
    }
}
