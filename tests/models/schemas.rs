//! Schemas that providers refuse as declared. Each goes through a double that enforces the refusals.

use toolgate::prelude::*;
use toolgate::{Tool, ToolSpec};

use super::stage::{Case, Stage, cases};
use super::wire::{Api, Turn, call, say};

fn plain() -> impl Iterator<Item = Case> {
    cases().filter(|case| !case.streamed)
}

/// A tool that returns its arguments.
pub(super) fn echo(name: &str, schema: Value) -> Tool {
    Tool::new(ToolSpec::new(name, "", schema, &[]), |args| async {
        Ok::<_, String>(args)
    })
    .unwrap()
}

fn object(properties: Value) -> Value {
    json!({"type": "object", "properties": properties})
}

/// Offers tools, has the model make these calls of the first, and checks that no request was refused.
async fn offer(case: Case, tools: impl Into<Tools>, calls: &[Value]) -> Stage {
    let tools = tools.into();
    let name = tools.definitions().unwrap()[0].spec().name.clone();
    let mut turn = Turn::default();
    for (number, arguments) in calls.iter().enumerate() {
        turn = turn.and(&format!("c{number}"), &name, arguments);
    }
    let stage = case.enforce(&[turn, say("ok")]).await;
    stage
        .finish(
            &builder!(case.api, &stage.url, |model| model)
                .tools(tools)
                .build()
                .unwrap(),
            "go",
        )
        .await
        .unwrap();
    assert_eq!(
        stage.server.requests().len(),
        if calls.is_empty() { 1 } else { 2 }
    );
    stage
}

fn ran(stage: &Stage) -> Vec<bool> {
    stage
        .results(1)
        .iter()
        .map(|(_, told)| !told.contains("was not run"))
        .collect()
}

#[tool_type]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Delivery {
    /// By post.
    Post {
        street: String,
    },
    Collect {
        shop: u32,
    },
}

