//! Methods as tools, and tools that return pictures.

use std::sync::Mutex;

use toolgate::Image;
use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

use crate::support::agent;

#[derive(Default)]
struct Billing {
    credits: Mutex<Vec<u32>>,
}

#[function_tools]
impl Billing {
    const USUAL: u32 = 5;

    /// Give credit.
    #[function_tool(side_effects = ["payment"], name = "billing_credit")]
    async fn credit(
        &self,
        #[inject] call: CallInfo,
        #[default(Self::USUAL)] amount: u32,
    ) -> String {
        self.credits.lock().unwrap().push(amount);
        format!("{} in all, by {}", self.total(), call.tool())
    }

    /// The currency.
    #[function_tool(side_effects = [])]
    fn billing_currency() -> &'static str {
        "EUR"
    }

    #[cfg(any())]
    #[function_tool(side_effects = [])]
    fn left_out(&self) {}

    fn total(&self) -> u32 {
        self.credits.lock().unwrap().iter().sum()
    }
}

#[function_tools]
impl Billing {
    /// The balance.
    #[toolgate::function_tool(side_effects = [])]
    fn billing_balance(&self) -> u32 {
        self.total()
    }
}

fn names(tools: Tools) -> Vec<String> {
    tools
        .definitions()
        .unwrap()
        .iter()
        .map(|tool| tool.spec().name.clone())
        .collect()
}

#[test]
fn methods_are_listed_one_by_one_or_all_together() {
    assert_eq!(names(tools![self::Billing::credit]), ["billing_credit"]);
    assert_eq!(
        names(tools![Billing]),
        ["billing_balance", "billing_credit", "billing_currency"]
    );
    assert!(
        tools![String]
            .definitions()
            .unwrap_err()
            .to_string()
            .contains("has no tools")
    );
    assert_eq!(Billing::default().billing_balance(), 0);
}

#[tokio::test]
async fn a_method_runs_on_the_runners_state_and_only_when_it_is_allowed() {
    let model = ScriptedModel::new()
        .call("billing_credit", "{}")
        .call("billing_credit", json!({"amount": 900}))
        .calls([("billing_balance", "{}"), ("billing_currency", "{}")])
        .say("ok");
    let agent = agent(&model, tools![Billing]);
    let policy = "default = 'allow'\n[[rule]]\ntools = ['billing_credit']\nwhen = 'args.amount > 100'\nverdict = 'deny'";
    let builder = || testing::runner().policy(policy.parse().unwrap());
    let error = builder()
        .build()
        .await
        .unwrap()
        .run(&agent, "go")
        .await
        .unwrap_err();
    assert!(error.to_string().contains("Billing>; give one"), "{error}");

    let runner = builder().state(Billing::default()).build().await.unwrap();
    runner.run(&agent, "go").await.unwrap().finished().unwrap();
    let told = model.tool_results();
    assert_eq!(
        [&told[0], &told[1][..4], &told[2], &told[3]],
        ["5 in all, by billing_credit", "DENY", "5", "EUR"]
    );
}

fn dot() -> Image {
    Image::from_bytes("image/gif", b"GIF89a")
}

/// Draw a dot.
#[function_tool(side_effects = [])]
fn one_picture() -> std::io::Result<Image> {
    Ok(dot())
}

/// Draw a report.
#[function_tool(side_effects = [])]
fn nested_pictures() -> Value {
    let quoted = json!(dot()).to_string();
    json!([dot(), {"chart": dot()}, Image::Url("https://a.test/x.png".into()), quoted])
}

#[tokio::test]
async fn a_picture_reaches_the_model_as_one_wherever_it_stands_in_the_output() {
    let model = ScriptedModel::new()
        .calls([("one_picture", "{}"), ("nested_pictures", "{}")])
        .say("ok");
    let runner = testing::runner().build().await.unwrap();
    let run = runner
        .run(&agent(&model, tools![one_picture, nested_pictures]), "go")
        .await;
    run.unwrap().finished().unwrap();
    let [.., Message::Tool(one), Message::Tool(nested)] = &model.last_messages()[..] else {
        panic!()
    };
    assert_eq!(
        (&*one.content.to_text(), &one.images[..]),
        ("(picture 1)", &[dot()][..])
    );
    let rest = json!(["(picture 1)", {"chart": "(picture 2)"}, {"url": "https://a.test/x.png"}, json!(dot()).to_string()]);
    assert_eq!(
        (
            nested.content.decode::<Value>().unwrap(),
            nested.images.len()
        ),
        (rest, 2)
    );
}

/// Fetch what claims to be a picture.
#[function_tool(side_effects = [])]
fn bad_picture() -> Image {
    Image::from_bytes("image/png", b"<html>")
}

#[tokio::test]
async fn a_picture_that_a_provider_would_refuse_stays_out_of_the_conversation() {
    let model = ScriptedModel::new().call("bad_picture", "{}").say("ok");
    let runner = testing::runner().build().await.unwrap();
    let run = runner.run(&agent(&model, tools![bad_picture]), "go").await;
    run.unwrap().finished().unwrap();
    let [.., Message::Tool(result)] = &model.last_messages()[..] else {
        panic!()
    };
    assert!(result.images.is_empty() && result.content.get().contains("cannot be shown"));
}
