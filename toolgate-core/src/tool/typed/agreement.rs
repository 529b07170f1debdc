//! Makes arguments say what a parameter's Rust type will hold, so that gates and the tool agree, or refuses them.
//!
//! Most types hold what was written. One that may not is serialized again, and the arguments take on what differs.

use std::any::Any;
use std::cell::Cell;
use std::sync::LazyLock;

use schemars::JsonSchema;
use schemars::generate::Contract;
use serde::de::DeserializeOwned;
use serde::ser::{Serialize, SerializeMap as _};
use serde_json::{Map, Value};

use super::FieldNames;
use super::watch::{self, Reading, Seen};
use crate::tool::Place;
use crate::tool::shape::Shape;

const NO_SERIALIZE: &str = "the tool converts this value, and the gates cannot be shown the result. Its author must \
    derive `Serialize` for the parameter's type";
const NO_ROUND_TRIP: &str = "the tool converts this value into one that it would read differently, so the gates cannot \
    be shown it. Its author must add a `serialize_with` or a `Serialize` that undoes the conversion";

/// Serializes a decoded parameter.
pub type Serializer = fn(&dyn Any) -> Option<Value>;

type Watch = fn(&Value) -> (Option<Box<dyn Any>>, Seen);

/// What can be done with a parameter's type.
pub struct RustType {
    is_always_literal: bool,
    shape: LazyLock<Shape>,
    watch: Watch,
    parse: fn(&str) -> serde_json::Result<()>,
    /// `None` for a type that is not `Serialize`.
    pub serializer: Option<Serializer>,
}

impl RustType {
    /// Describes `T`.
    pub fn of<T: DeserializeOwned + JsonSchema + 'static>() -> Self {
        Self {
            is_always_literal: watch::is_always_literal::<T>(),
            shape: LazyLock::new(|| Shape::of(&super::closed_schema::<T>(Contract::Deserialize))),
            watch: |value| {
                let (decoded, seen) = watch::decode::<T>(value);
                (decoded.ok().map(|decoded| Box::new(decoded) as _), seen)
            },
            parse: |text| serde_json::from_str::<T>(text).map(drop),
            serializer: None,
        }
    }

    /// For a struct that holds what was written whenever these types do.
    pub fn read_as<Members>(self) -> Self {
        Self {
            is_always_literal: watch::is_always_literal::<Members>(),
            ..self
        }
    }

    /// Whether serde reads every value of it exactly as written.
    pub fn is_always_literal(&self) -> bool {
        self.is_always_literal
    }

    /// The structs that serde meets on its way into a sample.
    pub fn field_names(&self, sample: &Value) -> Vec<FieldNames> {
        (self.watch)(sample).1.field_names.into_inner()
    }

    /// Whether the type may hold something other than this value, with no way to find out.
    pub fn may_convert_unseen(&self, value: &Value) -> bool {
        self.serializer.is_none()
            && !self.is_always_literal
            && (self.watch)(value).1.reading.get() != Reading::Literal
    }

    /// Changes a valid value into what this type makes of it, and says whether that is different. `path` leads to it.
    pub fn reconcile(&self, value: &mut Value, path: &str) -> Result<bool, String> {
        let (decoded, seen) = (self.watch)(value);
        let refusal = |problem: &str| {
            if path.is_empty() {
                problem.to_owned()
            } else {
                format!("at {path}: {problem}")
            }
        };
        // A value that does not decode reaches no tool, and decoding it for the call says why.
        let Some(decoded) = decoded.filter(|_| seen.reading.get() != Reading::Literal) else {
            return Ok(false);
        };
        self.refuse_aliases(value)
            .map_err(|problem| refusal(&problem))?;
        let Some(serialize) = self.serializer else {
            if seen.reading.get() == Reading::Converted {
                return Err(refusal(NO_SERIALIZE));
            }
            self.refuse_dropped_fields(value).map_err(refusal)?;
            return Ok(false);
        };

        let held = serialize(&*decoded).ok_or_else(|| refusal(NO_ROUND_TRIP))?;
        if !adopt(value, &held, Some(self.shape.root()), path)? {
            return Ok(false);
        }
        // The tool is given the changed value, which must not change once more.
        let held_again = (self.watch)(value)
            .0
            .and_then(|decoded| serialize(&*decoded));
        match held_again.map(|held| adopt(value, &held, Some(self.shape.root()), path)) {
            Some(Ok(false)) => Ok(true),
            _ => Err(refusal(NO_ROUND_TRIP)),
        }
    }

    /// Beside a flattened map, a field's alias looks like one of the map's keys. A map takes a key twice, and a field
    /// does not, so that tells them apart.
    fn refuse_aliases(&self, value: &Value) -> Result<(), String> {
        let Some(Err(error)) = self.parse_doubled(value, Keys::BesideFields) else {
            return Ok(());
        };
        let field = error
            .to_string()
            .split('`')
            .nth(1)
            .map_or("a field".into(), |name| format!("`{name}`"));
        Err(format!(
            "one of its keys is another name for {field}; use the name that the schema gives"
        ))
    }

    /// An untagged enum is read as its first variant that fits, even if only a later one has all the given fields. A
    /// field that may be written twice is not being read.
    fn refuse_dropped_fields(&self, value: &Value) -> Result<(), &'static str> {
        match self.parse_doubled(value, Keys::OfLaterVariants) {
            Some(Ok(())) => {
                Err("the tool would read this as an earlier variant, and not get all of its fields")
            }
            _ => Ok(()),
        }
    }

    /// Parses the value with some keys written twice, if it has any such.
    fn parse_doubled(&self, value: &Value, keys: Keys) -> Option<serde_json::Result<()>> {
        let found = Cell::new(false);
        let doubled = serde_json::to_string(&Doubled {
            value,
            place: Some(self.shape.root()),
            keys,
            found: &found,
        })
        .ok()?;
        found.get().then(|| (self.parse)(&doubled))
    }

    /// The value to decode, if that is not the one that was judged.
    ///
    /// The default of an `Option` is not in the schema unless it is `Serialize`. Gates see no value there, so the tool
    /// is given none.
    pub fn without_hidden_defaults(&self, value: &Value) -> Option<Value> {
        if self.serializer.is_some() || self.is_always_literal {
            return None;
        }
        let mut explicit = value.clone();
        write_nulls(&mut explicit, self.shape.root());
        Some(explicit)
    }
}

