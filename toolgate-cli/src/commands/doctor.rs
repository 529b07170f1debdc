//! `toolgate doctor`: checks what a runner started here would find, and changes nothing.

use std::fmt::Display;
use std::time::Duration;

use anyhow::{bail, ensure};
use serde::Serialize;
use toolgate::claims::provably::Provably;
use toolgate::gate::stage0::CheckRequest;
use toolgate::journal::{
    APPROVER_KEYS_VARIABLE, Change, Location, RunFilter, SigningKey, StoreError, TrustedKeys,
};
use toolgate::{Policy, RunnerBuilder, Stage0, Store};

use crate::dotenv::Dotenv;
use crate::output::{Output, Table, count};
use crate::place::Place;

/// How many of the latest runs are verified.
const SAMPLE: u32 = 20;
const SERVICE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warning,
    Failed,
    /// An optional service is not configured, so nothing was checked.
    Skipped,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    status: Status,
    detail: String,
}

type Checked = anyhow::Result<(Status, String)>;

fn ok(detail: impl Display) -> Checked {
    Ok((Status::Ok, detail.to_string()))
}

fn warning(detail: impl Display) -> Checked {
    Ok((Status::Warning, detail.to_string()))
}

fn skipped(variable: &str) -> Checked {
    Ok((
        Status::Skipped,
        format!("not configured; set {variable} to use it"),
    ))
}

pub(crate) async fn run(
    place: &Place,
    dotenv: Option<&Dotenv>,
    output: Output,
) -> anyhow::Result<()> {
    let store = place.open_existing().await;
    let mut checks = vec![
        ("store", check_store(&store).await),
        ("keys", check_keys(place, store.as_ref().ok()).await),
        ("policy", check_policy()),
        ("settings", check_settings()),
        ("stage0", check_stage0().await),
        ("provably", check_provably().await),
        ("sandbox", check_sandbox().await),
    ];
    if let Some(dotenv) = dotenv {
        checks.push((".env", check_dotenv(dotenv)));
    }
    let findings = checks.into_iter().map(|(check, checked)| {
        let (status, detail) = checked.unwrap_or_else(|error| (Status::Failed, error.to_string()));
        Finding {
            check,
            status,
            detail,
        }
    });
    let findings: Vec<_> = findings.collect();
    output.show(&findings, || {
        let mut table = Table::new(["CHECK", "STATUS", "DETAIL"], "");
        for Finding {
            check,
            status,
            detail,
        } in &findings
        {
            let status = match status {
                Status::Ok => "ok",
                Status::Warning => "warning",
                Status::Failed => "FAILED",
                Status::Skipped => "skipped",
            };
            for (number, line) in detail.lines().enumerate() {
                table.row(if number == 0 {
                    [check, &status, &line]
                } else {
                    [&"", &"", &line]
                });
            }
        }
        table
    })?;
    let failed = findings
        .iter()
        .filter(|finding| finding.status == Status::Failed)
        .count();
    ensure!(failed == 0, "checks that failed: {failed}");
    Ok(())
}

/// Only the policy shows whether a sandbox is needed, since the program's own commands are not known here.
async fn check_sandbox() -> Checked {
    let servers = Policy::from_env()
        .map(|policy| policy.mcp_servers())
        .unwrap_or_default();
    let is_needed = servers.values().any(|server| server.sandbox.is_some());
    let enforced_by = match toolgate::sandbox::check().await {
        Ok(enforced_by) => enforced_by,
        Err(problem) if is_needed => return Err(problem.into()),
        Err(problem) => return Ok((Status::Skipped, problem.to_string())),
    };
    let mut lines = vec![format!("programs are confined by {enforced_by}")];
    let mut sandboxes = servers.values().flat_map(|server| &server.sandbox);
    match toolgate::sandbox::check_proxy().await {
        Ok(()) => {}
        Err(problem) if sandboxes.any(|sandbox| !sandbox.endpoints.is_empty()) => {
            return Err(problem.into());
        }
        Err(problem) => lines.push(problem.to_string()),
    }
    for (name, server) in &servers {
        if !server.command.is_empty() && server.sandbox.is_none() {
            lines.push(format!(
                "[mcp.{name}] has no `sandbox`; `toolgate mcp scan --server {name}` drafts one"
            ));
        }
    }
    let status = if lines.len() == 1 {
        Status::Ok
    } else {
        Status::Warning
    };
    Ok((status, lines.join("\n")))
}

async fn check_store(store: &Result<Store, StoreError>) -> Checked {
    let store = match store {
        Err(missing @ StoreError::Missing(_)) => return warning(missing),
        store => store.clone()?,
    };
    if *store.location() == Location::Memory {
        return warning(
            "a memory store loses every run when its process ends; unset TOOLGATE_STORE",
        );
    }
    store.check_writable().await?;
    let inbox = store.inbox().await?;
    if let Some(first) = inbox.unverified.first() {
        bail!(
            "the inbox hides the questions of {}, such as {}: {}",
            count(inbox.unverified.len(), "unverified run"),
            first.run,
            first.problem
        );
    }
    let pending = count(inbox.waiting.len(), "pending call");
    let endpoints = count(store.endpoints().await?.len(), "endpoint entry");
    let location = store.location();
    let org = store.org();
    let summary = format!("{location}, organisation {org}: {pending}, {endpoints}");
    let halts = store.halts().await?;
    if halts.is_empty() {
        return ok(summary);
    }
    let mut lines = vec![summary];
    lines.extend(
        halts
            .iter()
            .map(|halt| format!("{halt}; `toolgate halt --lift` ends that")),
    );
    warning(lines.join("\n"))
}

