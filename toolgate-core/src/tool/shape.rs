//! The outline of a schema: which fields, defaults and kinds of number stand where.
//!
//! It makes arguments say what serde will make of them before a gate sees them, and tells policies their types.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Map, Value};

/// How far references and unions are followed at one place.
const MAX_NESTING: usize = 32;

#[derive(Debug)]
pub(super) struct Shape {
    nodes: Vec<Node>,
}

#[derive(Debug, Default)]
struct Node {
    fields: BTreeMap<String, Field>,
    /// The shape of a map's values.
    other_fields: Option<usize>,
    items: Option<usize>,
    tuple: Vec<usize>,
    /// Schemas that also apply here: of each group, the first that the value fits. A reference is a group of one.
    unions: Vec<Vec<usize>>,
    kinds: Vec<String>,
    /// The only values that may stand here, if the schema lists them.
    choices: Option<Vec<Value>>,
    write_only: bool,
}

#[derive(Debug)]
struct Field {
    node: usize,
    required: bool,
    default: Option<Value>,
}

/// A position in a [`Shape`].
#[derive(Debug, Clone, Copy)]
pub(crate) struct Place<'a> {
    shape: &'a Shape,
    node: usize,
}

impl Shape {
    pub(super) fn of(schema: &Value) -> Self {
        let mut builder = Builder {
            root: schema,
            nodes: Vec::new(),
            referenced: HashMap::new(),
            unbuilt: Vec::new(),
        };
        builder.reference("#");
        while let Some((index, schema)) = builder.unbuilt.pop() {
            builder.nodes[index] = builder.node(schema);
        }
        Self {
            nodes: builder.nodes,
        }
    }

    pub(super) fn root(&self) -> Place<'_> {
        Place {
            shape: self,
            node: 0,
        }
    }
}

struct Builder<'a> {
    root: &'a Value,
    nodes: Vec<Node>,
    referenced: HashMap<&'a str, usize>,
    unbuilt: Vec<(usize, &'a Value)>,
}

impl<'a> Builder<'a> {
    fn add(&mut self, schema: &'a Value) -> usize {
        self.unbuilt.push((self.nodes.len(), schema));
        self.nodes.push(Node::default());
        self.nodes.len() - 1
    }

    fn reference(&mut self, target: &'a str) -> Option<usize> {
        if !self.referenced.contains_key(target) {
            let index = self.add(super::subschemas::referent(self.root, target)?);
            self.referenced.insert(target, index);
        }
        self.referenced.get(target).copied()
    }

    fn node(&mut self, schema: &'a Value) -> Node {
        let list = |key| schema[key].as_array().into_iter().flatten();
        let fields = schema["properties"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, field)| {
                let (required, default) = (
                    list("required").any(|required| required == name),
                    field.get("default").cloned(),
                );
                (
                    name.clone(),
                    Field {
                        node: self.add(field),
                        required,
                        default,
                    },
                )
            });
        let fields = fields.collect();
        let mut unions: Vec<_> = list("allOf").map(|part| vec![self.add(part)]).collect();
        unions.extend(
            ["anyOf", "oneOf"].map(|key| list(key).map(|variant| self.add(variant)).collect()),
        );
        unions.extend(
            schema["$ref"]
                .as_str()
                .and_then(|target| Some(vec![self.reference(target)?])),
        );
        unions.retain(|variants| !variants.is_empty());
        // A map with numbers for keys has one pattern for them.
        let patterned = schema["patternProperties"]
            .as_object()
            .filter(|patterns| patterns.len() == 1);
        let others = schema
            .get("additionalProperties")
            .or_else(|| schema.get("unevaluatedProperties"));
        let others = others.filter(|other| **other != false);
        let choices = schema
            .get("const")
            .map(|only| vec![only.clone()])
            .or_else(|| schema["enum"].as_array().cloned());
        let is_possible = |kind: &&str| {
            *kind != "null"
                || choices
                    .as_ref()
                    .is_none_or(|all| all.contains(&Value::Null))
        };
        let kinds = list("type")
            .chain([&schema["type"]])
            .filter_map(Value::as_str)
            .filter(is_possible);
        Node {
            fields,
            unions,
            other_fields: others
                .or_else(|| patterned?.values().next())
                .map(|other| self.add(other)),
            items: schema.get("items").map(|items| self.add(items)),
            tuple: list("prefixItems").map(|item| self.add(item)).collect(),
            kinds: kinds.map(str::to_owned).collect(),
            choices,
            write_only: schema["writeOnly"] == true,
        }
    }
}

