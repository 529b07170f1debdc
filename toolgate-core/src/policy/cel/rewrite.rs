//! Checks a condition's names, and rewrites its syntax tree. No other file reads or changes that tree.
//!
//! The rewritten tree fetches each fact only when it is read, does exact arithmetic, and can ask about the run.

use cel::common::ast::{
    CallExpr, EntryExpr, Expr, IdedExpr, ListExpr, LiteralValue, operators as op,
};
use regex::Regex;

use super::facts::{CALL, FIELDS, HISTORY, QUESTIONS};
use super::functions::{ARITHMETIC, DURATION, ENV, HELPERS, OR_EMPTY, PERSON, duration};
use super::numbers::Number;
use crate::policy::patterns;
use crate::tool::nearest;

pub(super) const MAX_DEPTH: usize = 48;
const VARIABLES: &[&str] = &[
    "args", "tool", "agent", "actor", "time", "call", "run", "session", "tenant", "approver",
];
const TYPES: &[&str] = &[
    "int",
    "uint",
    "double",
    "bool",
    "string",
    "bytes",
    "list",
    "map",
    "null_type",
    "type",
];
const COMMON_FUNCTIONS: &[&str] = &[
    "size",
    "contains",
    "startsWith",
    "endsWith",
    "timestamp",
    "lowerAscii",
    "exists",
    "all",
    "has",
];

/// What a condition refers to.
#[derive(Default)]
pub(crate) struct Mentions {
    /// The paths below `args` that it reads.
    pub(crate) arguments: Vec<Vec<String>>,
    /// The tools that it names, each with an argument's name if it gives one.
    pub(crate) history: Vec<(String, Option<String>)>,
    /// The patterns that it spells out, compiled.
    pub(crate) patterns: Vec<(String, Regex)>,
    /// The paths below `args` that it tests with `has`.
    pub(super) tested: Vec<Vec<String>>,
    pub(super) reads_tool: bool,
    /// It reads `args` as a whole.
    pub(crate) reads_all_arguments: bool,
    pub(crate) reads_destinations: bool,
    pub(crate) reads_leaks: bool,
    /// It asks where a path leads, which only the process that runs the tool can tell.
    pub(crate) resolves_paths: bool,
    pub(super) loops: bool,
}

/// A word of the condition, and what is wrong with it.
type Problem = (String, String);

/// What a condition is about.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) enum Subject {
    #[default]
    Call,
    /// Someone who would approve a call.
    Approver,
}

pub(super) fn rewrite(expression: &mut IdedExpr, subject: Subject) -> Result<Mentions, Problem> {
    let mut rewriter = Rewriter {
        subject,
        ..Rewriter::default()
    };
    rewriter.visit(expression)?;
    Ok(rewriter.mentions)
}

#[derive(Default)]
struct Rewriter {
    subject: Subject,
    mentions: Mentions,
    /// The variables of the loops around the present node.
    locals: Vec<String>,
    depth: usize,
}

