//! The resources and prompts of the servers behind a proxy: their lists, and which server a request for one goes to.
//!
//! Reading a resource and getting a prompt are calls, which the gates judge. Lists and completions are not judged, but
//! they hold what a third party may have written, so they are recorded and taint the session.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;

use super::gated::explain_error;
use super::methods::internal;
use super::request::Request;
use crate::mcp::client::{GET_PROMPT, Link, READ_RESOURCE, path_of};
use crate::mcp::protocol::{Object, Reply, answered_with, code, error};
use crate::record::{Json, ToolCall};

/// For each server, when the lists of several are joined.
const MAX_PAGES: usize = 100;
const MAX_LISTED_BYTES: usize = 8 << 20;

/// A list that is passed on.
struct Kind {
    method: &'static str,
    capability: &'static str,
    /// Where its result has the items.
    items: &'static str,
    /// What names an item.
    key: &'static str,
}

const RESOURCES: Kind = Kind {
    method: "resources/list",
    capability: "resources",
    items: "resources",
    key: "uri",
};
const TEMPLATES: Kind = Kind {
    method: "resources/templates/list",
    capability: "resources",
    items: "resourceTemplates",
    key: "uriTemplate",
};
const PROMPTS: Kind = Kind {
    method: "prompts/list",
    capability: "prompts",
    items: "prompts",
    key: "name",
};

/// An item of a list that joins those of several servers.
#[derive(Clone)]
struct Owned {
    /// What the client knows it by.
    shown: String,
    /// What its server does.
    own: String,
    link: Arc<Link>,
}

