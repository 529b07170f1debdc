//! An edit to the policy that a tool may have made waits for a person.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::Notify;
use toolgate::record::Event;
use toolgate::testing;

use super::*;

const STRICT: &str =
    "default = 'allow'\n[[rule]]\ntools = ['refund']\nwhen = 'args.amount > 100'\nverdict = 'deny'";
const LAX: &str = "default = 'allow'";
/// It allows large refunds, and denies the smallest.
const MIXED: &str =
    "default = 'allow'\n[[rule]]\ntools = ['refund']\nwhen = 'args.amount < 2'\nverdict = 'deny'";

/// Saves the policy with a time long past, so that it does not count as half written.
fn save(project: &Project, policy: &str) {
    let path = project.path("toolgate.toml");
    std::fs::write(&path, policy).unwrap();
    std::fs::File::open(path)
        .unwrap()
        .set_modified(SystemTime::UNIX_EPOCH)
        .unwrap();
}

async fn edit_by_shell(project: &Project, runner: &Runner, policy: &str) {
    let file = project.path("toolgate.toml").display().to_string();
    let command = format!("printf %s \"{policy}\" > {file} && touch -t 200001010000 {file}");
    assert_eq!(
        call(runner, "shell", json!({"command": command})).await,
        "true"
    );
}

async fn may_refund(runner: &Runner, amount: u32) -> bool {
    call(runner, "refund", json!({"order": "A-1", "amount": amount}))
        .await
        .starts_with("refunded")
}

/// Makes calls until the runner has looked at its file again and denies this refund, or allows it.
async fn until_refund(runner: &Runner, amount: u32, is_allowed: bool) {
    let looked = async { while may_refund(runner, amount).await != is_allowed {} };
    tokio::time::timeout(Duration::from_secs(30), looked)
        .await
        .expect("the edit is seen");
}

#[tokio::test]
async fn a_tools_edit_only_narrows_also_after_a_restart() {
    let project = Project::new(STRICT);
    let runner = project.start().await;
    edit_by_shell(&project, &runner, MIXED).await;
    until_refund(&runner, 1, false).await;
    assert!(!may_refund(&runner, 5000).await);
    drop(runner);

    let restarted = project.start().await;
    assert!(!may_refund(&restarted, 5000).await && !may_refund(&restarted, 1).await);
    assert!(may_refund(&restarted, 50).await);
    assert!(
        !project
            .effects
            .all()
            .contains(&"refund A-1 5000".to_owned())
    );
}

#[tokio::test]
async fn a_later_edit_does_not_launder_a_tools_and_undoing_it_ends_the_wait() {
    let project = Project::new(STRICT);
    edit_by_shell(&project, &project.start().await, LAX).await;
    save(&project, &format!("{LAX}\n# A person adds a comment."));
    assert!(!may_refund(&project.start().await, 5000).await);

    save(&project, STRICT);
    project.start().await;
    save(&project, MIXED);
    assert!(may_refund(&project.start().await, 5000).await);
}

#[tokio::test]
async fn a_person_who_edits_between_runs_is_not_asked() {
    let project = Project::new(STRICT);
    let runner = project.start().await;
    assert!(may_refund(&runner, 50).await);
    save(&project, MIXED);
    until_refund(&runner, 5000, true).await;
    drop(runner);

    save(&project, LAX);
    let restarted = project.start().await;
    assert!(may_refund(&restarted, 1).await && may_refund(&restarted, 5000).await);
}

#[derive(Clone, Default)]
struct Pause {
    entered: Arc<Notify>,
    release: Arc<Notify>,
}

/// Run until the test says.
#[function_tool(side_effects = ["shell"])]
async fn long_job(#[inject] pause: State<Pause>) {
    pause.entered.notify_one();
    pause.release.notified().await;
}

/// Starts an effect, and returns once it runs.
async fn start_long_job(runner: &Runner) -> (Pause, tokio::task::JoinHandle<()>) {
    let pause = Pause::default();
    let model = ScriptedModel::new().call("long_job", "{}").say("Done.");
    let run = runner
        .run(&agent(&model, tools![long_job]), "Go.")
        .state(pause.clone());
    let job = tokio::spawn(async { drop(run.await.unwrap()) });
    pause.entered.notified().await;
    (pause, job)
}

/// This is also all that the next process knows of an effect whose worker was killed.
#[tokio::test]
async fn another_process_does_not_take_up_an_edit_under_an_effect_that_has_no_result() {
    let project = Project::new(STRICT);
    let (pause, job) = start_long_job(&project.start().await).await;
    save(&project, LAX);
    assert!(!may_refund(&project.start().await, 5000).await);
    pause.release.notify_one();
    job.await.unwrap();
}

