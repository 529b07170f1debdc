//! What a condition sees of a call and its run. Each fact is converted only when it is read.

use std::collections::HashMap;
use std::sync::OnceLock;

use cel::ExecutionError;
use cel::common::traits::Indexer;
use cel::common::types::{
    CelBool, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString, CelTimestamp, DYN_TYPE, Type,
};
use cel::common::value::{CowVal, Val};
use cel::context::VariableResolver;
use chrono::{DateTime, Datelike as _, Timelike as _};
use chrono_tz::Tz;
use serde_json::Value;

use super::functions;
use super::numbers::Number;
use crate::policy::destinations::Destinations;
use crate::policy::intent::{Intent, Knowledge};
use crate::policy::paths::Paths;
use crate::policy::patterns;
use crate::policy::readers::{Groups, Readers};
use crate::policy::vouching::Voucher;
use crate::record::{Actor, Answer, Calls, Cost, History, Span, Takes};
use crate::tool::Place;

/// The hidden variable that answers questions about the run.
pub(super) const HISTORY: &str = "@history";
/// The one that answers questions which need the call or the policy, and no history.
pub(super) const CALL: &str = "@call";

pub(super) const FIELDS: &[&str] = &[
    "tool.name",
    "tool.side_effects",
    "tool.http",
    "agent",
    "agent.name",
    "approver.id",
    "approver.groups",
    "tenant",
    "call.destinations",
    "call.leaks",
    "call.repeats",
    "run.cost",
    "run.tainted",
    "session.cost",
    "session.tainted",
    "time.now",
    "time.unix",
    "time.date",
    "time.weekday",
    "time.hour",
    "time.minute",
];

/// The functions of `run` and `session`: name, number of arguments, and how to write it.
pub(super) const QUESTIONS: &[(&str, &[usize], &str)] = &[
    ("count", &[0, 1], "count(\"tool\")"),
    ("called", &[1], "called(\"tool\")"),
    (
        "succeeded",
        &[1, 3],
        "succeeded(\"tool\")` or `succeeded(\"tool\", \"argument\", value)",
    ),
    ("sum", &[2], "sum(\"tool\", \"argument\")"),
    ("net", &[2], "net(\"tool\", \"argument\")"),
    (
        "called_with",
        &[3],
        "called_with(\"tool\", \"argument\", value)",
    ),
    ("vouches", &[1], "vouches(value)"),
    ("saw", &[1], "saw(value)"),
];

const UNREADABLE: &str =
    "an earlier call's amount is not a plain number such as 1000.50, so there is no total";
const NEGATIVE: &str = "an earlier call had a negative amount, which would make room under a cap on `sum`; \
                        refuse such amounts with a rule, or write `net` if they are meant to offset others";

type Fact<'a> = Box<dyn Val + 'a>;

/// What is not known of a call that another program makes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Withheld {
    History,
    Arguments,
    OneArgument,
    Spec,
    Cost,
}

impl Withheld {
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::History => "the run's history, which only a runner or a session has",
            Self::Arguments => "arguments that the caller did not send",
            Self::OneArgument => "an argument that the caller did not send",
            Self::Spec => "the tool's spec, which the store lacks",
            Self::Cost => {
                "a price for each model that has taken a turn; give it to the runner with `.price(..)`"
            }
        }
    }
}

/// What all the conditions of one policy share.
pub(crate) struct Settings {
    pub(crate) paths: Paths,
    pub(crate) time_zone: Tz,
    /// The patterns that the conditions spell out, compiled.
    pub(crate) patterns: HashMap<String, regex::Regex>,
    pub(crate) groups: Groups,
}

pub(crate) struct Facts<'a> {
    intent: &'a Intent,
    history: &'a History,
    settings: &'a Settings,
    destinations: OnceLock<Destinations>,
    outsiders: OnceLock<Vec<String>>,
    /// For each value that is a destination of the call, whether it is vouched for wherever it stands.
    vouched_destinations: OnceLock<HashMap<String, bool>>,
    approver: Option<&'a Answer>,
    strict_rule: Option<&'a str>,
}

