//! `Command<C>`: what works inside, its limits and its record.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use toolgate::record::{Digest, ExitStatus};
use toolgate::sandbox::CommandConfig;

use super::*;

async fn runner_with(home: &Home, change: impl FnOnce(CommandConfig) -> CommandConfig) -> Runner {
    home.builder()
        .command::<Shell>(change)
        .build()
        .await
        .unwrap()
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_command_works_in_its_folder_and_the_journal_says_what_was_enforced() {
    let home = Home::new();
    let runner = runner_with(&home, |config| config.env("GREETING", "hello")).await;
    let script =
        "echo $GREETING > /tmp/a && cp /tmp/a new 2>/dev/null && cat notes; echo oops >&2; exit 3";
    let played = play(&runner, tools![run], json!({"text": script})).await;
    assert_eq!(played.told(), "some notes\noops\nexit code 3");
    assert_eq!(home.read("workspace/new"), "hello\n");

    let record = played
        .events
        .iter()
        .filter(|event| matches!(event, Event::Spawned(_) | Event::Exited(_)));
    let [Event::Spawned(spawn), Event::Exited(exit)] = &record.collect::<Vec<_>>()[..] else {
        panic!("{:?}", played.events)
    };
    assert_eq!(spawn.args, ["-c", script]);
    assert_eq!(spawn.write, [home.path("workspace").display().to_string()]);
    assert!(
        spawn.enforced_by.contains("seccomp")
            && spawn.read.is_empty()
            && spawn.endpoints.is_empty()
    );
    assert_eq!(exit.status, ExitStatus::Code(3));
    assert_eq!(
        exit.stdout.as_ref().unwrap().digest,
        Some(Digest::of(b"some notes"))
    );
}

#[trusted_command(program = "cat", dir = Workspace, timeout = "1m", env = [("LC_ALL", "C")], read = [], max_output_bytes = 1_000_000)]
struct Cat;

/// Print standard input, then a file.
#[function_tool(side_effects = [])]
async fn print(#[inject] cat: Command<Cat>, text: String) -> Result<String, CommandError> {
    Ok(cat
        .arg("-")
        .arg(text)
        .stdin("given ")
        .output()
        .await?
        .error_for_status()?
        .text())
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn no_shell_reads_the_arguments() {
    let home = Home::new();
    let runner = home.runner().await;
    assert_eq!(
        play(&runner, tools![print], json!({"text": "notes"}))
            .await
            .told(),
        "given some notes"
    );
    let played = play(&runner, tools![print], json!({"text": "notes; touch x"})).await;
    assert!(
        played.told().contains("'notes; touch x': No such file"),
        "{}",
        played.told()
    );
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn time_output_memory_and_processes_are_limited() {
    let home = Home::new();
    let told = async |change: fn(CommandConfig) -> CommandConfig, script: &str| {
        let runner = runner_with(&home, change).await;
        play(&runner, tools![run_as_read], json!({"text": script}))
            .await
            .told()
            .to_owned()
    };
    let brief = told(
        |config| config.timeout(Duration::from_millis(50)),
        "trap '' TERM; tail -f /dev/null",
    )
    .await;
    assert!(brief.contains("`timeout` of 50ms"), "{brief}");
    for script in ["yes", "yes >&2", "head -c 1001 /dev/zero"] {
        let loud = told(|config| config.max_output_bytes(1000), script).await;
        assert!(loud.contains("`max_output_bytes` of 1000"), "{loud}");
    }

    let small = |config: CommandConfig| config.max_memory_bytes(64 << 20);
    assert!(
        told(small, "python3 -c 'bytearray(100 << 20)'")
            .await
            .contains("MemoryError")
    );
    for script in [
        "for n in 1 2 3 4; do python3 -c 'import signal; a = b\"x\" * (30 << 20); signal.pause()' & done; wait",
        "python3 -c 'import mmap, signal; a = mmap.mmap(-1, 100 << 20); [a.write(b\"x\" * 4096) for _ in range(25600)]; signal.pause()'",
        "head -c 100M /dev/zero > /tmp/big; tail -f /dev/null",
    ] {
        let large = told(small, script).await;
        assert!(large.contains("`max_memory_bytes`"), "{script}: {large}");
    }

    let many = told(|config| config, "perl -e 'for (1..1100) { defined($p = fork) or die \"fork: $!\"; $p or last }; select(undef, undef, undef, undef)'").await;
    assert!(
        many.contains("fork: Resource") || many.contains("limit of 1024"),
        "{many}"
    );
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn what_others_keep_in_a_declared_temporary_folder_is_not_its_memory() {
    let home = Home::new();
    let theirs = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    std::fs::write(&theirs, vec![1; 24 << 20]).unwrap();
    let runner = runner_with(&home, |config| {
        config.read("/dev/shm").max_memory_bytes(16 << 20)
    })
    .await;
    // It lasts long enough for its memory to be counted a few times.
    let played = play(
        &runner,
        tools![run_as_read],
        json!({"text": "sleep 0.5; echo lived"}),
    )
    .await;
    assert_eq!(played.told(), "lived\n");
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_secret_variable_is_handed_on_and_is_in_no_record_even_before_the_first_command() {
    // A test cannot set a variable, so it takes one that is there.
    let secret = std::env::var("PATH").unwrap();
    let home = Home::new();
    let runner = runner_with(&home, |config| config.program("/bin/sh").secret_env("PATH")).await;
    let model = ScriptedModel::new().call(
        "run",
        json!({"text": "echo \"$PATH\" > given; echo \"$PATH\""}),
    );
    let agent = agent(&model.say("Done."), tools![run]);
    let outcome = runner
        .run(&agent, format!("The key is {secret}"))
        .await
        .unwrap();
    assert_eq!(home.read("workspace/given").trim(), secret);
    runner.flush().await.unwrap();
    let record = runner.store().read_run(outcome.id()).await.unwrap();
    let record = format!("{:?}", record.entries());
    assert!(
        record.contains("The key is") && !record.contains(&secret),
        "{record}"
    );
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn an_effect_that_fails_on_a_killed_command_waits_for_a_person() {
    let home = Home::new();
    let runner = runner_with(&home, |config| config.max_output_bytes(10)).await;
    let played = play(&runner, tools![run], json!({"text": "touch half; yes"})).await;
    assert_eq!(played.result, None);
    assert!(
        played
            .events
            .iter()
            .any(|event| matches!(event, Event::Lost { cause, .. } if cause.contains("killed")))
    );
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_program_that_the_sandbox_cannot_see_does_not_start() {
    let home = Home::new();
    std::fs::create_dir(home.path("tools")).unwrap();
    home.link("tools/shell", "/bin/sh");
    let runner = runner_with(&home, |config| config.program(home.path("tools/shell"))).await;
    let played = play(&runner, tools![run], json!({"text": "echo ran"})).await;
    assert!(
        played.told().contains("did not start") && played.told().contains("tools/shell"),
        "{}",
        played.told()
    );

    let runner = runner_with(&home, |config| {
        config
            .program(home.path("tools/shell"))
            .read(home.path("tools"))
    })
    .await;
    let played = play(
        &runner,
        tools![run],
        json!({"text": "echo ran; touch ../tools/x"}),
    )
    .await;
    assert!(
        played.told().starts_with("ran\n") && played.told().contains("Read-only"),
        "{}",
        played.told()
    );
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_variable_cannot_smuggle_an_option_to_bubblewrap() {
    let home = Home::new();
    let root = home.root.display();
    let runner = runner_with(&home, |config| {
        config.env("A", format!("b\0--bind\0{root}\0{root}"))
    })
    .await;
    let played = play(&runner, tools![run], json!({"text": "cat ../secret"})).await;
    assert!(played.told().contains("zero byte"), "{}", played.told());
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_sandbox_never_owns_the_machine_s_devices() {
    use std::os::unix::fs::MetadataExt as _;
    let home = Home::new();
    let script = "echo x > /dev/null && stat -c '%d %i' /dev/null";
    let played = play(&home.runner().await, tools![run], json!({"text": script})).await;
    let ours = Path::new("/dev/null").metadata().unwrap();
    let is_ours = played.told() == format!("{} {}\n", ours.dev(), ours.ino());
    let is_owner = home.root.metadata().unwrap().uid() == ours.uid();
    assert_eq!(is_ours, !is_owner, "{}", played.told());
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_sandbox_has_the_plain_devices_and_cannot_change_its_settings() {
    let home = Home::new();
    let script = "ls /dev | tr '\\n' ' '; head -c 3 /dev/urandom | wc -c; \
                  { echo x >> /etc/passwd || touch /dev/new || echo refused; } 2> /dev/null";
    let played = play(&home.runner().await, tools![run], json!({"text": script})).await;
    let devices = "fd null random shm stderr stdin stdout urandom zero";
    assert_eq!(played.told(), format!("{devices} 3\nrefused\n"));
}

type Left = Arc<
    Mutex<
        Option<(
            Command<Shell>,
            tokio::task::JoinHandle<Result<toolgate::sandbox::Output, CommandError>>,
        )>,
    >,
>;

/// Leave a command running.
#[function_tool(side_effects = ["code_execution"])]
async fn leave(
    #[inject] shell: Command<Shell>,
    #[inject] left: State<Left>,
) -> Result<(), CommandError> {
    shell.args(["-c", "mkfifo started"]).output().await?;
    let running = tokio::spawn(
        shell
            .args(["-c", "echo > started; tail -f /dev/null"])
            .output(),
    );
    shell.args(["-c", "cat started"]).output().await?;
    *left.lock().unwrap() = Some((shell, running));
    Ok(())
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_command_is_killed_when_its_call_ends_and_no_more_start() {
    let home = Home::new();
    let left = Left::default();
    let runner = home.builder().state(left.clone()).build().await.unwrap();
    let played = play(&runner, tools![leave], json!({})).await;
    let (shell, running) = left.lock().unwrap().take().unwrap();
    assert!(matches!(
        running.await.unwrap(),
        Err(CommandError::CallEnded)
    ));
    assert!(matches!(
        shell.args(["-c", "touch late"]).output().await,
        Err(CommandError::CallEnded)
    ));
    assert!(!home.path("workspace/late").exists());
    let is_kill = |event: &Event| matches!(event, Event::Exited(exit) if matches!(exit.status, ExitStatus::Killed(_)));
    assert_eq!(
        played.events.iter().filter(|event| is_kill(event)).count(),
        1
    );
}

#[tokio::test]
async fn a_declaration_that_cannot_be_enforced_is_refused() {
    let home = Home::new();
    let with = |change: &dyn Fn(CommandConfig) -> CommandConfig| {
        refusal(home.builder().command::<Shell>(change), tools![run_as_read])
    };
    assert!(
        with(&|config| config.read(&home.root))
            .await
            .contains("where toolgate keeps")
    );
    assert!(
        with(&|config| config.endpoints(["https://a.test/{*rest}"]))
            .await
            .contains("in the attribute")
    );
    assert!(
        with(&|config| config.secret_env("NO_SUCH_VARIABLE"))
            .await
            .contains("is not set")
    );
}

#[trusted_dir(per_tenant)]
struct Uploads;

/// Count the tenant's uploads.
#[function_tool(side_effects = [])]
fn count_uploads(#[inject] files: Dir<Uploads>) -> std::io::Result<usize> {
    Ok(files.read_dir(".")?.len())
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn no_command_is_given_the_folders_of_other_tenants() {
    let home = Home::new();
    std::fs::create_dir_all(home.path("data/uploads/acme")).unwrap();
    std::fs::create_dir(home.path("tools")).unwrap();
    let uploads = home.path("data/uploads");
    let builder = |root: &Path, read: &str| {
        home.builder()
            .dir::<Uploads>(|config| config.path(root))
            .command::<Shell>(|config| config.read(home.path(read)))
    };
    for (root, read) in [
        (&*uploads, "data"),
        (&*uploads, "data/uploads/acme"),
        (Path::new("/usr/share"), "tools"),
    ] {
        for tools in [
            tools![run_as_read, count_uploads],
            tools![count_uploads, run_as_read],
        ] {
            let problem = refusal(builder(root, read), tools).await;
            assert!(problem.contains("could read another's files"), "{problem}");
        }
    }
    let runner = builder(&uploads, "tools").build().await.unwrap();
    let played = play(
        &runner,
        tools![run_as_read, count_uploads],
        json!({"text": "ls ../data"}),
    )
    .await;
    assert!(played.told().contains("No such file"), "{}", played.told());
}

/// `.ci/services sandbox` runs this where no user namespace can be made.
#[tokio::test]
#[ignore = "needs a machine that cannot confine"]
async fn without_user_namespaces_nothing_starts() {
    let problem = refusal(Home::new().builder(), tools![run]).await;
    assert!(
        problem.contains("cannot confine") && problem.contains("user namespaces"),
        "{problem}"
    );
}
