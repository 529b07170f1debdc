//! `toolgate endpoints`: the index of what agents may reach.

use anyhow::{Context, ensure};
use serde_json::json;
use toolgate::http::{Admission, EndpointIndex, Method, Url};
use toolgate::journal::EndpointEntry;
use toolgate::record::Overlap;
use toolgate::{Endpoint, Store};

use crate::output::{self, Output, Table};
use crate::place::Place;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Add entries, or make revoked ones active again
    Add(Entries),
    /// List every entry, active and revoked
    List,
    /// Block what entries match; running agents obey within a second
    Revoke(Entries),
    /// Take entries out, so that they neither allow nor block anything
    Remove(Entries),
    /// Say whether the index lets a request out, without sending it
    Check {
        /// `[METHOD] URL`; the method is GET if left out
        #[arg(required = true, num_args = 1..=2)]
        request: Vec<String>,
    },
}

#[derive(clap::Args)]
pub(crate) struct Entries {
    /// `[METHOD] scheme://host[:port]/path`, with `{name}` for a segment and `{*rest}` for the remainder
    #[arg(required = true, value_name = "ENTRY")]
    words: Vec<String>,
}

impl Command {
    pub(crate) async fn run(self, place: &Place, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Add(entries) => {
                let endpoints = entries.parse()?;
                let store = place.open_or_create().await?;
                for endpoint in &endpoints {
                    store.add_endpoint(endpoint).await?;
                }
                list(&store, |entry| endpoints.contains(&entry.endpoint), output).await
            }
            Self::List => list(&place.open_to_read().await?, |_| true, output).await,
            Self::Revoke(entries) => {
                let endpoints = entries.parse()?;
                let store = place.open_existing().await?;
                let known = store.endpoints().await?;
                for endpoint in &endpoints {
                    store.revoke_endpoint(endpoint).await?;
                    if !known.iter().any(|entry| entry.endpoint == *endpoint) {
                        output::note(format_args!(
                            "warning: {endpoint} was not an entry. What it matches is now blocked; check the spelling."
                        ));
                    }
                }
                note_overlaps(&known, &endpoints, "also blocks");
                list(&store, |entry| endpoints.contains(&entry.endpoint), output).await
            }
            Self::Remove(entries) => {
                let endpoints = entries.parse()?;
                let store = place.open_existing().await?;
                let known = store.endpoints().await?;
                for endpoint in &endpoints {
                    store.remove_endpoint(endpoint).await?;
                }
                let mut revoked = endpoints.clone();
                revoked.retain(|endpoint| {
                    known
                        .iter()
                        .any(|entry| entry.endpoint == *endpoint && entry.revoked_at.is_some())
                });
                note_overlaps(&known, &revoked, "no longer blocks");
                output.show(&json!({"removed": endpoints}), || {
                    endpoints
                        .iter()
                        .map(|endpoint| format!("Removed {endpoint}"))
                        .collect::<Vec<_>>()
                })
            }
            Self::Check { request } => {
                check(&place.open_to_read().await?, &request.join(" "), output).await
            }
        }
    }
}

impl Entries {
    /// A method may be an argument of its own, as it is when the entry is not quoted.
    fn parse(&self) -> anyhow::Result<Vec<Endpoint>> {
        let entries = self.words.split_inclusive(|word| word.contains("://"));
        entries.map(|words| Ok(words.join(" ").parse()?)).collect()
    }
}

/// What an entry does, with the revoked ones beside it.
#[derive(Clone, Copy)]
pub(crate) enum Standing<'a> {
    Active,
    PartlyBlocked(&'a Endpoint),
    Blocked(&'a Endpoint),
    Revoked,
}

impl<'a> Standing<'a> {
    pub(crate) fn of(entry: &EndpointEntry, all: &'a [EndpointEntry]) -> Self {
        if entry.revoked_at.is_some() {
            return Self::Revoked;
        }
        match entry.blockers(all).first() {
            Some(&(Overlap::Whole, blocker)) => Self::Blocked(blocker),
            Some(&(_, blocker)) => Self::PartlyBlocked(blocker),
            None => Self::Active,
        }
    }

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::PartlyBlocked(_) => "partly blocked",
            Self::Blocked(_) => "blocked",
            Self::Revoked => "revoked",
        }
    }

    pub(crate) fn blocker(self) -> Option<&'a Endpoint> {
        match self {
            Self::PartlyBlocked(blocker) | Self::Blocked(blocker) => Some(blocker),
            Self::Active | Self::Revoked => None,
        }
    }
}

