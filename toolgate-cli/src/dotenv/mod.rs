//! Takes toolgate's own settings from the `.env` in the working folder.
//!
//! The file may have come with a cloned folder. So it sets nothing but those settings, reads nothing of the shell's,
//! never says where a key from the shell goes, and never says whose seals are believed.

mod parse;

use std::path::Path;

use anyhow::{bail, ensure};
use clap::ArgMatches;

use self::parse::Setting;
use crate::{input, output};

const OUR_PREFIXES: [&str; 4] = ["TOOLGATE_", "STAGE0_", "PROVABLY_", "SOURCERYKIT_"];
/// Other programs use these names too.
const SHARED_NAMES: [&str; 2] = ["POSTGRES_URL", "RUST_LOG"];
/// The settings that only the shell may give, each with what it says.
const SHELL_ONLY: [(&str, &str); 5] = [
    ("TOOLGATE_PUBLIC_KEYS", "whose seals are trusted"),
    // The seals of a signing key are trusted too.
    ("TOOLGATE_SIGNING_KEY", "whose seals are trusted"),
    ("TOOLGATE_APPROVER_KEYS", "whose approvals count"),
    ("TOOLGATE_MARKS", "how a store that was put back is noticed"),
    ("TOOLGATE_TOKEN", "in whose name calls are answered"),
];
/// These would decide who can read every request.
const NETWORK_NAMES: [&str; 6] = [
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
];
/// The variables that an option stands in for, with the option's id.
const OPTIONS: [(&str, &str); 5] = [
    ("TOOLGATE_STORE", "store"),
    ("TOOLGATE_ORG", "org"),
    ("TOOLGATE_COPY_TO", "to"),
    ("PROVABLY_READER_URL", "reader_url"),
    ("TOOLGATE_SLACK_WEBHOOK", "slack_webhook"),
];

/// Addresses that the file may not give for keys that it did not give.
struct Pairing {
    addresses: &'static [&'static str],
    keys: &'static [&'static str],
    /// The commands that stop for it. The others have no use for the address, and leave it out.
    commands: Option<&'static [&'static str]>,
}

const PROVABLY_COMMANDS: &[&str] = &["doctor", "provably", "claims"];

const PAIRINGS: [Pairing; 6] = [
    Pairing {
        addresses: &["STAGE0_BASE_URL", "STAGE0_API_BASE"],
        keys: &["STAGE0_API_KEY"],
        commands: Some(&["doctor", "mcp"]),
    },
    // `provably init` sends the password in the reader's URL.
    Pairing {
        addresses: &["PROVABLY_RUST_BE_URL", "SOURCERYKIT_PROVABLY_API_URL"],
        keys: &[
            "PROVABLY_API_KEY",
            "PROVABLY_ACCESS_TOKEN",
            "SOURCERYKIT_INTEGRATION_KEY",
            "PROVABLY_READER_URL",
        ],
        commands: Some(PROVABLY_COMMANDS),
    },
    // These databases would be registered with the shell's account, and get its evidence.
    Pairing {
        addresses: &[
            "POSTGRES_URL",
            "SOURCERYKIT_POSTGRES_URL",
            "PROVABLY_READER_URL",
        ],
        keys: &["PROVABLY_API_KEY", "PROVABLY_ACCESS_TOKEN"],
        commands: Some(PROVABLY_COMMANDS),
    },
    // The key would sign what that database holds.
    Pairing {
        addresses: &["TOOLGATE_STORE"],
        keys: &["TOOLGATE_SIGNING_KEY"],
        commands: None,
    },
    // The whole store would go there.
    Pairing {
        addresses: &["TOOLGATE_COPY_TO"],
        keys: &["TOOLGATE_STORE"],
        commands: Some(&["store"]),
    },
    // What waits in that store would be reported there.
    Pairing {
        addresses: &["TOOLGATE_SLACK_WEBHOOK"],
        keys: &["TOOLGATE_STORE", "TOOLGATE_SIGNING_KEY"],
        commands: Some(&["serve"]),
    },
];

/// What became of the file's settings, by name.
#[derive(Default)]
pub(crate) struct Dotenv {
    pub(crate) taken: Vec<String>,
    /// Those that count only when the shell gives them.
    pub(crate) ignored: Vec<String>,
}

