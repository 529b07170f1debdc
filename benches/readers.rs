//! What readers add to a decision, and how vouching grows with the number of addresses.
//!
//! Each call takes the way of a live one, in a run that is not stored, so no journal hides the difference.

use cpu_time::ProcessTime;
use toolgate::prelude::*;
use toolgate::testing::{PolicyTest, TestRun};
use toolgate::{Definition, ToolSpec};

const ALLOW: &str = "default = 'allow'";
const STRANGERS: &str = "default = 'allow'\n[[guard]]\ntools = ['send_email']\n\
                         when = 'run.tainted && !run.vouches(call.destinations)'\nverdict = 'defer'";
/// Each figure is the least of so many tries.
const TRIES: usize = 7;

fn tester(policy: &str, readers: &[&str]) -> PolicyTest {
    let text = json!({"type": "string"});
    let mut read = ToolSpec::new("get_customer", "", json!({"type": "object"}), &[]);
    read.readers = readers.iter().map(|path| (*path).to_owned()).collect();
    let parameters = json!({"type": "object", "properties": {"to": {"type": "array", "items": text}, "text": text}});
    let mut mail = ToolSpec::new("send_email", "", parameters, &["communication"]);
    mail.destinations = vec!["to".into()];
    let tools = [read, mail].map(|spec| Definition::new(spec).unwrap());
    PolicyTest::new(policy.parse().unwrap(), tools.into()).unwrap()
}

/// Each read has other readers, and Alice is among them all.
fn run(reads: usize, mails: usize, to: &[String]) -> TestRun {
    let read = |n| json!({"tool": "get_customer", "output": {"emails": ["alice@example.com", format!("{n}@example.com")]}});
    let mail = json!({"tool": "send_email", "args": {"to": to, "text": "We pay your refunds to DE89370400440532013000."}});
    let calls: Vec<_> = (0..reads).map(read).chain(vec![mail; mails]).collect();
    let run = json!({"input": format!("Help {}.", to.join(",")), "actor": "sam", "calls": calls});
    serde_json::from_str(&run.to_string()).unwrap()
}

/// The microseconds of CPU that it takes to judge the run so many times.
async fn micros(tester: &PolicyTest, run: &TestRun, times: usize) -> f64 {
    let mut least = f64::INFINITY;
    for _ in 0..TRIES {
        let started = ProcessTime::now();
        for _ in 0..times {
            let results = tester.run(run).await.unwrap();
            assert!(results.iter().all(|call| call.verdict == Verdict::Allow));
        }
        least = least.min(started.elapsed().as_secs_f64() * 1e6);
    }
    least
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let alice = ["alice@example.com".to_owned()];
    println!(
        "| Policy | Earlier calls | µs a mail, without readers | With | Ratio | µs a read, without | With |"
    );
    println!("|---|---|---|---|---|---|---|");
    for (name, policy) in [("allow", ALLOW), ("vouching", STRANGERS)] {
        for reads in [10, 10_000] {
            let times = 10_000 / reads;
            let mut costs = Vec::new();
            for readers in [&[][..], &["$.emails"]] {
                let tester = tester(policy, readers);
                let before = micros(&tester, &run(reads, 0, &alice), times).await;
                let after = micros(&tester, &run(reads, reads, &alice), times).await;
                costs.push(((after - before) / 10_000.0, before / 10_000.0));
            }
            let [(plain, plain_read), (marked, marked_read)] = costs[..] else {
                unreachable!("there are two");
            };
            let ratio = marked / plain;
            println!(
                "| {name} | {reads} | {plain:.2} | {marked:.2} | {ratio:.2} | {plain_read:.2} | {marked_read:.2} |"
            );
        }
    }

    println!("\n| Addresses in the input, and in one call | ms |\n|---|---|");
    for count in [3000, 30_000] {
        let to: Vec<_> = (0..count).map(|n| format!("user{n}@example.com")).collect();
        let millis = micros(&tester(STRANGERS, &[]), &run(1, 1, &to), 1).await / 1000.0;
        println!("| {count} | {millis:.1} |");
    }
}
