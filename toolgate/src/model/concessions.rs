//! What a provider has refused of the things that toolgate adds by itself, and so is no longer sent.
//!
//! A refusal is known only by its words. A wrong guess costs one request, since a concession is kept only if the
//! request then goes through. Each concession goes one way, so the guessing ends.

use std::collections::HashMap;

use serde_json::Value;

use super::offer::{Form, Offer};
use super::provider::Provider;
use super::settings::Settings;
use crate::guard::Tool;
use crate::record::Digest;

/// Past so many tools that were refused one by one, all go in a plainer form.
const MAX_SINGLED_OUT: usize = 8;
/// The default token cap is not lowered beyond this.
const MIN_CAP: u32 = 4096;

/// The fields that carry the token cap in a Chat Completions request.
#[derive(Debug, Clone, Copy, PartialEq, Default)]
pub(super) enum CapFields {
    /// A server ignores the one that it does not know, or names it in an error.
    #[default]
    Both,
    MaxCompletionTokens,
    MaxTokens,
}

#[derive(Debug, Clone, PartialEq, Default)]
pub(super) struct Concessions {
    /// The best form that any tool goes in.
    pub(super) all_tools: Form,
    pub(super) single_tools: HashMap<Digest, Form>,
    pub(super) output: Form,
    /// Body fields that are left out.
    pub(super) dropped: Vec<&'static str>,
    /// A call is asked for in the instructions, and not forced.
    pub(super) unforced: bool,
    /// Reasoning is switched off where there are tools.
    pub(super) no_reasoning: bool,
    pub(super) cap_fields: CapFields,
    /// What stands in for the default token cap.
    pub(super) cap: Option<u32>,
    /// That cap is for one conversation, which has left no room for more.
    cap_is_passing: bool,
    /// Another model's calls need Gemini's stand-in for a thought signature.
    pub(super) wants_signatures: bool,
    /// They need a `reasoning_content`, even an empty one.
    pub(super) wants_reasoning: bool,
}

/// What was in a request that was refused.
pub(super) struct Sent<'a> {
    pub(super) settings: &'a Settings,
    /// The body's fields, but for the tools and the conversation.
    pub(super) fields: &'a Value,
    pub(super) tools: &'a [Offer<'a>],
    pub(super) output: Option<Form>,
    pub(super) is_forced: bool,
}

/// A provider's error, in lower case.
struct Complaint(String);

impl Complaint {
    fn names(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.0.contains(word))
    }

    /// The numbers that come right after this text.
    fn numbers_after(&self, text: &str) -> impl Iterator<Item = usize> {
        let digits = |rest: &str| rest.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok();
        self.0.split(text).skip(1).filter_map(digits)
    }

    /// The tools that it points at, by their place or their name.
    fn tools<'a>(&self, sent: &'a [Offer<'a>]) -> Vec<&'a Offer<'a>> {
        // Gemini has all functions in its first tool.
        let lists: &[&str] =
            if self.names(&["function_declarations["]) { &["function_declarations["] } else { &["tools[", "tools."] };
        let places: Vec<_> = lists.iter().flat_map(|list| self.numbers_after(list)).collect();
        let is_meant = |(place, offer): &(usize, &Offer<'_>)| {
            places.contains(place) || self.names(&[&format!("function '{}'", offer.tool.spec().name.to_lowercase())])
        };
        sent.iter().enumerate().filter(is_meant).map(|(_, offer)| offer).collect()
    }
}

impl Concessions {
    /// What is known of a provider without asking.
    pub(super) fn known_for(provider: Provider, model: &str) -> Self {
        let cap_fields = match provider {
            Provider::OpenAi | Provider::Azure | Provider::Groq => CapFields::MaxCompletionTokens,
            Provider::Compatible => CapFields::Both,
            _ => CapFields::MaxTokens,
        };
        let wants_signatures = provider == Provider::Gemini || model.contains("gemini");
        Self { cap_fields, wants_signatures, ..Self::default() }
    }

    pub(super) fn form_of(&self, tool: &Tool) -> Form {
        let own = self.single_tools.get(&tool.definition().digest()).copied();
        own.unwrap_or_default().max(self.all_tools)
    }

    /// What holds for other conversations too.
    pub(super) fn lasting(&self, before: &Self) -> Self {
        let cap = if self.cap_is_passing { before.cap } else { self.cap };
        Self { cap, cap_is_passing: false, ..self.clone() }
    }

    /// Gives up what a 400 names, if that is something that toolgate added. Returns what to tell the user.
    pub(super) fn concede(&mut self, message: &str, sent: &Sent<'_>) -> Option<String> {
        let complaint = Complaint(message.to_lowercase());
        // A schema's error may quote any word, so one that points at a tool is read first.
        self.concede_single_tools(&complaint, sent)
            .or_else(|| self.concede_setting(&complaint, sent))
            .or_else(|| self.concede_cap(&complaint, sent))
            .or_else(|| self.concede_schemas(&complaint, sent))
            .or_else(|| self.concede_field(&complaint, sent))
    }

