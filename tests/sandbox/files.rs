//! `Dir<D>`.

use std::os::unix::fs::PermissionsExt as _;
use std::sync::{Arc, Mutex};

use tokio::sync::Barrier;
use toolgate::record::{Digest, FileAccess, FileOperation};

use super::*;
use crate::support::Effects;

const CHANGES: [&str; 6] = [
    "write",
    "create",
    "remove",
    "remove_all",
    "move_from",
    "move_to",
];

fn operate(files: &Dir<Workspace>, operation: &str, path: &str) -> std::io::Result<Value> {
    Ok(match operation {
        "read" => json!(files.read_to_string(path)?),
        "list" => json!(files.read_dir(path)?),
        "inspect" => json!(files.metadata(path)?),
        "write" => json!(files.write(path, "written")?),
        "create" => json!(files.create_dir_all(path)?),
        "remove" => json!(files.remove_file(path)?),
        "remove_all" => json!(files.remove_dir_all(path)?),
        "move_from" => json!(files.rename(path, "moved")?),
        "move_to" => json!(files.rename("notes", path)?),
        _ => unreachable!(),
    })
}

/// Work on files. The path's parameter has a name that the gates take for prose, so that only `Dir` stands in the way.
#[function_tool(side_effects = ["filesystem_modification"])]
fn edit_files(
    #[inject] files: Dir<Workspace>,
    operation: &str,
    text: &str,
) -> std::io::Result<Value> {
    operate(&files, operation, text)
}

/// The same, declared as a read.
#[function_tool(side_effects = [])]
fn view(#[inject] files: Dir<Workspace>, operation: &str, text: &str) -> std::io::Result<Value> {
    operate(&files, operation, text)
}

async fn ask(runner: &Runner, tools: Tools, operation: &str, path: &str) -> Played {
    play(runner, tools, json!({"operation": operation, "text": path})).await
}

fn access(played: &Played) -> &FileAccess {
    let mut accesses = played.events.iter().filter_map(|event| match event {
        Event::Accessed(access) => Some(&**access),
        _ => None,
    });
    accesses.next().expect("nothing was recorded")
}

#[tokio::test]
async fn each_operation_works_and_is_recorded_with_its_path_and_digest() {
    let home = Home::new();
    let runner = home.runner().await;
    let read = ask(&runner, tools![view], "read", "notes").await;
    assert!(read.told().contains("some notes"));
    assert_eq!(access(&read).operation, FileOperation::Read);
    assert_eq!(access(&read).path, "notes");
    assert_eq!(
        access(&read).content.as_ref().unwrap().digest,
        Some(Digest::of(b"some notes"))
    );

    ask(&runner, tools![edit_files], "create", "a/b").await;
    let written = ask(&runner, tools![edit_files], "write", "a/b/c").await;
    assert_eq!(home.read("workspace/a/b/c"), "written");
    assert_eq!(
        access(&written).content.as_ref().unwrap().digest,
        Some(Digest::of(b"written"))
    );
    let listed = ask(&runner, tools![view], "list", "a/b").await;
    assert_eq!(
        serde_json::from_str::<Value>(listed.told()).unwrap(),
        json!([{"name": "c", "kind": "file"}])
    );

    let moved = ask(&runner, tools![edit_files], "move_from", "a/b/c").await;
    assert_eq!(access(&moved).to.as_deref(), Some("moved"));
    ask(&runner, tools![edit_files], "remove", "moved").await;
    ask(&runner, tools![edit_files], "remove_all", "a").await;
    assert_eq!(home.path("workspace").read_dir().unwrap().count(), 1);
}

#[tokio::test]
async fn no_path_or_link_leads_outside() {
    let home = Home::new();
    home.link("workspace/up", "..");
    home.link("workspace/absolute", &home.root);
    home.link("workspace/direct", "../secret");
    std::fs::create_dir(home.path("workspace/sub")).unwrap();
    let runner = home.runner().await;
    let absolute = home.path("secret").display().to_string();
    for path in [
        "../secret",
        "sub/../../secret",
        "up/secret",
        "absolute/secret",
        "../new",
        "..",
        &absolute,
    ] {
        for operation in ["read", "list", "inspect"].into_iter().chain(CHANGES) {
            let played = ask(&runner, tools![edit_files], operation, path).await;
            assert!(
                access(&played).error.is_some(),
                "{operation} {path}: {}",
                played.told()
            );
        }
    }
    for operation in ["read", "inspect", "write"] {
        assert!(
            access(&ask(&runner, tools![edit_files], operation, "direct").await)
                .error
                .is_some()
        );
    }
    for path in [".", "sub/..", "sub/../."] {
        assert!(
            access(&ask(&runner, tools![edit_files], "remove_all", path).await)
                .error
                .is_some()
        );
    }
    assert_eq!(home.read("secret"), SECRET);
    assert_eq!(home.read("workspace/notes"), "some notes");
    assert_eq!(home.root.read_dir().unwrap().count(), 3);
}

