//! Reads a policy's text into rules.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use chrono_tz::{TZ_VARIANTS, Tz};
use rust_decimal::Decimal;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Spanned;

use super::approval::WrittenApproval;
use super::cel::{Condition, Settings, Subject};
use super::disarm::Hosts;
use super::error::{PolicyError, Source};
use super::labels::{McpLabels, McpServers, WrittenServer};
use super::paths::Paths;
use super::readers::Groups;
use super::review::ARGUMENTS_GUARD;
use super::rules::{Limit, Rule, RuleKind, Rules};
use super::tool_tables::ToolTables;
use super::version::PolicyText;
use crate::record::{PolicyRef, READERS_GUARD, Verdict, amount_of_float};
use crate::tool::{check_label, nearest};

const BUILTIN: &str = r#"
[[rule]]
name = "builtin-reads"
side_effects = []
verdict = "allow"

[[rule]]
name = "builtin-approval"
side_effects = ["requires_approval"]
verdict = "defer"
reason = "The tool always needs approval."
"#;

/// Unoptimised, the CEL parser needs more stack for a deep condition than an executor's thread has.
const PARSER_STACK: usize = 32 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    default: Option<Verdict>,
    #[serde(default)]
    require_gates: Vec<Spanned<String>>,
    #[serde(default)]
    allow_unknown_tools: bool,
    #[serde(default)]
    forbid_self_approval: bool,
    time_zone: Option<Spanned<String>>,
    #[serde(default)]
    answer_hosts: Vec<Spanned<String>>,
    #[serde(default)]
    groups: BTreeMap<String, Vec<Spanned<String>>>,
    #[serde(default)]
    rule: Vec<Spanned<WrittenRule>>,
    #[serde(default)]
    guard: Vec<Spanned<WrittenRule>>,
    #[serde(default)]
    mcp: BTreeMap<Spanned<String>, WrittenServer>,
    #[serde(default)]
    tools: BTreeMap<Spanned<String>, McpLabels>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenRule {
    name: Option<String>,
    tools: Option<Vec<Spanned<String>>>,
    side_effects: Option<Vec<Spanned<String>>>,
    when: Option<Spanned<String>>,
    limit: Option<WrittenLimit>,
    verdict: Verdict,
    reason: Option<String>,
    approvers: Option<Spanned<String>>,
    quorum: Option<Spanned<i64>>,
    editable: Option<Vec<Spanned<String>>>,
    remember: Option<Spanned<String>>,
    ttl: Option<Spanned<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenLimit {
    max: Spanned<WrittenNumber>,
    per: Spanned<String>,
    sum: Option<Spanned<String>>,
    by: Option<Spanned<String>>,
}

/// An integer is kept as one, since a float would round a large one.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a number")]
enum WrittenNumber {
    Whole(i64),
    Float(f64),
}

impl Rules {
    /// The most that a policy's text may have.
    pub const MAX_BYTES: usize = 4 << 20;

    /// What to say of a text that has more.
    pub fn too_large() -> String {
        format!(
            "a policy has at most {} bytes; use globs for similar tools",
            Self::MAX_BYTES
        )
    }

    /// The rules that hold when there is no file.
    pub fn builtin(paths: Paths) -> Self {
        let rules =
            Self::parse(BUILTIN, "built-in rules", paths).expect("the built-in rules are valid");
        Self {
            version: PolicyRef::BUILTIN.into(),
            allow_unknown_tools: true,
            ..rules
        }
    }

    /// Compiles a policy. Errors name `origin` as its file.
    pub fn parse(text: &str, origin: &str, paths: Paths) -> Result<Self, PolicyError> {
        if text.len() > Self::MAX_BYTES {
            return Err(PolicyError::of_file(origin, Self::too_large()));
        }
        // Line endings do not change the version, so they must not change a multi-line string.
        let source = Source {
            origin: origin.to_owned(),
            text: text.replace("\r\n", "\n"),
        };
        let file: File = read_toml(&source)?;
        let mut rules = on_a_large_stack(&source, || compile(&source, file.rule, file.guard))?;
        // So that not even the wording of a decision depends on their order.
        rules.sort_by(|left, right| left.name.cmp(&right.name));
        let conditions = rules.iter().flat_map(Rule::conditions);
        let settings = Settings {
            paths,
            time_zone: file
                .time_zone
                .map_or(Ok(Tz::UTC), |name| time_zone(&source, &name))?,
            patterns: conditions
                .flat_map(|condition| condition.mentions.patterns.clone())
                .collect(),
            groups: Groups::read(&source, file.groups)?,
        };
        Ok(Self {
            version: PolicyText::of(&source.text).version.into(),
            settings,
            default: file.default.unwrap_or(Verdict::Deny),
            require_gates: file.require_gates,
            allow_unknown_tools: file.allow_unknown_tools,
            forbid_self_approval: file.forbid_self_approval,
            answer_hosts: Hosts::read(&source, file.answer_hosts)?,
            rules,
            mcp: McpServers::read(&source, file.mcp)?,
            tools: ToolTables::read(&source, file.tools)?,
            source,
            plans: Default::default(),
        })
    }

    /// Reads settings that are not the engine's from the same text.
    pub fn read_beside<T: DeserializeOwned>(&self) -> Result<T, PolicyError> {
        read_toml(&self.source)
    }
}

fn read_toml<T: DeserializeOwned>(source: &Source) -> Result<T, PolicyError> {
    toml::from_str(&source.text).map_err(|error| {
        let at = error.span().map_or(0, |span| span.start);
        match source
            .text
            .get(at..)
            .and_then(|rest| rest.chars().next())
            .filter(|c| !c.is_ascii())
        {
            Some(c) => source.error(
                at,
                format_args!("{c:?} is not valid here; type a plain space or quote"),
            ),
            None => source.error(at, explain(error.message())),
        }
    })
}

pub(super) fn on_a_large_stack<T: Send>(
    source: &Source,
    work: impl FnOnce() -> Result<T, PolicyError> + Send,
) -> Result<T, PolicyError> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new()
            .stack_size(PARSER_STACK)
            .spawn_scoped(scope, work);
        let joined = thread
            .map_err(|error| PolicyError::of_file(&source.origin, error))?
            .join();
        joined.map_err(|_| {
            PolicyError::of_file(
                &source.origin,
                "the CEL parser failed on one of its conditions",
            )
        })?
    })
}

