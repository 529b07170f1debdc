//! The attribute macros of `toolgate`. Use them through that crate.

mod client;
mod options;
mod runtime;
mod sandbox;
mod tool;
mod tool_type;

use proc_macro::TokenStream;

/// Turns a function into a tool with a JSON schema, registered at link time. The function stays callable as it is.
///
/// ```
/// use toolgate::prelude::*;
///
/// /// Send an email.
/// #[function_tool(side_effects = ["communication"], timeout = "30s")]
/// async fn send_email(
///     /// The recipient's address.
///     #[destination]
///     to: String,
///     body: &str,
///     #[default(false)] urgent: bool,
/// ) -> std::io::Result<String> {
///     Ok(format!("Queued {} bytes for {to}, urgent: {urgent}", body.len()))
/// }
///
/// // Give these to an agent.
/// let tools = tools![send_email];
/// ```
///
/// The model reads the doc comments, and writes the arguments. The gate sees each call before the function runs, and
/// decides by the `side_effects` labels and the arguments. A function that is not `async` runs on a thread that may
/// block. It returns a value that is `Serialize`, or a `Result` of one whose error is `Display`. An `Image`
/// within that value reaches the model as a picture.
///
/// # Options
///
/// | Option | Meaning |
/// |---|---|
/// | `side_effects = [..]` | Labels for what it changes. Required; `[]` for a tool that only reads |
/// | `name = ".."` | The name that the model calls. By default the function's |
/// | `description = ".."` | By default the doc comment |
/// | `endpoints = [..]` | All that it may reach, of what its clients and commands may |
/// | `timeout = "30s"` | By default ten minutes. A number is seconds |
/// | `idempotent` | It may be retried unasked when its outcome is unknown |
/// | `trusted_output` | No third party can write its output. `trusted_output = ["$.id"]` trusts only those paths |
/// | `private` | Its output is for the run's actor alone |
/// | `readers = ["$.email"]` | Its output is private, and also for those named at these paths, or in a `"group:NAME"` |
/// | `publishes` | Anyone may read the call |
/// | `internal` | What it sends or stores stays inside, so private data may go there |
/// | `creates = [("file", "$.id")]` | It makes a thing of this kind, whose id is at this path |
/// | `finds = [("file", "$[*].id")]` | It looks things of this kind up |
///
/// # Parameters
///
/// | Attribute | Meaning |
/// |---|---|
/// | A doc comment | Its description in the schema |
/// | `#[default(value)]` | The model may leave it out |
/// | `#[destination]` | It says where the effect lands, such as a path |
/// | `#[destination(kind = "file")]` | It takes a thing of this kind. One that the run made is vouched |
/// | `#[destination(kind = "file", found)]` | So is one that the run found. Not for a tool that destroys |
/// | `#[recipient]` | A destination that gets to read the call. A mail address or a URL does so unmarked |
/// | `#[inject]` | It comes from the runner: `Http<C>`, `Dir<D>`, `Command<C>`, `State<T>` or `CallInfo` |
/// | `#[serde(..)]`, `#[schemars(..)]` | As on a struct's field |
///
/// For a struct or an enum of your own, see [`macro@tool_type`].
///
/// # Errors
///
/// It does not compile, and the error names the fix, if:
///
/// - `side_effects` is missing, or an option is unknown or given twice;
/// - the function is generic or `unsafe`, or has a future that is not `Send`;
/// - it is a method, and its block lacks [`macro@function_tools`];
/// - a parameter is a pattern, borrows other than as `&T` or `Option<&T>`, or has a serde `alias`.
///
/// A schema that cannot be used is an `InvalidTool` when the agent is built. At run time, arguments that do not fit the
/// schema go back to the model, and the function does not run.
#[proc_macro_attribute]
pub fn function_tool(options: TokenStream, item: TokenStream) -> TokenStream {
    tool::expand(options.into(), item.into()).into()
}

