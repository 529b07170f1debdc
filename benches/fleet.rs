//! Gated calls a second on SQLite and Postgres, and the journal's row rate beside that of plain inserts.
//!
//! Each call has a side effect, so it waits for a synced commit. `TOOLGATE_TEST_POSTGRES` names a server on which the
//! benchmark may create a database; without it, only SQLite is measured.

#[allow(dead_code)]
#[path = "../tests/support/postgres.rs"]
mod postgres;
#[allow(dead_code)]
mod workload;

use std::time::Instant;

use toolgate::journal::SigningKey;
use toolgate::prelude::*;

use self::postgres::Database;

const CALLS_PER_RUN: usize = 20;
const ROUNDS: usize = 3;
/// How many runs go at once, and how many follow each other in each of those lanes.
const LOADS: [(usize, usize); 3] = [(1, 25), (64, 8), (1000, 1)];

/// One load on one store.
struct Sample {
    calls: f64,
    commits: f64,
    seconds: f64,
}

async fn sample(store: Store, (lanes, runs): (usize, usize)) -> Sample {
    let builder = workload::runner(None)
        .await
        .store(store.clone())
        .signing_key(SigningKey::generate().unwrap());
    let (runner, agent) = (
        builder.build().await.unwrap(),
        workload::agent("write", CALLS_PER_RUN, 20, 0),
    );
    workload::run(&runner, &agent, 1, 1).await;
    let (started, syncs) = (Instant::now(), store.syncs());
    workload::run(&runner, &agent, lanes, runs).await;
    Sample {
        calls: (lanes * runs * CALLS_PER_RUN) as f64,
        commits: (store.syncs() - syncs) as f64,
        seconds: started.elapsed().as_secs_f64(),
    }
}

/// Rows a second for the journal's own rows, inserted into a table like its own by one statement for each commit.
async fn plain_inserts(database: &Database, batch: usize) -> f64 {
    database
        .execute(
            "DROP TABLE IF EXISTS plain; CREATE TABLE plain (LIKE toolgate_events INCLUDING ALL)",
        )
        .await;
    let stored = database
        .client
        .query("SELECT run, seq, hash, body FROM toolgate_events", &[])
        .await
        .unwrap();
    let insert =
        "INSERT INTO plain SELECT * FROM unnest($1::int8[], $2::int8[], $3::bytea[], $4::text[])";
    let (insert, started) = (
        database.client.prepare(insert).await.unwrap(),
        Instant::now(),
    );
    for rows in stored.chunks(batch) {
        let [runs, positions] =
            [0, 1].map(|column| rows.iter().map(|row| row.get(column)).collect::<Vec<i64>>());
        let hashes: Vec<&[u8]> = rows.iter().map(|row| row.get(2)).collect();
        let bodies: Vec<&str> = rows.iter().map(|row| row.get(3)).collect();
        database
            .client
            .execute(&insert, &[&runs, &positions, &hashes, &bodies])
            .await
            .unwrap();
    }
    stored.len() as f64 / started.elapsed().as_secs_f64()
}

/// The median of each figure.
async fn medians<const N: usize>(round: impl AsyncFn() -> [f64; N]) -> [f64; N] {
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        rounds.push(round().await);
    }
    std::array::from_fn(|figure| {
        rounds.sort_by(|one, other| one[figure].total_cmp(&other[figure]));
        rounds[ROUNDS / 2][figure]
    })
}

async fn on_sqlite(load: (usize, usize)) -> [f64; 2] {
    let folder = tempfile::tempdir().unwrap();
    let Sample {
        calls,
        commits,
        seconds,
    } = sample(
        Store::sqlite(folder.path().join("toolgate.db"))
            .await
            .unwrap(),
        load,
    )
    .await;
    [calls / seconds, calls / commits]
}

async fn on_postgres(load: (usize, usize)) -> [f64; 5] {
    let database = Database::new().await;
    let Sample {
        calls,
        commits,
        seconds,
    } = sample(
        Store::open(database.url.parse().unwrap()).await.unwrap(),
        load,
    )
    .await;
    // The run that warmed the worker up is left out.
    let rows = database.count("toolgate_events WHERE run > 1").await as f64;
    let alike = plain_inserts(&database, (rows / commits).ceil() as usize).await;
    let bulk = plain_inserts(&database, 1000).await;
    database.remove().await;
    [
        calls / seconds,
        calls / commits,
        rows / seconds,
        rows / seconds / alike,
        rows / seconds / bulk,
    ]
}

#[tokio::main]
async fn main() {
    println!(
        "store     runs  calls/s  calls/commit   rows/s  of plain inserts: same batches  1,000 a batch"
    );
    for load in LOADS {
        let [rate, shared] = medians(async || on_sqlite(load).await).await;
        println!("SQLite    {:4}  {rate:7.0}  {shared:12.1}", load.0);
    }
    if std::env::var_os("TOOLGATE_TEST_POSTGRES").is_none() {
        return println!(
            "Set TOOLGATE_TEST_POSTGRES to a postgres:// URL to measure Postgres too."
        );
    }
    for load in LOADS {
        let [rate, shared, rows, alike, bulk] = medians(async || on_postgres(load).await).await;
        println!(
            "Postgres  {:4}  {rate:7.0}  {shared:12.1}  {rows:7.0}  {alike:30.2}  {bulk:13.2}",
            load.0
        );
    }
}
