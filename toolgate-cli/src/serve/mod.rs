//! `toolgate serve`: the dashboard, JSON APIs for sessions and approvals, metrics, and a Stage0-compatible `/check`.

mod access;
mod api;
mod budget;
mod check;
mod metrics;
mod outbound;
mod pages;
mod problem;
mod routes;
mod session_api;
mod view;
mod webhooks;

use std::io::IsTerminal as _;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, ensure};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use toolgate::journal::{Role, StoreError, Token};
use toolgate::listen::{self, Limits};
use toolgate::{Guard, GuardBuilder, Policy, Store};
use url::Url;

use self::access::{Access, oidc};
use self::budget::Budget;
use self::metrics::Counters;
use crate::output::{self, Output};
use crate::place::Place;

const FIRST_TOKEN: &str = "admin";
/// How long requests under way may take once the server is told to stop.
const GRACE: Duration = Duration::from_secs(10);
const INDEX_EVERY: Duration = Duration::from_secs(1);
const WATCH_EVERY: Duration = Duration::from_secs(5);
/// The pause between batches of a backlog, in which other processes get the write lock.
const BACKLOG_PAUSE: Duration = Duration::from_millis(10);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The address to listen on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7878")]
    listen: String,
    /// A host name that the server is reached by, beside localhost and IP addresses; may be repeated
    #[arg(long, value_name = "NAME", value_parser = access::host_name)]
    allow_host: Vec<String>,
    /// The address that people reach the server by, for links and single sign-on [default: the one it listens on]
    #[arg(long, value_name = "URL", value_parser = outbound::public_url)]
    public_url: Option<Url>,
    /// The policy file [default: toolgate.toml, else the built-in rules]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// How many connections are served at once; one past that replaces an idle one, or gets 503
    #[arg(long, value_name = "COUNT", default_value_t = Limits::DEFAULT.connections)]
    max_connections: NonZeroU16,
    /// How long a connection may stay idle, take over a request's headers, or leave an answer unread [default: 30s]
    #[arg(long, value_name = "SPAN", value_parser = header_timeout)]
    header_timeout: Option<Duration>,
    #[command(flatten)]
    webhooks: Box<webhooks::Options>,
    #[command(flatten)]
    oidc: Box<oidc::Options>,
}

fn header_timeout(text: &str) -> Result<Duration, &'static str> {
    let span = humantime::parse_duration(text)
        .ok()
        .filter(|span| !span.is_zero() && *span <= Duration::from_hours(24));
    span.ok_or("give a span above zero and of at most 24h, such as 30s")
}

/// What every request shares.
struct Shared {
    store: Store,
    guard: Guard,
    access: Access,
    counters: Counters,
    budget: Budget,
    /// The file that the policy is read from, or would be if it were there.
    policy_file: PathBuf,
    indexing: tokio::sync::Mutex<()>,
    /// Whether the store answered when it was last asked, which is about once a second.
    store_answers: AtomicBool,
}

type App = Arc<Shared>;

impl Shared {
    /// Takes a batch of new events into the counts and filters. Returns whether those are now up to date.
    async fn catch_up(&self) -> bool {
        let _alone = self.indexing.lock().await;
        let more = self.store.index_activity().await;
        // Indexing also fails on a damaged event or a busy lock, with a store that is there.
        let answers = more.is_ok() || self.store.tokens().await.is_ok();
        self.store_answers.store(answers, Ordering::Relaxed);
        more.inspect_err(|error| tracing::warn!("the overview and the filters are behind: {error}"))
            .is_ok_and(|more| !more)
    }
}

pub(crate) async fn run(options: Options, place: &Place, output: Output) -> anyhow::Result<()> {
    let policy_file = options.policy.clone().or_else(Policy::path_from_env);
    let policy_file = std::path::absolute(policy_file.unwrap_or_else(|| "toolgate.toml".into()))?;
    let policy = options.policy.map_or_else(Policy::from_env, Policy::load)?;
    let settings = GuardBuilder::settings_from_env()?;
    let listener = TcpListener::bind(&options.listen).await.with_context(|| {
        format!(
            "cannot listen on {:?} (give --listen a free address such as 127.0.0.1:8080)",
            options.listen
        )
    })?;
    let address = listener.local_addr()?;
    let endpoints = options.webhooks.endpoints()?;
    let gives_its_address = !endpoints.is_empty() || options.oidc.is_on();
    ensure!(
        !gives_its_address || options.public_url.is_some() || options.allow_host.is_empty(),
        "links and single sign-on need the address that people use; give --public-url, such as https://toolgate.example.com"
    );
    let public_url = match options.public_url {
        Some(url) => url,
        None => local_url(address).parse()?,
    };
    let single_sign_on = options.oidc.build(&public_url)?;
    let mut hosts = options.allow_host;
    hosts.extend(public_url.domain().map(str::to_owned));

    let store = place.open_or_create().await?;
    warn_of_unknown_names(&policy, &store).await?;
    let guard = settings
        .policy(policy)
        .store(store.clone())
        .for_other_programs()
        .build()
        .await?;
    let store = guard.store().clone();
    let access = Access::new(store.clone(), hosts, address.port(), single_sign_on);
    let app = Arc::new(Shared {
        store,
        guard,
        access,
        counters: Counters::default(),
        budget: Budget::default(),
        policy_file,
        indexing: Default::default(),
        store_answers: true.into(),
    });

    let stop = crate::signal::stop_requested()?;
    let posting = webhooks::Posting::start(endpoints, &app.store, &public_url).await?;
    greet(&app, address, output).await?;
    let checker = tokio::spawn(check_provider(app.clone()));
    let indexer = tokio::spawn(keep_index(app.clone()));
    let watcher = tokio::spawn(watch_sessions(app.clone()));
    let (stopping, stopped) = tokio::sync::oneshot::channel();
    let mut limits = Limits::DEFAULT;
    limits.connections = options.max_connections;
    limits.header_timeout = options.header_timeout.unwrap_or(limits.header_timeout);
    let routes = TowerToHyperService::new(routes::all(app.clone()));
    let server = tokio::spawn(listen::serve(listener, routes, limits, async {
        drop(stopped.await)
    }));

    stop.await;
    _ = stopping.send(());
    let (served, ()) = tokio::join!(tokio::time::timeout(GRACE, server), posting.stop(GRACE));
    if served.is_err() {
        output::note("warning: stopped with requests still under way");
    }
    checker.abort();
    indexer.abort();
    watcher.abort();
    Ok(app.guard.shutdown().await?)
}

