//! Puts streamed calls together. Servers leave out, repeat and make up indexes, ids and names.
//!
//! Where pieces could be one call or two, they are one. Two calls taken for one are refused as invalid JSON, but one
//! call taken for two would run with less than the model wrote.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::reply::take_function;
use crate::model::arguments;
use crate::model::calls::{MAX_CALLS, too_many_calls};
use crate::model::error::ModelError;

#[derive(Default)]
pub(super) struct StreamedCalls {
    calls: Vec<Call>,
    /// The name in the last piece, if that had neither an id nor arguments.
    announced: Option<String>,
}

struct Piece {
    index: Option<u64>,
    id: Option<String>,
    name: Option<String>,
    arguments: String,
    /// Other fields, such as a thought signature.
    rest: Map<String, Value>,
}

#[derive(Default)]
struct Call {
    index: Option<u64>,
    id: Option<String>,
    /// Every id that its pieces had.
    ids: HashSet<String>,
    name: String,
    arguments: String,
    /// The arguments, if a piece that starts with all that came before it replaces that.
    latest_copy: String,
    rest: Map<String, Value>,
}

impl Piece {
    fn read(piece: Value) -> Result<Self, ModelError> {
        let Value::Object(mut rest) = piece else {
            return Err(ModelError::malformed("a tool call is not an object"));
        };
        let text = |value: Option<Value>| {
            value?
                .as_str()
                .filter(|text| !text.is_empty())
                .map(str::to_owned)
        };
        let mut function = take_function(&mut rest);
        let index = rest.remove("index").and_then(|index| index.as_u64());
        let id = text(rest.remove("id"));
        rest.retain(|_, value| !value.is_null() && value != "");
        Ok(Self {
            index,
            id,
            name: text(function.remove("name")),
            arguments: arguments::take_from(&mut function),
            rest,
        })
    }
}

impl StreamedCalls {
    pub(super) fn add(&mut self, piece: Value) -> Result<(), ModelError> {
        let piece = Piece::read(piece)?;
        let announced = self.announced.take().filter(|_| piece.name.is_none());
        let name = piece.name.as_deref().or(announced.as_deref());
        let at = match self
            .find(&piece)
            .filter(|at| !self.calls[*at].ends_before(&piece, name))
        {
            Some(at) => at,
            None if self.calls.len() == MAX_CALLS => return Err(too_many_calls()),
            None => {
                self.calls.push(Call {
                    index: piece.index,
                    name: name.unwrap_or_default().into(),
                    ..Call::default()
                });
                self.calls.len() - 1
            }
        };
        if piece.id.is_none() && piece.arguments.is_empty() {
            self.announced.clone_from(&piece.name);
        }
        self.calls[at].extend(piece);
        Ok(())
    }

    /// The call that a piece would belong to.
    fn find(&self, piece: &Piece) -> Option<usize> {
        let has_index = |call: &Call| piece.index.is_none() || call.index == piece.index;
        let has_id = |call: &Call| piece.id.as_ref().is_some_and(|id| call.ids.contains(id));
        let last = |fits: &dyn Fn(&Call) -> bool| self.calls.iter().rposition(fits);
        last(&|call| has_index(call) && has_id(call))
            .or_else(|| last(&has_index))
            .or_else(|| last(&|call| piece.name.is_none() && has_id(call)))
    }

    /// The calls as a plain reply would have them.
    pub(super) fn finish(self) -> Value {
        let mut calls: Vec<Call> = Vec::new();
        for call in self.calls {
            let has_arguments = |call: &Call| !arguments::says_nothing(&call.arguments);
            match calls.split_last_mut() {
                // No name came for it, so its pieces were the last call's, unless an earlier one lacks some too.
                Some((last, earlier))
                    if call.name.is_empty() && earlier.iter().all(has_arguments) =>
                {
                    last.add_arguments(&call.arguments);
                }
                _ => calls.push(call),
            }
        }
        // A name that comes once more with a new id and no arguments is no call of its own.
        let is_echo = |at: usize, call: &Call| {
            let is_twin = |(other_at, other): (usize, &Call)| {
                other.index == call.index
                    && other.name == call.name
                    && (other_at < at || !other.arguments.is_empty())
            };
            call.arguments.is_empty() && calls.iter().enumerate().any(is_twin)
        };
        calls
            .iter()
            .enumerate()
            .filter(|(at, call)| !is_echo(*at, call))
            .map(|(_, call)| call.to_value())
            .collect()
    }
}

