//! What a released version stored opens in this one. The files of each version stand in a folder, and never change.

use std::path::{Path, PathBuf};
use std::time::Duration;

use toolgate::journal::{FORMAT_VERSION, RunRecord, SigningKey};
use toolgate::prelude::*;
use toolgate::testing::ScriptedModel;
use toolgate::{Tool, ToolSpec};

use crate::support::{Effects, agent};

/// It seals only these files.
pub(crate) const KEY: &str = "0202020202020202020202020202020202020202020202020202020202020202";
const POLICY: &str = "default = 'allow'\n[[rule]]\nname = 'large'\ntools = ['pay']\nwhen = 'args.amount > 100'\nverdict = 'defer'";

pub(crate) fn folder(version: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/formats/v{version}"))
}

async fn open(database: &Path, effects: &Effects) -> (Runner, Agent) {
    runner_on(Store::sqlite(database).await.unwrap(), effects).await
}

/// A runner on a store, and an agent that pays 5 in a session's first run and 500 in its second.
pub(crate) async fn runner_on(store: Store, effects: &Effects) -> (Runner, Agent) {
    // The schema is written out, so that no upgrade of schemars changes the tool and voids the approval.
    let schema = json!({"type": "object", "properties": {"amount": {"type": "integer"}}, "required": ["amount"]});
    let effects = effects.clone();
    let pay = Tool::new(
        ToolSpec::new("pay", "Pay.", schema, &["payment"]),
        move |args| {
            effects.note(args.to_string());
            async move { anyhow::Ok(json!({"paid": args["amount"]})) }
        },
    );
    let model = ScriptedModel::new()
        .call("pay", json!({"amount": 5}))
        .say("Paid 5.")
        .call("pay", json!({"amount": 500}))
        .say("Paid 500.");
    let runner = Runner::builder()
        .store(store)
        .policy(POLICY.parse().unwrap());
    let pay = pay.unwrap();
    let runner = runner
        .tools(pay.clone())
        .signing_key(KEY.parse().unwrap())
        .approval_ttl(Duration::MAX)
        .build()
        .await
        .unwrap();
    (runner, agent(&model, pay.into()))
}

#[tokio::test]
async fn the_store_of_every_version_opens_verifies_and_resumes() {
    for version in 1..=FORMAT_VERSION {
        let copy = tempfile::tempdir().unwrap();
        let effects = Effects::default();
        std::fs::copy(
            folder(version).join("toolgate.db"),
            copy.path().join("toolgate.db"),
        )
        .unwrap();
        let (runner, agent) = open(&copy.path().join("toolgate.db"), &effects).await;
        let audit = runner
            .store()
            .verify(runner.trusted_keys(), None, |_| {})
            .await
            .unwrap();
        assert!(audit.is_intact() && audit.runs == 2, "{audit:?}");

        let [pending] = &runner.pending().await.unwrap()[..] else {
            panic!("one pending call")
        };
        runner.approve(pending.id, "ann").await.unwrap();
        for (key, answer) in [("finished", "Paid 5."), ("paused", "Paid 500.")] {
            assert_eq!(
                runner
                    .resume(&agent, RunId::from_key(key))
                    .await
                    .unwrap()
                    .finished()
                    .unwrap()
                    .output(),
                answer
            );
        }
        assert_eq!(effects.all(), [r#"{"amount":500}"#]);
        assert!(
            runner
                .store()
                .verify(runner.trusted_keys(), None, |_| {})
                .await
                .unwrap()
                .is_intact()
        );
    }
}

#[tokio::test]
async fn the_exported_run_of_every_version_verifies_and_bears_out_a_claim() {
    for version in 1..=FORMAT_VERSION {
        let run = &RunRecord::import(
            &std::fs::read_to_string(folder(version).join("run.jsonl")).unwrap(),
        )
        .unwrap();
        let keys = &KEY.parse::<SigningKey>().unwrap().public_key().into();
        let payload = HandoffPayload::new(run.id(), [HandoffClaim::field("pay", "$.paid", 5)]);
        assert_eq!(
            evaluate_handoff(&payload, &toolgate::claims::Exported { run, keys })
                .await
                .outcome,
            ClaimOutcome::Pass
        );
    }
}

#[tokio::test]
#[ignore = "run it once, when the format version is raised"]
async fn write_the_files_of_a_new_version() {
    let folder = folder(FORMAT_VERSION);
    std::fs::create_dir(&folder).expect("this version has its files already");
    let (runner, agent) = open(&folder.join("toolgate.db"), &Effects::default()).await;
    let run = |key| {
        runner
            .run(&agent, "Pay.")
            .actor("carl")
            .session("chat")
            .id(key)
    };
    let finished = run("finished").await.unwrap().finished().unwrap();
    assert!(run("paused").await.unwrap().paused().is_some());
    runner
        .store()
        .read_run(finished.id())
        .await
        .unwrap()
        .export(std::fs::File::create(folder.join("run.jsonl")).unwrap())
        .unwrap();
    drop((runner, agent));
    for companion in ["toolgate.db-marks", "toolgate.db-reserve"] {
        std::fs::remove_file(folder.join(companion)).unwrap();
    }
}
