//! Turns what servers list into tools: named, labelled, and held to their pins.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use serde_json::{Value, json};
use toolgate_core::policy::{McpServers, legal_name};

use super::call::{GET_PROMPT, Labelled, READ_RESOURCE, UpstreamTool};
use super::link::Link;
use super::listing::{Listed, Listing, Unusable, Version};
use super::{ResultForm, arguments};
use crate::gate::policy::McpLabels;
use crate::guard::Needs;
use crate::mcp::McpError;
use crate::mcp::protocol::Object;
use crate::record::Json;
use crate::tool::nearest;
use crate::{ConfigError, Definition, InvalidTool, Policy, Tool, ToolSpec, Tools};

/// What some servers offer.
#[derive(Default)]
pub(crate) struct Catalog {
    pub(crate) tools: Vec<Offered>,
    /// What stands for reading a resource and getting a prompt, in the proxy.
    pub(crate) methods: Vec<Offered>,
    /// Why a tool is not offered, by the name that it would have.
    pub(crate) left_out: HashMap<String, String>,
    /// What it was made from, for each link.
    pub(crate) listings: Vec<Arc<Listing>>,
}

pub(crate) struct Offered {
    pub(crate) tool: Tool,
    pub(crate) link: Arc<Link>,
    /// Its name on the server.
    pub(crate) own_name: String,
    /// The definition that a client is shown, under that name.
    pub(crate) definition: Object,
}

/// Makes the tools of some servers, each from its pinned definition, so that no model reads a change unaccepted.
pub(crate) fn offer(
    policy: &Policy,
    links: &[Arc<Link>],
    form: ResultForm,
) -> Result<Catalog, McpError> {
    let tables = policy
        .mcp_servers()
        .into_iter()
        .map(|(name, server)| (name, server.tools));
    let mut servers = McpServers(tables.collect());
    servers.0.extend(
        links
            .iter()
            .map(|link| (link.name.clone(), link.table.tools.clone())),
    );
    let mut names = Names::new(servers.names());

    let mut catalog = Catalog::default();
    for link in links {
        let listing = link.listing();
        warn_of_idle_labels(link, &listing);
        catalog.add_tools(link, &listing, &mut names, form)?;
        if form == ResultForm::Whole {
            catalog.add_methods(link, &listing, &mut names)?;
        }
        catalog.listings.push(listing);
    }
    Ok(catalog)
}

impl Catalog {
    fn add_tools(
        &mut self,
        link: &Arc<Link>,
        listing: &Listing,
        names: &mut Names<'_>,
        form: ResultForm,
    ) -> Result<(), McpError> {
        let mut tools: Vec<_> = listing.tools.iter().enumerate().collect();
        // Those that can keep their spelling choose first.
        tools.sort_by_key(|(_, listed)| {
            legal_name(&listed.current.tool.name) != listed.current.tool.name
        });
        let mut offered = Vec::new();
        for (place, listed) in tools {
            let own = &*listed.current.tool.name;
            let Some(pinned) = &listed.pinned else {
                let problem =
                    "it was added after the server's tools were pinned; see `toolgate mcp changes`";
                self.leave_out(link, own, names, &Unusable::because(problem));
                continue;
            };
            let spec = ToolSpec::new(
                names.take(&link.name, own),
                pinned.tool.description.as_deref().unwrap_or_default(),
                Value::Object((*pinned.tool.input_schema).clone()),
                &[],
            );
            let is_hinted = link.table.trust_read_only_hints && pinned.claims_to_read();
            let unlabelled = if is_hinted {
                Labelled::ByHint
            } else {
                Labelled::Not
            };
            match make_tool(link, own, spec.clone(), unlabelled, form) {
                Ok(tool) => offered.push((
                    place,
                    Offered {
                        tool,
                        link: link.clone(),
                        own_name: own.to_owned(),
                        definition: shown(listed, pinned),
                    },
                )),
                Err(error) if Definition::new(spec).is_err() => {
                    self.leave_out(link, own, names, &Unusable::not_valid(error));
                }
                // A program that asks for its tools can act on an error. A proxy has other tools to go on serving.
                Err(error) if form == ResultForm::ForModel => {
                    return Err(ConfigError::from(error).into());
                }
                Err(error) => {
                    let cause = "its labels in the policy do not fit its definition";
                    self.leave_out(link, own, names, &Unusable::with_detail(cause, error));
                }
            }
        }
        if form == ResultForm::Whole {
            offered.sort_by_key(|(place, _)| *place);
        }
        self.tools
            .extend(offered.into_iter().map(|(_, offered)| offered));
        for (own, problem) in &listing.unusable {
            self.leave_out(link, own, names, problem);
        }
        Ok(())
    }

    fn leave_out(&mut self, link: &Link, own: &str, names: &Names<'_>, problem: &Unusable) {
        let why = link.error(format_args!(
            "has a tool {:?} that is left out: {}",
            legal_name(own),
            problem.cause
        ));
        match &problem.detail {
            Some(detail) => tracing::warn!("{why}: {:.2000}", crate::visible(detail)),
            None => tracing::warn!("{why}"),
        }
        let name = names.labelled.get(&(link.name.as_str(), own)).cloned();
        self.left_out
            .insert(name.unwrap_or_else(|| legal_name(own)), why.to_string());
    }