impl Rewriter {
    fn visit(&mut self, node: &mut IdedExpr) -> Result<(), Problem> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err((
                String::new(),
                format!(
                    "the condition is nested deeper than {MAX_DEPTH} levels; split it over rules"
                ),
            ));
        }
        match dotted(&node.expr) {
            Some(path) if !self.locals.contains(&path[0]) => node.expr = self.variable(path)?,
            _ => self.visit_parts(node)?,
        }
        self.depth -= 1;
        Ok(())
    }

    fn visit_parts(&mut self, node: &mut IdedExpr) -> Result<(), Problem> {
        match &mut node.expr {
            Expr::Call(call) => node.expr = self.call(std::mem::take(call))?,
            Expr::Select(select) => match dotted(&select.operand.expr) {
                Some(path) if select.test && path[0] == "args" => {
                    node.expr = self.has_argument(path, &select.field)?
                }
                _ => self.visit(&mut select.operand)?,
            },
            Expr::List(list) => list
                .elements
                .iter_mut()
                .try_for_each(|element| self.visit(element))?,
            Expr::Map(map) => {
                for entry in &mut map.entries {
                    let EntryExpr::MapEntry(entry) = &mut entry.expr else {
                        return Err(unsupported());
                    };
                    self.visit(&mut entry.key)
                        .and_then(|()| self.visit(&mut entry.value))?;
                }
            }
            Expr::Comprehension(each) => {
                self.mentions.loops = true;
                self.visit(&mut each.iter_range)?;
                or_empty(&mut each.iter_range);
                let outer = self.locals.len();
                self.locals.extend(
                    [&each.iter_var, &each.accu_var]
                        .into_iter()
                        .chain(&each.iter_var2)
                        .cloned(),
                );
                [
                    &mut each.accu_init,
                    &mut each.loop_cond,
                    &mut each.loop_step,
                    &mut each.result,
                ]
                .into_iter()
                .try_for_each(|part| self.visit(part))?;
                self.locals.truncate(outer);
            }
            // CEL would round an integer to compare it with a double, which is exact only below 2^53.
            Expr::Literal(LiteralValue::Double(number)) => {
                if let Number::Whole(_) = Number::double(*number.inner()) {
                    node.expr = as_number(std::mem::take(&mut node.expr));
                }
            }
            Expr::Ident(_) | Expr::Literal(_) => {}
            Expr::Struct(_) | Expr::Unspecified => return Err(unsupported()),
        }
        Ok(())
    }

    /// A variable and its first field become one name, which [`Facts`] resolves.
    fn variable(&mut self, path: Vec<String>) -> Result<Expr, Problem> {
        let root = path[0].as_str();
        let name = path[..path.len().min(2)].join(".");
        self.mentions.reads_tool |= root == "tool";
        self.mentions.reads_destinations |=
            ["call.destinations", "call.leaks", "call.repeats"].contains(&name.as_str());
        self.mentions.reads_leaks |= name == "call.leaks";
        match root {
            "args" if path.len() > 1 => self.mentions.arguments.push(path[1..].to_vec()),
            "args" => self.mentions.reads_all_arguments = true,
            "actor" => {}
            "approver" if self.subject == Subject::Call => {
                let problem = "only a rule's `approvers` knows the approver";
                return Err((root.into(), problem.into()));
            }
            _ if FIELDS.contains(&name.as_str()) || TYPES.contains(&name.as_str()) => {}
            _ if VARIABLES.contains(&root) => {
                let known = FIELDS.iter().filter(|field| field.starts_with(root));
                return Err((
                    name.clone(),
                    format!("unknown name `{name}`{}", nearest(&name, known)),
                ));
            }
            _ => {
                return Err((
                    root.into(),
                    format!(
                        "unknown name `{root}`{} (Text needs quotes.)",
                        nearest(root, VARIABLES)
                    ),
                ));
            }
        }
        Ok(path
            .into_iter()
            .skip(2)
            .fold(Expr::Ident(name), |operand, field| {
                select(operand, field, false)
            }))
    }

    /// An argument that was left out reads as null, so `has` is true when it and all above it are not null.
    fn has_argument(&mut self, mut path: Vec<String>, field: &str) -> Result<Expr, Problem> {
        path.push(field.to_owned());
        self.mentions.tested.push(path[1..].to_vec());
        let is_set =
            |value: Expr| function(op::NOT_EQUALS, [value, Expr::Literal(LiteralValue::Null)]);
        let mut test = is_set(self.variable(path[..2].to_vec())?);
        for end in 3..=path.len() {
            let is_there = select(
                self.variable(path[..end - 1].to_vec())?,
                path[end - 1].clone(),
                true,
            );
            let is_set = is_set(self.variable(path[..end].to_vec())?);
            test = function(
                op::LOGICAL_AND,
                [function(op::LOGICAL_AND, [test, is_there]), is_set],
            );
        }
        self.mentions.tested.push(path[1..2].to_vec());
        Ok(test)
    }

    fn call(&mut self, mut call: CallExpr) -> Result<Expr, Problem> {
        let name = call.func_name.clone();
        let target = call
            .target
            .as_ref()
            .and_then(|target| dotted(&target.expr))
            .filter(|path| !self.locals.contains(&path[0]));
        if let Some([span]) = target.as_deref()
            && matches!(span.as_str(), "run" | "session")
        {
            return self.question(span, call);
        }
        self.note_tool_names(&call);
        let compares_people = compares(&call, ["approver", "id"]);
        call.target
            .iter_mut()
            .map(Box::as_mut)
            .chain(&mut call.args)
            .try_for_each(|part| self.visit(part))?;
        if compares_people {
            for side in &mut call.args {
                side.expr = function(PERSON, [std::mem::take(&mut side.expr)]);
            }
        }
        let is_accumulator = matches!(call.args.first(), Some(IdedExpr { expr: Expr::Ident(first), .. }) if first.starts_with('@'));
        if ARITHMETIC.contains(&name.as_str()) && !is_accumulator {
            call.func_name = format!("@{name}");
        } else if let Some((_, arguments)) = HELPERS.iter().find(|(helper, _)| *helper == name) {
            call.args
                .splice(..0, call.target.take().map(|target| *target));
            if call.args.len() != arguments.len() {
                let problem = format!(
                    "wrong number of arguments; write `{name}({})`",
                    arguments.join(", ")
                );
                return Err((name, problem));
            }
            return self.helper(call);
        } else if name == "double" {
            // Arithmetic refuses NaN, which `double("NaN")` would otherwise slip past every comparison.
            return Ok(as_number(Expr::Call(call)));
        } else if name == "timestamp" {
            if call
                .args
                .first()
                .and_then(literal)
                .is_some_and(|text| chrono::DateTime::parse_from_rfc3339(&text).is_err())
            {
                return Err((
                    name,
                    "a time is written whole and with its offset, as \"2026-03-01T09:00:00Z\""
                        .into(),
                ));
            }
        } else if name == op::IN || name == "size" {
            if let Some(list) = call.target.as_deref_mut().or(call.args.last_mut()) {
                or_empty(list);
            }
        } else if name.starts_with(char::is_alphabetic) && ENV.function(&name).is_none() {
            let known = HELPERS
                .iter()
                .map(|(helper, _)| helper)
                .chain(COMMON_FUNCTIONS);
            return Err((
                name.clone(),
                format!("unknown function `{name}`{}", nearest(&name, known)),
            ));
        }
        Ok(Expr::Call(call))
    }

    /// Checks what a helper is given where that is spelt out, and routes those that need more than their arguments.
    fn helper(&mut self, mut call: CallExpr) -> Result<Expr, Problem> {
        let name = call.func_name.clone();
        match (name.as_str(), call.args.last().and_then(literal)) {
            ("matches", Some(pattern)) => {
                let regex =
                    patterns::compile(&pattern).map_err(|problem| (name.clone(), problem))?;
                self.mentions.patterns.push((pattern, regex));
            }
            ("duration", Some(span)) => {
                duration(&span).map_err(|problem| (name.clone(), problem.into()))?;
            }
            _ => {}
        }
        self.mentions.resolves_paths |= name == "under";
        match name.as_str() {
            "matches" | "under" => return Ok(question_to_facts(CALL, "call", name, call.args)),
            "duration" => call.func_name = DURATION.into(),
            _ => {}
        }
        Ok(Expr::Call(call))
    }

    /// The text that `tool.name` is compared with names tools, and a misspelt one would never match.
    fn note_tool_names(&mut self, call: &CallExpr) {
        if compares(call, ["tool", "name"]) {
            let values = call.args.iter().flat_map(|side| match &side.expr {
                Expr::List(list) => &list.elements[..],
                _ => std::slice::from_ref(side),
            });
            self.mentions
                .history
                .extend(values.filter_map(literal).map(|tool| (tool, None)));
        }
    }

    fn question(&mut self, span: &str, mut call: CallExpr) -> Result<Expr, Problem> {
        let mut name = call.func_name;
        let Some((_, counts, usage)) = QUESTIONS.iter().find(|(known, ..)| *known == name) else {
            let hint = nearest(&name, QUESTIONS.iter().map(|(known, ..)| known));
            return Err((
                name.clone(),
                format!("`{span}` has no function `{name}`{hint}"),
            ));
        };
        if !counts.contains(&call.args.len()) {
            return Err((
                name,
                format!("wrong number of arguments; write `{span}.{usage}`"),
            ));
        }
        let literal = |index: usize| call.args.get(index).and_then(literal);
        if name != "vouches" && name != "saw" {
            self.mentions
                .history
                .extend(literal(0).map(|tool| (tool, literal(1))));
        } else if name == "vouches"
            && dotted(&call.args[0].expr).is_some_and(|path| path == ["call", "destinations"])
        {
            name = "vouches_destinations".into();
            self.mentions.reads_destinations = true;
            call.args.clear();
        }
        call.args.iter_mut().try_for_each(|arg| self.visit(arg))?;
        Ok(question_to_facts(HISTORY, span, name, call.args))
    }
}

