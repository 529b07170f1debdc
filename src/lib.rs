//! Compiles and runs the code in the README and the manual.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {$(
        #[cfg(doctest)]
        #[doc = include_str!(concat!("../", $path))]
        mod $name {}
    )*};
}

pages! {
    mcp: "docs/mcp.md",
    agents: "docs/agents.md",
    deployment: "docs/deployment.md",
    approvals: "docs/approvals.md",
    approvers: "docs/approvers.md",
    chat: "docs/chat.md",
    claims: "docs/claims.md",
    cost: "docs/cost.md",
    gates: "docs/gates.md",
    guard: "docs/guard.md",
    http: "docs/http.md",
    journal: "docs/journal.md",
    long_conversations: "docs/long-conversations.md",
    models: "docs/models.md",
    openapi: "docs/openapi.md",
    policy: "docs/policy.md",
    private_data: "docs/private-data.md",
    provenance: "docs/provenance.md",
    provably: "docs/provably.md",
    readme: "README.md",
    safe_effects: "docs/safe-effects.md",
    sandbox: "docs/sandbox.md",
    sessions: "docs/sessions.md",
    streaming: "docs/streaming.md",
    teams: "docs/teams.md",
    tenants: "docs/tenants.md",
    testing: "docs/testing.md",
    tutorial: "docs/tutorial.md",
    typed_output: "docs/typed-output.md",
    tools: "docs/tools.md",
}
