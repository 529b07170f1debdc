//! Connecting to Postgres: first starts, rights, TLS, passwords and servers that do not answer.

use futures_util::future::join_all;
use toolgate::journal::{SigningKey, StoreError};
use toolgate::prelude::*;
use toolgate::testing::ScriptedModel;

use super::cluster::{Cluster, PgBouncer};
use crate::support::agent;
use crate::support::postgres::{Database, connect};

async fn open(url: &str) -> Result<Store, StoreError> {
    Ok(Store::open(url.parse()?).await?.with_marks_in("memory"))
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
    let looked = Store::open_to_read(database.url.parse().unwrap()).await;
    assert!(looked.unwrap_err().to_string().contains("toolgate doctor"));
    assert_eq!(database.count("toolgate_format WHERE version = 1").await, 1);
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

/// Certificates from the real `openssl`, whose defaults are what servers have.
struct Certificates(tempfile::TempDir);

impl Certificates {
    const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn openssl(&self, line: &str) {
        let mut command = std::process::Command::new("openssl");
        command.args(line.split(' ')).current_dir(&self.0);
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }

    /// As the manual of Postgres makes one: marked as a CA's, with only a common name.
    fn self_signed(&self, file: &str, name: &str) {
        let key = Self::NEW_KEY;
        self.openssl(&format!(
            "req -x509 {key} -days 2 -subj /CN={name} -keyout {file}.key -out {file}.crt"
        ));
    }

    /// `signing` are the options of `openssl x509` that say who signs it.
    fn signed(&self, file: &str, name: &str, signing: &str) {
        let key = Self::NEW_KEY;
        self.openssl(&format!(
            "req {key} -subj /CN={name} -addext subjectAltName=DNS:{name} -keyout {file}.key -out {file}.csr"
        ));
        self.openssl(&format!(
            "x509 -req -in {file}.csr -out {file}.crt {signing}"
        ));
    }

    fn path(&self, file: &str) -> String {
        self.0.path().join(file).display().to_string()
    }

    fn text(&self, file: &str) -> String {
        std::fs::read_to_string(self.path(file)).unwrap()
    }

    /// A server that has `FILE.crt`, and takes only TLS.
    fn server(&self, file: &str) -> Cluster {
        let files = [
            ("server.crt", &*self.text(&format!("{file}.crt"))),
            ("server.key", &*self.text(&format!("{file}.key"))),
            ("pg_hba.conf", "hostssl all all 127.0.0.1/32 trust"),
        ];
        Cluster::start(&files, "ssl = on")
    }
}

async fn assert_refused(url: &str, words: &str) {
    let message = refusal(url).await;
    assert!(message.contains(words), "{url}: {message}");
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn tls_checks_the_certificate_and_its_name() {
    let certificates = Certificates::new();
    certificates.self_signed("ca", "authority");
    certificates.signed(
        "db",
        "localhost",
        "-CA ca.crt -CAkey ca.key -copy_extensions copy",
    );
    let cluster = certificates.server("db");
    let root = format!("sslrootcert={}", certificates.path("ca.crt"));
    let by_address = cluster.url();
    let by_name = cluster.url().replace("127.0.0.1", "localhost");

    for mode in ["prefer", "require", "verify-ca", "verify-full"] {
        open(&format!("{by_name}?sslmode={mode}&{root}"))
            .await
            .unwrap();
        assert_refused(&format!("{by_name}?sslmode={mode}"), "sslrootcert=").await;
        assert_refused(
            &format!("{by_address}?sslmode={mode}&{root}"),
            "not valid for name",
        )
        .await;
    }
    assert_refused(&format!("{by_name}?sslmode=disable"), "pg_hba.conf").await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_self_signed_certificate_that_sslrootcert_names_is_taken_as_psql_takes_it() {
    let certificates = Certificates::new();
    certificates.self_signed("manual", "localhost");
    certificates.signed("version1", "localhost", "-signkey version1.key");
    certificates.signed(
        "named",
        "localhost",
        "-signkey named.key -copy_extensions copy",
    );
    certificates.self_signed("another", "localhost");
    let another = format!("sslrootcert={}", certificates.path("another.crt"));

    for file in ["manual", "version1", "named"] {
        let cluster = certificates.server(file);
        let root = format!("sslrootcert={}", certificates.path(&format!("{file}.crt")));
        let by_address = cluster.url();
        let by_name = cluster.url().replace("127.0.0.1", "localhost");
        for (url, is_taken) in [
            (format!("{by_name}?sslmode=verify-full&{root}"), true),
            (format!("{by_address}?sslmode=verify-ca&{root}"), true),
            (format!("{by_address}?sslmode=require&{root}"), true),
            (format!("{by_address}?{root}"), true),
            (format!("{by_address}?sslmode=verify-full&{root}"), false),
            (format!("{by_name}?sslmode=require&{another}"), false),
        ] {
            let opened = open(&url).await;
            assert_eq!(opened.is_ok(), is_taken, "{url}: {opened:?}");
            assert_eq!(Cluster::psql_connects(&url), is_taken, "psql {url}");
        }
    }
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_named_certificate_that_has_expired_is_refused() {
    let certificates = Certificates::new();
    let key = rcgen::KeyPair::generate().unwrap();
    let mut fields = rcgen::CertificateParams::new(["localhost".into()]).unwrap();
    fields.not_after = rcgen::date_time_ymd(2020, 1, 1);
    let certificate = fields.self_signed(&key).unwrap();
    std::fs::write(certificates.path("old.crt"), certificate.pem()).unwrap();
    std::fs::write(certificates.path("old.key"), key.serialize_pem()).unwrap();
    let cluster = certificates.server("old");
    let url = format!(
        "{}?sslrootcert={}",
        cluster.url(),
        certificates.path("old.crt")
    );
    assert_refused(&url, "Expired").await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_client_certificate_logs_in() {
    let certificates = Certificates::new();
    certificates.self_signed("db", "localhost");
    certificates.signed("client", "toolgate", "-CA db.crt -CAkey db.key");
    let files = [
        ("server.crt", &*certificates.text("db.crt")),
        ("server.key", &*certificates.text("db.key")),
        ("pg_hba.conf", "hostssl all all 127.0.0.1/32 cert"),
    ];
    let cluster = Cluster::start(&files, "ssl = on\nssl_ca_file = 'server.crt'");
    let url = format!(
        "{}?sslrootcert={}",
        cluster.url(),
        certificates.path("db.crt")
    );
    assert_refused(&url, "client certificate").await;

    let certificate = certificates.path("client.crt");
    let key = certificates.path("client.key");
    open(&format!("{url}&sslcert={certificate}&sslkey={key}"))
        .await
        .unwrap();
    assert_refused(
        &format!("{url}&sslcert={certificate}&sslkey={certificate}"),
        "no unencrypted private key",
    )
    .await;
}

async fn run_once(store: Store) {
    let builder = Runner::builder().signing_key("01".repeat(32).parse().unwrap());
    let runner = builder.store(store).build().await.unwrap();
    let model = ScriptedModel::new().call("settings", json!({})).say("ok");
    let run = runner.run(&agent(&model, tools![settings]), "go").await;
    run.unwrap().finished().unwrap();
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn behind_pgbouncer_each_transaction_has_our_settings_and_leaves_nothing() {
    let cluster = Cluster::start(&[], "synchronous_commit = off");
    // With one session at the server, whatever a client leaves in it is there for the next.
    let pooler = PgBouncer::start(&cluster, "default_pool_size = 1");
    let neighbour = connect(&pooler.url()).await;
    let names: String = (0..2000)
        .map(|number| format!("PREPARE s{number} AS SELECT 1;"))
        .collect();
    neighbour
        .batch_execute(&format!("CREATE SCHEMA agents; {names}"))
        .await
        .unwrap();
    let session = async || -> String {
        let question = "
            SELECT concat(string_agg(name || '=' || setting, ' '), ' ', (SELECT COUNT(*) FROM pg_prepared_statements))
            FROM pg_settings WHERE name <> 'application_name' AND name NOT LIKE 'plpgsql.%'";
        neighbour
            .query_typed_one(question, &[])
            .await
            .unwrap()
            .get(0)
    };
    let before = session().await;

    let url = format!("{}?options=-c%20search_path%3Dagents", pooler.url());
    let store = open(&url).await.unwrap();
    let watch = "
        CREATE TABLE seen (settings TEXT);
        CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO public.seen
            VALUES (current_setting('synchronous_commit') || ' ' || current_setting('statement_timeout'));
            RETURN NULL;
        END $$;
        CREATE TRIGGER see AFTER INSERT ON agents.toolgate_events EXECUTE FUNCTION see()";
    neighbour.batch_execute(watch).await.unwrap();
    let second = open(&url).await.unwrap();
    tokio::join!(run_once(store), run_once(second));

    assert_eq!(session().await, before);
    let seen = neighbour
        .query_typed_one("SELECT DISTINCT settings FROM seen", &[])
        .await;
    assert_eq!(seen.unwrap().get::<_, &str>(0), "on 10s");
    assert_refused(
        &format!("{}?options=-c%20work_mem%3D8MB", pooler.url()),
        "ALTER ROLE",
    )
    .await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_direct_connection_is_set_up_once_and_keeps_its_statements() {
    let certificates = Certificates::new();
    certificates.self_signed("db", "localhost");
    let files = [
        ("server.crt", &*certificates.text("db.crt")),
        ("server.key", &*certificates.text("db.key")),
    ];
    let cluster = Cluster::start(&files, "ssl = on\nlog_statement = 'all'");
    for query in [
        "sslmode=disable".into(),
        format!("sslrootcert={}", certificates.path("db.crt")),
    ] {
        run_once(open(&format!("{}?{query}", cluster.url())).await.unwrap()).await;
    }
    let log = std::fs::read_to_string(cluster.folder.path().join("log")).unwrap();
    assert!(
        log.contains("execute s") && log.contains("'10s', false)"),
        "{log}"
    );
    assert!(
        !log.contains("PREPARE") && !log.contains("'10s', true)"),
        "{log}"
    );
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_database_that_has_turned_read_only_is_not_writable() {
    let database = Database::new().await;
    let store = open(&database.url).await.unwrap();
    store.check_writable().await.unwrap();
    assert_eq!(database.count("toolgate_format").await, 1);

    let name = &database.name;
    database
        .execute(&format!(
            "ALTER DATABASE {name} SET default_transaction_read_only = on"
        ))
        .await;
    let store = open(&database.url).await.unwrap();
    let message = store.check_writable().await.unwrap_err().to_string();
    assert!(message.contains("disk is full"), "{message}");
}
