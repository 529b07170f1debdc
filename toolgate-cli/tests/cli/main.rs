//! Tests of the real `toolgate` binary, with a module for each area.

mod basics;
mod support;
