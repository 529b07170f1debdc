//! Takes made-up addresses out of Markdown's pictures, links and definitions, and out of HTML's attributes.

mod mermaid;

use super::context::{Context, obscures_alt};
use super::{End, MAX_ADDRESS, MAX_HELD, MayShow, Reach};

/// The most bytes between a mark and its address, or in a picture's text or title, that are read.
const MAX_LEAD: usize = 512;
/// Attributes whose value is an address.
const ADDRESSES: &[&str] = &[
    "src",
    "srcset",
    "imagesrcset",
    "lowsrc",
    "dynsrc",
    "href",
    "xlink:href",
    "xml:base",
    "poster",
    "data",
    "background",
    "content",
    "action",
    "formaction",
    "ping",
    "manifest",
    "codebase",
    "srcdoc",
    "attributionsrc",
    "to",
    "from",
    "values",
];
/// Attributes whose value is CSS.
const STYLES: &[&str] = &[
    "style",
    "fill",
    "stroke",
    "filter",
    "mask",
    "cursor",
    "clip-path",
    "marker",
    "marker-start",
    "marker-mid",
    "marker-end",
];
/// Pictures that hold their own bytes, and can refer to no others.
const EMBEDDED: &[&str] = &[
    "data:image/png;",
    "data:image/jpeg;",
    "data:image/gif;",
    "data:image/webp;",
];

#[derive(Debug)]
pub(super) struct Markup {
    reach: Reach,
    /// The text from the first character that cannot be judged yet.
    held: String,
    context: Context,
    pub(super) has_changed: bool,
}

/// What becomes of the text from one character on.
enum Step {
    Keep,
    /// So many bytes give way to this.
    Replace(usize, &'static str),
    /// It is the `!` of a picture whose address will be taken out.
    DropMark,
}

/// More text must come before it can be told.
struct Undecided;

/// The text from the character in hand, as far as it may be read.
#[derive(Clone, Copy)]
struct Ahead<'a> {
    text: &'a str,
    may_grow: bool,
}

impl<'a> Ahead<'a> {
    /// Where the first such character is, from byte `from` on, or else the end.
    fn find(self, from: usize, is_wanted: impl FnMut(char) -> bool) -> Result<usize, Undecided> {
        match self.text[from..].find(is_wanted) {
            Some(length) => Ok(from + length),
            None if self.may_grow => Err(Undecided),
            None => Ok(self.text.len()),
        }
    }

    fn char_at(self, at: usize) -> Result<Option<char>, Undecided> {
        match self.text[at..].chars().next() {
            None if self.may_grow => Err(Undecided),
            found => Ok(found),
        }
    }

    /// The address after the one-byte mark at byte `mark`. Line breaks and the marks of a block quote may come first.
    fn address_after(self, mark: usize) -> Result<Address<'a>, Undecided> {
        let start = self.find(mark + 1, |c| !c.is_ascii_whitespace() && c != '>')?;
        let lead = &self.text[mark + 1..start];
        if self.char_at(start)? == Some('<') {
            let end = self.find(start, |c| c == '>' || c == '\n')?;
            let is_closed = self.text[end..].starts_with('>');
            return Ok(Address {
                lead,
                text: &self.text[start + 1..end],
                end: end + usize::from(is_closed),
            });
        }
        let is_in_brackets = self.text[mark..].starts_with('(');
        let mut depth = 0;
        let end = self.find(start, |c| {
            depth += i32::from(c == '(') - i32::from(c == ')');
            c.is_ascii_whitespace() || is_in_brackets && depth < 0
        })?;
        Ok(Address {
            lead,
            text: &self.text[start..end],
            end,
        })
    }

    /// Where the `)` ends that follows an address at once, or after a plain title.
    fn end_of_brackets(self, from: usize) -> Result<Option<usize>, Undecided> {
        let mut at = self.find(from, |c| c != ' ')?;
        if let Some(quote @ ('"' | '\'')) = self.char_at(at)?.filter(|_| at > from) {
            at = self.find(at + 1, |c| c == quote || "\n\\]<=".contains(c))?;
            if self.char_at(at)? != Some(quote) {
                return Ok(None);
            }
            at = self.find(at + 1, |c| c != ' ')?;
        }
        Ok((self.char_at(at)? == Some(')')).then_some(at + 1))
    }
}

