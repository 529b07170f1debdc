//! Takes the pictures out of what a tool returned, so that the model looks at them and is not sent their base64.

use std::sync::Arc;

use serde::Deserialize;

use super::{Image, Json};

/// How the JSON of an [`Image::Data`] starts. In valid JSON this cannot stand inside a string.
const START: &str = r#"{"data":{""#;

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
                images.push(Image::Data {
                    media_type: data.media_type,
                    base64: data.base64,
                });
                rest += &text[copied..start];
                rest += &format!("\"(picture {})\"", images.len());
                copied = start + values.byte_offset();
            }
        }
        if images.is_empty() {
            return (self, images);
        }
        rest += &text[copied..];
        let rest = Self::parse(&rest).expect("a value was replaced by a string");
        (rest, images)
    }
}
