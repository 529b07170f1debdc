//! Merges the parts and the variants of an object into one object that has every field.

use serde_json::{Map, Value, json};

use super::notes::add_notes;
use crate::tool::order::{self, ORDER};
use crate::tool::subschemas::{has_type, listed, merge, requires};

/// Adds a schema that also applies. What `schema` says itself comes first.
pub(super) fn absorb(schema: &mut Map<String, Value>, part: &Value) {
    let Value::Object(mut part) = part.clone() else {
        return;
    };
    if let (Some(Value::Object(ours)), Some(Value::Object(theirs))) =
        (schema.get("properties"), part.get_mut("properties"))
    {
        for (name, field) in theirs {
            if let Some(Value::Object(mut own)) = ours.get(name).cloned() {
                absorb(&mut own, field);
                *field = own.into();
            }
        }
    }
    merge(schema, &part);
}

/// An object's schema with no union or condition at its top, and whether it had any.
pub(super) fn flatten(schema: Value, definitions: &Map<String, Value>) -> (Value, bool) {
    let mut flattener = Flattener {
        definitions,
        followed: Vec::new(),
        has_variants: false,
    };
    let flat = flattener.flatten(schema);
    (flat, flattener.has_variants)
}

struct Flattener<'a> {
    definitions: &'a Map<String, Value>,
    /// Each reference is followed once, since it may lead back here.
    followed: Vec<Value>,
    has_variants: bool,
}

impl Flattener<'_> {
    fn flatten(&mut self, schema: Value) -> Value {
        let Value::Object(mut object) = schema else {
            return json!({});
        };
        let mut take = |keyword: &str| object.remove(keyword).unwrap_or_default();
        let mut parts: Vec<_> = listed(&take("allOf")).cloned().collect();
        parts.extend(self.follow(take("$ref")));
        let unions = [take("anyOf"), take("oneOf")];
        let mut conditional = vec![take("if"), take("then"), take("else")];
        conditional.extend(
            take("dependentSchemas")
                .as_object()
                .into_iter()
                .flat_map(Map::values)
                .cloned(),
        );
        conditional.retain(Value::is_object);
        for refused in ["not", "enum", "const"] {
            take(refused);
        }
        // With every field named at the top, the two keywords say the same.
        if let Some(others) = object.remove("unevaluatedProperties") {
            object.entry("additionalProperties").or_insert(others);
        }

        for part in parts {
            absorb(&mut object, &self.flatten(part));
        }
        let mut flat = Value::Object(object);
        for union in unions.iter().filter(|union| union.is_array()) {
            let objects = listed(union)
                .filter(|variant| variant.get("type").is_none() || has_type(variant, "object"));
            let variants: Vec<_> = objects
                .map(|variant| self.flatten(variant.clone()))
                .collect();
            add_fields(&mut flat, &variants);
            add_choice(&mut flat, &variants);
            self.has_variants = true;
        }
        if !conditional.is_empty() {
            let variants: Vec<_> = conditional
                .into_iter()
                .map(|part| self.flatten(part))
                .collect();
            add_fields(&mut flat, &variants);
            self.has_variants = true;
        }
        flat
    }

    fn follow(&mut self, reference: Value) -> Option<Value> {
        if self.followed.contains(&reference) {
            return None;
        }
        let definition = self
            .definitions
            .get(reference.as_str()?.strip_prefix("#/$defs/")?)?;
        self.followed.push(reference);
        Some(definition.clone())
    }
}

/// Gives an object the fields of its variants, after its own.
fn add_fields(object: &mut Value, variants: &[Value]) {
    let mut names: Vec<_> = order::names(object)
        .into_iter()
        .map(str::to_owned)
        .collect();
    for name in variants.iter().flat_map(order::names) {
        if !names.iter().any(|known| known == name) {
            names.push(name.to_owned());
        }
        if object["properties"]
            .get(name)
            .is_none_or(|own| *own == json!({}))
        {
            object["properties"][name] = either(
                variants
                    .iter()
                    .filter_map(|variant| variant["properties"].get(name)),
            );
        }
    }
    object[ORDER] = names.into();
}

/// A schema that takes what any of these does.
fn either<'a>(schemas: impl Iterator<Item = &'a Value>) -> Value {
    let mut distinct = Vec::new();
    for schema in schemas {
        if !distinct.contains(&schema) {
            distinct.push(schema);
        }
    }
    if let [only] = distinct[..] {
        return only.clone();
    }
    let tags: Option<Vec<_>> = distinct
        .iter()
        .map(|schema| tag(schema).filter(|tag| tag.is_string()))
        .collect();
    match tags {
        Some(mut tags) => {
            let mut seen = std::collections::HashSet::new();
            tags.retain(|tag| seen.insert(tag.as_str()));
            json!({"type": "string", "enum": tags})
        }
        None => json!({"anyOf": distinct}),
    }
}

/// The one value that a field may have.
fn tag(field: &Value) -> Option<&Value> {
    match field["enum"].as_array().map(Vec::as_slice) {
        Some([only]) => Some(only),
        _ => field.get("const"),
    }
}

/// Requires what every variant does, and says in words which fields go together.
fn add_choice(object: &mut Value, variants: &[Value]) {
    let Some(first) = variants.first() else {
        return;
    };
    let is_common = |name: &&Value| {
        variants
            .iter()
            .all(|variant| listed(&variant["required"]).any(|own| own == *name))
    };
    let common = listed(&first["required"]).filter(is_common);
    let required: Vec<_> = listed(&object["required"]).chain(common).cloned().collect();
    if !required.is_empty() {
        object["required"] = required.into();
    }
    let forms: Vec<_> = variants.iter().map(describe).collect();
    if let Value::Object(keywords) = object {
        add_notes(
            keywords,
            &[format!(
                "Give the fields of one of these forms: {}",
                forms.join(" or ")
            )],
        );
    }
}

fn describe(variant: &Value) -> String {
    let mut names = order::names(variant);
    let undefined = listed(&variant["required"]).filter_map(Value::as_str);
    names.extend(undefined.filter(|name| variant["properties"].get(name).is_none()));
    // A tag says which form it is, so it comes first.
    names.sort_by_key(|name| tag(&variant["properties"][name]).is_none());
    let field = |name: &&str| match tag(&variant["properties"][name]) {
        Some(tag) => format!("{name} = {tag}"),
        None if requires(variant, name) => (*name).to_owned(),
        None => format!("optional {name}"),
    };
    let fields = names.iter().map(field).collect::<Vec<_>>().join(", ");
    match variant["description"].as_str() {
        Some(description) => format!("[{fields}: {description}]"),
        None => format!("[{fields}]"),
    }
}
