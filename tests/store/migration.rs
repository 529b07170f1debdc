//! A store of format version 1 opens whole, on SQLite and on Postgres.

use rusqlite::types::ValueRef;
use toolgate::journal::{Role, Token};
use toolgate::prelude::*;

use crate::formats::{folder, runner_on};
use crate::support::Effects;
use crate::support::postgres::Database;

const POSTGRES_TABLES: &str =
    include_str!("../../toolgate/src/journal/store/postgres/migrations/1.sql");

/// What the command of that version would have added, with an approval that no worker has taken up.
fn settings() -> String {
    let active = Token::digest("active");
    let checks = Token::digest("checks");
    let revoked = Token::digest("revoked");
    format!(
        r#"INSERT INTO toolgate_tokens VALUES ('default', 'ann', 'approver', '{active}', 1000, NULL),
                                              ('default', 'shop', 'check', '{checks}', 1000, NULL),
                                              ('default', 'bob', 'admin', '{revoked}', 1000, 2000);
           INSERT INTO toolgate_endpoints VALUES ('default', 'GET https://a.example/x', 1000, NULL, 1),
                                                 ('default', 'GET https://b.example/x', 1000, 2000, 2);
           INSERT INTO toolgate_pins VALUES ('default', 'files', 'read', '{{"v":1}}', 1000, 'ann', '{{"v":2}}', 2000);
           INSERT INTO toolgate_tallies VALUES ('default', 'verdict', 1, 'DENY', 7, '{}');
           UPDATE toolgate_approvals SET answer = '{{"choice":"approved","by":"eve","note":null,"at":"2020-01-01T00:00:00Z"}}'"#,
        RunId::from_key("finished")
    )
}

async fn check(store: Store) {
    let effects = Effects::default();
    let (runner, agent) = runner_on(store, &effects).await;
    let store = runner.store();
    assert_eq!(store.token(Token::digest("active")).await.unwrap(), None);
    assert_eq!(
        store
            .token(Token::digest("checks"))
            .await
            .unwrap()
            .unwrap()
            .role,
        Role::Check
    );
    assert_eq!(store.unadopted_tokens().await.unwrap()[0].name, "ann");
    store.adopt_token("ann").await.unwrap();
    assert_eq!(store.unadopted_tokens().await.unwrap(), []);
    let token = store.token(Token::digest("active")).await.unwrap().unwrap();
    assert_eq!(
        (&*token.name, token.role, token.created_at.millis()),
        ("ann", Role::Approver, 1000)
    );
    assert_eq!(store.token(Token::digest("revoked")).await.unwrap(), None);
    let endpoints = store.endpoints().await.unwrap();
    let revoked: Vec<_> = endpoints
        .iter()
        .map(|entry| entry.revoked_at.is_some())
        .collect();
    assert_eq!(revoked, [false, true]);
    let changed = store.changed_tools().await.unwrap().remove(0);
    assert_eq!(
        json!([changed.old, changed.new]),
        json!([{"v": 1}, {"v": 2}])
    );
    assert_eq!(store.tools().await.unwrap()[0].name, "pay");
    assert_eq!(
        store
            .activity(Default::default())
            .await
            .unwrap()
            .verdicts()
            .of(Verdict::Deny),
        7
    );

    let resume = || runner.resume(&agent, RunId::from_key("paused"));
    let asked_again = resume().await.unwrap().paused().unwrap();
    assert!(effects.all().is_empty());
    runner
        .approve(asked_again.pending()[0].id, "ann")
        .await
        .unwrap();
    assert_eq!(
        resume().await.unwrap().finished().unwrap().output(),
        "Paid 500."
    );
    let audit = store
        .verify(runner.trusted_keys(), None, |_| {})
        .await
        .unwrap();
    assert!(audit.is_intact() && audit.runs == 2, "{audit:?}");
}

#[tokio::test]
async fn on_sqlite_its_settings_move_into_the_log_and_an_unsigned_answer_is_asked_for_again() {
    let copy = tempfile::tempdir().unwrap();
    let file = copy.path().join("toolgate.db");
    std::fs::copy(folder(1).join("toolgate.db"), &file).unwrap();
    rusqlite::Connection::open(&file)
        .unwrap()
        .execute_batch(&settings())
        .unwrap();
    check(Store::sqlite(file).await.unwrap()).await;
}

/// The rows of the released SQLite file, as statements for Postgres.
fn released_rows() -> String {
    let copy = tempfile::tempdir().unwrap();
    std::fs::copy(folder(1).join("toolgate.db"), copy.path().join("v1.db")).unwrap();
    let source = rusqlite::Connection::open(copy.path().join("v1.db")).unwrap();
    let literal = |value: ValueRef<'_>| match value {
        ValueRef::Integer(number) => number.to_string(),
        ValueRef::Text(text) => format!("'{}'", str::from_utf8(text).unwrap().replace('\'', "''")),
        ValueRef::Blob(bytes) => format!(
            "'\\x{}'",
            bytes
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect::<String>()
        ),
        ValueRef::Null | ValueRef::Real(_) => "NULL".into(),
    };
    let mut statements = String::from("UPDATE toolgate_format SET version = 1;");
    for table in [
        "toolgate_runs",
        "toolgate_events",
        "toolgate_approvals",
        "toolgate_tools",
    ] {
        let mut select = source.prepare(&format!("SELECT * FROM {table}")).unwrap();
        let columns = select.column_count();
        let mut rows = select.query([]).unwrap();
        while let Some(row) = rows.next().unwrap() {
            let values: Vec<_> = (0..columns)
                .map(|column| literal(row.get_ref(column).unwrap()))
                .collect();
            statements += &format!("INSERT INTO {table} VALUES ({});", values.join(", "));
        }
    }
    statements
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn on_postgres_the_same_happens_in_one_transaction() {
    let database = Database::new().await;
    database
        .execute(&format!(
            "{POSTGRES_TABLES}; {}; {}",
            released_rows(),
            settings()
        ))
        .await;
    let open = || Store::open(database.url.parse().unwrap());

    // The last table that the migration makes is in its way.
    database
        .execute("CREATE TABLE toolgate_upgraded (org TEXT)")
        .await;
    assert!(open().await.is_err());
    assert_eq!(database.count("toolgate_format WHERE version = 1").await, 1);
    assert_eq!(
        database
            .count("pg_tables WHERE tablename = 'toolgate_policies'")
            .await,
        0
    );

    database.execute("DROP TABLE toolgate_upgraded").await;
    let marks = tempfile::tempdir().unwrap();
    check(open().await.unwrap().with_marks_in(marks.path())).await;
}
