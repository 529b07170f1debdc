//! What a server lists, beside what is pinned.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;

use rmcp::model;
use serde_json::{Value, json};

use super::call::{GET_PROMPT, READ_RESOURCE};
use super::link::Link;
use super::peer::{Outgoing, Peer};
use crate::journal::StoreError;
use crate::mcp::McpError;
use crate::mcp::protocol::{Object, answered_with};
use crate::record::{Digest, Json};
use crate::tool::parse_strictly;

const MAX_PAGES: usize = 100;
const MAX_TOOLS: usize = 1000;
const MAX_LISTED_BYTES: usize = 8 << 20;
const MAX_TOOL_NAME: usize = 128;
/// A server's instructions reach the model as its descriptions do, so they are pinned under a name that no tool has.
const INSTRUCTIONS: &str = "(instructions)";
/// No model reads these parts of a tool, and servers keep things in them that change by themselves.
const NOT_PINNED: [&str; 2] = ["_meta", "execution"];

/// What becomes of a tool that has no pin, on a server that has some.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum NewTools {
    /// It is a change, and waits for someone to accept it.
    Wait,
    Pin,
}

/// What a server offers.
#[derive(Default)]
pub(crate) struct Listing {
    pub(super) tools: Vec<Listed>,
    /// The tools that cannot be used, and why.
    pub(super) unusable: BTreeMap<String, Unusable>,
    pub(crate) capabilities: Object,
    /// The pinned ones.
    pub(crate) instructions: Option<String>,
    /// Nothing of the server was pinned before this listing.
    pub(super) is_first_sight: bool,
}

/// Why a tool is left out.
pub(super) struct Unusable {
    /// In toolgate's own words, so that a model may read it.
    pub(super) cause: String,
    /// For the log alone, since it may quote what the server wrote and nobody has accepted.
    pub(super) detail: Option<String>,
}

impl Unusable {
    pub(super) fn because(cause: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            detail: None,
        }
    }

    pub(super) fn with_detail(cause: &str, detail: impl Display) -> Self {
        Self {
            cause: cause.into(),
            detail: Some(detail.to_string()),
        }
    }

    pub(super) fn not_valid(detail: impl Display) -> Self {
        Self::with_detail("its definition is not valid", detail)
    }
}

pub(super) struct Listed {
    /// The definition as the server wrote it.
    pub(super) written: Object,
    pub(super) current: Version,
    /// `None` if the server added it later, and nobody has accepted that.
    pub(super) pinned: Option<Version>,
}

/// One definition of a tool, as far as it is pinned.
pub(super) struct Version {
    pub(super) tool: model::Tool,
    pub(super) json: Value,
    pub(super) digest: Digest,
}

impl Listing {
    pub(super) fn get(&self, name: &str) -> Option<&Listed> {
        self.tools
            .iter()
            .find(|listed| listed.current.tool.name == name)
    }

    pub(crate) fn has(&self, capability: &str) -> bool {
        self.capabilities.get(capability).is_some()
    }

    /// The tools that wait for someone to accept them.
    pub(crate) fn changed(&self) -> impl Iterator<Item = &str> {
        let changed = self.tools.iter().filter(|listed| !listed.is_as_pinned());
        changed.map(|listed| &*listed.current.tool.name)
    }

    pub(super) async fn read(
        link: &Link,
        peer: &Peer,
        new_tools: NewTools,
    ) -> Result<Self, McpError> {
        let greeting = peer
            .greeting
            .get()
            .ok_or_else(|| link.error("did not introduce itself"))?;
        let mut listing = Self {
            capabilities: greeting.capabilities.clone(),
            ..Self::default()
        };
        if listing.has("tools") {
            for written in read_pages(link, peer).await? {
                listing.add(&written);
            }
        }
        let instructions = link.secrets.scrub_text(greeting.instructions.clone());
        listing.pin(link, instructions, new_tools).await?;
        Ok(listing)
    }

    /// A tool that is not usable costs only itself.
    fn add(&mut self, written: &Json) {
        let named = Object::of(written)
            .ok()
            .and_then(|fields| fields.text("name"));
        let name = named
            .unwrap_or_else(|| format!("number {}", self.tools.len() + self.unusable.len() + 1));
        let listed_before = self
            .tools
            .extract_if(.., |other| other.current.tool.name == name)
            .count();
        let listed = if listed_before > 0 || self.unusable.contains_key(&name) {
            Err(Unusable::because("the server lists it twice"))
        } else {
            Listed::read(written)
        };
        match listed {
            Ok(listed) => self.tools.push(listed),
            Err(problem) => drop(self.unusable.insert(name, problem)),
        }
    }

