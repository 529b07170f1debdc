//! One module for each page, with the forms that it posts.

mod answer_form;
mod cards;
pub(super) mod changed_tools;
pub(super) mod endpoints;
mod evaluations;
pub(super) mod failure;
pub(super) mod halts;
pub(super) mod inbox;
mod inbox_search;
pub(super) mod overview;
pub(super) mod question;
mod receipt;
pub(super) mod run;
pub(super) mod runs;
pub(super) mod sign_in;
mod timeline;
mod timeline_items;
pub(super) mod tools;
mod warnings;

use axum::response::{Html, IntoResponse as _, Response};

use super::problem::Problem;

type Page = Result<Html<String>, Problem>;

/// A page that says what was wrong with a form, and has that form as it was filled in.
fn refused(problem: &Problem, page: Page) -> Result<Response, Problem> {
    Ok((problem.status, page?).into_response())
}

/// The value of a form's field, unless it was left blank.
fn given(field: &str) -> Option<&str> {
    Some(field.trim()).filter(|field| !field.is_empty())
}
