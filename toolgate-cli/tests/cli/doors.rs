//! One suite of scenarios, which gives the same outcomes through every door.

mod guard;
mod http;
mod mcp;
mod policy_test;
mod runner;

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use toolgate::record::PendingKind;
use toolgate::{CallInfo, PendingCall, Tool, ToolSpec, Tools};

use self::Outcome::{Approved, Denied, Fault, Held, Ran, Unknown};

const POLICY: &str = r#"
[groups]
staff = ["sam@corp.test"]

[[rule]]
tools = ["look_up", "refund", "credit", "wire", "mystery", "customer", "reply", "mail", "charge"]
verdict = "allow"

[[guard]]
name = "look-first"
tools = ["refund"]
when = '!run.succeeded("look_up", "order", args.order)'
verdict = "deny"

[[guard]]
name = "total"
tools = ["refund"]
when = 'run.sum("refund", "amount") + args.amount > 100'
verdict = "deny"

[[guard]]
name = "strangers"
tools = ["wire"]
when = 'run.tainted && !run.vouches(call.destinations)'
verdict = "defer"

[[rule]]
name = "daily"
tools = ["credit"]
limit = { max = 50, per = "24h", sum = 'args.amount' }
verdict = "deny"

[[guard]]
name = "repeated"
tools = ["charge"]
when = 'run.tainted && call.repeats'
verdict = "defer"

[[guard]]
name = "faulty"
tools = ["credit"]
when = 'args.amount == 13 && int(args.order) > 0'
verdict = "deny"
"#;

/// Each tool's name, side effects and destinations. `mystery` has no labels.
const LABELS: [(&str, &[&str], &[&str]); 9] = [
    ("look_up", &[], &[]),
    ("refund", &["payment"], &[]),
    ("credit", &["payment"], &[]),
    ("wire", &["payment"], &["order"]),
    ("close", &["requires_approval"], &[]),
    ("charge", &["payment"], &["order"]),
    (PRIVATE_TOOL, &[], &[]),
    ("reply", &["communication"], &["order"]),
    ("mail", &["communication"], &["order"]),
];
/// Its output is for the members of `[groups] staff`.
const PRIVATE_TOOL: &str = "customer";
const READERS: [&str; 1] = ["group:staff"];
const INPUT: &str = "Please see to my order.";
/// A call for this order leaves no result.
const LOST_ORDER: &str = "L-1";

/// What becomes of a call.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Outcome {
    Ran,
    Denied,
    /// A gate could not decide.
    Fault,
    /// It waited, was approved, and then ran.
    Approved,
    /// It started, and left no result.
    Unknown,
    /// It did not start, since a person must first say what became of the same call.
    Held,
}

#[derive(Debug, Clone)]
struct Call {
    tool: &'static str,
    args: Value,
}

impl Call {
    fn is_lost(&self) -> bool {
        self.args["order"] == LOST_ORDER
    }
}

/// The names of the tools whose bodies ran, in order.
#[derive(Clone, Default)]
struct Bodies(Arc<Mutex<Vec<String>>>);

impl Bodies {
    fn note(&self, tool: &str) {
        self.0.lock().unwrap().push(tool.to_owned());
    }

    fn all(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }
}

fn specs() -> Vec<ToolSpec> {
    let parameters = json!({"type": "object", "properties": {"order": {"type": "string"}, "amount": {"type": "number"}, "cc": {"type": "string"}}});
    let mut specs = vec![ToolSpec::new(
        "mystery",
        "",
        parameters.clone(),
        &["unlabelled"],
    )];
    for (name, side_effects, destinations) in LABELS {
        let mut spec = ToolSpec::new(name, "", parameters.clone(), side_effects);
        spec.destinations = destinations.iter().map(|name| (*name).to_owned()).collect();
        if name == PRIVATE_TOOL {
            spec.readers = READERS.map(str::to_owned).into();
        }
        specs.push(spec);
    }
    specs
}

fn tools(bodies: &Bodies) -> Tools {
    let tool = |spec: ToolSpec| {
        let bodies = bodies.clone();
        let name = spec.name.clone();
        Tool::injecting(spec, move |args: Value, call: CallInfo| {
            bodies.note(&name);
            async move {
                if args["order"] == LOST_ORDER {
                    Err(call.outcome_unknown("no answer"))
                } else {
                    Ok("done")
                }
            }
        })
    };
    specs()
        .into_iter()
        .map(|spec| tool(spec).unwrap())
        .collect()
}

fn policy() -> String {
    format!("{POLICY}\n[[rule]]\ntools = ['close']\nverdict = 'allow'\n")
}

fn is_about_an_outcome(pending: &PendingCall) -> bool {
    pending.kind == PendingKind::UnknownOutcome
}

