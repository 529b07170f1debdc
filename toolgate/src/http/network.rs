//! What all of a runner's clients share: the live endpoint index, connection pools and known secrets.

use std::any::TypeId;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use hyper_util::client::proxy::matcher::Matcher;
use parking_lot::{Mutex, RwLock};
use url::{Host, Url};

use super::address::{ForbiddenAddress, Lookup, Reach};
use super::index::IndexCache;
use super::limits::look_up;
use super::pools::{CONNECT_TIMEOUT, Pools, Route};
use super::{Admission, Client, ClientConfig, EndpointIndex, TrustedHttp};
use crate::ConfigError;
use crate::journal::{Store, StoreError};
use crate::record::{Endpoint, Secrets};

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
    /// The endpoints that this process has put into the index already.
    declared: Mutex<HashSet<Endpoint>>,
    /// The endpoints that this process's clients and tools declare, whoever keeps the index.
    claimed: RwLock<Claimed>,
    index: IndexCache,
}

#[derive(Default)]
struct Claimed {
    endpoints: HashSet<Endpoint>,
    index: EndpointIndex,
}

/// Why a request may not leave.
pub(super) enum Refusal {
    Blocked(String),
    Store(StoreError),
}

impl Network {
    pub(crate) fn new(store: Store, options: NetworkOptions) -> Arc<Self> {
        let NetworkOptions {
            managed,
            proxies_from_env,
            lookup,
            canned,
            configs,
        } = options;
        let is_set =
            |name: &str| crate::env(name).is_some() || crate::env(&name.to_lowercase()).is_some();
        let has_proxy = proxies_from_env
            && ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY"]
                .into_iter()
                .any(is_set);
        Arc::new(Self {
            index: IndexCache::new(store.clone()),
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
            claimed: RwLock::default(),
        })
    }

    /// The client that `C` names, made on first use.
    pub(crate) fn client<C: TrustedHttp>(&self) -> Result<Arc<Client>, ConfigError> {
        let id = TypeId::of::<C>();
        if let Some(client) = self.clients.read().get(&id) {
            return Ok(client.clone());
        }
        let config = self.configs.get(&id).cloned().unwrap_or_else(C::config);
        let client = self.client_from(std::any::type_name::<C>(), config)?;
        // If another thread made one meanwhile, all use that one.
        Ok(self.clients.write().entry(id).or_insert(client).clone())
    }

    pub(crate) fn client_from(
        &self,
        name: &str,
        config: ClientConfig,
    ) -> Result<Arc<Client>, ConfigError> {
        Client::new(config, self)
            .map(Arc::new)
            .map_err(|problem| ConfigError::new(format!("HTTP client `{name}`: {problem}")))
    }

    /// Adds the clients' endpoints to the index, unless an operator keeps it.
    pub(crate) async fn declare(&self, clients: &[Arc<Client>]) -> Result<(), StoreError> {
        let endpoints = clients
            .iter()
            .flat_map(|client| client.endpoints.iter().cloned());
        self.declare_endpoints(&endpoints.collect::<Vec<_>>()).await
    }

    pub(crate) async fn declare_endpoints(&self, endpoints: &[Endpoint]) -> Result<(), StoreError> {
        self.claim(endpoints);
        if self.managed {
            return Ok(());
        }
        let new: Vec<_> = endpoints
            .iter()
            .filter(|endpoint| !self.declared.lock().contains(*endpoint))
            .cloned()
            .collect();
        if !new.is_empty() {
            self.store.declare_endpoints(&new).await?;
            self.index.refresh().await?;
            self.declared.lock().extend(new);
        }
        Ok(())
    }

    fn claim(&self, endpoints: &[Endpoint]) {
        for endpoint in endpoints {
            if self.claimed.read().endpoints.contains(endpoint) {
                continue;
            }
            let mut claimed = self.claimed.write();
            claimed.endpoints.insert(endpoint.clone());
            claimed.index.add(endpoint.clone());
        }
    }

    /// Decides whether a request may leave, and by which way. No name is looked up before the index has agreed.
    ///
    /// `of_tool` are the endpoints that the calling tool lists itself.
    pub(super) async fn admit(
        &self,
        client: &Client,
        of_tool: Option<&EndpointIndex>,
        method: &str,
        url: &Url,
    ) -> Result<Route, Refusal> {
        let index = self.index.current().await.map_err(Refusal::Store)?;
        let listed = look_up(&index.all, method, url);
        let declared = match &client.declared {
            Some(declared) => Some(look_up(declared, method, url)),
            None if of_tool.is_some() || !listed.is_allowed() => None,
            // A client that declares nothing must not reach the services of those that do, internal ones among them.
            None if look_up(&self.claimed.read().index, method, url).is_allowed() => {
                Some(Admission::Unlisted)
            }
            None => Some(look_up(&index.added, method, url)),
        };
        let entries = match (listed, declared) {
            (Admission::Revoked(revoked), _) => {
                let fix = format!(
                    "It was revoked. To trust it again: toolgate endpoints add '{revoked}'"
                );
                return Err(Refusal::Blocked(fix));
            }
            (_, Some(Admission::Unlisted)) => {
                let entry = self.suggested_entry(method, url);
                let fix = format!(
                    "The client does not declare it. To trust it, add \"{entry}\" to the client's `endpoints`."
                );
                return Err(Refusal::Blocked(fix));
            }
            (Admission::Unlisted, _) => {
                let entry = self.suggested_entry(method, url);
                return Err(Refusal::Blocked(format!(
                    "To trust it: toolgate endpoints add '{entry}'"
                )));
            }
            (Admission::Allowed(listed), Some(Admission::Allowed(declared))) => [listed, declared],
            (Admission::Allowed(listed), _) => [listed, listed],
        };
        // A private address needs both the index and the client to name the host.
        let is_named = !entries.iter().any(|entry| entry.has_wildcard_host());
        let reach = if is_named {
            Reach::Named
        } else {
            Reach::PublicOnly
        };
        if !self.is_proxied(url) {
            return Ok(Route::Direct(reach));
        }
        // A proxy does its own look-up, so ours can only stand in for it. Behind one, a named host may not resolve
        // here, and that alone does not block it.
        if let Some(Host::Domain(host)) = url.host()
            && let Err(error) =
                Box::pin(client.pools.resolver(reach).addresses(host.to_owned())).await
            && (reach == Reach::PublicOnly || error.is::<ForbiddenAddress>())
        {
            return Err(Refusal::Blocked(format!(
                "Its address could not be cleared for the proxy: {error}"
            )));
        }
        Ok(Route::Proxied)
    }

    /// The entry that would allow a request, for a message.
    pub(super) fn suggested_entry(&self, method: &str, url: &Url) -> String {
        if method == "CONNECT" {
            return format!("{}/{{*rest}}", url.origin().ascii_serialization());
        }
        match Endpoint::exact(method, url) {
            Ok(entry) => entry.masked(&self.secrets).to_string(),
            Err(_) => "METHOD https://host/path".into(),
        }
    }

    fn is_proxied(&self, url: &Url) -> bool {
        let Some(proxies) = &self.proxies else {
            return false;
        };
        if crate::tls::is_loopback(url) {
            return false;
        }
        let origin = url.origin().ascii_serialization().parse();
        origin.is_ok_and(|origin| proxies.intercept(&origin).is_some())
    }
}
