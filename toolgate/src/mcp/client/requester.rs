//! The client of the proxy that a request to a server is made for.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use crate::guard::served::SessionIdentity;
use crate::mcp::protocol::{Object, Reply};
use crate::record::Json;

tokio::task_local! {
    /// It is set while the proxy runs a call. A tool's entry point takes only a permit, which knows of no client.
    pub(crate) static REQUESTER: Arc<dyn Requester>;
}

pub(crate) trait Requester: Send + Sync {
    /// The `_meta` of its request.
    fn meta(&self) -> &Object;

    /// Its `elicitation` capability, if it can put a question to its user.
    fn elicitation(&self) -> Option<Json>;

    /// One session must never get another's question.
    fn session(&self) -> SessionIdentity;

    /// Passes on the parameters of a progress notification.
    fn progress(&self, params: Object);

    /// Puts a server's question to its user. Dropping the future withdraws the question.
    fn ask(&self, params: Json) -> BoxFuture<'_, Reply>;
}
