//! Writes an `[mcp.NAME]` table as TOML.

use serde_json::json;
use toolgate::mcp::McpServer;

/// How the server is reached. Its tools' labels go in a table of their own.
pub(super) fn table(name: &str, server: &McpServer) -> Vec<String> {
    let mut lines = vec![format!("[mcp.{name}]")];
    lines.push(match &server.url {
        Some(url) => format!("url = {}", text(url)),
        None => format!("command = {}", list(&server.command)),
    });
    for (group, pairs) in [
        ("env", &server.env),
        ("headers", &server.headers),
        ("header_env", &server.header_env),
    ] {
        lines.extend(
            pairs
                .iter()
                .map(|(name, value)| format!("{group}.{} = {}", key(name), text(value))),
        );
    }
    if !server.secret_env.is_empty() {
        lines.push(format!("secret_env = {}", list(&server.secret_env)));
    }
    lines.push(String::new());
    lines
}

/// A JSON string is a TOML string too, but for one control character that JSON leaves as it is.
fn text(value: &str) -> String {
    json!(value).to_string().replace('\u{7f}', "\\u007f")
}

pub(super) fn list(items: &[String]) -> String {
    let items: Vec<_> = items.iter().map(|item| text(item)).collect();
    format!("[{}]", items.join(", "))
}

pub(super) fn key(name: &str) -> String {
    let is_bare = !name.is_empty()
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '-'));
    if is_bare { name.to_owned() } else { text(name) }
}
