//! A model's reply or stream. The first character picks the API, and whether the run is streamed.
#![no_main]

use toolgate::prelude::*;
use toolgate::testing::{self, CannedHttp};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Some((kind, body)) = text.split_at_checked(1) else {
        return;
    };
    let (url, agent) = (
        "https://model.test",
        Agent::builder("fuzzed")
            .tools(tools![toolgate_fuzz::draw])
            .max_turns(2),
    );
    let agent = match kind {
        "c" | "C" => agent.model(ChatCompletions::new(url, "m").unwrap().retries(0)),
        "r" | "R" => agent.model(Responses::new(url, "m").unwrap().retries(0)),
        "a" | "A" => agent.model(Anthropic::new(url, "m").unwrap().retries(0)),
        _ => return,
    };
    let canned = CannedHttp::new().on("https://model.test/{*rest}", body);
    toolgate_fuzz::block_on(async {
        let runner = testing::runner()
            .canned_http(&canned)
            .build()
            .await
            .unwrap();
        let run = runner.run(&agent.build().unwrap(), "go").id("run");
        if kind == kind.to_lowercase() {
            drop(run.await);
        } else {
            let mut stream = run.stream();
            while stream.next().await.is_some() {}
        }
        // Whatever the model sent, the journal reads back.
        runner
            .store()
            .read_run(RunId::from_key("run"))
            .await
            .unwrap();
    });
    for request in canned.requests() {
        serde_json::from_slice::<&serde_json::value::RawValue>(&request.body).unwrap();
    }
});
