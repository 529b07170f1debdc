//! The JSON-RPC envelope.

use std::fmt::Display;

use super::Object;
use crate::record::Json;

/// The longest id of a request, as JSON.
const MAX_ID: usize = 512;

/// The codes of errors.
pub(crate) mod code {
    pub(crate) const PARSE: i32 = -32700;
    pub(crate) const INVALID_REQUEST: i32 = -32600;
    pub(crate) const NO_SUCH_METHOD: i32 = -32601;
    pub(crate) const INVALID_PARAMS: i32 = -32602;
    pub(crate) const INTERNAL: i32 = -32603;
    pub(crate) const HEADER_MISMATCH: i32 = -32020;
    pub(crate) const UNSUPPORTED_VERSION: i32 = -32022;
    /// toolgate's own, outside the range that JSON-RPC reserves: a resource or a prompt did not pass the gates.
    pub(crate) const NOT_PERMITTED: i32 = -31000;
}

/// A result, or an error object.
pub(crate) type Reply = Result<Json, Json>;

pub(crate) enum Message {
    Request {
        id: Json,
        method: String,
        params: Object,
    },
    Notification {
        method: String,
        params: Object,
    },
    Response {
        id: Json,
        reply: Reply,
    },
}

/// Why some bytes are no message.
#[derive(Debug)]
pub(crate) struct Malformed {
    pub(crate) code: i32,
    pub(crate) problem: String,
    /// Its id, if it is JSON and has one.
    pub(crate) id: Option<Json>,
    /// It is JSON, and names a method.
    pub(crate) has_method: bool,
}

impl Message {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut fields: Object =
            serde_json::from_slice(bytes.trim_ascii_end()).map_err(|error| Malformed {
                code: if error.is_data() {
                    code::INVALID_REQUEST
                } else {
                    code::PARSE
                },
                problem: format!("it is not one valid JSON object: {error}"),
                id: None,
                has_method: false,
            })?;
        let id = fields.get("id").cloned();
        let is_id = |id: &Json| {
            id.get().len() <= MAX_ID
                && id
                    .get()
                    .starts_with(|c: char| c == '"' || c == '-' || c.is_ascii_digit())
        };
        let has_method = fields.get("method").is_some();
        let malformed = |problem: &dyn Display| Malformed {
            code: code::INVALID_REQUEST,
            problem: problem.to_string(),
            id: id.clone().filter(is_id),
            has_method,
        };
        if id.as_ref().is_some_and(|id| !is_id(id)) {
            return Err(malformed(&format_args!(
                "its id is not a number or a string of up to {MAX_ID} bytes"
            )));
        }
        if !has_method {
            let error = fields.get("error").cloned();
            let result = fields.remove("result");
            let reply = match (result, error) {
                (Some(result), Some(_)) if result.get() != "null" => {
                    return Err(malformed(&"it has both a result and an error"));
                }
                (_, Some(error)) if error.get().starts_with('{') => Err(error),
                (_, Some(error)) => {
                    return Err(malformed(&format_args!(
                        "its error is not an object: {:.200}",
                        error.get()
                    )));
                }
                (Some(result), None) => Ok(result),
                (None, None) => return Err(malformed(&"it has no method, result or error")),
            };
            let id = id.unwrap_or_default();
            return Ok(Self::Response { id, reply });
        }
        let method = fields
            .text("method")
            .ok_or_else(|| malformed(&"its method is not a string"))?;
        let params = fields.get("params").map(Object::of).transpose();
        let params = params
            .map_err(|error| malformed(&format_args!("its params are not usable: {error}")))?;
        let params = params.unwrap_or_default();
        Ok(match id {
            Some(id) => Self::Request { id, method, params },
            None => Self::Notification { method, params },
        })
    }
}

/// What follows each `"id":` in bytes that may not be JSON, so that a broken message can still be answered.
pub(crate) fn ids_in(bytes: &[u8]) -> impl Iterator<Item = Json> {
    const KEY: &[u8] = b"\"id\"";
    memchr::memmem::find_iter(bytes, KEY).filter_map(|start| {
        let rest = bytes[start + KEY.len()..]
            .trim_ascii_start()
            .strip_prefix(b":")?;
        let rest = &rest[..rest.len().min(MAX_ID)];
        let id: Json = serde_json::Deserializer::from_slice(rest)
            .into_iter()
            .next()?
            .ok()?;
        (!id.get().starts_with(['{', '['])).then_some(id)
    })
}

pub(crate) fn request(id: impl Display, method: &str, params: Object) -> String {
    let method = Json::from(method);
    let params = Json::from(params);
    format!(r#"{{"jsonrpc":"2.0","id":{id},"method":{method},"params":{params}}}"#)
}

pub(crate) fn notification(method: &str, params: Object) -> String {
    let method = Json::from(method);
    if params.is_empty() {
        return format!(r#"{{"jsonrpc":"2.0","method":{method}}}"#);
    }
    let params = Json::from(params);
    format!(r#"{{"jsonrpc":"2.0","method":{method},"params":{params}}}"#)
}

pub(crate) fn response(id: &Json, reply: &Reply) -> String {
    match reply {
        Ok(result) => format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{result}}}"#),
        Err(error) => format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{error}}}"#),
    }
}

pub(crate) fn error(code: i32, message: impl Display) -> Json {
    Json::from(&serde_json::json!({"code": code, "message": message.to_string()}))
}

/// A server's error, as the end of a sentence about that server.
pub(crate) fn answered_with(error: &Json) -> String {
    let fields = Object::of(error).unwrap_or_default();
    match (fields.get("code"), fields.text("message")) {
        (Some(code), Some(message)) => format!("answered with error {code}: {message}"),
        _ => format!("answered with the error {error}"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_bytes_make_it_panic(text in r#"(\{|\}|"id"|"method"|"result"|"error"|:|,|null|7|"a"|\PC){0,14}"#) {
            let _ = Message::parse(text.as_bytes());
            let _ = ids_in(text.as_bytes()).count();
        }

        #[test]
        fn an_id_is_found_in_a_broken_message(id in 0u64.., before in "[^\"]{0,9}", after in "[,}]\\PC{0,9}") {
            let text = format!(r#"{{{before}"id" : {id}{after}"#);
            prop_assert_eq!(ids_in(text.as_bytes()).next().unwrap().decode::<u64>().unwrap(), id);
        }
    }
}
