//! A model that costs next to nothing, two tools, and a clock.

use toolgate::model::{Model, ModelError, ModelRequest};
use toolgate::prelude::*;
use toolgate::record::{Reply, ToolCall};

/// Look a record up.
#[function_tool(side_effects = [], trusted_output)]
pub(crate) async fn read(path: String, size: usize) -> String {
    (0..)
        .flat_map(|n| format!("record-{}-{n} ", path.len()).into_bytes())
        .take(size)
        .map(char::from)
        .collect()
}

/// Change a record.
#[function_tool(side_effects = ["write"])]
pub(crate) async fn write(#[destination] path: String, size: usize) -> usize {
    path.len() + size
}

/// After each prompt it makes so many calls, one a turn, and then answers.
pub(crate) struct Repeater {
    pub(crate) call: ToolCall,
    pub(crate) calls: usize,
}

impl Model for Repeater {
    fn name(&self) -> &str {
        "repeater"
    }

    async fn respond(&self, request: ModelRequest<'_>) -> Result<Reply, ModelError> {
        let made = match request.messages().last() {
            Some(Message::Tool(result)) => result.id.parse().unwrap(),
            _ => 0,
        };
        let next = || {
            Reply::calls([ToolCall {
                id: (made + 1).to_string(),
                ..self.call.clone()
            }])
        };
        Ok(if made < self.calls {
            next()
        } else {
            Reply::text("done")
        })
    }
}

/// An agent that calls `tool` so many times, with a path and a result of these sizes.
pub(crate) fn agent(tool: &str, calls: usize, path: usize, size: usize) -> Agent {
    let model = Repeater {
        call: ToolCall::new("", tool, json!({"path": "p".repeat(path), "size": size})),
        calls,
    };
    Agent::builder("bench")
        .model(model)
        .tools(tools![read, write])
        .max_turns(u32::MAX)
        .build()
        .unwrap()
}

/// A runner that allows everything, on SQLite in `folder` or else in memory.
pub(crate) async fn runner(folder: Option<&tempfile::TempDir>) -> toolgate::RunnerBuilder {
    let store = match folder {
        Some(folder) => Store::sqlite(folder.path().join("toolgate.db")).await,
        None => Store::memory(),
    };
    Runner::builder()
        .store(store.unwrap())
        .policy("default = 'allow'".parse().unwrap())
}

/// Finishes `runs` runs in each of `lanes` tasks.
pub(crate) async fn run(runner: &Runner, agent: &Agent, lanes: usize, runs: usize) {
    let lane = |_| {
        let (runner, agent) = (runner.clone(), agent.clone());
        tokio::spawn(async move {
            for _ in 0..runs {
                assert_eq!(
                    runner
                        .run(&agent, "go")
                        .await
                        .unwrap()
                        .finished()
                        .unwrap()
                        .output(),
                    "done"
                );
            }
        })
    };
    futures_util::future::try_join_all((0..lanes).map(lane))
        .await
        .unwrap();
}

/// The CPU that all threads spend meanwhile, in microseconds.
pub(crate) async fn micros(work: impl Future) -> f64 {
    let started = cpu_time::ProcessTime::now();
    std::hint::black_box(work.await);
    started.elapsed().as_secs_f64() * 1e6
}

/// A figure of this process from Linux, such as `VmRSS`, in MiB.
pub(crate) fn mebibytes(figure: &str) -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kibibytes = status
        .split(figure)
        .nth(1)
        .and_then(|rest| rest.split_whitespace().nth(1)?.parse().ok());
    kibibytes.unwrap_or(f64::NAN) / 1024.0
}
