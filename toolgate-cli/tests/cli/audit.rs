//! `toolgate audit`, against someone who can write to the database and lacks the signing key.

use rusqlite::{Connection, params};
use sha2::{Digest, Sha256};
use toolgate::journal::SigningKey;
use toolgate::prelude::*;

use crate::shop::{Shop, refunding};
use crate::support::{Project, Ran};

const NUMBER: &str = "(SELECT no FROM toolgate_runs WHERE id = ?1)";

/// Changes a run's events, and recomputes every hash, its head and its count, as toolgate would.
fn rewrite(shop: &Shop, run: &str, change: impl FnOnce(&mut Vec<String>)) {
    let database = Connection::open(shop.project.database()).unwrap();
    let mut select = database.prepare(&format!(
        "SELECT body FROM toolgate_events WHERE run = {NUMBER} ORDER BY seq"
    ));
    let bodies = select
        .as_mut()
        .unwrap()
        .query_map([run], |row| row.get(0))
        .unwrap();
    let mut bodies: Vec<String> = bodies.map(Result::unwrap).collect();
    change(&mut bodies);
    database
        .execute(
            &format!("DELETE FROM toolgate_events WHERE run = {NUMBER}"),
            [run],
        )
        .unwrap();
    let mut head = [0; 32];
    for (body, seq) in bodies.iter().zip(0..) {
        head = Sha256::new()
            .chain_update(head)
            .chain_update(body)
            .finalize()
            .into();
        let insert = format!(
            "INSERT INTO toolgate_events (run, seq, hash, body) VALUES ({NUMBER}, ?2, ?3, ?4)"
        );
        database
            .execute(&insert, params![run, seq, &head[..], body])
            .unwrap();
    }
    let update = "UPDATE toolgate_runs SET events = ?2, head = ?3 WHERE id = ?1";
    database
        .execute(update, params![run, bodies.len() as i64, hex::encode(head)])
        .unwrap();
}

fn inflate(bodies: &mut [String]) {
    bodies
        .iter_mut()
        .for_each(|body| *body = body.replace("\"total\":120", "\"total\":999"));
}

#[tokio::test]
async fn editing_reordering_or_cutting_a_run_fails_even_with_its_hashes_recomputed() {
    let changes: [fn(&mut Vec<String>); 4] = [
        |run| inflate(run),
        |run| run.swap(3, 4),
        |run| drop(run.remove(4)),
        |run| run.truncate(5),
    ];
    for change in changes {
        let shop = Shop::open().await;
        let intact = shop.refund(5).await;
        let changed = shop.refund(5).await;
        // The forger's hashes are right, so only the seal can give them away.
        rewrite(&shop, &intact, |_| {});
        assert_eq!(shop.cli("audit verify --json").json()["runs"], 2);

        rewrite(&shop, &changed, change);
        let ran = shop
            .cli("audit verify")
            .fails_with(&format!("run {changed}: its seal's signature is wrong"));
        assert!(!ran.stdout.contains(&intact));
        assert!(
            shop.cli(&format!("runs show {changed}"))
                .ok()
                .contains("NOT VERIFIED")
        );
    }
}

#[tokio::test]
async fn an_edit_without_new_hashes_fails() {
    let shop = Shop::open().await;
    let run = shop.refund(5).await;
    let edit = "UPDATE toolgate_events SET body = replace(body, 'A-1', 'B-2')";
    Connection::open(shop.project.database())
        .unwrap()
        .execute(edit, [])
        .unwrap();
    let report: Value = serde_json::from_str(
        &shop
            .cli("audit verify --json")
            .fails_with("was changed")
            .stdout,
    )
    .unwrap();
    assert_eq!(report["failures"][0]["run"], run);
}

#[tokio::test]
async fn a_checkpoint_lets_runs_grow_and_finds_one_that_was_deleted() {
    let shop = Shop::open().await;
    let model = refunding(500);
    let run = shop.play(&model).await;
    shop.project
        .write("checkpoint.json", shop.cli("audit checkpoint").ok());
    shop.cli(&format!("approvals approve {} --by bob", shop.waiting()))
        .ok();
    shop.resume(&model, &run).await.unwrap().finished().unwrap();
    shop.refund(5).await;
    shop.cli("audit verify --checkpoint checkpoint.json").ok();
    shop.cli("audit verify --checkpoint checkpoint.json --org other")
        .fails_with("--org");

    let database = Connection::open(shop.project.database()).unwrap();
    database
        .execute(
            &format!("DELETE FROM toolgate_events WHERE run = {NUMBER}"),
            [&run],
        )
        .unwrap();
    database
        .execute("DELETE FROM toolgate_runs WHERE id = ?1", [&run])
        .unwrap();
    shop.cli("audit verify")
        .fails_with("behind its high-water mark");
    // Another machine has no marks, and needs the checkpoint.
    for suffix in ["", "-wal", "-shm"] {
        std::fs::remove_file(
            shop.project
                .path(&format!(".toolgate/toolgate.db-marks{suffix}")),
        )
        .unwrap();
    }
    shop.cli("audit verify").ok();
    shop.cli("audit verify --checkpoint checkpoint.json")
        .fails_with(&format!("run {run}: it is in the checkpoint"));
}

