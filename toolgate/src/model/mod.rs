//! Models: the [`Model`] trait, clients for the Responses, Anthropic Messages and Chat Completions APIs, and
//! [`from_env`], which picks one.

// The files form layers. Each uses only its own group and those above it, and no two use each other.

// Values, and the forms that providers take them in.
mod arguments;
mod calls;
mod content;
mod error;
mod overflow;
mod provider;
mod retry;
mod settings;
pub(crate) mod wire;

// What a request is made from.
mod encoded;
mod offer;
mod request;
mod schemas;
mod workarounds;

// Any model.
mod configured;
mod interface;
mod trace;

// What the APIs have in common.
mod api;
mod body;
mod plan;
mod protocol;

// Each API.
mod anthropic;
mod chat;
mod responses;

// The client that speaks them.
mod exchange;
mod hosted;
mod key;
mod respond;

// Choosing a client.
mod clients;
mod named;

pub use clients::{Anthropic, ChatCompletions, Responses};
pub use error::ModelError;
pub use hosted::Hosted;
pub use interface::Model;
pub use named::{from_env, named};
pub use request::{ModelClient, ModelRequest};
pub use settings::ToolChoice;

pub(crate) use configured::ConfiguredModel;
pub(crate) use encoded::Encoded;
pub(crate) use overflow::Overflow;
pub(crate) use request::{Effort, Purpose};
pub(crate) use schemas::{OfferedTools, OutputSchema};
pub(crate) use trace::{trace_error, trace_usage, traced};