    fn add_methods(
        &mut self,
        link: &Arc<Link>,
        listing: &Listing,
        names: &mut Names<'_>,
    ) -> Result<(), ConfigError> {
        let text = json!({"type": "string"});
        let methods = [
            (
                "resources",
                READ_RESOURCE,
                "Read a resource.",
                json!({"uri": text, "path": text}),
                "uri",
            ),
            (
                "prompts",
                GET_PROMPT,
                "Get a prompt.",
                json!({"name": text, "arguments": {"type": "object", "additionalProperties": {}}}),
                "name",
            ),
        ];
        for (capability, method, description, properties, required) in methods {
            if !listing.has(capability) {
                continue;
            }
            let parameters =
                json!({"type": "object", "properties": properties, "required": [required]});
            let spec = ToolSpec::new(names.take(&link.name, method), description, parameters, &[]);
            self.methods.push(Offered {
                tool: make_tool(link, method, spec, Labelled::Not, ResultForm::Whole)?,
                link: link.clone(),
                own_name: method.to_owned(),
                definition: Object::default(),
            });
        }
        Ok(())
    }
}

/// The server's own text, unless that is not what is pinned.
fn shown(listed: &Listed, pinned: &Version) -> Object {
    if listed.is_as_pinned() {
        return listed.written.clone();
    }
    Object::of(&Json::from(&pinned.json)).unwrap_or_default()
}

fn warn_of_idle_labels(link: &Link, listing: &Listing) {
    let is_listed = |name: &str| {
        listing.get(name).is_some()
            || listing.unusable.contains_key(name)
            || [READ_RESOURCE, GET_PROMPT].contains(&name)
    };
    // A server that has not started lists nothing.
    for missing in link
        .table
        .tools
        .keys()
        .filter(|name| listing.has("tools") && !is_listed(name))
    {
        let hint = nearest(
            missing,
            listing.tools.iter().map(|listed| &listed.current.tool.name),
        );
        tracing::warn!(
            "[mcp.{}.tools] labels `{missing}`, which the server does not list{hint}",
            link.name
        );
    }
}

/// The names that tools go by.
struct Names<'a> {
    labelled: BTreeMap<(&'a str, &'a str), String>,
    taken: HashSet<String>,
}

impl<'a> Names<'a> {
    fn new(labelled: BTreeMap<(&'a str, &'a str), String>) -> Self {
        // A server must not be able to take the name of another tool, and with it that tool's place.
        let linked = Tools::registered().definitions().unwrap_or_default();
        let linked = linked.iter().map(|tool| tool.spec().name.clone());
        Self {
            taken: labelled.values().cloned().chain(linked).collect(),
            labelled,
        }
    }

    fn take(&mut self, server: &str, tool: &str) -> String {
        let labelled = self.labelled.get(&(server, tool)).cloned();
        labelled.unwrap_or_else(|| reserve_name(server, tool, &mut self.taken))
    }
}

/// Takes the first name that is free: the tool's own, that after its server's, or that with a number.
fn reserve_name(server: &str, tool: &str, taken: &mut HashSet<String>) -> String {
    let long = legal_name(&format!("{server}_{tool}"));
    let numbered = (2..).map(|number: u32| format!("{long:.56}_{number}"));
    let mut names = [legal_name(tool), long.clone()].into_iter().chain(numbered);
    let name = names.find(|name| !taken.contains(name)).unwrap_or_default();
    taken.insert(name.clone());
    name
}

/// `unlabelled` says how the tool stands if its table has no entry for it.
fn make_tool(
    link: &Arc<Link>,
    own: &str,
    mut spec: ToolSpec,
    unlabelled: Labelled,
    form: ResultForm,
) -> Result<Tool, InvalidTool> {
    let (labels, labelled) = match link.table.tools.get(own) {
        Some(labels) => (labels.clone(), Labelled::ByOperator),
        None if unlabelled == Labelled::ByHint => (McpLabels::default(), unlabelled),
        None => (McpLabels::unlabelled(), unlabelled),
    };
    labels.apply_to(&mut spec);
    spec.trusted_output = form.trust(spec.trusted_output);
    if form == ResultForm::Whole {
        spec.move_paths_below("structuredContent");
    }
    // One process serves all of a confined server's tools, so each of them can send to its endpoints.
    let sandbox = link.table.sandbox.as_ref();
    spec.http = link.is_remote() || sandbox.is_some_and(|sandbox| !sandbox.endpoints.is_empty());

    let served = Arc::new(UpstreamTool {
        link: link.clone(),
        own_name: own.to_owned(),
        labelled,
        form,
    });
    let called = served.clone();
    let tool = Tool::untyped(
        spec,
        Needs::default(),
        Some(Arc::new(move |permit| {
            Box::pin(called.clone().call(permit))
        })),
    )?;
    let relay = match form {
        ResultForm::ForModel => arguments::from_model,
        ResultForm::Whole if own == READ_RESOURCE => arguments::for_resource,
        ResultForm::Whole => arguments::from_client,
    };
    // Each step of a call has its own time-out, whose error says more.
    Ok(tool
        .timeout(std::time::Duration::MAX)
        .relayed(relay, Arc::new(move || Box::pin(served.clone().standing()))))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_names_become_legal_and_unique(tools in prop::collection::vec("[a.é_9]{0,3}|\\PC{60,80}|x{70}[ab]", 0..20)) {
            let mut taken = HashSet::new();
            let names: HashSet<_> = tools.iter().map(|tool| reserve_name("server", tool, &mut taken)).collect();
            prop_assert_eq!(names.len(), tools.len());
            prop_assert!(names.iter().all(|name| crate::tool::check_name(name).is_ok()));
        }
    }
}
