//! Makes an operation's request from a call's arguments, and reads the response as the tool's output.

use http::Method;
use http::header::CONTENT_TYPE;
use serde_json::{Map, Value};
use url::Url;

use super::encode::{Style, plain};
use crate::http::{Http, RequestBuilder, Response};
use crate::record::{Image, Json};

/// How much of a failed response's body the model is told.
const MAX_ERROR: usize = 2000;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Location {
    Path,
    Query,
    Header,
}

pub(super) struct Parameter {
    /// Its name in the request, and in the tool's arguments.
    pub(super) name: String,
    pub(super) argument: String,
    pub(super) location: Location,
    pub(super) style: Style,
}

/// In the order of preference.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum BodyFormat {
    Json,
    Form,
    Text,
}

impl BodyFormat {
    pub(super) fn of(media_type: &str) -> Option<Self> {
        let essence = media_type.split(';').next()?.trim().to_lowercase();
        match essence.as_str() {
            "application/json" | "*/*" => Some(Self::Json),
            other if other.ends_with("+json") => Some(Self::Json),
            "application/x-www-form-urlencoded" => Some(Self::Form),
            other => other.starts_with("text/").then_some(Self::Text),
        }
    }
}

pub(super) struct Body {
    pub(super) format: BodyFormat,
    pub(super) media_type: String,
    pub(super) is_required: bool,
    /// The argument that is the whole body. Without one, each of the `fields` is an argument.
    pub(super) argument: Option<String>,
    pub(super) fields: Vec<String>,
    /// The fields of a form whose lists are numbered, as `tags[0]`.
    pub(super) deep_fields: Vec<String>,
}

pub(super) struct Request {
    method: Method,
    /// As the description has it.
    path: String,
    /// The paths of other operations that a server would prefer, if a parameter's value spelt one.
    rivals: Vec<String>,
    parameters: Vec<Parameter>,
    body: Option<Body>,
}

fn is_template(segment: &str) -> bool {
    segment.contains('{')
}

/// The texts of a segment around its placeholders.
fn literals(segment: &str) -> Vec<&str> {
    segment.split(['{', '}']).step_by(2).collect()
}

/// Whether a server would take `text` for this segment of a path.
fn fits(segment: &str, text: &str) -> bool {
    let segment = segment.to_lowercase();
    let text = text.to_lowercase();
    match literals(&segment).as_slice() {
        [first, between @ .., last] => {
            let middle = text
                .strip_prefix(first)
                .and_then(|rest| rest.strip_suffix(last));
            let find = |rest: &str, literal: &&str| {
                rest.split_once(literal).map(|(_, after)| after.to_owned())
            };
            middle.is_some_and(|middle| {
                between
                    .iter()
                    .try_fold(middle.to_owned(), |rest, literal| find(&rest, literal))
                    .is_some()
            })
        }
        _ => segment == text,
    }
}

