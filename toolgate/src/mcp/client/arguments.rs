//! The text that a server gets as a call's arguments.
//!
//! The gates see arguments as the schema reads them: with its defaults, and without a null where it allows none. A
//! server gets the text that was written, since a default that is spelt out can mean more than one that is left out,
//! and since the order of keys and the digits of a number can matter to it.

use serde_json::Value;
use url::Url;

use crate::mcp::protocol::Object;
use crate::record::Json;

/// A client's text goes as it is. So the gates are shown each null in it, and not the default that it would get.
pub(super) fn from_client(written: &str, judged: &mut Value) -> String {
    if written.contains("null")
        && let Ok(written) = serde_json::from_str(written)
    {
        restore_nulls(&written, judged);
    }
    written.to_owned()
}

fn restore_nulls(written: &Value, judged: &mut Value) {
    match (written, judged) {
        (Value::Object(written), Value::Object(judged)) => {
            for (key, field) in written {
                if field.is_null() {
                    judged.insert(key.clone(), Value::Null);
                } else if let Some(judged) = judged.get_mut(key) {
                    restore_nulls(field, judged);
                }
            }
        }
        (Value::Array(written), Value::Array(judged)) => {
            for (item, judged) in written.iter().zip(judged) {
                restore_nulls(item, judged);
            }
        }
        _ => {}
    }
}

/// A model that is held to a strict schema writes null for what it leaves out, and may write `2.0` for an integer.
/// Those are sent as the gates read them.
pub(super) fn from_model(written: &str, judged: &mut Value) -> String {
    match Json::parse(written) {
        Ok(written) => as_meant(written, judged).get().to_owned(),
        // Only blank text is valid arguments and not JSON.
        Err(_) => "{}".into(),
    }
}

fn as_meant(written: Json, judged: &Value) -> Json {
    match judged {
        Value::Object(fields) => {
            let written = Object::of(&written).unwrap_or_default();
            let kept = written.members().filter_map(|(key, value)| {
                let judged = fields
                    .get(key)
                    .filter(|judged| judged.is_null() || value.get() != "null")?;
                Some((key.to_owned(), as_meant(value.clone(), judged)))
            });
            kept.collect::<Object>().into()
        }
        Value::Array(judged) => {
            let items: Vec<Json> = written.decode().unwrap_or_default();
            let items: Vec<_> = items
                .into_iter()
                .zip(judged)
                .map(|(item, judged)| as_meant(item, judged))
                .collect();
            Json::encode(&items).unwrap_or(written)
        }
        Value::Number(number) if !number.is_f64() => judged.into(),
        _ => written,
    }
}

/// The gates are also shown the `path` of a resource that is a file, so that a rule about paths can reach it.
pub(super) fn for_resource(written: &str, judged: &mut Value) -> String {
    let path = judged["uri"].as_str().and_then(|uri| path_of(uri).ok()?);
    if let Some(fields) = judged.as_object_mut() {
        fields.remove("path");
        fields.extend(path.map(|path| ("path".to_owned(), path.into())));
    }
    let mut params: Object = serde_json::from_str(written).unwrap_or_default();
    params.remove("path");
    Json::from(params).get().to_owned()
}

/// The file that a `file:` URI names, for rules about paths. One that servers could read in two ways is refused.
pub(crate) fn path_of(uri: &str) -> Result<Option<String>, String> {
    let Some(url) = Url::parse(uri).ok().filter(|url| url.scheme() == "file") else {
        let claims_to_be_one = uri
            .trim_start()
            .get(..5)
            .is_some_and(|start| start.eq_ignore_ascii_case("file:"));
        return if claims_to_be_one {
            Err(format!("{uri:.200} is not a valid URI"))
        } else {
            Ok(None)
        };
    };
    let decoded = |text: &str| {
        percent_encoding::percent_decode_str(text)
            .decode_utf8_lossy()
            .into_owned()
    };
    let is_plain =
        decoded(url.as_str()) == decoded(uri) && url.query().is_none() && url.fragment().is_none();
    let path = url
        .to_file_path()
        .ok()
        .and_then(|path| path.into_os_string().into_string().ok());
    match path.filter(|_| is_plain) {
        Some(path) => Ok(Some(path)),
        None => Err(
            "write a file's URI as file:///WHOLE/PATH, with no host, `..`, query or fragment"
                .into(),
        ),
    }
}
