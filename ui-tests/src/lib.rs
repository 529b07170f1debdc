//! What the compiler says to users of the macros. The cases are in `tests/`.
//!
//! After changing a message, run `TRYBUILD=overwrite cargo test --test ui` and read the difference.
