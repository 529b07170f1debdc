//! The terminal approver, in a copy of this test binary whose standard input is a real pseudo-terminal.

use std::fs::File;
use std::io::Write as _;
use std::process::Stdio;

use rustix::pty::{self, OpenptFlags};
use tokio::io::{AsyncBufReadExt as _, BufReader};
use tokio::process::{Child, Command};
use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

use crate::support::{Effects, agent, refund};

const CHILD: &str = "ASKING_PROCESS";

/// Asks about three refunds, and prints those that ran and what the model was told.
#[tokio::test]
#[ignore = "the other tests here start it"]
async fn asking_process() {
    if std::env::var_os(CHILD).is_none() {
        return;
    }
    let refunds = [1, 2, 3].map(|amount| {
        (
            "refund",
            json!({"order": "A\u{1b}[2K\u{202e}", "amount": amount}),
        )
    });
    let effects = Effects::default();
    let model = ScriptedModel::new().calls(refunds).say("done");
    let runner = testing::runner()
        .policy("default = 'defer'".parse().unwrap())
        .state(effects.clone());
    let runner = runner.approver(TerminalApprover).build().await.unwrap();
    let outcome = runner
        .run(&agent(&model, tools![refund]), "go")
        .actor("carl")
        .await
        .unwrap();
    let ran: Vec<_> = effects
        .all()
        .iter()
        .map(|effect| effect.chars().last().unwrap())
        .collect();
    println!(
        "ran {ran:?}, paused {}, told {:?}",
        outcome.paused().is_some(),
        model.tool_results()
    );
}

fn start(input: impl Into<Stdio>) -> Child {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args([
            "--exact",
            "--ignored",
            "--nocapture",
            "durable::terminal::asking_process",
        ])
        .env(CHILD, "1");
    command
        .stdin(input)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap()
}

/// Types `ahead` before the program starts, and each answer at a prompt. Returns the screen and the program's report.
async fn converse(ahead: &str, answers: &[&str]) -> (String, String) {
    let master =
        pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    pty::grantpt(&master)
        .and_then(|()| pty::unlockpt(&master))
        .unwrap();
    let terminal = File::open(pty::ptsname(&master, []).unwrap().to_str().unwrap()).unwrap();
    let mut keyboard = File::from(master);
    keyboard.write_all(ahead.as_bytes()).unwrap();

    let mut child = start(terminal);
    let mut screen = Vec::new();
    let mut shown = BufReader::new(child.stderr.take().unwrap());
    for answer in answers {
        loop {
            assert!(
                shown.read_until(b':', &mut screen).await.unwrap() > 0,
                "nothing asks for {answer:?}"
            );
            if screen.ends_with(b"[l]ater:") {
                break;
            }
        }
        keyboard.write_all(answer.as_bytes()).unwrap();
    }
    let report = child.wait_with_output().await.unwrap().stdout;
    (
        String::from_utf8(screen).unwrap(),
        String::from_utf8(report).unwrap(),
    )
}

#[tokio::test]
async fn only_a_plain_yes_after_the_prompt_approves() {
    let answers = [
        "no, too much\n",
        "yes if he paid\n",
        "what?\n",
        "Y\ny\n",
        "n\n",
    ];
    let (screen, report) = converse("y\n", &answers).await;
    assert!(
        report.contains("ran ['2'], paused false") && report.contains("Their note: too much"),
        "{report}"
    );
    assert!(
        screen.contains("for: carl") && !screen.contains(['\u{1b}', '\u{202e}']),
        "{screen}"
    );
}

#[tokio::test]
async fn later_and_the_end_of_input_pause_the_run() {
    let (_, report) = converse("", &["y\n", "later\n", "\u{4}"]).await;
    assert!(report.contains("ran ['1'], paused true"), "{report}");
}

#[tokio::test]
async fn piped_input_approves_nothing() {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"y\ny\ny\n").unwrap();
    let output = start(reader).wait_with_output().await.unwrap();
    assert!(
        String::from_utf8(output.stdout)
            .unwrap()
            .contains("ran [], paused true")
    );
    assert!(
        String::from_utf8(output.stderr)
            .unwrap()
            .contains("not a terminal")
    );
}
