//! An OpenAPI description, in JSON or YAML.
#![no_main]

use toolgate::prelude::*;

#[trusted_http(base_url = "https://api.test")]
struct Api;

libfuzzer_sys::fuzz_target!(|text: &str| {
    for operation in ["get", "post"] {
        if let Ok(tools) = Tools::from_openapi::<Api>(text, [operation]) {
            assert_eq!(tools.definitions().unwrap().len(), 1);
        }
    }
});