/// Verifies the latest runs and the log of changes. Returns whether the store has anything that was signed.
async fn check_signatures(store: &Store, has_keys: bool) -> anyhow::Result<bool> {
    let mut latest = RunFilter::default();
    latest.limit = Some(SAMPLE);
    let runs = store.runs(latest).await?;
    let changes = match store.tenant() {
        Some(_) => Vec::new(),
        None => store.changes().await?,
    };
    if runs.is_empty() && changes.is_empty() {
        return Ok(false);
    }
    ensure!(
        has_keys,
        "the store was sealed with a key, and there is none in {} or in the key file; put that key back.\n\
         If it is lost, set a new one from `openssl rand -hex 32`, and list the old public key in {}.",
        SigningKey::VARIABLE,
        TrustedKeys::VARIABLE
    );
    for run in runs {
        store.check_run(&store.read_run(run.id).await?).await?;
    }
    // Whoever retired a key signed again all that was in force.
    let newest_first = changes.iter().rev();
    let current = newest_first.take_while(|entry| {
        entry.problem.is_some() || !matches!(entry.change, Change::KeyRetired(_))
    });
    for entry in current {
        if let Some(problem) = &entry.problem {
            bail!(
                "entry {} of the log of changes does not verify: {problem}",
                entry.seq
            );
        }
    }
    Ok(true)
}

async fn check_keys(place: &Place, store: Option<&Store>) -> Checked {
    let Ok(location) = place.location() else {
        return warning("not checked, since the store's location is wrong");
    };
    let own = location.public_key()?;
    let trusted = match store {
        Some(store) => store.trusted_keys().await?,
        None => location.trusted_keys()?,
    };
    if let Some(own) = own {
        ensure!(
            trusted.contains(own),
            "the key {own} is retired, and signs nothing new; set {} to the current one",
            SigningKey::VARIABLE
        );
    }
    let is_sealed = match store {
        Some(store) => check_signatures(store, !trusted.keys().is_empty()).await?,
        None => false,
    };
    if is_sealed && own.is_none() {
        return warning(format_args!(
            "there is no key to sign with here, so a runner starts only if it has a `Signer`; else set {}",
            SigningKey::VARIABLE
        ));
    }
    if matches!(location, Location::Postgres(_)) && SigningKey::from_env()?.is_none() {
        return warning(format_args!(
            "{} is not set, so each machine makes a key of its own, and takes up no run of another's.\n\
             Give every worker the same one; `openssl rand -hex 32` makes it.",
            SigningKey::VARIABLE
        ));
    }
    match own {
        Some(key) => ok(format_args!(
            "signs with {key}, and trusts {}",
            count(trusted.keys().len(), "key")
        )),
        None => warning(format_args!(
            "none yet; the first runner makes one, or set {}",
            SigningKey::VARIABLE
        )),
    }
}

fn check_policy() -> Checked {
    let Some(path) = Policy::path_from_env() else {
        return warning(
            "no toolgate.toml, so the built-in rules deny every side effect; run `toolgate init`",
        );
    };
    let policy = Policy::load(&path)?;
    let needs_stage0 = policy
        .required_gates()
        .iter()
        .any(|gate| gate.eq_ignore_ascii_case("stage0"));
    ensure!(
        !needs_stage0 || has_stage0(),
        "{} requires the gate stage0; set STAGE0_API_KEY",
        path.display()
    );
    ok(format_args!(
        "{}, version {}",
        path.display(),
        policy.version()
    ))
}

fn check_settings() -> Checked {
    drop(RunnerBuilder::settings_from_env()?);
    TrustedKeys::from_variable(APPROVER_KEYS_VARIABLE)?;
    if std::env::var("TOOLGATE_MARKS").is_ok_and(|folder| folder.trim() == "memory") {
        return warning(
            "TOOLGATE_MARKS is `memory`, so a store that is put back during a restart goes unnoticed; name a folder",
        );
    }
    ok("the other TOOLGATE_ variables read")
}

/// The other checks have used these settings, and a runner would not.
fn check_dotenv(Dotenv { taken, ignored }: &Dotenv) -> Checked {
    let mut lines = Vec::new();
    if !taken.is_empty() {
        lines.push(format!("{} came from .env.", taken.join(", ")));
        lines.push(
            "The library and `toolgate mcp proxy` do not read that file; set these in their environment too.".into(),
        );
    }
    if !ignored.is_empty() {
        lines.push(format!(
            "Ignored, since only the shell may set them: {}.",
            ignored.join(", ")
        ));
    }
    if lines.is_empty() {
        ok("no setting came from it")
    } else {
        warning(lines.join("\n"))
    }
}

fn has_stage0() -> bool {
    std::env::var("STAGE0_API_KEY").is_ok_and(|key| !key.trim().is_empty())
}

async fn check_stage0() -> Checked {
    if !has_stage0() {
        return skipped("STAGE0_API_KEY");
    }
    let request = CheckRequest::new("Check that this key works, for `toolgate doctor`");
    Stage0::from_env()?
        .timeout(SERVICE_TIMEOUT)
        .check(&request)
        .await?;
    ok("it answered one check")
}

async fn check_provably() -> Checked {
    if !Provably::is_configured() {
        return skipped("PROVABLY_API_KEY");
    }
    Provably::from_env()?
        .timeout(SERVICE_TIMEOUT)
        .check()
        .await?;
    ok("the table and its registration are there")
}