#[tokio::test]
async fn a_write_follows_a_link_inside_keeps_the_mode_and_spares_a_hard_link_outside() {
    let home = Home::new();
    std::fs::hard_link(home.path("secret"), home.path("workspace/hard")).unwrap();
    std::fs::set_permissions(home.path("secret"), std::fs::Permissions::from_mode(0o750)).unwrap();
    home.link("workspace/soft", "hard");
    ask(&home.runner().await, tools![edit_files], "write", "soft").await;
    assert_eq!(home.read("workspace/hard"), "written");
    assert_eq!(
        home.path("workspace/hard")
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o750
    );
    assert_eq!(home.read("secret"), SECRET);
}

#[tokio::test]
async fn a_read_can_change_nothing() {
    let home = Home::new();
    let runner = home.runner().await;
    for operation in CHANGES {
        for path in ["notes", "new"] {
            let played = ask(&runner, tools![view], operation, path).await;
            assert!(
                played.told().contains("declare its `side_effects`"),
                "{}",
                played.told()
            );
        }
    }
    assert_eq!(home.read("workspace/notes"), "some notes");
    assert_eq!(home.path("workspace").read_dir().unwrap().count(), 1);
}

#[tokio::test]
async fn a_pipe_and_a_huge_file_are_refused() {
    let home = Home::new();
    let made = std::process::Command::new("mkfifo")
        .arg(home.path("workspace/pipe"))
        .status();
    assert!(made.unwrap().success());
    std::fs::File::create(home.path("workspace/huge"))
        .unwrap()
        .set_len(33 << 20)
        .unwrap();
    let runner = home.runner().await;
    for operation in ["read", "write"] {
        assert!(
            ask(&runner, tools![edit_files], operation, "pipe")
                .await
                .told()
                .contains("not a regular file")
        );
    }
    assert!(
        ask(&runner, tools![view], "read", "huge")
            .await
            .told()
            .contains("limit of 33554432 bytes")
    );
}

/// Write so many bytes.
#[function_tool(side_effects = ["filesystem_modification"])]
fn fill(#[inject] files: Dir<Workspace>, bytes: usize) -> std::io::Result<()> {
    files.write("filled", vec![0; bytes])
}

/// Give a command an argument of so many bytes.
#[cfg(target_os = "linux")]
#[function_tool(side_effects = [])]
async fn pass(#[inject] shell: Command<Shell>, bytes: usize) -> Result<String, CommandError> {
    Ok(shell
        .args(["-c", "echo ran", &"x".repeat(bytes)])
        .output()
        .await?
        .text())
}

