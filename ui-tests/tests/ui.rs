//! Each mistake gives one error, and sound code gives none.

#[test]
fn the_compiler_says_what_is_expected() {
    let cases = trybuild::TestCases::new();
    cases.compile_fail("tests/fail/*.rs");
    cases.pass("tests/pass/*.rs");
}

#[test]
fn each_mistake_gives_one_error_and_no_warning() {
    let files = std::fs::read_dir("tests/fail")
        .unwrap()
        .map(|entry| entry.unwrap().path());
    for case in files.filter(|path| path.extension().is_some_and(|extension| extension == "rs")) {
        let said = std::fs::read_to_string(case.with_extension("stderr")).unwrap();
        let count = |level| said.lines().filter(|line| line.starts_with(level)).count();
        assert_eq!(
            (count("error"), count("warning")),
            (1, 0),
            "{}",
            case.display()
        );
        // How the compiler quotes the standard library depends on whether its sources are installed.
        assert!(
            !said.contains("$RUST") && !said.contains("$CARGO"),
            "{}",
            case.display()
        );
    }
}
