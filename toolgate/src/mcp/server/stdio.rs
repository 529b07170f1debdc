//! Serves one client on a pair of streams, with one message on each line.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::Server;
use super::connection::{Connection, Outgoing, Outlet};
use super::methods::internal;
use crate::mcp::McpError;
use crate::mcp::client::ClientTraits;
use crate::mcp::protocol::{
    self, Line, Lines, List, MAX_LINE, Malformed, Message, Object, code, ids_in, meta, write_lines,
};
use crate::record::Json;

/// How many requests may have no response on its way. Any more are refused.
const MAX_REQUESTS: usize = 1024;
/// A request counts once more for each time that its parameters have this many bytes.
const BYTES_PER_SLOT: usize = 1 << 20;
/// How many messages wait for a client that is slow to read.
const MAX_UNWRITTEN: usize = 128;
/// How long a proxy waits to hear what its client is, before it starts its servers all the same.
const GREETING_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a client that has closed its end can still get answers.
const LAST_ANSWERS: Duration = Duration::from_secs(2);

impl Server {
    /// Serves one client on standard input and output. Nothing else may print to standard output.
    ///
    /// # Errors
    ///
    /// As for [`Server::serve`].
    pub async fn stdio(self) -> Result<(), McpError> {
        let (input, output) = rmcp::transport::stdio_pipes();
        self.serve(input, output).await
    }

    /// Serves one client on any pair of streams, with one message on each line.
    ///
    /// # Errors
    ///
    /// None of a proxy's servers can be reached, the policy does not fit their tools, or the journal cannot be written
    /// at the end. A client that leaves is no error.
    pub async fn serve(
        self,
        input: impl AsyncRead + Send + Unpin + 'static,
        output: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Result<(), McpError> {
        let server = Arc::new(self);
        let connection = Arc::new(Connection::new(&server, None)?);
        // Dropping this future cancels the requests too.
        let closes = server.closing.clone().drop_guard();
        let (outlet, unwritten) = mpsc::channel(MAX_UNWRITTEN);
        let writer = AbortOnDropHandle::new(tokio::spawn(write_lines(output, unwritten)));

        let served = tokio::select! {
            served = read_messages(&connection, Lines::new(input), &outlet) => served,
            () = server.watch_acceptances() => Ok(()),
            () = outlet.closed() => Ok(()),
            () = server.guard.stopping().cancelled() => Ok(()),
        };
        connection.left.cancel();
        server.requests.close();
        let _ = tokio::time::timeout(LAST_ANSWERS, server.requests.wait()).await;
        drop(closes);
        // The journal is written out even if serving failed.
        let finished = server.finish().await;
        drop(outlet);
        let _ = tokio::time::timeout(LAST_ANSWERS, writer).await;
        served.and(finished)
    }
}

async fn read_messages(
    connection: &Arc<Connection>,
    mut lines: Lines<impl AsyncRead + Unpin>,
    outlet: &Outlet,
) -> Result<(), McpError> {
    let server = &connection.server;
    let mut next = {
        let mut first = pin!(read_message(&mut lines, outlet));
        match tokio::time::timeout(GREETING_TIMEOUT, &mut first).await {
            Ok(first) => first,
            Err(_) => {
                server.meet(ClientTraits::default()).await?;
                first.await
            }
        }
    };
    if let Err(error) = server
        .meet(next.as_ref().map(traits_of).unwrap_or_default())
        .await
    {
        // A desktop client shows its user this, and not standard error.
        if let Some(Message::Request { id, .. }) = &next {
            send_error(outlet, id, internal(&error)).await;
        }
        return Err(error);
    }

    let slots = Arc::new(Semaphore::new(MAX_REQUESTS));
    let mut announcing = None;
    while let Some(message) = next {
        if matches!(&message, Message::Request { method, .. } if method == "initialize") {
            let changes =
                connection.announce_changes(List::ALL.into(), Object::default(), outlet.clone());
            announcing.replace(AbortOnDropHandle::new(tokio::spawn(changes)));
        }
        match take_slots(&slots, &message) {
            Ok(slot) => drop(connection.accept(message, outlet, slot)),
            Err(id) => {
                let problem = format!(
                    "the request was not run, because this server is at its limit of {MAX_REQUESTS} requests under way"
                );
                send_error(outlet, id, protocol::error(code::INVALID_REQUEST, problem)).await;
            }
        }
        next = read_message(&mut lines, outlet).await;
    }
    Ok(())
}

/// The error is the id of a request that there is no room for. To wait for room would leave a cancellation or the end of
/// the input unread, and queued effects would start for a client that has gone.
fn take_slots<'a>(
    slots: &Arc<Semaphore>,
    message: &'a Message,
) -> Result<Option<OwnedSemaphorePermit>, &'a Json> {
    let Message::Request { id, params, .. } = message else {
        return Ok(None);
    };
    let sizes = params
        .members()
        .map(|(key, value)| key.len() + value.get().len());
    let count = u32::try_from(1 + sizes.sum::<usize>() / BYTES_PER_SLOT).map_err(|_| id)?;
    let taken = slots.clone().try_acquire_many_owned(count);
    taken.map(Some).map_err(|_| id)
}

/// What a client says of itself in its first message.
fn traits_of(first: &Message) -> ClientTraits {
    let Message::Request { params, .. } = first else {
        return ClientTraits::default();
    };
    let fields = params.object("_meta");
    let prefers_stateless = fields.get(meta::VERSION).is_some();
    let capabilities = if prefers_stateless {
        fields.object(meta::CAPABILITIES)
    } else {
        params.object("capabilities")
    };
    ClientTraits {
        prefers_stateless,
        elicitation: capabilities.get("elicitation").cloned(),
    }
}

/// The next message. A line that is none gets an error, and costs nothing else.
async fn read_message(
    lines: &mut Lines<impl AsyncRead + Unpin>,
    outlet: &Outlet,
) -> Option<Message> {
    loop {
        let (id, code, problem) = match lines.next().await? {
            Line::Whole(bytes) => match Message::parse(&bytes) {
                Ok(message) => return Some(message),
                Err(Malformed {
                    id,
                    code,
                    problem,
                    has_method,
                }) => (id.filter(|_| has_method), code, problem),
            },
            Line::TooLong(ends) => {
                let problem = format!("it is longer than the limit of {MAX_LINE} bytes");
                (id_at_an_end(&ends), code::INVALID_REQUEST, problem)
            }
        };
        let error = protocol::error(code, format_args!("the message was not read: {problem}"));
        send_error(outlet, &id.unwrap_or_default(), error).await;
    }
}

/// A request's id stands before its parameters or after them, and they may have ids of their own.
fn id_at_an_end(ends: &[u8]) -> Option<Json> {
    let parameters = memchr::memmem::find(ends, b"\"params\"").unwrap_or(0);
    ids_in(&ends[..parameters])
        .next()
        .or_else(|| ids_in(ends).last())
}

async fn send_error(outlet: &Outlet, id: &Json, error: Json) {
    let text = protocol::response(id, &Err(error));
    let _ = outlet.send(Outgoing::response(text)).await;
}