    fn concede_single_tools(&mut self, complaint: &Complaint, sent: &Sent<'_>) -> Option<String> {
        if !complaint.names(&["schema", "parameters"]) || self.single_tools.len() >= MAX_SINGLED_OUT {
            return None;
        }
        let mut names = Vec::new();
        for offer in complaint.tools(sent.tools) {
            if let Some(plainer) = offer.form.plainer() {
                self.single_tools.insert(offer.tool.definition().digest(), plainer);
                names.push(format!("`{}`", offer.tool.spec().name));
            }
        }
        (!names.is_empty()).then(|| format!("with a plainer schema for {}", names.join(", ")))
    }

    fn concede_setting(&mut self, complaint: &Complaint, sent: &Sent<'_>) -> Option<String> {
        let may_stop_reasoning = !sent.tools.is_empty() && sent.fields["reasoning_effort"].is_null();
        let (concession, change) = if complaint.names(&["tool_choice", "toolchoice"]) && sent.is_forced {
            (&mut self.unforced, "asking for the call in the instructions")
        } else if complaint.names(&["reasoning_effort"]) && may_stop_reasoning {
            (&mut self.no_reasoning, "without reasoning; use `Responses` to have both that and tools")
        } else if complaint.names(&["thought_signature", "thought signature"]) {
            (&mut self.wants_signatures, "with a stand-in for thought signatures")
        } else if complaint.names(&["reasoning_content"]) {
            (&mut self.wants_reasoning, "with empty reasoning for another model's turns")
        } else {
            return None;
        };
        let was_made = std::mem::replace(concession, true);
        (!was_made).then(|| change.into())
    }

    fn concede_cap(&mut self, complaint: &Complaint, sent: &Sent<'_>) -> Option<String> {
        if !complaint.names(&["max_tokens", "max_completion_tokens"]) {
            return None;
        }
        if sent.settings.max_tokens.is_some() {
            if self.cap_fields != CapFields::Both || sent.fields["max_completion_tokens"].is_null() {
                return None;
            }
            // An error that names both asks for the newer.
            let name;
            (self.cap_fields, name) = match complaint.names(&["max_tokens"]) {
                true => (CapFields::MaxCompletionTokens, "max_tokens"),
                false => (CapFields::MaxTokens, "max_completion_tokens"),
            };
            return Some(format!("without `{name}`"));
        }
        let refused = u32::try_from(sent.fields["max_tokens"].as_u64()?).ok()?;
        let numbers = complaint.0.split(|character: char| !character.is_ascii_digit());
        let limit = numbers.filter_map(|number| number.parse().ok()).filter(|limit| (MIN_CAP..refused).contains(limit));
        let cap = limit.max().unwrap_or((refused / 2).max(MIN_CAP));
        if cap >= refused || self.cap.is_some_and(|before| cap >= before) {
            return None;
        }
        self.cap = Some(cap);
        self.cap_is_passing |= complaint.names(&["context"]);
        Some(format!("with `max_tokens` at {cap}"))
    }

    fn concede_schemas(&mut self, complaint: &Complaint, sent: &Sent<'_>) -> Option<String> {
        let names_output = complaint.names(&["response_format", "text.format", "output_config", "output_format"]);
        let names_strict = complaint.names(&["strict", "grammar"]);
        let names_schema = complaint.names(&["schema", "function_declarations"]);
        let best = sent.tools.iter().map(|offer| offer.form).min();
        let blames_tools = names_strict && best == Some(Form::Strict) || names_schema && !names_strict;
        if blames_tools
            && !names_output
            && let Some(plainer) = best.and_then(Form::plainer)
        {
            self.all_tools = plainer;
            return Some("with plainer schemas for all tools".into());
        }
        if names_output || names_strict || names_schema {
            self.output = sent.output?.plainer()?;
            return Some("with less said of the answer's format".into());
        }
        None
    }

    fn concede_field(&mut self, complaint: &Complaint, sent: &Sent<'_>) -> Option<String> {
        let optional: [(&str, &[&str]); 3] = [
            ("stream_options", &["stream_options", "include_usage"]),
            ("include", &["include", "encrypted_content", "encrypted content"]),
            ("cache_control", &["cache_control", "caching"]),
        ];
        let (field, _) = optional.into_iter().find(|(field, words)| {
            !sent.fields[field].is_null() && !self.dropped.contains(field) && complaint.names(words)
        })?;
        self.dropped.push(field);
        Some(format!("without `{field}`"))
    }
}
