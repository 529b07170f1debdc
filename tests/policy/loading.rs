//! Mistakes in a policy are found before it judges anything.

use toolgate::prelude::*;
use toolgate::testing;

use super::office;
use super::rules::EXAMPLE;

fn load(text: &str) -> Result<Policy, String> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("rules.toml");
    std::fs::write(&file, text).unwrap();
    let checked = Policy::load(file).and_then(|policy| {
        policy
            .check(&office().definitions().unwrap())
            .map(|()| policy)
    });
    checked.map_err(|error| error.to_string())
}

#[test]
fn an_error_shows_the_file_the_line_and_the_nearest_name() {
    let mut wrong = Vec::new();
    for (line, words) in [
        ("tool = ['refund']", "did you mean `tools`?"),
        ("tools = ['refnd']", "did you mean `refund`?"),
        ("tools = ['Refund']", "did you mean `refund`?"),
        ("tools = ['nothing_*']", "unknown tool `nothing_*`"),
        ("tools = 'refund'", "list"),
        ("side_effects = ['paymnet']", "did you mean `payment`?"),
        ("side_effects = ['Payment']", "lower-case"),
        ("default = 'allow'", "move it above"),
        (
            "when = 'args.amont > 1'\ntools = ['refund']",
            "did you mean `amount`?",
        ),
        (
            "when = 'args[\"amont\"] == 1'\ntools = ['refund']",
            "did you mean `amount`?",
        ),
        (
            "when = 'has(args.amont)'\ntools = ['refund']",
            "did you mean `amount`?",
        ),
        (
            "when = 'args.amount.cents > 1'\ntools = ['refund']",
            "no argument `amount.cents`",
        ),
        ("when = 'args.amount > 1'", "has(args.amount)"),
        (
            "when = 'args.all == true'\ntools = ['list_payments']",
            "no argument `all`",
        ),
        ("when = 'arg.amount > 1'", "did you mean `args`?"),
        ("when = 'run.taint'", "did you mean `run.tainted`?"),
        ("when = 'run.vouch(1)'", "did you mean `vouches`?"),
        (
            "when = 'run.sum(\"refund\") > 1'",
            "run.sum(\"tool\", \"argument\")",
        ),
        (
            "when = 'run.count(\"refnd\") > 1'",
            "did you mean `refund`?",
        ),
        (
            "when = 'run.sum(\"refund\", \"amont\") > 1'",
            "did you mean `amount`?",
        ),
        ("when = 'tool.name == \"refnd\"'", "did you mean `refund`?"),
        (
            "when = 'tool.name in [\"refund\", \"lokup\"]'",
            "did you mean `lookup`?",
        ),
        ("when = 'hots(\"a\") == \"a\"'", "did you mean `host`?"),
        ("when = 'under(\"a\")'", "under(path, folder)"),
        ("when = 'actor.role == admin'", "Text needs quotes"),
        ("when = 'args.amount >'", "not valid CEL"),
        ("when = ''", "not valid CEL"),
        ("when = ‘true’", "plain space or quote"),
        ("when =\u{a0}'true'", "plain space or quote"),
        ("limit = {max = 1, per = 'daily'}", "span of time"),
        ("limit = {max = nan, per = '1d'}", "zero or more"),
    ] {
        let error = load(&format!("[[rule]]\nname = 'r'\nverdict = 'deny'\n{line}\n"))
            .err()
            .unwrap_or_default();
        let parts = ["rules.toml:4: ", words, line.lines().next().unwrap()];
        wrong.extend(
            (!parts.iter().all(|part| error.contains(part))).then(|| format!("{line} -> {error}")),
        );
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_rule_that_cannot_mean_what_it_says_is_refused() {
    for (text, words) in [
        ("[[rules]]\nverdict = 'deny'", "did you mean `rule`?"),
        ("[rule]\nverdict = 'deny'", "[[rule]]"),
        ("[[rule]]\nname = 'a'", "verdict"),
        ("[[rule]]\nverdict = 'block'", "write allow, defer or deny"),
        ("[[rule]]\ntools = []\nverdict = 'deny'", "matches nothing"),
        (
            "rule = [{name = 'a', verdict = 'deny'}, {name = 'a', verdict = 'allow'}]",
            "two rules are named `a`",
        ),
        (
            "rule = [{name = 'a', limit = {max = 1, per = '1h'}, verdict = 'allow'}]",
            "past the limit",
        ),
        (
            "[[rule]]\nverdict = 'deny'\nwhen = '''\n  true &&\n  run.taint'''",
            "rules.toml:5: ",
        ),
        (
            "mcp.a = {command = ['a'], bearer_env = 'KEY'}",
            "is for a `url`",
        ),
        (
            "mcp.a = {url = 'https://a.test/', secret_env = ['KEY']}",
            "are for a `command`",
        ),
    ] {
        let error = load(text).unwrap_err();
        assert!(error.contains(words), "{text}: {error}");
    }
}

#[test]
fn a_condition_that_is_too_long_or_deep_is_refused() {
    let nested = |open: &str, close: &str| format!("{}true{}", open.repeat(600), close.repeat(600));
    for when in [
        nested("(", ")"),
        nested("[", "]"),
        nested("1+", ""),
        nested("", ".a()"),
        nested("true || ", ""),
    ] {
        assert!(
            load(&format!("[[rule]]\nverdict = 'deny'\nwhen = '{when}'")).is_err(),
            "{when:.20}"
        );
    }
    let loads =
        |when: String| load(&format!("[[rule]]\nverdict = 'deny'\nwhen = '{when}'")).is_ok();
    assert_eq!(
        [4096, 4097].map(|bytes| loads(format!("{:bytes$}", "true"))),
        [true, false]
    );
    assert!(loads(format!("0 in {:?}", [1; 100])));
    assert_eq!(
        [10, 40].map(|deep| loads(format!("{}true{}", "(".repeat(deep), ")".repeat(deep)))),
        [true, false]
    );
}

#[test]
fn a_file_that_is_too_large_is_refused_and_never_cut_short() {
    let full = format!("default = 'allow'\n#{}", "x".repeat((4 << 20) - 19));
    load(&full).unwrap();
    assert!(
        load(&format!("{full}\n[[rule]]\nverdict = 'deny'"))
            .unwrap_err()
            .contains("at most 4194304 bytes")
    );
}

#[test]
fn a_rule_may_name_what_only_some_tools_have() {
    /// Store any JSON.
    #[function_tool(side_effects = [])]
    fn keep_record(record: Value) -> Value {
        record
    }
    for text in [
        "rule = [{when = 'has(args.amount) && args.amount > 1', verdict = 'deny'}]",
        "rule = [{when = 'tool.name == \"refund\" && args.amount > 1', verdict = 'deny'}]",
        "rule = [{tools = ['keep_record'], when = 'args.record.kind == 1', verdict = 'deny'}]",
        "rule = [{side_effects = ['unlabelled'], verdict = 'deny'}]",
    ] {
        let tools = office().and(tools![keep_record]).definitions().unwrap();
        Policy::parse(text).unwrap().check(&tools).unwrap();
    }
}

#[test]
fn a_file_for_several_programs_may_name_their_tools_and_labels() {
    let text = "allow_unknown_tools = true\nrule = [{tools = ['other'], side_effects = ['theirs'], verdict = 'deny'}]";
    load(text).unwrap();
    let misspelt = "allow_unknown_tools = true\nrule = [{tools = ['refund'], when = 'args.amont > 1', verdict = 'deny'}]";
    assert!(
        load(misspelt)
            .unwrap_err()
            .contains("did you mean `amount`?")
    );
}

#[test]
fn line_endings_and_a_byte_order_mark_do_not_change_a_policy() {
    let resaved = load(&format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"))).unwrap();
    assert_eq!(resaved.version(), load(EXAMPLE).unwrap().version());
}

#[tokio::test]
async fn a_runner_does_not_start_on_a_bad_policy_or_without_a_required_gate() {
    for (text, words) in [
        (
            "rule = [{tools = ['refnd'], verdict = 'deny'}]",
            "did you mean `refund`?",
        ),
        (
            "default = 'allow'\nrequire_gates = ['stage0']",
            "STAGE0_API_KEY",
        ),
    ] {
        let error = testing::runner()
            .policy(text.parse().unwrap())
            .build()
            .await
            .unwrap_err()
            .to_string();
        assert!(error.contains(words), "{error}");
    }
}

/// The test starts a copy of its own binary in a folder that has a policy file.
#[tokio::test]
async fn a_builder_that_would_pass_over_the_folders_policy_file_does_not_start() {
    if std::env::var_os("BESIDE_A_POLICY_FILE").is_some() {
        assert!(
            Runner::builder()
                .build()
                .await
                .unwrap_err()
                .to_string()
                .contains("from_env")
        );
        let with_a_store = Runner::builder().store(Store::memory().unwrap());
        assert!(
            with_a_store
                .build()
                .await
                .unwrap_err()
                .to_string()
                .contains("from_env")
        );
        Runner::builder()
            .policy(Policy::builtin())
            .build()
            .await
            .unwrap();
        return drop(testing::runner().build().await.unwrap());
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("toolgate.toml"), "default = 'deny'").unwrap();
    let mut again = tokio::process::Command::new(std::env::current_exe().unwrap());
    again
        .arg("a_builder_that_would_pass_over")
        .env("BESIDE_A_POLICY_FILE", "1")
        .current_dir(folder.path());
    let output = again.output().await.unwrap();
    assert!(
        output.status.success() && folder.path().join(".toolgate").exists(),
        "{output:?}"
    );
}
