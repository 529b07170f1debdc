//! Text and pictures in the form that providers take. One part that they refuse would fail every later request.

use crate::record::{Image, PICTURE_TYPES};

/// What is sent for a message with nothing in it.
pub(super) const BLANK: &str = "(empty)";

pub(super) enum Part {
    Text(String),
    Image(Image),
}

pub(super) fn or_blank(text: &str) -> &str {
    if text.trim().is_empty() { BLANK } else { text }
}

/// The parts of a message, of which there is at least one. `also` has further types of picture that may be sent.
pub(super) fn parts<'a>(
    text: &str,
    images: impl IntoIterator<Item = &'a Image>,
    also: &[&str],
) -> Vec<Part> {
    let mut parts: Vec<_> = images
        .into_iter()
        .map(|image| picture(image, also))
        .collect();
    if parts.is_empty() || !text.trim().is_empty() {
        parts.insert(0, Part::Text(or_blank(text).to_owned()));
    }
    parts
}

fn picture(image: &Image, also: &[&str]) -> Part {
    let (declared, base64) = match image {
        Image::Data { media_type, base64 } => (media_type.as_str(), base64.clone()),
        Image::Url(url) => match url
            .strip_prefix("data:")
            .and_then(|data| data.split_once(";base64,"))
        {
            Some((media_type, base64)) => (media_type, base64.into()),
            None => return Part::Image(image.clone()),
        },
    };
    let declared = declared
        .split(';')
        .next()
        .unwrap_or_default()
        .trim()
        .to_ascii_lowercase()
        .replace("/jpg", "/jpeg");
    // Anthropic refuses a picture whose bytes are of another type than it is said to be.
    let actual = PICTURE_TYPES
        .iter()
        .find(|(_, start)| base64.starts_with(start));
    let media_type = actual.map_or(declared, |(media_type, _)| (*media_type).to_owned());
    let is_taken = PICTURE_TYPES.iter().any(|(known, _)| *known == media_type)
        || also.contains(&media_type.as_str());
    if is_taken && !base64.is_empty() {
        Part::Image(Image::Data { media_type, base64 })
    } else {
        Part::Text(format!(
            "[a picture of the type {media_type:?}, which cannot be shown]"
        ))
    }
}
