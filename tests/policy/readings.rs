//! A condition reads a path, an address, an amount or a pattern as the tool will, or it is a fault.

use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

use super::conditions::assert_all;
use super::{call, judge};
use crate::support::agent;

/// Delete a file.
#[function_tool(side_effects = ["data_deletion"])]
fn unlink(path: String) -> std::io::Result<()> {
    std::fs::remove_file(path)
}

/// Show a file.
#[function_tool(side_effects = [])]
fn show(path: String) -> std::io::Result<String> {
    std::fs::read_to_string(path)
}

/// Link to a folder.
#[cfg(unix)]
#[function_tool(side_effects = ["link"])]
fn make_link(to: String, at: String) -> std::io::Result<()> {
    std::os::unix::fs::symlink(to, at)
}

#[cfg(unix)]
#[tokio::test]
async fn a_folder_is_the_policy_files_and_links_are_followed() {
    let root = tempfile::tempdir().unwrap();
    let path = |name: &str| root.path().join(name);
    for folder in ["scratch", "private/inner"] {
        std::fs::create_dir_all(path(folder)).unwrap();
    }
    for file in ["scratch/own", "scratch/kept", "private/secret"] {
        std::fs::write(path(file), "text").unwrap();
    }
    for (target, link) in [
        ("private", "scratch/folder"),
        ("private/inner", "scratch/deep"),
        ("private/secret", "scratch/file"),
        ("scratch/kept", "private/inward"),
        ("scratch/loop", "scratch/loop"),
    ] {
        std::os::unix::fs::symlink(path(target), path(link)).unwrap();
    }
    let policy = "rule = [
        {tools = ['unlink'], when = 'under(args.path, \"scratch\")', verdict = 'allow'},
        {tools = ['show', 'make_link'], verdict = 'allow'},
        {tools = ['show'], when = 'under(args.path, \"private\")', verdict = 'deny'},
    ]";
    std::fs::write(path("toolgate.toml"), policy).unwrap();
    let runner = testing::runner()
        .policy(Policy::load(path("toolgate.toml")).unwrap())
        .build()
        .await
        .unwrap();
    let last_result = async |calls: Vec<(&str, Value)>| {
        let model = ScriptedModel::new().calls(calls).say("Done.");
        runner
            .run(&agent(&model, tools![unlink, show, make_link]), "Go.")
            .await
            .unwrap()
            .finished()
            .unwrap();
        model.tool_results().pop().unwrap()
    };

    let reach_the_secret = [
        "private/secret",
        "scratch/folder/secret",
        "scratch/deep/../secret",
        "scratch/file",
        "private/inward",
    ];
    for name in reach_the_secret.into_iter().chain(["scratch/loop/x"]) {
        for tool in ["show", "unlink"] {
            let told = last_result(vec![(tool, json!({"path": path(name)}))]).await;
            assert!(told.starts_with("DENY"), "{tool} {name}: {told}");
        }
    }
    let link = json!({"to": path("private"), "at": path("scratch/new")});
    let told = last_result(vec![
        ("make_link", link),
        ("unlink", json!({"path": path("scratch/new/secret")})),
    ])
    .await;
    assert!(
        told.starts_with("DENY"),
        "a link from the same turn: {told}"
    );
    assert!(path("private/secret").exists() && path("private/inward").exists());

    assert_eq!(
        last_result(vec![("show", json!({"path": path("scratch/own")}))]).await,
        "text"
    );
    last_result(vec![("unlink", json!({"path": path("scratch/own")}))]).await;
    assert!(!path("scratch/own").exists());
}

async fn assert_texts(expected: &str, condition: &str, texts: &[&str]) {
    let args: Vec<_> = texts
        .iter()
        .map(|text| json!({"text": text}).to_string())
        .collect();
    assert_all(
        expected,
        &args
            .iter()
            .map(|args| (condition, args.as_str()))
            .collect::<Vec<_>>(),
    )
    .await;
}

