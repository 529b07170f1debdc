//! Each recipe in the manual gives the verdicts that it is shown with.

use toolgate::prelude::*;
use toolgate::testing::PolicyTest;
use toolgate::{Definition, ToolSpec};

use super::office;

#[tokio::test]
async fn every_recipe_meets_its_expectations() {
    let mut tools = office().definitions().unwrap();
    for (name, argument, effects) in [
        ("write_note", "path", &["filesystem_modification"][..]),
        ("fetch", "url", &[]),
        ("shell", "command", &["shell"]),
    ] {
        let parameters = json!({"type": "object", "properties": {argument: {"type": "string"}}});
        tools.push(Definition::new(ToolSpec::new(name, "", parameters, effects)).unwrap());
    }
    let recipes: Vec<_> = include_str!("../../docs/policy-recipes.md")
        .split("\n## ")
        .skip(1)
        .collect();
    assert!(!recipes.is_empty());
    for recipe in recipes {
        let block = |kind: &str| {
            recipe
                .split_once(kind)
                .unwrap()
                .1
                .split_once("```")
                .unwrap()
                .0
        };
        let policy = block("```toml").parse().unwrap();
        let runs = block("```json");
        assert_eq!(
            runs.matches("\"tool\"").count(),
            runs.matches("\"expect\"").count()
        );
        let checked = PolicyTest::new(policy, tools.clone())
            .unwrap()
            .check(runs)
            .await;
        assert!(checked.is_ok(), "{recipe}: {checked:?}");
    }
}
