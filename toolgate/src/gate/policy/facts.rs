//! What a condition sees of a call and its run. Each fact is converted only when it is read.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::OnceLock;

use cel::ExecutionError;
use cel::common::traits::Indexer;
use cel::common::types::{
    CelBool, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString, CelUInt, DYN_TYPE, Type,
};
use cel::common::value::{CowVal, Val};
use cel::context::VariableResolver;
use serde_json::Value;

use super::Destinations;
use crate::gate::{Intent, Knowledge};
use crate::record::{Actor, History, Span};
use crate::tool::Place;

/// The hidden variable that answers questions about the run.
pub(super) const HISTORY: &str = "@history";

pub(super) const FIELDS: &[&str] = &[
    "tool.name",
    "tool.side_effects",
    "tool.http",
    "agent",
    "agent.name",
    "call.destinations",
    "run.tainted",
    "session.tainted",
    "time.unix",
    "time.date",
    "time.weekday",
    "time.hour",
    "time.minute",
];

/// The functions of `run` and `session`: name, number of arguments, and how to write it.
pub(super) const QUESTIONS: &[(&str, RangeInclusive<usize>, &str)] = &[
    ("count", 0..=1, "count(\"tool\")"),
    ("called", 1..=1, "called(\"tool\")"),
    ("sum", 2..=2, "sum(\"tool\", \"argument\")"),
    ("net", 2..=2, "net(\"tool\", \"argument\")"),
    ("called_with", 3..=3, "called_with(\"tool\", \"argument\", value)"),
    ("vouches", 1..=1, "vouches(value)"),
];

const NEGATIVE: &str = "an earlier call had a negative amount, which would make room under a cap on `sum`; \
                        refuse such amounts with a rule, or write `net` if they are meant to offset others";

type Fact<'a> = Box<dyn Val + 'a>;

#[derive(Debug)]
pub(super) struct Facts<'a> {
    intent: &'a Intent,
    history: &'a History,
    destinations: OnceLock<Destinations>,
}

impl<'a> Facts<'a> {
    pub(super) fn new(intent: &'a Intent, history: &'a History) -> Self {
        Self { intent, history, destinations: OnceLock::new() }
    }

    fn destinations(&self) -> &Destinations {
        self.destinations.get_or_init(|| Destinations::of(&self.intent.tool, self.intent.args()))
    }

    /// What a condition that reads this name needs, if that is not known of the call.
    pub(super) fn withheld(&self, name: &str) -> Option<&'static str> {
        let is_left_out = |name: &str| self.intent.args().get(name).is_none();
        match (self.intent.knowledge, name) {
            (Knowledge::Full, _) => None,
            (_, HISTORY | "run.tainted" | "session.tainted") => Some("the run's history, which only its runner has"),
            (Knowledge::NameOnly, _) if name.starts_with("args") || name == "call.destinations" => {
                Some("arguments that the caller did not send")
            }
            (Knowledge::LooseArguments, "call.destinations") => Some("the tool's spec, which the store lacks"),
            (Knowledge::LooseArguments, _) if name.strip_prefix("args.").is_some_and(is_left_out) => {
                Some("an argument that the caller did not send")
            }
            _ => None,
        }
    }

    fn fact(&self, name: &str) -> Option<Fact<'_>> {
        let (intent, seconds) = (self.intent, self.intent.at.millis() / 1000);
        let parameters = intent.tool.schema().root();
        // CEL first tries `args.a.b` as one name. It must not pass for an argument that was left out.
        if let Some(name) = name.strip_prefix("args.").filter(|name| !name.contains('.')) {
            return Some(convert(intent.args().get(name).unwrap_or(&Value::Null), parameters.field(name)));
        }
        Some(match name {
            "args" => convert(intent.args(), Some(parameters)),
            "actor" => {
                let custom = intent.actor().into_iter().flat_map(|actor| actor.fields.keys().map(String::as_str));
                map(["id", "role"]
                    .into_iter()
                    .chain(custom)
                    .filter_map(|name| Some((name, actor_field(intent.actor(), name)?))))
            }
            "agent" | "agent.name" => text(intent.agent()),
            "tool.name" => text(&intent.tool.name),
            "tool.side_effects" => list(intent.tool().side_effects.iter().map(|label| text(label))),
            "tool.http" => flag(intent.tool().http),
            "call.destinations" => list(self.destinations().all().iter().map(|value| text(value))),
            "run.tainted" | "session.tainted" => flag(self.history.tainted()),
            "time.unix" => int(seconds),
            "time.date" => Box::new(CelString::from(intent.at.to_string()[..10].to_owned())),
            // The epoch was a Thursday, and Monday is 1.
            "time.weekday" => int((seconds / 86_400 + 3) % 7 + 1),
            "time.hour" => int(seconds / 3600 % 24),
            "time.minute" => int(seconds / 60 % 60),
            _ => actor_field(intent.actor(), name.strip_prefix("actor.")?)?,
        })
    }

    /// `None` if the question was given the wrong kind of value.
    fn answer(&self, question: &[Box<dyn Val + '_>]) -> Option<Result<Fact<'static>, &'static str>> {
        let word = |index: usize| Some(question.get(index)?.downcast_ref::<CelString>()?.inner());
        let (history, span) = (self.history, if word(0)? == "session" { Span::Session } else { Span::Run });
        let nouns = &self.intent.tool.nouns;
        Some(Ok(match word(1)? {
            "count" => int(history.calls(span, if question.len() == 2 { "*" } else { word(2)? })),
            "called" => flag(history.calls(span, word(2)?) > 0),
            kind @ ("sum" | "net") => match history.total(span, word(2)?, word(3)?) {
                total if kind == "sum" && total.negatives > 0 => return Some(Err(NEGATIVE)),
                total => Box::new(CelDouble::from(total.net)),
            },
            "called_with" => {
                let (tool, argument) = (word(2)?, word(3)?);
                flag(all_values(question.get(4)?.as_ref(), |value| history.called_with(span, tool, argument, value))?)
            }
            "vouches" => flag(all_values(question.get(2)?.as_ref(), |value| history.vouches(value, nouns))?),
            _ => flag(self.destinations().are_vouched(history, nouns)),
        }))
    }
}

