//! Watches serde read a value, to tell whether code other than its derives and its own impls had a hand in it.
//!
//! The only evidence is the names of the types involved. A name that is not recognised never counts as literal.

use std::any::type_name;
use std::cell::{Cell, RefCell};
use std::fmt;

use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess, SeqAccess,
    VariantAccess, Visitor,
};
use serde_json::Value;

/// The fields of a struct as serde knows them, in their declared order.
pub type FieldNames = &'static [&'static str];

/// How a value was read.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reading {
    /// The result holds what was written.
    #[default]
    Literal,
    /// A part was read out of sight, as in a tagged enum, or by another crate's type.
    Unknown,
    /// A part went through the user's own `deserialize_with` or `Deserialize`.
    Converted,
}

#[derive(Default)]
pub(super) struct Seen {
    pub(super) reading: Cell<Reading>,
    pub(super) field_names: RefCell<Vec<FieldNames>>,
    /// The crate of the outermost type that is not the standard library's.
    own_crate: Cell<Option<&'static str>>,
}

/// Decodes a value, and says what was seen on the way.
pub(super) fn decode<T: DeserializeOwned>(value: &Value) -> (Result<T, serde_json::Error>, Seen) {
    let seen = Seen::default();
    let decoded = T::deserialize(Watched {
        inner: value,
        asked: Some(type_name::<T>()),
        seen: &seen,
    });
    (decoded, seen)
}

/// Whether a type is made only of types that always hold what was written.
pub(super) fn is_always_literal<T>() -> bool {
    type_name::<T>()
        .split(|c: char| !c.is_alphanumeric() && c != '_' && c != ':')
        .all(is_standard)
}

/// An IP address has many spellings, so it does not count.
fn is_standard(name: &str) -> bool {
    let is_built_in = name.starts_with(['(', '[']) || !name.contains("::");
    is_built_in
        || matches!(crate_of(name), "core" | "alloc" | "std" | "serde_json")
            && !name.starts_with("core::net")
}

fn crate_of(name: &str) -> &str {
    name.trim_start_matches('<')
        .split("::")
        .next()
        .unwrap_or_default()
}

/// `T` for the name of an `Outer<T>`.
fn inside<'a>(name: &'a str, outer: &str) -> Option<&'a str> {
    name.strip_prefix(outer)?
        .strip_prefix('<')?
        .strip_suffix('>')
}

impl Seen {
    fn note(&self, reading: Reading) {
        self.reading.set(self.reading.get().max(reading));
    }

    /// Judges the visitor with which a type sets out to read itself.
    fn judge(&self, asked: Option<&'static str>, visitor: &str, makes: &str) -> Reading {
        let Some(mut asked) = asked else {
            return Reading::Unknown;
        };
        while let Some(inner) = ["alloc::boxed::Box", "alloc::sync::Arc", "alloc::rc::Rc"]
            .iter()
            .find_map(|outer| inside(asked, outer))
        {
            asked = inner;
        }
        if is_standard(asked) {
            return if asked == makes {
                Reading::Literal
            } else {
                Reading::Unknown
            };
        }
        let own_crate = self.own_crate.get().unwrap_or(crate_of(asked));
        self.own_crate.set(Some(own_crate));
        let is_derived = asked == makes
            && (visitor.contains("::__Visitor") || visitor.contains("::__FieldVisitor"));
        let is_buffered = visitor.contains("ContentVisitor");
        if is_derived {
            Reading::Literal
        } else if asked.contains("::__DeserializeWith")
            || crate_of(asked) == own_crate && !is_buffered
        {
            Reading::Converted
        } else {
            Reading::Unknown
        }
    }
}

/// Stands between serde and one of its deserializers, visitors, seeds or accesses.
struct Watched<'a, T> {
    inner: T,
    /// The type that is being read, if that is known.
    asked: Option<&'static str>,
    seen: &'a Seen,
}

impl<'a> Seen {
    fn watch<T>(&'a self, inner: T) -> Watched<'a, T> {
        Watched {
            inner,
            asked: None,
            seen: self,
        }
    }
}

