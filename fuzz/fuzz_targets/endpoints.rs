//! An entry and a URL, on two lines.
#![no_main]

use toolgate::Endpoint;
use toolgate::http::{EndpointIndex, Url};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Some((Ok(entry), url)) = text
        .split_once('\n')
        .map(|(entry, url)| (entry.parse::<Endpoint>(), url))
    else {
        return;
    };
    let printed = entry.to_string();
    // The store keeps the printed form, so it must read back as the same entry.
    assert_eq!(printed.parse::<Endpoint>().ok().as_ref(), Some(&entry));
    if let Ok(url) = Url::parse(url)
        && EndpointIndex::from_iter([entry])
            .check("GET", &url)
            .is_allowed()
    {
        let named = printed.split('/').nth(2).unwrap();
        assert!(
            named
                .strip_prefix('*')
                .map_or(url.authority() == named, |domain| url
                    .authority()
                    .ends_with(domain))
        );
    }
});
