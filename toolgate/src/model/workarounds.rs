//! What a provider has refused of the things that toolgate adds by itself, and so is no longer sent.
//!
//! A refusal is known only by its words. A wrong guess costs one request, since a workaround is kept only if the
//! request then goes through. Each workaround goes one way, so the guessing ends.

use std::collections::HashMap;

use serde_json::Value;

use super::offer::{Offer, SchemaForm};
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
pub(super) struct Workarounds {
    /// The best form that any tool goes in.
    pub(super) all_tools: SchemaForm,
    pub(super) single_tools: HashMap<Digest, SchemaForm>,
    pub(super) output: SchemaForm,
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
    cap_is_temporary: bool,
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
    pub(super) output: Option<SchemaForm>,
    pub(super) is_forced: bool,
}

/// A provider's error, in lower case.
struct ErrorText(String);

impl ErrorText {
    fn mentions(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.0.contains(word))
    }

    /// The numbers that come right after this text.
    fn numbers_after(&self, text: &str) -> impl Iterator<Item = usize> {
        let digits = |rest: &str| {
            rest.split(|character: char| !character.is_ascii_digit())
                .next()?
                .parse()
                .ok()
        };
        self.0.split(text).skip(1).filter_map(digits)
    }

    /// The tools that it points at, by their place or their name.
    fn tools<'a>(&self, sent: &'a [Offer<'a>]) -> Vec<&'a Offer<'a>> {
        // Gemini has all functions in its first tool.
        let lists: &[&str] = if self.mentions(&["function_declarations["]) {
            &["function_declarations["]
        } else {
            &["tools[", "tools."]
        };
        let places: Vec<_> = lists
            .iter()
            .flat_map(|list| self.numbers_after(list))
            .collect();
        let is_meant = |(place, offer): &(usize, &Offer<'_>)| {
            places.contains(place)
                || self.mentions(&[&format!(
                    "function '{}'",
                    offer.tool.spec().name.to_lowercase()
                )])
        };
        sent.iter()
            .enumerate()
            .filter(is_meant)
            .map(|(_, offer)| offer)
            .collect()
    }
}

impl Workarounds {
    /// What is known of a provider without asking.
    pub(super) fn known_for(provider: Provider, model: &str) -> Self {
        let cap_fields = match provider {
            Provider::OpenAi | Provider::Azure | Provider::Groq => CapFields::MaxCompletionTokens,
            Provider::Compatible => CapFields::Both,
            _ => CapFields::MaxTokens,
        };
        let wants_signatures = provider == Provider::Gemini || model.contains("gemini");
        Self {
            cap_fields,
            wants_signatures,
            ..Self::default()
        }
    }

    pub(super) fn form_of(&self, tool: &Tool) -> SchemaForm {
        let own = self.single_tools.get(&tool.definition().digest()).copied();
        own.unwrap_or_default().max(self.all_tools)
    }

    /// What holds for other conversations too.
    pub(super) fn lasting(&self, before: &Self) -> Self {
        let cap = if self.cap_is_temporary {
            before.cap
        } else {
            self.cap
        };
        Self {
            cap,
            cap_is_temporary: false,
            ..self.clone()
        }
    }

    /// Gives up what a 400 names, if that is something that toolgate added. Returns what to tell the user.
    pub(super) fn work_around(&mut self, message: &str, sent: &Sent<'_>) -> Option<String> {
        let error = ErrorText(message.to_lowercase());
        // A schema's error may quote any word, so one that points at a tool is read first.
        self.work_around_single_tools(&error, sent)
            .or_else(|| self.work_around_setting(&error, sent))
            .or_else(|| self.work_around_cap(&error, sent))
            .or_else(|| self.work_around_schemas(&error, sent))
            .or_else(|| self.work_around_field(&error, sent))
    }