/// Names the other active entries that revoking `endpoints` reaches.
fn note_overlaps(known: &[EndpointEntry], endpoints: &[Endpoint], verb: &str) {
    let is_other =
        |entry: &&EndpointEntry| entry.revoked_at.is_none() && !endpoints.contains(&entry.endpoint);
    for other in known.iter().filter(is_other).map(|entry| &entry.endpoint) {
        for endpoint in endpoints {
            let share = match other.blocked_by(endpoint) {
                Overlap::None => continue,
                Overlap::Part => "part of ",
                Overlap::Whole => "",
            };
            output::note(format_args!("warning: {endpoint} {verb} {share}{other}"));
        }
    }
}

#[derive(serde::Serialize)]
struct Listed<'a> {
    #[serde(flatten)]
    entry: &'a EndpointEntry,
    status: &'static str,
    blocked_by: Option<&'a Endpoint>,
}

async fn list(
    store: &Store,
    shown: impl Fn(&EndpointEntry) -> bool,
    output: Output,
) -> anyhow::Result<()> {
    let entries = store.endpoints().await?;
    let mut listed = Vec::new();
    for entry in entries.iter().filter(|entry| shown(entry)) {
        let standing = Standing::of(entry, &entries);
        listed.push(Listed {
            entry,
            status: standing.as_str(),
            blocked_by: standing.blocker(),
        });
    }
    output.show(&listed, || {
        let mut table = Table::new(
            ["STATUS", "SOURCE", "SINCE", "ENDPOINT"],
            "The index is empty, so every request is blocked.",
        );
        for Listed {
            entry,
            status,
            blocked_by,
        } in &listed
        {
            let since = entry.revoked_at.unwrap_or(entry.added_at);
            let blocker = blocked_by.map(|blocker| format!(" (by {blocker})"));
            let source = if entry.is_only_declared {
                "client"
            } else {
                "operator"
            };
            table.row([
                status,
                &source,
                &since,
                &format!("{}{}", entry.endpoint, blocker.unwrap_or_default()),
            ]);
        }
        table
    })
}

async fn check(store: &Store, request: &str, output: Output) -> anyhow::Result<()> {
    const FORM: &str = "a request is `[METHOD] URL`, such as GET https://api.example.com/users/7";
    let (method, url) = request.trim().split_once(' ').unwrap_or(("GET", request));
    let method: Method = method.to_ascii_uppercase().parse().context(FORM)?;
    let path = toolgate::record::check_path(url.trim());
    let url: Url = url.parse().context(FORM)?;
    let index = EndpointIndex::load(store).await?;
    let admission = index.check(method.as_str(), &url);
    let (status, entry, line) = match admission {
        Admission::Allowed(_) if let Err(problem) = path => {
            ("refused", None, format!("BLOCKED. {problem}"))
        }
        Admission::Allowed(entry) => ("allowed", Some(entry), format!("ALLOWED by {entry}")),
        Admission::Revoked(entry) => (
            "revoked",
            Some(entry),
            format!("BLOCKED by the revoked entry {entry}"),
        ),
        Admission::Unlisted => ("unlisted", None, "BLOCKED, since no entry matches".into()),
    };
    let is_allowed = admission.is_allowed() && path.is_ok();
    output.show(
        &json!({"allowed": is_allowed, "status": status, "entry": entry}),
        || [line],
    )?;
    ensure!(is_allowed, "the index does not let this request out");
    Ok(())
}
