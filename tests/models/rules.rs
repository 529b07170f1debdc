//! What the vendors are documented or reported to answer 400 to, so that a double can do the same.

use std::collections::HashSet;

use toolgate::prelude::*;

use super::wire::Api;

const PICTURES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const STRICT_KEYWORDS: &[&str] = &[
    "type",
    "description",
    "properties",
    "required",
    "additionalProperties",
    "items",
    "anyOf",
    "enum",
    "const",
    "format",
    "pattern",
    "minItems",
    "$ref",
    "$defs",
];
const OPENAI_BOUNDS: &[&str] = &["minimum", "maximum", "multipleOf", "maxItems"];

fn require(holds: bool, problem: &str) -> Result<(), String> {
    if holds {
        Ok(())
    } else {
        Err(problem.to_owned())
    }
}

fn listed(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn is_plain(text: &str, others: &str, longest: usize) -> bool {
    (1..=longest).contains(&text.len())
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}

/// The schema of a tool in any API's spelling, and whether it is strict.
pub(super) fn schema_of(tool: &Value) -> (&Value, bool) {
    let tool = tool.get("function").unwrap_or(tool);
    (
        tool.get("parameters").unwrap_or(&tool["input_schema"]),
        tool["strict"] == true,
    )
}

/// The error that the vendor would give a request, if any.
pub(super) fn check(api: Api, body: &Value) -> Result<(), String> {
    let model = body["model"].as_str().unwrap();
    let is_retired = ["gpt-4o", "gpt-4o-mini", "gpt-5"].contains(&model);
    require(!is_retired, "The model has been shut down.")?;
    let reasons_with_tools =
        model.starts_with("gpt-") && body["tools"].is_array() && body["reasoning_effort"] != "none";
    require(
        !(api == Api::Chat && reasons_with_tools),
        "Function tools with reasoning_effort are not supported in /v1/chat/completions. To use function tools, use \
         /v1/responses or set reasoning_effort to 'none'.",
    )?;
    let is_forced = body["tool_choice"]["type"] == "any" || body["tool_choice"]["type"] == "tool";
    require(
        !is_forced,
        r#"tool_choice: type "tool" and "any" are not supported for this model."#,
    )?;

    // These errors name no tool and no feature, so a request that gets one fails and is not quietly mended.
    for (schema, strict) in listed(&body["tools"]).map(schema_of) {
        require(
            schema["type"] == "object" && schema["properties"].is_object(),
            "the root is not an object",
        )?;
        let has_union = ["oneOf", "anyOf", "allOf", "enum", "not", "$ref"]
            .iter()
            .any(|key| schema.get(key).is_some());
        require(!has_union, "the root has a union")?;
        check_schema(api, schema, strict)?;
    }
    check_conversation(api, body.get("messages").unwrap_or(&body["input"]))
}

fn check_schema(api: Api, schema: &Value, strict: bool) -> Result<(), String> {
    let keywords = schema
        .as_object()
        .ok_or("a boolean or a list stands for a type")?;
    let patterns = schema["patternProperties"]
        .as_object()
        .into_iter()
        .flat_map(|patterns| patterns.keys());
    for pattern in patterns
        .map(String::as_str)
        .chain(schema["pattern"].as_str())
    {
        require(
            !["(?=", "(?!", "(?<", r"\p{", r"\1"]
                .iter()
                .any(|part| pattern.contains(part)),
            "a bad regex",
        )?;
    }
    let format = schema["format"].as_str().unwrap_or_default();
    require(
        !["uint", "int", "double", "float", "json"]
            .iter()
            .any(|own| format.starts_with(own)),
        "a bad format",
    )?;
    let is_array = schema["type"] == "array" || listed(&schema["type"]).any(|kind| kind == "array");
    require(
        !is_array || schema["items"].is_object(),
        "an array has no items",
    )?;
    require(
        !schema["exclusiveMinimum"].is_boolean(),
        "a bound is of draft 4",
    )?;
    require(
        schema["$ref"]
            .as_str()
            .is_none_or(|to| to.starts_with("#/$defs/")),
        "a reference leads elsewhere",
    )?;
    let names: Vec<_> = schema["properties"]
        .as_object()
        .into_iter()
        .flat_map(|fields| fields.keys())
        .collect();
    let is_named = |name: &Value| names.iter().any(|known| name == *known);
    require(
        names.is_empty() || listed(&schema["required"]).all(is_named),
        "a required name is not defined",
    )?;
    require(
        api != Api::Anthropic || names.iter().all(|name| is_plain(name, "_.-", 64)),
        "a key is not legal",
    )?;
    if strict {
        let is_known = |key: &str| {
            STRICT_KEYWORDS.contains(&key) || api != Api::Anthropic && OPENAI_BOUNDS.contains(&key)
        };
        require(
            keywords.keys().all(|key| is_known(key)),
            "a keyword is not permitted",
        )?;
        require(
            ["type", "anyOf", "$ref"]
                .iter()
                .any(|key| keywords.contains_key(*key)),
            "a type is missing",
        )?;
        require(
            !keywords.contains_key("$ref") || keywords.len() == 1,
            "a reference has siblings",
        )?;
        if keywords.contains_key("properties") {
            require(schema["additionalProperties"] == false, "an object is open")?;
            require(
                api == Api::Anthropic || listed(&schema["required"]).count() == names.len(),
                "a field is optional",
            )?;
        }
    }
    let named = ["properties", "$defs", "patternProperties"]
        .into_iter()
        .filter_map(|key| schema[key].as_object());
    let lists = ["anyOf", "oneOf", "allOf", "prefixItems"]
        .into_iter()
        .flat_map(|key| listed(&schema[key]));
    let singles = ["items", "additionalProperties"]
        .map(|key| &schema[key])
        .into_iter()
        .filter(|it| it.is_object());
    let mut children = named
        .flat_map(|named| named.values())
        .chain(lists)
        .chain(singles);
    children.try_for_each(|child| check_schema(api, child, strict))
}

fn check_conversation(api: Api, conversation: &Value) -> Result<(), String> {
    let mut parts: Vec<_> = listed(conversation).collect();
    let mut next = 0;
    while let Some(part) = parts.get(next).copied() {
        parts.extend(
            ["content", "tool_calls", "output"]
                .into_iter()
                .flat_map(|key| listed(&part[key])),
        );
        next += 1;
    }
    let mut ids = HashSet::new();
    for part in &parts {
        let (id, name) = match part["type"].as_str() {
            Some("function") => (&part["id"], &part["function"]["name"]),
            Some("function_call") => (&part["call_id"], &part["name"]),
            Some("tool_use") => (&part["id"], &part["name"]),
            _ => continue,
        };
        let id = id.as_str().unwrap();
        require(
            (1..=if api == Api::Chat { 40 } else { 64 }).contains(&id.len()),
            "an id is too long",
        )?;
        require(ids.insert(id), "an id is there twice")?;
        require(
            is_plain(name.as_str().unwrap(), "_-", 64),
            "a name is not legal",
        )?;
    }
    for part in &parts {
        let answered = ["tool_call_id", "call_id", "tool_use_id"]
            .iter()
            .find_map(|key| part[key].as_str());
        require(
            answered.is_none_or(|id| ids.contains(id)),
            "a result has no call",
        )?;
        let text = part["text"].as_str().or(part["content"].as_str());
        let may_be_blank =
            api != Api::Anthropic && (answered.is_some() || part["role"] == "assistant");
        require(
            may_be_blank || text.is_none_or(|text| !text.trim().is_empty()),
            "a text is blank",
        )?;
        require(
            part["type"] != "reasoning" || part["encrypted_content"].is_string(),
            "an item is not stored",
        )?;

        let url = part["image_url"]["url"]
            .as_str()
            .or(part["image_url"].as_str());
        let in_url = url.and_then(|url| url.strip_prefix("data:")?.split_once(";base64,"));
        if let Some((kind, data)) = in_url.or(part["source"]["media_type"]
            .as_str()
            .zip(part["source"]["data"].as_str()))
        {
            require(PICTURES.contains(&kind), "a picture is of an unknown type")?;
            require(
                !data.starts_with("/9j/") || kind == "image/jpeg",
                "a picture is not of its type",
            )?;
        }
        require(
            part["source"]["url"]
                .as_str()
                .is_none_or(|url| url.starts_with("http")),
            "a URL is not HTTP",
        )?;
    }
    let ends_with_model = listed(conversation)
        .last()
        .is_some_and(|last| last["role"] == "assistant");
    require(
        !(api == Api::Anthropic && ends_with_model),
        "the last message is the model's",
    )
}
