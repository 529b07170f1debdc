//! A line of a policy test: inputs, private outputs and recipients, as vouching and the audience read them.
#![no_main]

use std::sync::LazyLock;

use toolgate::prelude::*;
use toolgate::testing::PolicyTest;

const POLICY: &str = "
default = 'allow'
[[guard]]
when = 'run.tainted && !run.vouches(call.destinations)'
verdict = 'defer'
";

/// Read a mail.
#[function_tool(side_effects = [], readers = ["$.from", "$.to"], finds = [("file", "$.files[*]")])]
async fn read(query: String) -> String {
    query
}

/// Send a mail.
#[function_tool(side_effects = ["communication"], creates = [("file", "$.id")])]
async fn send(
    #[recipient] to: Vec<String>,
    #[destination(kind = "file", found)] file: Option<String>,
    body: String,
) -> usize {
    to.len() + file.iter().len() + body.len()
}

static TEST: LazyLock<PolicyTest> = LazyLock::new(|| {
    let tools = tools![read, send].definitions().unwrap();
    PolicyTest::new(POLICY.parse().unwrap(), tools).unwrap()
});

libfuzzer_sys::fuzz_target!(|line: &str| {
    if let Ok(Some(run)) = PolicyTest::parse_line(line)
        && let Ok(tested) = toolgate_fuzz::block_on(TEST.run(&run))
    {
        assert_eq!(tested.len(), run.calls.len());
    }
});