/// The items of each list, by its method, as of the last time that it was joined.
#[derive(Default)]
pub(super) struct Owners(Mutex<HashMap<&'static str, Vec<Owned>>>);

impl Owners {
    fn find(&self, kind: &Kind, shown: &str) -> Option<Owned> {
        self.0
            .lock()
            .get(kind.method)?
            .iter()
            .find(|item| item.shown == shown)
            .cloned()
    }

    /// The server that lists this URI, or else the template that has the longest start in common with it, or else the
    /// only one that lists its scheme.
    fn of_resource(&self, uri: &str) -> Option<Arc<Link>> {
        if let Some(item) = self
            .find(&RESOURCES, uri)
            .or_else(|| self.find(&TEMPLATES, uri))
        {
            return Some(item.link);
        }
        let lists = self.0.lock();
        let items = |kind: &Kind| lists.get(kind.method).into_iter().flatten();
        let fixed_start = |item: &Owned| item.own.find('{').unwrap_or(item.own.len());
        let fitting =
            items(&TEMPLATES).filter(|item| uri.starts_with(&item.own[..fixed_start(item)]));
        if let Some(item) = fitting.rev().max_by_key(|item| fixed_start(item)) {
            return Some(item.link.clone());
        }
        let scheme = &uri[..=uri.find(':')?];
        let mut with_scheme = items(&RESOURCES)
            .chain(items(&TEMPLATES))
            .filter(|item| item.own.starts_with(scheme));
        let first = with_scheme.next()?;
        with_scheme
            .all(|item| item.link.name == first.link.name)
            .then(|| first.link.clone())
    }
}

impl Request {
    fn links_with(&self, capability: &str) -> Result<Vec<Arc<Link>>, Json> {
        let mut links = self.server().links.clone();
        links.retain(|link| link.listing().has(capability));
        if links.is_empty() {
            return Err(self.no_such_method());
        }
        Ok(links)
    }

    fn no_such_method(&self) -> Json {
        error(
            code::NO_SUCH_METHOD,
            format_args!("this server has no method {:.100}", self.method),
        )
    }

    /// The members of its parameters that have these names. Any other could mean something that no gate has seen.
    fn params_named(&self, names: &[&str]) -> Object {
        let known = self
            .params
            .members()
            .filter(|(name, _)| names.contains(name));
        known
            .map(|(name, value)| (name.to_owned(), value.clone()))
            .collect()
    }

    /// Answers a request for a list or a completion.
    pub(super) async fn relay(&self) -> Reply {
        if self.method == "completion/complete" {
            return self.complete().await;
        }
        let kind = [RESOURCES, TEMPLATES, PROMPTS]
            .into_iter()
            .find(|kind| kind.method == self.method);
        let kind = kind.ok_or_else(|| self.no_such_method())?;
        let params = self.params_named(&["cursor"]);
        let reply = match &self.links_with(kind.capability)?[..] {
            [only] => only
                .relay(kind.method, params.clone(), self)
                .await
                .unwrap_or_else(|failure| Err(internal(failure))),
            several => {
                let items = self.join_lists(&kind, several).await;
                Ok(Object::default()
                    .with(kind.items, Json::encode(&items).map_err(internal)?)
                    .into())
            }
        };
        // Clients ask for every list when they connect, and one with nothing in it says nothing.
        let fields = reply
            .as_ref()
            .ok()
            .and_then(|result| Object::of(result).ok());
        let is_empty = fields.is_some_and(|fields| {
            fields
                .read::<Vec<Json>>(kind.items)
                .is_some_and(|items| items.is_empty())
        });
        let is_unknown = reply
            .as_ref()
            .err()
            .and_then(|error| Object::of(error).ok()?.read("code"))
            == Some(code::NO_SUCH_METHOD);
        if is_unknown {
            return Err(self.no_such_method());
        }
        if is_empty {
            return reply;
        }
        self.record(kind.method, &params.into(), reply)
            .await
            .map_err(internal)?
    }

    /// A server that fails costs only its own items. A prompt whose name is taken gets its server's name before it.
    async fn join_lists(&self, kind: &Kind, links: &[Arc<Link>]) -> Vec<Object> {
        let lists =
            futures_util::future::join_all(links.iter().map(|link| self.read_list(kind, link)))
                .await;
        let mut joined = Vec::new();
        let mut owners = Vec::new();
        let mut taken = std::collections::HashSet::new();
        for (link, list) in links.iter().zip(lists) {
            for item in list
                .inspect_err(|problem| tracing::warn!("{problem}"))
                .unwrap_or_default()
            {
                let Some(own) = item.text(kind.key) else {
                    continue;
                };
                let mut shown = own.clone();
                if kind.method == PROMPTS.method && taken.contains(&shown) {
                    shown = format!("{}_{own}", link.name);
                }
                if taken.insert(shown.clone()) {
                    joined.push(item.with(kind.key, shown.as_str()));
                    owners.push(Owned {
                        shown,
                        own,
                        link: link.clone(),
                    });
                }
            }
        }
        self.server().owners.0.lock().insert(kind.method, owners);
        joined
    }

    async fn read_list(
        &self,
        kind: &Kind,
        link: &Link,
    ) -> Result<Vec<Object>, crate::mcp::McpError> {
        let mut items = Vec::new();
        let mut params = Object::default();
        let mut bytes = 0;
        for _ in 0..MAX_PAGES {
            let page = match link.relay(kind.method, params.clone(), self).await? {
                Ok(page) => page,
                Err(error)
                    if Object::of(&error)
                        .is_ok_and(|error| error.read("code") == Some(code::NO_SUCH_METHOD)) =>
                {
                    return Ok(items);
                }
                Err(error) => return Err(link.error(answered_with(&error))),
            };
            bytes += page.get().len();
            if bytes > MAX_LISTED_BYTES {
                break;
            }
            let page = Object::of(&page).unwrap_or_default();
            let listed: Vec<Json> = page.read(kind.items).unwrap_or_default();
            items.extend(listed.iter().filter_map(|item| Object::of(item).ok()));
            match page.text("nextCursor").filter(|cursor| !cursor.is_empty()) {
                Some(cursor) => params.set("cursor", cursor.as_str()),
                None => return Ok(items),
            }
        }
        Err(link.error(format_args!(
            "lists its {} on more than {MAX_PAGES} pages or {MAX_LISTED_BYTES} bytes",
            kind.capability
        )))
    }

    async fn owner_of_resource(&self, uri: &str) -> Result<Arc<Link>, Json> {
        let links = self.links_with(RESOURCES.capability)?;
        if let [only] = &links[..] {
            return Ok(only.clone());
        }
        let owners = &self.server().owners;
        if owners.find(&RESOURCES, uri).is_none() {
            tokio::join!(
                self.join_lists(&RESOURCES, &links),
                self.join_lists(&TEMPLATES, &links)
            );
        }
        let owner = owners.of_resource(uri);
        owner.ok_or_else(|| {
            error(
                code::INVALID_PARAMS,
                format_args!("no server is known to have the resource {uri:.200}"),
            )
        })
    }

    /// The server of a prompt, and the prompt's name there.
    async fn owner_of_prompt(&self, name: &str) -> Result<(Arc<Link>, String), Json> {
        let links = self.links_with(PROMPTS.capability)?;
        if let [only] = &links[..] {
            return Ok((only.clone(), name.to_owned()));
        }
        let owners = &self.server().owners;
        if owners.find(&PROMPTS, name).is_none() {
            self.join_lists(&PROMPTS, &links).await;
        }
        let owner = owners
            .find(&PROMPTS, name)
            .map(|item| (item.link, item.own));
        owner.ok_or_else(|| {
            error(
                code::INVALID_PARAMS,
                format_args!("no server has the prompt {name:.200}"),
            )
        })
    }

    /// A request for a resource or a prompt, as the call that the gates are asked about.
    pub(super) async fn as_call(&self) -> Result<ToolCall, Json> {
        let text = |key: &str| {
            self.params.text(key).ok_or_else(|| {
                error(
                    code::INVALID_PARAMS,
                    format_args!("the request needs a `{key}`"),
                )
            })
        };
        let (link, arguments) = if self.method == READ_RESOURCE {
            let uri = text("uri")?;
            path_of(&uri).map_err(|problem| error(code::INVALID_PARAMS, problem))?;
            (
                self.owner_of_resource(&uri).await?,
                self.params_named(&["uri"]),
            )
        } else {
            let (link, own) = self.owner_of_prompt(&text("name")?).await?;
            (
                link,
                self.params_named(&["name", "arguments"])
                    .with("name", own.as_str()),
            )
        };
        let tools = self.server().tools().await.map_err(internal)?;
        let name = tools
            .name_of(&link, &self.method)
            .ok_or_else(|| self.no_such_method())?;
        Ok(ToolCall::new("", name, Json::from(arguments)))
    }

    /// A client asks at each key that its user types, so no person can be asked. Completions tell what there is to read,
    /// so they are given only where the operator has labelled that reading.
    async fn complete(&self) -> Reply {
        self.links_with("completions")?;
        let mut reference = self.params.object("ref");
        let (link, method) = match (
            reference.text("type").as_deref(),
            reference.text("uri"),
            reference.text("name"),
        ) {
            (Some("ref/resource"), Some(uri), None) => {
                (self.owner_of_resource(&uri).await?, READ_RESOURCE)
            }
            (Some("ref/prompt"), None, Some(name)) => {
                let (link, own) = self.owner_of_prompt(&name).await?;
                reference.set("name", own.as_str());
                (link, GET_PROMPT)
            }
            _ => {
                return Err(error(
                    code::INVALID_PARAMS,
                    "the request's `ref` names neither a prompt nor a resource",
                ));
            }
        };
        if link
            .table
            .tools
            .get(method)
            .is_none_or(|labels| !labels.side_effects.is_empty())
        {
            return Ok(Json::from(&json!({"completion": {"values": []}})));
        }
        // What cannot be recorded is not asked for.
        let session = self.connection.session.clone();
        let checked = self
            .server()
            .requests
            .spawn(async move { session.check_open().await })
            .await;
        checked
            .map_err(internal)?
            .map_err(|problem| internal(explain_error(&problem)))?;
        let params = self
            .params_named(&["ref", "argument", "context"])
            .with("ref", reference);
        let reply = link
            .relay(&self.method, params.clone(), self)
            .await
            .unwrap_or_else(|failure| Err(internal(failure)));
        self.record(&self.method, &params.into(), reply)
            .await
            .map_err(internal)?
    }
}