/// Makes tools of the methods of an `impl` block that have [`macro@function_tool`]. They stay callable as they are.
///
/// ```
/// use toolgate::prelude::*;
///
/// struct Billing {
///     currency: String,
/// }
///
/// #[function_tools]
/// impl Billing {
///     /// Refund an order.
///     #[function_tool(side_effects = ["payment"])]
///     async fn refund(&self, order: &str, amount: u32) -> String {
///         format!("refunded {amount} {} on {order}", self.currency)
///     }
/// }
///
/// let one = tools![Billing::refund];
/// let all = tools![Billing];
/// // `&self` is the runner's `State<Billing>`.
/// let builder = Runner::builder().state(Billing { currency: "EUR".into() });
/// ```
///
/// # Errors
///
/// It does not compile if the block is generic, implements a trait or has no tool, or if a tool takes `self` other than
/// as `&self`.
#[proc_macro_attribute]
pub fn function_tools(options: TokenStream, item: TokenStream) -> TokenStream {
    tool::methods::expand_block(options.into(), item.into()).into()
}

/// What `tools!` expands to.
#[doc(hidden)]
#[proc_macro]
pub fn list_tools(input: TokenStream) -> TokenStream {
    tool::list::expand(input.into()).into()
}

/// Makes a unit struct the name of an HTTP client, for use as `#[inject] http: Http<Name>`.
///
/// ```
/// use toolgate::prelude::*;
///
/// #[trusted_http(
///     base_url = "https://api.example.com",
///     endpoints = ["GET https://api.example.com/orders/{id}"],
///     bearer_env = "SHOP_TOKEN",
/// )]
/// struct Shop;
///
/// /// Look an order up.
/// #[function_tool(side_effects = [])]
/// async fn order(#[inject] http: Http<Shop>, id: String) -> Result<Value, HttpError> {
///     http.get("/orders/{id}").path_param("id", id).send().await?.error_for_status()?.json().await
/// }
/// ```
///
/// An endpoint is `[METHOD ]scheme://host[:port]/path`. `{name}` stands for one segment, a last `{*rest}` for the
/// remainder, and a leading `*.` for subdomains. The credential goes to one origin: that of `base_url`, or else the
/// only one among the endpoints. `RunnerBuilder::client` changes the settings at run time.
///
/// # Options
///
/// | Option | Meaning |
/// |---|---|
/// | `endpoints = [..]` | All that it may reach. Without any, what an operator has added to the index and no other client declares |
/// | `queries = [..]` | More endpoints, which read by `POST`. A tool with no side effects may use them |
/// | `base_url = ".."` | What goes before a URL that has no scheme |
/// | `timeout = "30s"`, `connect_timeout = "5s"` | By default two minutes and five seconds |
/// | `headers = [("Accept", "text/csv")]` | Default headers |
/// | `bearer_env = "VAR"` | A bearer token from this variable |
/// | `key_header = "X-Key", key_env = "VAR"` | A key from this variable, in this header |
/// | `secret_fields = [..]` | Query, body and header fields to keep out of the record |
/// | `root_certificates = "ca.pem"` | Roots to trust beside the system's, read at run time |
/// | `max_response_bytes = 1_000_000` | By default 32 MiB |
/// | `internal` | What it sends stays inside, so private data may go there |
///
/// # Errors
///
/// It does not compile if the item is not a unit struct, an option is unknown or given twice, an endpoint is not well
/// formed, `endpoints` is an empty list, or there are two credentials.
///
/// It is a `ConfigError` when a runner first needs the client if the credential's variable is not set, the credential
/// has no one origin or would go over plain HTTP to another machine, or `root_certificates` cannot be read.
///
/// For the errors of a request, see `Http`.
#[proc_macro_attribute]
pub fn trusted_http(options: TokenStream, item: TokenStream) -> TokenStream {
    client::expand(options.into(), item.into()).into()
}