fn write_nulls(value: &mut Value, place: Place<'_>) {
    match value {
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                if let Some(place) = place.item(index) {
                    write_nulls(item, place);
                }
            }
        }
        Value::Object(given) => {
            let fields = place.fields_of(given);
            for (name, field) in given.iter_mut() {
                if let Some(place) = fields.get(name) {
                    write_nulls(field, place);
                }
            }
            for (name, _) in fields.named().filter(|(_, place)| place.admits("null")) {
                given.entry(name).or_insert(Value::Null);
            }
        }
        _ => {}
    }
}

/// Keys that an object's variant does not name.
#[derive(Clone, Copy)]
enum Keys {
    /// Those that it takes as a map's, beside its fields.
    BesideFields,
    /// Those that it does not take at all.
    OfLaterVariants,
}

/// A value in which some keys are written twice.
#[derive(Clone, Copy)]
struct Doubled<'a> {
    value: &'a Value,
    place: Option<Place<'a>>,
    keys: Keys,
    found: &'a Cell<bool>,
}

impl Serialize for Doubled<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match (self.value, self.place) {
            (Value::Array(items), Some(place)) => {
                let item = |(index, value)| Self {
                    value,
                    place: place.item(index),
                    ..*self
                };
                serializer.collect_seq(items.iter().enumerate().map(item))
            }
            (Value::Object(given), Some(place)) => {
                let fields = place.fields_of(given);
                let has_fields = fields.named().next().is_some();
                let mut written = serializer.serialize_map(None)?;
                for (name, value) in given {
                    let own_place = fields.get(name);
                    written.serialize_entry(
                        name,
                        &Self {
                            value,
                            place: own_place,
                            ..*self
                        },
                    )?;
                    let is_doubled = match self.keys {
                        Keys::BesideFields => {
                            has_fields && own_place.is_some() && !fields.names(name)
                        }
                        Keys::OfLaterVariants => {
                            own_place.is_none() && !value.is_null() && place.field(name).is_some()
                        }
                    };
                    if is_doubled {
                        self.found.set(true);
                        written.serialize_entry(name, value)?;
                    }
                }
                written.end()
            }
            (value, _) => value.serialize(serializer),
        }
    }
}

/// Changes `given` wherever the type holds something else, and says whether it did.
fn adopt(
    given: &mut Value,
    held: &Value,
    place: Option<Place<'_>>,
    path: &str,
) -> Result<bool, String> {
    match (&mut *given, held) {
        (Value::Object(given), Value::Object(held)) => adopt_fields(given, held, place, path),
        (Value::Number(written), Value::Number(number)) if is_same_number(written, number) => {
            Ok(false)
        }
        (Value::Array(items), Value::Array(held)) if items.len() == held.len() => {
            // A set has an order of its own.
            if sorted(items) == sorted(held) {
                return Ok(false);
            }
            let mut changed = false;
            for (index, (item, held)) in items.iter_mut().zip(held).enumerate() {
                changed |= adopt(
                    item,
                    held,
                    place.and_then(|place| place.item(index)),
                    &format!("{path}/{index}"),
                )?;
            }
            Ok(changed)
        }
        (written, _) if written == held => Ok(false),
        _ => {
            *given = held.clone();
            Ok(true)
        }
    }
}

fn adopt_fields(
    given: &mut Map<String, Value>,
    held: &Map<String, Value>,
    place: Option<Place<'_>>,
    path: &str,
) -> Result<bool, String> {
    let fields = place.map(|place| place.fields_of(given));
    let place_of = |name: &str| fields.as_ref()?.get(name);
    let mut changed = false;
    for (name, value) in given.iter_mut() {
        let path = format!("{path}/{name}");
        match held.get(name) {
            Some(held) => changed |= adopt(value, held, place_of(name), &path)?,
            // Types leave such values out when they serialize.
            None if is_empty(value) || place_of(name).is_some_and(Place::is_write_only) => {}
            None => {
                return Err(format!(
                    "at {path}: the tool would not get this field as it is written"
                ));
            }
        }
    }
    for (name, value) in held {
        if !value.is_null() && !given.contains_key(name) && place_of(name).is_some() {
            given.insert(name.clone(), value.clone());
            changed = true;
        }
    }
    Ok(changed)
}

/// `5` is held as `5.0` in a float, and `0.1` as its nearest `f32`.
fn is_same_number(written: &serde_json::Number, held: &serde_json::Number) -> bool {
    let is_rounded =
        |(written, held): (f64, f64)| written == held || f64::from(written as f32) == held;
    written == held || held.is_f64() && written.as_f64().zip(held.as_f64()).is_some_and(is_rounded)
}

fn sorted(items: &[Value]) -> Vec<String> {
    let mut texts: Vec<_> = items.iter().map(Value::to_string).collect();
    texts.sort_unstable();
    texts
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(flag) => !flag,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
    }
}
