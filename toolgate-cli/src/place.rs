//! Which store, organisation and tenant a command works on.

use toolgate::Store;
use toolgate::journal::{Location, StoreError};
use toolgate::record::KnownBy;

#[derive(Clone, clap::Args)]
pub(crate) struct Place {
    /// A SQLite file or a postgres:// URL [default: .toolgate/toolgate.db]
    // Kept as text and never shown by clap, since a URL may hold a password.
    #[arg(long, global = true, env = "TOOLGATE_STORE", hide_env_values = true)]
    store: Option<String>,
    /// The organisation [default: default]
    #[arg(long, global = true, env = "TOOLGATE_ORG")]
    org: Option<String>,
    /// Keep to one tenant's runs, approvals and tokens
    #[arg(long, global = true, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    tenant: Option<String>,
}

impl Place {
    pub(crate) fn location(&self) -> Result<Location, StoreError> {
        self.store.as_deref().unwrap_or_default().parse()
    }

    /// Opens a store that is there already. A mistyped path must not pass for an empty store.
    pub(crate) async fn open_existing(&self) -> Result<Store, StoreError> {
        Ok(self.scope(Store::open_existing(self.location()?).await?))
    }

    /// The same for a command that only looks. It leaves a store of an earlier release as that release wrote it.
    pub(crate) async fn open_to_read(&self) -> Result<Store, StoreError> {
        Ok(self.scope(Store::open_to_read(self.location()?).await?))
    }

    /// Opens the store, and creates it if need be: for commands that make sense before any agent has run.
    pub(crate) async fn open_or_create(&self) -> Result<Store, StoreError> {
        Ok(self.scope(Store::open(self.location()?).await?))
    }

    pub(crate) fn has_tenant(&self) -> bool {
        self.tenant.is_some()
    }

    /// The same place, where the default store is the one beside this policy file.
    pub(crate) fn beside(&self, policy: Option<&std::path::Path>) -> Self {
        let folder = policy.and_then(std::path::Path::parent);
        let beside =
            folder.map(|folder| folder.join(".toolgate/toolgate.db").display().to_string());
        let named = self.store.clone().filter(|store| !store.trim().is_empty());
        Self {
            store: named.or(beside),
            ..self.clone()
        }
    }

    /// The same place for all tenants, as a guard needs it, and the tenant that was named.
    pub(crate) fn split_tenant(&self) -> (Self, Option<String>) {
        let mut whole = self.clone();
        let tenant = whole.tenant.take();
        (whole, tenant)
    }

    /// The options that name this place, for another command line.
    pub(crate) fn options(&self) -> [(&'static str, Option<&String>); 3] {
        [
            ("--store", self.store.as_ref()),
            ("--org", self.org.as_ref()),
            ("--tenant", self.tenant.as_ref()),
        ]
    }

    /// No store is named, and none is at the default place.
    pub(crate) fn is_unused(&self) -> Result<bool, StoreError> {
        let location = self.location()?;
        Ok(location == Location::default()
            && matches!(&location, Location::Sqlite(file) if !file.exists()))
    }

    fn scope(&self, store: Store) -> Store {
        let store = match self.org.as_deref().map(str::trim) {
            None | Some("") => store,
            Some(org) => store.for_org(org),
        };
        let store = match &self.tenant {
            Some(tenant) => store.for_tenant(tenant),
            None => store,
        };
        let user = whoami::username().unwrap_or_else(|_| "the command".into());
        store.acting_as(user, KnownBy::TypedName)
    }
}
