//! What each message of a long session costs: 2,000 messages on SQLite, each with a call whose output has up to 1 MB,
//! against a model that takes 16,000 tokens. Then the same with two workers that take turns.

use std::sync::atomic::{AtomicU64, Ordering};

use cpu_time::ProcessTime;
use toolgate::model::{Model, ModelError, ModelRequest};
use toolgate::prelude::*;
use toolgate::record::{Reply, ToolCall};

const WINDOW: u64 = 16_000;
const MESSAGES: usize = 2000;
const PARTS: usize = 5;
const SIZES: [usize; 10] = [
    200, 3000, 500, 40_000, 900, 100, 12_000, 300, 150_000, 1_000_000,
];

static TOKENS: AtomicU64 = AtomicU64::new(0);
static REFUSALS: AtomicU64 = AtomicU64::new(0);

/// Fetch a page.
#[function_tool(side_effects = [])]
async fn fetch(size: usize) -> String {
    "A line of \"text\"..\n".repeat(size / 20)
}

struct Double;

impl Model for Double {
    fn name(&self) -> &str {
        "double"
    }

    async fn respond(&self, request: ModelRequest<'_>) -> Result<Reply, ModelError> {
        let tokens = request.messages().iter().map(Message::size).sum::<usize>() as u64 / 4;
        if tokens > WINDOW {
            REFUSALS.fetch_add(1, Ordering::Relaxed);
            return Err(ModelError::context_overflow(WINDOW));
        }
        TOKENS.fetch_add(tokens, Ordering::Relaxed);
        let mut reply = match request.messages().last() {
            Some(Message::User { text, .. }) if !request.is_for_summary() => {
                Reply::calls([ToolCall::new("c", "fetch", format!(r#"{{"size":{text}}}"#))])
            }
            _ => Reply::text("Here is what the page says. ".repeat(15)),
        };
        reply.usage.input_tokens = tokens + 1;
        Ok(reply)
    }
}

fn resident_mib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok())
        .unwrap_or(0)
        / 1024
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let agent = Agent::builder("chat")
        .model(Double)
        .tools(tools![fetch])
        .build()?;
    for workers in [1, 2] {
        let folder = tempfile::tempdir()?;
        let mut runners = Vec::new();
        for _ in 0..workers {
            let store = Store::sqlite(folder.path().join("chat.db")).await?;
            runners.push(
                Runner::builder()
                    .policy(Policy::builtin())
                    .store(store)
                    .build()
                    .await?,
            );
        }
        println!(
            "{workers} worker(s)\nmessages up to | CPU µs a message | tokens sent a message | refusals | MiB"
        );
        let each = MESSAGES / PARTS;
        for part in 0..PARTS {
            let started = ProcessTime::now();
            for number in part * each..(part + 1) * each {
                let run =
                    runners[number % workers].run(&agent, SIZES[number % SIZES.len()].to_string());
                run.session("chat").await?.finished()?;
            }
            println!(
                "{:>14} | {:>16} | {:>21} | {:>8} | {}",
                (part + 1) * each,
                started.elapsed().as_micros() / each as u128,
                TOKENS.swap(0, Ordering::Relaxed) / each as u64,
                REFUSALS.swap(0, Ordering::Relaxed),
                resident_mib()
            );
        }
    }
    Ok(())
}