/// Callers of `/check` bring tools that no runner has recorded, so a name that the store lacks may be no mistake.
async fn warn_of_unknown_names(policy: &Policy, store: &Store) -> anyhow::Result<()> {
    let tools = match store.tools().await {
        // The pages must still come up, to show what is wrong.
        Err(error @ StoreError::Damaged(_)) => {
            output::note(format_args!("warning: {error}"));
            return Ok(());
        }
        tools => tools?,
    };
    let tools = tools
        .into_iter()
        .filter_map(|spec| toolgate::Definition::new(spec).ok());
    if let Err(error) = policy.check(&tools.collect::<Vec<_>>()) {
        output::note(format_args!(
            "warning: the policy does not fit the tools in the store: {error}"
        ));
    }
    Ok(())
}

/// The server's address for a browser on this machine.
fn local_url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    format!("http://{address}")
}

/// An identity provider that is down does not keep the server from starting, since tokens work without it.
async fn check_provider(app: App) {
    if let Some(provider) = &app.access.single_sign_on
        && let Err(error) = provider.check().await
    {
        output::note(format_args!(
            "warning: single sign-on does not work yet: {error:#}"
        ));
    }
}

/// Says where the server is. If nobody has ever had a token for the pages, it makes the first.
async fn greet(app: &App, address: SocketAddr, output: Output) -> anyhow::Result<()> {
    if !address.ip().is_loopback() {
        output::note(
            "warning: tokens travel in the clear unless a proxy in front of this server provides HTTPS",
        );
    }
    let url = local_url(address);
    let token = first_token(app).await?;
    let link = token
        .as_ref()
        .map(|token| app.access.sessions.invite(Token::digest(token)))
        .transpose()?;
    let link = link.map(|code| format!("{url}/login?code={code}"));

    output.show(&serde_json::json!({"url": url, "sign_in": link, "token": token}), || {
        let mut lines = vec![format!("Listening on {url}")];
        lines.extend(link.iter().map(|link| format!("Sign in, once and within the hour: {link}")));
        lines.push(match &token {
            // Anything but a terminal may be a log that others read, long after the link is spent.
            Some(_) if !std::io::stdout().is_terminal() => {
                "For later, make a token with `toolgate tokens add NAME --role admin`.".into()
            }
            Some(token) => format!("Keep this token for `{FIRST_TOKEN}`, since it is not shown again: {token}"),
            None if app.access.single_sign_on.is_some() => "Sign in with single sign-on, or with a token.".into(),
            None => "Sign in with your token, or make one with `toolgate tokens add NAME --role approver`.".into(),
        });
        lines
    })
}

/// A token for an administrator, if people would otherwise have no way in.
async fn first_token(app: &App) -> anyhow::Result<Option<String>> {
    let has_old_tokens = crate::commands::tokens::note_unadopted(&app.store).await?;
    let tokens = app.store.tokens().await?;
    let is_for_pages = |token: &Token| token.role != Role::Check || token.name == FIRST_TOKEN;
    if has_old_tokens || app.access.single_sign_on.is_some() || tokens.iter().any(is_for_pages) {
        return Ok(None);
    }
    match app.store.add_token(FIRST_TOKEN, Role::Admin).await {
        Ok(token) => Ok(Some(token)),
        // This server's key may not make tokens, or another server was first.
        Err(StoreError::Forbidden(_) | StoreError::Refused(_)) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

async fn keep_index(app: App) {
    loop {
        let started = tokio::time::Instant::now();
        // Resting as long as the batch took leaves runs at least half of the store's time, and spaces out failures.
        let pause = if app.catch_up().await {
            INDEX_EVERY
        } else {
            BACKLOG_PAUSE.max(started.elapsed())
        };
        tokio::time::sleep(pause).await;
    }
}

/// Puts each permitted effect whose result never came into the inbox.
async fn watch_sessions(app: App) {
    loop {
        if let Err(error) = app.guard.find_unknown_outcomes().await {
            tracing::warn!("cannot look for effects whose result is overdue: {error}");
        }
        tokio::time::sleep(WATCH_EVERY).await;
    }
}
