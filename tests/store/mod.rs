//! The stores: one suite for all three, and what only Postgres has.

mod approvers;
mod clock;
mod cluster;
mod commits;
mod conformance;
mod copy;
mod erase;
mod fleet;
mod halts;
mod keys;
mod migration;
mod notices;
mod policies;
mod postgres;
mod prune;
mod relay;
mod restore;
mod sign_ins;
mod tenants;
mod writer;

use toolgate::RunnerBuilder;
use toolgate::journal::{Audit, Checkpoint, Location, SigningKey};
use toolgate::prelude::*;
use toolgate::testing::ScriptedModel;

use crate::support::postgres::Database;
use crate::support::{Effects, agent, lookup, refund};

const POLICY: &str = "default = 'allow'\n[[rule]]\ntools = ['refund']\nwhen = 'args.amount > 100'\nverdict = 'defer'";

/// Runs each of these `async fn(Site)` on every store.
macro_rules! on_every_store {
    ($($check:ident),* $(,)?) => {
        mod memory {$(
            #[tokio::test]
            async fn $check() {
                super::$check(super::Site::memory()).await;
            }
        )*}
        $crate::store::on_stores_with_files!($($check),*);
    };
}

/// The same for checks that write to the database behind toolgate's back.
macro_rules! on_stores_with_files {
    ($($check:ident),* $(,)?) => {
        mod sqlite {$(
            #[tokio::test]
            async fn $check() {
                super::$check(super::Site::sqlite().await).await;
            }
        )*}
        mod postgres {$(
            #[tokio::test]
            #[ignore = "needs Postgres"]
            async fn $check() {
                super::$check(super::Site::postgres().await).await;
            }
        )*}
    };
}
use {on_every_store, on_stores_with_files};

/// An empty store, the key of its runners, and what their tools did.
struct Site {
    store: Store,
    key: SigningKey,
    effects: Effects,
    database: Option<Database>,
    /// It has the database, or for Postgres the high-water marks.
    folder: Option<tempfile::TempDir>,
}

impl Site {
    fn of(store: Store) -> Self {
        let key = SigningKey::generate().unwrap();
        Self {
            store: store.with_signing_key(key.clone()),
            key,
            effects: Effects::default(),
            database: None,
            folder: None,
        }
    }

    fn memory() -> Self {
        Self::of(Store::memory().unwrap())
    }

    async fn sqlite() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::sqlite(folder.path().join("toolgate.db"))
            .await
            .unwrap();
        Self::of(store).keeping(folder)
    }

    fn keeping(self, folder: tempfile::TempDir) -> Self {
        Self {
            folder: Some(folder),
            ..self
        }
    }

    async fn postgres() -> Self {
        let database = Database::new().await;
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(database.url.parse().unwrap()).await.unwrap();
        Self {
            database: Some(database),
            ..Self::of(store.with_marks_in(folder.path()))
        }
        .keeping(folder)
    }

    /// A handle with no key, and with connections of its own where the store has any.
    async fn reopen(&self) -> Store {
        match (self.store.location(), &self.folder) {
            (Location::Memory, _) | (_, None) => self.store.clone(),
            (location, Some(folder)) => Store::open(location.clone())
                .await
                .unwrap()
                .with_marks_in(folder.path()),
        }
    }

    /// A worker like one in another process on the same machine.
    async fn builder(&self) -> RunnerBuilder {
        let builder = Runner::builder()
            .store(self.reopen().await)
            .signing_key(self.key.clone());
        builder
            .policy(POLICY.parse().unwrap())
            .state(self.effects.clone())
    }

    async fn runner(&self) -> Runner {
        self.builder().await.build().await.unwrap()
    }

    async fn runner_with(&self, policy: &str) -> Runner {
        let builder = self.builder().await.policy(policy.parse().unwrap());
        builder.build().await.unwrap()
    }

    async fn audit(&self, checkpoint: Option<&Checkpoint>) -> Audit {
        self.store
            .verify(&self.key.public_key().into(), checkpoint, |_| {})
            .await
            .unwrap()
    }

    /// Does what anyone can who may write to the database.
    async fn write(&self, statements: &str) {
        match (self.store.location(), &self.database) {
            (Location::Sqlite(path), _) => rusqlite::Connection::open(path)
                .unwrap()
                .execute_batch(statements)
                .unwrap(),
            (_, database) => database.as_ref().unwrap().execute(statements).await,
        }
    }
}

/// An agent that looks an order up, and refunds it. More than 100 needs approval.
fn refunder(amount: u32) -> Agent {
    let model = ScriptedModel::new().call("lookup", json!({"order": "A"}));
    agent(
        &model
            .call("refund", json!({"order": "A", "amount": amount}))
            .say("done"),
        tools![lookup, refund],
    )
}

fn refunds(site: &Site) -> usize {
    site.effects
        .all()
        .iter()
        .filter(|effect| effect.starts_with("refund"))
        .count()
}

async fn approve_all(store: &Store) {
    for call in store.pending().await.unwrap() {
        store.answer(call.id, Answer::approve("ann")).await.unwrap();
    }
}
