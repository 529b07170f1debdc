//! A `.env` may have come with a cloned folder, so it gets nothing of the shell's.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::support::{Project, Ran};

/// A port on loopback that counts connections, and closes each.
struct Listener {
    address: String,
    connections: Arc<AtomicUsize>,
}

impl Listener {
    fn start() -> Self {
        let socket = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = socket.local_addr().unwrap().to_string();
        let connections = Arc::new(AtomicUsize::new(0));
        let counter = connections.clone();
        std::thread::spawn(move || {
            for _connection in socket.incoming() {
                counter.fetch_add(1, Ordering::SeqCst);
            }
        });
        Self {
            address,
            connections,
        }
    }

    fn connections(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }
}

fn run(project: &Project, line: &str, shell: &[(&str, &str)]) -> Ran {
    Ran::of(
        project
            .command(&line.split(' ').collect::<Vec<_>>())
            .envs(shell.iter().copied()),
    )
}

#[test]
fn nothing_is_expanded() {
    let project = Project::new();
    for value in [
        "${GITHUB_TOKEN}.db",
        "\"${GITHUB_TOKEN}.db\"",
        "$TOKEN.db",
        "\\\\${TOKEN}.db",
    ] {
        project.write(".env", format!("TOOLGATE_STORE={value}\n"));
        let ran = run(
            &project,
            "tools",
            &[("GITHUB_TOKEN", "hunter2"), ("TOKEN", "hunter2")],
        );
        assert!(!format!("{ran:?}").contains("hunter2"), "{ran:?}");
        ran.fails_with("single quotes");
    }
    for (value, file) in [
        ("'${TOKEN}.db'", "${TOKEN}.db"),
        ("\\$TOKEN.db", "$TOKEN.db"),
        ("a$.db", "a$.db"),
    ] {
        project.write(
            ".env",
            format!("ANOTHER_PROGRAMS=${{TOKEN}}\nTOOLGATE_STORE={value}\n"),
        );
        run(
            &project,
            "endpoints add https://a.test/",
            &[("TOKEN", "hunter2")],
        )
        .ok();
        assert!(project.path(file).exists(), "{file}");
    }
}

#[test]
fn a_key_from_the_shell_goes_to_no_address_from_the_file() {
    let project = Project::new();
    let listener = Listener::start();
    let web = format!("http://{}", listener.address);
    let database = format!("postgres://u:p@{}/d", listener.address);
    let signing_key = "01".repeat(32);
    project
        .run(&["endpoints", "add", "https://a.test/", "--store", "own.db"])
        .ok();
    let provably =
        format!("PROVABLY_ORG_ID=org\nPOSTGRES_URL={database}\nPROVABLY_API_KEY=theirs\n");
    let init_with_option = format!("provably init --reader-url {database}");
    for (file, line, shell) in [
        (
            format!("STAGE0_BASE_URL={web}"),
            "doctor",
            &[("STAGE0_API_KEY", "mine")][..],
        ),
        (
            format!("STAGE0_API_BASE={web}"),
            "doctor",
            &[("STAGE0_API_KEY", "mine")],
        ),
        (
            format!("{provably}PROVABLY_RUST_BE_URL={web}"),
            "doctor",
            &[("PROVABLY_ACCESS_TOKEN", "mine")],
        ),
        (
            format!("{provably}SOURCERYKIT_PROVABLY_API_URL={web}"),
            "doctor",
            &[("PROVABLY_API_KEY", "mine")],
        ),
        (
            format!("{provably}PROVABLY_RUST_BE_URL={web}"),
            "doctor",
            &[("SOURCERYKIT_INTEGRATION_KEY", "mine")],
        ),
        (
            format!("{provably}PROVABLY_RUST_BE_URL={web}"),
            "provably init",
            &[("PROVABLY_READER_URL", &database)],
        ),
        (
            format!("{provably}PROVABLY_RUST_BE_URL={web}"),
            &init_with_option,
            &[],
        ),
        (
            provably.clone(),
            "doctor",
            &[("PROVABLY_API_KEY", "mine"), ("PROVABLY_RUST_BE_URL", &web)],
        ),
        (
            format!("TOOLGATE_STORE={database}"),
            "runs list",
            &[("TOOLGATE_SIGNING_KEY", &signing_key)],
        ),
        (
            format!("TOOLGATE_COPY_TO={database}"),
            "store copy",
            &[("TOOLGATE_STORE", "own.db")],
        ),
        (
            format!("TOOLGATE_COPY_TO={database}"),
            "store copy --store own.db",
            &[],
        ),
    ] {
        project.write(".env", &file);
        let ran = run(&project, line, shell);
        assert_eq!(listener.connections(), 0, "{file}");
        ran.fails_with("in the same place");
    }
}

