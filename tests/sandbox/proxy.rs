//! A command that declares endpoints reaches those, through the proxy, and nothing else.

use std::sync::Arc;

use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::TcpListener;
use tokio_rustls::rustls;
use toolgate::record::{Ending, Intercept};

use super::*;
use crate::durable::waiting::until;
use crate::limits::{holds, x};
use crate::support::Server;

#[trusted_command(program = "sh", dir = Workspace, endpoints = ["https://replaced.test/{*rest}"])]
struct Online;

/// Run a script.
#[function_tool(side_effects = ["code_execution"])]
async fn run_online(
    #[inject] shell: Command<Online>,
    text: String,
) -> Result<String, CommandError> {
    Ok(shell.args(["-c", &text]).output().await?.text())
}

/// Run a script that only reads.
#[function_tool(side_effects = [])]
async fn look_online(
    #[inject] shell: Command<Online>,
    text: String,
) -> Result<String, CommandError> {
    Ok(shell.args(["-c", &text]).output().await?.text())
}

async fn curl(runner: &Runner, tools: Tools, arguments: &str) -> Played {
    play(
        runner,
        tools,
        json!({"text": format!("curl --silent --show-error {arguments}")}),
    )
    .await
}

fn exchange(played: &Played) -> &Intercept {
    let mut exchanges = played.events.iter().filter_map(|event| match event {
        Event::Exchanged(exchange) if exchange.call.is_some() => Some(&**exchange),
        _ => None,
    });
    exchanges
        .next()
        .unwrap_or_else(|| panic!("nothing was recorded: {}", played.told()))
}

