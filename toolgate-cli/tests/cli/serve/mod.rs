//! `toolgate serve` and `toolgate tokens`.

mod access;
mod activity;
mod approvers;
mod browser;
mod check;
mod crowds;
mod evaluations;
mod openapi;
mod pages;
mod readers;
pub(crate) mod server;
mod sessions;
mod shop;
mod single_sign_on;
mod webdriver;
mod webhooks;