/// It shows nothing, since CEL quotes values in its errors.
impl std::fmt::Debug for Facts<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Facts")
    }
}

impl<'a> Facts<'a> {
    pub(crate) fn new(intent: &'a Intent, history: &'a History, settings: &'a Settings) -> Self {
        Self {
            intent,
            history,
            settings,
            destinations: OnceLock::new(),
            outsiders: OnceLock::new(),
            vouched_destinations: OnceLock::new(),
            approver: None,
            strict_rule: None,
        }
    }

    /// The same, for a rule that says who must approve. Nobody else's vouching counts for it.
    pub(crate) fn for_strict_rule(&self, rule: &'a str) -> Self {
        Self {
            strict_rule: Some(rule),
            ..Self::new(self.intent, self.history, self.settings)
        }
    }

    /// Who would read the call and may not. There is nobody until the model has seen private output.
    pub(crate) fn outsiders(&self) -> &[String] {
        if !self.history.audience().is_limited() {
            return &[];
        }
        let readers = Readers {
            intent: self.intent,
            history: self.history,
            groups: &self.settings.groups,
        };
        self.outsiders
            .get_or_init(|| readers.outsiders(self.destinations()))
    }

    fn voucher(&self) -> Voucher<'a> {
        Voucher {
            intent: self.intent,
            history: self.history,
            strict_rule: self.strict_rule,
        }
    }

    /// A value that is one of the call's destinations is judged by that one's marks.
    fn vouches(&self, value: &str) -> bool {
        let voucher = self.voucher();
        let is_vouched_plainly = voucher.vouches_value(value, Takes::default());
        if is_vouched_plainly && self.intent.tool().kinds.is_empty() {
            return true;
        }
        let destinations = self.vouched_destinations.get_or_init(|| {
            let mut values = HashMap::new();
            for destination in self.destinations().iter() {
                *values.entry(destination.value.clone()).or_insert(true) &=
                    voucher.vouches(destination);
            }
            values
        });
        destinations
            .get(value)
            .copied()
            .unwrap_or(is_vouched_plainly)
    }

    /// The same, for a condition about whoever gave this answer.
    pub(crate) fn with_approver(self, answer: &'a Answer) -> Self {
        Self {
            approver: Some(answer),
            ..self
        }
    }

    /// The time of the call, in the policy's zone.
    fn time(&self) -> DateTime<Tz> {
        let utc = DateTime::from_timestamp_millis(self.intent.at.millis()).unwrap_or_default();
        utc.with_timezone(&self.settings.time_zone)
    }

    fn destinations(&self) -> &Destinations {
        self.destinations
            .get_or_init(|| Destinations::of(&self.intent.tool, self.intent.args()))
    }

    /// What a condition that reads this name needs, if that is not known of the call.
    pub(super) fn withheld(&self, name: &str) -> Option<Withheld> {
        let is_left_out = |name: &str| self.intent.args().get(name).is_none();
        match (self.intent.knowledge, name) {
            (Knowledge::Full, "run.cost" | "session.cost") if self.cost(name).is_none() => {
                Some(Withheld::Cost)
            }
            (Knowledge::Full, _) => None,
            (
                _,
                HISTORY | "run.tainted" | "session.tainted" | "run.cost" | "session.cost"
                | "call.leaks" | "call.repeats",
            ) => Some(Withheld::History),
            (Knowledge::NameOnly, _) if name.starts_with("args") || name == "call.destinations" => {
                Some(Withheld::Arguments)
            }
            (Knowledge::LooseArguments, "call.destinations") => Some(Withheld::Spec),
            (Knowledge::LooseArguments, _)
                if name.strip_prefix("args.").is_some_and(is_left_out) =>
            {
                Some(Withheld::OneArgument)
            }
            _ => None,
        }
    }

    fn cost(&self, name: &str) -> Option<Cost> {
        let span = if name == "run.cost" {
            Span::Run
        } else {
            Span::Session
        };
        self.history.cost(span)
    }

    fn fact(&self, name: &str) -> Option<Fact<'_>> {
        let intent = self.intent;
        let parameters = intent.tool.schema().root();
        // CEL first tries `args.a.b` as one name. It must not pass for an argument that was left out.
        if let Some(name) = name
            .strip_prefix("args.")
            .filter(|name| !name.contains('.'))
        {
            return Some(convert(
                intent.args().get(name).unwrap_or(&Value::Null),
                parameters.field(name),
            ));
        }
        Some(match name {
            "args" => convert(intent.args(), Some(parameters)),
            "actor" => {
                let custom = intent
                    .actor()
                    .into_iter()
                    .flat_map(|actor| actor.fields.keys().map(String::as_str));
                map(["id", "role"]
                    .into_iter()
                    .chain(custom)
                    .filter_map(|name| Some((name, actor_field(intent.actor(), name)?))))
            }
            "agent" | "agent.name" => text(intent.agent()),
            "approver.id" => text(&self.approver?.by),
            "approver.groups" => list(self.approver?.groups.iter().map(|group| text(group))),
            "tenant" => text(intent.tenant().unwrap_or_default()),
            "tool.name" => text(&intent.tool.name),
            "tool.side_effects" => list(intent.tool().side_effects.iter().map(|label| text(label))),
            "tool.http" => flag(intent.tool().http),
            "call.destinations" => list(self.destinations().all().into_iter().map(text)),
            "call.leaks" => flag(!self.outsiders().is_empty()),
            "call.repeats" => {
                let tool = intent.tool();
                flag(
                    self.history
                        .repeats(&tool.name, intent.args(), &tool.destinations),
                )
            }
            "run.tainted" | "session.tainted" => flag(self.history.tainted()),
            "run.cost" | "session.cost" => Number::amount(self.cost(name)?.0).into_val(),
            "time.now" => Box::new(CelTimestamp::from(self.time().fixed_offset())),
            "time.unix" => int(self.time().timestamp()),
            "time.date" => Box::new(CelString::from(self.time().date_naive().to_string())),
            "time.weekday" => int(self.time().weekday().number_from_monday().into()),
            "time.hour" => int(self.time().hour().into()),
            "time.minute" => int(self.time().minute().into()),
            _ => actor_field(intent.actor(), name.strip_prefix("actor.")?)?,
        })
    }

    /// `None` if the question was given the wrong kind of value.
    fn answer(
        &self,
        question: &[Box<dyn Val + '_>],
    ) -> Option<Result<Fact<'static>, ExecutionError>> {
        let word = |index: usize| Some(question.get(index)?.downcast_ref::<CelString>()?.inner());
        let name = word(1)?;
        let failed = |problem: &str| ExecutionError::function_error(name, problem);
        let history = self.history;
        let span = if word(0)? == "session" {
            Span::Session
        } else {
            Span::Run
        };
        let calls = if name == "succeeded" {
            Calls::Succeeded
        } else {
            Calls::Allowed
        };
        Some(Ok(match name {
            "under" => {
                return Some(
                    functions::under(self.intent, word(2)?, word(3)?, &self.settings.paths)
                        .map(flag)
                        .map_err(failed),
                );
            }
            "matches" => {
                return Some(
                    self.matches(word(2)?, word(3)?)
                        .map(flag)
                        .map_err(|problem| failed(&problem)),
                );
            }
            "count" => int(history.calls(
                calls,
                span,
                if question.len() == 2 { "*" } else { word(2)? },
            )),
            "called" | "succeeded" if question.len() == 3 => {
                flag(history.calls(calls, span, word(2)?) > 0)
            }
            "sum" | "net" => match history.total(span, word(2)?, word(3)?) {
                total if total.unreadable > 0 => return Some(Err(failed(UNREADABLE))),
                total if name == "sum" && total.negatives > 0 => {
                    return Some(Err(failed(NEGATIVE)));
                }
                total => Number::amount(total.net).into_val(),
            },
            "called_with" | "succeeded" => {
                let tool = word(2)?;
                let argument = word(3)?;
                let was_given =
                    |value: &str| history.called_with(calls, span, tool, argument, value);
                flag(all_values(question.get(4)?.as_ref(), was_given)?)
            }
            "vouches" => flag(all_values(question.get(2)?.as_ref(), |value| {
                self.vouches(value)
            })?),
            "saw" => flag(all_values(question.get(2)?.as_ref(), |value| {
                history.saw(value)
            })?),
            _ => flag(self.voucher().vouches_all(self.destinations())),
        }))
    }

    fn matches(&self, text: &str, pattern: &str) -> Result<bool, String> {
        match self.settings.patterns.get(pattern) {
            Some(regex) => Ok(regex.is_match(text)),
            None => Ok(patterns::compile(pattern)?.is_match(text)),
        }
    }
}