#[tokio::test]
async fn only_the_given_keys_are_trusted() {
    let shop = Shop::open().await;
    shop.refund(5).await;
    let own = shop.runner.public_key();
    let other = SigningKey::generate().unwrap().public_key();
    assert_eq!(shop.cli("audit key").ok(), format!("{own}\n"));
    shop.cli(&format!("audit verify --public-key {other}"))
        .fails_with("not trusted");

    std::fs::remove_file(shop.project.path(".toolgate/toolgate.key")).unwrap();
    shop.cli("audit verify").fails_with("no key to verify with");
    shop.cli("audit key").fails_with("no key yet");
    shop.cli(&format!(
        "audit verify --public-key {other} --public-key {own}"
    ))
    .ok();
    Ran::of(
        shop.project
            .command(&["audit", "verify"])
            .env("TOOLGATE_PUBLIC_KEYS", own.to_string()),
    )
    .ok();
}

#[tokio::test]
async fn an_export_verifies_with_no_store_until_it_is_changed() {
    let shop = Shop::open().await;
    let run = shop.refund(5).await;
    let key = shop.runner.public_key().to_string();
    let export = shop.cli(&format!("audit export {}", &run[..8])).ok();
    shop.cli(&format!("audit export {run} --output run.jsonl"))
        .ok();
    #[cfg(unix)]
    assert_eq!(
        std::os::unix::fs::MetadataExt::mode(&shop.project.path("run.jsonl").metadata().unwrap())
            & 0o077,
        0
    );
    assert_eq!(
        std::fs::read_to_string(shop.project.path("run.jsonl")).unwrap(),
        export
    );

    let elsewhere = Project::new();
    let verify = |text: &str| {
        elsewhere.write("run.jsonl", text);
        elsewhere.run(&["audit", "verify", "run.jsonl", "--public-key", &key])
    };
    verify(&export).ok();
    verify(&format!("\u{feff}{}\r\n", export.replace('\n', "\r\n"))).ok();
    verify(&export.replace("\"total\":120", "\"total\":999")).fails_with(&run);
    verify(export.trim_end().rsplit_once('\n').unwrap().0).fails_with(&run);
    verify("").fails_with("not a run from");
    assert!(!elsewhere.path(".toolgate").exists());
}

#[tokio::test]
async fn claims_are_evaluated_from_the_store_or_an_export() {
    let shop = Shop::open().await;
    let run = shop.refund(5).await;
    let elsewhere = Project::new();
    elsewhere.write("run.jsonl", shop.cli(&format!("audit export {run}")).ok());
    let key = shop.runner.public_key().to_string();
    let evaluate = |totals: &[u32]| {
        let claims = totals
            .iter()
            .map(|total| HandoffClaim::field("find_order", "$.total", *total));
        let payload =
            serde_json::to_string(&HandoffPayload::new(run.parse().unwrap(), claims)).unwrap();
        [&shop.project, &elsewhere]
            .iter()
            .for_each(|project| project.write("claims.json", &payload));
        let exported = [
            "claims",
            "evaluate",
            "claims.json",
            "--run",
            "run.jsonl",
            "--public-key",
            &key,
            "--json",
        ];
        [
            shop.cli("claims evaluate claims.json --json"),
            elsewhere.run(&exported),
        ]
    };
    for (totals, outcome, code) in [
        (&[120][..], "PASS", 0),
        (&[], "ERROR", 1),
        (&[120, 999], "CAUGHT", 1),
    ] {
        for ran in evaluate(totals) {
            assert_eq!(
                serde_json::from_str::<Value>(&ran.stdout).unwrap()["outcome"],
                outcome
            );
            assert_eq!(ran.code, Some(code));
        }
    }
    shop.cli("claims evaluate claims.json")
        .fails_with("CAUGHT  find_order  $.total  999      120");

    rewrite(&shop, &run, |run| inflate(run));
    let [forged, _] = evaluate(&[999]);
    forged.fails_with("the outcome is CAUGHT");
}
