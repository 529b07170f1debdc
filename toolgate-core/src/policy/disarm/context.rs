//! What the text so far may have opened. Where renderers could differ, it takes the more dangerous reading.

use std::sync::LazyLock;

use regex::Regex;

/// The longest tag that is read to its end, and the longest name of an attribute.
const MAX_TAG: usize = 16 << 10;
const MAX_NAME: usize = 32;

/// A tag that Markdown and every browser end at the same place.
static PLAIN_TAG: LazyLock<Regex> = LazyLock::new(|| {
    let value = r#""[^"<>]*"|'[^'<>]*'|[^ \t\r\n\x0c"'=<>`]+"#;
    let tag =
        format!(r"^<[A-Za-z][A-Za-z0-9-]*([ \t\n]+[A-Za-z0-9_:.-]+(=({value}))?)*[ \t\n]*/?>$");
    Regex::new(&tag).expect("the pattern is valid")
});

#[derive(Debug, Default)]
pub(super) struct Context {
    pub(super) last: Option<char>,
    alt: Alt,
    /// A `[` that may start a definition's label is open.
    in_label: bool,
    /// The `]` that the text ends in, but for white space.
    pub(super) bracket: Option<Bracket>,
    /// This paragraph has a `]`, so an address may be under way.
    has_bracket: bool,
    tag: Tag,
    /// The latest word in lower case, which a `=` would make the name of an attribute.
    pub(super) name: String,
    line: Line,
    /// In a string of JSON a line break is shown as an escape, and may end no paragraph.
    pub(super) is_in_string: bool,
    /// The latest `[` stood in such a string.
    was_opened_in_string: bool,
}

/// The text of a picture, between `![` and `]`.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
enum Alt {
    #[default]
    Outside,
    Plain,
    /// It has something that could hide a `]`, so any `]` in the paragraph may be the one that ends it.
    Unclear,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Bracket {
    pub(super) ends_picture: bool,
    pub(super) ends_label: bool,
    pub(super) is_before_space: bool,
}

#[derive(Debug, Default)]
enum Tag {
    #[default]
    Outside,
    /// The text from its `<`.
    Open(String),
    /// Its quotes could be read in two ways, so all the rest may be inside it.
    Unclear,
}

#[derive(Debug, Default, Clone, Copy, PartialEq)]
enum Line {
    #[default]
    Blank,
    /// It has only the marks of a block quote, which a renderer takes away.
    Quoted,
    Text,
}

/// Whether a character could hide the `]` of a picture from a renderer.
pub(super) fn obscures_alt(c: char) -> bool {
    "[`<\\$".contains(c)
}

impl Context {
    /// For text of which the start is not known.
    pub(super) fn unknown() -> Self {
        Self {
            alt: Alt::Unclear,
            in_label: true,
            bracket: Some(Bracket {
                ends_picture: true,
                ends_label: true,
                is_before_space: false,
            }),
            tag: Tag::Unclear,
            line: Line::Text,
            ..Self::default()
        }
    }

    /// For text that may stand alone, or a paragraph after `earlier`. Only a tag can reach that far.
    pub(super) fn following(earlier: Self) -> Self {
        if !earlier.is_in_tag() {
            return Self::default();
        }
        Self {
            tag: Tag::Unclear,
            name: earlier.name,
            ..Self::default()
        }
    }

    /// Whether what comes next could complete something.
    pub(super) fn is_unsettled(&self) -> bool {
        let is_open =
            self.alt != Alt::Outside || self.in_label || self.has_bracket || self.is_in_tag();
        is_open || matches!(self.last, Some('!' | '<' | '@' | '%'))
    }

    /// Whether the latest `[` is JSON's own, and the text is in one of its strings.
    pub(super) fn is_in_json_list(&self) -> bool {
        self.is_in_string && !self.was_opened_in_string
    }

    /// Whether one more `[` could open a picture in a wiki's form, `![[address]]`.
    pub(super) fn may_open_embed(&self) -> bool {
        self.last == Some('[') && self.alt != Alt::Outside
    }

    pub(super) fn is_in_tag(&self) -> bool {
        !matches!(self.tag, Tag::Outside)
    }

    /// Whether the tag is surely `<a>`, whose `href` loads nothing.
    pub(super) fn is_in_anchor(&self) -> bool {
        let Tag::Open(tag) = &self.tag else {
            return false;
        };
        let rest = tag.strip_prefix("<a ").or_else(|| tag.strip_prefix("<A "));
        rest.is_some_and(|rest| !rest.contains('<'))
    }

    /// Takes in one more character of what is shown.
    pub(super) fn note(&mut self, c: char) {
        self.note_brackets(c);
        self.note_tag(c);
        self.note_name(c);
        self.note_line(c);
        self.last = Some(c);
    }

    fn note_brackets(&mut self, c: char) {
        self.bracket = match self.bracket {
            _ if c == ']' => Some(Bracket {
                ends_picture: self.alt != Alt::Outside,
                ends_label: self.in_label,
                is_before_space: false,
            }),
            Some(bracket) if c.is_whitespace() => Some(Bracket {
                is_before_space: true,
                ..bracket
            }),
            _ => None,
        };
        self.alt = match self.alt {
            Alt::Outside if c == '[' && self.last == Some('!') => Alt::Plain,
            Alt::Plain if c == ']' => Alt::Outside,
            Alt::Plain if obscures_alt(c) => Alt::Unclear,
            alt => alt,
        };
        match c {
            // `items[0]:` starts no line, and so defines nothing.
            '[' => {
                self.was_opened_in_string = self.is_in_string;
                self.in_label |= !self
                    .last
                    .is_some_and(|last| last.is_alphanumeric() || last == ']')
            }
            ']' => {
                self.in_label &= self.last == Some('\\');
                self.has_bracket = true;
            }
            _ => {}
        }
    }

    fn note_tag(&mut self, c: char) {
        match &mut self.tag {
            Tag::Outside if self.last == Some('<') && c.is_ascii_alphabetic() => {
                self.tag = Tag::Open(format!("<{c}"));
            }
            Tag::Open(tag) if tag.len() > MAX_TAG => self.tag = Tag::Unclear,
            Tag::Open(tag) => {
                tag.push(c);
                if c == '>' && self.line == Line::Text {
                    let has_ended = !tag.contains(['"', '\'']) || PLAIN_TAG.is_match(tag);
                    self.tag = if has_ended {
                        Tag::Outside
                    } else {
                        Tag::Unclear
                    };
                }
            }
            Tag::Outside | Tag::Unclear => {}
        }
    }

    fn note_name(&mut self, c: char) {
        let is_space = |c: char| c.is_ascii_whitespace() || c == '>';
        if is_space(c) || !self.is_in_tag() {
            return;
        }
        let parts_names = "/\"'=".contains(c);
        if parts_names || self.last.is_none_or(is_space) {
            self.name.clear();
        }
        if !parts_names && self.name.len() < MAX_NAME {
            self.name.push(c.to_ascii_lowercase());
        }
    }

    fn note_line(&mut self, c: char) {
        self.line = match (c, self.line) {
            ('\n', Line::Blank) if self.last != Some('\r') && !self.is_in_string => {
                self.alt = Alt::Outside;
                self.in_label = false;
                self.has_bracket = false;
                Line::Blank
            }
            ('\n' | '\r', _) => Line::Blank,
            (' ' | '\t', line) => line,
            ('>', Line::Blank | Line::Quoted) => Line::Quoted,
            _ => Line::Text,
        };
    }
}
