//! Follows a run's hash chain, and checks its end against the run's seal.

use super::TrustedKeys;
use super::error::{ChainError, ChainProblem};
use crate::record::{Digest, Entry, RunId, Seal, Timestamp};

/// A position in one run's chain. It keeps no events, so a run of any length is checked in constant memory.
///
/// No event is to be believed until [`Chain::verify`] passes: anyone can compute the hashes.
#[derive(Debug, Clone)]
pub struct Chain<'a> {
    org: &'a str,
    run: RunId,
    events: u64,
    head: Digest,
    /// How the last event that it passed begins, which is with its time.
    last_start: [u8; START_BYTES],
}

/// Every event that toolgate writes starts like this.
const START_BYTES: usize = r#"{"at":"2000-01-01T00:00:00.000Z""#.len();

impl<'a> Chain<'a> {
    /// Starts before a run's first event.
    pub fn new(org: &'a str, run: RunId) -> Self {
        Self::resume(org, run, 0, Digest::default())
    }

    /// Starts after the first `events` events of a run, the last of which has the hash `head`.
    ///
    /// Both must come from events that the caller wrote or verified. If the run no longer starts with those events,
    /// the chain will not end in the sealed head.
    pub fn resume(org: &'a str, run: RunId, events: u64, head: Digest) -> Self {
        Self {
            org,
            run,
            events,
            head,
            last_start: [0; START_BYTES],
        }
    }

    /// How many events it has passed.
    pub fn events(&self) -> u64 {
        self.events
    }

    /// The hash of the last of them.
    pub fn head(&self) -> Digest {
        self.head
    }

    /// Reads an event of this run.
    pub fn parse(&self, body: &[u8]) -> Result<Entry, ChainError> {
        serde_json::from_slice(body).map_err(|error| self.error(ChainProblem::Unreadable(error)))
    }

    /// Passes the next event.
    pub fn link(&mut self, body: &[u8]) {
        self.events += 1;
        self.head = self.head.then(body);
        self.last_start = body.first_chunk().copied().unwrap_or([0; START_BYTES]);
    }

    /// The time of the last event. One that does not start with it is taken to be later than any certificate.
    fn last_time(&self) -> Timestamp {
        let time = self.last_start.strip_prefix(br#"{"at":"#);
        let time = time.and_then(|time| serde_json::from_slice(time).ok());
        time.unwrap_or(Timestamp::from_millis(i64::MAX))
    }

    /// Passes the next event, and checks the position and hash that were stored with it. A failure names the event.
    pub fn link_stored(&mut self, seq: i64, hash: &[u8], body: &[u8]) -> Result<(), ChainError> {
        let position = self.events;
        self.link(body);
        if u64::try_from(seq) != Ok(position) || hash != self.head.0 {
            return Err(self.error(ChainProblem::BrokenLink(position)));
        }
        Ok(())
    }

    /// Checks that the events so far are exactly those that one of `keys` sealed.
    pub fn verify(&self, seal: &Seal, keys: &TrustedKeys) -> Result<(), ChainError> {
        if self.events != seal.events {
            return Err(self.error(ChainProblem::WrongLength {
                found: self.events,
                sealed: seal.events,
            }));
        }
        if self.head != seal.head {
            return Err(self.error(ChainProblem::WrongHead));
        }
        keys.check(self.org, self.run, seal, self.last_time())
            .map_err(|error| self.error(ChainProblem::Seal(error)))
    }

    fn error(&self, problem: ChainProblem) -> ChainError {
        ChainError {
            run: self.run,
            problem,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::SigningKey;
    use super::*;
    use crate::record::RunStatus;

    #[test]
    fn a_resumed_chain_verifies_only_from_the_head_that_the_run_had() {
        let run = RunId::from_key("run");
        let key = SigningKey::generate().unwrap();
        let keys = TrustedKeys::from(key.public_key());
        let mut whole = Chain::new("org", run);
        whole.link(b"first");
        let first = whole.head();
        whole.link(b"second");
        let seal = key.seal("org", run, whole.events(), whole.head(), RunStatus::Running);

        let verify_from = |events, head| {
            let mut chain = Chain::resume("org", run, events, head);
            chain.link(b"second");
            chain.verify(&seal, &keys).map_err(|error| error.problem)
        };
        verify_from(1, first).unwrap();
        assert!(matches!(
            verify_from(1, Digest::of(b"another start")),
            Err(ChainProblem::WrongHead)
        ));
        assert!(matches!(
            verify_from(2, first),
            Err(ChainProblem::WrongLength {
                found: 3,
                sealed: 2
            })
        ));
    }
}
