//! What decides whether a call may run: the embedded [`Policy`], the hosted [`Stage0`], and any [`Gate`] of yours.

mod boxed;
mod own_files;
mod own_paths;
mod paths;
pub mod policy;
mod set;
pub mod stage0;

use std::future::Future;

pub use policy::Policy;
pub use stage0::Stage0;
#[doc(inline)]
pub use toolgate_core::policy::{Intent, Progress};

pub(crate) use own_paths::OwnPaths;
pub(crate) use set::{Approved, GateSet, NamedGate, POLICY_GATE, TOOL, TOOLGATE, objection};
pub(crate) use toolgate_core::policy::{Knowledge, ToolHost};

use crate::record::{Decision, Fault};

/// Something that every call is put to. Adding a gate never widens what may run.
///
/// ```
/// use toolgate::prelude::*;
///
/// struct NoMondays;
///
/// impl Gate for NoMondays {
///     async fn check(&self, intent: &Intent) -> Result<Decision, Fault> {
///         Ok(match intent.args()["day"].as_str() {
///             Some("monday") => Decision::deny("Nothing ships on a Monday."),
///             _ => Decision::allow(),
///         })
///     }
/// }
///
/// let runner = Runner::builder().gate(NoMondays);
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a gate",
    note = "implement `Gate` with `async fn check(&self, intent: &Intent) -> Result<Decision, Fault>`"
)]
pub trait Gate: boxed::AnyGate + Send + Sync + 'static {
    /// Decides on one call. A fault, a panic or a time-out stops the call, and no approval overrides that.
    ///
    /// A person's approval lifts a DEFER, unless the gate reads [`Intent::approval`] and defers all the same.
    fn check(&self, intent: &Intent) -> impl Future<Output = Result<Decision, Fault>> + Send
    where
        Self: Sized;

    /// Its name in the journal and in a policy's `require_gates`. The default is the type's name.
    fn name(&self) -> &str {
        crate::short_type_name::<Self>()
    }

    /// Keys that it holds, which the runner keeps out of the journal.
    fn secrets(&self) -> Vec<&str> {
        Vec::new()
    }
}
