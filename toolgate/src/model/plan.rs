//! What a request says apart from its conversation, given the settings and what the provider has refused.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::sync::Arc;

use serde_json::{Value, json};

use super::concessions::{Concessions, Sent};
use super::offer::{self, Form, Offer};
use super::protocol::Protocol;
use super::provider::Provider;
use super::settings::Settings;
use super::{ModelError, ModelRequest, ToolChoice};
use crate::guard::Tool;
use crate::record::Reply;
use crate::tool::Ordered;

pub struct Plan<'a, P> {
    pub(super) settings: &'a Settings,
    pub(super) concessions: &'a Arc<Concessions>,
    pub(super) provider: Provider,
    pub(super) protocol: PhantomData<P>,
}

impl<P: Protocol> Plan<'_, P> {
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
        self.concessions.unforced && self.wanted_choice(request).is_forced()
    }

    /// The choice that is sent.
    pub(super) fn choice(&self, request: &ModelRequest<'_>) -> &ToolChoice {
        if self.asks_in_words(request) { &ToolChoice::Auto } else { self.wanted_choice(request) }
    }

    /// Fails if the model did not make the call that it was asked for in words.
    pub(super) fn check_choice(&self, request: &ModelRequest<'_>, reply: &Reply) -> Result<(), ModelError> {
        let is_wanted = |called: &str| match &self.settings.tool_choice {
            ToolChoice::Tool(name) => name == called,
            _ => true,
        };
        let complies = !reply.calls.is_empty() && reply.calls.iter().all(|call| is_wanted(&call.name));
        if self.asks_in_words(request) && !complies {
            return Err(ModelError::Unusable("it did not make the call that `tool_choice` asks for".into()));
        }
        Ok(())
    }

    /// They are the same on every turn, since Anthropic takes thinking back only after the instructions that led to it.
    pub(super) fn instructions<'r>(&self, request: &ModelRequest<'r>) -> Cow<'r, str> {
        let tool = match &self.settings.tool_choice {
            _ if !self.concessions.unforced || request.tools.all().is_empty() => return request.instructions.into(),
            ToolChoice::Auto | ToolChoice::None => return request.instructions.into(),
            ToolChoice::Required => "at least one tool".into(),
            ToolChoice::Tool(name) => format!("the tool `{name}`, and no other"),
        };
        let rule = format!("Your first response to a request from the user must be a call of {tool}.");
        format!("{}\n\n{rule}", request.instructions).trim().to_owned().into()
    }

    pub(super) fn cap(&self) -> Option<u32> {
        self.settings.max_tokens.or(self.concessions.cap).or(P::DEFAULT_CAP)
    }

    fn best_form(&self) -> Form {
        if self.settings.strict { Form::Strict } else { Form::Loose }
    }

    /// The schema that the answer is asked to have, and its form.
    pub(super) fn output<'r>(&self, request: &ModelRequest<'r>) -> Option<(&'r Value, Form)> {
        let schema = request.output.filter(|_| P::asks_for_format(request))?;
        offer::output(schema.wire_schema(), P::DIALECT, self.concessions.output.max(self.best_form()))
    }

    /// The same as OpenAI's APIs spell it.
    pub(super) fn openai_format(&self, request: &ModelRequest<'_>) -> Option<Value> {
        let (schema, form) = self.output(request)?;
        Some(json!({"name": "output", "schema": schema, "strict": form == Form::Strict}))
    }

    /// Some servers ignore a named choice, and are left no other tool to pick.
    fn only_tool<'r>(&self, request: &ModelRequest<'r>) -> Option<&'r Tool> {
        match self.choice(request) {
            ToolChoice::Tool(name) if P::VENDOR == Provider::OpenAi => request.tools.get(name),
            _ => None,
        }
    }

    fn offers<'r>(&self, request: &ModelRequest<'r>) -> Vec<Offer<'r>> {
        let tools = self.only_tool(request).map_or(request.tools.all(), std::slice::from_ref);
        offer::offers(request.tools, tools, P::DIALECT, |tool| self.concessions.form_of(tool).max(self.best_form()))
    }

    /// The list of tools, as JSON.
    pub(super) fn tools(&self, request: &ModelRequest<'_>) -> Arc<str> {
        let render = || Ordered(&self.offers(request).into_iter().map(P::tool).collect()).to_string().into();
        let is_usual = self.concessions.single_tools.is_empty() && self.only_tool(request).is_none();
        match self.concessions.all_tools.max(self.best_form()) {
            form @ (Form::Strict | Form::Loose) if is_usual => {
                request.tools.rendered[P::SLOT][usize::from(form == Form::Strict)].get_or_init(render).clone()
            }
            _ => render(),
        }
    }

    /// Every body field but the tools and the conversation.
    fn fields(&self, request: &ModelRequest<'_>) -> Value {
        let Value::Object(mut fields) = P::fields(self, request) else { return json!({}) };
        fields.retain(|name, _| !self.concessions.dropped.contains(&name.as_str()));
        fields.insert("model".into(), self.settings.model.as_str().into());
        fields.insert("stream".into(), request.is_streaming().then_some(true).into());
        for (name, value) in &self.settings.body_fields {
            match (fields.get_mut(name), value) {
                (Some(Value::Object(ours)), Value::Object(theirs)) => ours.extend(theirs.clone()),
                _ => drop(fields.insert(name.clone(), value.clone())),
            }
        }
        let has_tools = self.offers_tools(request);
        fields.retain(|name, value| {
            !value.is_null() && (has_tools || !matches!(name.as_str(), "tool_choice" | "parallel_tool_calls"))
        });
        fields.into()
    }

    /// The body up to its conversation.
    pub(super) fn head(&self, request: &ModelRequest<'_>) -> String {
        let mut head = Ordered(&self.fields(request)).to_string();
        head.pop();
        if self.offers_tools(request) {
            head.extend([",\"tools\":", &self.tools(request)]);
        }
        head.extend([",\"", P::CONVERSATION, "\":"]);
        head
    }

    /// The concessions to ask again with, if an error names something that can be given up.
    pub(super) fn concede(&self, request: &ModelRequest<'_>, error: &ModelError) -> Option<Concessions> {
        let ModelError::Api { status: Some(400 | 422), message, .. } = error else { return None };
        let tools = if self.offers_tools(request) { self.offers(request) } else { Vec::new() };
        let sent = Sent {
            settings: self.settings,
            fields: &self.fields(request),
            tools: &tools,
            output: self.output(request).map(|(_, form)| form),
            is_forced: self.choice(request).is_forced(),
        };
        let mut concessions = Concessions::clone(self.concessions);
        let change = concessions.concede(message, &sent)?;
        tracing::warn!("`{}` refused a request, which goes again {change}", self.settings.model);
        Some(concessions)
    }
}
