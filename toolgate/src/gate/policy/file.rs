//! Reads a policy file into rules.

use std::collections::{BTreeMap, HashSet};
use std::io::{ErrorKind, Read as _};
use std::path::{Path, PathBuf};

use chrono_tz::{TZ_VARIANTS, Tz};
use rust_decimal::Decimal;
use serde::Deserialize;
use toml::Spanned;

use super::condition::Condition;
use super::error::Source;
use super::mcp::{McpLabels, McpServer, McpServers};
use super::rules::{Limit, Rule, RuleKind, Rules};
use super::tool_tables::ToolTables;
use super::{BUILTIN, PolicyError};
use crate::journal::store::PolicyText;
use crate::record::{Digest, PolicyRef, Timestamp, Verdict, amount_of_float};
use crate::tool::{check_label, nearest};

const MAX_BYTES: usize = 4 << 20;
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
    rule: Vec<Spanned<WrittenRule>>,
    #[serde(default)]
    guard: Vec<Spanned<WrittenRule>>,
    #[serde(default)]
    mcp: BTreeMap<Spanned<String>, McpServer>,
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
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenLimit {
    max: Spanned<WrittenNumber>,
    per: Spanned<String>,
    sum: Option<Spanned<String>>,
}

/// An integer is kept as one, since a float would round a large one.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a number")]
enum WrittenNumber {
    Whole(i64),
    Float(f64),
}

/// What a policy file holds.
#[derive(Debug, PartialEq)]
pub(super) enum Content {
    Text(String),
    Missing,
    Unreadable(String),
}

impl Content {
    pub(super) fn of(path: &Path) -> Self {
        let mut bytes = Vec::new();
        match std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Self::Missing,
            Err(error) => Self::Unreadable(format!("cannot read the policy: {error}")),
            Ok(size) if size > MAX_BYTES => Self::Unreadable(too_large()),
            Ok(_) => match String::from_utf8(bytes) {
                Ok(text) => Self::Text(text),
                Err(error) => Self::Unreadable(format!("{error}; save it as UTF-8")),
            },
        }
    }
}

/// When the file at a path, or the link to it, last changed. For a file that is gone, that is when its folder did.
pub(super) fn changed_at(path: &Path) -> Timestamp {
    /// Unlike the time of modification, no program can set this one.
    #[cfg(unix)]
    fn time(file: std::fs::Metadata) -> Timestamp {
        use std::os::unix::fs::MetadataExt as _;
        Timestamp::from_millis(file.ctime().saturating_mul(1000).saturating_add(file.ctime_nsec() / 1_000_000))
    }
    #[cfg(not(unix))]
    fn time(file: std::fs::Metadata) -> Timestamp {
        file.modified().map_or_else(|_| Timestamp::now(), Timestamp::from)
    }
    let of_file = [path.metadata(), path.symlink_metadata()].into_iter().flatten().map(time).max();
    of_file.or_else(|| folder_of(path).metadata().ok().map(time)).unwrap_or_else(Timestamp::now)
}

fn folder_of(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    path.parent().map(Path::to_owned).unwrap_or_default()
}

pub(super) fn builtin() -> Rules {
    let rules = parse(BUILTIN, "built-in rules").expect("the built-in rules are valid");
    Rules { version: PolicyRef::BUILTIN.into(), allow_unknown_tools: true, ..rules }
}

pub(super) fn parse_file(content: &Content, path: &Path) -> Result<Rules, PolicyError> {
    let origin = path.display().to_string();
    match content {
        Content::Text(text) => Ok(Rules { folder: folder_of(path), ..parse(text, &origin)? }),
        Content::Missing => Err(PolicyError::of_file(origin, "cannot read the policy: there is no such file")),
        Content::Unreadable(problem) => Err(PolicyError::of_file(origin, problem)),
    }
}

