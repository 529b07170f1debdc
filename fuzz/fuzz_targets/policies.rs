//! A policy file, which is checked and then asked about a call.
#![no_main]

use toolgate::prelude::*;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let tools = tools![toolgate_fuzz::draw].definitions().unwrap();
    match Policy::parse(text).and_then(|policy| policy.check(&tools).map(|()| policy)) {
        Ok(policy) => {
            let args = json!({"to": ["ann@example.com"], "count": 3, "shape": {"Circle": {"radius": 2}}});
            drop(policy.decide(&Intent::new(&tools[0], &args).unwrap()));
        }
        Err(error) => assert!(error.to_string().starts_with("policy:")),
    }
});
