//! Picks a provider and a model by name, and sets it up from the environment.

use url::Url;

use super::clients::{Anthropic, ChatCompletions, Responses};
use super::hosted::Hosted;
use super::interface::Model;
use super::protocol::Protocol;
use super::provider::{OLLAMA_PORT, Provider};
use crate::tool::nearest;
use crate::{ConfigError, env, required_env};

/// The model that `TOOLGATE_MODEL` names, in the form that [`named`] takes.
///
/// Without that variable it is OpenAI's default model if `OPENAI_API_KEY` or `OPENAI_BASE_URL` is set, and otherwise
/// Anthropic's if `ANTHROPIC_API_KEY` or `ANTHROPIC_BASE_URL` is.
///
/// ```no_run
/// let agent = toolgate::Agent::builder("assistant").model(toolgate::model::from_env()?).build()?;
/// # anyhow::Ok(())
/// ```
///
/// # Errors
/// If no model is set up, or as for [`named`].
pub fn from_env() -> Result<Box<dyn Model>, ConfigError> {
    if let Some(name) = env("TOOLGATE_MODEL") {
        return named(&name).map_err(|error| ConfigError::new(format!("TOOLGATE_MODEL: {error}")));
    }
    for (name, provider) in [
        ("openai", Provider::OpenAi),
        ("anthropic", Provider::Anthropic),
    ] {
        let (base_url, key) = provider.variables();
        if env(key).or_else(|| env(base_url)).is_some() {
            return named(name);
        }
    }
    Err(ConfigError::new(
        "no model is set up; set OPENAI_API_KEY or ANTHROPIC_API_KEY, or name one, as in TOOLGATE_MODEL=ollama:NAME",
    ))
}

/// The model `PROVIDER:NAME`, with its key and any base URL from the environment.
///
/// | Provider | API | Variables |
/// |---|---|---|
/// | `openai` | Responses | `OPENAI_API_KEY`, `OPENAI_BASE_URL` |
/// | `anthropic` | Messages | `ANTHROPIC_API_KEY`, `ANTHROPIC_BASE_URL` |
/// | `azure` | Responses | `AZURE_OPENAI_ENDPOINT`, and `AZURE_OPENAI_AD_TOKEN` or `AZURE_OPENAI_API_KEY` |
/// | `ollama` | Chat Completions | `OLLAMA_HOST`, `OLLAMA_API_KEY` |
/// | `gemini`, `openrouter`, `deepseek`, `groq` | Chat Completions | `GEMINI_API_KEY`, `GEMINI_BASE_URL` and so on |
/// | `chat` | Chat Completions, on any other server | `OPENAI_BASE_URL`, `OPENAI_API_KEY` |
///
/// `openai`, `anthropic` and `openrouter` have a default model, so the name may be left out.
///
/// # Errors
/// If the provider is unknown, a name or a variable that it needs is missing, or its key would go over plain HTTP to
/// another machine.
pub fn named(name: &str) -> Result<Box<dyn Model>, ConfigError> {
    let (provider, model) = parse(name)?;
    Ok(match provider {
        Provider::OpenAi => Box::new(Responses::from_variables(provider, model)?),
        Provider::Anthropic => Box::new(Anthropic::from_variables(provider, model)?),
        Provider::Azure => Box::new(azure(model)?),
        Provider::Ollama => Box::new(ollama(model)?),
        _ => Box::new(ChatCompletions::from_variables(provider, model)?),
    })
}

impl<P: Protocol> Hosted<P> {
    /// A model at `OPENAI_BASE_URL` with `OPENAI_API_KEY`, or for Anthropic `ANTHROPIC_BASE_URL` and
    /// `ANTHROPIC_API_KEY`. Without a base URL it is the vendor's own, and the key must be set.
    ///
    /// # Errors
    ///
    /// Neither variable is set, the URL is not valid, or the key would go over plain HTTP to another machine.
    pub fn from_env(model: impl Into<String>) -> Result<Self, ConfigError> {
        Self::from_variables(P::VENDOR, model.into())
    }

