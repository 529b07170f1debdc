//! A policy file, which is checked and then asked about a call.
#![no_main]

use toolgate::prelude::*;
use toolgate::testing::PolicyTest;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let tools = tools![toolgate_fuzz::draw].definitions().unwrap();
    match Policy::parse(text).and_then(|policy| policy.check(&tools).map(|()| policy)) {
        Ok(policy) => {
            let args =
                json!({"to": ["ann@example.com"], "count": 3, "shape": {"Circle": {"radius": 2}}});
            let run = json!({"input": "Draw for ann@example.com", "calls": [{"tool": "draw", "args": args}]});
            let test = PolicyTest::new(policy, tools).unwrap();
            toolgate_fuzz::block_on(test.check(&run.to_string())).unwrap();
        }
        Err(error) => assert!(error.to_string().starts_with("policy:")),
    }
});
