//! Connecting to Postgres: first starts, rights, TLS, passwords and servers that do not answer.

use futures_util::future::join_all;
use toolgate::journal::{SigningKey, StoreError};
use toolgate::prelude::*;
use toolgate::testing::ScriptedModel;

use super::cluster::Cluster;
use crate::support::agent;
use crate::support::postgres::Database;

async fn open(url: &str) -> Result<Store, StoreError> {
    Store::open(url.parse()?).await
}

async fn refusal(url: &str) -> String {
    let error = open(url).await.unwrap_err();
    format!("{error} {error:?}")
}

#[tokio::test]
async fn a_server_that_never_answers_is_an_error_without_the_password() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!(
        "postgres://app:hunter2hunter2@{}/app?connect_timeout=1",
        silent.local_addr().unwrap()
    );
    let message = refusal(&url).await;
    assert!(
        message.contains("did not answer") && !message.contains("hunter2"),
        "{message}"
    );
    assert!(
        !refusal("host=db password=hunter2")
            .await
            .contains("hunter2")
    );
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn many_first_starts_migrate_once_beside_an_applications_tables() {
    let database = Database::new().await;
    database
        .execute("CREATE TABLE runs (x INT); CREATE TABLE events (x INT)")
        .await;
    assert!(matches!(
        Store::open_existing(database.url.parse().unwrap()).await,
        Err(StoreError::Missing(_))
    ));
    for opened in join_all((0..12).map(|_| open(&database.url))).await {
        opened.unwrap();
    }
    assert_eq!(database.count("toolgate_format").await, 1);
    let others =
        "pg_class WHERE relnamespace = 'public'::regnamespace AND relname NOT LIKE 'toolgate\\_%'";
    assert_eq!(database.count(others).await, 2);

    database
        .execute("CREATE SCHEMA agents; UPDATE toolgate_format SET version = 99")
        .await;
    assert!(matches!(
        open(&database.url).await,
        Err(StoreError::Newer { found: 99 })
    ));
    open(&format!(
        "{}?options=-c%20search_path%3Dagents",
        database.url
    ))
    .await
    .unwrap();
    assert_eq!(database.count("agents.toolgate_format").await, 1);
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_store_of_version_1_is_upgraded_to_the_columns_that_sqlite_has() {
    let database = Database::new().await;
    database
        .execute(include_str!(
            "../../toolgate/src/journal/store/postgres/migrations/1.sql"
        ))
        .await;
    database
        .execute("UPDATE toolgate_format SET version = 1")
        .await;
    open(&database.url).await.unwrap();

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("toolgate.db");
    Store::sqlite(&file).await.unwrap();
    let sqlite = rusqlite::Connection::open(file).unwrap();
    let select = "SELECT t.name || '.' || c.name FROM sqlite_schema t, pragma_table_info(t.name) c WHERE t.type = 'table'";
    let columns: Vec<String> = sqlite
        .prepare(select)
        .unwrap()
        .query_map([], |row| row.get(0))
        .unwrap()
        .map(Result::unwrap)
        .collect();

    let all = "information_schema.columns WHERE table_schema = 'public'";
    assert_eq!(database.count(all).await, columns.len() as i64);
    for column in columns {
        let found = database
            .count(&format!(
                "{all} AND table_name || '.' || column_name = '{column}'"
            ))
            .await;
        assert_eq!(found, 1, "{column}");
    }
}

/// Read the settings.
#[function_tool(side_effects = [])]
fn settings() -> &'static str {
    "the password is hunter2hunter2"
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn refusals_name_their_fix_and_the_password_stays_out() {
    let database = Database::new().await;
    let (role, url) = database.role("app", "hunter2hunter2").await;
    database
        .execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
        .await;
    let latin =
        Database::with("TEMPLATE template0 ENCODING 'LATIN1' LOCALE_PROVIDER libc LOCALE 'C'")
            .await;
    for (url, fix) in [
        (
            url.replace("hunter2hunter2", "hunter2"),
            "user and password",
        ),
        (format!("{url}_typo"), "create the database"),
        (format!("{url}?sslmode=require"), "certificate"),
        (url.clone(), "CREATE on the schema"),
        (latin.url, "UTF8"),
    ] {
        let message = refusal(&url).await;
        assert!(
            message.contains(fix) && !message.contains("hunter2"),
            "{message}"
        );
    }

    database
        .execute(&format!("GRANT CREATE ON SCHEMA public TO {role}"))
        .await;
    let builder = Runner::builder()
        .store(open(&url).await.unwrap())
        .signing_key(SigningKey::generate().unwrap());
    let runner = builder.build().await.unwrap();
    let model = ScriptedModel::new().call("settings", json!({})).say("ok");
    drop(
        runner
            .run(&agent(&model, tools![settings]), "go")
            .await
            .unwrap(),
    );
    assert_eq!(
        database
            .count("toolgate_events WHERE body LIKE '%the password is%'")
            .await,
        1
    );
    assert_eq!(
        database
            .count("toolgate_events WHERE body LIKE '%hunter2%'")
            .await,
        0
    );
    assert!(!format!("{runner:?} {:?}", runner.store().location()).contains("hunter2"));
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn tls_checks_the_certificate_and_its_name() {
    let issued = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let certificate = issued.cert.pem();
    let key = issued.signing_key.serialize_pem();
    let only_tls = ("pg_hba.conf", "hostssl all all 127.0.0.1/32 trust");
    let cluster = Cluster::start(
        &[("server.crt", &certificate), ("server.key", &key), only_tls],
        "ssl = on",
    );
    let root = format!(
        "sslrootcert={}",
        cluster.folder.path().join("data/server.crt").display()
    );
    let by_address = cluster.url();
    let by_name = cluster.url().replace("127.0.0.1", "localhost");

    for mode in ["prefer", "require", "verify-full"] {
        open(&format!("{by_name}?sslmode={mode}&{root}"))
            .await
            .unwrap();
        assert!(
            refusal(&format!("{by_name}?sslmode={mode}"))
                .await
                .contains("sslrootcert=")
        );
        assert!(
            refusal(&format!("{by_address}?sslmode={mode}&{root}"))
                .await
                .contains("not valid for name")
        );
    }
    assert!(
        refusal(&format!("{by_name}?sslmode=disable"))
            .await
            .contains("pg_hba.conf")
    );
}
