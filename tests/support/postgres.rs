//! The real PostgreSQL that `.ci/services postgres` starts, with a database for each test.

use tokio_postgres::{Client, NoTls};

/// A new database, and a plain connection to it.
pub(crate) struct Database {
    pub(crate) url: String,
    pub(crate) name: String,
    pub(crate) client: Client,
}

impl Database {
    pub(crate) async fn new() -> Self {
        Self::with("").await
    }

    /// `options` are those of `CREATE DATABASE`.
    pub(crate) async fn with(options: &str) -> Self {
        let server = server();
        let name = format!("test_{:016x}", fastrand::u64(..));
        connect(&server)
            .await
            .batch_execute(&format!("CREATE DATABASE {name} {options}"))
            .await
            .unwrap();
        let url = format!("{}/{name}", server.rsplit_once('/').unwrap().0);
        Self {
            client: connect(&url).await,
            url,
            name,
        }
    }

    /// Drops it, for a server that is not thrown away.
    #[allow(dead_code, reason = "only the benchmark needs it")]
    pub(crate) async fn remove(self) {
        connect(&server())
            .await
            .batch_execute(&format!("DROP DATABASE {} WITH (FORCE)", self.name))
            .await
            .unwrap();
    }

    pub(crate) async fn execute(&self, statements: &str) {
        self.client.batch_execute(statements).await.unwrap();
    }

    pub(crate) async fn count(&self, rows: &str) -> i64 {
        self.client
            .query_typed_one(&format!("SELECT COUNT(*) FROM {rows}"), &[])
            .await
            .unwrap()
            .get(0)
    }

    /// Makes a role with no rights, and gives its name and its URL for this database.
    pub(crate) async fn role(&self, suffix: &str, password: &str) -> (String, String) {
        let role = format!("{}_{suffix}", self.name);
        self.execute(&format!("CREATE ROLE {role} LOGIN PASSWORD '{password}'"))
            .await;
        let url = format!(
            "postgres://{role}:{password}@{}",
            self.url.rsplit_once('@').unwrap().1
        );
        (role, url)
    }
}

fn server() -> String {
    std::env::var("TOOLGATE_TEST_POSTGRES").expect("run this test with .ci/services postgres")
}

pub(crate) async fn connect(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}
