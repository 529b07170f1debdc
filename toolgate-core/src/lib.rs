//! The part of toolgate that decides and verifies. It opens no file, socket or database, and needs no async runtime.
//!
//! Depend on `toolgate`, which re-exports what programs use. The rest of this crate serves `toolgate` alone, and may
//! change in any release.
//!
//! Each module uses only those above it:
//!
//! | Module | Holds |
//! |---|---|
//! | [`record`] | Events, the fold that turns them into a run's state, provenance, secrets and endpoint matching |
//! | [`tool`] | Specs, schemas, and the reading of arguments |
//! | [`policy`] | The policy engine |
//! | [`seal`] | The hash chain, and the signatures over it |

pub mod policy;
pub mod record;
pub mod seal;
pub mod tool;

/// What stands in the record where a secret was.
pub const REDACTED: &str = "[REDACTED]";
/// A shorter secret is removed where it is named, but not hunted for elsewhere, where it would match plain words.
pub const MIN_SECRET: usize = 8;

/// The settings of every property test: the same cases on every run, and no files left behind.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    }
}