/// Makes a unit struct the name of a folder, for use as `#[inject] files: Dir<Name>`.
///
/// ```
/// use toolgate::prelude::*;
///
/// #[trusted_dir(path = "workspace")]
/// struct Workspace;
///
/// /// Write a file.
/// #[function_tool(side_effects = ["filesystem_modification"])]
/// fn write(#[inject] files: Dir<Workspace>, path: String, content: String) -> std::io::Result<()> {
///     files.write(path, content)
/// }
/// ```
///
/// # Options
///
/// | Option | Meaning |
/// |---|---|
/// | `path = ".."` | The folder, from the current one. Leave it out to give it at run time, with `RunnerBuilder::dir` |
/// | `per_tenant` | Each tenant has a subfolder of its own, and sees no other |
///
/// # Errors
///
/// It does not compile if the item is not a unit struct, or an option is unknown or given twice.
///
/// It is a `ConfigError` when a runner first needs the folder if that does not exist, is reached through a symbolic
/// link, or holds toolgate's own policy, settings or store.
#[proc_macro_attribute]
pub fn trusted_dir(options: TokenStream, item: TokenStream) -> TokenStream {
    sandbox::dir::expand(options.into(), item.into()).into()
}

/// Makes a unit struct the name of a confined program, for use as `#[inject] git: Command<Name>`.
///
/// ```
/// use toolgate::prelude::*;
///
/// #[trusted_dir(path = "workspace")]
/// struct Workspace;
///
/// #[trusted_command(program = "git", dir = Workspace, endpoints = ["https://github.com/{*rest}"])]
/// struct Git;
///
/// /// Fetch new commits.
/// #[function_tool(side_effects = ["filesystem_modification"])]
/// async fn fetch(#[inject] git: Command<Git>) -> Result<String, CommandError> {
///     Ok(git.arg("fetch").output().await?.text())
/// }
/// ```
///
/// # Options
///
/// | Option | Meaning |
/// |---|---|
/// | `program = ".."` | Required. A name on the sandbox's `PATH`, or a path that the sandbox can see |
/// | `dir = Workspace` | Required. The `#[trusted_dir]` that it starts in, and the only place that it may change |
/// | `read = [..]` | More that it may read, such as a toolchain |
/// | `env = [("CI", "true")]` | Variables to set |
/// | `secret_env = ["TOKEN"]` | Variables to hand on, whose values are kept out of the journal |
/// | `endpoints = [..]` | What it may reach through toolgate's proxy. HTTPS is checked by host and port alone |
/// | `queries = [..]` | More endpoints, which a tool with no side effects may use too |
/// | `timeout = "30s"` | By default two minutes |
/// | `max_memory_bytes`, `max_output_bytes` | By default 2 GiB and 8 MiB |
///
/// # Errors
///
/// It does not compile if the item is not a unit struct, `program` or `dir` is missing, an option is unknown or given
/// twice, or an endpoint is not well formed.
///
/// It is a `ConfigError` when a runner first needs the command if this machine cannot confine it, a path cannot be used,
/// a variable of `secret_env` is not set, or an `https` endpoint names a method or a path other than `/{*rest}`.
#[proc_macro_attribute]
pub fn trusted_command(options: TokenStream, item: TokenStream) -> TokenStream {
    sandbox::command::expand(options.into(), item.into()).into()
}

/// Derives `Serialize`, `Deserialize` and `JsonSchema`, with no need to depend on serde or schemars.
///
/// Put it first on a struct or enum that a tool takes or returns, or that an agent answers with. Doc comments become
/// descriptions in the schema, and `#[serde(..)]` and `#[schemars(..)]` work as usual.
///
/// ```
/// use toolgate::prelude::*;
///
/// #[tool_type]
/// #[derive(Debug)]
/// #[serde(rename_all = "lowercase")]
/// enum Unit {
///     Celsius,
///     Fahrenheit,
/// }
///
/// /// The temperature at which water boils.
/// #[function_tool(side_effects = [])]
/// fn boiling_point(unit: Unit) -> u32 {
///     match unit {
///         Unit::Celsius => 100,
///         Unit::Fahrenheit => 212,
///     }
/// }
///
/// assert_eq!(json!(Unit::Celsius), "celsius");
/// ```
///
/// # Errors
///
/// It does not compile if it is given options, if the item is not a struct or an enum, or if the type of a field lacks
/// one of the three traits.
#[proc_macro_attribute]
pub fn tool_type(options: TokenStream, item: TokenStream) -> TokenStream {
    tool_type::expand(options.into(), item.into()).into()
}