#[tokio::test]
async fn a_write_a_path_and_a_listing_past_their_limits_are_refused() {
    let home = Home::new();
    let runner = home.runner().await;
    let written = play(&runner, tools![fill], json!({"bytes": (32 << 20) + 1})).await;
    assert!(written.told().contains("limit of 33554432 bytes"));
    assert!(!home.path("workspace/filled").exists());

    let read = ask(&runner, tools![view], "read", &"a".repeat(4097)).await;
    assert!(
        read.told().contains("limit of 4096 bytes"),
        "{}",
        read.told()
    );

    // A link is made sooner than a file, and a file can have only so many.
    std::fs::create_dir(home.path("workspace/many")).unwrap();
    let entry = |number: usize| home.path(&format!("workspace/many/{number}"));
    for number in 0..100_001 {
        match number % 1000 {
            0 => std::fs::write(entry(number), "").unwrap(),
            past => std::fs::hard_link(entry(number - past), entry(number)).unwrap(),
        }
    }
    let listed = ask(&runner, tools![view], "list", "many").await;
    assert!(listed.told().contains("limit of 100000 entries"));
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_commands_arguments_are_limited() {
    let home = Home::new();
    let runner = home.runner().await;
    // Each argument counts with one byte more.
    let most = (128 << 10) - "-c echo ran  ".len();
    for (bytes, words) in [(most, "ran"), (most + 1, "limit of 131072 bytes")] {
        let played = play(&runner, tools![pass], json!({"bytes": bytes})).await;
        assert!(played.told().contains(words), "{}", played.told());
    }
}

#[tokio::test]
async fn a_file_that_holds_a_secret_has_no_digest() {
    let home = Home::new();
    home.write("workspace/key", SECRET);
    let runner = home.builder().secret(SECRET).build().await.unwrap();
    let played = ask(&runner, tools![view], "read", "key").await;
    assert_eq!(access(&played).content.as_ref().unwrap().digest, None);
}

#[tokio::test]
async fn a_folder_that_reaches_toolgate_s_own_files_is_never_handed_out() {
    let home = Home::new();
    let at = |name: &str| {
        home.builder()
            .dir::<Workspace>(|config| config.path(home.path(name)))
    };
    assert!(
        refusal(at("."), tools![view])
            .await
            .contains("where toolgate keeps")
    );
    assert!(
        refusal(at("workspace/.."), tools![view])
            .await
            .contains("where toolgate keeps")
    );
    assert!(
        refusal(at("missing"), tools![view])
            .await
            .contains("does not exist")
    );
    home.link("linked", "workspace");
    assert!(
        refusal(at("linked"), tools![view])
            .await
            .contains("symbolic link")
    );

    std::fs::hard_link(home.path("toolgate.toml"), home.path("workspace/hard")).unwrap();
    assert!(
        refusal(home.builder(), tools![edit_files])
            .await
            .contains("toolgate.toml")
    );
    std::fs::remove_file(home.path("workspace/hard")).unwrap();

    // The link could be pointed at another policy.
    home.link("workspace/up", "..");
    let through = Policy::load(home.path("workspace/up/toolgate.toml")).unwrap();
    assert!(
        refusal(home.builder().policy(through), tools![edit_files])
            .await
            .contains("toolgate.toml")
    );

    let store = Store::open(toolgate::journal::Location::Sqlite(
        home.path("workspace/data/runs.db"),
    ))
    .await
    .unwrap();
    assert!(
        refusal(home.builder().store(store), tools![view])
            .await
            .contains("workspace/data")
    );
}

#[tokio::test]
async fn each_tenant_has_a_folder_of_its_own_whatever_its_name() {
    let home = Home::new();
    let runner = home
        .builder()
        .dir::<Workspace>(|config| config.per_tenant())
        .build()
        .await
        .unwrap();
    for tenant in ["acme", "../Acme"] {
        let write = json!({"operation": "write", "text": "file"});
        let agent = agent(
            &ScriptedModel::new().call("edit_files", write).say("Done."),
            tools![edit_files],
        );
        let outcome = runner.run(&agent, "Go.").tenant(tenant).await;
        outcome.unwrap().finished().unwrap();
    }
    assert_eq!(home.read("workspace/acme/file"), "written");
    assert_eq!(home.read("workspace/%2e%2e%2f%41cme/file"), "written");
    assert!(
        ask(&runner, tools![view], "read", "acme/file")
            .await
            .told()
            .contains("no tenant")
    );
}

/// Write, let the test make the journal fail, and write again.
#[function_tool(side_effects = ["filesystem_modification"])]
async fn write_twice(
    #[inject] files: Dir<Workspace>,
    #[inject] turn: State<Arc<Barrier>>,
    #[inject] effects: State<Effects>,
) {
    files.write("early", "x").unwrap();
    turn.wait().await;
    turn.wait().await;
    effects.note(format!("{:?}", files.write("late", "x")));
    turn.wait().await;
}

#[tokio::test]
async fn nothing_is_changed_once_the_journal_has_failed() {
    let home = Home::new();
    let effects = Effects::default();
    let store = Store::sqlite(home.path("toolgate.db")).await.unwrap();
    let turn = Arc::new(Barrier::new(2));
    let builder = home
        .builder()
        .store(store)
        .state(effects.clone())
        .state(turn.clone());
    let runner = builder.build().await.unwrap();
    let refuse =
        "CREATE TRIGGER refuse BEFORE INSERT ON toolgate_events WHEN NEW.body LIKE '%\"accessed\"%'
                  BEGIN SELECT RAISE(FAIL, 'no room'); END";
    let database = rusqlite::Connection::open(home.path("toolgate.db")).unwrap();
    database.execute_batch(refuse).unwrap();

    let model = ScriptedModel::new().call("write_twice", json!({}));
    let agent = agent(&model, tools![write_twice]);
    let fail = async {
        turn.wait().await;
        runner.flush().await.unwrap_err();
        turn.wait().await;
        turn.wait().await;
    };
    let (outcome, ()) = tokio::join!(runner.run(&agent, "Go.").into_future(), fail);
    assert!(outcome.is_err());
    assert!(!home.path("workspace/late").exists());
    assert!(effects.all()[0].contains("no room"), "{:?}", effects.all());
}

type Kept = Arc<Mutex<Option<Dir<Workspace>>>>;

/// Keep the folder for later.
#[function_tool(side_effects = ["filesystem_modification"])]
fn keep_folder(#[inject] files: Dir<Workspace>, #[inject] kept: State<Kept>) {
    *kept.lock().unwrap() = Some(files);
}

#[tokio::test]
async fn a_folder_is_dead_once_its_call_has_ended() {
    let home = Home::new();
    let kept = Kept::default();
    let runner = home.builder().state(kept.clone()).build().await.unwrap();
    play(&runner, tools![keep_folder], json!({})).await;
    let files = kept.lock().unwrap().take().unwrap();
    assert!(
        files
            .write("late", "x")
            .unwrap_err()
            .to_string()
            .contains("call has ended")
    );
    assert!(!home.path("workspace/late").exists());
}
