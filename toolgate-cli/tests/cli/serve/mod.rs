//! `toolgate serve` and `toolgate tokens`.

mod access;
mod activity;
mod browser;
mod check;
mod pages;
pub(crate) mod server;
mod shop;
mod webdriver;
