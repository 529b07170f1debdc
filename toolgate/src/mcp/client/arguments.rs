//! The text that a server gets as a call's arguments.
//!
//! The gates see arguments as the schema reads them: with its defaults, and without a null where it allows none. A
//! server gets the text that was written, since a default that is spelt out can mean more than one that is left out,
//! and since the order of keys and the digits of a number can matter to it. The gates see an integer past 64 bits as
//! the text of its digits.

use serde_json::Value;
use url::Url;

use crate::mcp::protocol::Object;
use crate::record::Json;

/// A client's text goes as it is. So the gates are shown each null in it, and no number that was rounded.
pub(super) fn from_client(written: &str, judged: &mut Value) -> Result<String, String> {
    // Only blank text is valid arguments and not JSON.
    if let Ok(sent) = Json::parse(written) {
        match_what_is_sent(&sent, judged)?;
    }
    Ok(written.to_owned())
}

/// Makes what the gates see say what the server gets. The error names what can be read in two ways.
fn match_what_is_sent(sent: &Json, judged: &mut Value) -> Result<(), String> {
    match judged {
        Value::Object(fields) => {
            for (key, field) in Object::of(sent).unwrap_or_default().members() {
                let judged = fields.entry(key).or_insert(Value::Null);
                // One server takes such a null for the default, and another for false or nothing.
                if field.get() == "null" && !judged.is_null() {
                    return Err(format!(
                        "{key:.100?} may not be null; give it a value, or leave it out for its default"
                    ));
                }
                match_what_is_sent(field, judged)?;
            }
        }
        Value::Array(judged) => {
            let items: Vec<Json> = sent.decode().unwrap_or_default();
            for (item, judged) in items.iter().zip(judged) {
                match_what_is_sent(item, judged)?;
            }
        }
        Value::Number(read)
            if significant_digits(sent.get()) != significant_digits(&read.to_string()) =>
        {
            // As text it would pass a rule against the number that most servers round it to.
            if sent.get().contains(['.', 'e', 'E']) {
                return Err(format!(
                    "the number {:.100} has more digits than can be judged; the nearest that can is {read}",
                    sent.get()
                ));
            }
            *judged = sent.get().into();
        }
        _ => {}
    }
    Ok(())
}

/// A number and the float nearest to it have the same ones only if nothing was rounded.
fn significant_digits(number: &str) -> String {
    let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
    let digits = mantissa.replace(['-', '.'], "");
    digits.trim_matches('0').to_owned()
}

/// A model that is held to a strict schema writes null for what it leaves out, and may write `2.0` for an integer.
/// Those are sent as the gates read them.
pub(super) fn from_model(written: &str, judged: &mut Value) -> Result<String, String> {
    let Ok(written) = Json::parse(written) else {
        return Ok("{}".into());
    };
    let sent = as_meant(written, judged);
    match_what_is_sent(&sent, judged)?;
    Ok(sent.get().to_owned())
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
pub(super) fn for_resource(written: &str, judged: &mut Value) -> Result<String, String> {
    let path = judged["uri"].as_str().and_then(|uri| path_of(uri).ok()?);
    if let Some(fields) = judged.as_object_mut() {
        fields.remove("path");
        fields.extend(path.map(|path| ("path".to_owned(), path.into())));
    }
    let mut params: Object = serde_json::from_str(written).unwrap_or_default();
    params.remove("path");
    Ok(Json::from(params).get().to_owned())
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
