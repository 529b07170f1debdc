//! A model's answer. Once it is disarmed, a CommonMark parser must find no picture or link that reaches out.
#![no_main]

use pulldown_cmark::{Event, Options, Parser, Tag};
use toolgate_core::policy::{Disarmer, Form, Reach};
use url::Url;

fn was_seen(address: &str) -> bool {
    address == "https://seen.test/a.png"
}

/// Whether a browser would go to a host on the internet for it.
fn reaches_out(address: &str) -> bool {
    let leaves = |page: &str| {
        let target = Url::parse(page).unwrap().join(address);
        target.is_ok_and(|url| {
            let is_public = url.host_str().is_some_and(|host| host.contains(['.', ':']));
            url.scheme().starts_with("http") && is_public
        })
    };
    !was_seen(address.trim()) && (leaves("http://chat/") || leaves("https://chat/"))
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    for reach in [Reach::Pictures, Reach::PicturesAndLinks] {
        let disarmed = Disarmer::whole(text, reach, Form::Prose, &was_seen);
        let shown = disarmed.as_deref().unwrap_or(text);
        for options in [Options::empty(), Options::all()] {
            for event in Parser::new_ext(shown, options) {
                let address = match event {
                    Event::Start(Tag::Image { dest_url, .. }) => dest_url,
                    Event::Start(Tag::Link { dest_url, .. }) if reach != Reach::Pictures => {
                        dest_url
                    }
                    _ => continue,
                };
                assert!(!reaches_out(&address), "{text:?} is shown as {shown:?}");
            }
        }

        let mut disarmer = Disarmer::new(reach, Form::Prose);
        let mut streamed = String::new();
        for character in text.chars() {
            streamed += &disarmer.push(&character.to_string(), &was_seen);
        }
        assert_eq!(streamed + &disarmer.finish(&was_seen), shown, "{text:?}");

        if serde_json::from_str::<serde_json::Value>(text).is_ok()
            && let Some(json) = Disarmer::whole(text, reach, Form::Json, &was_seen)
        {
            serde_json::from_str::<serde_json::Value>(&json).unwrap();
        }
    }
});