impl<'a> Place<'a> {
    fn at(self, node: usize) -> Self {
        Self { node, ..self }
    }

    /// The first thing that `find` finds in this node or in those that it branches to.
    fn find<T>(self, mut find: impl FnMut(&'a Node) -> Option<T>) -> Option<T> {
        let first = &self.shape.nodes[self.node];
        if first.unions.is_empty() {
            return find(first);
        }
        let mut found = vec![self.node];
        let mut next = 0;
        while let Some(node) = found.get(next).map(|index| &self.shape.nodes[*index]) {
            if let Some(result) = find(node) {
                return Some(result);
            }
            for branch in node.unions.iter().flatten() {
                if !found.contains(branch) {
                    found.push(*branch);
                }
            }
            next += 1;
        }
        None
    }

    /// The place of a field that the schema names, or allows among others.
    pub(crate) fn field(self, name: &str) -> Option<Self> {
        let named = self.find(|node| node.fields.get(name).map(|field| field.node));
        named
            .or_else(|| self.find(|node| node.other_fields))
            .map(|node| self.at(node))
    }

    /// Whether the schema gives a field of this name here.
    pub(super) fn declares(self, name: &str) -> bool {
        self.find(|node| node.fields.get(name)).is_some()
    }

    /// The names of the fields that the schema gives here.
    pub(crate) fn field_names(self) -> Vec<&'a str> {
        let mut names = Vec::new();
        self.find(|node| {
            names.extend(node.fields.keys().map(String::as_str));
            None::<()>
        });
        names
    }

    /// The place of a list's item.
    pub(crate) fn item(self, index: usize) -> Option<Self> {
        self.find(|node| node.tuple.get(index).copied().or(node.items))
            .map(|node| self.at(node))
    }

    /// Whether the schema names this JSON type here.
    pub(crate) fn admits(self, kind: &str) -> bool {
        self.find(|node| node.kinds.iter().find(|known| *known == kind))
            .is_some()
    }

    /// Whether the value here is read but never serialized.
    pub(super) fn is_write_only(self) -> bool {
        self.shape.nodes[self.node].write_only
    }

    /// The fields of the variant that this object is.
    pub(super) fn fields_of(self, given: &Map<String, Value>) -> Fields<'a> {
        Fields {
            place: self,
            nodes: Variants::of(self, given),
        }
    }

    /// Fills in defaults, reads null as "left out" where only that is valid, and writes `5.0` as the integer `5`.
    pub(super) fn normalise(self, value: &mut Value) {
        match value {
            Value::Number(number)
                if number.is_f64() && self.admits("integer") && !self.admits("number") =>
            {
                let whole = number
                    .as_f64()
                    .filter(|float| float.fract() == 0.0 && float.abs() < 2f64.powi(53));
                if let Some(whole) = whole {
                    *value = (whole as i64).into();
                }
            }
            Value::Array(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    self.item(index).inspect(|place| place.normalise(item));
                }
            }
            Value::Object(fields) => self.normalise_fields(fields),
            _ => {}
        }
    }

    fn normalise_fields(self, fields: &mut Map<String, Value>) {
        let applying = self.fields_of(fields);
        for (name, field) in applying
            .nodes
            .iter()
            .flat_map(|node| &node.fields)
            .filter(|(_, field)| !field.required)
        {
            if fields.get(name).is_some_and(Value::is_null) && !self.at(field.node).admits("null") {
                fields.remove(name);
            }
            if let Some(default) = field
                .default
                .as_ref()
                .filter(|default| !default.is_null() && !fields.contains_key(name))
            {
                fields.insert(name.clone(), default.clone());
            }
        }
        for (name, value) in fields {
            if let Some(place) = applying.get(name) {
                place.normalise(value);
            }
        }
    }
}

