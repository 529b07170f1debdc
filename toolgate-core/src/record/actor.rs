//! Whom a run acts for.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Json;

/// Whom a run acts for.
#[derive(Debug, Clone, PartialEq, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Actor {
    /// Their id in the application.
    #[serde(default)]
    pub id: String,
    /// Their role.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    /// The application's own fields.
    #[serde(flatten)]
    pub fields: BTreeMap<String, Value>,
}

impl Actor {
    /// An actor with only an id.
    pub fn new(id: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            ..Self::default()
        }
    }

    /// Sets the role.
    pub fn role(mut self, role: impl Into<String>) -> Self {
        self.role = Some(role.into());
        self
    }

    /// Adds one of their own addresses or accounts, to which private data may go. Their `id` and `email` count already.
    ///
    /// These are kept in the field `addresses`.
    pub fn address(mut self, address: impl Into<String>) -> Self {
        let address = Value::String(address.into());
        match self.fields.entry("addresses".into()).or_default() {
            Value::Array(known) => known.push(address),
            none @ Value::Null => *none = vec![address].into(),
            one => *one = vec![one.take(), address].into(),
        }
        self
    }

    /// The names under which they themselves receive things.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = &str> {
        let fields = ["email", "addresses"]
            .into_iter()
            .filter_map(|name| self.fields.get(name));
        let values = fields.flat_map(|field| {
            field
                .as_array()
                .map_or(std::slice::from_ref(field), Vec::as_slice)
        });
        values.filter_map(Value::as_str).chain([self.id.as_str()])
    }

    /// Sets a field, which a policy reads as `actor.NAME`. The names `id` and `role` set those.
    pub fn field(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        let name = name.into();
        let value = value.into();
        match name.as_str() {
            "id" => self.id = Json::from(&value).to_text().into_owned(),
            "role" => self.role = Some(Json::from(&value).to_text().into_owned()),
            _ => drop(self.fields.insert(name, value)),
        }
        self
    }
}

impl From<&str> for Actor {
    fn from(id: &str) -> Self {
        Self::new(id)
    }
}

impl From<String> for Actor {
    fn from(id: String) -> Self {
        Self::new(id)
    }
}
