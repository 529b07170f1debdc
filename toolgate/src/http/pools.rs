//! Connection pools. There is one for each way of checking addresses, so that no connection skips its check.

use std::sync::OnceLock;
use std::time::Duration;

use rustls::pki_types::CertificateDer;

use super::HttpError;
use super::address::{Lookup, Reach, Resolver};
use crate::tls;

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy)]
pub(super) enum Route {
    Direct(Reach),
    Proxied,
}

pub(super) struct Pools {
    lookup: Option<Lookup>,
    roots: Vec<CertificateDer<'static>>,
    connect_timeout: Duration,
    named: Pool,
    public_only: Pool,
    proxied: Pool,
}

/// Made on first use, since that reads the system's certificates.
type Pool = OnceLock<Result<reqwest::Client, HttpError>>;

impl Pools {
    pub(super) fn new(
        lookup: Option<Lookup>,
        roots: Vec<CertificateDer<'static>>,
        connect_timeout: Duration,
    ) -> Self {
        Self {
            lookup,
            roots,
            connect_timeout,
            named: Pool::new(),
            public_only: Pool::new(),
            proxied: Pool::new(),
        }
    }

    pub(super) fn resolver(&self, reach: Reach) -> Resolver {
        Resolver {
            lookup: self.lookup.clone(),
            reach,
        }
    }

    pub(super) fn client(&self, route: Route) -> Result<&reqwest::Client, HttpError> {
        let pool = match route {
            Route::Direct(Reach::Named) => &self.named,
            Route::Direct(Reach::PublicOnly) => &self.public_only,
            Route::Proxied => &self.proxied,
        };
        let client = pool.get_or_init(|| {
            let builder = tls::client(&self.roots).connect_timeout(self.connect_timeout);
            let builder = match route {
                Route::Direct(reach) => builder.no_proxy().dns_resolver(self.resolver(reach)),
                Route::Proxied => builder,
            };
            builder
                .build()
                .map_err(|error| HttpError::Invalid(tls::describe(error)))
        });
        client.as_ref().map_err(Clone::clone)
    }
}