#[function_tool(side_effects = [])]
fn ship(_order: String, #[serde(flatten)] _how: Delivery) {}

#[tokio::test]
async fn a_union_at_the_root_goes_as_one_object_and_is_validated_here() {
    for case in plain() {
        let calls = [
            json!({"order": "A", "kind": "collect", "shop": 1}),
            json!({"order": "A", "kind": "post", "shop": 1}),
        ];
        let stage = offer(case, tools![ship], &calls).await;
        let (schema, _) = stage.schema(0, 0);
        let names: Vec<_> = schema["properties"].as_object().unwrap().keys().collect();
        assert_eq!(names, ["kind", "order", "shop", "street"]);
        assert_eq!(
            schema["properties"]["kind"]["enum"],
            json!(["post", "collect"])
        );
        assert_eq!(schema["required"], json!(["order", "kind"]));
        assert!(
            schema["description"]
                .as_str()
                .unwrap()
                .contains(r#"kind = "post", street"#),
            "{schema}"
        );
        assert_eq!(ran(&stage), [true, false]);
    }
}

#[tokio::test]
async fn no_parameter_is_lost_however_the_root_is_put_together() {
    let part = |name: &str| object(json!({name: {"type": "string"}}));
    let rows = [
        json!({"allOf": [part("a"), {"anyOf": [part("b"), {"$ref": "#/$defs/C"}]}], "$defs": {"C": part("c")}}),
        json!({"$ref": "#/definitions/All", "definitions": {"All": {"oneOf": [part("a"), part("b"), part("c")]}}}),
        json!({"properties": {"a": {}}, "if": {"required": ["a"]}, "then": part("b"), "else": part("c")}),
        json!({"properties": {"a": true}, "required": ["b"], "dependentSchemas": {"a": part("c")}, "not": {"enum": [1]}}),
    ];
    for case in plain() {
        for declared in &rows {
            let (schema, _) = offer(case, echo("t", declared.clone()), &[])
                .await
                .schema(0, 0);
            assert_eq!(
                Vec::from_iter(schema["properties"].as_object().unwrap().keys()),
                ["a", "b", "c"],
                "{declared}"
            );
        }
    }
}

#[tokio::test]
async fn a_pattern_that_providers_cannot_compile_stays_here() {
    let mut declared = object(json!({
        "mail": {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+$"},
        "name": {"type": "string", "pattern": r"^\p{L}+$"},
        "code": {"type": "string", "pattern": r"^(?:[a-z]|\d)+$"},
    }));
    declared["required"] = json!(["mail", "code"]);
    for case in plain() {
        let calls = [
            json!({"mail": "a@b", "code": "1"}),
            json!({"mail": ".a@b", "code": "1"}),
        ];
        let stage = offer(case, echo("t", declared.clone()), &calls).await;
        let (schema, strict) = stage.schema(0, 0);
        assert!(
            strict
                && schema["properties"]["mail"]["description"]
                    .as_str()
                    .unwrap()
                    .contains("(?!"),
            "{schema}"
        );
        assert_eq!(schema["properties"]["code"], declared["properties"]["code"]);
        assert_eq!(ran(&stage), [true, false]);
    }
}

#[tokio::test]
async fn an_object_that_names_no_fields_stays_open() {
    for case in plain() {
        let workflow = echo("run_workflow", object(json!({"inputs": object(json!({}))})));
        let stage = offer(case, workflow, &[json!({"inputs": {"env": "prod"}})]).await;
        let (schema, strict) = stage.schema(0, 0);
        assert!(
            !strict && schema["properties"]["inputs"]["additionalProperties"] != false,
            "{schema}"
        );
        assert_eq!(stage.results(1)[0].1, r#"{"inputs":{"env":"prod"}}"#);
    }
}

#[tool_type]
struct Thought {
    #[serde(skip_serializing_if = "Option::is_none")]
    working: Option<String>,
    reasoning: String,
    doubt: Option<String>,
    answer: u32,
}

#[function_tool(side_effects = [])]
fn think(
    _zeta: Option<u8>,
    #[default(1)] _middle: u8,
    _thoughts: Vec<Thought>,
    #[default(2)] _alpha: u8,
) {
}

#[tokio::test]
async fn properties_keep_their_declared_order() {
    let fields = ["working", "reasoning", "doubt", "answer"];
    let assert_in_order = |text: &str, names: &[&str]| {
        let places: Vec<_> = names
            .iter()
            .map(|name| text.find(&format!("\"{name}\":{{")).unwrap())
            .collect();
        assert!(places.is_sorted(), "{names:?} in {text}");
    };
    for (case, strict) in plain().flat_map(|case| [(case, true), (case, false)]) {
        let stage = case
            .enforce(&[say(r#"{"reasoning":"So.","answer":1}"#)])
            .await;
        let builder = || builder!(case.api, &stage.url, |model| model.strict(strict));
        stage
            .finish(&builder().tools(tools![think]).build().unwrap(), "go")
            .await
            .unwrap();
        stage
            .finish(&builder().output::<Thought>().build().unwrap(), "go")
            .await
            .unwrap();

        let sent: Vec<_> = stage
            .server
            .requests()
            .iter()
            .map(|seen| String::from_utf8(seen.body.to_vec()).unwrap())
            .collect();
        assert_in_order(
            &sent[0],
            &[&["zeta", "middle", "thoughts"], &fields[..], &["alpha"]].concat(),
        );
        if strict || case.api != Api::Anthropic {
            assert_in_order(&sent[1], &fields);
        }
        let instructions = &sent[1][sent[1].find("Its schema").unwrap()..];
        assert_in_order(&instructions.replace("\\\"", "\""), &fields);
        assert!(!sent.concat().contains("toolgate"));
    }
    // The user's own `serde_json` still sorts.
    assert_eq!(json!({"b": 1, "a": 2}).to_string(), r#"{"a":2,"b":1}"#);
}

#[tool_type]
struct Outline {
    thought: Thought,
    parts: Vec<Outline>,
}

#[function_tool(side_effects = [])]
fn outline(_outline: Outline, _labels: std::collections::BTreeMap<String, f64>) {}

#[tokio::test]
async fn only_a_recursive_type_stays_a_reference() {
    for case in plain() {
        let (schema, _) = offer(case, tools![outline], &[]).await.schema(0, 0);
        let outline = &schema["properties"]["outline"]["properties"];
        assert_eq!(
            outline["thought"]["properties"]["answer"],
            json!({"type": "integer", "minimum": 0})
        );
        assert_eq!(
            outline["parts"]["items"],
            json!({"$ref": "#/$defs/Outline"})
        );
        assert_eq!(
            Vec::from_iter(schema["$defs"].as_object().unwrap().keys()),
            ["Outline"]
        );
    }
}

#[tokio::test]
async fn references_that_double_at_each_step_stay_small() {
    let step = |level: usize| {
        let next = json!({"$ref": format!("#/$defs/d{}", level + 1)});
        (
            format!("d{level}"),
            if level < 30 {
                object(json!({"a": next, "b": next}))
            } else {
                json!({"type": "string"})
            },
        )
    };
    let declared = json!({"$ref": "#/$defs/d0", "$defs": Value::from_iter((0..=30).map(step))});
    for case in plain() {
        let stage = offer(case, echo("t", declared.clone()), &[]).await;
        assert!(stage.server.requests()[0].body.len() < 100_000);
    }
}

#[tokio::test]
async fn other_shapes_that_providers_refuse_are_mended() {
    let text = json!({"type": "string"});
    let rows = [
        (json!({"type": "array"}), json!([1]), json!(1)),
        (
            json!({"type": "array", "items": [text, {"type": "integer"}]}),
            json!(["a", 1]),
            json!([1, 1]),
        ),
        (
            json!({"type": "array", "prefixItems": [text], "items": false}),
            json!(["a"]),
            json!(["a", "b"]),
        ),
        (
            json!({"type": "number", "minimum": 0, "exclusiveMinimum": true}),
            json!(1),
            json!(0),
        ),
        (json!({"enum": ["a", "b"]}), json!("a"), json!("c")),
        (
            json!({"allOf": [{"$ref": "#/properties/other"}], "description": "The same."}),
            json!("a"),
            json!(1),
        ),
        (
            json!({"type": "object", "patternProperties": {"^(?!_)": text}, "additionalProperties": false}),
            json!({"a": "b"}),
            json!({"_": "b"}),
        ),
        (
            json!({"type": "integer", "format": "int64", "nullable": true, "x-unit": "m"}),
            json!(1),
            json!("1"),
        ),
    ];
    for case in plain() {
        for (field, good, bad) in &rows {
            let tool = echo("t", object(json!({"field": field, "other": text})));
            let stage = offer(case, tool, &[json!({"field": good}), json!({"field": bad})]).await;
            assert_eq!(ran(&stage), [true, false], "{field}");
        }
    }
}

#[tokio::test]
async fn a_name_that_anthropic_refuses_is_changed_on_the_way_out_and_back() {
    let declared = object(json!({"$filter": object(json!({"ids[]": {"type": "string"}}))}));
    for case in cases().filter(|case| case.api == Api::Anthropic) {
        let only_field = |schema: &Value| {
            schema["properties"]
                .as_object()
                .unwrap()
                .clone()
                .into_iter()
                .next()
                .unwrap()
        };
        let stage = case.enforce(&[say("ok")]).await;
        let agent = |stage: &Stage| {
            builder!(case.api, &stage.url, |model| model).tools(echo("t", declared.clone()))
        };
        stage
            .finish(&agent(&stage).build().unwrap(), "go")
            .await
            .unwrap();
        let (outer, inner) = only_field(&stage.schema(0, 0).0);
        let written = json!({outer: {only_field(&inner).0: "7"}});

        let stage = case.enforce(&[call("a", "t", &written), say("ok")]).await;
        stage
            .finish(&agent(&stage).build().unwrap(), "go")
            .await
            .unwrap();
        assert_eq!(stage.results(1)[0].1, r#"{"$filter":{"ids[]":"7"}}"#);
        assert_eq!(stage.calls(1)[0].1, written);
    }
}

#[tokio::test]
async fn strict_mode_never_forces_a_null_that_could_clear_a_field() {
    let null_by_default =
        object(json!({"milestone": {"type": ["string", "null"], "default": null}}));
    for case in plain().filter(|case| case.api != Api::Anthropic) {
        let clearing = echo(
            "update",
            object(json!({"milestone": {"type": ["string", "null"]}})),
        );
        let stage = offer(
            case,
            vec![clearing, echo("find", null_by_default.clone())],
            &[],
        )
        .await;
        assert_eq!([0, 1].map(|tool| stage.schema(0, tool).1), [false, true]);
    }
}
