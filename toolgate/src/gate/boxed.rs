//! Lets a [`Gate`] be used behind a pointer, as in `Box<dyn Gate>`.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::{Gate, Intent};
use crate::record::{Decision, Fault};

/// [`Gate::check`] with a boxed future, which a trait object can have. Every gate has it.
pub trait AnyGate {
    /// Calls [`Gate::check`].
    fn check_boxed<'a>(&'a self, intent: &'a Intent) -> BoxFuture<'a, Result<Decision, Fault>>;
}

impl<G: Gate> AnyGate for G {
    fn check_boxed<'a>(&'a self, intent: &'a Intent) -> BoxFuture<'a, Result<Decision, Fault>> {
        // The call is inside the future, so that a panic before its first `await` is caught like any other.
        Box::pin(async move { self.check(intent).await })
    }
}

macro_rules! forward {
    ($($pointer:ident),*) => {$(
        impl<G: Gate + ?Sized> Gate for $pointer<G> {
            async fn check(&self, intent: &Intent) -> Result<Decision, Fault> {
                G::check_boxed(self, intent).await
            }

            fn name(&self) -> &str {
                G::name(self)
            }

            fn secrets(&self) -> Vec<&str> {
                G::secrets(self)
            }
        }
    )*};
}

forward!(Box, Arc);