macro_rules! deserialize {
    ($($method:ident($($argument:ident: $kind:ty),*);)*) => {$(
        fn $method<V: Visitor<'de>>(self, $($argument: $kind,)* visitor: V) -> Result<V::Value, D::Error> {
            self.seen.note(self.seen.judge(self.asked, type_name::<V>(), type_name::<V::Value>()));
            self.inner.$method($($argument,)* self.seen.watch(visitor))
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Watched<'_, D> {
    type Error = D::Error;

    deserialize! {
        deserialize_any(); deserialize_bool(); deserialize_char(); deserialize_str(); deserialize_string();
        deserialize_i8(); deserialize_i16(); deserialize_i32(); deserialize_i64(); deserialize_i128();
        deserialize_u8(); deserialize_u16(); deserialize_u32(); deserialize_u64(); deserialize_u128();
        deserialize_f32(); deserialize_f64(); deserialize_bytes(); deserialize_byte_buf();
        deserialize_option(); deserialize_unit(); deserialize_seq(); deserialize_map();
        deserialize_identifier(); deserialize_ignored_any();
        deserialize_unit_struct(name: &'static str);
        deserialize_newtype_struct(name: &'static str);
        deserialize_tuple(length: usize);
        deserialize_tuple_struct(name: &'static str, length: usize);
        deserialize_enum(name: &'static str, variants: &'static [&'static str]);
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: FieldNames,
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        self.seen.note(
            self.seen
                .judge(self.asked, type_name::<V>(), type_name::<V::Value>()),
        );
        self.seen.field_names.borrow_mut().push(fields);
        self.inner
            .deserialize_struct(name, fields, self.seen.watch(visitor))
    }
}

macro_rules! visit {
    ($($method:ident($($scalar:ident: $kind:ty)?);)*) => {$(
        fn $method<E: Error>(self $(, $scalar: $kind)?) -> Result<V::Value, E> {
            self.inner.$method($($scalar)?)
        }
    )*};
}

/// The methods that are left out default to these.
impl<'de, V: Visitor<'de>> Visitor<'de> for Watched<'_, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    visit! {
        visit_unit(); visit_none(); visit_bool(flag: bool); visit_f64(number: f64);
        visit_i64(number: i64); visit_u64(number: u64); visit_i128(number: i128); visit_u128(number: u128);
        visit_str(text: &str); visit_borrowed_str(text: &'de str); visit_bytes(bytes: &[u8]);
    }

    fn visit_some<D: Deserializer<'de>>(self, inner: D) -> Result<V::Value, D::Error> {
        let asked = inside(type_name::<V::Value>(), "core::option::Option");
        self.inner.visit_some(Watched {
            inner,
            asked,
            seen: self.seen,
        })
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<V::Value, D::Error> {
        self.inner.visit_newtype_struct(self.seen.watch(inner))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, access: A) -> Result<V::Value, A::Error> {
        self.inner.visit_seq(self.seen.watch(access))
    }

    fn visit_map<A: MapAccess<'de>>(self, access: A) -> Result<V::Value, A::Error> {
        self.inner.visit_map(self.seen.watch(access))
    }

    fn visit_enum<A: EnumAccess<'de>>(self, access: A) -> Result<V::Value, A::Error> {
        self.inner.visit_enum(self.seen.watch(access))
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Watched<'_, S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, inner: D) -> Result<S::Value, D::Error> {
        let asked = inside(type_name::<S>(), "core::marker::PhantomData");
        self.inner.deserialize(Watched {
            inner,
            asked,
            seen: self.seen,
        })
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Watched<'_, A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_element_seed(self.seen.watch(seed))
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Watched<'_, A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_key_seed(self.seen.watch(seed))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.next_value_seed(self.seen.watch(seed))
    }
}

impl<'a, 'de, A: EnumAccess<'de>> EnumAccess<'de> for Watched<'a, A> {
    type Error = A::Error;
    type Variant = Watched<'a, A::Variant>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), A::Error> {
        let (tag, variant) = self.inner.variant_seed(self.seen.watch(seed))?;
        Ok((tag, self.seen.watch(variant)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Watched<'_, A> {
    type Error = A::Error;

    fn unit_variant(self) -> Result<(), A::Error> {
        self.inner.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.newtype_variant_seed(self.seen.watch(seed))
    }

    fn tuple_variant<V: Visitor<'de>>(
        self,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, A::Error> {
        self.inner.tuple_variant(length, self.seen.watch(visitor))
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: FieldNames,
        visitor: V,
    ) -> Result<V::Value, A::Error> {
        self.seen.field_names.borrow_mut().push(fields);
        self.inner.struct_variant(fields, self.seen.watch(visitor))
    }
}
