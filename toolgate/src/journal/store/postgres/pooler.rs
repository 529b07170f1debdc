//! Tells a connection to Postgres itself from one to a pooler such as PgBouncer.
//!
//! A pooler may lend a server's session for one transaction at a time, and to other applications in between. Nothing
//! may then outlast a transaction: no setting, and no prepared statement.

use std::future::{Ready, ready};
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_postgres::Client;
use tokio_postgres::tls::{ChannelBinding, TlsConnect, TlsStream};

/// Whether the server process that answered, `backend_pid`, is the one that greeted this client.
///
/// A pooler greets a client before it has chosen a process for it, and so makes a number up.
pub(super) async fn is_direct(client: &Client, backend_pid: i32) -> bool {
    greeting_pid(client).await == Some(backend_pid)
}

/// The driver gives that number out only in a request to cancel a query. So one is written, to memory.
async fn greeting_pid(client: &Client) -> Option<i32> {
    const ACCEPTS_TLS: &[u8] = b"S";
    let mut written = Vec::new();
    let stream = tokio::io::join(ACCEPTS_TLS, &mut written);
    let token = client.cancel_token();
    token.cancel_query_raw(stream, NoHandshake).await.ok()?;
    // The request ends with the process's number and a secret, of four bytes each.
    let (before_secret, _) = written.split_last_chunk::<4>()?;
    before_secret.last_chunk().copied().map(i32::from_be_bytes)
}

/// Takes the place of TLS for that request.
struct NoHandshake;

struct Plain<S>(S);

impl<S: AsyncRead + AsyncWrite + Unpin> TlsConnect<S> for NoHandshake {
    type Stream = Plain<S>;
    type Error = io::Error;
    type Future = Ready<io::Result<Plain<S>>>;

    fn connect(self, stream: S) -> Self::Future {
        ready(Ok(Plain(stream)))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> TlsStream for Plain<S> {
    fn channel_binding(&self) -> ChannelBinding {
        ChannelBinding::none()
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Plain<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Plain<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