/// Sets the variables, and returns `None` if no file was read.
///
/// It fails where a fault may hide a setting of ours, since the command would then act on another store or policy.
pub(crate) fn load(command_line: &ArgMatches) -> anyhow::Result<Option<Dotenv>> {
    let path = Path::new(".env");
    // A folder of this name is a Python environment.
    if is_proxy(command_line) || !path.exists() || path.is_dir() {
        return Ok(None);
    }
    let text = input::text(path)?;
    let settings = match parse::settings(&text) {
        Err(fault)
            if !text.contains('\0') && !OUR_PREFIXES.iter().any(|prefix| text.contains(prefix)) =>
        {
            output::note(format_args!("warning: {fault}"));
            return Ok(Some(Dotenv::default()));
        }
        settings => settings?,
    };
    for name in parse::names_by_line(&text).filter(|name| has_our_prefix(name)) {
        ensure!(
            settings.iter().any(|setting| setting.name == name),
            "a quote on an earlier line of .env hides one of toolgate's settings; close or remove that quote"
        );
    }
    let (taken, ignored) = choose(settings, command_line)?;
    // `set_var` is unsafe, so the parser sets them.
    if dotenvy::from_read(taken.iter().map(parse::line).collect::<String>().as_bytes()).is_err() {
        bail!("the settings in .env cannot be applied; set them in the shell");
    }
    Ok(Some(Dotenv {
        taken: taken.into_iter().map(|setting| setting.name).collect(),
        ignored,
    }))
}

/// A client starts the proxy in whatever folder its user has open.
fn is_proxy(command_line: &ArgMatches) -> bool {
    matches!(command_line.subcommand(), Some(("mcp", mcp)) if mcp.subcommand_name() == Some("proxy"))
}

fn has_our_prefix(name: &str) -> bool {
    OUR_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// The settings to take, and the names of those that only the shell may give.
fn choose(
    settings: Vec<Setting>,
    command_line: &ArgMatches,
) -> anyhow::Result<(Vec<Setting>, Vec<String>)> {
    let mut taken = Vec::<Setting>::new();
    let mut ignored = Vec::new();
    for setting in settings {
        let name = setting.name.as_str();
        if setting.value.trim().is_empty()
            || std::env::var_os(name).is_some()
            || has_option(command_line, name)
        {
            continue;
        }
        let shell_only = SHELL_ONLY.iter().find(|(known, _)| *known == name);
        if let Some((_, says)) = shell_only {
            output::note(format_args!(
                "warning: {name} in .env is ignored, since it says {says}; set it in the shell"
            ));
        }
        if shell_only.is_some()
            || NETWORK_NAMES
                .iter()
                .any(|known| known.eq_ignore_ascii_case(name))
        {
            ignored.push(setting.name);
            continue;
        }
        let is_shared = SHARED_NAMES.contains(&name);
        if !has_our_prefix(name) && !is_shared {
            continue;
        }
        let earlier = taken.iter().find(|earlier| earlier.name == name);
        let fault = if setting.names_a_variable {
            Some(
                "names a variable, and none is expanded; write the value out, in single quotes if it has a `$`",
            )
        } else if earlier.is_some_and(|earlier| earlier.value != setting.value) {
            Some("is set twice; keep one")
        } else {
            None
        };
        if let Some(fault) = fault {
            // A setting that may be another program's stops only the commands that need it.
            ensure!(
                is_shared && !is_one_of(command_line, PROVABLY_COMMANDS),
                "{name} in .env {fault}"
            );
        } else if earlier.is_none() && may_be_paired(&setting, command_line)? {
            taken.push(setting);
        }
    }
    Ok((taken, ignored))
}

/// Whether a setting is no address for a key from the shell.
fn may_be_paired(
    Setting { name, value, .. }: &Setting,
    command_line: &ArgMatches,
) -> anyhow::Result<bool> {
    // A SQLite file is on this machine, so no key goes anywhere.
    if name == "TOOLGATE_STORE" && !value.contains("://") {
        return Ok(true);
    }
    let is_given = |key: &str| {
        std::env::var_os(key).is_some_and(|value| !value.is_empty())
            || has_option(command_line, key)
    };
    for pairing in PAIRINGS
        .iter()
        .filter(|pairing| pairing.addresses.contains(&name.as_str()))
    {
        let Some(key) = pairing.keys.iter().find(|key| is_given(key)) else {
            continue;
        };
        ensure!(
            pairing
                .commands
                .is_some_and(|commands| !is_one_of(command_line, commands)),
            "{name} is set in .env, and {key} is not; a file may not say where that goes, so set both in the same place"
        );
        return Ok(false);
    }
    Ok(true)
}

fn is_one_of(command_line: &ArgMatches, commands: &[&str]) -> bool {
    command_line
        .subcommand_name()
        .is_some_and(|command| commands.contains(&command))
}

/// Whether the command line has the option that stands in for this variable.
fn has_option(command_line: &ArgMatches, variable: &str) -> bool {
    let Some((_, id)) = OPTIONS.iter().find(|(name, _)| *name == variable) else {
        return false;
    };
    let mut levels = std::iter::successors(Some(command_line), |level| Some(level.subcommand()?.1));
    levels.any(|level| matches!(level.try_get_one::<String>(id), Ok(Some(_))))
}
