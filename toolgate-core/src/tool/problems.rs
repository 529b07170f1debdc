//! Says what is wrong with a value, in words that let a model put it right.

use jsonschema::ValidationError;
use jsonschema::error::ValidationErrorKind as Kind;

/// How many of a value's problems the model is told.
const SHOWN: usize = 5;
const MAX_CHARACTERS: usize = 400;

pub(super) fn describe<'a>(errors: impl Iterator<Item = ValidationError<'a>>) -> String {
    explain_all(&errors.take(SHOWN).collect::<Vec<_>>())
}

fn explain_all(errors: &[ValidationError<'_>]) -> String {
    // When no variant fits, all of an object's fields count as unexpected, which would mislead.
    let is_echo = |error: &&ValidationError<'_>| {
        matches!(error.kind(), Kind::UnevaluatedProperties { .. })
            && errors.iter().any(|other| variants(other).is_some())
    };
    errors
        .iter()
        .filter(|error| !is_echo(error))
        .take(SHOWN)
        .map(explain)
        .collect::<Vec<_>>()
        .join("; ")
}

/// "It fits no variant" helps nobody, so this looks for the variant that was meant.
fn explain(error: &ValidationError<'_>) -> String {
    let path = error.instance_path().as_str();
    let problem = match variants(error) {
        Some(variants) => {
            let meant = variants
                .iter()
                .filter(|errors| !errors.iter().any(|error| rules_out(error, path)));
            if let Some(errors) = meant.min_by_key(|errors| errors.len()) {
                return explain_all(errors);
            }
            let mismatches = variants
                .iter()
                .filter_map(|errors| errors.iter().find(|error| rules_out(error, path)));
            format!(
                "no variant fits ({})",
                mismatches.map(explain).collect::<Vec<_>>().join(", or ")
            )
        }
        None => error.masked_with("the value").to_string(),
    };
    let problem = if path.is_empty() {
        problem
    } else {
        format!("at {path}: {problem}")
    };
    problem.chars().take(MAX_CHARACTERS).collect()
}

/// For a union that nothing fits, what is wrong by each of its variants.
fn variants<'a>(error: &'a ValidationError<'_>) -> Option<&'a [Vec<ValidationError<'a>>]> {
    match error.kind() {
        Kind::AnyOf { context } | Kind::OneOfNotValid { context } => Some(context),
        _ => None,
    }
}

/// Whether the value at `path` has another type or tag than the variant.
fn rules_out(error: &ValidationError<'_>, path: &str) -> bool {
    match error.kind() {
        Kind::Constant { .. } => true,
        Kind::Type { .. } => error.instance_path().as_str() == path,
        _ => false,
    }
}
