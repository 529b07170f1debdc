//! What a condition sees, and how it computes.

use toolgate::prelude::*;

use super::{call, judge, office, refund_of};

#[tool_type]
struct Line {
    sku: String,
    price: f64,
    note: Option<String>,
}

fn yes() -> bool {
    true
}

/// Takes one of each kind of argument.
#[function_tool(side_effects = ["payment", "shipping"])]
fn probe(
    amount: Option<f64>,
    count: Option<i64>,
    size: Option<u64>,
    text: Option<String>,
    list: Option<Vec<String>>,
    line: Option<Line>,
    lines: Option<Vec<Line>>,
) {
    drop((amount, count, size, text, list, line, lines));
}

/// Empty a folder.
#[function_tool(side_effects = ["data_deletion"])]
fn empty_folder(#[serde(default = "yes")] recursive: bool) -> bool {
    recursive
}

/// `true`, `false` or `fault`, for a call of `probe` after some others.
async fn value(condition: &str, args: &str) -> &'static str {
    let policy = format!(
        "default = 'allow'\n[[rule]]\ntools = ['probe']\nwhen = '''{condition} '''\nverdict = 'defer'\n\
         [[rule]]\ntools = ['remove_file']\nverdict = 'deny'"
    );
    let calls = [
        call("lookup", json!({"order": "A-1"})),
        call("refund", refund_of(0.1)),
        call("refund", refund_of(0.2)),
        call("remove_file", json!({"id": "1"})),
        call("probe", args.parse().unwrap()),
    ];
    let actor = json!({"id": "ann", "role": "clerk", "ceiling": 50, "team": {"name": "blue"}});
    let run = json!({"input": "A-1, please", "agent": "desk", "actor": actor, "time": "2026-03-01T17:45:09Z", "calls": calls});
    match judge(&policy, office().and(tools![probe]), run)
        .await
        .rsplit(' ')
        .next()
        .unwrap()
    {
        "DEFER" => "true",
        "ALLOW" => "false",
        _ => "fault",
    }
}

pub(super) async fn assert_all(expected: &str, cases: &[(&str, &str)]) {
    let mut wrong = Vec::new();
    for (condition, args) in cases {
        let got = value(condition, args).await;
        wrong.extend((got != expected).then(|| format!("{condition} on {args:.80} is {got}")));
    }
    assert!(wrong.is_empty(), "not {expected}: {wrong:#?}");
}