/// What a schema says of one object's fields.
pub(super) struct Fields<'a> {
    place: Place<'a>,
    nodes: Vec<&'a Node>,
}

impl<'a> Fields<'a> {
    /// The fields that it names.
    pub(super) fn named(&self) -> impl Iterator<Item = (&'a str, Place<'a>)> {
        let fields = self.nodes.iter().flat_map(|node| &node.fields);
        fields.map(|(name, field)| (name.as_str(), self.place.at(field.node)))
    }

    pub(super) fn names(&self, name: &str) -> bool {
        self.nodes.iter().any(|node| node.fields.contains_key(name))
    }

    /// The place of a field that it names, or allows among others.
    pub(super) fn get(&self, name: &str) -> Option<Place<'a>> {
        let named = self
            .nodes
            .iter()
            .find_map(|node| Some(node.fields.get(name)?.node));
        let node = named.or_else(|| self.nodes.iter().find_map(|node| node.other_fields))?;
        Some(self.place.at(node))
    }
}

/// Finds the nodes that describe an object. As with serde, the first variant that fits is the one that counts.
struct Variants<'a, 'b> {
    shape: &'a Shape,
    given: &'b Map<String, Value>,
    chosen: Vec<&'a Node>,
    /// Bounds the search in a schema whose references go round in circles.
    steps_left: usize,
}

impl<'a, 'b> Variants<'a, 'b> {
    fn of(Place { shape, node }: Place<'a>, given: &'b Map<String, Value>) -> Vec<&'a Node> {
        let mut variants = Self {
            shape,
            given,
            chosen: Vec::new(),
            steps_left: 4 * shape.nodes.len(),
        };
        variants.choose(&shape.nodes[node], 0);
        variants.chosen
    }

    /// Takes a node and a variant of each of its unions, and says whether each had one that fits.
    fn choose(&mut self, node: &'a Node, depth: usize) -> bool {
        self.chosen.push(node);
        node.unions.iter().all(|variants| {
            variants
                .iter()
                .any(|variant| self.attempt(*variant, depth + 1))
        })
    }

    fn attempt(&mut self, variant: usize, depth: usize) -> bool {
        let node = &self.shape.nodes[variant];
        let before = self.chosen.len();
        self.steps_left = self.steps_left.saturating_sub(1);
        let fits = self.steps_left > 0
            && depth < MAX_NESTING
            && node.fits(self.shape, self.given)
            && self.choose(node, depth);
        if !fits {
            self.chosen.truncate(before);
        }
        fits
    }
}

impl Node {
    /// Whether a value is of this node's type, and one of its choices if it has any.
    fn may_hold(&self, value: &Value) -> bool {
        let is_of = |kind: &String| match value {
            Value::Null => kind == "null",
            Value::Bool(_) => kind == "boolean",
            Value::Number(_) => kind == "number" || kind == "integer",
            Value::String(_) => kind == "string",
            Value::Array(_) => kind == "array",
            Value::Object(_) => kind == "object",
        };
        (self.kinds.is_empty() || self.kinds.iter().any(is_of))
            && self
                .choices
                .as_ref()
                .is_none_or(|choices| choices.contains(value))
    }

    /// Whether an object has this variant's required fields, tags and types.
    fn fits(&self, shape: &Shape, given: &Map<String, Value>) -> bool {
        let takes_objects = self.kinds.is_empty() || self.kinds.iter().any(|kind| kind == "object");
        takes_objects
            && self.fields.iter().all(|(name, field)| {
                match (given.get(name), &shape.nodes[field.node]) {
                    (None, _) => !field.required,
                    // In strict mode, this is how a model leaves a field out.
                    (Some(Value::Null), _) if !field.required => true,
                    (Some(value), node) => node.may_hold(value),
                }
            })
    }
}