    fn work_around_single_tools(&mut self, error: &ErrorText, sent: &Sent<'_>) -> Option<String> {
        if !error.mentions(&["schema", "parameters"]) || self.single_tools.len() >= MAX_SINGLED_OUT
        {
            return None;
        }
        let mut names = Vec::new();
        for offer in error.tools(sent.tools) {
            if let Some(plainer) = offer.form.plainer() {
                self.single_tools
                    .insert(offer.tool.definition().digest(), plainer);
                names.push(format!("`{}`", offer.tool.spec().name));
            }
        }
        (!names.is_empty()).then(|| format!("with a plainer schema for {}", names.join(", ")))
    }

    fn work_around_setting(&mut self, error: &ErrorText, sent: &Sent<'_>) -> Option<String> {
        let may_stop_reasoning =
            !sent.tools.is_empty() && sent.fields["reasoning_effort"].is_null();
        let (workaround, change) =
            if error.mentions(&["tool_choice", "toolchoice"]) && sent.is_forced {
                (
                    &mut self.unforced,
                    "asking for the call in the instructions",
                )
            } else if error.mentions(&["reasoning_effort"]) && may_stop_reasoning {
                (
                    &mut self.no_reasoning,
                    "without reasoning; use `Responses` to have both that and tools",
                )
            } else if error.mentions(&["thought_signature", "thought signature"]) {
                (
                    &mut self.wants_signatures,
                    "with a stand-in for thought signatures",
                )
            } else if error.mentions(&["reasoning_content"]) {
                (
                    &mut self.wants_reasoning,
                    "with empty reasoning for another model's turns",
                )
            } else {
                return None;
            };
        if *workaround {
            return None;
        }
        *workaround = true;
        Some(change.into())
    }

    fn work_around_cap(&mut self, error: &ErrorText, sent: &Sent<'_>) -> Option<String> {
        if !error.mentions(&["max_tokens", "max_completion_tokens"]) {
            return None;
        }
        if sent.settings.max_tokens.is_some() {
            if self.cap_fields != CapFields::Both || sent.fields["max_completion_tokens"].is_null()
            {
                return None;
            }
            // An error that names both asks for the newer.
            if error.mentions(&["max_tokens"]) {
                self.cap_fields = CapFields::MaxCompletionTokens;
                return Some("without `max_tokens`".into());
            }
            self.cap_fields = CapFields::MaxTokens;
            return Some("without `max_completion_tokens`".into());
        }
        let refused = u32::try_from(sent.fields["max_tokens"].as_u64()?).ok()?;
        let numbers = error.0.split(|character: char| !character.is_ascii_digit());
        let limit = numbers
            .filter_map(|number| number.parse().ok())
            .filter(|limit| (MIN_CAP..refused).contains(limit));
        let cap = limit.max().unwrap_or((refused / 2).max(MIN_CAP));
        if cap >= refused || self.cap.is_some_and(|before| cap >= before) {
            return None;
        }
        self.cap = Some(cap);
        self.cap_is_temporary |= error.mentions(&["context"]);
        Some(format!("with `max_tokens` at {cap}"))
    }

    fn work_around_schemas(&mut self, error: &ErrorText, sent: &Sent<'_>) -> Option<String> {
        let names_output = error.mentions(&[
            "response_format",
            "text.format",
            "output_config",
            "output_format",
        ]);
        let names_strict = error.mentions(&["strict", "grammar"]);
        let names_schema = error.mentions(&["schema", "function_declarations"]);
        let best = sent.tools.iter().map(|offer| offer.form).min();
        let blames_tools = if names_strict {
            best == Some(SchemaForm::Strict)
        } else {
            names_schema
        };
        if blames_tools
            && !names_output
            && let Some(plainer) = best.and_then(SchemaForm::plainer)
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

    fn work_around_field(&mut self, error: &ErrorText, sent: &Sent<'_>) -> Option<String> {
        let optional: [(&str, &[&str]); 3] = [
            ("stream_options", &["stream_options", "include_usage"]),
            (
                "include",
                &["include", "encrypted_content", "encrypted content"],
            ),
            ("cache_control", &["cache_control", "caching"]),
        ];
        let (field, _) = optional.into_iter().find(|(field, words)| {
            !sent.fields[field].is_null() && !self.dropped.contains(field) && error.mentions(words)
        })?;
        self.dropped.push(field);
        Some(format!("without `{field}`"))
    }
}
