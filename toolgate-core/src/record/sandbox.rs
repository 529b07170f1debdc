//! The record of what a tool did with a folder or a command.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{CallId, Digest, Redact, Secrets};

/// One operation on a trusted folder, whether it worked or not.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FileAccess {
    /// The call that made it.
    pub call: CallId,
    /// The folder.
    pub folder: String,
    /// What was asked for.
    pub operation: FileOperation,
    /// The path, as the tool gave it.
    pub path: String,
    /// The new path, for a rename.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub to: Option<String>,
    /// The bytes that were read or written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content: Option<Fingerprint>,
    /// Why it failed or was refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl FileAccess {
    /// An operation that has no outcome yet.
    pub fn new(call: CallId, folder: String, operation: FileOperation, path: String) -> Self {
        Self {
            call,
            folder,
            operation,
            path,
            to: None,
            content: None,
            error: None,
        }
    }
}

/// What a tool can do in a trusted folder.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FileOperation {
    /// Read a file.
    Read,
    /// List a folder.
    List,
    /// Look up a path's kind and size.
    Inspect,
    /// Make or replace a file.
    Write,
    /// Make a folder.
    CreateDir,
    /// Remove a file or a folder.
    Remove,
    /// Move a file or a folder.
    Rename,
}

impl FileOperation {
    /// Whether only a tool with side effects may do it.
    pub fn is_change(self) -> bool {
        !matches!(self, Self::Read | Self::List | Self::Inspect)
    }

    /// A verb for it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::List => "list",
            Self::Inspect => "inspect",
            Self::Write => "write",
            Self::CreateDir => "create",
            Self::Remove => "remove",
            Self::Rename => "rename",
        }
    }
}

/// What is recorded of bytes that the journal does not keep.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fingerprint {
    /// How many there were.
    pub size: u64,
    /// Their digest. Bytes that hold a known secret have none, since it would confirm a guess at the secret.
    pub digest: Option<Digest>,
}

impl Fingerprint {
    /// That of these bytes.
    pub fn of(bytes: &[u8], secrets: &Secrets) -> Self {
        Self {
            size: bytes.len() as u64,
            digest: (!secrets.occurs_in(bytes)).then(|| Digest::of(bytes)),
        }
    }
}

/// A program that is about to start in a sandbox, and what the sandbox allows it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Spawn {
    /// The call that starts it. An MCP server has none.
    pub call: Option<CallId>,
    /// Its number among the call's programs, from 1.
    pub number: u32,
    /// The program.
    pub program: String,
    /// Its arguments. Those of an MCP server are left out, since they may hold a key.
    pub args: Vec<String>,
    /// The mechanisms that confine it.
    pub enforced_by: String,
    /// What it may read, beside the system's programs.
    pub read: Vec<String>,
    /// What it may read and change.
    pub write: Vec<String>,
    /// What it may reach through the proxy. With none it has no network.
    pub endpoints: Vec<String>,
    /// The most memory that it may use, in bytes.
    pub max_memory: u64,
}

/// The end of a confined program.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Exit {
    /// The call that started it. An MCP server has none.
    pub call: Option<CallId>,
    /// The number that its [`Spawn`] has.
    pub number: u32,
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output, if that was read.
    pub stdout: Option<Fingerprint>,
    /// Its standard error, if that was read.
    pub stderr: Option<Fingerprint>,
}

impl Exit {
    /// An end with no output.
    pub fn new(call: Option<CallId>, number: u32, status: ExitStatus) -> Self {
        Self {
            call,
            number,
            status,
            stdout: None,
            stderr: None,
        }
    }
}

/// How a command ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ExitStatus {
    /// It exited with this code. For a signal, that is 128 and the signal's number.
    Code(i32),
    /// toolgate killed it, for this reason.
    Killed(String),
    /// It never ran, for this reason.
    NotStarted(String),
}

impl fmt::Display for FileAccess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.operation.as_str(), self.path)?;
        if let Some(to) = &self.to {
            write!(f, " to {to}")?;
        }
        write!(f, " in {}", self.folder)?;
        match (&self.error, &self.content) {
            (Some(error), _) => write!(f, " failed: {error}"),
            (None, Some(content)) => write!(f, " ({} bytes)", content.size),
            (None, None) => Ok(()),
        }
    }
}

impl fmt::Display for Spawn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {:?} under {}: read {:?}, write {:?}, endpoints {:?}",
            self.program, self.args, self.enforced_by, self.read, self.write, self.endpoints
        )
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.call {
            Some(call) => write!(f, "command {} of {call} ", self.number)?,
            None => f.write_str("server ")?,
        }
        match &self.status {
            ExitStatus::Code(code) => write!(f, "exited with {code}"),
            ExitStatus::Killed(reason) => write!(f, "was killed: {reason}"),
            ExitStatus::NotStarted(reason) => write!(f, "did not start: {reason}"),
        }
    }
}

impl Redact for FileAccess {
    fn redact(&mut self, secrets: &Secrets) {
        self.folder.redact(secrets);
        self.path.redact(secrets);
        self.to.redact(secrets);
        self.error.redact(secrets);
    }
}

impl Redact for Spawn {
    fn redact(&mut self, secrets: &Secrets) {
        self.program.redact(secrets);
        self.args.redact(secrets);
        self.read.redact(secrets);
        self.write.redact(secrets);
        self.endpoints.redact(secrets);
    }
}

impl Redact for Exit {
    fn redact(&mut self, secrets: &Secrets) {
        match &mut self.status {
            ExitStatus::Killed(reason) | ExitStatus::NotStarted(reason) => reason.redact(secrets),
            ExitStatus::Code(_) => {}
        }
    }
}
