//! No argument of a table's tool passes unjudged.

use toolgate::prelude::*;

use super::{call, judge};

const TABLES: &str = "default = 'allow'
    [[guard]]\ntools = ['pay']\nwhen = 'args.cents > 100'\nverdict = 'deny'
    [tools.read]\nside_effects = []
    [tools.pay]\nside_effects = ['payment']\ndestinations = ['order']\n";

/// The verdicts on a read, which taints the run, and then on a payment with one more argument.
async fn with_argument(policy: &str, name: &str) -> String {
    let read = call("read", json!({"anything": 1}));
    let mut args = json!({"order": "A-1", "cents": 5});
    args[name] = 7.into();
    let run = json!({"input": "", "calls": [read, call("pay", args)]});
    judge(policy, tools![], run).await
}

#[tokio::test]
async fn an_argument_that_the_policy_never_names_waits_in_a_tainted_run() {
    assert_eq!(with_argument(TABLES, "cents").await, "ALLOW ALLOW");
    assert_eq!(with_argument(TABLES, "account").await, "ALLOW DEFER");
}

#[tokio::test]
async fn a_table_that_lists_its_arguments_takes_no_other() {
    let listed = format!("{TABLES}arguments = ['cents', 'batch']");
    assert_eq!(with_argument(&listed, "batch").await, "ALLOW ALLOW");
    assert_eq!(with_argument(&listed, "bacth").await, "ALLOW FAULT");

    let of_a_server =
        "[mcp.crm]\ncommand = 'crm'\ntools.get = { side_effects = [], arguments = ['id'] }";
    let error = Policy::parse(of_a_server).unwrap_err().to_string();
    assert!(error.contains("remove `arguments`"), "{error}");
}
