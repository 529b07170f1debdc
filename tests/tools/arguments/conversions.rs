//! Types that serde reads as something other than what was written: the gates see what the tool gets, or it is refused.

use std::collections::{BTreeMap, HashSet};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use toolgate::prelude::*;

use super::{accepted, call, refused, unchanged};

#[derive(Debug, Deserialize, JsonSchema)]
enum Force {
    Gentle,
    Hard,
}

fn hard() -> Force {
    Force::Hard
}

fn some_hard() -> Option<Force> {
    Some(Force::Hard)
}

#[derive(Deserialize, JsonSchema)]
struct Rollout {
    #[serde(default = "hard")]
    force: Force,
    #[serde(default = "some_hard")]
    retry: Option<Force>,
}

#[function_tool(side_effects = [])]
fn roll_out(rollout: Rollout) -> Value {
    let retry = rollout.retry.map(|force| format!("{force:?}"));
    json!({"rollout": {"force": format!("{:?}", rollout.force), "retry": retry}})
}

fn yes() -> bool {
    true
}

fn is_yes(flag: &bool) -> bool {
    *flag
}

#[tool_type]
struct Sweep {
    #[serde(default = "yes", skip_serializing_if = "is_yes")]
    recursive: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    keep: Vec<String>,
}

#[function_tool(side_effects = [])]
fn sweep(how: Sweep) -> Value {
    json!({"how": {"recursive": how.recursive, "keep": how.keep}})
}

#[tokio::test]
async fn a_default_that_the_schema_cannot_show_never_reaches_the_tool_unseen() {
    refused(
        tools![roll_out],
        json!({"rollout": {}}),
        r#""force" is a required property"#,
    )
    .await;
    unchanged(tools![roll_out], json!({"rollout": {"force": "Gentle"}})).await;
    refused(
        tools![sweep],
        json!({"how": {}}),
        r#""recursive" is a required property"#,
    )
    .await;
    let given = json!({"how": {"recursive": true}});
    accepted(
        tools![sweep],
        given,
        json!({"how": {"recursive": true, "keep": []}}),
    )
    .await;
}

#[derive(Deserialize, JsonSchema)]
struct Envelope {
    #[serde(alias = "recipient")]
    to: Option<String>,
    #[serde(flatten)]
    headers: BTreeMap<String, String>,
}

#[function_tool(side_effects = [])]
fn post_envelope(mail: Envelope) -> Value {
    let mut fields = json!(mail.headers);
    fields["to"] = json!(mail.to);
    json!({"mail": fields})
}

#[function_tool(side_effects = [])]
fn post_flat(
    #[serde(flatten)] place: super::Place,
    #[serde(flatten)] rest: BTreeMap<String, String>,
) -> Value {
    let mut fields = json!(rest);
    fields["city"] = json!(place.city);
    fields["postcode"] = json!(place.postcode);
    fields
}

#[tokio::test]
async fn an_alias_beside_a_flattened_map_is_refused() {
    unchanged(
        tools![post_envelope],
        json!({"mail": {"to": "ann", "subject": "Hi"}}),
    )
    .await;
    refused(
        tools![post_envelope],
        json!({"mail": {"recipient": "eve"}}),
        "`to`",
    )
    .await;
    unchanged(tools![post_flat], json!({"city": "Oslo", "floor": "2"})).await;
    refused(
        tools![post_flat],
        json!({"city": "Oslo", "zip": "0150"}),
        "`postcode`",
    )
    .await;
}

fn lower<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(String::deserialize(deserializer)?.to_lowercase())
}

#[derive(Serialize, JsonSchema)]
struct Table(String);

impl<'de> Deserialize<'de> for Table {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        lower(deserializer).map(Self)
    }
}

#[tool_type]
#[serde(tag = "kind")]
enum Target {
    Named {
        #[serde(deserialize_with = "lower")]
        name: String,
        ratio: f32,
        tags: HashSet<u8>,
    },
}

#[function_tool(side_effects = [])]
fn drop_tables(#[serde(deserialize_with = "lower")] schema: String, tables: Vec<Table>) -> Value {
    json!({"schema": schema, "tables": tables})
}

#[function_tool(side_effects = [])]
fn aim(target: Target) -> String {
    let Target::Named { name, .. } = target;
    name
}

#[tokio::test]
async fn gates_see_a_value_after_its_conversion() {
    let given = json!({"schema": "PUBLIC", "tables": ["Users", "logs"]});
    accepted(
        tools![drop_tables],
        given,
        json!({"schema": "public", "tables": ["users", "logs"]}),
    )
    .await;

    let target = |name| json!({"target": {"kind": "Named", "name": name, "ratio": 0.1, "tags": [5, 1, 4, 2, 3]}});
    let called = call(tools![aim], target("PROD")).await;
    assert_eq!(
        (called.judged, called.told.as_str()),
        (Some(target("prod")), "prod")
    );
}

fn cents<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    Ok(u32::deserialize(deserializer)? * 100)
}

