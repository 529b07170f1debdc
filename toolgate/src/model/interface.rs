//! The [`Model`] trait, and what lets it be used behind a pointer, as in `Box<dyn Model>`.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::error::ModelError;
use super::request::ModelRequest;
use crate::record::{Endpoint, Reply};
use crate::{ConfigError, ToolSpec};

/// Something that takes a turn in a conversation. It only proposes calls; the runner judges and runs them.
///
/// A `Box<dyn Model>` or an `Arc<dyn Model>` is a model too.
///
/// ```
/// use toolgate::model::{Model, ModelError, ModelRequest};
/// use toolgate::record::Reply;
///
/// struct Counter;
///
/// impl Model for Counter {
///     fn name(&self) -> &str {
///         "counter"
///     }
///
///     async fn respond(&self, request: ModelRequest<'_>) -> Result<Reply, ModelError> {
///         Ok(Reply::text(format!("{} messages so far", request.messages().len())))
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a model",
    note = "`model::from_env()` and its kin return a `Result`; add `?`"
)]
pub trait Model: AnyModel + Send + Sync + 'static {
    /// The model's name, for traces.
    fn name(&self) -> &str;

    /// Takes one turn. A turn that was cut off is an error, never a reply.
    ///
    /// # Errors
    ///
    /// There is no usable turn. Wrap an error of your own with [`ModelError::other`].
    fn respond(
        &self,
        request: ModelRequest<'_>,
    ) -> impl Future<Output = Result<Reply, ModelError>> + Send
    where
        Self: Sized;

    /// Who serves it, for traces.
    fn provider(&self) -> &str {
        "custom"
    }

    /// The endpoints that it reaches through [`ModelRequest::http`].
    fn endpoints(&self) -> Vec<Endpoint> {
        Vec::new()
    }

    /// Keys that it holds, which the runner keeps out of the journal.
    fn secrets(&self) -> Vec<&str> {
        Vec::new()
    }

    /// Checks, when an agent is built, that it can work as it is set up and with these tools.
    ///
    /// # Errors
    ///
    /// It cannot, and then the agent is not built.
    fn validate(&self, _tools: &[&ToolSpec]) -> Result<(), ConfigError> {
        Ok(())
    }
}

/// [`Model::respond`] with a boxed future, which a trait object can have. Every model has it, and it is not exported.
pub trait AnyModel {
    fn respond_boxed<'a>(
        &'a self,
        request: ModelRequest<'a>,
    ) -> BoxFuture<'a, Result<Reply, ModelError>>;
}

impl<M: Model> AnyModel for M {
    fn respond_boxed<'a>(
        &'a self,
        request: ModelRequest<'a>,
    ) -> BoxFuture<'a, Result<Reply, ModelError>> {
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
