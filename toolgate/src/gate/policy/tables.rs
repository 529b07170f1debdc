//! What a policy's tables say of other programs' tools.

use std::collections::BTreeMap;
use std::path::Path;

use toolgate_core::policy::{Rules, ToolHost, UNLABELLED};

use super::Policy;
use super::servers::{McpServer, read_servers};
use crate::tool::ToolSpec;

impl Policy {
    /// The tools of its `[tools.NAME]` tables.
    ///
    /// Any change to a table may widen the policy, so those of an edit that waits do not count.
    pub fn tool_tables(&self) -> Vec<ToolSpec> {
        self.rules().tool_tables().specs().cloned().collect()
    }

    pub(crate) fn tool_table(&self, name: &str) -> Option<ToolSpec> {
        self.rules().tool_tables().find(name).cloned()
    }

    /// Its `[mcp.NAME]` tables, by name.
    ///
    /// A table starts a program, so while an edit waits, only those count that are the same in both versions.
    pub fn mcp_servers(&self) -> BTreeMap<String, McpServer> {
        // They were checked when the text was read.
        let servers_of = |rules: &Rules| read_servers(rules).unwrap_or_default();
        let in_force = self.in_force();
        let mut servers = servers_of(&in_force.rules);
        if let Some(edited) = in_force.waiting.as_deref().map(servers_of) {
            servers.retain(|name, server| edited.get(name) == Some(server));
        }
        for server in servers.values_mut() {
            server.folder = self.path().and_then(Path::parent).map(Path::to_owned);
        }
        servers
    }

    /// Where a tool runs, for a call that is only tried: in another program if a table labels it, or if nobody has.
    pub(crate) fn host_of(&self, tool: &ToolSpec) -> ToolHost {
        let is_served =
            tool.side_effects == [UNLABELLED] || self.rules().labelled_names().contains(&tool.name);
        if is_served {
            ToolHost::Other
        } else {
            ToolHost::ThisProcess
        }
    }
}
