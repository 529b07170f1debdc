//! Options, descriptions, return types and registration.

use std::sync::{Mutex, mpsc};
use std::time::Duration;

use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

use super::{call, call_on};
use crate::support::agent;

/// Add two numbers.
///
/// The sum may be negative.
#[function_tool(side_effects = [])]
fn add(
    /// The first.
    /// It is whole.
    a: i32,
    b: i32,
) -> i32 {
    a + b
}

/// Not for the model.
#[function_tool(side_effects = ["deploy", "loop"], name = "ship-it", description = "Ship it.", idempotent, trusted_output)]
async fn ship(#[destination] _stage: String) {}

#[test]
fn doc_comments_and_options_make_the_spec() {
    let specs = tools![add, ship].definitions().unwrap();
    let adding = specs[0].spec();
    let shipping = specs[1].spec();
    assert_eq!(
        adding.description,
        "Add two numbers.\n\nThe sum may be negative."
    );
    assert_eq!(
        adding.parameters["properties"]["a"]["description"],
        "The first.\nIt is whole."
    );
    let parameters = json!({"type": "object", "properties": {"stage": {"type": "string"}}, "required": ["stage"], "additionalProperties": false});
    let expected = json!({
        "name": "ship-it", "description": "Ship it.", "side_effects": ["deploy", "loop"], "parameters": parameters,
        "destinations": ["stage"], "idempotent": true, "trusted_output": true,
    });
    assert_eq!(json!(shipping), expected);
}

#[test]
fn the_function_stays_a_function_and_its_tool_is_built_once() {
    assert_eq!(add(2, 3), 5);
    let [first, second] =
        [tools![add], tools![add]].map(|tools| tools.definitions().unwrap().remove(0));
    assert!(std::sync::Arc::ptr_eq(&first, &second));
}

#[function_tool(side_effects = [])]
fn search(
    #[default(2 + 1)] limit: u8,
    #[default("en")] language: &str,
    #[default(true)] exact: bool,
) -> String {
    format!("{limit} {language} {exact}")
}

#[tokio::test]
async fn a_default_reaches_the_schema_the_gates_and_the_tool() {
    assert_eq!(
        tools![search].definitions().unwrap()[0].spec().parameters["properties"]["limit"]["default"],
        3
    );
    let model = toolgate::testing::ScriptedModel::new()
        .call("search", json!({"exact": false}))
        .say("done");
    let policy =
        r#"rule = [{tools = ["search"], when = 'args.limit == 3 && args.language == "en"', verdict = "allow"}]"#
            .parse()
            .unwrap();
    let runner = toolgate::testing::runner()
        .policy(policy)
        .build()
        .await
        .unwrap();
    runner
        .run(&crate::support::agent(&model, tools![search]), "go")
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(model.tool_results(), ["3 en false"]);
}

#[tool_type]
struct Receipt {
    id: u64,
}

type Parsed<T> = Result<T, std::num::ParseIntError>;

#[function_tool(side_effects = [])]
async fn returns_nothing() {}

#[function_tool(side_effects = [])]
async fn returns_struct() -> Option<Receipt> {
    Some(Receipt { id: u64::MAX })
}

#[function_tool(side_effects = [])]
fn returns_borrow(text: &str) -> &str {
    text.trim()
}

#[function_tool(side_effects = [])]
fn returns_opaque() -> impl serde::Serialize {
    [1, 2]
}

#[function_tool(side_effects = [])]
fn returns_alias(text: &str) -> Parsed<u8> {
    text.parse()
}

/// This `Result` is itself `Serialize`, and must still count as a failure.
#[function_tool(side_effects = [])]
async fn returns_text_error() -> Result<(), String> {
    Err("out of stock".into())
}

#[function_tool(side_effects = [])]
fn returns_no_json() -> std::collections::HashMap<(u8, u8), u8> {
    [((1, 2), 3)].into()
}

#[function_tool(side_effects = [])]
fn panics_in_a_thread() {
    panic!("on purpose")
}

#[tokio::test]
async fn every_kind_of_return_reaches_the_model() {
    for (tool, arguments, told) in [
        (tools![returns_nothing], "", "null"),
        (
            tools![returns_struct],
            "{}",
            r#"{"id":18446744073709551615}"#,
        ),
        (tools![returns_borrow], r#"{"text": " \"a\" "}"#, r#""a""#),
        (tools![returns_opaque], "{}", "[1,2]"),
        (tools![returns_alias], r#"{"text": "7"}"#, "7"),
        (
            tools![returns_alias],
            r#"{"text": "x"}"#,
            "Error: invalid digit found in string",
        ),
        (tools![returns_text_error], "{}", "Error: out of stock"),
        (
            tools![returns_no_json],
            "{}",
            "Error: the tool ran, but its output is not JSON: key must be a string",
        ),
        (
            tools![panics_in_a_thread],
            "{}",
            "Error: the tool panicked: on purpose",
        ),
    ] {
        assert_eq!(call(tool, arguments).await.told, told);
    }
}

#[function_tool(side_effects = [])]
async fn introduce(
    #[inject] greeting: State<&'static str>,
    mark: char,
    #[inject] call: CallInfo,
) -> String {
    format!("{} {} of {}{mark}", *greeting, call.tool(), call.agent())
}

#[tokio::test]
async fn injected_parameters_come_from_the_runner_and_never_from_the_model() {
    let runner = || testing::runner().state("I am");
    assert_eq!(
        call_on(runner(), tools![introduce], json!({"mark": "!"}))
            .await
            .told,
        "I am introduce of test!"
    );
    let forged = call_on(
        runner(),
        tools![introduce],
        json!({"mark": "!", "greeting": "You are"}),
    )
    .await;
    assert!(
        forged.judged.is_none() && forged.told.contains("'greeting' was unexpected"),
        "{}",
        forged.told
    );
}

#[function_tool(side_effects = [])]
fn block_until_woken(#[inject] woken: State<Mutex<mpsc::Receiver<()>>>) -> bool {
    woken
        .lock()
        .unwrap()
        .recv_timeout(Duration::from_secs(60))
        .is_ok()
}

#[function_tool(side_effects = [])]
async fn wake_blocked(#[inject] wake: State<mpsc::SyncSender<()>>) {
    tokio::task::yield_now().await;
    wake.send(()).unwrap();
}

#[tokio::test(flavor = "current_thread")]
async fn a_sync_tool_does_not_block_the_executor() {
    let (wake, woken) = mpsc::sync_channel::<()>(1);
    let runner = testing::runner()
        .state(wake)
        .state(Mutex::new(woken))
        .build()
        .await
        .unwrap();
    let model = ScriptedModel::new()
        .calls([("block_until_woken", "{}"), ("wake_blocked", "{}")])
        .say("done");
    runner
        .run(
            &agent(&model, tools![block_until_woken, wake_blocked]),
            "go",
        )
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(model.tool_results(), ["true", "null"]);
}

#[tokio::test]
async fn an_output_or_error_past_the_size_limit_does_not_reach_the_model() {
    #[function_tool(side_effects = [])]
    fn flood(fails: bool) -> Result<String, String> {
        let text = "x".repeat((32 << 20) + 1);
        if fails { Err(text) } else { Ok(text) }
    }
    for fails in [false, true] {
        let told = call(tools![flood], json!({"fails": fails})).await.told;
        assert!(
            told.ends_with("larger than the limit of 33554432 bytes"),
            "{told:.80}"
        );
    }
}

mod elsewhere {
    pub(super) const LINE: u32 = line!() + 2;
    #[toolgate::function_tool(side_effects = [], name = "namesake")]
    pub(super) fn other() {}
}

const LINE: u32 = line!() + 2;
#[function_tool(side_effects = [])]
fn namesake() {}

#[test]
fn two_tools_of_one_name_are_an_error_that_gives_both_places() {
    let build = |tools| {
        Agent::builder("test")
            .model(ScriptedModel::new())
            .tools(tools)
            .build()
    };
    let error = build(tools![namesake, elsewhere::other])
        .unwrap_err()
        .to_string();
    assert!(
        [LINE, elsewhere::LINE]
            .iter()
            .all(|line| error.contains(&format!("{}:{line}:", file!()))),
        "{error}"
    );
    assert!(build(tools![namesake, namesake]).is_ok());
}

#[test]
fn tools_of_every_module_are_registered() {
    let registered = Tools::registered().definitions().unwrap();
    let count = |name| {
        registered
            .iter()
            .filter(|tool| tool.spec().name == name)
            .count()
    };
    assert_eq!([count("ship-it"), count("namesake")], [1, 2]);
}
