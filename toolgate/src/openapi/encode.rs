//! Spells an argument as the description's `style` and `explode` ask. Percent-encoding comes later.

use serde_json::Value;

use super::request::Location;
use crate::record::Json;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Style {
    /// A list's items, or an object's names and values, are joined by this.
    Joined(char),
    /// An object is `a=1,b=2`, and a list is joined by commas.
    Assigned,
    /// Each of a list's items and an object's fields is a pair of its own.
    Exploded,
    /// `filter[state]=open`, to any depth.
    Deep,
    Json,
}

impl Style {
    pub(super) fn new(
        location: Location,
        style: Option<&str>,
        explode: Option<bool>,
    ) -> Result<Self, String> {
        Ok(match (location, style, explode) {
            (Location::Query, None | Some("form"), None) => Self::Exploded,
            (Location::Query, Some("deepObject"), _) => Self::Deep,
            (
                Location::Query,
                None | Some("form" | "spaceDelimited" | "pipeDelimited"),
                Some(true),
            ) => Self::Exploded,
            (Location::Query, Some("spaceDelimited"), _) => Self::Joined(' '),
            (Location::Query, Some("pipeDelimited"), _) => Self::Joined('|'),
            (Location::Path | Location::Header, None | Some("simple"), Some(true)) => {
                Self::Assigned
            }
            (_, None | Some("form" | "simple"), _) => Self::Joined(','),
            (_, Some(other), _) => {
                return Err(format!("has the style `{other}`, which a tool cannot send"));
            }
        })
    }

    /// The value as one text. It is an error if the server could not take that apart as it was judged.
    pub(super) fn text(self, value: &Value) -> Result<String, String> {
        let separator = match self {
            Self::Json => return Ok(value.to_string()),
            Self::Joined(separator) => separator,
            Self::Assigned | Self::Exploded | Self::Deep => ',',
        };
        let parts: Vec<_> = match value {
            Value::Array(items) => items.iter().map(plain).collect(),
            Value::Object(fields) if self == Self::Assigned => fields
                .iter()
                .map(|(name, field)| format!("{name}={}", plain(field)))
                .collect(),
            Value::Object(fields) => fields
                .iter()
                .flat_map(|(name, field)| [name.clone(), plain(field)])
                .collect(),
            single => return Ok(plain(single)),
        };
        if parts.iter().any(|part| part.contains(separator)) {
            return Err(format!(
                "{separator:?} separates its items, so none of them may hold one"
            ));
        }
        Ok(parts.join(&separator.to_string()))
    }

    /// The names and values that stand for it in a query or a form.
    pub(super) fn pairs(self, name: &str, value: &Value) -> Result<Vec<(String, String)>, String> {
        let mut pairs = Vec::new();
        match (self, value) {
            (_, Value::Null) => {}
            (Self::Exploded, Value::Array(items)) => {
                pairs.extend(items.iter().map(|item| (name.to_owned(), plain(item))))
            }
            (Self::Exploded, Value::Object(fields)) => {
                pairs.extend(
                    fields
                        .iter()
                        .map(|(name, field)| (name.clone(), plain(field))),
                );
            }
            (Self::Deep, Value::Array(items)) => {
                for (index, item) in items.iter().enumerate() {
                    pairs.extend(self.pairs(&format!("{name}[{index}]"), item)?);
                }
            }
            (Self::Deep, Value::Object(fields)) => {
                for (key, field) in fields {
                    if key.contains(['[', ']']) {
                        return Err(
                            "brackets separate its fields, so no field's name may hold one".into(),
                        );
                    }
                    pairs.extend(self.pairs(&format!("{name}[{key}]"), field)?);
                }
            }
            _ => pairs.push((name.to_owned(), self.text(value)?)),
        }
        Ok(pairs)
    }
}

pub(super) fn plain(value: &Value) -> String {
    Json::from(value).to_text().into_owned()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_style_is_spelt_as_the_standard_shows() {
        let list = json!(["blue", "black"]);
        let object = json!({"G": 200, "R": 100});
        for (style, explode, value, query) in [
            (None, None, &list, "c=blue&c=black"),
            (None, None, &object, "G=200&R=100"),
            (Some("form"), Some(false), &list, "c=blue,black"),
            (Some("form"), Some(false), &object, "c=G,200,R,100"),
            (Some("spaceDelimited"), None, &list, "c=blue black"),
            (Some("pipeDelimited"), None, &list, "c=blue|black"),
            (Some("deepObject"), Some(true), &object, "c[G]=200&c[R]=100"),
        ] {
            let pairs = Style::new(Location::Query, style, explode)
                .unwrap()
                .pairs("c", value)
                .unwrap();
            let pairs: Vec<_> = pairs
                .iter()
                .map(|(name, value)| format!("{name}={value}"))
                .collect();
            assert_eq!(pairs.join("&"), query);
        }
        let simple = Style::new(Location::Path, None, Some(true)).unwrap();
        assert_eq!(simple.text(&object).unwrap(), "G=200,R=100");
        assert!(simple.text(&json!(["a,b"])).is_err());
    }
}
