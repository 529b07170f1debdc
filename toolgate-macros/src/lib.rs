//! The attribute macros of `toolgate`. Use them through that crate.

mod client;
mod options;
mod runtime;
mod tool;
mod tool_type;

use proc_macro::TokenStream;

/// Turns a function into a tool with a JSON schema, registered at link time. The function stays callable as it is.
///
/// | Option | Meaning |
/// |---|---|
/// | `side_effects = [..]` | Labels for what it changes. Required; `[]` for a tool that only reads |
/// | `name = ".."` | The name that the model calls. By default the function's |
/// | `description = ".."` | By default the doc comment |
/// | `timeout = "30s"` | By default ten minutes. A number is seconds |
/// | `idempotent` | It may be retried unasked when its outcome is unknown |
/// | `trusted_output` | No third party can write its output. `trusted_output = ["$.id"]` trusts only those paths |
///
/// A parameter takes doc comments, `#[default(value)]`, `#[serde(..)]` and `#[schemars(..)]`. `#[destination]` marks one that says where
/// the effect lands, and `#[inject]` one that comes from the runner: `Http<C>`, `State<T>` or `CallInfo`.
#[proc_macro_attribute]
pub fn function_tool(options: TokenStream, item: TokenStream) -> TokenStream {
    tool::expand(options.into(), item.into()).into()
}

/// Makes a unit struct the name of an HTTP client, for use as `#[inject] http: Http<Name>`.
///
/// | Option | Meaning |
/// |---|---|
/// | `endpoints = [..]` | All that it may reach. Without any, whatever the endpoint index holds |
/// | `base_url = ".."` | What goes before a URL that has no scheme |
/// | `timeout = "30s"`, `connect_timeout = "5s"` | By default two minutes and five seconds |
/// | `headers = [("Accept", "text/csv")]` | Default headers |
/// | `bearer_env = "VAR"` | A bearer token from this variable |
/// | `key_header = "X-Key", key_env = "VAR"` | A key from this variable, in this header |
/// | `secret_fields = [..]` | Query, body and header fields to keep out of the record |
/// | `root_certificates = "ca.pem"` | Roots to trust beside the system's, read at run time |
/// | `max_response_bytes = 1_000_000` | By default 32 MiB |
#[proc_macro_attribute]
pub fn trusted_http(options: TokenStream, item: TokenStream) -> TokenStream {
    client::expand(options.into(), item.into()).into()
}

/// Derives `Serialize`, `Deserialize` and `JsonSchema`, with no need to depend on serde or schemars.
///
/// Put it first on a struct or enum that a tool takes or returns, or that an agent answers with.
#[proc_macro_attribute]
pub fn tool_type(options: TokenStream, item: TokenStream) -> TokenStream {
    tool_type::expand(options.into(), item.into()).into()
}
