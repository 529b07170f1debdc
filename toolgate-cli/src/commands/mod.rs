//! One module for each subcommand. A command that returns an error prints it and exits with 1.

pub(crate) mod tools;
