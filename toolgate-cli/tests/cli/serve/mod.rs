//! `toolgate serve` and `toolgate tokens`.

mod access;
mod activity;
mod approvers;
mod browser;
mod check;
mod openapi;
mod pages;
mod readers;
pub(crate) mod server;
mod sessions;
mod shop;
mod webdriver;