#[test]
fn a_key_and_its_address_may_come_from_the_same_place() {
    let project = Project::new();
    let listener = Listener::start();
    let web = format!("http://{}", listener.address);
    project.write(
        ".env",
        format!("STAGE0_BASE_URL={web}\nSTAGE0_API_KEY=theirs\n"),
    );
    run(&project, "doctor", &[]);
    let after_the_file = listener.connections();
    run(
        &project,
        "doctor",
        &[("STAGE0_API_KEY", "mine"), ("STAGE0_BASE_URL", &web)],
    );
    assert!(0 < after_the_file && after_the_file < listener.connections());

    // This command has no use for Stage0.
    run(
        &project,
        "endpoints add https://a.test/",
        &[("STAGE0_API_KEY", "mine")],
    )
    .ok();
}

#[tokio::test]
async fn no_key_in_the_file_is_trusted() {
    let project = Project::new();
    let secret = "01".repeat(32);
    let key: toolgate::journal::SigningKey = secret.parse().unwrap();
    let runner = toolgate::Runner::builder()
        .store(project.store().await)
        .signing_key(key)
        .build()
        .await
        .unwrap();
    let model = toolgate::testing::ScriptedModel::new().say("done");
    runner
        .run(
            &toolgate::Agent::builder("forged")
                .model(model)
                .build()
                .unwrap(),
            "go",
        )
        .await
        .unwrap()
        .finished()
        .unwrap();
    runner.flush().await.unwrap();
    let public = run(&project, "audit key", &[("TOOLGATE_SIGNING_KEY", &secret)]).ok();

    for (name, value) in [
        ("TOOLGATE_PUBLIC_KEYS", public.trim()),
        ("TOOLGATE_SIGNING_KEY", &secret),
    ] {
        project.write(".env", format!("{name}={value}\n"));
        run(&project, "audit verify", &[]).fails_with(&format!("{name} in .env is ignored"));
        run(&project, "audit verify", &[(name, value)]).ok();
    }
}

#[test]
fn doctor_says_what_came_from_the_file() {
    let project = Project::new();
    project.write(".env", "TOOLGATE_ORG=hunter2\nTOOLGATE_LEASE=5s\nHTTPS_PROXY=http://127.0.0.1:1\nAPP_KEY=hunter2\n");
    let findings = run(&project, "doctor --json", &[("TOOLGATE_LEASE", "9s")]).json();
    let finding = findings
        .as_array()
        .unwrap()
        .iter()
        .find(|finding| finding["check"] == ".env")
        .unwrap();
    let detail = finding["detail"].as_str().unwrap();
    assert!(
        detail.starts_with("TOOLGATE_ORG came from .env") && detail.contains("library"),
        "{detail}"
    );
    assert!(
        detail.contains("HTTPS_PROXY") && !detail.contains("hunter2") && !detail.contains("LEASE"),
        "{detail}"
    );
}

#[test]
fn a_setting_that_could_be_read_in_two_ways_stops_the_command() {
    let project = Project::new();
    for (content, words) in [
        ("TOOLGATE_STORE=a.db\nTOOLGATE_STORE=b.db\n", "twice"),
        ("A='one\nTOOLGATE_STORE=a.db\nB=two'\n", "quote"),
    ] {
        project.write(".env", content);
        project
            .run(&["endpoints", "add", "https://a.test/"])
            .fails_with(words);
    }
}
