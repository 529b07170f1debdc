//! What is fixed about each API: where it is, and what a request to it may hold.

use std::time::Duration;

use super::provider::Provider;
use super::request::ModelRequest;
use super::schemas::ApiKind;
use super::wire::Dialect;

pub trait Api: Sized + Send + Sync + 'static {
    const KIND: ApiKind;
    /// What follows the base URL.
    const PATH: &'static str;
    /// The body field that holds the conversation.
    const CONVERSATION: &'static str;

    /// Whose API it is.
    const VENDOR: Provider = Provider::OpenAi;
    const DIALECT: Dialect = Dialect::OpenAi;
    const HEADERS: &'static [(&'static str, &'static str)] = &[];
    /// The token cap, where one must be sent.
    const DEFAULT_CAP: Option<u32> = None;
    const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

    /// How many tools this provider takes, if that is known.
    fn max_tools(_provider: Provider) -> Option<usize> {
        None
    }

    /// Whether this request offers the tools at all.
    fn offers_tools(_request: &ModelRequest<'_>) -> bool {
        true
    }

    /// Whether this request may give the answer's schema as a format.
    fn asks_for_format(_request: &ModelRequest<'_>) -> bool {
        true
    }
}
