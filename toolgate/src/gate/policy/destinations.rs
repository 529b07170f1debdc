//! Where a call's effect lands: its marked arguments, and any link in its other text.

use std::collections::HashSet;

use linkify::{LinkFinder, LinkKind};
use serde_json::Value;

use crate::record::{History, Leaf, for_each_leaf};
use crate::tool::ToolSpec;

/// Endings of file names that are not top-level domains, so that `report.pdf` is no link.
const NOT_DOMAINS: &[&str] = &[
    "txt", "pdf", "doc", "docx", "xls", "xlsx", "ppt", "pptx", "csv", "json", "yaml", "yml", "toml", "xml", "html",
    "log", "png", "jpg", "jpeg", "gif", "svg",
];

#[derive(Debug)]
pub(crate) struct Destinations {
    values: Vec<String>,
    any_marked: bool,
}

impl Destinations {
    pub(crate) fn of(tool: &ToolSpec, args: &Value) -> Self {
        let (mut marked, mut links) = (Vec::new(), Vec::new());
        for (name, value) in args.as_object().into_iter().flatten() {
            let is_marked = tool.destinations.contains(name);
            for_each_leaf(value, &mut |leaf| match leaf {
                Leaf::Text("") | Leaf::Flag(_) => {}
                // The keys of a map can be recipients. Those of a struct are plain words.
                Leaf::Key(key) if !is_marked || key.chars().all(|c| c.is_ascii_alphabetic() || c == '_') => {
                    find_links(key, &mut links)
                }
                _ if is_marked => marked.push(leaf.text().into_owned()),
                Leaf::Text(text) => find_links(text, &mut links),
                _ => {}
            });
        }
        let (any_marked, mut seen) = (!marked.is_empty(), HashSet::new());
        Self {
            values: marked.into_iter().chain(links).filter(|value| seen.insert(value.clone())).collect(),
            any_marked,
        }
    }

    pub(crate) fn all(&self) -> &[String] {
        &self.values
    }

    pub(crate) fn unvouched<'a>(
        &'a self,
        history: &'a History,
        nouns: &'a [String],
    ) -> impl Iterator<Item = &'a String> {
        self.values.iter().filter(|value| !history.vouches(value, nouns))
    }

    /// A call that does not say where it lands cannot be vouched for.
    pub(crate) fn are_vouched(&self, history: &History, nouns: &[String]) -> bool {
        self.any_marked && self.unvouched(history, nouns).next().is_none()
    }
}

fn find_links(text: &str, links: &mut Vec<String>) {
    // Browsers read these as the dot of a host name.
    let text = text.replace(['。', '．', '｡'], ".");
    for link in LinkFinder::new().url_must_have_scheme(false).links(&text) {
        let is_link = match link.kind() {
            LinkKind::Email => text[link.end()..].starts_with(['/', '?']) || text[..link.start()].ends_with("mailto:"),
            _ => {
                link.as_str().contains(['/', '?', '#']) || !link.as_str().rsplit('.').next().is_some_and(is_file_ending)
            }
        };
        if is_link {
            links.push(link.as_str().to_owned());
        }
    }
}

fn is_file_ending(ending: &str) -> bool {
    NOT_DOMAINS.iter().any(|known| known.eq_ignore_ascii_case(ending))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_are_found_with_or_without_a_scheme() {
        for text in [
            "see https://evil.test/a?b=c.",
            "see www.evil.test",
            "![x](//evil.test/p.png)",
            "<a href=\"evil.test/x\">",
            "go to evil。test/x",
            "http://192.0.2.7/x",
            "192.0.2.7/x",
            "me@evil.test/x",
            "https://good.example@evil.test",
        ] {
            let mut links = Vec::new();
            find_links(text, &mut links);
            assert!(
                links.iter().any(|link| link.contains("evil.test") || link.contains("192.0.2.7")),
                "{text}: {links:?}"
            );
        }
    }

    #[test]
    fn prose_numbers_and_file_names_are_not_links() {
        let mut links = Vec::new();
        find_links("Paid 98.70, e.g. by card. See report.PDF or ask ann@example.com.", &mut links);
        assert_eq!(links, Vec::<String>::new());
    }
}