fn compile(
    source: &Source,
    rules: Vec<Spanned<WrittenRule>>,
    guards: Vec<Spanned<WrittenRule>>,
) -> Result<Vec<Rule>, PolicyError> {
    let mut names = HashSet::new();
    let mut compiled = Vec::new();
    for (kind, tables) in [(RuleKind::Rule, rules), (RuleKind::Guard, guards)] {
        for (number, written) in (1..).zip(tables) {
            let at = written.span().start;
            let rule = rule(source, kind, number, at, written.into_inner())?;
            if [READERS_GUARD, ARGUMENTS_GUARD].contains(&rule.name.as_str()) {
                return Err(source.error(
                    at,
                    format_args!(
                        "`{}` is the name of a built-in guard; choose another",
                        rule.name
                    ),
                ));
            }
            if !names.insert(rule.name.clone()) {
                return Err(source.error(
                    at,
                    format_args!("two rules are named `{}`; rename one", rule.name),
                ));
            }
            compiled.push(rule);
        }
    }
    Ok(compiled)
}

pub(super) fn time_span(
    source: &Source,
    key: &str,
    written: &Spanned<String>,
) -> Result<Duration, PolicyError> {
    match humantime::parse_duration(written.get_ref()) {
        Ok(span) if !span.is_zero() => Ok(span),
        _ => {
            let problem = format!("`{key}` is a span of time such as \"10m\", \"24h\" or \"7d\"");
            Err(source.error(written.span().start, problem))
        }
    }
}

fn time_zone(source: &Source, written: &Spanned<String>) -> Result<Tz, PolicyError> {
    let name = written.get_ref().trim();
    TZ_VARIANTS
        .into_iter()
        .find(|zone| zone.name().eq_ignore_ascii_case(name))
        .ok_or_else(|| {
            let hint = nearest(name, TZ_VARIANTS.map(Tz::name));
            source.error(
                written.span().start,
                format_args!("`{name}` is not the name of a time zone{hint}"),
            )
        })
}

