//! All that a confined program will have, as plain data.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::place::Place;
use super::proxy::Proxy;
use crate::gate::OwnPaths;
use crate::record::{Endpoint, Spawn};

pub(super) const MAX_MEMORY: u64 = 2 << 30;
pub(super) const ENFORCED_BY: &str =
    "bubblewrap (user, mount, pid, network, ipc and uts namespaces) and seccomp";
/// The proxy's port. The sandbox has a loopback of its own, so it is always free.
pub(super) const PROXY_PORT: u16 = 3128;
const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// The system's programs and libraries. Most systems make all but the first a link into it.
pub(super) const SYSTEM: &[&str] = &["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"];
/// What programs need of `/etc`. The rest of it may hold other services' secrets.
const SYSTEM_SETTINGS: &[&str] = &[
    "/etc/alternatives",
    "/etc/ld.so.cache",
    "/etc/passwd",
    "/etc/hosts",
];
const CERTIFICATES: &[&str] = &[
    "/etc/ssl/certs",
    "/etc/ssl/cert.pem",
    "/etc/pki/tls/certs",
    "/etc/pki/ca-trust",
    "/etc/ca-certificates",
];

#[derive(Clone)]
pub(super) struct Plan {
    pub(super) program: PathBuf,
    pub(super) args: Vec<OsString>,
    pub(super) env: BTreeMap<OsString, OsString>,
    /// Where it starts. That is an empty folder unless it may read it.
    pub(super) folder: PathBuf,
    pub(super) read: Vec<Place>,
    pub(super) write: Vec<Place>,
    /// Folders among the system's that hold toolgate's own files, such as `/usr/src/app`.
    pub(super) hidden: Vec<PathBuf>,
    /// Whether the proxy's port is opened in it.
    pub(super) listens: bool,
    pub(super) proxy: Option<Proxy>,
    pub(super) max_memory: u64,
}

impl Plan {
    /// A program that has nothing but the system's programs.
    pub(super) fn new(program: &Path, folder: &Path, own: &OwnPaths) -> Self {
        let env = [("PATH", SYSTEM_PATH), ("HOME", "/tmp"), ("LANG", "C.UTF-8")];
        Self {
            program: program.to_owned(),
            args: Vec::new(),
            env: env.map(|(name, value)| (name.into(), value.into())).into(),
            folder: folder.to_owned(),
            read: Vec::new(),
            write: Vec::new(),
            hidden: hidden_folders(own),
            listens: false,
            proxy: None,
            max_memory: MAX_MEMORY,
        }
    }

    /// Puts first on the `PATH` those folders of this process's that the program may read.
    pub(super) fn add_programs_from_path(&mut self) {
        let ours = std::env::var_os("PATH").unwrap_or_default();
        let mut path = OsString::new();
        for folder in std::env::split_paths(&ours) {
            if self
                .read
                .iter()
                .any(|place| folder.starts_with(place.path()))
            {
                path.push(folder);
                path.push(":");
            }
        }
        path.push(SYSTEM_PATH);
        self.env.insert("PATH".into(), path);
    }

    pub(super) fn set_proxy(&mut self, proxy: Proxy) {
        let url = format!("http://127.0.0.1:{PROXY_PORT}");
        for name in ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"] {
            self.env.insert(name.into(), url.clone().into());
        }
        // Node's `fetch` ignores those unless it is told.
        self.env.insert("NODE_USE_ENV_PROXY".into(), "1".into());
        self.listens = true;
        self.proxy = Some(proxy);
    }

    /// The parts of `/etc` that it sees, where they exist.
    pub(super) fn system_settings(&self) -> impl Iterator<Item = &'static str> {
        let certificates = if self.proxy.is_some() {
            CERTIFICATES
        } else {
            &[]
        };
        SYSTEM_SETTINGS.iter().chain(certificates).copied()
    }

    /// Whether a path is inside one that was declared.
    pub(super) fn declares(&self, path: &Path) -> bool {
        let mut places = self.read.iter().chain(&self.write);
        places.any(|place| path.starts_with(place.path()))
    }

    /// What the journal says of it. `of_tool` are the endpoints that its tool narrows it to.
    pub(super) fn record(&self, of_tool: Option<&[Endpoint]>) -> Spawn {
        let shown = |places: &[Place]| {
            let paths = places
                .iter()
                .map(|place| place.path().display().to_string());
            paths.collect()
        };
        let mut spawn = Spawn::default();
        spawn.program = self.program.display().to_string();
        spawn.args = self
            .args
            .iter()
            .map(|arg| arg.display().to_string())
            .collect();
        spawn.enforced_by = ENFORCED_BY.into();
        spawn.read = shown(&self.read);
        spawn.write = shown(&self.write);
        spawn.endpoints = self
            .proxy
            .as_ref()
            .map(|proxy| proxy.endpoints(of_tool))
            .unwrap_or_default();
        spawn.max_memory = self.max_memory;
        spawn
    }
}

/// Whether every confined program sees this path among the system's.
pub(super) fn is_in_every_sandbox(path: &Path, own: &OwnPaths) -> bool {
    let mut visible = SYSTEM.iter().chain(SYSTEM_SETTINGS).chain(CERTIFICATES);
    visible.any(|system| path.starts_with(system))
        && !hidden_folders(own)
            .iter()
            .any(|hidden| path.starts_with(hidden))
}

/// The whole folder is hidden, since a cover on one file would be lost when the file is replaced.
fn hidden_folders(own: &OwnPaths) -> Vec<PathBuf> {
    let mut hidden: Vec<PathBuf> = Vec::new();
    // They are in order, so a folder comes before those inside it.
    let folders: std::collections::BTreeSet<_> =
        own.all().filter_map(|path| path.parent()).collect();
    for folder in folders {
        let mut visible = SYSTEM.iter().chain(SYSTEM_SETTINGS).chain(CERTIFICATES);
        if !visible.any(|system| folder.starts_with(system)) {
            continue;
        }
        let Some(folder) = folder
            .ancestors()
            .find_map(|above| above.canonicalize().ok())
        else {
            continue;
        };
        if !hidden.iter().any(|above| folder.starts_with(above)) {
            hidden.push(folder);
        }
    }
    hidden
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn own_files_among_the_system_s_are_hidden_with_their_folder() {
        let files = [
            "/usr/share/toolgate.toml",
            "/usr/share/.toolgate/toolgate.db",
            "/srv/toolgate.toml",
        ];
        let own = OwnPaths::new(&files.map(PathBuf::from), &[]);
        assert_eq!(hidden_folders(&own), [Path::new("/usr/share")]);
    }
}
