//! Which store and organisation a command works on.

use toolgate::Store;
use toolgate::journal::{Location, StoreError};

#[derive(Clone, clap::Args)]
pub(crate) struct Place {
    /// A SQLite file or a postgres:// URL [default: .toolgate/toolgate.db]
    // Kept as text and never shown by clap, since a URL may hold a password.
    #[arg(long, global = true, env = "TOOLGATE_STORE", hide_env_values = true)]
    store: Option<String>,
    /// The organisation [default: default]
    #[arg(long, global = true, env = "TOOLGATE_ORG")]
    org: Option<String>,
}

impl Place {
    pub(crate) fn location(&self) -> Result<Location, StoreError> {
        self.store.as_deref().unwrap_or_default().parse()
    }

    /// Opens a store that is there already. A mistyped path must not pass for an empty store.
    pub(crate) async fn open_existing(&self) -> Result<Store, StoreError> {
        Ok(self.scope(Store::open_existing(self.location()?).await?))
    }

    /// Opens the store, and creates it if need be: for commands that make sense before any agent has run.
    pub(crate) async fn open_or_create(&self) -> Result<Store, StoreError> {
        Ok(self.scope(Store::open(self.location()?).await?))
    }

    /// No store is named, and none is at the default place.
    pub(crate) fn is_unused(&self) -> Result<bool, StoreError> {
        let location = self.location()?;
        Ok(location == Location::default()
            && matches!(&location, Location::Sqlite(file) if !file.exists()))
    }

    fn scope(&self, store: Store) -> Store {
        match self.org.as_deref().map(str::trim) {
            None | Some("") => store,
            Some(org) => store.for_org(org),
        }
    }
}
