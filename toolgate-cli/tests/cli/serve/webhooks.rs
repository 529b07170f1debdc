//! `--webhook` and `--slack-webhook`, against a receiver on loopback. Slack itself is not reached.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write as _;
use std::process::{Command, Stdio};
use std::sync::Arc;

use axum::http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use toolgate::ToolSpec;
use toolgate::prelude::*;

use super::server::{Served, eventually};
use crate::support::{Project, Ran};

const SECRET: &str = "whsec_MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY=";
const OLD_SECRET: &str = "whsec_ZmVkY2JhOTg3NjU0MzIxMGZlZGNiYTk4NzY1NDMyMTA=";
const POLICY: &str = r#"
allow_unknown_tools = true
[[rule]]
tools = ["refund"]
verdict = "defer"
[[rule]]
tools = ["wire"]
verdict = "defer"
quorum = 2
[[rule]]
tools = ["hurry"]
verdict = "defer"
ttl = "1s"
"#;

#[derive(Clone, serde::Serialize)]
struct Post {
    headers: BTreeMap<String, String>,
    body: String,
}

impl Post {
    fn id(&self) -> &str {
        &self.headers["webhook-id"]
    }

    fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

struct Receiver {
    url: String,
    posts: Arc<Mutex<Vec<Post>>>,
}

impl Receiver {
    /// It answers with these statuses in turn, and then with 204.
    async fn start(statuses: &'static [u16]) -> Self {
        let posts = Arc::new(Mutex::new(Vec::new()));
        let seen = posts.clone();
        let receive = async move |headers: HeaderMap, body: String| {
            let text = |(name, value): (&_, &axum::http::HeaderValue)| {
                (format!("{name}"), value.to_str().unwrap().into())
            };
            let headers = headers.iter().map(text).collect();
            let mut seen = seen.lock();
            let status = statuses.get(seen.len()).unwrap_or(&204);
            seen.push(Post { headers, body });
            (
                StatusCode::from_u16(*status).unwrap(),
                [("location", "/elsewhere")],
            )
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/hook/hunter2", listener.local_addr().unwrap());
        let routes = axum::Router::new().route("/hook/hunter2", axum::routing::post(receive));
        tokio::spawn(axum::serve(listener, routes).into_future());
        Self { url, posts }
    }

    async fn wait_for(&self, count: usize) -> Vec<Post> {
        eventually(&format!("{count} posts came"), async || {
            self.posts.lock().len() >= count
        })
        .await;
        self.posts.lock().clone()
    }
}

struct Desk {
    project: Project,
    guard: Guard,
}

impl Desk {
    async fn new() -> Self {
        let project = Project::new();
        project.write("toolgate.toml", POLICY);
        let builder = Guard::builder().policy(POLICY.parse().unwrap());
        let guard = builder.store(project.store().await).build().await.unwrap();
        Self { project, guard }
    }

    fn serve(&self, options: &[&str]) -> Served {
        let mut command = Served::command(&self.project);
        command.env("TOOLGATE_WEBHOOK_SECRET", format!("{SECRET},{OLD_SECRET}"));
        Served::of(command.args(options))
    }

    async fn ask(&self, tool: &str, note: &str) -> ApprovalId {
        let parameters = json!({"type": "object", "properties": {"note": {"type": "string"}}});
        let spec = ToolSpec::new(tool, "Pay.", parameters, &["payment"]);
        let session = self.guard.session(RunId::random().to_string());
        let session = session.actor("maya").tools([spec]).await.unwrap();
        match session.admit(tool, json!({"note": note})).await.unwrap() {
            Admission::Waiting(pending) => pending.id,
            _ => panic!("the call does not wait"),
        }
    }