impl Request {
    pub(super) fn new<'a>(
        method: Method,
        path: &str,
        others: impl Iterator<Item = &'a str>,
        parameters: Vec<Parameter>,
        body: Option<Body>,
    ) -> Result<Self, String> {
        if !path.starts_with('/') || path.contains(['?', '#', '*']) {
            return Err(format!(
                "its path {path:?} is not a plain one that starts with a slash"
            ));
        }
        let is_rival = |other: &&str| {
            let mut pairs = path.split('/').zip(other.split('/'));
            let literal_bytes = |segment| literals(segment).concat().len();
            let first_difference = pairs.find(|(ours, theirs)| literals(ours) != literals(theirs));
            let is_narrower = |(ours, theirs)| {
                is_template(ours)
                    && (!is_template(theirs) || literal_bytes(theirs) > literal_bytes(ours))
            };
            other.split('/').count() == path.split('/').count()
                && first_difference.is_some_and(is_narrower)
        };
        let request = Self {
            method,
            path: path.to_owned(),
            rivals: others.filter(is_rival).map(str::to_owned).collect(),
            parameters,
            body,
        };
        if request.fill_path(|_| Ok(String::new()))?.contains('{') {
            return Err(format!(
                "its path {path:?} has a part that no parameter fills"
            ));
        }
        Ok(request)
    }

    pub(super) fn is_read(&self) -> bool {
        [Method::GET, Method::HEAD].contains(&self.method)
    }

    /// Its entry in the endpoint index.
    pub(super) fn endpoint(&self, base: &Url) -> String {
        let segments: Vec<_> = self
            .path
            .split('/')
            .map(|segment| {
                if is_template(segment) {
                    "{id}"
                } else {
                    segment
                }
            })
            .collect();
        format!(
            "{} {}{}",
            self.method,
            base.as_str().trim_end_matches('/'),
            segments.join("/")
        )
    }

    /// The path with `text(number)` in the place of each path parameter. No text is read as a placeholder again.
    fn fill_path(
        &self,
        mut text: impl FnMut(usize) -> Result<String, String>,
    ) -> Result<String, String> {
        let mut filled = String::new();
        for piece in self.path.split_inclusive('}') {
            let placeholder = piece
                .strip_suffix('}')
                .and_then(|piece| piece.rsplit_once('{'));
            let found = placeholder.and_then(|(before, name)| {
                let is_it = |parameter: &Parameter| {
                    parameter.location == Location::Path && parameter.name == name
                };
                Some((before, self.parameters.iter().position(is_it)?))
            });
            match found {
                Some((before, number)) => filled.extend([before, &text(number)?]),
                None => filled.push_str(piece),
            }
        }
        Ok(filled)
    }

    /// The error is written for the model.
    pub(super) async fn send<C>(&self, http: &Http<C>, args: &Value) -> Result<Json, String> {
        let mut request = self.start(http, args)?;
        for parameter in &self.parameters {
            let value = &args[&parameter.argument];
            let about = |problem| format!("`{}` cannot be sent: {problem}", parameter.argument);
            request = match parameter.location {
                _ if value.is_null() => request,
                Location::Path => request,
                Location::Query => {
                    let pairs = parameter
                        .style
                        .pairs(&parameter.name, value)
                        .map_err(about)?;
                    self.check_names(parameter, &pairs).map_err(about)?;
                    request.query(&pairs)
                }
                Location::Header if http.sets_header(&parameter.name) => {
                    return Err(about("the application sets it; leave it out".into()));
                }
                Location::Header => {
                    request.header(&parameter.name, parameter.style.text(value).map_err(about)?)
                }
            };
        }
        if let Some(body) = &self.body {
            request = body.add_to(request, args)?;
        }
        read(request.send().await.map_err(|error| error.to_string())?).await
    }

    fn start<C>(&self, http: &Http<C>, args: &Value) -> Result<RequestBuilder, String> {
        let mut values = Vec::new();
        let spelt = self.fill_path(|number| {
            let parameter = &self.parameters[number];
            let value = parameter.style.text(&args[&parameter.argument])?;
            values.push((format!("p{number}"), value.clone()));
            Ok(value.replace('/', "%2F"))
        })?;
        let is_spelt = |rival: &&String| {
            let mut pairs = rival.split('/').zip(spelt.split('/'));
            pairs.all(|(theirs, ours)| fits(theirs, ours))
        };
        if let Some(rival) = self.rivals.iter().find(is_spelt) {
            return Err(format!(
                "these arguments name another operation, {rival}, so nothing was sent"
            ));
        }
        let template = self.fill_path(|number| Ok(format!("{{p{number}}}")))?;
        let mut request = http.request(self.method.clone(), template);
        for (name, value) in values {
            request = request.path_param(&name, value);
        }
        Ok(request)
    }

    /// An object's field must not pass for another parameter, which the gates have judged as they found it.
    fn check_names(&self, parameter: &Parameter, pairs: &[(String, String)]) -> Result<(), String> {
        let is_anothers = |name: &&String| {
            **name != parameter.name
                && (*name == "_method" || self.parameters.iter().any(|other| other.name == **name))
        };
        match pairs.iter().map(|(name, _)| name).find(is_anothers) {
            Some(name) => Err(format!(
                "its field `{name}` would be read as another parameter"
            )),
            None => Ok(()),
        }
    }
}

impl Body {
    fn add_to(&self, request: RequestBuilder, args: &Value) -> Result<RequestBuilder, String> {
        let given = |name: &String| Some((name.clone(), args.get(name)?.clone()));
        let value = match &self.argument {
            Some(name) => args.get(name).cloned(),
            None => {
                let fields: Map<_, _> = self.fields.iter().filter_map(given).collect();
                (self.is_required || !fields.is_empty()).then_some(fields.into())
            }
        };
        let Some(value) = value else {
            return Ok(request);
        };
        let request = request.header(CONTENT_TYPE, &self.media_type);
        Ok(match self.format {
            BodyFormat::Json => request.json(&value),
            BodyFormat::Text => request.body(plain(&value)),
            BodyFormat::Form => {
                let mut pairs = Vec::new();
                for (name, field) in value.as_object().ok_or("the body must be an object")? {
                    let style = if self.deep_fields.contains(name) || field.is_object() {
                        Style::Deep
                    } else {
                        Style::Exploded
                    };
                    pairs.extend(
                        style
                            .pairs(name, field)
                            .map_err(|problem| format!("`{name}` cannot be sent: {problem}"))?,
                    );
                }
                request.form(&pairs)
            }
        })
    }
}

async fn read(response: Response) -> Result<Json, String> {
    let status = response.status();
    let media_type = response
        .headers()
        .get(CONTENT_TYPE)
        .and_then(|kind| kind.to_str().ok());
    let picture_type = media_type
        .filter(|kind| kind.starts_with("image/") && !kind.contains("svg"))
        .map(str::to_owned);
    let bytes = response.bytes().await.map_err(|error| error.to_string())?;
    if let Some(media_type) = picture_type.filter(|_| status.is_success()) {
        return Json::encode(&Image::from_bytes(media_type, &bytes))
            .map_err(|error| error.to_string());
    }
    let text = String::from_utf8_lossy(&bytes);
    if !status.is_success() {
        return Err(format!(
            "the server answered {status}: {}",
            &text[..text.floor_char_boundary(MAX_ERROR)]
        ));
    }
    if text.is_empty() {
        return Ok(status.to_string().as_str().into());
    }
    Ok(Json::parse(&text).unwrap_or_else(|_| (*text).into()))
}