struct Address<'a> {
    /// What stands before it.
    lead: &'a str,
    text: &'a str,
    end: usize,
}

impl Address<'_> {
    /// Whether all of it is within what was read.
    fn is_whole(&self) -> bool {
        self.lead.len() <= MAX_LEAD && self.text.len() <= MAX_ADDRESS
    }
}

impl Markup {
    pub(super) fn new(reach: Reach) -> Self {
        Self {
            reach,
            held: String::new(),
            context: Context::default(),
            has_changed: false,
        }
    }

    pub(super) fn follow(&mut self, earlier: Self) {
        self.context = Context::following(earlier.context);
    }

    pub(super) fn forget_start(&mut self) {
        self.context = Context::unknown();
    }

    /// Takes in a character that stands between the strings of JSON, and is shown as it is.
    pub(super) fn pass(&mut self, c: char) {
        self.context.note(c);
    }

    /// Says whether the text from here on is that of a JSON string.
    pub(super) fn set_in_string(&mut self, is_in_string: bool) {
        self.context.is_in_string = is_in_string;
    }

    pub(super) fn is_unsettled(&self) -> bool {
        self.context.is_unsettled()
    }

    pub(super) fn push(&mut self, text: &str, end: End, may_show: MayShow<'_>, shown: &mut String) {
        let mut held = std::mem::take(&mut self.held);
        held.push_str(text);
        let mut at = 0;
        while let Some(c) = held[at..].chars().next() {
            let rest = &held[at..];
            let ahead = Ahead {
                text: &rest[..rest.floor_char_boundary(MAX_HELD)],
                may_grow: end == End::More && rest.len() < MAX_HELD,
            };
            let Ok(step) = self.step(c, ahead, may_show) else {
                break;
            };
            self.has_changed |= !matches!(step, Step::Keep);
            match step {
                Step::Keep => {
                    self.context.note(c);
                    shown.push(c);
                    at += c.len_utf8();
                }
                Step::Replace(length, inert) => {
                    inert.chars().for_each(|c| self.context.note(c));
                    shown.push_str(inert);
                    at += length;
                }
                Step::DropMark => {
                    self.context.note(c);
                    at += 1;
                }
            }
        }
        held.drain(..at);
        self.held = held;
    }

    fn step(&self, c: char, ahead: Ahead<'_>, may_show: MayShow<'_>) -> Result<Step, Undecided> {
        let guards_links = self.reach == Reach::PicturesAndLinks;
        match (c, self.context.bracket) {
            ('!', _) => at_picture_mark(ahead, may_show),
            ('[', _) if self.context.may_open_embed() => at_embed(ahead, may_show),
            ('<', _) => at_tag(ahead),
            ('@', _) => mermaid::at_shape(ahead, self.context.is_in_tag(), may_show),
            ('=', _) if self.context.is_in_tag() => self.at_attribute(ahead, may_show),
            ('(', Some(bracket)) if bracket.ends_picture && !bracket.is_before_space => {
                at_brackets(ahead, 0, Local::Removed, " (picture removed)", may_show)
            }
            // Some renderers allow a space here, though mostly it is a remark in brackets.
            ('(', Some(bracket)) if bracket.ends_picture => {
                at_brackets(ahead, 0, Local::Kept, "(picture removed)", may_show)
            }
            ('(', Some(bracket)) if guards_links && !bracket.is_before_space => {
                at_brackets(ahead, 0, Local::Kept, " (link removed)", may_show)
            }
            (':', Some(bracket)) if bracket.ends_label && !bracket.is_before_space => {
                // Only JSON that is shown as it is has this definition, whose address runs on past the string's end.
                if self.context.is_in_json_list() {
                    return at_definition(ahead, &|_| false);
                }
                at_definition(ahead, may_show)
            }
            _ => Ok(Step::Keep),
        }
    }

