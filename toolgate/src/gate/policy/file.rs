//! Reads a policy file into rules.

use std::collections::{BTreeMap, HashSet};
use std::io::Read as _;
use std::path::Path;

use serde::Deserialize;
use toml::Spanned;

use super::PolicyError;
use super::condition::Condition;
use super::error::Source;
use super::mcp::{McpServer, McpServers};
use super::rules::{Limit, Rule, Rules};
use crate::record::{Digest, Verdict};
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
    #[serde(default)]
    rule: Vec<Spanned<WrittenRule>>,
    #[serde(default)]
    mcp: BTreeMap<Spanned<String>, McpServer>,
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
    max: Spanned<f64>,
    per: Spanned<String>,
    sum: Option<Spanned<String>>,
}

pub(super) fn read(path: &Path) -> Result<String, PolicyError> {
    let (mut bytes, origin) = (Vec::new(), path.display().to_string());
    let read = std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
    let size = read.map_err(|error| PolicyError::of_file(&origin, format_args!("cannot read the policy: {error}")))?;
    check_size(size, &origin)?;
    String::from_utf8(bytes).map_err(|error| PolicyError::of_file(origin, format_args!("{error}; save it as UTF-8")))
}

fn check_size(bytes: usize, origin: &str) -> Result<(), PolicyError> {
    if bytes > MAX_BYTES {
        return Err(PolicyError::of_file(
            origin,
            format_args!("a policy has at most {MAX_BYTES} bytes; use globs for similar tools"),
        ));
    }
    Ok(())
}

pub(super) fn parse(text: &str, origin: &str) -> Result<Rules, PolicyError> {
    check_size(text.len(), origin)?;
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
    let rules = file.rule.into_iter().enumerate().map(|(index, written)| {
        let at = written.span().start;
        let rule = rule(&source, index, at, written.into_inner())?;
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
    let lines: Vec<_> = text.trim_start_matches('\u{feff}').lines().collect();
    Ok(Rules {
        version: Digest::of(lines.join("\n").as_bytes()).to_string()[..12].into(),
        default: file.default.unwrap_or(Verdict::Deny),
        require_gates: file.require_gates,
        allow_unknown_tools: file.allow_unknown_tools,
        forbid_self_approval: file.forbid_self_approval,
        rules,
        mcp: servers(&source, file.mcp)?,
        source,
        plans: Default::default(),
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
        Some(key @ ("default" | "require_gates" | "allow_unknown_tools" | "forbid_self_approval")) => {
            format!("`{key}` belongs to the whole policy; move it above the first [[rule]]")
        }
        Some(key) => format!("unknown key `{key}`{}", nearest(key, quoted)),
        None if message.ends_with("map, expected a sequence") => {
            "start each rule with [[rule]], in double brackets".into()
        }
        None => message.replace("expected a sequence", "expected a list in square brackets"),
    }
}

fn rule(source: &Source, index: usize, at: usize, written: WrittenRule) -> Result<Rule, PolicyError> {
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
    let name = name.unwrap_or_else(|| format!("rule-{}", index + 1));
    let compile = |text: Spanned<String>| Condition::compile(source, text);
    let limit = limit.map(|WrittenLimit { max, per, sum }| {
        let window = humantime::parse_duration(per.get_ref()).ok().filter(|window| !window.is_zero());
        let window = window.ok_or_else(|| {
            source.error(per.span().start, "`per` is a span of time such as \"10m\", \"24h\" or \"7d\"")
        })?;
        if !(0.0..f64::INFINITY).contains(max.get_ref()) {
            return Err(source.error(max.span().start, "`max` is a number of zero or more"));
        }
        Ok(Limit { max: max.into_inner(), window, sum: sum.map(compile).transpose()? })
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
    Ok(Rule { name, tools, side_effects, when: when.map(compile).transpose()?, limit, verdict, reason })
}