    async fn pin(
        &mut self,
        link: &Link,
        instructions: String,
        new_tools: NewTools,
    ) -> Result<(), StoreError> {
        let Link {
            store,
            name: server,
            ..
        } = link;
        let settings = store.settings().await?;
        let pinned = settings.pins.keys().filter(|(other, _)| other == server);
        let known: HashSet<_> = pinned.map(|(_, tool)| tool).collect();
        self.is_first_sight = known.is_empty();
        let definitions = self.tools.iter().map(|listed| {
            (
                listed.current.tool.name.to_string(),
                listed.current.json.clone(),
            )
        });
        let mut definitions: Vec<_> = definitions.collect();
        if !self.is_first_sight && new_tools == NewTools::Wait {
            // Pinned as nothing, a new tool differs from its pin as any changed one does.
            let added = definitions.iter().filter(|(name, _)| !known.contains(name));
            let added: Vec<_> = added.map(|(name, _)| (name.clone(), Value::Null)).collect();
            if !added.is_empty() {
                store.pin_tools(server, added).await?;
            }
        }
        definitions.push((INSTRUCTIONS.into(), json!({"description": instructions})));

        let mut pins = store.pin_tools(server, definitions).await?;
        // Pins come back in the order given, so the instructions' is last.
        let instructions = pins
            .pop()
            .and_then(|pin| Some(pin.definition["description"].as_str()?.to_owned()));
        self.instructions = instructions.filter(|text| !text.is_empty());
        for (listed, pin) in self.tools.iter_mut().zip(pins) {
            if !pin.definition.is_null() {
                listed.pinned = Some(Version::of(pin.definition).map_err(StoreError::damaged)?);
            }
        }
        Ok(())
    }
}

async fn read_pages(link: &Link, peer: &Peer) -> Result<Vec<Json>, McpError> {
    let mut tools = Vec::new();
    let mut bytes = 0;
    let mut params = Object::default();
    for _ in 0..MAX_PAGES {
        let request = Outgoing::new("tools/list", params.clone(), link.timeouts);
        let reply = link
            .request(peer, request)
            .await
            .map_err(|failed| link.error(failed))?;
        let page = reply.map_err(|error| link.error(answered_with(&error)))?;
        let page = Object::of(&page).unwrap_or_default();
        let listed: Vec<Json> = page
            .read("tools")
            .ok_or_else(|| link.error("gave something other than a list of tools"))?;
        for tool in listed {
            bytes += tool.get().len();
            tools.push(link.secrets.scrub_json(tool));
            if tools.len() > MAX_TOOLS || bytes > MAX_LISTED_BYTES {
                return Err(link.error(format_args!(
                    "lists more than {MAX_TOOLS} tools or {MAX_LISTED_BYTES} bytes"
                )));
            }
        }
        match page.text("nextCursor").filter(|cursor| !cursor.is_empty()) {
            Some(cursor) => params.set("cursor", cursor.as_str()),
            None => return Ok(tools),
        }
    }
    Err(link.error(format_args!(
        "lists its tools on more than {MAX_PAGES} pages"
    )))
}

impl Listed {
    fn read(written: &Json) -> Result<Self, Unusable> {
        // A key that is there twice would let a client read another description than the one that is pinned.
        let whole = parse_strictly(written.get()).map_err(Unusable::not_valid)?;
        let invalid = |error: serde_json::Error| Unusable::not_valid(error);
        let mut tool: model::Tool = serde::Deserialize::deserialize(&whole).map_err(invalid)?;
        check_name(&tool.name).map_err(Unusable::because)?;
        tool.meta = None;
        let mut pinned = json!(tool);
        for (key, value) in whole.as_object().into_iter().flatten() {
            if pinned.get(key).is_none() && !value.is_null() && !NOT_PINNED.contains(&key.as_str())
            {
                pinned[key] = value.clone();
            }
        }
        Ok(Self {
            written: Object::of(written).map_err(invalid)?,
            current: Version::of(pinned).map_err(invalid)?,
            pinned: None,
        })
    }

    pub(super) fn is_as_pinned(&self) -> bool {
        self.pinned
            .as_ref()
            .is_some_and(|pinned| pinned.digest == self.current.digest)
    }
}

fn check_name(name: &str) -> Result<(), String> {
    if name.len() > MAX_TOOL_NAME {
        return Err(format!(
            "its name is longer than the limit of {MAX_TOOL_NAME} bytes"
        ));
    }
    if [INSTRUCTIONS, READ_RESOURCE, GET_PROMPT].contains(&name) || name.contains(char::is_control)
    {
        return Err("its name is reserved, or has a control character".into());
    }
    Ok(())
}

impl Version {
    fn of(mut json: Value) -> serde_json::Result<Self> {
        json.sort_all_objects();
        Ok(Self {
            tool: serde::Deserialize::deserialize(&json)?,
            digest: Digest::of(json.to_string().as_bytes()),
            json,
        })
    }

    pub(super) fn claims_to_read(&self) -> bool {
        self.json["annotations"]["readOnlyHint"] == true
    }
}