    fn at_attribute(&self, ahead: Ahead<'_>, may_show: MayShow<'_>) -> Result<Step, Undecided> {
        let name = self.context.name.as_str();
        let is_link = name == "href" && self.context.is_in_anchor();
        if !may_load(name) || is_link && self.reach == Reach::Pictures {
            return Ok(Step::Keep);
        }
        let start = ahead.find(1, |c| c != ' ' && c != '\t')?;
        let remove = |end| Ok(Step::Replace(end, "=\"\""));
        let (value, end) = match ahead.char_at(start)? {
            None | Some('\n' | '\r' | '\x0c') => return remove(start),
            Some(quote @ ('"' | '\'')) => {
                let end = ahead.find(start + 1, |c| c == quote)?;
                if end == ahead.text.len() {
                    return remove(ahead.find(start, char::is_whitespace).unwrap_or(end));
                }
                let value = &ahead.text[start + 1..end];
                // A change inside the value could take its closing quote away.
                if !is_safe_to_read_on(value) {
                    return remove(end + 1);
                }
                (value, end + 1)
            }
            Some(_) => {
                let end = ahead.find(start, |c| c.is_ascii_whitespace() || c == '>')?;
                // In JSON that is shown as it is, a line break is an escape and ends no value.
                let runs_on =
                    self.context.is_in_string && !ahead.text[end..].starts_with([' ', '>']);
                if end == ahead.text.len() || runs_on {
                    return remove(end);
                }
                (&ahead.text[start..end], end)
            }
        };
        let stays = if STYLES.contains(&name) {
            let style = value.to_ascii_lowercase().replace("url(#", "");
            !["url", "image", "src", "\\", "&", "@"]
                .iter()
                .any(|load| style.contains(load))
        } else if !ADDRESSES.contains(&name) || name == "srcdoc" {
            !value.contains(['(', '`', '=', '<', '&'])
        } else if name.ends_with("srcset") {
            let is_harmless = |address: &str| is_local(address) || is_kept(address, may_show);
            let mut pieces = value.split(|c: char| c == ',' || c.is_ascii_whitespace());
            pieces.all(is_harmless) && candidates(value).all(is_harmless)
        } else if name == "xml:base" {
            false
        } else {
            is_local(value) || is_kept(value, may_show)
        };
        if stays { Ok(Step::Keep) } else { remove(end) }
    }
}

/// The addresses of a `srcset` as a browser reads them. A comma inside one is a part of it.
fn candidates(mut list: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        list = list.trim_start_matches(|c: char| c == ',' || c.is_ascii_whitespace());
        let address = list.split_ascii_whitespace().next()?;
        list = &list[address.len()..];
        if !address.ends_with(',') {
            list = list.split_once(',').map_or("", |(_size, rest)| rest);
        }
        Some(address.trim_end_matches(','))
    })
}

/// What becomes of an address that leads to no other host.
#[derive(Clone, Copy, PartialEq)]
enum Local {
    Kept,
    Removed,
}

/// The `!` of a plain picture goes with its address. It is only for looks: [`at_brackets`] makes the picture inert.
fn at_picture_mark(ahead: Ahead<'_>, may_show: MayShow<'_>) -> Result<Step, Undecided> {
    if ahead.char_at(1)? != Some('[') {
        return Ok(Step::Keep);
    }
    let mut length = 0;
    let end = ahead.find(2, |c| {
        length += c.len_utf8();
        c == ']' || c == '\n' || obscures_alt(c) || length > MAX_LEAD
    })?;
    if ahead.char_at(end)? != Some(']') || ahead.char_at(end + 1)? != Some('(') {
        return Ok(Step::Keep);
    }
    match at_brackets(ahead, end + 1, Local::Removed, "", may_show)? {
        Step::Keep => Ok(Step::Keep),
        _ => Ok(Step::DropMark),
    }
}

/// At the `(` of a picture or a link, which is at byte `mark`.
fn at_brackets(
    ahead: Ahead<'_>,
    mark: usize,
    local: Local,
    inert: &'static str,
    may_show: MayShow<'_>,
) -> Result<Step, Undecided> {
    let address = ahead.address_after(mark)?;
    let closed_at = ahead.end_of_brackets(address.end)?;
    let is_cut_off = address.end == ahead.text.len();
    let is_harmless = local == Local::Kept && !is_cut_off && is_local(address.text);
    let is_known =
        closed_at.is_some() && !address.lead.contains('>') && is_kept(address.text, may_show);
    if address.is_whole() && (is_harmless || is_known) {
        return Ok(Step::Keep);
    }
    Ok(Step::Replace(closed_at.unwrap_or(address.end), inert))
}