/// Adds the nearest valid key to serde's list of them.
fn explain(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    match quoted
        .next()
        .filter(|_| message.starts_with("unknown field"))
    {
        Some(
            key @ ("default"
            | "require_gates"
            | "allow_unknown_tools"
            | "forbid_self_approval"
            | "answer_hosts"
            | "time_zone"),
        ) => {
            format!("`{key}` belongs to the whole policy; move it above the first [[rule]]")
        }
        Some(key) => format!("unknown key `{key}`{}", nearest(key, quoted)),
        None if message.ends_with("map, expected a sequence") => {
            "start each rule with [[rule]] and each guard with [[guard]], in double brackets".into()
        }
        None => message.replace("expected a sequence", "expected a list in square brackets"),
    }
}

fn rule(
    source: &Source,
    kind: RuleKind,
    number: usize,
    at: usize,
    written: WrittenRule,
) -> Result<Rule, PolicyError> {
    let WrittenRule {
        name,
        tools,
        side_effects,
        when,
        limit,
        verdict,
        reason,
        approvers,
        quorum,
        editable,
        remember,
        ttl,
    } = written;
    let approval = WrittenApproval {
        approvers,
        quorum,
        editable,
        remember,
        ttl,
    };
    if verdict != Verdict::Defer
        && let Some(key) = approval.first_key()
    {
        let problem =
            format!("`{key}` says how a call is approved, so it needs `verdict = \"defer\"`");
        return Err(source.error(at, problem));
    }
    if tools.as_ref().is_some_and(Vec::is_empty) {
        return Err(source.error(
            at,
            "`tools = []` matches nothing; list tools, or leave the key out to match all",
        ));
    }
    for label in side_effects.iter().flatten() {
        check_label(label.get_ref())
            .map_err(|problem| source.error(label.span().start, problem))?;
    }
    if limit.is_some() && (name.is_none() || verdict == Verdict::Allow) {
        return Err(source.error(
            at,
            "a rule with a `limit` needs a `name`, and the verdict for calls past the limit: defer or deny",
        ));
    }
    if kind == RuleKind::Guard && verdict == Verdict::Allow {
        return Err(source.error(
            at,
            "a guard only narrows, so its verdict is defer or deny; allow with a [[rule]]",
        ));
    }
    let name = name.unwrap_or_else(|| match kind {
        RuleKind::Rule => format!("rule-{number}"),
        RuleKind::Guard => format!("guard-{number}"),
    });
    let compile = |text: Spanned<String>| Condition::compile(source, text, Subject::Call);
    let limit = limit.map(|WrittenLimit { max, per, sum, by }| {
        let window = time_span(source, "per", &per)?;
        let amount = match *max.get_ref() {
            WrittenNumber::Whole(whole) => Some(Decimal::from(whole)),
            WrittenNumber::Float(float) => amount_of_float(float),
        };
        let max = amount.filter(|max| *max >= Decimal::ZERO).ok_or_else(|| {
            source.error(
                max.span().start,
                "`max` is a number of zero or more, with at most 28 digits",
            )
        })?;
        Ok(Limit {
            max,
            window,
            sum: sum.map(compile).transpose()?,
            by: by.map(compile).transpose()?,
        })
    });
    let limit = limit.transpose()?;
    let reason = reason.unwrap_or_else(|| match (verdict, &limit) {
        (Verdict::Allow, _) => String::new(),
        (_, Some(Limit { max, window, .. })) => {
            format!(
                "The call would pass the limit `{name}` of {max} per {}.",
                humantime::format_duration(*window)
            )
        }
        (Verdict::Defer, None) => format!("Rule `{name}` asks for approval."),
        (Verdict::Deny, None) => format!("Rule `{name}` forbids it."),
    });
    Ok(Rule {
        kind,
        name,
        tools,
        side_effects,
        when: when.map(compile).transpose()?,
        limit,
        verdict,
        reason,
        approval: approval.compile(source)?,
    })
}
