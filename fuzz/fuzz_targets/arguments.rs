//! A call's arguments.
#![no_main]

use toolgate::prelude::*;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let tool = tools![toolgate_fuzz::draw].definitions().unwrap().remove(0);
    if let Ok(args) = tool.schema().read(text) {
        // What an approver was shown is what a resume reads.
        assert_eq!(tool.schema().read(&args.to_string()), Ok(args));
    }
});
