//! Lets a [`Model`] be used behind a pointer, as in `Box<dyn Model>`.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::{Model, ModelError, ModelRequest};
use crate::record::{Endpoint, Reply};
use crate::{ConfigError, ToolSpec};

/// [`Model::respond`] with a boxed future, which a trait object can have. Every model has it.
pub trait AnyModel {
    #[doc(hidden)]
    fn respond_boxed<'a>(&'a self, request: ModelRequest<'a>) -> BoxFuture<'a, Result<Reply, ModelError>>;
}

impl<M: Model> AnyModel for M {
    fn respond_boxed<'a>(&'a self, request: ModelRequest<'a>) -> BoxFuture<'a, Result<Reply, ModelError>> {
        Box::pin(self.respond(request))
    }
}

macro_rules! forward {
    ($($pointer:ident),*) => {$(
        impl<M: Model + ?Sized> Model for $pointer<M> {
            fn name(&self) -> &str {
                M::name(self)
            }

            async fn respond(&self, request: ModelRequest<'_>) -> Result<Reply, ModelError> {
                M::respond_boxed(self, request).await
            }

            fn provider(&self) -> &str {
                M::provider(self)
            }

            fn endpoints(&self) -> Vec<Endpoint> {
                M::endpoints(self)
            }

            fn secrets(&self) -> Vec<&str> {
                M::secrets(self)
            }

            fn validate(&self, tools: &[&ToolSpec]) -> Result<(), ConfigError> {
                M::validate(self, tools)
            }
        }
    )*};
}

forward!(Box, Arc);