#[tokio::test]
async fn every_fact_is_there() {
    let facts = [
        "tool.name == 'probe' && tool.side_effects == ['payment', 'shipping'] && !tool.http",
        "agent == 'desk' && agent.name == 'desk'",
        "actor.id == 'ann' && actor.role == 'clerk' && actor.ceiling == 50 && actor.team.name == 'blue'",
        "has(actor.team) && !has(actor.region)",
        "time.date == '2026-03-01' && time.weekday == 7 && time.hour == 17 && time.minute == 45",
        "time.unix == 1772387109",
        "call.destinations == ['example.com/a']",
        "run.tainted && session.tainted",
        "run.count() == 3 && run.count('refund') == 2 && run.count('re*') == 2 && session.count('lookup') == 1",
        "run.called('lookup') && !run.called('remove_file') && !run.called('probe')",
        "run.sum('refund', 'amount') == 0.3 && run.sum('probe', 'amount') == 0",
        "run.called_with('lookup', 'order', 'A-1') && !run.called_with('lookup', 'order', 'A-2')",
        "run.called_with('refund', 'amount', [0.1, 0.2]) && !run.called_with('lookup', 'order', args.list)",
        "run.vouches('A-1') && run.vouches(['A-1']) && !run.vouches(['A-1', 'A-2'])",
        "!run.vouches(1) && !run.vouches(1u) && !run.vouches(true)",
        "args.exists(name, name == 'text')",
        "!run.vouches([]) && !run.vouches(args.list) && !run.vouches(call.destinations)",
    ];
    assert_all(
        "true",
        &facts.map(|fact| (fact, r#"{"text": "see example.com/a"}"#)),
    )
    .await;
}

#[tokio::test]
async fn a_time_with_an_offset_is_seen_in_utc() {
    let policy = "rule = [{when = 'time.hour == 7 && time.minute == 0', verdict = 'allow'}]";
    for time in [
        "2026-03-02T07:00:00Z",
        "2026-03-02T09:00:00.5+02:00",
        "2026-03-02 01:30:00-05:30",
    ] {
        let run = json!({"input": "", "time": time, "calls": [call("refund", refund_of(1))]});
        assert_eq!(judge(policy, office(), run).await, "ALLOW", "{time}");
    }
}

#[tokio::test]
async fn numbers_mix_however_the_model_spelt_them() {
    let cases = [
        (
            "args.amount + 1 == 51 && args.amount / 4 == 12.5",
            r#"{"amount": 50}"#,
        ),
        (
            "args.amount + 1 == 51.5 && args.amount > 50 && 2 * args.amount == 101",
            r#"{"amount": 50.5}"#,
        ),
        (
            "args.count / 4 == 12 && args.count % 4 == 2 && args.count * 0.5 == 25",
            r#"{"count": 50}"#,
        ),
        (
            "args.count / 4 == 12 && args.count + 1 == 51",
            r#"{"count": 50.0}"#,
        ),
        (
            "args.size - 60 == -10 && args.size + 1u == 51 && -args.size < 0",
            r#"{"size": 50}"#,
        ),
        (
            "args.size > 9007199254740992 && args.size != 9007199254740992",
            r#"{"size": 9007199254740993}"#,
        ),
        (
            "args.size > 100 && args.size > 1.5",
            r#"{"size": 18446744073709551615}"#,
        ),
        (
            "args.size != 18446744073709551614u",
            r#"{"size": 18446744073709551615}"#,
        ),
        ("args.amount % 4 == 2.5", r#"{"amount": 50.5}"#),
        (
            "args.amount in [10, 50] && args.count in [5.0] && args.amount <= actor.ceiling",
            r#"{"amount": 50, "count": 5}"#,
        ),
        (
            "args.lines.all(l, l.price / 2 == 2.5) && args.lines[0].price + 1 == 6",
            r#"{"lines": [{"sku": "a", "price": 5}]}"#,
        ),
        (
            "args.lines.map(l, l.price + 1) == [6] && args.lines.exists_one(l, true)",
            r#"{"lines": [{"sku": "a", "price": 5}]}"#,
        ),
    ];
    assert_all("true", &cases).await;
}

#[tokio::test]
async fn nested_arguments_are_read() {
    let conditions = [
        "args.line.sku == 'a' && args.line.price / 2 == 2.5",
        "args['line'].sku == 'a' && args.line['price'] == 5 && double('1.5') == 1.5",
        "args.lines.all(line, line.sku == args.line.sku && line['price'] == 7)",
    ];
    let args = r#"{"line": {"sku": "a", "price": 5}, "lines": [{"sku": "a", "price": 7}]}"#;
    assert_all("true", &conditions.map(|condition| (condition, args))).await;
}

#[tokio::test]
async fn the_deepest_condition_that_loads_runs_on_an_ordinary_stack() {
    for (open, close) in [
        ("size([", "])"),
        ("1 * (", ")"),
        ("0 + ", ""),
        ("[1].map(x, ", ")[0]"),
    ] {
        let nested = |depth| format!("{}1{} == 1", open.repeat(depth), close.repeat(depth));
        let loads = |when: &String| {
            Policy::parse(&format!("[[rule]]\nverdict = 'deny'\nwhen = '{when}'")).is_ok()
        };
        let deepest = (1..30).rev().map(nested).find(loads).unwrap();
        assert_all("true", &[(&deepest, "{}")]).await;
    }
}

#[tokio::test]
async fn an_argument_that_is_left_out_is_null_or_an_empty_list() {
    let cases = [
        (
            "!has(args.amount) && args.amount == null && !has(args.line.sku)",
            "{}",
        ),
        ("!has(args.amount)", r#"{"amount": null}"#),
        (
            "has(args.line.sku) && !has(args.line.note)",
            r#"{"line": {"sku": "a", "price": 1}}"#,
        ),
        (
            "args.list.all(x, false) && size(args.list) == 0 && args.list.size() == 0 && !('a' in args.list)",
            "{}",
        ),
        (
            "args.list + ['a'] == ['a'] && (args.list + args.list).all(x, false)",
            "{}",
        ),
    ];
    assert_all("true", &cases).await;
}

#[tokio::test]
async fn a_rule_sees_the_default_that_the_tool_will_use() {
    for when in ["args.recursive == true", "args[\"recursive\"] == true"] {
        let policy = format!("default = 'allow'\nrule = [{{when = '{when}', verdict = 'deny'}}]");
        let calls = [
            call("empty_folder", json!({})),
            call("empty_folder", json!({"recursive": false})),
        ];
        assert_eq!(
            judge(
                &policy,
                tools![empty_folder],
                json!({"input": "", "calls": calls})
            )
            .await,
            "DENY ALLOW"
        );
    }
}

#[tokio::test]
async fn helpers_see_through_spellings() {
    let cases = [
        (
            "under(args.text, '/srv/data') && args.text.under('/srv')",
            r#"{"text": "/srv/data/a/../b"}"#,
        ),
        (
            "!under(args.text, '/srv/data')",
            r#"{"text": "/srv/data/../../etc/passwd"}"#,
        ),
        (
            "!under(args.text, '/srv/data')",
            r#"{"text": "/srv/database"}"#,
        ),
        (
            "host(args.text) == 'evil.test'",
            r#"{"text": "https://example.com@EVIL.test/example.com"}"#,
        ),
        (
            "domain(args.text) == 'example.com'",
            r#"{"text": "Bob <bob@Example.COM>"}"#,
        ),
        (
            "args.list.all(to, domain(to) != 'example.com')",
            r#"{"list": ["example.com@evil.test", "a@notexample.com"]}"#,
        ),
        (
            "args.text.lowerAscii().startsWith('select') && args.text.matches('^S.*1$')",
            r#"{"text": "SELECT 1"}"#,
        ),
    ];
    assert_all("true", &cases).await;
}

#[tokio::test]
async fn a_condition_that_errs_or_gives_no_boolean_is_a_fault() {
    let cases = [
        ("args.amount", r#"{"amount": 1}"#),
        ("args.amount > 100", "{}"),
        ("args.amount + 1 > 100", "{}"),
        ("1 - args.amount > 100", "{}"),
        ("args.text > 100", r#"{"text": "500"}"#),
        ("under(args.text, '.')", r#"{"text": "~/notes"}"#),
        ("actor.region == 'eu'", "{}"),
        ("1 / args.count > 0", r#"{"count": 0}"#),
        ("args.amount / args.amount > 2", r#"{"amount": 0}"#),
        ("double(args.text) > 100", r#"{"text": "NaN"}"#),
        ("args.count + 1 < 0", r#"{"count": 9223372036854775807}"#),
        (
            "domain(args.text) != 'example.com'",
            r#"{"text": "eve@evil.test, bob@example.com"}"#,
        ),
        (
            "host(args.text) != 'example.com'",
            r#"{"text": "file:///etc/passwd"}"#,
        ),
        (
            "run.vouches(args.line)",
            r#"{"line": {"sku": "a", "price": 1}}"#,
        ),
    ];
    assert_all("fault", &cases).await;
}

#[tokio::test]
async fn work_past_the_budget_is_a_fault() {
    let long = json!({"list": vec!["a"; 2000]}).to_string();
    let cases = [
        ("args.list.exists(a, args.list.exists(b, a != b))", &*long),
        (
            "!args.list.all(a, args.list.all(b, args.list.all(c, a == c)))",
            &*long,
        ),
    ];
    assert_all("fault", &cases).await;
    assert_all(
        "false",
        &[(
            "args.list.exists(a, args.list.exists(b, a != b))",
            r#"{"list": ["a", "a"]}"#,
        )],
    )
    .await;
}
