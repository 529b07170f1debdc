//! The form that an agent's answer must have.

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::model::OutputSchema;
use crate::record::Json;
use crate::tool::{Ordered, compile_schema, decode_value, schema_of_type};

const CLAIMS: &str = "Each tool result starts with its call's id in brackets, such as [call_1]. In `claims`, list every fact \
    in your answer that came from a tool: the call's id, the JSON path of the fact within that result, and its exact \
    value there. The claims are checked against the record.";

/// Providers want an object at the root, so any other type is asked for as a field of one.
#[derive(Deserialize, JsonSchema)]
#[schemars(description = "")]
struct Wrapped<T> {
    answer: T,
}

#[derive(Deserialize, JsonSchema)]
#[expect(dead_code, reason = "only its schema is used")]
struct WithClaims<T> {
    answer: T,
    claims: Vec<Claim>,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Claim {
    /// The id of the call whose result shows it, such as call_1.
    pub(super) call: String,
    /// Where in that result it stands, such as $.current.temperature, or $ for all of it.
    pub(super) path: String,
    /// The value there.
    #[schemars(schema_with = "scalar")]
    pub(super) value: Json,
}

fn scalar(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"anyOf": [{"type": "string"}, {"type": "number"}, {"type": "boolean"}, {"type": "null"}]})
}

/// What the builder was told of the answer.
#[derive(Clone, Copy, Default)]
pub(super) struct OutputOptions {
    /// It has a Rust type, and is not plain text.
    pub(super) typed: bool,
    /// It comes with claims.
    pub(super) claims: bool,
}

/// How an answer is asked for and read.
pub(super) struct OutputFormat {
    /// `None` for plain text.
    pub(super) schema: Option<OutputSchema>,
    pub(super) claims: bool,
    /// What the instructions say of it.
    pub(super) hint: String,
    /// The answer is the field `answer` of what the model writes.
    wrapped: bool,
    /// Checks that a value decodes as the output type, which may refuse more than its schema does.
    check_type: fn(&Value) -> Result<(), String>,
}

impl OutputFormat {
    pub(super) fn new<O: DeserializeOwned + JsonSchema>(
        options: OutputOptions,
    ) -> Result<Self, String> {
        let mut format = Self {
            schema: None,
            claims: options.claims,
            hint: String::new(),
            wrapped: true,
            check_type: |value| decode_value::<O>(value).map(|_| ()),
        };
        let schema = if options.claims {
            schema_of_type::<WithClaims<O>>()
        } else if options.typed {
            let own = schema_of_type::<O>();
            format.wrapped = !is_plain_object(&own);
            if format.wrapped {
                schema_of_type::<Wrapped<O>>()
            } else {
                own
            }
        } else {
            return Ok(format);
        };
        format.hint = format!(
            "Give your final answer as one JSON object and nothing else. Its schema: {}\n{}",
            Ordered(&schema),
            if options.claims { CLAIMS } else { "" }
        );
        format.schema = Some(OutputSchema::new(compile_schema(schema)?));
        Ok(format)
    }

    /// Reads the model's text as an answer and its claims. The error is written for the model.
    pub(super) fn read(&self, text: &str) -> Result<(Json, Vec<Claim>), String> {
        let Some(schema) = &self.schema else {
            return Ok((text.into(), Vec::new()));
        };
        let text = without_fence(text);
        if text.trim().is_empty() {
            return Err("it is empty".into());
        }
        let value = schema.declared().read(text)?;
        let answer = if self.wrapped {
            Wrapped::<Value>::deserialize(&value).map_or(Value::Null, |wrapped| wrapped.answer)
        } else {
            value
        };
        (self.check_type)(&answer)?;
        let claims = if self.claims {
            read_claims(text)?
        } else {
            Vec::new()
        };
        Ok((Json::from(&answer), claims))
    }
}

fn is_plain_object(schema: &Value) -> bool {
    schema["type"] == "object"
        && ["oneOf", "anyOf", "allOf"]
            .iter()
            .all(|key| schema.get(key).is_none())
}

/// Removes a Markdown fence, and the name of its language.
fn without_fence(text: &str) -> &str {
    match text
        .trim()
        .strip_prefix("```")
        .and_then(|text| text.strip_suffix("```"))
    {
        Some(fenced) => fenced.trim_start_matches(|c: char| c.is_ascii_alphabetic()),
        None => text,
    }
}

/// Claims are read from the text, in which no number has been rounded.
fn read_claims(text: &str) -> Result<Vec<Claim>, String> {
    #[derive(Deserialize)]
    struct Claims {
        claims: Vec<Claim>,
    }
    let read: Claims = serde_json::from_str(text).map_err(|error| error.to_string())?;
    Ok(read.claims)
}
