//! What the macros expand to. It is not public API.

use std::convert::Infallible;
use std::fmt::Display;
use std::marker::PhantomData;
use std::sync::OnceLock;

use futures_util::future::BoxFuture;
pub use inventory;
pub use toolgate_macros::list_tools;

pub use crate::guard::for_macros::{
    Arguments, Failure, Needs, Output, Parameter, Registration, ToolFn, ToolMethod,
};
pub use crate::record::Trust;
use crate::tool::Serializer;

/// Exists so that a parameter of the wrong type gives one error.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a tool's parameter",
    label = "the model cannot write this type",
    note = "put `#[toolgate::tool_type]` on it, or derive `Deserialize` and `JsonSchema`",
    note = "for a value that comes from your program, write `#[inject] name: State<..>`"
)]
pub trait Written: serde::de::DeserializeOwned + schemars::JsonSchema + Send + 'static {}

#[diagnostic::do_not_recommend]
impl<T: serde::de::DeserializeOwned + schemars::JsonSchema + Send + 'static> Written for T {}

pub fn parameter<T: Written>(name: &'static str, description: &'static str) -> Parameter {
    Parameter::named::<T>(name, description.trim())
}

/// Method lookup prefers this to [`NotSerializable`], which tells whether a parameter's type is `Serialize`.
pub trait Serializable {
    fn toolgate_serializer(&self) -> Option<Serializer>;
}

impl<T: serde::Serialize + 'static> Serializable for PhantomData<T> {
    fn toolgate_serializer(&self) -> Option<Serializer> {
        Some(|decoded| serde_json::to_value(decoded.downcast_ref::<T>()?).ok())
    }
}

pub trait NotSerializable {
    fn toolgate_serializer(&self) -> Option<Serializer> {
        None
    }
}

impl<T> NotSerializable for &PhantomData<T> {}

/// Without it the schema would lack the default, and the gates would judge the call as if it had no value.
#[diagnostic::on_unimplemented(
    message = "the gates cannot be shown a default of type `{Self}`",
    note = "put `#[toolgate::tool_type]` on it, or derive `Serialize`"
)]
pub trait Shown {}

#[diagnostic::do_not_recommend]
impl<T: serde::Serialize> Shown for T {}

pub fn has_default<T: Shown>() {}

/// Builds a tool the first time that it is asked for.
pub fn once(built: &OnceLock<Built>, build: fn() -> Built) -> Built {
    built.get_or_init(build).clone()
}

pub type Built = Result<crate::Tool, crate::InvalidTool>;

#[diagnostic::on_unimplemented(
    message = "a tool cannot return `{Self}`",
    label = "the model cannot read this type",
    note = "put `#[toolgate::tool_type]` on it, or derive `Serialize`; a `Result`'s error must implement `Display`"
)]
pub trait Returned<Kind> {
    fn output(self, kind: Kind) -> Result<Output, Failure>;
}

pub struct Fallible;
pub struct Plain;

#[diagnostic::do_not_recommend]
impl<T: serde::Serialize, E: Display> Returned<Fallible> for Result<T, E> {
    fn output(self, _: Fallible) -> Result<Output, Failure> {
        Output::of(self)
    }
}

#[diagnostic::do_not_recommend]
impl<T: serde::Serialize> Returned<Plain> for T {
    fn output(self, _: Plain) -> Result<Output, Failure> {
        Output::of(Ok::<_, Infallible>(self))
    }
}

/// Method lookup prefers this to [`PlainKind`], which tells a `Result` by its type and not by its spelling.
pub trait FallibleKind {
    fn toolgate_kind(&self) -> Fallible {
        Fallible
    }
}

impl<T, E> FallibleKind for Result<T, E> {}

pub trait PlainKind {
    fn toolgate_kind(&self) -> Plain {
        Plain
    }
}

impl<T> PlainKind for &T {}

/// The compiler shows this line when a tool's future is not `Send`, so it says what to do.
#[rustfmt::skip]
pub fn tool_must_be_send<F>(tool: F) -> BoxFuture<'static, Result<Output, Failure>>
where
    F: Send, // Drop such a value before the `.await`, or use a `Send` one, such as `Arc` for `Rc`.
    F: Future<Output = Result<Output, Failure>> + 'static,
{
    Box::pin(tool)
}

/// Runs a synchronous tool off the executor.
pub async fn blocking(
    tool: impl FnOnce() -> Result<Output, Failure> + Send + 'static,
) -> Result<Output, Failure> {
    let span = tracing::Span::current();
    match tokio::task::spawn_blocking(move || span.in_scope(tool)).await {
        Ok(returned) => returned,
        Err(error) => error.try_into_panic().map_or_else(
            |error| Err(Failure::Lost(error.to_string())),
            |panic| std::panic::resume_unwind(panic),
        ),
    }
}

/// A tool's own endpoints. Their form was checked at compile time, and to drop one only narrows the tool further.
pub fn endpoints(entries: &[&str]) -> Vec<crate::Endpoint> {
    entries.iter().flat_map(|entry| entry.parse()).collect()
}

pub const fn check_name(name: &str) -> Result<(), &'static str> {
    crate::tool::check_name(name)
}

pub const fn check_label(label: &str) -> Result<(), &'static str> {
    crate::tool::check_label(label)
}

pub const fn check_endpoint(endpoint: &str) -> Result<(), &'static str> {
    crate::record::check_endpoint(endpoint)
}

pub const fn check_kind(kind: &str) -> Result<(), &'static str> {
    crate::tool::check_kind(kind)
}
