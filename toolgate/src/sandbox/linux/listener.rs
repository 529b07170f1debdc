//! Gets a socket that listens on the sandbox's own loopback, for the proxy to accept on.
//!
//! A socket belongs to the network namespace in which it was made, so a process inside must make it. A few lines of
//! Perl do that, send it out, and then become the program. No relay is left running, and the sandbox needs no route.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::TcpListener;
use std::os::unix::net::UnixStream;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use crate::sandbox::plan::{PERL, PROXY_PORT};

/// It loads no module, since many systems have only the interpreter. The layouts are those of 64-bit Linux.
const SCRIPT: &str = r#"
my ($channel, $port, $sendmsg) = map { $_ + 0 } splice(@ARGV, 0, 3);
socket(my $socket, 2, 1, 0) or die "socket: $!\n";                      # AF_INET, SOCK_STREAM
bind($socket, pack("S n C4 x8", 2, $port, 127, 0, 0, 1)) or die "bind: $!\n";
listen($socket, 128) or die "listen: $!\n";
my $byte = "1";
my $data = pack("P Q", $byte, 1);                                       # iovec
my $rights = pack("Q i i i x4", 20, 1, 1, fileno($socket));             # cmsghdr: SOL_SOCKET, SCM_RIGHTS
my $message = pack("x16 P Q P Q x8", $data, 1, $rights, length $rights); # msghdr
syscall($sendmsg, $channel, $message, 0) == 1 or die "sendmsg: $!\n";
open(my $sent, "+<&=", $channel) or die "open: $!\n";
close($sent);
close($socket);
exec { $ARGV[0] } @ARGV;
print STDERR "cannot run $ARGV[0]: $!\n";
exit 127;
"#;

/// The words that go before the program's own. `channel` is the number of the socket to send on.
pub(super) fn wrapper(channel: &str) -> Vec<String> {
    let port = PROXY_PORT.to_string();
    let sendmsg = libc::SYS_sendmsg.to_string();
    [PERL, "-e", SCRIPT, "--", channel, &port, &sendmsg]
        .map(String::from)
        .into()
}

/// Takes the socket that the script has sent. It does not wait.
pub(super) fn receive(channel: &UnixStream) -> io::Result<TcpListener> {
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