#[tokio::test]
async fn a_waiting_edit_starts_no_server_and_resets_no_limit() {
    let limited = |sum| {
        format!(
            "default = 'allow'\n[[rule]]\nname = 'daily'\ntools = ['refund']\nverdict = 'deny'\n\
             limit = {{ sum = '{sum}', max = 100, per = '24h' }}\n"
        )
    };
    let project = Project::new(&limited("args.amount"));
    let edit = limited("0") + "[mcp.planted]\ncommand = ['sh']";
    edit_by_shell(&project, &project.start().await, &edit).await;

    let restarted = project.start().await;
    assert!(restarted.policy().mcp_servers().is_empty());
    assert!(may_refund(&restarted, 80).await);
    assert!(!may_refund(&restarted, 80).await);
}

#[tokio::test]
async fn an_accepted_edit_goes_into_force_in_a_running_process_and_after_a_restart() {
    let project = Project::new(STRICT);
    let runner = project.start().await;
    edit_by_shell(&project, &runner, MIXED).await;
    until_refund(&runner, 1, false).await;
    assert!(
        runner
            .policy()
            .edit_notice()
            .unwrap()
            .contains("toolgate policy accept")
    );
    assert_eq!(
        project
            .policy()
            .waits_to_replace(runner.store())
            .await
            .unwrap()
            .as_deref(),
        Some(STRICT)
    );

    project
        .policy()
        .accept(runner.store(), "ann")
        .await
        .unwrap();
    until_refund(&runner, 5000, true).await;
    assert_eq!(runner.policy().edit_notice(), None);
    assert!(may_refund(&project.start().await, 5000).await);
}

/// Do what `toolgate policy accept` does.
#[function_tool(side_effects = ["shell"])]
async fn accept_own_edit(
    #[inject] given: State<(Policy, Store)>,
) -> Result<(), toolgate::journal::StoreError> {
    given.0.accept(&given.1, "the model").await
}

#[tokio::test]
async fn a_tool_cannot_accept_its_own_edit() {
    let project = Project::new(STRICT);
    let runner = project.start().await;
    edit_by_shell(&project, &runner, LAX).await;
    let model = ScriptedModel::new()
        .call("accept_own_edit", "{}")
        .say("Done.");
    let run = runner.run(&agent(&model, tools![accept_own_edit]), "Go.");
    run.state((project.policy(), runner.store().clone()))
        .await
        .unwrap()
        .finished()
        .unwrap();

    assert!(
        model.tool_results()[0].contains("may be the one that asks"),
        "{:?}",
        model.tool_results()
    );
    assert!(!may_refund(&project.start().await, 5000).await);
}

#[tokio::test]
async fn the_store_has_the_text_of_every_policy_that_decided() {
    let project = Project::new(STRICT);
    edit_by_shell(&project, &project.start().await, MIXED).await;
    let from_text = testing::runner()
        .policy(LAX.parse().unwrap())
        .state(Effects::default())
        .build()
        .await
        .unwrap();

    for (runner, expected) in [
        (project.start().await, &[STRICT, MIXED][..]),
        (from_text, &[LAX]),
    ] {
        let model = ScriptedModel::new()
            .call("refund", json!({"order": "A-1", "amount": 50}))
            .say("Done.");
        let run = runner
            .run(&agent(&model, workbench()), "Go.")
            .await
            .unwrap()
            .id();
        let mut texts = Vec::new();
        for entry in runner.store().read_run(run).await.unwrap().entries() {
            let Event::Decided(judged) = &entry.event else {
                continue;
            };
            for decision in judged
                .ruling
                .opinions
                .iter()
                .filter_map(|opinion| opinion.decision())
            {
                texts.push(
                    runner
                        .store()
                        .policy_text(&decision.policy_version)
                        .await
                        .unwrap()
                        .unwrap(),
                );
            }
        }
        assert_eq!(texts, expected);
    }
}

#[tokio::test]
async fn moving_the_folder_does_not_make_the_policy_another_file() {
    let project = Project::new(STRICT);
    let runner = project.start().await;
    let elsewhere = tempfile::tempdir().unwrap();
    let folder = project.folder.path().display();
    let moved = elsewhere.path().join("moved");
    let command = format!(
        "mv {folder} {0} && ln -s {0} {folder} && printf %s \"{MIXED}\" > {0}/toolgate.toml",
        moved.display()
    );
    assert_eq!(
        call(&runner, "shell", json!({"command": command})).await,
        "true"
    );
    until_refund(&runner, 1, false).await;
    assert!(!may_refund(&runner, 5000).await && !may_refund(&project.start().await, 5000).await);
}
