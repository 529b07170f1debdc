//! Regular expressions as CEL defines them.
//!
//! CEL follows RE2, in which `\w`, `\d`, `\s` and `\b` know only ASCII. In the `regex` crate they know all of Unicode,
//! so `^\w+$` would take a Cyrillic look-alike of a name.

use std::convert::Infallible;
use std::ops::Range;

use regex::{Regex, RegexBuilder};
use regex_syntax::ast::{self, AssertionKind, Ast, ClassPerl, ClassPerlKind, ClassSetItem, Span};

const MAX_BYTES: usize = 4096;
const MAX_COMPILED_BYTES: usize = 10 << 20;

pub(super) fn compile(pattern: &str) -> Result<Regex, String> {
    if pattern.len() > MAX_BYTES {
        return Err(format!("a pattern has at most {MAX_BYTES} bytes"));
    }
    let invalid =
        |problem: &dyn std::fmt::Display| format!("that is not a valid pattern: {problem}");
    let tree = ast::parse::Parser::new()
        .parse(pattern)
        .map_err(|error| invalid(error.kind()))?;
    let Ok(replacements) = ast::visit(
        &tree,
        AsciiClasses {
            pattern,
            replacements: Vec::new(),
        },
    );
    let mut ascii = pattern.to_owned();
    for (range, replacement) in replacements.into_iter().rev() {
        ascii.replace_range(range, &replacement);
    }
    RegexBuilder::new(&ascii)
        .size_limit(MAX_COMPILED_BYTES)
        .build()
        .map_err(|error| invalid(&error))
}

/// Finds the classes and word boundaries of a pattern from left to right, each with its ASCII form.
struct AsciiClasses<'a> {
    pattern: &'a str,
    replacements: Vec<(Range<usize>, String)>,
}

fn range(span: Span) -> Range<usize> {
    span.start.offset..span.end.offset
}

fn spelt_out(class: &ClassPerl) -> String {
    let members = match class.kind {
        ClassPerlKind::Digit => "0-9",
        ClassPerlKind::Space => r"\t\n\f\r\x20",
        ClassPerlKind::Word => "0-9A-Za-z_",
    };
    format!("[{}{members}]", if class.negated { "^" } else { "" })
}

impl ast::Visitor for AsciiClasses<'_> {
    type Output = Vec<(Range<usize>, String)>;
    type Err = Infallible;

    fn finish(self) -> Result<Self::Output, Infallible> {
        Ok(self.replacements)
    }

    fn visit_pre(&mut self, node: &Ast) -> Result<(), Infallible> {
        match node {
            // Folding case would add the Kelvin sign to `k`.
            Ast::ClassPerl(class) => self
                .replacements
                .push((range(class.span), format!("(?-i:{})", spelt_out(class)))),
            Ast::Assertion(assertion)
                if matches!(
                    assertion.kind,
                    AssertionKind::WordBoundary | AssertionKind::NotWordBoundary
                ) =>
            {
                let written = &self.pattern[range(assertion.span)];
                self.replacements
                    .push((range(assertion.span), format!("(?-u:{written})")));
            }
            _ => {}
        }
        Ok(())
    }

    fn visit_class_set_item_pre(&mut self, item: &ClassSetItem) -> Result<(), Infallible> {
        if let ClassSetItem::Perl(class) = item {
            self.replacements
                .push((range(class.span), spelt_out(class)));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_pattern_means_what_it_did_on_ascii_text(
            pattern in r"(\\[wWdDsSbB\\]|[a1 .+*|^$]|\[\^?(\\[wdsWDS]|a|_){1,3}\]|\(\?i\)){1,6}",
            text in "[aA1_ .\\\\]{0,5}",
        ) {
            let matches = |regex: Regex| regex.is_match(&text);
            prop_assert_eq!(compile(&pattern).ok().map(matches), Regex::new(&pattern).ok().map(matches));
        }
    }
}
