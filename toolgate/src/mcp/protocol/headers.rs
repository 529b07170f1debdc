//! The headers in which a stateless request over HTTP repeats parts of its body, for gateways that read no bodies.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

use super::Object;

pub(crate) const SESSION_HEADER: &str = "mcp-session-id";
pub(crate) const VERSION_HEADER: &str = "mcp-protocol-version";
pub(crate) const METHOD_HEADER: &str = "mcp-method";
pub(crate) const NAME_HEADER: &str = "mcp-name";
const ENCODED_START: &str = "=?base64?";
const ENCODED_END: &str = "?=";

/// The tool, prompt or resource that a request is about.
pub(crate) fn name_of(method: &str, params: &Object) -> Option<String> {
    match method {
        "tools/call" | "prompts/get" => params.text("name"),
        "resources/read" => params.text("uri"),
        _ => None,
    }
}

/// A text as it stands in such a header.
pub(crate) fn header_text(text: &str) -> String {
    let is_plain = text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) && text.trim() == text;
    let looks_encoded = text.starts_with(ENCODED_START) && text.ends_with(ENCODED_END);
    if is_plain && !looks_encoded {
        return text.to_owned();
    }
    format!(
        "{ENCODED_START}{}{ENCODED_END}",
        BASE64_STANDARD.encode(text)
    )
}

/// The headers for the arguments that a tool's schema marks with `x-mcp-header`.
pub(crate) fn parameter_headers(schema: &Value, arguments: &Object) -> Vec<(String, String)> {
    let mut headers = Vec::new();
    for (name, argument) in arguments.members() {
        let property = &schema["properties"][name];
        if argument.get().starts_with('{') && property.get("properties").is_some() {
            headers.extend(parameter_headers(
                property,
                &Object::of(argument).unwrap_or_default(),
            ));
        } else if let Some(header) = property["x-mcp-header"].as_str()
            && !argument.get().starts_with(['{', '[', 'n'])
        {
            headers.push((
                format!("mcp-param-{header}"),
                header_text(&argument.to_text()),
            ));
        }
    }
    headers
}