#[tokio::test]
async fn a_url_that_clients_read_in_two_ways_is_a_fault() {
    let condition = "host(args.text) == 'allowed.test'";
    let ambiguous = [
        "http://allowed.test\\@other.test/",
        "http://other.test\\@allowed.test/",
        "http://a@other.test@allowed.test/",
        "http://other.test @allowed.test/",
        "http://{other.test,a}@allowed.test/",
        "http://allow\ned.test/",
        "http://allowed.test/\r\nHost: other.test",
        " http://allowed.test/",
        "http:allowed.test",
        "http:/allowed.test",
        "http:///allowed.test",
        "http:\\\\allowed.test",
        "//allowed.test",
        "http://allowed%2Etest/",
        "http://ａllowed.test/",
        "http://allowed。test/",
        "http://faß.test/",
        "http://0x7f.1/",
        "http://2130706433/",
        "ssh://-oProxyCommand=x@allowed.test/",
    ];
    assert_texts("fault", condition, &ambiguous).await;
    let plain = [
        "https://ALLOWED.test.:8443/a\\b?to=x@other.test#y",
        "https://ann:p%40ss@allowed.test",
        "allowed.test/a?next=https://other.test",
        "allowed.test:8080",
        "ssh://git@allowed.test/repo",
    ];
    assert_texts("true", condition, &plain).await;
    let others = [
        "http://127.0.0.1/",
        "http://[::1]:80/",
        "http://München.test/",
        "http://xn--mnchen-3ya.test",
    ];
    assert_texts(
        "true",
        "host(args.text) in ['127.0.0.1', '[::1]', 'xn--mnchen-3ya.test']",
        &others,
    )
    .await;
}

#[tokio::test]
async fn an_address_that_mailers_read_in_two_ways_is_a_fault() {
    let condition = "domain(args.text) == 'corp.test'";
    let ambiguous = [
        "root, Bob <bob@corp.test>",
        "Bob\r\nBcc: root <bob@corp.test>",
        "=?utf-8?q?eve=40other.test=3e=00?=bob@corp.test",
        "=?utf-8?q?eve=40other.test=2c?= <bob@corp.test>",
        "eve＠other.test <bob@corp.test>",
        "<root> <bob@corp.test>",
        "group:bob@corp.test",
        "bob\\@corp.test",
        "|command@corp.test",
        "-oQ@corp.test",
        "@corp.test",
        "bob@corp%2Etest",
        "bob@ｃorp.test",
    ];
    assert_texts("fault", condition, &ambiguous).await;
    let plain = [
        "o'brien+a.b@Corp.test",
        " Zoë J. O'Neil <zoe@corp.test> ",
        "\"Doe, Jane\" <jane@corp.test>",
    ];
    assert_texts("true", condition, &plain).await;
}

/// Pay an amount that comes as text, as decimal types do.
#[function_tool(side_effects = ["payment"])]
fn pay_text(amount: String) -> String {
    amount
}

/// Pay in the smallest unit.
#[function_tool(side_effects = ["payment"])]
fn pay_units(amount: u64) -> u64 {
    amount
}

/// Pay.
#[function_tool(side_effects = ["payment"])]
fn pay_float(amount: f64) -> f64 {
    amount
}

/// The verdicts on payments under one `deny` rule.
async fn pay(tool: &str, rule: &str, amounts: Value) -> String {
    let policy = format!(
        "default = 'allow'\n[[rule]]\nname = 'cap'\ntools = ['{tool}']\nverdict = 'deny'\n{rule}"
    );
    let calls: Vec<_> = amounts
        .as_array()
        .unwrap()
        .iter()
        .map(|amount| call(tool, json!({"amount": amount})))
        .collect();
    judge(
        &policy,
        tools![pay_text, pay_units, pay_float],
        json!({"input": "", "calls": calls}),
    )
    .await
}

#[tokio::test]
async fn an_amount_that_does_not_read_is_never_counted_as_zero() {
    for total in ["sum", "net"] {
        let cap = format!("when = 'run.{total}(\"pay_text\", \"amount\") >= 500'");
        assert_eq!(
            pay("pay_text", &cap, json!([" 500", "1"])).await,
            "ALLOW DENY"
        );
        for unreadable in ["1,000", "$600", "1_000", "", "NaN", "1e400", "５００"] {
            assert_eq!(
                pay("pay_text", &cap, json!([unreadable, "1"])).await,
                "ALLOW FAULT",
                "{unreadable}"
            );
        }
    }
}

