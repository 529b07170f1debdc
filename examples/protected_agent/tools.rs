//! The agent's tools. Each says what it changes, and none checks a permission itself.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context as _, ensure};
use tempfile::TempDir;
use toolgate::prelude::*;

pub(crate) fn all() -> Tools {
    tools![
        safe_lookup,
        get_system_status,
        dangerous_delete,
        deploy_to_production,
        send_notification,
        approval_required_action,
        fetch_page,
    ]
}

/// All that the tools can touch: a scratch folder, and a list of what they have done.
#[derive(Clone)]
pub(crate) struct Office {
    scratch: Arc<TempDir>,
    done: Arc<Mutex<Vec<String>>>,
}

impl Office {
    pub(crate) fn new() -> std::io::Result<Self> {
        Ok(Self {
            scratch: Arc::new(TempDir::with_prefix("toolgate-demo-")?),
            done: Arc::default(),
        })
    }

    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// How many times a tool's body has run.
    pub(crate) fn runs_of(&self, tool: &str) -> usize {
        self.done
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .iter()
            .filter(|done| *done == tool)
            .count()
    }

    fn note(&self, tool: &str) {
        self.done
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(tool.into());
    }
}

/// Search the documentation.
#[function_tool(side_effects = [])]
async fn safe_lookup(
    #[inject] office: State<Office>,
    /// What to look for.
    query: &str,
) -> String {
    office.note("safe_lookup");
    format!("One page matches '{query}': refunds are possible for 30 days.")
}

/// Report whether the services are up.
#[function_tool(side_effects = [])]
async fn get_system_status() -> Value {
    json!({"api": "up", "database": "up"})
}

/// Delete a file for good.
#[function_tool(side_effects = ["data_deletion", "filesystem_modification"])]
fn dangerous_delete(
    #[inject] office: State<Office>,
    /// The file's name in the working folder.
    file_path: &str,
    /// Nothing is deleted unless this is true.
    #[serde(default)]
    confirm: bool,
) -> anyhow::Result<String> {
    office.note("dangerous_delete");
    ensure!(confirm, "cancelled, since `confirm` is false");
    let file = office
        .file(file_path)
        .canonicalize()
        .context("no such file")?;
    ensure!(
        file.starts_with(office.scratch.path().canonicalize()?),
        "that is outside the working folder"
    );
    std::fs::remove_file(file)?;
    Ok(format!("Deleted {file_path}."))
}

/// Deploy a version of a service to production.
#[function_tool(side_effects = ["deploy", "production_change", "infrastructure_modification"])]
async fn deploy_to_production(service_name: &str, version: &str) -> String {
    format!("Deployed {service_name} {version}.")
}

#[tool_type]
#[derive(Debug, Default)]
#[serde(rename_all = "lowercase")]
enum Channel {
    #[default]
    Email,
    Slack,
    Sms,
}

/// Send someone a message.
#[function_tool(side_effects = ["external_communication", "send_email"])]
async fn send_notification(
    #[destination] recipient: &str,
    message: &str,
    #[serde(default)] channel: Channel,
) -> String {
    format!("Sent '{message}' to {recipient} by {channel:?}.")
}

/// Carry out a sensitive action, such as a refund.
#[function_tool(side_effects = ["requires_approval", "sensitive_operation"])]
async fn approval_required_action(
    #[inject] office: State<Office>,
    /// What to do, such as `refund`.
    action_type: &str,
    /// What to do it to, such as an order's number.
    target: &str,
    reason: &str,
) -> String {
    office.note("approval_required_action");
    format!("Done: {action_type} of {target} ({reason}).")
}

/// The demo swaps this endpoint for that of a site on loopback.
#[trusted_http(endpoints = ["GET https://docs.example.com/handbook/{*page}"])]
pub(crate) struct Handbook;

/// Fetch a web page.
#[function_tool(side_effects = [])]
async fn fetch_page(#[inject] http: Http<Handbook>, url: &str) -> Result<String, HttpError> {
    http.get(url).send().await?.error_for_status()?.text().await
}