/// The rules of an earlier version of the file at `path`, from the store.
pub(super) fn parse_recorded(recorded: &PolicyText, path: &Path) -> Result<Rules, PolicyError> {
    if recorded.version == PolicyRef::BUILTIN {
        return Ok(builtin());
    }
    let origin =
        format!("version {} of {}, which holds until `toolgate policy accept`", recorded.version, path.display());
    Ok(Rules { folder: folder_of(path), ..parse(&recorded.text, &origin)? })
}

/// A text with its version, which neither line endings nor a byte order mark change.
pub(super) fn text_of(text: &str) -> PolicyText {
    let lines: Vec<_> = text.trim_start_matches('\u{feff}').lines().collect();
    let digest = Digest::of(lines.join("\n").as_bytes());
    PolicyText { digest, version: format!("{digest:.12}"), text: text.to_owned() }
}

fn too_large() -> String {
    format!("a policy has at most {MAX_BYTES} bytes; use globs for similar tools")
}

pub(super) fn parse(text: &str, origin: &str) -> Result<Rules, PolicyError> {
    if text.len() > MAX_BYTES {
        return Err(PolicyError::of_file(origin, too_large()));
    }
    // Line endings do not change the version, so they must not change a multi-line string.
    let source = Source { origin: origin.to_owned(), text: text.replace("\r\n", "\n") };
    let text = source.text.as_str();
    let file: File = toml::from_str(text).map_err(|error| {
        let at = error.span().map_or(0, |span| span.start);
        match text.get(at..).and_then(|rest| rest.chars().next()).filter(|c| !c.is_ascii()) {
            Some(c) => source.error(at, format_args!("{c:?} is not valid here; type a plain space or quote")),
            None => source.error(at, explain(error.message())),
        }
    })?;
    let mut names = HashSet::new();
    let numbered = |kind, tables: Vec<_>| (1..).zip(tables).map(move |(number, written)| (kind, number, written));
    let written = numbered(RuleKind::Rule, file.rule).chain(numbered(RuleKind::Guard, file.guard));
    let rules = written.map(|(kind, number, written): (_, _, Spanned<WrittenRule>)| {
        let at = written.span().start;
        let rule = rule(&source, kind, number, at, written.into_inner())?;
        if !names.insert(rule.name.clone()) {
            return Err(source.error(at, format_args!("two rules are named `{}`; rename one", rule.name)));
        }
        Ok(rule)
    });
    let mut rules = std::thread::scope(|scope| {
        let compile = || rules.collect::<Result<Vec<_>, _>>();
        let thread = std::thread::Builder::new().stack_size(PARSER_STACK).spawn_scoped(scope, compile);
        let compiled = thread.map_err(|error| PolicyError::of_file(origin, error))?.join();
        compiled.map_err(|_| PolicyError::of_file(origin, "the CEL parser failed on one of its conditions"))?
    })?;
    // So that not even the wording of a decision depends on their order.
    rules.sort_by(|left, right| left.name.cmp(&right.name));
    let patterns = rules.iter().flat_map(Rule::conditions).flat_map(|condition| condition.patterns.clone()).collect();
    Ok(Rules {
        version: text_of(text).version.into(),
        folder: PathBuf::new(),
        time_zone: file.time_zone.map_or(Ok(Tz::UTC), |name| time_zone(&source, &name))?,
        patterns,
        default: file.default.unwrap_or(Verdict::Deny),
        require_gates: file.require_gates,
        allow_unknown_tools: file.allow_unknown_tools,
        forbid_self_approval: file.forbid_self_approval,
        rules,
        mcp: servers(&source, file.mcp)?,
        tools: ToolTables::read(&source, file.tools)?,
        source,
        plans: Default::default(),
    })
}

fn time_zone(source: &Source, written: &Spanned<String>) -> Result<Tz, PolicyError> {
    let name = written.get_ref().trim();
    TZ_VARIANTS.into_iter().find(|zone| zone.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
        let hint = nearest(name, TZ_VARIANTS.map(Tz::name));
        source.error(written.span().start, format_args!("`{name}` is not the name of a time zone{hint}"))
    })
}