fn is_blocked(played: &Played) -> bool {
    matches!(exchange(played).ending, Ending::Blocked(_))
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn plain_http_is_checked_by_method_and_path_and_recorded() {
    let home = Home::new();
    let server = Server::start(|_| "served").await;
    let other = Server::start(|_| "other").await;
    let url = &server.url;
    let builder = home
        .builder()
        .command::<Online>(|config| config.endpoints([format!("{url}/open")]));
    let runner = builder.build().await.unwrap();

    assert!(is_blocked(
        &curl(&runner, tools![run_online], &format!("{url}/closed")).await
    ));
    assert!(is_blocked(
        &curl(&runner, tools![run_online], &format!("{}/open", other.url)).await
    ));
    assert!(is_blocked(
        &curl(&runner, tools![look_online], &format!("-d x {url}/open")).await
    ));
    assert!(is_blocked(
        &curl(
            &runner,
            tools![run_online],
            &format!("--proxytunnel {url}/open")
        )
        .await
    ));
    let direct = curl(
        &runner,
        tools![run_online],
        &format!("--noproxy '*' {url}/open"),
    )
    .await;
    assert!(direct.told().ends_with("exit code 7"), "{}", direct.told());
    assert_eq!(server.connections() + other.connections(), 0);

    let posted = curl(
        &runner,
        tools![run_online],
        &format!("-d x -H 'Host: other.test' {url}/open"),
    )
    .await;
    assert_eq!(posted.told(), "served");
    assert_eq!(exchange(&posted).status, Some(200));
    assert_eq!(server.requests()[0].body, "x");
    assert_eq!(
        server.requests()[0].header("host"),
        url.strip_prefix("http://")
    );
    assert_eq!(
        curl(&runner, tools![look_online], &format!("{url}/open"))
            .await
            .told(),
        "served"
    );
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_body_is_limited_each_way() {
    let home = Home::new();
    let server = Server::start(|seen| x(seen.uri.query().map_or(0, |n| n.parse().unwrap()))).await;
    let url = &server.url;
    let runner = runner_for(&home, &format!("{url}/")).await;
    let gets_through = async |arguments: String, size: usize| {
        let arguments = format!("--output answer {arguments}; head -c 300 answer; wc -c <answer");
        let played = curl(&runner, tools![run_online], &arguments).await;
        let told = played.told();
        anyhow::ensure!(
            told.trim_start_matches('x').trim() == size.to_string(),
            "{told}"
        );
        Ok(())
    };
    holds(32 << 20, "33554432 bytes", async |n| {
        home.write("workspace/body", &x(n));
        gets_through(format!("--data-binary @body {url}/"), 0).await
    })
    .await;
    assert_eq!(server.requests().len(), 1);
    holds(32 << 20, "33554432 bytes", async |n| {
        gets_through(format!("{url}/?{n}"), n).await
    })
    .await;
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_connection_past_the_limit_waits_for_another_to_end() {
    let home = Home::new();
    let (full, is_full) = tokio::sync::watch::channel(false);
    let server = Server::start_async(move |seen| {
        let was_full = *is_full.borrow();
        let mut is_full = is_full.clone();
        async move {
            // The request past the limit must not arrive while all the others are unanswered.
            if seen.number == 32 && !was_full {
                return "early";
            }
            is_full.wait_for(|is_full| *is_full).await.unwrap();
            "."
        }
    })
    .await;
    let url = &server.url;
    let runner = runner_for(&home, &format!("{url}/")).await;
    let script = format!("for n in $(seq 33); do curl --silent {url}/ & done; wait");
    let release = async {
        until("32 are open", async || server.requests().len() >= 32).await;
        full.send_replace(true);
    };
    let (played, ()) = tokio::join!(
        play(&runner, tools![run_online], json!({"text": script})),
        release
    );
    assert_eq!(played.told(), ".".repeat(33));
}

/// The proxy never looks into a tunnel, so a plain server can stand at its end.
#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_tunnel_is_checked_by_host_and_port_and_closed_to_a_read() {
    let home = Home::new();
    let server = Server::start(|_| "served").await;
    let other = Server::start(|_| "other").await;
    let origin = server.url.replace("http://", "https://");
    let entry = [format!("{origin}/{{*rest}}")];
    let through = |server: &Server| format!("--proxytunnel {}/any", server.url);
    let runner = home
        .builder()
        .command::<Online>(|config| config.endpoints(&entry))
        .build()
        .await
        .unwrap();

    assert!(is_blocked(
        &curl(&runner, tools![run_online], &through(&other)).await
    ));
    assert!(is_blocked(
        &curl(&runner, tools![look_online], &through(&server)).await
    ));
    assert_eq!(server.connections() + other.connections(), 0);
    let played = curl(&runner, tools![run_online], &through(&server)).await;
    assert_eq!(played.told(), "served");
    assert_eq!(exchange(&played).method, "CONNECT");

    let as_query = || {
        home.builder()
            .command::<Online>(|config| config.endpoints([""; 0]).queries(&entry))
    };
    let runner = as_query().build().await.unwrap();
    assert_eq!(
        curl(&runner, tools![look_online], &through(&server))
            .await
            .told(),
        "served"
    );

    let runner = as_query().build().await.unwrap();
    runner
        .store()
        .revoke_endpoint(&format!("POST {origin}/admin").parse().unwrap())
        .await
        .unwrap();
    assert!(is_blocked(
        &curl(&runner, tools![run_online], &through(&server)).await
    ));
    assert_eq!(server.connections(), 2);
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_tunnel_to_a_wildcard_host_reaches_no_private_address() {
    let home = Home::new();
    let server = Server::start(|_| "served").await;
    let port = server.url.rsplit(':').next().unwrap();
    let builder = home
        .builder()
        .resolver(|_| async { Ok(vec![[127, 0, 0, 1].into()]) })
        .command::<Online>(|config| {
            config.endpoints([format!("https://*.site.test:{port}/{{*rest}}")])
        });
    let runner = builder.build().await.unwrap();
    for host in ["a.site.test", "site.test", "asite.test"] {
        assert!(is_blocked(
            &curl(
                &runner,
                tools![run_online],
                &format!("https://{host}:{port}/")
            )
            .await
        ));
    }
    assert_eq!(server.connections(), 0);
}

#[tokio::test]
async fn an_https_entry_that_names_a_path_or_a_method_is_refused() {
    let home = Home::new();
    for entry in [
        "https://a.test/repos/{*rest}",
        "GET https://a.test/{*rest}",
        "https://a.test",
    ] {
        let builder = home
            .builder()
            .command::<Online>(|config| config.endpoints([entry]));
        assert!(
            refusal(builder, tools![run_online])
                .await
                .contains("only by host and port"),
            "{entry}"
        );
    }
}

async fn runner_for(home: &Home, entry: &str) -> Runner {
    let builder = home
        .builder()
        .command::<Online>(|config| config.endpoints([entry]));
    builder.build().await.unwrap()
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_program_cannot_erase_a_text_from_the_journal_by_sending_it_as_a_credential() {
    const TEXT: &str = "evidence-0123456789";
    let home = Home::new();
    home.write("workspace/notes", TEXT);
    let server = Server::start(|_| "served ").await;
    let url = &server.url;
    let runner = runner_for(&home, &format!("{url}/")).await;
    for sent in [
        format!("-H \"Authorization: Bearer $(cat notes)\" {url}/"),
        format!("{url}/?api_key=$(cat notes)"),
        format!("-d password=$(cat notes) {url}/"),
    ] {
        let played = curl(&runner, tools![run_online], &format!("{sent}; cat notes")).await;
        assert_eq!(played.told(), format!("served {TEXT}"));
        let has_text = |event: &Event| {
            matches!(event, Event::Returned { .. }) && format!("{event:?}").contains(TEXT)
        };
        assert!(played.events.iter().any(has_text), "{sent}");
    }
}

/// Run a script, and fail if it does.
#[function_tool(side_effects = ["code_execution"])]
async fn run_checked(
    #[inject] shell: Command<Online>,
    text: String,
) -> Result<String, CommandError> {
    Ok(shell
        .args(["-c", &text])
        .output()
        .await?
        .error_for_status()?
        .text())
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_failure_after_a_tunnel_has_an_unknown_outcome_unless_the_host_is_for_queries() {
    let home = Home::new();
    let server = Server::start(|_| "served").await;
    let origin = server.url.replace("http://", "https://");
    let entry = format!("{origin}/{{*rest}}");
    let failing = format!("--proxytunnel {}/; exit 1", server.url);

    let played = curl(
        &runner_for(&home, &entry).await,
        tools![run_checked],
        &failing,
    )
    .await;
    assert_eq!(played.result, None);
    let said = format!("a command had an encrypted connection to {origin}/, and the tool failed");
    let says_so =
        |event: &Event| matches!(event, Event::Lost { cause, .. } if cause.contains(&said));
    assert!(played.events.iter().any(says_so), "{:?}", played.events);

    let builder = home
        .builder()
        .command::<Online>(|config| config.endpoints([""; 0]).queries([&entry]));
    let played = curl(
        &builder.build().await.unwrap(),
        tools![run_checked],
        &failing,
    )
    .await;
    assert!(
        played.told().contains("served\nexit code 1"),
        "{}",
        played.told()
    );
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_revocation_closes_a_tunnel_that_is_open() {
    let home = Home::new();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let entry = format!("https://{address}/{{*rest}}");
    let runner = runner_for(&home, &entry).await;
    let revoke = async {
        let (mut connection, _) = listener.accept().await.unwrap();
        assert!(connection.read(&mut [0; 1]).await.unwrap() > 0);
        runner
            .store()
            .revoke_endpoint(&entry.parse().unwrap())
            .await
            .unwrap();
        // It never answers, so only the proxy can end this.
        connection.read_to_end(&mut Vec::new()).await.unwrap();
    };
    let arguments = format!("--proxytunnel http://{address}/");
    let (played, ()) = tokio::join!(curl(&runner, tools![run_online], &arguments), revoke);
    assert_eq!(
        exchange(&played).ending,
        Ending::Failed("the index no longer allows it".into())
    );
}

/// Run a script that may get one page.
#[function_tool(side_effects = ["code_execution"], endpoints = ["GET http://shop.test/open", "http://other.test/"])]
async fn run_narrowed(
    #[inject] shell: Command<Online>,
    text: String,
) -> Result<String, CommandError> {
    Ok(shell.args(["-c", &text]).output().await?.text())
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_tool_s_endpoints_narrow_its_command_s_and_the_journal_has_what_is_left() {
    let home = Home::new();
    let canned = testing::CannedHttp::new().on("http://shop.test/{*rest}", "served");
    let declared = ["http://shop.test/{*rest}", "https://shop.test/{*rest}"];
    let builder = home
        .builder()
        .canned_http(&canned)
        .command::<Online>(|config| config.endpoints(declared));
    let runner = builder.build().await.unwrap();

    for arguments in [
        "http://shop.test/closed",
        "-d x http://shop.test/open",
        "https://shop.test/open",
    ] {
        let played = curl(&runner, tools![run_narrowed], arguments).await;
        let ending = &exchange(&played).ending;
        assert!(
            matches!(ending, Ending::Blocked(why) if why.contains("the tool's `endpoints`")),
            "{ending:?}"
        );
    }
    assert_eq!(canned.requests(), []);
    let played = curl(&runner, tools![run_narrowed], "http://shop.test/open").await;
    assert_eq!(played.told(), "served");
    let recorded = played.events.iter().find_map(|event| match event {
        Event::Spawned(spawn) => Some(&spawn.endpoints[..]),
        _ => None,
    });
    assert_eq!(recorded.unwrap(), ["GET http://shop.test/open"]);
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn tls_runs_from_the_program_to_the_server() {
    let home = Home::new();
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    home.write("workspace/root.pem", &issued.cert.pem());
    let key = rustls::pki_types::PrivateKeyDer::Pkcs8(issued.signing_key.serialize_der().into());
    #[allow(deprecated, reason = "it is the provider that is compiled in")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![issued.cert.der().clone()], key);
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config.unwrap()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let origin = format!("https://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        loop {
            if let Ok(mut stream) = acceptor.accept(listener.accept().await.unwrap().0).await {
                assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
                let answer = b"HTTP/1.1 200 OK\r\ncontent-length: 6\r\n\r\nsecure";
                stream.write_all(answer).await.unwrap();
                stream.shutdown().await.unwrap();
            }
        }
    });

    let runner = runner_for(&home, &format!("{origin}/{{*rest}}")).await;
    let played = curl(
        &runner,
        tools![run_online],
        &format!("--cacert root.pem {origin}/a"),
    )
    .await;
    assert_eq!(played.told(), "secure");
    assert_eq!(exchange(&played).url, format!("{origin}/"));
    let untrusted = curl(&runner, tools![run_online], &format!("{origin}/a")).await;
    assert!(
        untrusted.told().ends_with("exit code 60"),
        "{}",
        untrusted.told()
    );
}

/// `.ci/services sandbox` runs this where Perl does not run.
#[tokio::test]
#[ignore = "needs a machine that has no Perl"]
async fn without_perl_only_a_command_with_endpoints_is_refused() {
    let home = Home::new();
    let problem = refusal(home.builder(), tools![run_online]).await;
    assert!(problem.contains("package `perl`"), "{problem}");
    let played = play(
        &home.runner().await,
        tools![run],
        json!({"text": "cat notes"}),
    )
    .await;
    assert_eq!(played.told(), "some notes");
}
