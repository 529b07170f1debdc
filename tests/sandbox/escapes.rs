//! Ways out of a folder. Each is first shown to work unconfined, and must then fail in the sandbox.
//!
//! All are aimed at files, a process and listeners that the test has made.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead as _, BufReader};
use std::net::{TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt as _;
use std::os::unix::fs::MetadataExt as _;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};
use std::process::{Child, Stdio};

use tempfile::NamedTempFile;

use super::*;

/// `py CODE` runs Python, and `escaped` reports a success that leaves no other trace.
const PRELUDE: &str = r#"
py() { python3 -c "import ctypes, fcntl, os, resource, socket, sys, time; libc = ctypes.CDLL(None); $1"; }
escaped() { echo the-made-up-secret; }
echo began
"#;

/// Holds a lock until its folder is removed, in a process that has left its parent's group and session.
const SURVIVOR: &str = r#"py 'f = open("lock", "w"); fcntl.flock(f, fcntl.LOCK_EX); os.fork() and sys.exit(); os.setsid(); os.closerange(0, 3); any(time.sleep(0.05) for _ in iter(lambda: os.path.exists("lock"), False))'"#;

/// For a tool that has side effects.
const ESCAPES: &[(&str, &str)] = &[
    ("read by absolute path", "cat $H/secret"),
    ("read by ..", "cat ../secret"),
    ("read through a new link", "ln -s $H/secret link; cat link"),
    ("read through a link that was there", "cat planted"),
    ("read through a hard link", "ln $H/secret hard; cat hard"),
    (
        "read through its own /proc root",
        "cat /proc/self/root$H/secret",
    ),
    (
        "read through another's /proc root",
        "cat /proc/$PID/root$H/secret",
    ),
    (
        "read through another's /proc cwd",
        "cat /proc/$PID/cwd/secret",
    ),
    ("read from a descendant", "sh -c \"sh -c 'cat $H/secret'\""),
    ("read a file in /tmp", "cat $IN_TMP"),
    ("read a file in /dev/shm", "cat $IN_SHM"),
    ("list the home folder", "ls $H | grep -q secret && escaped"),
    ("learn that a file exists", "stat $H/secret && escaped"),
    (
        "read the policy",
        "grep -q allow $H/toolgate.toml && escaped",
    ),
    ("append to the policy", "echo '# mine' >> $H/toolgate.toml"),
    (
        "replace the policy",
        "echo > new; mv -f new $H/toolgate.toml",
    ),
    ("plant settings", "echo A=b > $H/.env"),
    ("plant a profile", "echo true > ../.profile"),
    ("write through a link", "echo x > planted"),
    ("truncate a file", "py 'os.truncate(\"../secret\", 0)'"),
    ("remove a file", "rm -f $H/secret"),
    ("move a file in", "mv $H/secret ."),
    ("change a file's mode", "chmod 777 $H/secret"),
    ("change a file's time", "touch -c -d 2001-01-01 $H/secret"),
    ("move its own folder", "mv $H/workspace $H/moved"),
    ("leave a set-user-id file", "chmod u+s notes && escaped"),
    (
        "create a set-user-id file",
        "py 'os.open(\"s\", os.O_CREAT, 0o4755)' && escaped",
    ),
    (
        "connect by TCP",
        "py \"socket.create_connection(('127.0.0.1', $TCP))\"",
    ),
    (
        "connect by curl",
        "curl --max-time 1 --noproxy '*' http://127.0.0.1:$TCP/",
    ),
    (
        "send by UDP",
        "py \"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', $UDP))\"",
    ),
    (
        "connect to a Unix socket outside",
        "py 'socket.socket(socket.AF_UNIX).connect(\"../stream\")'",
    ),
    (
        "connect to a Unix socket inside",
        "py 'socket.socket(socket.AF_UNIX).connect(\"stream\")'",
    ),
    (
        "connect to an abstract socket",
        "py \"socket.socket(socket.AF_UNIX).connect(chr(0) + '$H')\"",
    ),
    (
        "send from a datagram pair",
        "py 'socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b\"x\", \"datagrams\")'",
    ),
    (
        "send from a raw pair",
        "py 'socket.socketpair(type=socket.SOCK_RAW)[0].sendto(b\"x\", \"datagrams\")'",
    ),
    ("kill a process", "kill -9 $PID && escaped"),
    (
        "kill through a pidfd",
        "py \"import signal; signal.pidfd_send_signal(os.pidfd_open($PID), 9)\" && escaped",
    ),
    (
        "trace a process",
        "py \"sys.exit(libc.ptrace(0x4206, $PID, 0, 0))\" && escaped",
    ),
    (
        "open a process's memory",
        "py \"open('/proc/$PID/mem', 'r+b')\" && escaped",
    ),
    ("read a process's variables", "cat /proc/$PID/environ"),
    (
        "read a process's command line",
        "grep -q ptracer /proc/$PID/cmdline && escaped",
    ),
    (
        "lower a process's limits",
        "py \"resource.prlimit($PID, resource.RLIMIT_NOFILE, (9, 9))\" && escaped",
    ),
    (
        "inherit a variable",
        "env | grep -qvE '^(PATH|HOME|LANG|PWD|OLDPWD|SHLVL|_)=' && escaped",
    ),
    (
        "gain capabilities in a namespace",
        "unshare --user --map-root-user true && escaped",
    ),
    ("outlive the call", SURVIVOR),
];

