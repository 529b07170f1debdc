//! Models: the [`Model`] trait, clients for the Responses, Anthropic Messages and Chat Completions APIs, and
//! [`from_env`], which picks one.

mod anthropic;
mod arguments;
mod boxed;
mod calls;
mod chat;
mod concessions;
mod content;
mod encoded;
mod error;
mod exchange;
mod hosted;
mod key;
mod named;
mod offer;
mod plan;
mod protocol;
mod provider;
mod responses;
mod retry;
mod schemas;
mod settings;
mod trace;
pub(crate) mod wire;

use std::sync::Arc;

pub use error::ModelError;
pub use hosted::Hosted;
pub use named::{from_env, named};
pub use settings::ToolChoice;

pub(crate) use encoded::Encoded;
pub(crate) use schemas::{OfferedTools, OutputSchema};
pub(crate) use trace::{trace_error, trace_usage, traced};

use crate::ConfigError;
use crate::http::Http;
use crate::record::{Endpoint, Message, Reply};
use crate::tool::{Schema, ToolSpec};

/// OpenAI's Chat Completions API, which OpenRouter, Ollama, vLLM, llama.cpp and Gemini also speak.
///
/// ```
/// let local = toolgate::ChatCompletions::new("http://localhost:11434/v1", "llama3.2")?.temperature(0.0);
/// # anyhow::Ok(())
/// ```
pub type ChatCompletions = Hosted<chat::Chat>;

/// OpenAI's Responses API, used without state on OpenAI's side.
pub type Responses = Hosted<responses::Responses>;

/// Anthropic's Messages API.
pub type Anthropic = Hosted<anthropic::Messages>;

/// Something that takes a turn in a conversation. It only proposes calls; the runner judges and runs them.
///
/// A `Box<dyn Model>` or an `Arc<dyn Model>` is a model too.
///
/// ```
/// use toolgate::model::{Model, ModelError, ModelRequest};
/// use toolgate::record::Reply;
///
/// struct Counter;
///
/// impl Model for Counter {
///     fn name(&self) -> &str {
///         "counter"
///     }
///
///     async fn respond(&self, request: ModelRequest<'_>) -> Result<Reply, ModelError> {
///         Ok(Reply::text(format!("{} messages so far", request.messages().len())))
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a model",
    note = "`model::from_env()` and its kin return a `Result`; add `?`"
)]
pub trait Model: boxed::AnyModel + Send + Sync + 'static {
    /// The model's name, for traces.
    fn name(&self) -> &str;

    /// Takes one turn. A turn that was cut off is an error, never a reply.
    fn respond(&self, request: ModelRequest<'_>) -> impl Future<Output = Result<Reply, ModelError>> + Send
    where
        Self: Sized;

    /// Who serves it, for traces.
    fn provider(&self) -> &str {
        "custom"
    }

    /// The endpoints that it reaches through [`ModelRequest::http`].
    fn endpoints(&self) -> Vec<Endpoint> {
        Vec::new()
    }

    /// Keys that it holds, which the runner keeps out of the journal.
    fn secrets(&self) -> Vec<&str> {
        Vec::new()
    }

    /// Checks, when an agent is built, that it can work as it is set up and with these tools.
    fn validate(&self, _tools: &[&ToolSpec]) -> Result<(), ConfigError> {
        Ok(())
    }
}

/// Names the HTTP client that a model is given.
#[derive(Debug)]
pub enum ModelClient {}

/// What a model is asked.
pub struct ModelRequest<'a> {
    pub(crate) agent: &'a str,
    pub(crate) instructions: &'a str,
    pub(crate) messages: &'a [Message],
    /// How many of the session's messages were left out ahead of them.
    pub(crate) trimmed: usize,
    /// Where the messages start that the model has not been sent before.
    pub(crate) new_from: usize,
    pub(crate) first_turn: bool,
    pub(crate) tools: &'a OfferedTools,
    pub(crate) output: Option<&'a OutputSchema>,
    pub(crate) answer_only: bool,
    pub(crate) http: &'a Http<ModelClient>,
    pub(crate) deltas: Option<&'a (dyn Fn(&str) + Sync)>,
    pub(crate) encoded: &'a mut Encoded,
}

impl<'a> ModelRequest<'a> {
    /// The name of the agent whose turn it is.
    pub fn agent(&self) -> &'a str {
        self.agent
    }

    /// The agent's instructions.
    pub fn instructions(&self) -> &'a str {
        self.instructions
    }

    /// The conversation so far.
    pub fn messages(&self) -> &'a [Message] {
        self.messages
    }

    /// The end of the conversation that is new since the model's last turn.
    pub fn new_messages(&self) -> &'a [Message] {
        &self.messages[self.new_from..]
    }

    /// The tools on offer.
    pub fn tools(&self) -> impl Iterator<Item = &'a ToolSpec> + use<'a> {
        self.tools.all().iter().map(|tool| tool.spec())
    }

    /// The schema that a final answer must fit. The instructions give it too.
    pub fn output(&self) -> Option<&'a Schema> {
        self.output.map(OutputSchema::declared)
    }

    /// The last answer had the wrong form, and this turn should only put that right.
    pub fn answer_only(&self) -> bool {
        self.answer_only
    }

    /// A client that passes the endpoint index and records what it sends.
    pub fn http(&self) -> &'a Http<ModelClient> {
        self.http
    }

    /// Whether someone is reading the run as a stream.
    pub fn is_streaming(&self) -> bool {
        self.deltas.is_some()
    }

    /// Hands a piece of the reply's text to that reader.
    pub fn emit(&self, text: &str) {
        self.deltas.filter(|_| !text.is_empty()).inspect(|emit| emit(text));
    }
}

/// A model, with what the runner needs to know of it.
#[derive(Clone)]
pub(crate) struct Engine {
    pub(crate) model: Arc<dyn Model>,
    pub(crate) name: String,
    pub(crate) provider: String,
    pub(crate) endpoints: Vec<Endpoint>,
    pub(crate) secrets: Vec<secrecy::SecretString>,
}

impl Engine {
    pub(crate) fn new(model: impl Model) -> Self {
        Self {
            name: model.name().into(),
            provider: model.provider().into(),
            secrets: model.secrets().into_iter().map(Into::into).collect(),
            endpoints: model.endpoints(),
            model: Arc::new(model),
        }
    }
}