fn servers(source: &Source, tables: BTreeMap<Spanned<String>, McpServer>) -> Result<McpServers, PolicyError> {
    let servers = McpServers(tables.iter().map(|(name, table)| (name.get_ref().clone(), table.clone())).collect());
    let clash = servers.clash();
    for (name, table) in &tables {
        let error = |problem| source.error(name.span().start, format_args!("MCP server `{name}`: {problem}"));
        table.check(name.get_ref()).map_err(error)?;
        if let Some((_, tool)) = clash.as_ref().filter(|(server, _)| server == name.get_ref()) {
            return Err(error(format!("two tools would be named `{tool}`; give one another `name`")));
        }
    }
    Ok(servers)
}

/// Adds the nearest valid key to serde's list of them.
fn explain(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    match quoted.next().filter(|_| message.starts_with("unknown field")) {
        Some(key @ ("default" | "require_gates" | "allow_unknown_tools" | "forbid_self_approval" | "time_zone")) => {
            format!("`{key}` belongs to the whole policy; move it above the first [[rule]]")
        }
        Some(key) => format!("unknown key `{key}`{}", nearest(key, quoted)),
        None if message.ends_with("map, expected a sequence") => {
            "start each rule with [[rule]] and each guard with [[guard]], in double brackets".into()
        }
        None => message.replace("expected a sequence", "expected a list in square brackets"),
    }
}

fn rule(source: &Source, kind: RuleKind, number: usize, at: usize, written: WrittenRule) -> Result<Rule, PolicyError> {
    let WrittenRule { name, tools, side_effects, when, limit, verdict, reason } = written;
    if tools.as_ref().is_some_and(Vec::is_empty) {
        return Err(source.error(at, "`tools = []` matches nothing; list tools, or leave the key out to match all"));
    }
    for label in side_effects.iter().flatten() {
        check_label(label.get_ref()).map_err(|problem| source.error(label.span().start, problem))?;
    }
    if limit.is_some() && (name.is_none() || verdict == Verdict::Allow) {
        return Err(source.error(
            at,
            "a rule with a `limit` needs a `name`, and the verdict for calls past the limit: defer or deny",
        ));
    }
    if kind == RuleKind::Guard && verdict == Verdict::Allow {
        return Err(source.error(at, "a guard only narrows, so its verdict is defer or deny; allow with a [[rule]]"));
    }
    let name = name.unwrap_or_else(|| match kind {
        RuleKind::Rule => format!("rule-{number}"),
        RuleKind::Guard => format!("guard-{number}"),
    });
    let compile = |text: Spanned<String>| Condition::compile(source, text);
    let limit = limit.map(|WrittenLimit { max, per, sum }| {
        let window = humantime::parse_duration(per.get_ref()).ok().filter(|window| !window.is_zero());
        let window = window.ok_or_else(|| {
            source.error(per.span().start, "`per` is a span of time such as \"10m\", \"24h\" or \"7d\"")
        })?;
        let amount = match *max.get_ref() {
            WrittenNumber::Whole(whole) => Some(Decimal::from(whole)),
            WrittenNumber::Float(float) => amount_of_float(float),
        };
        let max = amount.filter(|max| *max >= Decimal::ZERO).ok_or_else(|| {
            source.error(max.span().start, "`max` is a number of zero or more, with at most 28 digits")
        })?;
        Ok(Limit { max, window, sum: sum.map(compile).transpose()? })
    });
    let limit = limit.transpose()?;
    let reason = reason.unwrap_or_else(|| match (verdict, &limit) {
        (Verdict::Allow, _) => String::new(),
        (_, Some(Limit { max, window, .. })) => {
            format!("The call would pass the limit `{name}` of {max} per {}.", humantime::format_duration(*window))
        }
        (Verdict::Defer, None) => format!("Rule `{name}` asks for approval."),
        (Verdict::Deny, None) => format!("Rule `{name}` forbids it."),
    });
    Ok(Rule { kind, name, tools, side_effects, when: when.map(compile).transpose()?, limit, verdict, reason })
}