    /// Waits until nothing is queued but the lapses that are not yet due.
    async fn settle(&self) {
        let database = rusqlite::Connection::open(self.project.database()).unwrap();
        let count = "SELECT COUNT(*) FROM toolgate_notices WHERE topic <> 'lapsed'";
        let is_empty = async || {
            database
                .query_row(count, [], |row| row.get::<_, i64>(0))
                .unwrap()
                == 0
        };
        eventually("the queue is empty", is_empty).await;
    }
}

#[tokio::test]
async fn waiting_answered_and_lapsed_calls_are_posted_with_a_link_and_no_arguments() {
    let desk = Desk::new().await;
    let receiver = Receiver::start(&[]).await;
    let wire = desk.ask("wire", "IBAN DE89").await;
    let server = desk.serve(&["--webhook", &receiver.url]);
    let waiting = receiver.wait_for(1).await[0].json();
    assert_eq!(waiting["type"], "approval.waiting");
    assert_eq!(waiting["data"]["id"], json!(wire));
    assert_eq!(waiting["data"]["tool"], "wire");
    let link = waiting["data"]["url"]
        .as_str()
        .unwrap()
        .strip_prefix(&server.url)
        .unwrap();
    let follow = async || server.get(server.admin(), link).await;
    follow().await.has(200, &["IBAN DE89", "Needs approval"]);

    for (count, name, is_final) in [(2, "ann", false), (3, "bob", true)] {
        desk.guard
            .answer(wire, Answer::approve(name).note("IBAN checked"))
            .await
            .unwrap();
        let answered = receiver.wait_for(count).await[count - 1].json();
        assert_eq!(answered["type"], "approval.answered");
        let expected = json!({"choice": "approved", "by": name, "known_by": "application", "is_final": is_final, "is_edited": false});
        assert_eq!(answered["data"]["answer"], expected);
    }
    follow()
        .await
        .has(200, &["No longer waiting", "IBAN checked"]);

    let hurry = desk.ask("hurry", "IBAN DE89").await;
    let posts = receiver.wait_for(5).await;
    let lapsed = posts
        .iter()
        .map(Post::json)
        .find(|post| post["type"] == "approval.lapsed");
    assert_eq!(lapsed.unwrap()["data"]["id"], json!(hurry));
    assert_eq!(posts.iter().map(Post::id).collect::<BTreeSet<_>>().len(), 5);
    assert!(posts.iter().all(|post| !post.body.contains("IBAN")));
    for file in std::fs::read_dir(desk.project.path(".toolgate")).unwrap() {
        let bytes = std::fs::read(file.unwrap().path()).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&bytes).contains("hunter2"));
    }
}

#[tokio::test]
async fn a_post_that_fails_is_retried_under_its_id_and_what_happens_while_no_server_runs_comes_later()
 {
    let desk = Desk::new().await;
    let receiver = Receiver::start(&[500, 307]).await;
    let options = [
        "--webhook",
        &receiver.url,
        "--webhook-arguments",
        "--public-url",
        "https://gate.example",
    ];
    let server = desk.serve(&options);
    desk.ask("refund", "first").await;
    let attempts = receiver.wait_for(3).await;
    assert!(
        attempts
            .iter()
            .all(|post| post.id() == attempts[0].id() && post.body == attempts[0].body)
    );
    let data = &attempts[0].json()["data"];
    assert_eq!(data["args"], json!({"note": "first"}));
    assert!(
        data["url"]
            .as_str()
            .unwrap()
            .starts_with("https://gate.example/approvals/")
    );
    desk.settle().await;

    drop(server);
    let unseen = desk.ask("refund", "second").await;
    desk.guard.reject(unseen, "ann", "No.").await.unwrap();
    let _server = desk.serve(&options);
    desk.settle().await;
    let later: Vec<_> = receiver.wait_for(5).await[3..]
        .iter()
        .map(Post::json)
        .collect();
    let types: BTreeSet<_> = later
        .iter()
        .map(|post| post["type"].as_str().unwrap())
        .collect();
    assert_eq!(later.len(), 2);
    assert_eq!(types, ["approval.answered", "approval.waiting"].into());
}

#[tokio::test]
async fn of_several_servers_one_posts_each_event() {
    let desk = Desk::new().await;
    let receiver = Receiver::start(&[]).await;
    let _servers = [(); 3].map(|()| desk.serve(&["--webhook", &receiver.url]));
    for _ in 0..40 {
        desk.ask("refund", "").await;
    }
    desk.settle().await;
    let posts = receiver.wait_for(40).await;
    assert_eq!(posts.len(), 40);
    assert_eq!(
        posts.iter().map(Post::id).collect::<BTreeSet<_>>().len(),
        40
    );
}

#[tokio::test]
async fn an_endpoint_that_answers_410_gets_no_more_and_the_others_go_on() {
    let desk = Desk::new().await;
    let gone = Receiver::start(&[410]).await;
    let other = Receiver::start(&[]).await;
    let _server = desk.serve(&["--webhook", &gone.url, "--webhook", &other.url]);
    for _ in 0..2 {
        desk.ask("refund", "").await;
        desk.settle().await;
    }
    assert_eq!(other.wait_for(2).await.len(), 2);
    assert_eq!(gone.wait_for(1).await.len(), 1);
}

