//! What a request says apart from its conversation, given the settings and what the provider has refused.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::sync::Arc;

use serde_json::{Value, json};

use super::api::Api;
use super::error::ModelError;
use super::offer::{self, Offer, SchemaForm};
use super::provider::Provider;
use super::request::ModelRequest;
use super::settings::Settings;
use super::settings::ToolChoice;
use super::workarounds::Workarounds;
use crate::guard::Tool;
use crate::record::Reply;

pub struct Plan<'a, P> {
    pub(super) settings: &'a Settings,
    pub(super) workarounds: &'a Arc<Workarounds>,
    pub(super) provider: Provider,
    /// What marks this model's own turns.
    pub(super) origin: &'a str,
    pub(super) api: PhantomData<P>,
}

impl<P: Api> Plan<'_, P> {
    pub(super) fn offers_tools(&self, request: &ModelRequest<'_>) -> bool {
        !request.tools.all().is_empty() && P::offers_tools(request)
    }

    /// What the user wants of this turn.
    fn wanted_choice(&self, request: &ModelRequest<'_>) -> &ToolChoice {
        match &self.settings.tool_choice {
            _ if !self.offers_tools(request) => &ToolChoice::Auto,
            _ if request.answer_only => &ToolChoice::None,
            choice if choice.is_forced() && !request.first_turn => &ToolChoice::Auto,
            choice => choice,
        }
    }

    /// Whether this turn must make a call that the provider will not force.
    pub(super) fn asks_in_words(&self, request: &ModelRequest<'_>) -> bool {
        self.workarounds.unforced && self.wanted_choice(request).is_forced()
    }

    /// The choice that is sent.
    pub(super) fn choice(&self, request: &ModelRequest<'_>) -> &ToolChoice {
        if self.asks_in_words(request) {
            &ToolChoice::Auto
        } else {
            self.wanted_choice(request)
        }
    }

    /// Fails if the model did not make the call that it was asked for in words.
    pub(super) fn check_choice(
        &self,
        request: &ModelRequest<'_>,
        reply: &Reply,
    ) -> Result<(), ModelError> {
        let is_wanted = |called: &str| match &self.settings.tool_choice {
            ToolChoice::Tool(name) => name == called,
            _ => true,
        };
        let complies =
            !reply.calls.is_empty() && reply.calls.iter().all(|call| is_wanted(&call.name));
        if self.asks_in_words(request) && !complies {
            return Err(ModelError::Unusable(
                "it did not make the call that `tool_choice` asks for".into(),
            ));
        }
        Ok(())
    }

    /// They are the same on every turn, since Anthropic takes thinking back only after the instructions that led to it.
    pub(super) fn instructions<'r>(&self, request: &ModelRequest<'r>) -> Cow<'r, str> {
        if !self.workarounds.unforced || request.tools.all().is_empty() {
            return request.instructions.into();
        }
        let tool = match &self.settings.tool_choice {
            ToolChoice::Auto | ToolChoice::None => return request.instructions.into(),
            ToolChoice::Required => "at least one tool".into(),
            ToolChoice::Tool(name) => format!("the tool `{name}`, and no other"),
        };
        let rule =
            format!("Your first response to a request from the user must be a call of {tool}.");
        format!("{}\n\n{rule}", request.instructions)
            .trim()
            .to_owned()
            .into()
    }

    pub(super) fn cap(&self) -> Option<u32> {
        self.settings
            .max_tokens
            .or(self.workarounds.cap)
            .or(P::DEFAULT_CAP)
    }

    fn best_form(&self) -> SchemaForm {
        if self.settings.strict {
            SchemaForm::Strict
        } else {
            SchemaForm::Loose
        }
    }

    /// The schema that the answer is asked to have, and its form.
    pub(super) fn output<'r>(&self, request: &ModelRequest<'r>) -> Option<(&'r Value, SchemaForm)> {
        if !P::asks_for_format(request) {
            return None;
        }
        let schema = request.output?;
        offer::output(
            schema.wire_schema(),
            P::DIALECT,
            self.workarounds.output.max(self.best_form()),
        )
    }

    /// The same as OpenAI's APIs spell it.
    pub(super) fn openai_format(&self, request: &ModelRequest<'_>) -> Option<Value> {
        let (schema, form) = self.output(request)?;
        Some(json!({"name": "output", "schema": schema, "strict": form == SchemaForm::Strict}))
    }

    /// Some servers ignore a named choice, and are left no other tool to pick.
    fn only_tool<'r>(&self, request: &ModelRequest<'r>) -> Option<&'r Tool> {
        match self.choice(request) {
            ToolChoice::Tool(name) if P::VENDOR == Provider::OpenAi => request.tools.get(name),
            _ => None,
        }
    }

    pub(super) fn offers<'r>(&self, request: &ModelRequest<'r>) -> Vec<Offer<'r>> {
        let tools = match self.only_tool(request) {
            Some(tool) => std::slice::from_ref(tool),
            None => request.tools.all(),
        };
        offer::offers(request.tools, tools, P::DIALECT, |tool| {
            self.workarounds.form_of(tool).max(self.best_form())
        })
    }

    /// The best form of every tool, unless this request's list is unlike the usual one.
    pub(super) fn usual_form(&self, request: &ModelRequest<'_>) -> Option<SchemaForm> {
        if !self.workarounds.single_tools.is_empty() || self.only_tool(request).is_some() {
            return None;
        }
        Some(self.workarounds.all_tools.max(self.best_form()))
    }
}