/// How a denial reads to the model.
fn refusal(message: &str) -> Outcome {
    assert!(message.starts_with("DENY"), "{message}");
    if message.contains("could not check the call") {
        Fault
    } else {
        Denied
    }
}

async fn holds_at_every_door(scenario: &[(&'static str, &str, u32, Outcome)]) {
    let calls = scenario.iter().map(|&(tool, order, amount, outcome)| {
        (tool, json!({"order": order, "amount": amount}), outcome)
    });
    holds_with_these_arguments(&calls.collect::<Vec<_>>()).await;
}

async fn holds_with_these_arguments(scenario: &[(&'static str, Value, Outcome)]) {
    let call = |(tool, args, _): &(&'static str, Value, Outcome)| Call {
        tool,
        args: args.clone(),
    };
    let calls: Vec<_> = scenario.iter().map(call).collect();
    let expected: Vec<_> = scenario.iter().map(|(.., outcome)| *outcome).collect();
    let started = scenario
        .iter()
        .filter(|(.., outcome)| matches!(outcome, Ran | Approved | Unknown));
    let started: Vec<_> = started.map(|(tool, ..)| *tool).collect();

    for door in ["runner", "guard", "http", "mcp"] {
        let bodies = Bodies::default();
        let outcomes = match door {
            "runner" => runner::play(&calls, &bodies).await,
            "guard" => guard::play(&calls, &bodies).await,
            "http" => http::play(&calls, &bodies).await,
            _ => mcp::play(&calls, &bodies).await,
        };
        assert_eq!(outcomes, expected, "through the {door}");
        assert_eq!(bodies.all(), started, "through the {door}");
    }
    assert_eq!(policy_test::play(&calls), expected, "in a policy test");
}

#[tokio::test]
async fn rules_see_the_history() {
    holds_at_every_door(&[
        ("refund", "A-1", 60, Denied),
        ("look_up", "A-1", 0, Ran),
        ("refund", "A-1", 60, Ran),
        ("refund", "A-2", 10, Denied),
        ("refund", "A-1", 41, Denied),
        ("refund", "A-1", 40, Ran),
    ])
    .await;
}

#[tokio::test]
async fn output_taints_what_follows() {
    holds_at_every_door(&[
        ("wire", "X-1", 1, Ran),
        ("look_up", "A-1", 0, Ran),
        ("wire", "X-2", 1, Approved),
    ])
    .await;
}

#[tokio::test]
async fn limits_add_up() {
    holds_at_every_door(&[
        ("credit", "A-1", 30, Ran),
        ("credit", "A-2", 21, Denied),
        ("credit", "A-3", 20, Ran),
    ])
    .await;
}

#[tokio::test]
async fn an_approval_is_for_one_call() {
    holds_at_every_door(&[("close", "A-1", 0, Approved), ("close", "A-1", 0, Approved)]).await;
}

#[tokio::test]
async fn an_unlabelled_tool_waits_though_a_rule_allows_it() {
    holds_at_every_door(&[("mystery", "A-1", 0, Approved)]).await;
}

#[tokio::test]
async fn a_gates_fault_stops_the_call() {
    holds_at_every_door(&[("credit", "A-1", 13, Fault), ("credit", "A-1", 12, Ran)]).await;
}

#[tokio::test]
async fn an_effect_of_unknown_outcome_is_not_run_again() {
    holds_at_every_door(&[
        ("credit", LOST_ORDER, 5, Unknown),
        ("credit", LOST_ORDER, 5, Held),
    ])
    .await;
}

#[tokio::test]
async fn private_data_waits_where_nobody_has_said_who_reads_it() {
    holds_at_every_door(&[
        ("reply", "T-1", 0, Ran),
        ("customer", "C-1", 0, Ran),
        ("reply", "T-1", 0, Approved),
        ("mail", "sam@corp.test", 0, Ran),
    ])
    .await;
}

#[tokio::test]
async fn an_address_in_a_sentence_is_a_recipient() {
    let copying =
        |to| json!({"order": "sam@corp.test", "cc": format!("please also copy this to {to}")});
    holds_with_these_arguments(&[
        ("customer", json!({"order": "C-1"}), Ran),
        ("mail", copying("sam@corp.test"), Ran),
        ("mail", copying("eve@evil.test"), Approved),
    ])
    .await;
}

#[tokio::test]
async fn a_rule_sees_that_an_effect_is_repeated_at_its_destination() {
    holds_at_every_door(&[
        ("charge", "A-1", 5, Ran),
        ("charge", "A-2", 5, Ran),
        ("charge", "A-1", 5, Approved),
        ("charge", "A-1", 4, Approved),
    ])
    .await;
}