#[tokio::test]
async fn money_adds_up_as_decimals_and_large_integers_stay_exact() {
    for (tool, cap, amounts) in [
        ("pay_float", "0.3", json!([0.1, 0.2, 0.01])),
        (
            "pay_float",
            "30000000.3",
            json!([10000000.1, 20000000.2, 0.01]),
        ),
        (
            "pay_units",
            "9007199254740993",
            json!([9007199254740992u64, 1, 1]),
        ),
        (
            "pay_units",
            "2000000000000000000",
            json!([1999999999999999999u64, 1, 1]),
        ),
    ] {
        let by_history = format!("when = 'run.sum(\"{tool}\", \"amount\") + args.amount > {cap}'");
        let by_limit = format!("limit = {{ sum = 'args.amount', max = {cap}, per = '1h' }}");
        for rule in [by_history, by_limit] {
            assert_eq!(
                pay(tool, &rule, amounts.clone()).await,
                "ALLOW ALLOW DENY",
                "{rule}"
            );
        }
    }
    let cases = [
        (
            "args.size > 9007199254740992.0 && args.size != 9007199254740992.0",
            r#"{"size": 9007199254740993}"#,
        ),
        (
            "args.amount != 9007199254740992",
            r#"{"amount": 9007199254740993}"#,
        ),
        (
            "args.amount * 3 == 3.3 && args.amount - 1 == 0.1",
            r#"{"amount": 1.1}"#,
        ),
    ];
    assert_all("true", &cases).await;
}

#[tokio::test]
async fn a_patterns_classes_are_ascii() {
    let cases = [
        (r"args.text.matches(r'^\w+$')", r#"{"text": "аdmin"}"#),
        (r"matches(args.text, r'^[\w.]+$')", r#"{"text": "аdmin"}"#),
        (r"args.text.matches(r'(?i)^\w+$')", r#"{"text": "\u212a"}"#),
        (r"args.text.matches(r'^\d+$')", r#"{"text": "٣"}"#),
        (r"args.text.matches(r'^\s$')", r#"{"text": "\u00a0"}"#),
        (r"args.text.matches('^' + r'\w+$')", r#"{"text": "аdmin"}"#),
    ];
    assert_all("false", &cases).await;
    let cases = [
        (
            r"args.text.matches(r'\bdrop\b') && args.text.matches(r'^\W\D[^\d]\S')",
            r#"{"text": "яdrop"}"#,
        ),
        (
            r"args.text.matches(r'^\pL+$') && !args.text.matches(r'\\w')",
            r#"{"text": "аdmin"}"#,
        ),
    ];
    assert_all("true", &cases).await;
}

#[test]
fn a_literal_that_can_never_work_is_an_error_at_load() {
    for (when, words) in [
        ("args.text.matches('(')", "not a valid pattern"),
        ("time.now > timestamp('tomorrow')", "2026-03-01T09:00:00Z"),
        ("duration('1h and a bit') > duration('1s')", "90m"),
    ] {
        let error =
            Policy::parse(&format!("[[rule]]\nverdict = 'deny'\nwhen = \"{when}\"")).unwrap_err();
        assert!(
            error.to_string().contains(words) && error.line() == Some(3),
            "{error}"
        );
    }
    let error = Policy::parse("time_zone = 'Europe/Berln'").unwrap_err();
    assert!(error.to_string().contains("Europe/Berlin"), "{error}");
}

#[tokio::test]
async fn times_can_be_compared_and_follow_the_policys_zone() {
    let cases = [
        (
            "timestamp(args.text) - time.now < duration('1h 30m')",
            r#"{"text": "2026-03-01T20:00:00+01:00"}"#,
        ),
        (
            "time.now + duration('7d') > timestamp('2026-03-08T00:00:00Z')",
            "{}",
        ),
    ];
    assert_all("true", &cases).await;
    assert_all(
        "fault",
        &[(
            "timestamp(args.text) > time.now",
            r#"{"text": "01/02/2026"}"#,
        )],
    )
    .await;

    let policy = "time_zone = 'europe/berlin'\n[[rule]]\nverdict = 'allow'
                  when = 'time.hour == 0 && time.minute == 30 && time.weekday == 1 && time.date.endsWith(\"-05\")'";
    for (time, verdict) in [
        ("2026-01-04T23:30:00Z", "ALLOW"),
        ("2026-10-04T22:30:00Z", "ALLOW"),
        ("2026-01-05T00:30:00Z", "DENY"),
    ] {
        let run =
            json!({"input": "", "time": time, "calls": [call("pay_units", json!({"amount": 1}))]});
        assert_eq!(
            judge(policy, tools![pay_units], run).await,
            verdict,
            "{time}"
        );
    }
}
