//! One module for each page, with the forms that it posts.

mod answer_form;
mod cards;
pub(super) mod endpoints;
mod evaluations;
pub(super) mod inbox;
pub(super) mod overview;
pub(super) mod question;
pub(super) mod run;
pub(super) mod runs;
pub(super) mod sign_in;
mod timeline;
pub(super) mod tools;

type Page = Result<axum::response::Html<String>, super::problem::Problem>;
