//! Parameters of every kind: the gate and the tool see the same values, and bad ones reach neither.

mod conversions;

use std::collections::BTreeMap;
use std::path::Path;

use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

use super::call;
use crate::support::{Effects, agent, lookup};

/// Checks that the gates saw `expected`, and that the tool, which returns its arguments, got the same.
async fn accepted(tool: Tools, arguments: Value, expected: Value) {
    fn without_nulls(value: Value) -> Value {
        match value {
            Value::Object(fields) => fields
                .into_iter()
                .filter(|(_, field)| !field.is_null())
                .map(|(name, field)| (name, without_nulls(field)))
                .collect(),
            Value::Array(items) => items.into_iter().map(without_nulls).collect(),
            other => other,
        }
    }
    let called = call(tool, arguments).await;
    assert_eq!(
        called.judged.map(without_nulls).as_ref(),
        Some(&expected),
        "{}",
        called.told
    );
    assert_eq!(
        without_nulls(serde_json::from_str(&called.told).unwrap()),
        expected
    );
}

async fn unchanged(tool: Tools, arguments: Value) {
    accepted(tool, arguments.clone(), arguments).await;
}

async fn refused(tool: Tools, arguments: impl ToString, problem: &str) {
    let called = call(tool, arguments).await;
    assert_eq!(called.judged, None, "{}", called.told);
    assert!(
        called.told.contains("it was not run") && called.told.contains(problem),
        "{}",
        called.told
    );
}

#[function_tool(side_effects = [])]
async fn borrows(
    text: &str,
    maybe: Option<&str>,
    list: &[u8],
    path: &Path,
    place: &Place,
) -> Value {
    json!({"text": text, "maybe": maybe, "list": list, "path": path, "place": place})
}

#[function_tool(side_effects = [])]
pub(super) fn collections(
    scores: BTreeMap<String, f64>,
    by_id: BTreeMap<u32, bool>,
    pair: (u8, String),
    any: Value,
) -> Value {
    json!({"scores": scores, "by_id": by_id, "pair": pair, "any": any})
}

#[tool_type]
pub(super) struct Place {
    city: String,
    #[serde(alias = "zip")]
    postcode: Option<String>,
}

#[tokio::test]
async fn borrowed_optional_and_collection_parameters_arrive_whole() {
    let mut arguments =
        json!({"text": "a\n\"é", "list": [1, 2], "path": "a/b", "place": {"city": "Oslo"}});
    unchanged(tools![borrows], arguments.clone()).await;
    arguments["maybe"] = "yes".into();
    unchanged(tools![borrows], arguments).await;
    let arguments = json!({"scores": {"a": 1.5}, "by_id": {"7": true}, "pair": [1, "b"], "any": [{"x": u64::MAX}]});
    unchanged(tools![collections], arguments).await;
}

fn three() -> u8 {
    3
}

#[function_tool(side_effects = [])]
pub(super) fn search(
    /// What to find.
    #[serde(rename = "q")]
    #[schemars(length(min = 1))]
    query: String,
    #[serde(default = "three")]
    #[schemars(range(max = 5))]
    limit: u8,
    #[serde(default)] exact: bool,
    near: Option<Place>,
) -> Value {
    json!({"q": query, "limit": limit, "exact": exact, "near": near})
}

#[tokio::test]
async fn gates_see_defaults_and_whole_numbers_as_the_tool_does() {
    let expected = json!({"q": "a", "limit": 3, "exact": false});
    accepted(tools![search], json!({"q": "a"}), expected.clone()).await;
    accepted(
        tools![search],
        json!({"q": "a", "limit": null, "exact": null, "near": null}),
        expected.clone(),
    )
    .await;
    accepted(tools![search], json!({"q": "a", "limit": 3.0}), expected).await;
}

