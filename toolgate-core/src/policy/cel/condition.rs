//! Compiles and evaluates one condition.

use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use cel::common::ast::IdedExpr;
use cel::{Deadline, ExecutionError, Value};
use rust_decimal::Decimal;
use toml::Spanned;

use super::facts::{Facts, Withheld};
use super::functions::{ADVISING, CONTEXT, ENV};
use super::rewrite::{MAX_DEPTH, Mentions, Subject, rewrite};
use crate::policy::argument_paths::lacks;
use crate::policy::error::{PolicyError, Source};
use crate::record::{amount_of_float, fold_name, parse_amount};
use crate::tool::Definition;

const MAX_BYTES: usize = 4096;
/// With the cap on iterations, the work budget of a condition that loops.
const MAX_TIME: Duration = Duration::from_millis(500);
pub(crate) struct Condition {
    pub(crate) text: String,
    pub(crate) span: Range<usize>,
    expression: IdedExpr,
    pub(crate) mentions: Mentions,
}

/// Why a condition gave no answer.
pub(crate) struct Unjudged {
    pub(crate) problem: String,
    /// How the model should write the call instead.
    pub(crate) advice: Option<String>,
    /// It reads the run's history, which is not known of this call.
    pub(crate) lacks_history: bool,
}

impl From<String> for Unjudged {
    fn from(problem: String) -> Self {
        Self {
            problem,
            advice: None,
            lacks_history: false,
        }
    }
}

impl Condition {
    pub(crate) fn compile(
        source: &Source,
        written: Spanned<String>,
        subject: Subject,
    ) -> Result<Self, PolicyError> {
        let span = written.span();
        let text = written.into_inner();
        if text.len() > MAX_BYTES {
            return Err(source.error(
                span.start,
                format_args!("a condition has at most {MAX_BYTES} bytes; split it over rules"),
            ));
        }
        let mut expression = ENV
            .parser()
            .max_recursion_depth(MAX_DEPTH as u16 / 2)
            .parse(&text)
            .map_err(|errors| {
                let problem = errors.errors.first().map_or("", |error| error.msg.as_str());
                if problem.contains("Recursion limit") {
                    let problem = format!(
                        "the condition is nested deeper than {} levels; split it over rules",
                        MAX_DEPTH / 2
                    );
                    return source.error(span.start, problem);
                }
                source.error(
                    span.start,
                    format_args!("the condition is not valid CEL: {problem}"),
                )
            })?;
        let mentions = rewrite(&mut expression, subject)
            .map_err(|(word, problem)| source.error_at_word(&span, &word, problem))?;
        Ok(Self {
            text,
            span,
            expression,
            mentions,
        })
    }

    pub(crate) fn is_guarded(&self, path: &[String]) -> bool {
        self.mentions.reads_tool
            || self
                .mentions
                .tested
                .iter()
                .any(|tested| path.starts_with(tested))
    }

    pub(crate) fn missing_argument(&self, tool: &Definition) -> Option<String> {
        self.mentions
            .arguments
            .iter()
            .filter(|path| !self.is_guarded(path))
            .find_map(|path| lacks(tool, path))
    }

    pub(crate) fn holds(&self, facts: &Facts<'_>) -> Result<bool, Unjudged> {
        match self.evaluate(facts)? {
            Value::Bool(holds) => Ok(holds),
            other => Err(format!(
                "`{}` gave a {}, not true or false",
                self.text,
                other.type_of()
            )
            .into()),
        }
    }

    pub(crate) fn amount(&self, facts: &Facts<'_>) -> Result<Decimal, Unjudged> {
        let amount = match self.evaluate(facts)? {
            Value::Int(amount) => Some(amount.into()),
            Value::UInt(amount) => Some(amount.into()),
            Value::Float(amount) => amount_of_float(amount),
            Value::String(amount) => parse_amount(&amount),
            _ => None,
        };
        // A negative amount would make room under the limit.
        let amount = amount.filter(|amount| *amount >= Decimal::ZERO);
        amount
            .ok_or_else(|| format!("`{}` did not give a number of zero or more", self.text).into())
    }

    /// What a limit keeps its total by. `C-7`, `c-7 ` and the like share one, so that no spelling starts afresh.
    pub(crate) fn key(&self, facts: &Facts<'_>) -> Result<String, Unjudged> {
        match self.evaluate(facts)? {
            Value::String(text) => Ok(fold_name(&text)),
            Value::Int(number) => Ok(number.to_string()),
            Value::UInt(number) => Ok(number.to_string()),
            Value::Float(number) => Ok(number.to_string()),
            other => {
                let kind = other.type_of();
                Err(format!("`{}` gave a {kind}, not a text or a number", self.text).into())
            }
        }
    }

    /// Whether it reads this argument of a call of `tool`.
    pub(crate) fn reads(&self, tool: &Definition, argument: &str) -> bool {
        let mentions = &self.mentions;
        let is_destination = || tool.spec().destinations.iter().any(|name| name == argument);
        mentions.reads_all_arguments
            || mentions.arguments.iter().any(|path| path[0] == argument)
            || mentions.reads_destinations && is_destination()
    }

    fn evaluate(&self, facts: &Facts<'_>) -> Result<Value, Unjudged> {
        let deadline = self.mentions.loops.then(|| Deadline::after(MAX_TIME));
        let mut scope = CONTEXT.new_inner_scope();
        scope.set_variable_resolver(facts);
        let value = panic::catch_unwind(AssertUnwindSafe(|| match &deadline {
            Some(deadline) => {
                scope.set_interrupt(deadline);
                Value::resolve(&self.expression, &scope)
            }
            None => Value::resolve_val(&self.expression, &scope)
                .and_then(|value| value.as_ref().try_into()),
        }));
        let value = value.map_err(|_| format!("`{}` made the engine panic", self.text))?;
        value.map_err(|error| self.explain(&error, facts))
    }

    fn explain(&self, error: &ExecutionError, facts: &Facts<'_>) -> Unjudged {
        if let ExecutionError::UndeclaredReference(name) = error
            && let Some(needed) = facts.withheld(name)
        {
            let problem = format!("`{}` needs {}", self.text, needed.describe());
            return Unjudged {
                problem,
                advice: None,
                lacks_history: needed == Withheld::History,
            };
        }
        let advice = match error {
            ExecutionError::FunctionError { function, message }
                if ADVISING.contains(&&**function) =>
            {
                Some(message.clone())
            }
            _ => None,
        };
        Unjudged {
            problem: format!("`{}` failed: {:.200}", self.text, error.to_string()),
            advice,
            lacks_history: false,
        }
    }
}
