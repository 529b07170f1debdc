//! The way from a permit back to its session.

use std::fmt::Display;

use serde::Serialize;

use super::Session;
use crate::gate::policy::BeforeEffect;
use crate::guard::{CallOutcome, GuardError, Permit};
use crate::record::CallId;

/// A result that a session is owed. If it is dropped unpaid, the session is told that the outcome is unknown.
pub(in crate::guard) struct Receipt(Option<Owed>);

struct Owed {
    session: Session,
    call: CallId,
    /// The policy file as it was before an effect.
    before: Option<BeforeEffect>,
}

impl Receipt {
    pub(super) fn new(session: &Session, call: CallId, before: Option<BeforeEffect>) -> Self {
        Self(Some(Owed {
            session: session.clone(),
            call,
            before,
        }))
    }
}

impl Owed {
    async fn report(self, outcome: CallOutcome) -> Result<(), GuardError> {
        if let Some(before) = self.before {
            self.session.guard().gates().after_effect(before).await;
        }
        self.session.report(self.call, outcome).await
    }

    /// The guard owns the task, so a caller that drops its future does not lose the result, and shutting down waits.
    fn spawn(self, runtime: &tokio::runtime::Handle, outcome: CallOutcome) -> Reporting {
        let effects = self.session.guard().0.effects.clone();
        effects.spawn_on(self.report(outcome), runtime)
    }
}

type Reporting = tokio::task::JoinHandle<Result<(), GuardError>>;

impl Drop for Receipt {
    fn drop(&mut self) {
        // With no runtime left to report in, the result becomes overdue, which comes to the same.
        if let (Some(owed), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            drop(owed.spawn(
                &runtime,
                CallOutcome::Unknown("its permit was dropped with no result".into()),
            ));
        }
    }
}

impl Permit {
    /// Records the tool's output.
    ///
    /// # Errors
    ///
    /// The store fails, or a person has already said what became of the call. Do not run the tool again.
    pub fn finish<T: Serialize>(
        self,
        output: T,
    ) -> impl Future<Output = Result<(), GuardError>> + Send + use<T> {
        self.report(CallOutcome::output(output))
    }

    /// Records that the tool failed, and had no effect. If it may have had one, use [`Permit::unknown`].
    ///
    /// # Errors
    ///
    /// As for [`Permit::finish`].
    pub fn fail<E: Display>(
        self,
        error: E,
    ) -> impl Future<Output = Result<(), GuardError>> + Send + use<E> {
        // The alternate form makes anyhow print its causes.
        self.report(CallOutcome::Error(format!("{error:#}")))
    }

    /// Records that the effect may or may not have happened. The same call then waits until a person has said which.
    ///
    /// # Errors
    ///
    /// As for [`Permit::finish`].
    pub fn unknown<E: Display>(
        self,
        cause: E,
    ) -> impl Future<Output = Result<(), GuardError>> + Send + use<E> {
        self.report(CallOutcome::Unknown(format!("{cause:#}")))
    }

    /// Gives the permit up for the call's id, so that [`Session::report`] can give the result from anywhere.
    ///
    /// An effect with no result after ten minutes has an unknown outcome.
    pub fn detach(mut self) -> CallId {
        self.take_owed();
        self.call_id()
    }

    fn take_owed(&mut self) -> Option<Owed> {
        self.take_receipt()?.0.take()
    }

    async fn report(mut self, outcome: CallOutcome) -> Result<(), GuardError> {
        let owed = self
            .take_owed()
            .ok_or(GuardError::NotRunning(self.call_id()))?;
        owed.spawn(&tokio::runtime::Handle::current(), outcome)
            .await
            .map_err(|_| GuardError::ShuttingDown)?
    }
}