/// Whether this is `==`, `!=` or `in` with that field on one side.
fn compares(call: &CallExpr, field: [&str; 2]) -> bool {
    let is_field = |side: &IdedExpr| dotted(&side.expr).is_some_and(|path| path == field);
    [op::EQUALS, op::NOT_EQUALS, op::IN].contains(&call.func_name.as_str())
        && call.args.iter().any(is_field)
}

/// A question to [`Facts`] is an index into a hidden variable, which unlike a function can borrow the run's state.
fn question_to_facts(variable: &str, subject: &str, name: String, args: Vec<IdedExpr>) -> Expr {
    let words = [subject.to_owned(), name].map(|word| IdedExpr {
        id: 0,
        expr: Expr::Literal(LiteralValue::String(word.into())),
    });
    let question = ListExpr::new(words.into_iter().chain(args).collect());
    function(
        op::INDEX,
        [Expr::Ident(variable.into()), Expr::List(question)],
    )
}

/// Passes a number through our arithmetic, by adding zero.
fn as_number(number: Expr) -> Expr {
    function(
        &format!("@{}", op::ADD),
        [number, Expr::Literal(LiteralValue::Int(0.into()))],
    )
}

fn unsupported() -> Problem {
    (
        String::new(),
        "a condition cannot build messages; use lists and maps".into(),
    )
}

