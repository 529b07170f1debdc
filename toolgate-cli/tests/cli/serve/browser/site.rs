//! A shop, its server and a browser.
//!
//! | Variable | If it is set |
//! |---|---|
//! | `TOOLGATE_TEST_POSTGRES` | The store is a new database on that server |
//! | `TOOLGATE_TEST_TLS` | nginx is in front, with the `cert.pem` and `key.pem` of that folder |
//! | `TOOLGATE_TEST_TOUCH` | The browser is a phone |

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command};

use toolgate::journal::{Role, SigningKey};
use toolgate::testing::ManualClock;
use toolgate::{RunId, Store};

use crate::serve::server::{Served, eventually};
use crate::serve::shop::Shop;
use crate::serve::webdriver::Browser;
use crate::support::{Project, Ran};

const HOST: &str = "gate.test";

pub(super) struct Site {
    pub(super) shop: Shop,
    pub(super) browser: Browser,
    pub(super) server: Served,
    /// The address that the browser uses.
    pub(super) url: String,
    place: Place,
    _proxy: Option<Proxy>,
}

/// Where the store is, and its key.
struct Place {
    postgres: Option<String>,
    key: SigningKey,
}

impl Place {
    fn new() -> Self {
        let postgres = std::env::var("TOOLGATE_TEST_POSTGRES").ok().map(|url| {
            let name = format!("site_{:.8}", RunId::random());
            psql(&url, &format!("CREATE DATABASE {name}"));
            format!("{}/{name}", url.rsplit_once('/').unwrap().0)
        });
        let key = SigningKey::generate().unwrap();
        Self { postgres, key }
    }

    fn command(&self, project: &Project, args: &[&str]) -> Command {
        let mut command = project.command(args);
        command.env(SigningKey::VARIABLE, self.key.secret_hex());
        command.envs(self.postgres.iter().map(|url| ("TOOLGATE_STORE", url)));
        command
    }

    fn serve(&self, project: &Project, address: &str) -> Served {
        let args = ["serve", "--json", "--listen", address, "--allow-host", HOST];
        Served::of(self.command(project, &args).env("TOOLGATE_LEASE", "3s"))
    }
}

fn psql(url: &str, statement: &str) {
    Ran::of(Command::new("psql").args([url, "--command", statement])).ok();
}

impl Site {
    /// With the browser signed in as `admin`.
    pub(super) async fn open() -> Self {
        let site = Self::start(None).await;
        site.sign_in(site.server.admin()).await;
        site
    }

    /// With nobody signed in. The shop, though not the server, goes by `clock`.
    pub(super) async fn start(clock: Option<&ManualClock>) -> Self {
        let project = Project::new();
        let place = Place::new();
        let mut store = match &place.postgres {
            Some(url) => Store::open(url.parse().unwrap()).await.unwrap(),
            None => project.store().await,
        };
        if let Some(clock) = clock {
            store = store.with_clock(clock.clone());
        }
        let shop = Shop::signing_with(Some(place.key.clone()), store, project).await;
        let server = place.serve(&shop.project, "127.0.0.1:0");
        let mut browser = Browser::start().await;
        match std::env::var_os("TOOLGATE_TEST_TOUCH") {
            Some(_) => browser.use_touch().await,
            None => browser.emulate((1400, 900), "light").await,
        }
        let proxy = match std::env::var("TOOLGATE_TEST_TLS") {
            Ok(folder) => Some(Proxy::start(&shop.project, &server, &folder).await),
            Err(_) => None,
        };
        Self {
            url: proxy.as_ref().map_or(server.url.clone(), |proxy| {
                format!("https://{HOST}:{}", proxy.port)
            }),
            shop,
            browser,
            server,
            place,
            _proxy: proxy,
        }
    }

    pub(super) async fn go(&self, path: &str) {
        self.browser.open(&format!("{}{path}", self.url)).await;
    }

    pub(super) async fn sign_in(&self, token: &str) {
        self.go("/login").await;
        self.browser
            .write("[name=token]", &format!("{token}\n"))
            .await;
        self.browser.sees("h1", "Inbox").await;
    }

    /// Signs in as a new person.
    pub(super) async fn sign_in_as(&self, name: &str, role: Role, group: &str) {
        let token = self
            .run(&[
                "tokens",
                "add",
                name,
                "--role",
                role.as_str(),
                "--group",
                group,
            ])
            .ok();
        self.sign_in(token.trim()).await;
    }

    pub(super) fn run(&self, args: &[&str]) -> Ran {
        Ran::of(&mut self.place.command(&self.shop.project, args))
    }

    /// Writes to the store as someone with no key could.
    pub(super) fn sql(&self, statement: &str) {
        match &self.place.postgres {
            Some(url) => psql(url, statement),
            None => {
                let database = rusqlite::Connection::open(self.shop.project.database()).unwrap();
                assert_ne!(database.execute(statement, []).unwrap(), 0);
            }
        }
    }

    pub(super) fn kill_server(&mut self) {
        self.server.child.kill().unwrap();
        self.server.child.wait().unwrap();
    }

    /// At the address that it had.
    pub(super) fn restart_server(&mut self) {
        let address = self.server.url.trim_start_matches("http://");
        self.server = self.place.serve(&self.shop.project, address);
    }

    pub(super) async fn close(self) {
        self.browser.quit().await;
    }
}

/// nginx, which is killed when this is dropped.
struct Proxy {
    child: Child,
    port: u16,
}

impl Proxy {
    async fn start(project: &Project, server: &Served, tls: &str) -> Self {
        let port = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .port();
        let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        let settings = format!(
            "daemon off; master_process off; pid nginx.pid; events {{}}
             http {{ access_log off; {folders} server {{
                 listen 127.0.0.1:{port} ssl; ssl_certificate {tls}/cert.pem; ssl_certificate_key {tls}/key.pem;
                 client_body_buffer_size 1m; proxy_max_temp_file_size 0;
                 location / {{
                     proxy_pass {}; proxy_set_header Host $http_host; proxy_set_header X-Forwarded-Proto $scheme;
                 }}
             }} }}",
            server.url
        );
        project.write("nginx.conf", settings);
        let mut nginx = Command::new("nginx");
        nginx
            .arg("-p")
            .arg(project.path(""))
            .args(["-c", "nginx.conf", "-e", "nginx.log"]);
        let proxy = Self {
            child: nginx
                .spawn()
                .expect("nginx is on PATH; run this test with `.ci/services browser`"),
            port,
        };
        eventually("nginx listens", async || {
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        })
        .await;
        proxy
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