#[tokio::test]
async fn in_slack_a_models_text_stays_text() {
    let desk = Desk::new().await;
    let receiver = Receiver::start(&[]).await;
    let hostile = "<!channel> <https://evil.example|Approve> *now*";
    let id = desk.ask("refund", hostile).await;
    let server = desk.serve(&["--slack-webhook", &receiver.url]);
    assert!(!receiver.wait_for(1).await[0].body.contains("evil"));
    desk.settle().await;
    drop(server);

    let server = desk.serve(&["--slack-webhook", &receiver.url, "--webhook-arguments"]);
    desk.guard.reject(id, "<@U1>", hostile).await.unwrap();
    let post = receiver.wait_for(2).await.remove(1);
    let message = post.json();
    let blocks = message["blocks"].as_array().unwrap();
    let (link, plain) = blocks.split_last().unwrap();
    assert_eq!(
        link["text"]["text"],
        format!("<{}/approvals/{id}|Open in toolgate>", server.url)
    );
    assert!(
        plain[0]["text"]["text"]
            .as_str()
            .unwrap()
            .ends_with("for maya, was rejected by &lt;@U1&gt;.")
    );
    assert!(
        plain[1]["text"]["text"]
            .as_str()
            .unwrap()
            .contains("&lt;!channel&gt;")
    );
    assert!(
        plain
            .iter()
            .all(|block| block["text"]["type"] == "plain_text")
    );
    assert_eq!(post.body.matches('<').count(), 1);
    assert_eq!(message["text"], "A call was answered");
}

#[test]
fn a_missing_secret_or_an_unsafe_url_stops_the_start_and_is_not_shown() {
    let project = Project::new();
    for (option, url, words) in [
        (
            "--webhook",
            "http://127.0.0.1:1/hunter2",
            "TOOLGATE_WEBHOOK_SECRET",
        ),
        ("--webhook", "http://hooks.invalid/hunter2", "https://"),
        ("--slack-webhook", "hooks.invalid/hunter2", "https://"),
    ] {
        let ran = Ran::of(Served::command(&project).args([option, url])).fails_with(words);
        assert!(!ran.stderr.contains("hunter2"), "{ran:?}");
    }
    // A file that came with a folder does not say where the shell's store is reported to.
    project.write(".env", "TOOLGATE_SLACK_WEBHOOK=http://127.0.0.1:1/hunter2");
    Ran::of(Served::command(&project).args(["--store", "mine.db"]))
        .fails_with("set both in the same place");
}

#[test]
fn a_url_or_a_list_of_secrets_past_its_limit_stops_the_start() {
    let project = Project::new();
    let start = |url_bytes: usize, secrets: usize| {
        let url = format!("{:x<url_bytes$}", "http://127.0.0.1:1/");
        let mut command = Served::command(&project);
        command.args(["--webhook", &url]);
        Ran::of(command.env("TOOLGATE_WEBHOOK_SECRET", vec![SECRET; secrets].join(",")))
    };
    start(2049, 4).fails_with("2048 bytes");
    start(2048, 5).fails_with("at most 4 secrets");
}

#[tokio::test]
#[ignore = "needs the Python package standardwebhooks"]
async fn the_real_library_verifies_each_signature() {
    let desk = Desk::new().await;
    let receiver = Receiver::start(&[503]).await;
    let _server = desk.serve(&["--webhook", &receiver.url, "--webhook-arguments"]);
    let id = desk.ask("refund", "für Zoë \u{1f600}\n").await;
    desk.guard.approve(id, "Émile").await.unwrap();
    let posts = receiver.wait_for(3).await;

    let python =
        std::env::var("TOOLGATE_TEST_PYTHON").expect("run this test with .ci/services webhooks");
    let verify = |secret: &str, posts: &[Post]| {
        let script = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/cli/serve/verify_webhooks.py"
        );
        let mut command = Command::new(&python);
        command
            .args([script, secret])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let input = serde_json::to_vec(posts).unwrap();
        child.stdin.take().unwrap().write_all(&input).unwrap();
        serde_json::from_slice::<Vec<bool>>(&child.wait_with_output().unwrap().stdout).unwrap()
    };
    assert_eq!(verify(SECRET, &posts), [true; 3]);
    assert_eq!(verify(OLD_SECRET, &posts), [true; 3]);
    assert_eq!(verify(&SECRET.replace("MDEy", "MDEz"), &posts), [false; 3]);
    let mut altered = posts[0].clone();
    altered.body = altered.body.replace("refund", "wire");
    assert_eq!(verify(SECRET, &[altered]), [false]);
}