/// Whether there is a value, and each passes. `None` for a kind of value that has no plain spelling.
fn all_values(value: &dyn Val, passes: impl Fn(&str) -> bool) -> Option<bool> {
    let mut unread = vec![value];
    let mut count = 0;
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
        "role" => Some(text(
            actor
                .and_then(|actor| actor.role.as_deref())
                .unwrap_or_default(),
        )),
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
            let is_double = place.is_some_and(|place| place.admits("number"));
            let number = match number.as_i128() {
                Some(whole) if is_double => Number::amount(whole.into()),
                Some(whole) => Number::Whole(whole),
                None => Number::double(number.as_f64().unwrap_or(f64::NAN)),
            };
            number.into_val()
        }
        Value::Array(items) => list(
            items
                .iter()
                .enumerate()
                .map(|(index, item)| convert(item, place.and_then(|place| place.item(index)))),
        ),
        Value::Object(fields) => {
            let left_out = place
                .into_iter()
                .flat_map(Place::field_names)
                .map(|name| (name, Box::new(CelNull) as Fact<'a>));
            let given = fields.iter().map(|(name, field)| {
                (
                    name.as_str(),
                    convert(field, place.and_then(|place| place.field(name))),
                )
            });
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
    Box::new(CelMap::from(
        entries
            .map(|(name, value)| (CelMapKey::from(name), value))
            .collect::<HashMap<_, _>>(),
    ))
}

impl VariableResolver for Facts<'_> {
    fn resolve<'b>(&'b self, name: &str) -> Option<CowVal<'b, 'b>> {
        if self.withheld(name).is_some() {
            return None;
        }
        if name == HISTORY || name == CALL {
            Some(CowVal::Borrowed(self))
        } else {
            self.fact(name).map(CowVal::Owned)
        }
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
        Box::new(Self {
            approver: self.approver,
            strict_rule: self.strict_rule,
            ..Self::new(self.intent, self.history, self.settings)
        })
    }
}

impl Indexer for Facts<'_> {
    fn get<'b, 'v>(&'b self, question: &dyn Val) -> Result<CowVal<'b, 'v>, ExecutionError>
    where
        Self: 'v,
    {
        let answer = question
            .downcast_ref::<CelList>()
            .and_then(|question| self.answer(question.inner()));
        let mismatch = "it takes names, paths and patterns as text, and values as text, numbers or lists of those";
        answer
            .unwrap_or_else(|| Err(ExecutionError::function_error("a function", mismatch)))
            .map(CowVal::Owned)
    }

    fn steal<'v>(self: Box<Self>, question: &dyn Val) -> Result<Box<dyn Val + 'v>, ExecutionError>
    where
        Self: 'v,
    {
        self.get(question).map(CowVal::into_owned)
    }
}
