//! What a client writes to an MCP server. Each line that comes back must be JSON.
#![no_main]

use tokio::io::AsyncReadExt as _;
use toolgate::prelude::*;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let answers = toolgate_fuzz::block_on(async {
        let runner = toolgate::testing::runner().build().await.unwrap();
        let server =
            toolgate::mcp::Server::new(runner.guard(), "fuzzed", tools![toolgate_fuzz::draw]);
        let server = server
            .await
            .unwrap()
            .approval_wait(std::time::Duration::ZERO);
        let (output, mut client) = tokio::io::duplex(4096);
        let mut answers = String::new();
        let (served, read) = tokio::join!(
            server.serve(std::io::Cursor::new(bytes.to_vec()), output),
            client.read_to_string(&mut answers),
        );
        served.unwrap();
        read.unwrap();
        answers
    });
    for line in answers.lines() {
        serde_json::from_str::<&serde_json::value::RawValue>(line).unwrap();
    }
});
