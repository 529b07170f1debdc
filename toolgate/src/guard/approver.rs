//! Asks a person without pausing the run.

use futures_util::future::BoxFuture;

use crate::record::{Answer, PendingCall};

/// Answers pending calls inside the process, for programs that have a person at hand.
pub trait Approver: Send + Sync + 'static {
    /// The answer, or `None` to let the run pause. It is recorded like any other, and the first answer stands.
    fn review(&self, call: &PendingCall) -> impl Future<Output = Option<Answer>> + Send;
}

impl<F: Fn(&PendingCall) -> Option<Answer> + Send + Sync + 'static> Approver for F {
    async fn review(&self, call: &PendingCall) -> Option<Answer> {
        self(call)
    }
}

pub(crate) trait AnyApprover: Send + Sync {
    fn ask<'a>(&'a self, call: &'a PendingCall) -> BoxFuture<'a, Option<Answer>>;
}

impl<A: Approver> AnyApprover for A {
    fn ask<'a>(&'a self, call: &'a PendingCall) -> BoxFuture<'a, Option<Answer>> {
        Box::pin(self.review(call))
    }
}
