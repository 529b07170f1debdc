//! An exported run, whose events may come in any order.
#![no_main]

use toolgate::journal::{RunRecord, TrustedKeys};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(run) = RunRecord::import(text) else {
        return;
    };
    assert!(run.verify(&TrustedKeys::default()).is_err());
    let mut again = Vec::new();
    run.export(&mut again).unwrap();
    assert_eq!(
        RunRecord::import(std::str::from_utf8(&again).unwrap())
            .unwrap()
            .messages(),
        run.messages()
    );
});
