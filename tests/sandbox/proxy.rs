//! A command that declares endpoints reaches those, through the proxy, and nothing else.

use toolgate::record::{Ending, Intercept};

use super::*;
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
