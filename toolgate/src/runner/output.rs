//! The form that an agent's answer must have.

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::model::OutputSchema;
use crate::record::Json;
use crate::tool::{Ordered, Schema, schema_of_type};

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

pub(super) struct Contract {
    /// `None` for plain text.
    pub(super) schema: Option<OutputSchema>,
    pub(super) claims: bool,
    /// What the instructions say of it.
    pub(super) hint: String,
    wrapped: bool,
    decodes: fn(&Value) -> Result<(), String>,
}

impl Contract {
    pub(super) fn new<O: DeserializeOwned + JsonSchema>(typed: bool, claims: bool) -> Result<Self, String> {
        let own = (typed && !claims).then(schema_of_type::<O>);
        let is_plain_object = |schema: &Value| {
            schema["type"] == "object" && ["oneOf", "anyOf", "allOf"].iter().all(|key| schema.get(key).is_none())
        };
        let wrapped = !own.as_ref().is_some_and(is_plain_object);
        let schema = match own {
            None => claims.then(schema_of_type::<WithClaims<O>>),
            Some(_) if wrapped => Some(schema_of_type::<Wrapped<O>>()),
            own => own,
        };
        let hint = schema.as_ref().map_or_else(String::new, |schema| {
            let schema = Ordered(schema);
            format!(
                "Give your final answer as one JSON object and nothing else. Its schema: {schema}\n{}",
                if claims { CLAIMS } else { "" }
            )
        });
        Ok(Self {
            schema: schema.map(Schema::new).transpose()?.map(OutputSchema::new),
            claims,
            hint,
            wrapped,
            decodes: |value| Schema::decode::<O>(value).map(drop),
        })
    }

    /// Reads the model's text as an answer and its claims. The error is written for the model.
    pub(super) fn read(&self, text: &str) -> Result<(Json, Vec<Claim>), String> {
        #[derive(Deserialize)]
        struct Claims {
            claims: Vec<Claim>,
        }
        let Some(schema) = &self.schema else { return Ok((text.into(), Vec::new())) };
        let fenced = text.trim().strip_prefix("```").and_then(|text| text.strip_suffix("```"));
        let text = fenced.map_or(text, |text| text.trim_start_matches(|c: char| c.is_ascii_alphabetic()));
        if text.trim().is_empty() {
            return Err("it is empty".into());
        }
        let value = schema.declared().read(text)?;
        let answer = if self.wrapped {
            Wrapped::<Value>::deserialize(&value).map_or(Value::Null, |wrapped| wrapped.answer)
        } else {
            value
        };
        (self.decodes)(&answer)?;
        // Claims are read from the text, in which no number has been rounded.
        let claims =
            self.claims.then(|| serde_json::from_str::<Claims>(text)).transpose().map_err(|error| error.to_string())?;
        Ok((Json::from(&answer), claims.map(|all| all.claims).unwrap_or_default()))
    }
}
