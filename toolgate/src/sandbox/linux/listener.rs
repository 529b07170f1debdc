//! Gets a socket that listens on the sandbox's own loopback, for the proxy to accept on.
//!
//! A socket belongs to the network namespace in which it was made, and a process with threads cannot enter another
//! user's. A few lines of Perl enter it, make the socket and send it to us, while bubblewrap is still mounting. No relay
//! is left running, and the sandbox needs no route.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use crate::sandbox::plan::PROXY_PORT;

const PERL: &str = "/usr/bin/perl";

/// Its input is the sandbox's pidfd, and its output the socket to send on.
///
/// It loads no module, since many systems have only the interpreter. The layouts are those of 64-bit Linux. It binds
/// every address because the loopback, which is the only one, may not be up yet.
const SCRIPT: &str = r#"
my ($setns, $namespaces, $sendmsg, $port) = map { $_ + 0 } @ARGV;
syscall($setns, 0, $namespaces) == 0 or die "setns: $!\n";
socket(my $socket, 2, 1, 0) or die "socket: $!\n";                      # AF_INET, SOCK_STREAM
bind($socket, pack("S n x12", 2, $port)) or die "bind: $!\n";
listen($socket, 128) or die "listen: $!\n";
my $byte = "1";
my $data = pack("P Q", $byte, 1);                                       # iovec
my $rights = pack("Q i i i x4", 20, 1, 1, fileno($socket));             # cmsghdr: SOL_SOCKET, SCM_RIGHTS
my $message = pack("x16 P Q P Q x8", $data, 1, $rights, length $rights); # msghdr
syscall($sendmsg, 1, $message, 0) == 1 or die "sendmsg: $!\n";
"#;

/// Opens the proxy's port in the sandbox whose first process this pidfd names.
pub(super) fn open(sandbox: &OwnedFd) -> io::Result<TcpListener> {
    let (ours, theirs) = UnixStream::pair()?;
    let perl = Command::new(PERL)
        .env_clear()
        .args(["-e", SCRIPT, "--"])
        .arg(libc::SYS_setns.to_string())
        .arg((libc::CLONE_NEWUSER | libc::CLONE_NEWNET).to_string())
        .arg(libc::SYS_sendmsg.to_string())
        .arg(PROXY_PORT.to_string())
        .stdin(sandbox.try_clone()?)
        .stdout(OwnedFd::from(theirs))
        .output()
        .map_err(|error| {
            io::Error::other(format!(
                "{PERL} does not start ({error}); install the system's package `perl`"
            ))
        })?;
    if !perl.status.success() {
        let said = String::from_utf8_lossy(&perl.stderr);
        return Err(io::Error::other(format!(
            "the proxy's port cannot be opened: {}",
            said.trim()
        )));
    }
    receive(&ours)
}

/// Takes the socket that the script has sent. It does not wait.
fn receive(channel: &UnixStream) -> io::Result<TcpListener> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut messages = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    recvmsg(
        channel,
        &mut [IoSliceMut::new(&mut [0])],
        &mut messages,
        flags,
    )?;
    for message in messages.drain() {
        if let RecvAncillaryMessage::ScmRights(mut sockets) = message
            && let Some(socket) = sockets.next()
        {
            return Ok(socket.into());
        }
    }
    Err(io::Error::other("the sandbox gave no socket for its proxy"))
}
