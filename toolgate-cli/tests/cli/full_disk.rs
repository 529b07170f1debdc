//! Commands on a store whose disk is full.

use std::io::Write as _;

use toolgate::prelude::*;
use toolgate::testing::ScriptedModel;

use crate::support::Project;

#[tokio::test]
#[ignore = "needs a small disk"]
async fn doctor_fails_on_a_full_disk_and_passes_once_there_is_room() {
    let disk = std::env::var("TOOLGATE_TEST_SMALL_DISK");
    let folder =
        tempfile::tempdir_in(disk.expect("run this test with .ci/services full-disk")).unwrap();
    let file = folder.path().join("toolgate.db");
    // While a worker has the store open, reading it takes no room.
    let _worker = Store::sqlite(&file).await.unwrap();
    let project = Project::new();
    let doctor = || project.run(&["doctor", "--json", "--store", file.to_str().unwrap()]);

    let mut filler = tempfile::tempfile_in(&folder).unwrap();
    assert!(filler.write_all(&vec![1; 32 << 20]).is_err());
    doctor().fails_with("free some disk space");

    drop(filler);
    assert_eq!(doctor().json()[0]["status"], "ok");
}

#[tokio::test]
#[ignore = "needs a small disk"]
async fn pruning_works_on_a_full_disk() {
    let disk = std::env::var("TOOLGATE_TEST_SMALL_DISK");
    let folder =
        tempfile::tempdir_in(disk.expect("run this test with .ci/services full-disk")).unwrap();
    let file = folder.path().join("toolgate.db");
    let runner = Runner::builder().store(Store::sqlite(&file).await.unwrap());
    let runner = runner.policy(Policy::builtin()).build().await.unwrap();
    let agent = Agent::builder("clerk").model(ScriptedModel::new().say("Hello."));
    let agent = agent.build().unwrap();
    for _ in 0..200 {
        drop(runner.run(&agent, "Hello. ".repeat(500)).await.unwrap());
    }
    runner.shutdown().await.unwrap();
    drop(runner);

    let mut filler = tempfile::tempfile_in(&folder).unwrap();
    assert!(filler.write_all(&vec![1; 32 << 20]).is_err());
    let line = [
        "store",
        "prune",
        "--older-than",
        "0s",
        "--json",
        "--store",
        file.to_str().unwrap(),
    ];
    assert_eq!(Project::new().run(&line).json()["runs"], 200);
}
