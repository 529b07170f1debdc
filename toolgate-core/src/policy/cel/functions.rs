//! The functions that toolgate adds to CEL.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use cel::common::ast::operators as op;
use cel::common::types::{CelList, CelNull, CelString};
use cel::common::value::{CowVal, Val};
use cel::{Context, DeclarationError, Env, ExecutionError, FunctionContext, RuntimeOptions};
use chrono::TimeDelta;

use super::numbers::Number;
use crate::policy::intent::{Intent, ToolHost};
use crate::policy::paths::Paths;
use crate::record::addresses::{domain, host};
use crate::record::fold_name;

/// How many times the loops of one condition may go round.
const MAX_ITERATIONS: u64 = 100_000;

/// Each helper's name, with the names of its arguments.
pub(super) const HELPERS: &[(&str, &[&str])] = &[
    ("under", &["path", "folder"]),
    ("host", &["url"]),
    ("domain", &["address"]),
    ("matches", &["text", "pattern"]),
    ("duration", &["text"]),
];
/// The helpers whose errors are fixed texts that tell the model how to write an argument.
pub(super) const ADVISING: &[&str] = &["under", "host", "domain"];
pub(super) const ARITHMETIC: &[&str] =
    &[op::ADD, op::SUBSTRACT, op::MULTIPLY, op::DIVIDE, op::MODULO];
pub(super) const OR_EMPTY: &str = "@or_empty";
/// Gives a name, or each in a list, the one spelling that people are compared by.
pub(super) const PERSON: &str = "@person";
/// It stands in for CEL's own `duration`, which reads `1h 30m` as one hour.
pub(super) const DURATION: &str = "@duration";

type Outcome<'c, 'v> = Result<CowVal<'c, 'v>, ExecutionError>;
type Function =
    Box<dyn for<'c, 'v> Fn(&mut FunctionContext<'c, 'v>) -> Outcome<'c, 'v> + Send + Sync>;

pub(super) static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    env.add_extension(cel::extensions::strings)
        .expect("the string functions do not clash with the standard ones");
    env.set_options(
        RuntimeOptions::default()
            .with_max_iterations(MAX_ITERATIONS)
            .with_interrupt_check_frequency(16),
    );
    Arc::new(env)
});

pub(super) static CONTEXT: LazyLock<Context<'static, 'static>> =
    LazyLock::new(|| context().expect("toolgate's functions do not clash with CEL's"));

fn context() -> Result<Context<'static, 'static>, DeclarationError> {
    let failed =
        |name: &'static str| move |problem: &str| ExecutionError::function_error(name, problem);
    let mut context = Context::with_env(ENV.clone());
    context.add_function("host", move |url: Arc<String>| {
        host(&url).map(cel::Value::from).map_err(failed("host"))
    })?;
    context.add_function("domain", move |address: Arc<String>| {
        domain(&address)
            .map(cel::Value::from)
            .map_err(failed("domain"))
    })?;
    context.add_function(DURATION, move |text: Arc<String>| {
        duration(&text)
            .map(cel::Value::Duration)
            .map_err(failed("duration"))
    })?;
    context.add_function(OR_EMPTY, Box::new(or_empty) as Function)?;
    context.add_function(PERSON, Box::new(person) as Function)?;
    for operator in ARITHMETIC {
        context.add_function(&format!("@{operator}"), Box::new(arithmetic) as Function)?;
    }
    Ok(context)
}

fn or_empty<'c, 'v>(call: &mut FunctionContext<'c, 'v>) -> Outcome<'c, 'v> {
    let value = call.args.pop().filter(|value| !is_null(value.as_ref()));
    Ok(value.unwrap_or_else(|| CowVal::owned(CelList::from(Vec::new()))))
}

