//! The part of an HTTP body that holds one message, and that can tell when it has been written.

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt as _};
use tokio::sync::oneshot;

use crate::mcp::protocol::Unwritten;

/// Text that hyper holds until the socket has taken all of it, or the connection has broken.
struct Lent {
    text: Vec<u8>,
    _returned_on_drop: oneshot::Sender<()>,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.text
    }
}

/// hyper says nothing of what it has written, but it asks for more of a body only while its connection lives. So the
/// last byte is held back until hyper has let go of the rest. No client can have a whole message that has no receipt.
pub(super) fn frames(message: Unwritten) -> BoxStream<'static, Bytes> {
    let mut text = message.text.into_bytes();
    let Some(receipt) = message.receipt else {
        return stream::iter([text.into()]).boxed();
    };
    let last_byte = Vec::from_iter(text.pop());
    let (returned_on_drop, returned) = oneshot::channel();
    let lent = Bytes::from_owner(Lent {
        text,
        _returned_on_drop: returned_on_drop,
    });
    let end = async move {
        let _ = returned.await;
        let _ = receipt.send(());
        last_byte.into()
    };
    stream::iter([lent]).chain(stream::once(end)).boxed()
}