    fn from_variables(provider: Provider, model: String) -> Result<Self, ConfigError> {
        let (url_variable, key_variable) = provider.variables();
        let hosted = match provider.base_url() {
            Some(usual) if env(url_variable).is_none() => {
                let key = required_env(key_variable)?;
                Self::new(usual, model)?.api_key(key)
            }
            // A server of the user's own may need no key.
            _ => Self::new(&required_env(url_variable)?, model)?
                .api_key(env(key_variable).unwrap_or_default()),
        };
        match provider {
            // Their variables lead to any server that speaks the API.
            Provider::OpenAi | Provider::Anthropic | Provider::Compatible => hosted.checked(),
            _ => hosted.served_by(provider).checked(),
        }
    }
}

fn parse(name: &str) -> Result<(Provider, String), ConfigError> {
    let (prefix, model) = name.trim().split_once(':').unwrap_or((name.trim(), ""));
    let Some((prefix, provider)) = Provider::ALL
        .into_iter()
        .find(|(known, _)| known.eq_ignore_ascii_case(prefix))
    else {
        let known = Provider::ALL.map(|(known, _)| known);
        let hint = if model.is_empty() {
            String::new()
        } else {
            nearest(prefix, known)
        };
        return Err(ConfigError::new(format!(
            "write PROVIDER:NAME, with one of {}{hint}",
            known.join(", ")
        )));
    };
    let given = Some(model.trim().to_owned()).filter(|model| !model.is_empty());
    match given.or_else(|| provider.default_model()) {
        Some(model) => Ok((provider, model)),
        None => Err(ConfigError::new(format!(
            "`{prefix}` has no default model; write `{prefix}:NAME`"
        ))),
    }
}

fn azure(deployment: String) -> Result<Responses, ConfigError> {
    let (endpoint, key) = Provider::Azure.variables();
    let endpoint = required_env(endpoint)?;
    let resource = endpoint
        .trim_end_matches('/')
        .trim_end_matches("/v1")
        .trim_end_matches("/openai");
    let model =
        Responses::new(&format!("{resource}/openai/v1"), deployment)?.served_by(Provider::Azure);
    let model = match env("AZURE_OPENAI_AD_TOKEN") {
        Some(token) => {
            model.api_key_with(move || std::future::ready(Ok::<_, ConfigError>(token.clone())))
        }
        None => model.api_key(required_env(key)?),
    };
    model.checked()
}

fn ollama(model: String) -> Result<ChatCompletions, ConfigError> {
    let (host, key) = Provider::Ollama.variables();
    let base_url = ollama_url(&env(host).unwrap_or_else(|| "localhost".into()));
    let model = ChatCompletions::new(&base_url, model)?.served_by(Provider::Ollama);
    match env(key) {
        Some(key) => model.api_key(key).checked(),
        None => Ok(model),
    }
}

/// Ollama's own variable may lack a scheme and a port, and may be the address that its server listens on.
fn ollama_url(host: &str) -> String {
    let has_scheme = host.contains("://");
    let whole = if has_scheme {
        host.to_owned()
    } else {
        format!("http://{host}")
    };
    let Ok(mut url) = Url::parse(&whole) else {
        return whole;
    };
    if !has_scheme && url.port().is_none() && !host.ends_with(":80") {
        let _ = url.set_port(Some(OLLAMA_PORT));
    }
    if matches!(url.host_str(), Some("0.0.0.0" | "[::]")) {
        let _ = url.set_host(Some("localhost"));
    }
    format!(
        "{}/v1",
        url.as_str().trim_end_matches('/').trim_end_matches("/v1")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ollamas_variable_is_read_as_ollama_reads_it() {
        for (host, url) in [
            ("localhost", "http://localhost:11434/v1"),
            ("0.0.0.0:8080", "http://localhost:8080/v1"),
            ("https://models.test/", "https://models.test/v1"),
            (
                "http://models.test:11434/v1/",
                "http://models.test:11434/v1",
            ),
        ] {
            assert_eq!(ollama_url(host), url);
        }
    }
}