impl Call {
    /// Whether this piece opens another call. Only one with a name can.
    fn ends_before(&self, piece: &Piece, name: Option<&str>) -> bool {
        let Some(name) = name.filter(|_| !self.name.is_empty()) else {
            return false;
        };
        let more = piece.arguments.as_str();
        let opens_object = more.trim_start().starts_with('{');
        let has_new_id =
            self.id.is_some() && piece.id.as_ref().is_some_and(|id| !self.ids.contains(id));
        if !is_whole(&self.arguments) {
            let goes_on = !more.is_empty()
                && (!opens_object
                    || arguments::is_start_of_json(&[&self.arguments, more].concat()));
            return has_new_id && piece.name.is_some() && (name != self.name || !goes_on);
        }
        if name != self.name || has_new_id {
            return true;
        }
        if arguments::is_placeholder(&self.arguments) || arguments::is_placeholder(more) {
            return false;
        }
        match piece.id {
            Some(_) => {
                is_whole(more) && !is_part(&self.arguments, more) && !is_part(more, &self.arguments)
            }
            None => opens_object,
        }
    }

    fn extend(&mut self, piece: Piece) {
        // A name comes whole, again with each piece, or in pieces.
        if let Some(name) = piece.name.filter(|name| *name != self.name) {
            self.name.push_str(&name);
        }
        if let Some(id) = piece.id {
            self.id.get_or_insert_with(|| id.clone());
            self.ids.insert(id);
        }
        self.add_arguments(&piece.arguments);
        self.rest.extend(piece.rest);
    }

    fn add_arguments(&mut self, more: &str) {
        self.arguments.push_str(more);
        if more.starts_with(&self.latest_copy) {
            self.latest_copy.clear();
        }
        self.latest_copy.push_str(more);
    }

    fn to_value(&self) -> Value {
        // Some servers send all the arguments so far in each piece. That is only believed if they cannot be joined.
        let is_copied = self.latest_copy.len() < self.arguments.len()
            && !arguments::is_start_of_json(&self.arguments)
            && is_whole(&self.latest_copy);
        let arguments = if is_copied {
            &self.latest_copy
        } else {
            &self.arguments
        };
        let mut call = self.rest.clone();
        call.insert("id".into(), json!(self.id));
        call.insert(
            "function".into(),
            json!({"name": self.name, "arguments": arguments}),
        );
        call.into()
    }
}

fn is_whole(arguments: &str) -> bool {
    arguments.trim_end().ends_with('}') && arguments::is_object(arguments)
}

/// Whether one object has only fields that the other has too.
fn is_part(part: &str, whole: &str) -> bool {
    let fields = |text| serde_json::from_str::<Map<String, Value>>(text).unwrap_or_default();
    let whole = fields(whole);
    fields(part)
        .iter()
        .all(|(name, value)| whole.get(name) == Some(value))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn one_call_stays_one_and_whole_whatever_ids_and_names_its_pieces_carry(
            cuts in prop::collection::btree_set(0..30usize, 0..6),
            labels in prop::collection::vec((prop::option::of(0..3u8), any::<bool>()), 8),
            index in prop::option::of(0..2u8),
        ) {
            let written = r#"{"only":{"in":{}},"or":["{}"]}"#;
            let edges: Vec<_> = [0].into_iter().chain(cuts).chain([written.len(), written.len()]).collect();
            let mut calls = StreamedCalls::default();
            for (at, (edges, (id, is_named))) in edges.windows(2).zip(labels).enumerate() {
                let function = json!({"name": (is_named || at == 0).then_some("delete"), "arguments": written[edges[0]..edges[1]]});
                calls.add(json!({"index": index, "id": id.map(|id| format!("id{id}")), "function": function})).unwrap();
            }
            let functions: Vec<_> = calls.finish().as_array().unwrap().iter().map(|call| call["function"].clone()).collect();
            prop_assert_eq!(functions, [json!({"name": "delete", "arguments": written})]);
        }
    }
}