/// At the second `[` of `![[address]]`. With a space between the two it is plain text.
fn at_embed(ahead: Ahead<'_>, may_show: MayShow<'_>) -> Result<Step, Undecided> {
    let end = ahead.find(1, |c| c == ']' || c == '|')?;
    let address = ahead.text[1..end].trim();
    let is_closed = match ahead.char_at(end)? {
        None => return Ok(Step::Replace(1, " [")),
        Some(']') => ahead.char_at(end + 1)? == Some(']'),
        Some(_) => true,
    };
    if is_local(address) || is_closed && is_kept(address, may_show) {
        return Ok(Step::Keep);
    }
    Ok(Step::Replace(1, " ["))
}

/// Any picture, in this turn or another, could refer to a definition. So none may have a made-up address.
fn at_definition(ahead: Ahead<'_>, may_show: MayShow<'_>) -> Result<Step, Undecided> {
    let address = ahead.address_after(0)?;
    let is_in_next_paragraph = address.lead.matches('\n').count() > 1;
    let is_known = !address.lead.contains('>') && is_kept(address.text, may_show);
    if is_in_next_paragraph || address.is_whole() && (is_local(address.text) || is_known) {
        return Ok(Step::Keep);
    }
    Ok(Step::Replace(address.end, " (address removed)"))
}

/// A style sheet or a script can put an address together, and a base sends every local one to its host. None may start.
fn at_tag(ahead: Ahead<'_>) -> Result<Step, Undecided> {
    let mut length = 0;
    let end = ahead.find(1, |c| {
        length += 1;
        !c.is_ascii_alphabetic() || length > "script".len()
    })?;
    let name = &ahead.text[1..end];
    let is_whole_name = !ahead.char_at(end)?.is_some_and(char::is_alphanumeric);
    let is_named = |tag: &str| name.eq_ignore_ascii_case(tag);
    if is_whole_name && ["style", "script", "base"].into_iter().any(is_named) {
        return Ok(Step::Replace(1, "&lt;"));
    }
    Ok(Step::Keep)
}

/// Whether an attribute of this name, in lower case, can make a browser send a request.
fn may_load(name: &str) -> bool {
    let is_handler = name.starts_with("on") && name.len() > "once".len();
    ADDRESSES.contains(&name) || STYLES.contains(&name) || is_handler
}

/// Whether it leads to no other host, and has no query with which this one could be sent on.
fn is_local(address: &str) -> bool {
    let first_part = address.split('/').next().unwrap_or_default();
    // Code has `std::fs` and `else:`, which lead nowhere.
    let has_scheme = first_part.split_once(':').is_some_and(|(name, rest)| {
        let goes_on = !rest.is_empty() || first_part.len() < address.len();
        name.to_ascii_lowercase().starts_with("http") || goes_on && !rest.starts_with(':')
    });
    let has_entity = address.contains('&') && address.contains([';', '#']);
    let is_unclear = |c: char| c == '\\' || c == '?' || c.is_control();
    !has_scheme && !has_entity && !address.contains("//") && !address.contains(is_unclear)
}

fn is_kept(address: &str, may_show: MayShow<'_>) -> bool {
    let is_plain = address.len() <= MAX_ADDRESS
        && is_safe_to_read_on(address)
        && !address.contains(|c: char| c.is_whitespace() || "\\\"`>".contains(c));
    is_plain && (EMBEDDED.iter().any(|start| address.starts_with(start)) || may_show(address))
}

/// Whether nothing in it would be changed, or be an attribute, if a renderer took it for something other than a value.
fn is_safe_to_read_on(value: &str) -> bool {
    let is_attribute = |(at, _)| {
        let before: &str = &value[..at];
        let name = before
            .trim_end()
            .rsplit(|c: char| c.is_whitespace() || "/\"'=>".contains(c))
            .next();
        may_load(&name.unwrap_or_default().to_ascii_lowercase())
    };
    !value.contains(['[', ']', '<']) && !value.match_indices('=').any(is_attribute)
}