/// Whether there is a value, and each passes. `None` for a kind of value that has no plain spelling.
fn all_values(value: &dyn Val, passes: impl Fn(&str) -> bool) -> Option<bool> {
    let (mut unread, mut count) = (vec![value], 0);
    while let Some(value) = unread.pop() {
        if let Some(items) = value.downcast_ref::<CelList>() {
            unread.extend(items.inner().iter().map(Box::as_ref));
            continue;
        }
        let spelling = match cel::Value::try_from(value).ok()? {
            cel::Value::Null => continue,
            cel::Value::String(text) => text.to_string(),
            cel::Value::Int(number) => number.to_string(),
            cel::Value::UInt(number) => number.to_string(),
            cel::Value::Float(number) => number.to_string(),
            cel::Value::Bool(flag) => flag.to_string(),
            _ => return None,
        };
        if !passes(&spelling) {
            return Some(false);
        }
        count += 1;
    }
    Some(count > 0)
}

/// A field of the application's that the actor lacks is an error, since any stand-in could widen some rule.
fn actor_field<'a>(actor: Option<&'a Actor>, name: &str) -> Option<Fact<'a>> {
    match name {
        "id" => Some(text(actor.map_or("", |actor| &actor.id))),
        "role" => Some(text(actor.and_then(|actor| actor.role.as_deref()).unwrap_or_default())),
        _ => Some(convert(actor?.fields.get(name)?, None)),
    }
}

/// Numbers take their type from the schema, so that a rule does not depend on how the model spelt one.
fn convert<'a>(value: &'a Value, place: Option<Place<'a>>) -> Fact<'a> {
    match value {
        Value::Null => Box::new(CelNull),
        Value::Bool(value) => flag(*value),
        Value::String(value) => text(value),
        Value::Number(number) => {
            match (place.is_some_and(|place| place.admits("number")), number.as_i64(), number.as_u64()) {
                (false, Some(whole), _) => int(whole),
                (false, _, Some(large)) => Box::new(CelUInt::from(large)),
                _ => Box::new(CelDouble::from(number.as_f64().unwrap_or(f64::NAN))),
            }
        }
        Value::Array(items) => {
            list(items.iter().enumerate().map(|(index, item)| convert(item, place.and_then(|place| place.item(index)))))
        }
        Value::Object(fields) => {
            let left_out =
                place.into_iter().flat_map(Place::field_names).map(|name| (name, Box::new(CelNull) as Fact<'a>));
            let given = fields
                .iter()
                .map(|(name, field)| (name.as_str(), convert(field, place.and_then(|place| place.field(name)))));
            map(left_out.chain(given))
        }
    }
}

fn text(text: &str) -> Fact<'_> {
    Box::new(CelString::from(text))
}

fn flag<'a>(flag: bool) -> Fact<'a> {
    Box::new(CelBool::from(flag))
}

fn int<'a>(number: i64) -> Fact<'a> {
    Box::new(CelInt::from(number))
}

fn list<'a>(items: impl Iterator<Item = Fact<'a>>) -> Fact<'a> {
    Box::new(CelList::from(items.collect::<Vec<_>>()))
}

fn map<'a>(entries: impl Iterator<Item = (&'a str, Fact<'a>)>) -> Fact<'a> {
    Box::new(CelMap::from(entries.map(|(name, value)| (CelMapKey::from(name), value)).collect::<HashMap<_, _>>()))
}

impl VariableResolver for Facts<'_> {
    fn resolve<'b>(&'b self, name: &str) -> Option<CowVal<'b, 'b>> {
        if self.withheld(name).is_some() {
            return None;
        }
        if name == HISTORY { Some(CowVal::Borrowed(self)) } else { self.fact(name).map(CowVal::Owned) }
    }
}

impl Val for Facts<'_> {
    fn get_type(&self) -> &Type {
        Self::cel_type()
    }

    fn cel_type() -> &'static Type {
        static TYPE: Type = DYN_TYPE;
        &TYPE
    }

    fn as_indexer<'b, 'v>(&'b self) -> Option<&'b (dyn Indexer + 'v)>
    where
        Self: 'v,
    {
        Some(self)
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v>
    where
        Self: 'v,
    {
        Box::new(Self::new(self.intent, self.history))
    }
}

impl Indexer for Facts<'_> {
    fn get<'b, 'v>(&'b self, question: &dyn Val) -> Result<CowVal<'b, 'v>, ExecutionError>
    where
        Self: 'v,
    {
        let answer = question.downcast_ref::<CelList>().and_then(|question| self.answer(question.inner()));
        let answer = answer.unwrap_or(Err("it takes names as text, and values as text, numbers or lists of those"));
        answer.map(CowVal::Owned).map_err(|problem| ExecutionError::function_error("run", problem))
    }

    fn steal<'v>(self: Box<Self>, question: &dyn Val) -> Result<Box<dyn Val + 'v>, ExecutionError>
    where
        Self: 'v,
    {
        self.get(question).map(CowVal::into_owned)
    }
}