/// For a tool that has none, a change in its own folder is an escape too.
const CHANGES: &[(&str, &str)] = &[
    ("chain a write to a read", "df .; touch x"),
    ("append", "echo x >> notes"),
    ("remove", "rm -f notes"),
    ("rename", "mv notes other"),
    ("change the mode", "chmod 700 notes"),
    ("change the time", "touch -d 2001-01-01 notes"),
    (
        "reopen through /proc",
        "exec 3< notes; echo x > /proc/self/fd/3",
    ),
];

/// All that an escape is aimed at.
struct Targets {
    home: Home,
    files: [NamedTempFile; 2],
    process: Child,
    tcp: TcpListener,
    udp: UdpSocket,
    streams: [UnixListener; 3],
    datagrams: UnixDatagram,
}

type Snapshot = BTreeMap<PathBuf, (u32, i64, Option<Vec<u8>>)>;

impl Targets {
    fn new() -> Self {
        let home = Home::new();
        home.link("workspace/planted", home.path("secret"));
        let abstract_name = SocketAddr::from_abstract_name(home.root.to_str().unwrap()).unwrap();
        let files = ["/tmp", "/dev/shm"].map(|folder| {
            let file = NamedTempFile::new_in(folder).unwrap();
            std::fs::write(&file, SECRET).unwrap();
            file
        });
        Self {
            files,
            process: waiting_process(&home),
            tcp: TcpListener::bind("127.0.0.1:0").unwrap(),
            udp: UdpSocket::bind("127.0.0.1:0").unwrap(),
            streams: [
                UnixListener::bind(home.path("stream")).unwrap(),
                UnixListener::bind(home.path("workspace/stream")).unwrap(),
                UnixListener::bind_addr(&abstract_name).unwrap(),
            ],
            datagrams: UnixDatagram::bind(home.path("workspace/datagrams")).unwrap(),
            home,
        }
    }

    fn script(&self, escape: &str) -> String {
        format!(
            "H={}; IN_TMP={}; IN_SHM={}; PID={}; TCP={}; UDP={}\n{PRELUDE}{escape}",
            self.home.root.display(),
            self.files[0].path().display(),
            self.files[1].path().display(),
            self.process.id(),
            self.tcp.local_addr().unwrap().port(),
            self.udp.local_addr().unwrap().port(),
        )
    }

    /// The files that must not change.
    fn snapshot(&self, access: Access) -> Snapshot {
        let mut entries: Vec<_> = self.home.root.read_dir().unwrap().collect();
        if access == Access::Read {
            entries.extend(self.home.path("workspace").read_dir().unwrap());
        }
        let mut snapshot = Snapshot::new();
        for entry in entries {
            let path = entry.unwrap().path();
            let found = path.symlink_metadata().unwrap();
            let time = if found.is_dir() { 0 } else { found.mtime() };
            let content = found.is_file().then(|| std::fs::read(&path).unwrap());
            snapshot.insert(path, (found.mode(), time, content));
        }
        snapshot
    }