fn literal(node: &IdedExpr) -> Option<String> {
    let Expr::Literal(LiteralValue::String(text)) = &node.expr else {
        return None;
    };
    Some(text.inner().to_owned())
}

/// The names in `a.b.c` or `a["b"].c`.
fn dotted(mut expression: &Expr) -> Option<Vec<String>> {
    let mut path = Vec::new();
    loop {
        let (operand, name) = match expression {
            Expr::Select(select) if !select.test => (&*select.operand, select.field.clone()),
            Expr::Call(CallExpr {
                func_name, args, ..
            }) if func_name == op::INDEX => (
                args.first()?,
                literal(args.get(1)?).filter(|name| !name.contains('.'))?,
            ),
            Expr::Ident(root) => {
                return Some(
                    [root.clone()]
                        .into_iter()
                        .chain(path.into_iter().rev())
                        .collect(),
                );
            }
            _ => return None,
        };
        path.push(name);
        expression = &operand.expr;
    }
}

fn function<const N: usize>(name: &str, args: [Expr; N]) -> Expr {
    Expr::Call(CallExpr {
        func_name: name.into(),
        target: None,
        args: args.map(|expr| IdedExpr { id: 0, expr }).into(),
    })
}

fn select(operand: Expr, field: String, test: bool) -> Expr {
    Expr::Select(cel::common::ast::SelectExpr {
        operand: Box::new(IdedExpr {
            id: 0,
            expr: operand,
        }),
        field,
        test,
    })
}

/// Where a list is wanted, an optional one that was left out is empty.
fn or_empty(node: &mut IdedExpr) {
    node.expr = function(OR_EMPTY, [std::mem::take(&mut node.expr)]);
}