fn person<'c, 'v>(call: &mut FunctionContext<'c, 'v>) -> Outcome<'c, 'v> {
    let spell = |value: &dyn Val| -> Option<Box<dyn Val>> {
        let name = value.downcast_ref::<CelString>()?.inner();
        Some(Box::new(CelString::from(fold_name(name))))
    };
    let value = call.args.pop();
    let value = value.ok_or_else(|| ExecutionError::invalid_argument_count(1, 0))?;
    let spelt = match value.as_ref().downcast_ref::<CelList>() {
        Some(names) => {
            let names = names.inner().iter().map(|name| spell(name.as_ref()));
            let names: Option<Vec<_>> = names.collect();
            names.map(|names| Box::new(CelList::from(names)) as Box<dyn Val>)
        }
        None => spell(value.as_ref()),
    };
    let mismatch = "it is compared with a name or a list of names";
    let spelt = spelt.ok_or_else(|| ExecutionError::function_error("approver.id", mismatch))?;
    Ok(CowVal::Owned(spelt))
}

fn is_null(value: &dyn Val) -> bool {
    value.downcast_ref::<CelNull>().is_some()
}

/// Our own arithmetic for numbers, and CEL's for texts, lists and times. A list that was left out adds nothing.
fn arithmetic<'c, 'v>(call: &mut FunctionContext<'c, 'v>) -> Outcome<'c, 'v> {
    let operator = &call.name[1..];
    let (Some(right), Some(left)) = (call.args.pop(), call.args.pop()) else {
        return Err(ExecutionError::invalid_argument_count(2, 0));
    };
    if let (Some(left), Some(right)) = (Number::of(left.as_ref()), Number::of(right.as_ref())) {
        return Ok(CowVal::Owned(left.apply(operator, right)?.into_val()));
    }
    let is_listed = |value: &dyn Val| is_null(value) || value.downcast_ref::<CelList>().is_some();
    if operator == op::ADD && is_listed(left.as_ref()) && is_listed(right.as_ref()) {
        match (is_null(left.as_ref()), is_null(right.as_ref())) {
            (true, _) => return Ok(right),
            (_, true) => return Ok(left),
            _ => {}
        }
    }
    let left = left.as_ref();
    let right = right.as_ref();
    let result = match operator {
        op::ADD => left.as_adder().map(|left| left.add(right)),
        op::SUBSTRACT => left.as_subtractor().map(|left| left.sub(right)),
        _ => None,
    };
    let mismatch = || {
        format!(
            "it does not take {} and {}",
            left.get_type().name(),
            right.get_type().name()
        )
    };
    let result = result.ok_or_else(|| ExecutionError::function_error(operator, mismatch()))??;
    Ok(CowVal::Owned(result.into_owned()))
}

pub(super) fn duration(text: &str) -> Result<TimeDelta, &'static str> {
    let (sign, text) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let span = humantime::parse_duration(text)
        .ok()
        .and_then(|span| TimeDelta::from_std(span).ok());
    span.map(|span| span * sign)
        .ok_or("that is not a span of time such as \"90m\", \"1h 30m\" or \"7d\"")
}

/// Whether the tool, given `path`, reaches `folder` or something in it.
pub(super) fn under(
    intent: &Intent,
    path: &str,
    folder: &str,
    paths: &Paths,
) -> Result<bool, &'static str> {
    if path.starts_with('~') || folder.starts_with('~') {
        return Err("`~` means one thing to a shell and another to a program; give the whole path");
    }
    if path.trim() != path || path.contains('\0') {
        return Err(
            "programs differ on white space around a path, and on a NUL in it; give the path without",
        );
    }
    if intent.host == ToolHost::Other && Path::new(path).is_relative() {
        return Err(
            "it is not known where this tool starts a relative path; give the whole path, from the root",
        );
    }
    if folder.is_empty() {
        return Err("the folder is empty");
    }
    let unreadable = |_| "a path must have 1 to 4096 bytes, and lead through at most 40 links";
    let folder = (paths.resolve)(&paths.folder.join(folder)).map_err(unreadable)?;
    let path = (paths.resolve)(Path::new(path)).map_err(unreadable)?;
    if intent.host == ToolHost::Other && path.depends_on_process {
        return Err(
            "a path through /proc means something else to each process; give the path of the file itself",
        );
    }

    // The folder may itself be a link, and the path may name that link.
    let is_inside = |place: &Path| place.starts_with(&folder.target) || place == folder.entry;
    match path.all().map(is_inside) {
        [true, true, true] => Ok(true),
        [false, false, false] => Ok(false),
        _ => Err("a link makes that path lead to two places; give the path of the file itself"),
    }
}
