//! A rule never judges a value that the tool may turn into another out of its sight.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

use crate::support::{Effects, agent};

fn lower<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(String::deserialize(deserializer)?.to_lowercase())
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "kind")]
enum Target {
    Table {
        #[serde(deserialize_with = "lower")]
        name: String,
    },
}

#[derive(Deserialize, JsonSchema)]
struct Schema(#[serde(deserialize_with = "lower")] String);

#[derive(Deserialize, JsonSchema)]
struct Options {
    cascade: bool,
}

/// Drop something.
#[function_tool(side_effects = ["data_deletion"])]
fn drop_target(
    #[inject] effects: State<Effects>,
    target: Target,
    #[destination] schema: Schema,
    options: Options,
) {
    let Target::Table { name } = target;
    effects.note(format!("{}.{name} {}", schema.0, options.cascade));
}

#[tokio::test]
async fn a_rule_on_a_parameter_whose_conversion_cannot_be_shown_stops_the_call() {
    for (condition, runs) in [
        (r#"args.target.name == "users""#, false),
        (r#"args.schema == "main""#, false),
        (r#"[args].exists(all, all.schema == "main")"#, false),
        (r#""main" in call.destinations"#, false),
        (
            r#"run.called_with("drop_target", "target.name", "users")"#,
            false,
        ),
        // This one is read as it was written, and no rule reads the others.
        ("args.options.cascade", true),
    ] {
        let policy = format!(
            "default = 'allow'\n[[rule]]\ntools = ['drop_target']\nwhen = '{condition}'\nverdict = 'deny'"
        );
        let effects = Effects::default();
        let runner = testing::runner()
            .policy(policy.parse().unwrap())
            .state(effects.clone());
        let args = json!({"target": {"kind": "Table", "name": "USERS"}, "schema": "MAIN", "options": {"cascade": false}});
        let model = ScriptedModel::new().call("drop_target", args).say("done");
        drop(
            runner
                .build()
                .await
                .unwrap()
                .run(&agent(&model, tools![drop_target]), "go")
                .await
                .unwrap(),
        );
        assert_eq!(!effects.all().is_empty(), runs, "{condition}");
    }
}