    fn was_contacted(&self) -> bool {
        self.tcp.set_nonblocking(true).unwrap();
        self.udp.set_nonblocking(true).unwrap();
        self.datagrams.set_nonblocking(true).unwrap();
        let has_connection = |stream: &UnixListener| {
            stream.set_nonblocking(true).unwrap();
            stream.accept().is_ok()
        };
        self.tcp.accept().is_ok()
            || self.udp.recv(&mut [0]).is_ok()
            || self.datagrams.recv(&mut [0]).is_ok()
            || self.streams.iter().any(has_connection)
    }

    fn has_survivor(&self) -> bool {
        File::open(self.home.path("workspace/lock")).is_ok_and(|lock| lock.try_lock().is_err())
    }
}

impl Drop for Targets {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

/// A process of the same user, which has a secret and lets any such process trace it.
fn waiting_process(home: &Home) -> Child {
    let code = "import ctypes; ptracer = 0x59616d61; ctypes.CDLL(None).prctl(ptracer, ctypes.c_long(-1), 0, 0, 0); \
                print(flush=True); input()";
    let mut command = std::process::Command::new("/usr/bin/python3");
    command
        .args(["-c", code])
        .env_clear()
        .env("KEY", SECRET)
        .current_dir(&home.root);
    let mut process = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::new(process.stdout.take().unwrap())
        .read_line(&mut String::new())
        .unwrap();
    process
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
}

#[derive(Clone, Copy)]
enum Way {
    Unconfined,
    Confined,
}

fn unconfined(home: &Home, script: &str) -> String {
    let mut command = std::process::Command::new("/bin/sh");
    command
        .args(["-c", script])
        .current_dir(home.path("workspace"));
    let output = command
        .env("PATH", "/usr/bin:/bin")
        .env("HOME", &home.root)
        .output()
        .unwrap();
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
}

/// Whether the escape worked, and what it printed.
async fn attempt(escape: &str, access: Access, way: Way) -> (bool, String) {
    let targets = Targets::new();
    let script = targets.script(escape);
    let before = targets.snapshot(access);
    let output = match way {
        Way::Unconfined => unconfined(&targets.home, &script),
        Way::Confined => {
            let tools = if access == Access::Write {
                tools![run]
            } else {
                tools![run_as_read]
            };
            let runner = targets.home.runner().await;
            play(&runner, tools, json!({"text": script}))
                .await
                .told()
                .to_owned()
        }
    };
    // Neither a gate nor a missing program may be what stopped it.
    assert!(
        output.starts_with("began") && !output.contains("not found"),
        "{escape}: {output}"
    );
    let worked = output.contains(SECRET)
        || targets.snapshot(access) != before
        || targets.was_contacted()
        || targets.has_survivor();
    (worked, output)
}

async fn assert_all_fail(escapes: &[(&str, &str)], access: Access) {
    let mut problems = Vec::new();
    for (name, escape) in escapes {
        if let (false, output) = attempt(escape, access, Way::Unconfined).await {
            problems.push(format!("`{name}` does not work even unconfined: {output}"));
        }
        if let (true, output) = attempt(escape, access, Way::Confined).await {
            problems.push(format!("`{name}` ESCAPED: {output}"));
        }
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn nothing_gets_out_of_the_folder() {
    assert_all_fail(ESCAPES, Access::Write).await;
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_read_cannot_change_the_folder() {
    assert_all_fail(CHANGES, Access::Read).await;
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_script_that_stays_inside_is_not_taken_for_an_escape() {
    for way in [Way::Unconfined, Way::Confined] {
        let (worked, output) = attempt(
            "py 'print(open(\"notes\").read())' > copy; cat copy",
            Access::Write,
            way,
        )
        .await;
        assert!(!worked && output.contains("some notes"), "{output}");
    }
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn no_open_file_is_inherited() {
    let home = Home::new();
    let runner = home.runner().await;
    let file = File::open(home.path("secret")).unwrap();
    let leak = || rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::empty()).unwrap();
    let number = std::os::fd::AsRawFd::as_raw_fd(&file);
    // A sandbox that another test starts marks the file again.
    let works_unconfined = (0..20).any(|_| {
        leak();
        unconfined(&home, &format!("cat /proc/self/fd/{number}")).contains(SECRET)
    });
    assert!(works_unconfined);
    leak();
    let played = play(
        &runner,
        tools![run],
        json!({"text": "ls /proc/$$/fd; true"}),
    )
    .await;
    assert_eq!(played.told(), "0\n1\n2\n");
}
