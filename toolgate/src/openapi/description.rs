//! Reads one operation of a description as a tool's spec and the request that it makes.

use http::Method;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::encode::Style;
use super::request::{Body, BodyFormat, Location, Parameter, Request};
use super::schema::Schemas;
use crate::gate::policy::legal_name;
use crate::http::ClientConfig;
use crate::tool::subschemas::{listed, requires};
use crate::tool::{ToolSpec, nearest};

const MAX_BYTES: usize = 64 << 20;
/// How many references in a row may lead to one object.
const MAX_REFERENCES: usize = 32;
/// How much of an operation's own description a model is given.
const MAX_DESCRIPTION: usize = 1024;
const METHODS: [&str; 7] = ["get", "head", "post", "put", "patch", "delete", "options"];
/// The client and the protocol set these. The last three would turn the request into another operation's.
const RESERVED_HEADERS: [&str; 10] = [
    "accept",
    "authorization",
    "content-length",
    "content-type",
    "cookie",
    "host",
    "transfer-encoding",
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
];

pub(super) struct Description(Value);

/// One operation, where the description has it.
struct Found<'a> {
    method: &'static str,
    path: &'a str,
    item: &'a Value,
    operation: &'a Value,
}

impl Found<'_> {
    fn route(&self) -> String {
        format!("{} {}", self.method.to_uppercase(), self.path)
    }

    fn id(&self) -> String {
        self.operation["operationId"]
            .as_str()
            .map_or_else(|| self.route(), str::to_owned)
    }
}

#[derive(Deserialize)]
struct WrittenParameter {
    name: String,
    #[serde(rename = "in")]
    location: String,
    #[serde(default)]
    required: bool,
    description: Option<String>,
    schema: Option<Value>,
    /// In place of a schema, for a parameter that is sent as JSON.
    content: Option<Map<String, Value>>,
    style: Option<String>,
    explode: Option<bool>,
}

/// The schema of a tool's arguments, as it is put together.
#[derive(Default)]
struct Arguments {
    properties: Map<String, Value>,
    required: Vec<String>,
}

impl Arguments {
    fn add(&mut self, name: &str, schema: Value, is_required: bool) {
        self.properties.insert(name.to_owned(), schema);
        if is_required {
            self.required.push(name.to_owned());
        }
    }

    /// `name`, or if that is taken, the same after a prefix.
    fn free_name(&self, prefix: &str, name: &str) -> String {
        let mut name = name.to_owned();
        while self.properties.contains_key(&name) {
            name = format!("{prefix}_{name}");
        }
        name
    }
}

