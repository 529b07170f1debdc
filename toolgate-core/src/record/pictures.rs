//! Takes the pictures out of what a tool returned, so that the model looks at them and is not sent their base64.

use std::sync::Arc;

use base64::Engine as _;
use serde::Deserialize;

use super::{Image, Json};

/// How the JSON of an [`Image::Data`] starts. In valid JSON this cannot stand inside a string.
const START: &str = r#"{"data":{""#;

/// The most base64 in one picture that every provider takes.
const MAX_BASE64: usize = 5 << 20;

/// The types of picture that every provider takes, with how each starts in base64.
pub const PICTURE_TYPES: [(&str, &str); 4] = [
    ("image/png", "iVBORw0KGg"),
    ("image/jpeg", "/9j/"),
    ("image/gif", "R0lGOD"),
    ("image/webp", "UklGR"),
];

impl Image {
    /// Fails for what a provider would refuse. Once in a conversation, that would fail every later request.
    #[doc(hidden)]
    pub fn check_data(base64: &str) -> Result<(), &'static str> {
        if base64.len() > MAX_BASE64 {
            return Err("it has more than 5 MiB of base64");
        }
        let is_known = PICTURE_TYPES
            .iter()
            .any(|(_, start)| base64.starts_with(start));
        if !is_known || base64::prelude::BASE64_STANDARD.decode(base64).is_err() {
            return Err("it is not a PNG, JPEG, GIF or WebP");
        }
        Ok(())
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Picture {
    data: Data,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Data {
    media_type: String,
    base64: Arc<str>,
}

impl Json {
    /// The same with `"(picture N)"` in the place of each picture, at any depth, and those pictures.
    ///
    /// A picture that is only an address stays text. The provider would fetch it, and the endpoint index would not know.
    #[doc(hidden)]
    pub fn without_pictures(self) -> (Self, Vec<Image>) {
        let text = self.get();
        let mut images = Vec::new();
        let mut rest = String::new();
        let mut copied = 0;
        for start in memchr::memmem::find_iter(text.as_bytes(), START) {
            let mut values = serde_json::Deserializer::from_str(&text[start..]).into_iter();
            if let Some(Ok(Picture { data })) = values.next()
                && data.media_type.starts_with("image/")
            {
                rest += &text[copied..start];
                match Image::check_data(&data.base64) {
                    Ok(()) => {
                        images.push(Image::Data {
                            media_type: data.media_type,
                            base64: data.base64,
                        });
                        rest += &format!("\"(picture {})\"", images.len());
                    }
                    Err(problem) => {
                        rest += &format!("\"(a picture that cannot be shown, since {problem})\"")
                    }
                }
                copied = start + values.byte_offset();
            }
        }
        if copied == 0 {
            return (self, images);
        }
        rest += &text[copied..];
        let rest = Self::parse(&rest).expect("a value was replaced by a string");
        (rest, images)
    }
}
