//! Real processes, killed and raced. Each check takes the store's location, so that it serves every kind of store.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::{AsyncBufReadExt as _, AsyncWriteExt as _, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use toolgate::journal::SigningKey;
use toolgate::prelude::*;
use toolgate::record::{CallId, Choice, Event};

const KEY: &str = "0101010101010101010101010101010101010101010101010101010101010101";
/// How many dots a worker prints for a whole run.
const STEPS: u32 = 24;

struct Worker {
    child: Child,
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
}

impl Worker {
    fn start(location: &str, file: &Path, lease: &str) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_durable-worker"));
        command
            .arg(file)
            .current_dir(file.parent().unwrap())
            .env_clear();
        command.envs([
            ("TOOLGATE_STORE", location),
            ("TOOLGATE_SIGNING_KEY", KEY),
            ("TOOLGATE_LEASE", lease),
        ]);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        Self {
            input: child.stdin.take().unwrap(),
            output: BufReader::new(child.stdout.take().unwrap()).lines(),
            child,
        }
    }

    async fn send(&mut self, command: &str, key: &str) {
        self.input
            .write_all(format!("{command} {key}\n").as_bytes())
            .await
            .unwrap();
    }

    /// Reads one line, and says whether the command goes on.
    async fn step(&mut self) -> bool {
        self.output
            .next_line()
            .await
            .unwrap()
            .expect("the worker failed")
            != "done"
    }

    async fn ask(&mut self, command: &str, key: &str) {
        self.send(command, key).await;
        while self.step().await {}
    }
}

struct Scene {
    _folder: tempfile::TempDir,
    file: PathBuf,
    store: Store,
}

impl Scene {
    async fn new(location: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(location.parse().unwrap()).await.unwrap();
        let store = store.with_signing_key(KEY.parse().unwrap());
        Self {
            file: folder.path().join("effects"),
            _folder: folder,
            store,
        }
    }

    /// Checks that no effect is there twice, that each has its ALLOW and its start on record, and that all verifies.
    async fn effects(&self) -> Vec<(RunId, u32)> {
        let mut effects = Vec::new();
        for line in std::fs::read_to_string(&self.file).unwrap().lines() {
            let [run, call, n] = line.split(' ').collect::<Vec<_>>()[..] else {
                panic!("{line}")
            };
            let (run, call): (RunId, CallId) = (run.parse().unwrap(), call.parse().unwrap());
            let record = self.store.read_run(run).await.unwrap();
            let has = |wanted: &dyn Fn(&Event) -> bool| {
                record.entries().iter().any(|entry| wanted(&entry.event))
            };
            assert!(
                has(
                    &|event| matches!(event, Event::Decided(judged) if judged.call == call && judged.ruling.verdict == Verdict::Allow)
                ),
                "no ALLOW for {line}"
            );
            assert!(
                has(&|event| *event == Event::Began { call }),
                "no start for {line}"
            );
            effects.push((run, n.parse().unwrap()));
        }
        assert_eq!(
            effects.iter().collect::<HashSet<_>>().len(),
            effects.len(),
            "an effect happened twice"
        );
        let keys = KEY.parse::<SigningKey>().unwrap().public_key().into();
        let audit = self.store.verify(&keys, None, |_| {}).await.unwrap();
        assert!(audit.is_intact(), "{audit:?}");
        effects
    }
}

/// Kills `workers` processes at a time, at 210 seeded points in all, and then finishes every run.
pub(crate) async fn kill_and_resume(location: &str, workers: usize) {
    let scene = Scene::new(location).await;
    let mut random = fastrand::Rng::with_seed(7);
    let points: Vec<_> = (0..210)
        .map(|n| {
            (
                format!("kill-{n}"),
                random.u32(1..=STEPS),
                random.u64(0..600),
            )
        })
        .collect();
    let (lanes, file) = (
        || points.chunks(points.len().div_ceil(workers)),
        &scene.file,
    );
    join_all(lanes().map(|lane| async move {
        for (key, steps, micros) in lane {
            let mut worker = Worker::start(location, file, "300ms");
            worker.send("finish", key).await;
            for _ in 0..*steps {
                assert!(worker.step().await, "the run ended before step {steps}");
            }
            std::thread::sleep(Duration::from_micros(*micros));
            worker.child.kill().await.unwrap();
        }
    }))
    .await;
    scene.effects().await;

    join_all(lanes().map(|lane| async move {
        let mut worker = Worker::start(location, file, "10s");
        for (key, ..) in lane {
            worker.ask("finish", key).await;
        }
    }))
    .await;
    let effects = scene.effects().await;
    let mut unknown = 0;
    for (key, ..) in &points {
        let run = RunId::from_key(key);
        let mut not_done = 0;
        let mut skipped = 0;
        let mut approvers = Vec::new();
        for entry in scene.store.read_run(run).await.unwrap().entries() {
            skipped += usize::from(matches!(entry.event, Event::Skipped { .. }));
            if let Event::PartlyApproved { answer, .. } | Event::Answered { answer, .. } =
                &entry.event
            {
                approvers.extend((answer.choice == Choice::Approved).then(|| answer.by.clone()));
                unknown += usize::from(answer.choice != Choice::Approved);
                not_done += usize::from(answer.choice == Choice::DidNotHappen);
            }
        }
        let done: Vec<_> = effects
            .iter()
            .filter(|(of, _)| *of == run)
            .map(|(_, n)| *n)
            .collect();
        assert!(
            !done.contains(&3) || approvers == ["ann", "bob"],
            "{key} was approved by {approvers:?}"
        );
        // The second effect of a turn is skipped if the first did not happen, and only then.
        assert!(skipped <= not_done, "{key} skipped {skipped}");
        assert!(
            done.is_sorted() && done.len() + not_done + skipped == 4,
            "{key} did {done:?}, and {not_done} did not happen"
        );
    }
    assert!(unknown > 0, "no kill landed inside an effect");
}

/// Has `workers` processes resume one approved run at once, 100 times over.
pub(crate) async fn race_to_resume(location: &str, workers: usize) {
    let scene = Scene::new(location).await;
    let mut workers: Vec<_> = (0..workers)
        .map(|_| Worker::start(location, &scene.file, "60s"))
        .collect();
    for round in 0..100 {
        let key = format!("race-{round}");
        workers[0].ask("pause", &key).await;
        let pending = scene
            .store
            .pending()
            .await
            .unwrap()
            .into_iter()
            .find(|call| call.run_id == RunId::from_key(&key));
        // Eight people race to approve it too. Two are needed, and the others come too late.
        let id = pending.unwrap().id;
        let approve = |person| {
            scene.store.answer(
                id,
                Answer::approve(format!("person {person}")).groups(["finance"]),
            )
        };
        let answers = join_all((0..8).map(approve)).await;
        assert_eq!(
            answers.iter().filter(|answer| answer.is_ok()).count(),
            2,
            "{answers:?}"
        );
        join_all(workers.iter_mut().map(|worker| worker.ask("resume", &key))).await;
    }
    assert_eq!(scene.effects().await.len(), 400);
}

#[tokio::test]
async fn no_effect_happens_twice_or_unrecorded_when_workers_are_killed() {
    let folder = tempfile::tempdir().unwrap();
    kill_and_resume(folder.path().join("toolgate.db").to_str().unwrap(), 2).await;
}

#[tokio::test]
async fn eight_processes_racing_to_resume_make_each_effect_once() {
    let folder = tempfile::tempdir().unwrap();
    race_to_resume(folder.path().join("toolgate.db").to_str().unwrap(), 8).await;
}
