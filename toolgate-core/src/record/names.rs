//! When two spellings are one name.

use icu_normalizer::ComposingNormalizerBorrowed;

/// The spelling that names are compared by: without letter case, Unicode's variant forms or the space around them.
pub fn fold_name(name: &str) -> String {
    let normalizer = ComposingNormalizerBorrowed::new_nfkc();
    // Going through upper case makes one letter of the two sigmas, and `ss` of `ß`.
    let folded = normalizer
        .normalize(name)
        .to_lowercase()
        .to_uppercase()
        .to_lowercase();
    normalizer.normalize(folded.trim()).into_owned()
}

/// Whether two names are one person's.
pub fn is_same_person(left: &str, right: &str) -> bool {
    fold_name(left) == fold_name(right)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_composition_and_outer_space_make_no_other_person() {
        for (left, right) in [
            ("émile", "Émile"),
            ("e\u{301}mile", " ÉMILE\n"),
            ("ａｎｎ", "Ann"),
            ("Strauß", "STRAUSS"),
        ] {
            assert!(is_same_person(left, right), "{left} {right}");
        }
        assert!(!is_same_person("emile", "émile"));
        assert!(!is_same_person("auth0|123", "auth0|1234"));
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_name_in_either_case_is_the_same_person(name in "\\PC{0,12}") {
            proptest::prop_assert!(is_same_person(&name, &name.to_lowercase()));
            let padded = format!(" {name} ");
            proptest::prop_assert!(is_same_person(&name, &padded));
        }
    }
}
