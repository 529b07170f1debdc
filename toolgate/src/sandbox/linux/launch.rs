//! Turns a plan into bubblewrap's options, and starts bubblewrap.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, PipeReader, PipeWriter, Seek as _, Write as _};
use std::os::fd::{AsRawFd as _, OwnedFd};
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::process::CommandExt as _;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};

use super::devices::Devices;
use super::seccomp;
use crate::sandbox::plan::{Plan, SYSTEM};

/// `PATH` is not searched, since it may name a folder that a command can write to.
const BUBBLEWRAP: &[&str] = &["/usr/bin/bwrap", "/usr/local/bin/bwrap", "/bin/bwrap"];

const ISOLATION: &[&str] = &[
    "--unshare-user",
    "--unshare-pid",
    "--unshare-net",
    "--unshare-ipc",
    "--unshare-uts",
    "--unshare-cgroup-try",
    "--die-with-parent",
    // Without a terminal it cannot type into ours.
    "--new-session",
    "--cap-drop",
    "ALL",
];

const DESCRIPTOR_LINKS: [(&str, &str); 4] = [
    ("/proc/self/fd", "/dev/fd"),
    ("/proc/self/fd/0", "/dev/stdin"),
    ("/proc/self/fd/1", "/dev/stdout"),
    ("/proc/self/fd/2", "/dev/stderr"),
];

/// A bubblewrap that waits for a byte on `release` before it runs the program.
pub(super) struct Launched {
    pub(super) bubblewrap: Child,
    pub(super) status: BufReader<PipeReader>,
    pub(super) release: PipeWriter,
    _devices: Devices,
}

pub(super) fn launch(plan: &Plan) -> io::Result<Launched> {
    let Some(program) = BUBBLEWRAP.iter().find(|path| Path::new(path).is_file()) else {
        return Err(io::Error::other(
            "bubblewrap is not installed; install the system's package `bubblewrap`",
        ));
    };
    let devices = Devices::for_this_user()?;
    let (status, status_writer) = io::pipe()?;
    let (release_reader, release) = io::pipe()?;

    let mut options = Options::default();
    options.add(ISOLATION)?;
    options.add_fd("--json-status-fd", status_writer.into())?;
    options.add_fd("--block-fd", release_reader.into())?;
    for filter in seccomp::filters()? {
        options.add_fd("--add-seccomp-fd", in_memory(filter)?)?;
    }
    options.add_mounts(plan, &devices)?;
    for (name, value) in &plan.env {
        options.add(&[OsStr::new("--setenv"), name, value])?;
    }

    // The variables are for the program alone: `LD_PRELOAD` would run code in bubblewrap, before the sandbox exists.
    let mut command = Command::new(program);
    command.env_clear().current_dir("/").process_group(0);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    // Options go in a file because they hold secrets, and anyone can read a command line.
    let list = in_memory(&options.list)?;
    command.args(["--args", &options.hand_over(list), "--"]);
    command.arg(&plan.program).args(&plan.args);
    Ok(Launched {
        bubblewrap: spawn_with(&mut command, options.fds)?,
        status: BufReader::new(status),
        release,
        _devices: devices,
    })
}

/// Starts a program that inherits these descriptors, and no others but its three pipes.
fn spawn_with(command: &mut Command, fds: Vec<OwnedFd>) -> io::Result<Child> {
    /// Keeps one sandbox from inheriting what is meant for another.
    static SPAWNING: Mutex<()> = Mutex::new(());

    let _spawning = SPAWNING.lock();
    // Rust marks all that it opens, but this process may have inherited a file or a socket that is not marked.
    close_fds::set_fds_cloexec_threadsafe(3, &[]);
    let unmarked = fds
        .iter()
        .try_for_each(|fd| fcntl_setfd(fd, FdFlags::empty()));
    let child = unmarked
        .map_err(io::Error::from)
        .and_then(|()| command.spawn());
    drop(fds);
    child
}

fn in_memory(bytes: &[u8]) -> io::Result<OwnedFd> {
    let mut file = File::from(memfd_create("toolgate", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file.into())
}

#[derive(Default)]
struct Options {
    /// Each word is followed by a zero byte.
    list: Vec<u8>,
    /// The descriptors that the words name.
    fds: Vec<OwnedFd>,
}

impl Options {
    fn add(&mut self, words: &[impl AsRef<OsStr>]) -> io::Result<()> {
        for word in words {
            let word = word.as_ref().as_bytes();
            // What followed it would be read as an option.
            if word.contains(&0) {
                return Err(io::Error::other("a variable or a path holds a zero byte"));
            }
            self.list.extend(word);
            self.list.push(0);
        }
        Ok(())
    }

    /// Keeps a descriptor for bubblewrap, and gives its number.
    fn hand_over(&mut self, fd: OwnedFd) -> String {
        let number = fd.as_raw_fd().to_string();
        self.fds.push(fd);
        number
    }

    fn add_fd(&mut self, option: &str, fd: OwnedFd) -> io::Result<()> {
        let number = self.hand_over(fd);
        self.add(&[option, &number])
    }

    fn add_path(&mut self, option: &str, path: &Path) -> io::Result<()> {
        self.add(&[OsStr::new(option), path.as_os_str()])
    }

    /// A file is copied, which is quicker than a mount. What does not exist is left out.
    fn add_setting(&mut self, path: &str) -> io::Result<()> {
        if !Path::new(path).is_file() {
            return self.add(&["--ro-bind-try", path, path]);
        }
        self.add_fd("--file", File::open(path)?.into())?;
        self.add(&[path])
    }

    /// The root starts empty, so whatever is not named here does not exist for the program.
    fn add_mounts(&mut self, plan: &Plan, devices: &Devices) -> io::Result<()> {
        for path in SYSTEM.iter().map(Path::new) {
            match path.read_link() {
                Ok(target) => self.add(&[Path::new("--symlink"), &target, path])?,
                Err(_) => self.add(&[Path::new("--ro-bind-try"), path, path])?,
            }
        }
        for path in plan.system_settings() {
            self.add_setting(path)?;
        }
        for folder in &plan.hidden {
            self.add_path("--tmpfs", folder)?;
        }
        self.add(&["--proc", "/proc", "--tmpfs", "/dev/shm", "--tmpfs", "/tmp"])?;
        // bubblewrap's `--dev` would add terminals, of which the whole machine has only so many.
        for (device, usual) in devices.paths() {
            self.add(&[Path::new("--dev-bind"), &device, &usual])?;
        }
        for (target, link) in DESCRIPTOR_LINKS {
            self.add(&["--symlink", target, link])?;
        }
        self.add_path("--dir", &plan.folder)?;

        // A path comes after those above it, so that the most specific one decides. Of two equal ones, `write` does.
        let read = plan.read.iter().map(|place| (place, "--ro-bind-fd"));
        let write = plan.write.iter().map(|place| (place, "--bind-fd"));
        let mut binds: Vec<_> = read.chain(write).collect();
        binds.sort_by_key(|(place, _)| *place);
        for (place, option) in binds {
            self.add_fd(option, place.open()?)?;
            self.add(&[place.path()])?;
        }

        // These are in memory that nothing counts, or are the kernel's settings.
        let always = ["/proc", "/"].map(Path::new);
        for folder in plan.hidden.iter().map(|folder| &**folder).chain(always) {
            self.add_path("--remount-ro", folder)?;
        }
        self.add_path("--chdir", &plan.folder)
    }
}