#[tokio::test]
async fn what_serde_alone_would_take_is_refused() {
    for (arguments, problem) in [
        (r#"["a", 1, true, null]"#, "expected a JSON object"),
        (r#"{"q": "a", "near": ["Oslo", "0150"]}"#, "at /near"),
        (r#"{"q": "a", "limit": 6}"#, "maximum of 5"),
        (r#"{"q": ""}"#, "at /q"),
        (r#"{"q": "a", "q": "b"}"#, "twice"),
        (
            r#"{"q": "a", "near": {"city": "Oslo", "city": "Rome"}}"#,
            "twice",
        ),
        (
            r#"{"q": "a", "near": {"city": "Oslo", "zip": "0150"}}"#,
            "at /near",
        ),
        (r#"{"q": "a", "limt": 1}"#, "'limt' was unexpected"),
    ] {
        refused(tools![search], arguments, problem).await;
    }
}

#[tokio::test]
async fn malformed_arguments_are_refused_with_the_cause() {
    for (arguments, problem) in [
        (r#"{"q": "a""#, "not valid JSON"),
        (r#"{"q": "a"} {"q": "b"}"#, "not valid JSON"),
        ("{}", r#""q" is a required property"#),
        (r#"{"q": null}"#, "at /q"),
        (r#"{"q": "a", "limit": "2"}"#, "at /limit"),
        (r#"{"q": "a", "limit": 2.5}"#, "at /limit"),
        (r#"{"q": "a", "limit": -1}"#, "minimum of 0"),
    ] {
        refused(tools![search], arguments, problem).await;
    }
}

#[tokio::test]
async fn the_model_is_told_what_is_wrong_inside_an_option_or_a_variant() {
    refused(
        tools![search],
        json!({"q": "a", "near": {"city": 5}}),
        r#"at /near/city: the value is not of type "string""#,
    )
    .await;
    let arguments = json!({"step": {"kind": "wait", "seconds": "ten"}});
    refused(tools![enums], arguments, "at /step/seconds").await;
    refused(tools![enums], json!({"step": {"kind": "fly"}}), r#""wait""#).await;
}

#[tokio::test]
async fn bad_arguments_run_nothing_and_the_model_may_try_again() {
    let effects = Effects::default();
    let runner = testing::runner()
        .state(effects.clone())
        .build()
        .await
        .unwrap();
    let model = ScriptedModel::new()
        .call("lookup", json!({"order": 1}))
        .call("lookup", json!({"order": "1"}))
        .say("ok");
    runner
        .run(&agent(&model, tools![lookup]), "go")
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(effects.all(), ["lookup 1"]);
}

#[tool_type]
pub(super) struct Tree {
    name: String,
    #[serde(default)]
    children: Vec<Tree>,
}

#[function_tool(side_effects = [])]
pub(super) fn recursive(tree: Tree) -> Value {
    json!({"tree": tree})
}

#[tokio::test]
async fn a_recursive_type_is_checked_and_filled_in_at_every_depth() {
    let nest =
        |leaf| json!({"tree": {"name": "a", "children": [{"name": "b", "children": [leaf]}]}});
    accepted(
        tools![recursive],
        nest(json!({"name": "c"})),
        nest(json!({"name": "c", "children": []})),
    )
    .await;
    refused(
        tools![recursive],
        nest(json!({"name": 1})),
        "at /tree/children/0/children/0/name",
    )
    .await;
}

#[tool_type]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(super) enum Step {
    Stop,
    Wait {
        #[serde(default = "three", alias = "secs")]
        seconds: u8,
    },
    Visit(Place),
    Pay(Payment),
}

#[tool_type]
#[serde(tag = "by", rename_all = "snake_case")]
pub(super) enum Payment {
    Cash,
    Post(Place),
}

#[tool_type]
pub(super) enum Figure {
    Dot,
    Circle(f64),
    Block { side: u8 },
}

#[tool_type]
#[serde(tag = "t", content = "c")]
pub(super) enum Adjacent {
    Nothing,
    At(Place),
}

#[tool_type]
#[serde(untagged)]
pub(super) enum Either {
    Number(u8),
    At(Place),
}

#[function_tool(side_effects = [])]
fn enums(
    step: Option<Step>,
    figure: Option<Figure>,
    adjacent: Option<Adjacent>,
    either: Option<Either>,
) -> Value {
    json!({"step": step, "figure": figure, "adjacent": adjacent, "either": either})
}

#[tokio::test]
async fn enums_work_in_each_of_serdes_representations() {
    for arguments in [
        json!({"step": {"kind": "stop"}, "figure": "Dot", "adjacent": {"t": "Nothing"}, "either": 1}),
        json!({"step": {"kind": "visit", "city": "Oslo"}, "figure": {"Circle": 1.5}, "either": {"city": "Rome"}}),
        json!({"step": {"kind": "pay", "by": "cash"}, "figure": {"Block": {"side": 2}}}),
        json!({"step": {"kind": "pay", "by": "post", "city": "Oslo"}, "adjacent": {"t": "At", "c": {"city": "Rome"}}}),
    ] {
        unchanged(tools![enums], arguments).await;
    }
    accepted(
        tools![enums],
        json!({"step": {"kind": "wait"}}),
        json!({"step": {"kind": "wait", "seconds": 3}}),
    )
    .await;
}

#[tokio::test]
async fn no_alias_gets_past_the_gates_inside_a_variant() {
    for arguments in [
        json!({"step": {"kind": "wait", "secs": 9}}),
        json!({"step": {"kind": "visit", "city": "Oslo", "zip": "1"}}),
        json!({"step": {"kind": "pay", "by": "post", "city": "Oslo", "zip": "1"}}),
        json!({"adjacent": {"t": "At", "c": {"city": "Oslo", "zip": "1"}}}),
        json!({"either": {"city": "Oslo", "zip": "1"}}),
    ] {
        refused(tools![enums], arguments, "unexpected").await;
    }
}

#[function_tool(side_effects = [])]
fn flat_struct(id: u8, #[serde(flatten)] place: Place) -> Value {
    json!({"id": id, "city": place.city, "postcode": place.postcode})
}

#[tool_type]
struct Plan {
    id: u8,
    #[serde(flatten)]
    step: Step,
}

#[function_tool(side_effects = [])]
fn flat_enum(id: u8, #[serde(flatten)] step: Step) -> Plan {
    Plan { id, step }
}

#[tool_type]
struct Trip {
    #[serde(flatten)]
    step: Step,
    #[serde(flatten)]
    seat: Seat,
}

#[tool_type]
#[serde(tag = "class", rename_all = "snake_case")]
enum Seat {
    First {
        #[serde(default = "three")]
        meals: u8,
    },
    Second,
}

#[function_tool(side_effects = [])]
fn flat_enums(trip: Trip) -> Value {
    json!({"trip": trip})
}

#[tokio::test]
async fn flattened_fields_stand_beside_the_others_and_take_no_alias() {
    unchanged(
        tools![flat_struct],
        json!({"id": 1, "city": "Oslo", "postcode": "1"}),
    )
    .await;
    refused(
        tools![flat_struct],
        json!({"id": 1, "city": "Oslo", "zip": "1"}),
        "zip",
    )
    .await;

    unchanged(
        tools![flat_enum],
        json!({"id": 1, "kind": "visit", "city": "Oslo"}),
    )
    .await;
    accepted(
        tools![flat_enum],
        json!({"id": 1, "kind": "wait"}),
        json!({"id": 1, "kind": "wait", "seconds": 3}),
    )
    .await;
    refused(
        tools![flat_enum],
        json!({"id": 1, "kind": "visit", "city": "Oslo", "zip": "1"}),
        "zip",
    )
    .await;

    let filled = json!({"trip": {"kind": "wait", "seconds": 3, "class": "first", "meals": 3}});
    accepted(
        tools![flat_enums],
        json!({"trip": {"kind": "wait", "class": "first"}}),
        filled,
    )
    .await;
    refused(
        tools![flat_enums],
        json!({"trip": {"kind": "visit", "city": "A", "zip": "1", "class": "second"}}),
        "zip",
    )
    .await;
}

#[function_tool(side_effects = [])]
fn flat_map(id: u8, #[serde(flatten)] labels: BTreeMap<String, String>) -> Value {
    labels
        .into_iter()
        .map(|(name, label)| (name, json!(label)))
        .chain([("id".into(), json!(id))])
        .collect()
}

#[tokio::test]
async fn a_flattened_map_takes_any_other_key() {
    unchanged(tools![flat_map], json!({"id": 1, "colour": "red"})).await;
    refused(
        tools![flat_map],
        json!({"id": 1, "colour": 5}),
        "at /colour",
    )
    .await;
}

#[tool_type]
#[serde(untagged)]
enum Recipient {
    Named {
        name: String,
    },
    Listed {
        list: String,
        #[serde(default = "three")]
        copies: u8,
    },
}

#[function_tool(side_effects = [])]
fn by_number(trees: BTreeMap<u8, Tree>, to: Recipient) -> Value {
    json!({"trees": trees, "to": to})
}

#[tokio::test]
async fn defaults_are_filled_in_under_numeric_keys_and_in_untagged_variants() {
    let filled =
        json!({"trees": {"1": {"name": "a", "children": []}}, "to": {"list": "all", "copies": 3}});
    accepted(
        tools![by_number],
        json!({"trees": {"1": {"name": "a"}}, "to": {"list": "all"}}),
        filled,
    )
    .await;
}