#[function_tool(side_effects = [])]
fn pay_dollars(#[serde(deserialize_with = "cents")] amount: u32) -> u32 {
    amount
}

#[derive(Deserialize, JsonSchema)]
struct Login {
    #[serde(deserialize_with = "lower")]
    user: String,
}

#[derive(JsonSchema)]
struct Role(String);

impl<'de> Deserialize<'de> for Role {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        lower(deserializer).map(Self)
    }
}

#[function_tool(side_effects = [])]
fn sign_in(login: Option<Login>, role: Option<Role>) -> Value {
    json!([login.map(|login| login.user), role.map(|role| role.0)])
}

#[tokio::test]
async fn a_conversion_whose_result_cannot_be_shown_is_refused_with_the_fix() {
    refused(tools![pay_dollars], json!({"amount": 5}), "serialize_with").await;
    refused(
        tools![sign_in],
        json!({"login": {"user": "ROOT"}}),
        "Serialize",
    )
    .await;
    refused(tools![sign_in], json!({"role": "ADMIN"}), "Serialize").await;
}

#[tool_type]
#[serde(untagged)]
enum Purge {
    All { folder: String },
    Some { folder: String, only: String },
}

#[function_tool(side_effects = [])]
fn purge_folder(what: Purge) -> Value {
    json!({"what": what})
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
enum Wipe {
    All { folder: String },
    Some { folder: String, only: String },
    Numbered { folder: u8, days: u8 },
}

#[function_tool(side_effects = [])]
fn wipe_folder(what: Wipe) -> String {
    match what {
        Wipe::All { folder } => format!("all of {folder}"),
        Wipe::Some { folder, only } => format!("{only} of {folder}"),
        Wipe::Numbered { folder, days } => format!("{days} days of {folder}"),
    }
}

#[tokio::test]
async fn a_field_that_an_earlier_untagged_variant_would_drop_is_refused() {
    unchanged(tools![purge_folder], json!({"what": {"folder": "mail"}})).await;
    refused(
        tools![purge_folder],
        json!({"what": {"folder": "mail", "only": "drafts"}}),
        "/what/only",
    )
    .await;

    assert_eq!(
        call(tools![wipe_folder], json!({"what": {"folder": "mail"}}))
            .await
            .told,
        "all of mail"
    );
    assert_eq!(
        call(
            tools![wipe_folder],
            json!({"what": {"folder": 7, "days": 2}})
        )
        .await
        .told,
        "2 days of 7"
    );
    refused(
        tools![wipe_folder],
        json!({"what": {"folder": "mail", "only": "drafts"}}),
        "earlier variant",
    )
    .await;
}

fn stars<S: Serializer>(_: &str, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str("***")
}

#[tool_type]
struct Account {
    #[serde(serialize_with = "stars")]
    pin: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "kind")]
enum Visit {
    Home { address: std::net::IpAddr },
}

#[function_tool(side_effects = [])]
fn open_account(account: Account, visit: Visit) -> Value {
    let Visit::Home { address } = visit;
    json!({"account": {"pin": account.pin}, "visit": {"kind": "Home", "address": address}})
}

#[tokio::test]
async fn a_type_that_converts_nothing_needs_no_serialize_and_may_have_any() {
    let given =
        json!({"account": {"pin": "1234"}, "visit": {"kind": "Home", "address": "127.0.0.1"}});
    unchanged(tools![open_account], given).await;
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(tag = "t", content = "c")]
enum Route {
    Direct,
    Via(Vec<Force>),
    Timed { minutes: u8 },
}

#[derive(Debug, Deserialize, JsonSchema)]
struct Page {
    number: u8,
}

#[derive(Debug, Deserialize, JsonSchema)]
struct Id(u8);

#[derive(Debug, Deserialize, JsonSchema)]
struct Query {
    routes: Vec<Route>,
    by_id: BTreeMap<u8, Option<Box<Page>>>,
    id: Id,
    extra: Value,
    #[serde(flatten)]
    page: Option<Page>,
}

#[function_tool(side_effects = [])]
fn run_query(query: Query) -> String {
    let stops = query.routes.iter().map(|route| match route {
        Route::Direct => 0,
        Route::Via(stops) => stops.len(),
        Route::Timed { minutes } => usize::from(*minutes),
    });
    let page = query.page.map(|page| page.number);
    format!(
        "{} {} {} {} {page:?}",
        stops.sum::<usize>(),
        query.by_id.len(),
        query.id.0,
        query.extra
    )
}

#[tokio::test]
async fn none_of_serdes_own_forms_is_taken_for_a_conversion() {
    let routes =
        json!([{"t": "Direct"}, {"t": "Via", "c": ["Hard"]}, {"t": "Timed", "c": {"minutes": 2}}]);
    let given = json!({"query": {"routes": routes, "by_id": {"1": {"number": 1}}, "id": 7, "extra": {"a": [1]}}});
    let called = call(tools![run_query], &given).await;
    assert_eq!(
        (called.told.as_str(), called.judged),
        (r#"3 1 7 {"a":[1]} None"#, Some(given))
    );
}
