//! An auditor's bundle. With no trusted key, none is intact.
#![no_main]

use toolgate::journal::{TrustedKeys, verify_bundle};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(audit) = verify_bundle(bytes, &TrustedKeys::default(), |_| {}) {
        assert!(!audit.is_intact());
    }
});
