//! A PostgreSQL server that one test has to itself, to stop and start, and a PgBouncer in front of it.

use std::io::{BufRead as _, BufReader};
use std::process::{Child, Command, Stdio};

pub(super) struct Cluster {
    pub(super) folder: tempfile::TempDir,
    pub(super) port: u16,
    is_root: bool,
}

/// Below the ports that the system hands out, so that nothing takes it while the server is down.
fn free_port() -> u16 {
    let mut ports = std::iter::repeat_with(|| fastrand::u16(10_000..20_000));
    ports
        .find(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

fn program(name: &str) -> String {
    let folder = std::env::var("TOOLGATE_TEST_POSTGRES_BIN")
        .expect("run this test with .ci/services postgres");
    format!("{folder}/{name}")
}

impl Cluster {
    /// `files` go into its data folder, and `settings` into its configuration.
    pub(super) fn start(files: &[(&str, &str)], settings: &str) -> Self {
        let is_root = Command::new("id").arg("-u").output().unwrap().stdout == b"0\n";
        let port = free_port();
        let cluster = Self {
            folder: tempfile::tempdir().unwrap(),
            port,
            is_root,
        };
        cluster.hand_over();
        assert!(cluster.run(
            "initdb",
            &[
                "-U",
                "toolgate",
                "-A",
                "trust",
                "-E",
                "UTF8",
                "--locale",
                "C",
                "--no-sync"
            ]
        ));
        let settings = format!(
            "listen_addresses = '127.0.0.1'\nport = {port}\nunix_socket_directories = ''\n{settings}"
        );
        for (name, text) in files
            .iter()
            .chain(&[("postgresql.auto.conf", settings.as_str())])
        {
            std::fs::write(cluster.folder.path().join("data").join(name), text).unwrap();
        }
        cluster.hand_over();
        cluster.up();
        cluster
    }

    pub(super) fn url(&self) -> String {
        format!("postgres://toolgate@127.0.0.1:{}/postgres", self.port)
    }

    pub(super) fn psql_connects(url: &str) -> bool {
        let mut psql = Command::new(program("psql"));
        psql.args([url, "--no-psqlrc", "--command", "SELECT 1"]);
        psql.output().unwrap().status.success()
    }

    pub(super) fn up(&self) {
        assert!(self.run("pg_ctl", &["start", "-w", "-l", "log"]));
    }

    /// `fast` is an orderly stop, and `immediate` is a crash.
    pub(super) fn down(&self, mode: &str) {
        assert!(self.run("pg_ctl", &["stop", "-w", "-m", mode]));
    }

    /// The server refuses to run as root, and to use files that others can read.
    fn hand_over(&self) {
        let change = |program, how| {
            Command::new(program)
                .args(["-R", how])
                .arg(self.folder.path())
                .status()
                .unwrap()
        };
        assert!(
            change("chmod", "go-rwx").success()
                && (!self.is_root || change("chown", "postgres").success())
        );
    }

    fn run(&self, name: &str, args: &[&str]) -> bool {
        let program = program(name);
        let words = if self.is_root {
            vec!["runuser", "-u", "postgres", "--", &program]
        } else {
            vec![&*program]
        };
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .args(args)
            .args(["-D", "data"])
            .current_dir(&self.folder);
        command.stdout(Stdio::null()).status().unwrap().success()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.run("pg_ctl", &["stop", "-w", "-m", "immediate"]);
    }
}

/// A PgBouncer in transaction mode.
pub(super) struct PgBouncer {
    process: Child,
    port: u16,
}

impl PgBouncer {
    pub(super) fn start(cluster: &Cluster, settings: &str) -> Self {
        let port = free_port();
        let server = cluster.port;
        let file = cluster.folder.path().join("pgbouncer.ini");
        let text = format!(
            "[databases]\n* = host=127.0.0.1 port={server} user=toolgate\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
             auth_type = any\npool_mode = transaction\n{settings}\n"
        );
        std::fs::write(&file, text).unwrap();
        let mut command = Command::new("pgbouncer");
        if cluster.is_root {
            command.args(["--user", "postgres"]);
        }
        let mut process = command.arg(file).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap())
            .lines()
            .map_while(Result::ok);
        let pooler = Self { process, port };
        assert!(log.any(|line| line.contains("process up")));
        std::thread::spawn(move || log.for_each(drop));
        pooler
    }

    pub(super) fn url(&self) -> String {
        format!("postgres://toolgate@127.0.0.1:{}/postgres", self.port)
    }
}

impl Drop for PgBouncer {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}