impl Description {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("it is larger than the limit of {MAX_BYTES} bytes"));
        }
        let text = text.trim_start_matches('\u{feff}');
        let root: Value = if text.trim_start().starts_with('{') {
            serde_json::from_str(text).map_err(|error| error.to_string())?
        } else {
            let options = serde_saphyr::options! {
                strict_booleans: true,
                budget: serde_saphyr::budget! { max_events: MAX_BYTES, max_nodes: MAX_BYTES / 2 },
            };
            serde_saphyr::from_str_with_options(text, options).map_err(|error| error.to_string())?
        };
        let version = root["openapi"].to_string();
        if !["3.0", "3.1"]
            .iter()
            .any(|known| version.trim_matches('"').starts_with(known))
        {
            return Err(
                "it does not say `openapi: 3.0` or `3.1`; convert one of another version first"
                    .into(),
            );
        }
        Ok(Self(root))
    }

    /// The first server that it names, for an error to suggest.
    pub(super) fn server(&self) -> &str {
        self.0["servers"][0]["url"].as_str().unwrap_or("https://..")
    }

    pub(super) fn referent(&self, target: &str) -> Result<&Value, String> {
        crate::tool::subschemas::referent(&self.0, target).ok_or_else(|| {
            format!(
                "it refers to {target:?}, which the description lacks; bundle its files into one"
            )
        })
    }

    /// The object itself, or the one that its `$ref` leads to.
    pub(super) fn resolve<'a>(&'a self, mut object: &'a Value) -> Result<&'a Value, String> {
        for _ in 0..=MAX_REFERENCES {
            match object["$ref"].as_str() {
                Some(target) => object = self.referent(target)?,
                None => return Ok(object),
            }
        }
        Err(format!(
            "it has more than {MAX_REFERENCES} references in a row, or they go round in a circle"
        ))
    }

    fn operations(&self) -> impl Iterator<Item = Found<'_>> {
        let paths = self.0["paths"].as_object().into_iter().flatten();
        paths.flat_map(|(path, item)| {
            let item = self.resolve(item).unwrap_or(item);
            METHODS.into_iter().filter_map(move |method| {
                let operation = item.get(method)?;
                Some(Found {
                    method,
                    path,
                    item,
                    operation,
                })
            })
        })
    }

    fn find(&self, id: &str) -> Result<Found<'_>, String> {
        let is_named = |found: &Found<'_>| match id.split_once(' ') {
            Some((method, path))
                if method.eq_ignore_ascii_case(found.method) && path == found.path =>
            {
                true
            }
            _ => found.operation["operationId"] == id,
        };
        let mut matching = self.operations().filter(is_named);
        match (matching.next(), matching.next()) {
            (Some(found), None) => Ok(found),
            (Some(first), Some(_)) => Err(format!(
                "several have that id; name one as \"{}\"",
                first.route()
            )),
            (None, _) => Err(format!(
                "there is none{}",
                nearest(id, self.operations().map(|found| found.id()))
            )),
        }
    }

    /// The spec of the operation's tool, with no side effects, and its request.
    pub(super) fn read(
        &self,
        id: &str,
        client: &ClientConfig,
    ) -> Result<(ToolSpec, Request), String> {
        let found = self.find(id)?;
        let mut schemas = Schemas::new(self);
        let mut arguments = Arguments::default();
        let parameters = self.read_parameters(&found, client, &mut schemas, &mut arguments)?;
        let body = self.read_body(&found, &mut schemas, &mut arguments)?;

        let mut schema = json!({
            "type": "object",
            "properties": arguments.properties,
            "required": arguments.required,
            "additionalProperties": false,
        });
        schemas.add_definitions(&mut schema)?;
        let texts =
            ["summary", "description"].map(|key| found.operation[key].as_str().unwrap_or_default());
        let text = texts.join("\n\n");
        let text = text.trim();
        let name = legal_name(&found.id().replace(['{', '}'], "").replace(" /", "_"));
        let spec = ToolSpec::new(
            name,
            &text[..text.floor_char_boundary(MAX_DESCRIPTION)],
            schema,
            &[],
        );

        let method = Method::from_bytes(found.method.to_uppercase().as_bytes())
            .map_err(|error| error.to_string())?;
        let others = self
            .operations()
            .filter(|other| other.method == found.method)
            .map(|other| other.path);
        Ok((
            spec,
            Request::new(method, found.path, others, parameters, body)?,
        ))
    }

    fn read_parameters(
        &self,
        found: &Found<'_>,
        client: &ClientConfig,
        schemas: &mut Schemas<'_>,
        arguments: &mut Arguments,
    ) -> Result<Vec<Parameter>, String> {
        let mut parameters: Vec<Parameter> = Vec::new();
        // An operation's own come before its path's, which they replace.
        let lists = [&found.operation["parameters"], &found.item["parameters"]];
        if !lists.iter().all(|list| list.is_array() || list.is_null()) {
            return Err("its `parameters` are not a list".into());
        }
        for written in lists.into_iter().flat_map(listed) {
            let written = WrittenParameter::deserialize(self.resolve(written)?)
                .map_err(|error| format!("a parameter does not read: {error}"))?;
            let name = &written.name;
            let is_the_clients = self.is_credential(&written)
                || written.location == "header"
                    && (client.sets_header(name)
                        || RESERVED_HEADERS.contains(&name.to_lowercase().as_str()));
            let location = match written.location.as_str() {
                _ if is_the_clients => continue,
                "path" => Location::Path,
                "query" => Location::Query,
                "header" => Location::Header,
                "cookie" if !written.required => continue,
                "cookie" => {
                    return Err(format!(
                        "it needs the cookie `{name}`, which a tool cannot send"
                    ));
                }
                other => {
                    return Err(format!(
                        "the parameter `{name}` is in {other:?}; write `path`, `query`, `header` or `cookie`"
                    ));
                }
            };
            if parameters
                .iter()
                .any(|known| known.name == *name && known.location == location)
            {
                continue;
            }
            let as_json = written
                .content
                .as_ref()
                .and_then(|content| content.values().next());
            let style = match as_json {
                Some(_) => Style::Json,
                None => Style::new(location, written.style.as_deref(), written.explode)
                    .map_err(|problem| format!("the parameter `{name}` {problem}"))?,
            };
            let declared = as_json
                .map(|media| &media["schema"])
                .or(written.schema.as_ref());
            let mut schema = schemas.convert(declared.unwrap_or(&json!({"type": "string"})))?;
            if let (Some(schema), Some(text)) = (schema.as_object_mut(), &written.description) {
                schema.insert("description".into(), text.as_str().into());
            }
            let argument = arguments.free_name(&written.location, name);
            arguments.add(
                &argument,
                schema,
                written.required || location == Location::Path,
            );
            parameters.push(Parameter {
                name: written.name,
                argument,
                location,
                style,
            });
        }
        Ok(parameters)
    }

    /// Whether a security scheme names this parameter. A key is the client's to send, and not the model's.
    fn is_credential(&self, parameter: &WrittenParameter) -> bool {
        let mut schemes = self.0["components"]["securitySchemes"]
            .as_object()
            .into_iter()
            .flat_map(Map::values);
        schemes.any(|scheme| {
            let scheme = self.resolve(scheme).unwrap_or(scheme);
            let says = |key: &str, text: &str| {
                let written = scheme[key].as_str();
                written.is_some_and(|written| written.trim().eq_ignore_ascii_case(text))
            };
            says("name", &parameter.name) && says("in", &parameter.location)
        })
    }

    fn read_body(
        &self,
        found: &Found<'_>,
        schemas: &mut Schemas<'_>,
        arguments: &mut Arguments,
    ) -> Result<Option<Body>, String> {
        let written = self.resolve(&found.operation["requestBody"])?;
        if written.is_null() || matches!(found.method, "get" | "head") {
            return Ok(None);
        }
        let is_required = match &written["required"] {
            Value::Null => false,
            Value::Bool(is_required) => *is_required,
            other => {
                return Err(format!(
                    "its body's `required` is {other}; write `true` or `false`"
                ));
            }
        };
        let Some(content) = written["content"].as_object() else {
            return Err("its `requestBody` has no `content` that names media types".into());
        };
        let usable = content.iter().filter_map(|(media_type, media)| {
            Some((BodyFormat::of(media_type)?, media_type, media))
        });
        let Some((format, media_type, media)) = usable.min_by_key(|(format, ..)| *format) else {
            let types: Vec<_> = content.keys().map(String::as_str).collect();
            return Err(format!(
                "its body is {}, and a tool sends only JSON, a form or text",
                types.join(" or ")
            ));
        };
        let schema = schemas.convert(self.resolve(&media["schema"])?)?;

        // A body's fields are arguments of their own where they can be, so that rules and marks can name them.
        let has_only_fields = ["allOf", "anyOf", "oneOf", "patternProperties"]
            .iter()
            .all(|key| schema.get(key).is_none())
            && schema
                .get("additionalProperties")
                .is_none_or(|more| *more == false);
        let fields = schema["properties"].as_object().filter(|fields| {
            has_only_fields
                && format != BodyFormat::Text
                && !fields
                    .keys()
                    .any(|name| arguments.properties.contains_key(name))
        });
        let encodings = media["encoding"].as_object().into_iter().flatten();
        let deep_fields = encodings.filter(|(_, encoding)| encoding["style"] == "deepObject");
        let mut body = Body {
            format,
            media_type: if media_type.contains('*') {
                "application/json".into()
            } else {
                media_type.clone()
            },
            is_required,
            argument: None,
            fields: Vec::new(),
            deep_fields: deep_fields.map(|(name, _)| name.clone()).collect(),
        };
        match fields {
            Some(fields) => {
                for (name, field) in fields {
                    arguments.add(name, field.clone(), requires(&schema, name));
                    body.fields.push(name.clone());
                }
            }
            None => {
                let name = arguments.free_name("request", "body");
                arguments.add(&name, schema, is_required);
                body.argument = Some(name);
            }
        }
        Ok(Some(body))
    }
}
