//! The fields in which an approver edits a call, and the answer that the form sends back.

use maud::{Markup, html};
use serde_json::{Map, Value};
use toolgate::PendingCall;

use crate::serve::api::Given;
use crate::serve::problem::Problem;
use crate::serve::view::Line;

/// The name of an argument's field starts with this.
const EDIT: &str = "edit.";
/// The fields that a browser sends only when they are ticked.
const BOXES: [&str; 2] = ["remember", "vouch"];

/// The value that a field was last sent with.
pub(super) fn sent<'a>(fields: &'a [(String, String)], name: &str) -> Option<&'a str> {
    let found = fields.iter().find(|(field, _)| field == name);
    found.map(|(_, text)| text.as_str())
}

/// What an approver may add to a plain yes, filled in as in `fields`.
pub(super) fn options(call: &PendingCall, fields: &[(String, String)]) -> Markup {
    let mut names: Vec<_> = call
        .editable
        .iter()
        .map(|editable| &editable.argument)
        .collect();
    names.sort_unstable();
    names.dedup();
    html! {
        @if !names.is_empty() {
            details.edits open[!fields.is_empty()] {
                summary { "Edit before you approve" }
                @for name in names {
                    label {
                        code { (Line(name)) }
                        // A browser drops the first line break of a text area.
                        textarea name={ (EDIT) (name) } rows="1" spellcheck="false" {
                            "\n"
                            @if let Some(text) = sent(fields, &format!("{EDIT}{name}")) { (text) } @else { (as_typed(&call.args[name])) }
                        }
                    }
                }
            }
        }
        @if !call.rememberable.is_empty() {
            label.remember {
                input type="checkbox" name="remember" checked[sent(fields, "remember").is_some()];
                " Also approve later calls of this tool, to the same destinations, in this session"
            }
        }
        @if !call.vouchable.is_empty() {
            label.remember {
                input type="checkbox" name="vouch" checked[sent(fields, "vouch").is_some()];
                " Also vouch for these destinations in this session, as if the user had named them"
            }
        }
    }
}

/// Text stands as it is, and any other value as JSON.
fn as_typed(value: &Value) -> String {
    match value {
        Value::String(text) => unify_line_breaks(text),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

fn unify_line_breaks(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// Reads the form of the card for `call`. A field that was left as it was is no edit.
pub(super) fn read(fields: Vec<(String, String)>, call: &PendingCall) -> Result<Given, Problem> {
    let mut answer = Map::new();
    let mut edits = Map::new();
    for (name, text) in fields {
        let Some(argument) = name.strip_prefix(EDIT) else {
            let value = if BOXES.contains(&name.as_str()) {
                true.into()
            } else {
                text.into()
            };
            answer.insert(name, value);
            continue;
        };
        let text = unify_line_breaks(&text);
        let before = &call.args[argument];
        if text != as_typed(before) {
            edits.insert(argument.to_owned(), edited_value(argument, before, text)?);
        }
    }
    // The options stay filled in when Reject is pressed.
    if answer
        .get("choice")
        .is_some_and(|choice| choice == "approved")
    {
        answer.extend((!edits.is_empty()).then(|| ("args".into(), edits.into())));
    } else {
        answer.retain(|name, _| !BOXES.contains(&name.as_str()));
    }
    serde_json::from_value(answer.into()).map_err(Problem::invalid)
}

fn edited_value(argument: &str, before: &Value, text: String) -> Result<Value, Problem> {
    match (before, serde_json::from_str(&text)) {
        (Value::String(_), _) | (Value::Null, Err(_)) => Ok(text.into()),
        (_, Ok(value)) => Ok(value),
        (_, Err(_)) => Err(Problem::invalid(format_args!(
            "{text:?} is not a value for `{argument}`; write it in the form of {before}, with no separator in a number"
        ))),
    }
}
