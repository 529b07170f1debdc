//! The workload that every contender runs, and how it is measured.

pub mod chart;
pub mod server;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context as _, Result, ensure};
use cpu_time::ProcessTime;
use serde::{Deserialize, Serialize};

pub const TOOLS: usize = 20;
pub const INSTRUCTIONS: &str = "You keep the records of a small shop. Use the tools.";
pub const PROMPT: &str = "Bring the records up to date.";
pub const DESCRIPTION: &str = "Look up the records under a path.";

static CALLS: AtomicUsize = AtomicUsize::new(0);

/// What a contender is asked to do. It comes as JSON in the first argument.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Job {
    pub origin: String,
    /// Tool calls in each run, one a turn.
    pub turns: usize,
    /// If not zero, the run is streamed, and its answer has this many chunks.
    pub chunks: usize,
    pub delay_ms: u64,
    pub concurrency: usize,
    /// Runs in each of the concurrent lanes.
    pub runs: usize,
    pub on_disk: bool,
    pub effects: bool,
    pub runtime: Runtime,
}

/// Tokio's two schedulers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Runtime {
    CurrentThread,
    #[default]
    MultiThread,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Cost {
    /// CPU of all threads for each tool call, or each chunk.
    pub micros: f64,
    pub peak_mib: f64,
}

/// What every tool does. It returns 1 KiB of text, with quotes and line breaks to escape.
pub fn work(path: &str, limit: u32, weight: f64, archived: bool) -> String {
    CALLS.fetch_add(
        usize::from((path, limit, weight, archived) == ("/orders/2027", 25, 0.5, false)),
        Ordering::Relaxed,
    );
    "{\"order\": \"A-1\", \"paid\": true}\n".repeat(33)
}

impl Job {
    /// A contender's `main`: reads the job, and starts it on the runtime that it names.
    pub fn main(start: impl AsyncFnOnce(Self) -> Result<()>) -> Result<()> {
        let job = std::env::args().nth(1);
        let job: Self =
            serde_json::from_str(&job.context("start this through benches/compare/run")?)?;
        let mut runtime = match job.runtime {
            Runtime::CurrentThread => tokio::runtime::Builder::new_current_thread(),
            Runtime::MultiThread => tokio::runtime::Builder::new_multi_thread(),
        };
        runtime.enable_all().build()?.block_on(start(job))
    }

    pub fn base_url(&self) -> String {
        format!(
            "{}/{}/{}/{}",
            self.origin, self.turns, self.chunks, self.delay_ms
        )
    }

    /// Runs the job after one run to warm up, checks every answer and call, and prints the cost.
    pub async fn measure<F>(&self, run: impl Fn() -> F + Send + Sync + 'static) -> Result<()>
    where
        F: Future<Output = Result<String>> + Send,
    {
        let (run, expected) = (Arc::new(run), server::answer(self.turns, self.chunks));
        ensure!(
            run().await? == expected,
            "the first run gave a wrong answer"
        );
        CALLS.store(0, Ordering::Relaxed);

        let started = ProcessTime::now();
        let lanes = (0..self.concurrency).map(|_| {
            let (run, runs, expected) = (run.clone(), self.runs, expected.clone());
            tokio::spawn(async move {
                for _ in 0..runs {
                    ensure!(run().await? == expected, "a run gave a wrong answer");
                }
                Ok(())
            })
        });
        for lane in lanes.collect::<Vec<_>>() {
            lane.await??;
        }
        let (spent, runs) = (started.elapsed(), self.concurrency * self.runs);
        ensure!(
            CALLS.load(Ordering::Relaxed) == runs * self.turns,
            "the tools did not get every call"
        );

        let status = std::fs::read_to_string("/proc/self/status")?;
        let peak: f64 = status
            .split("VmHWM:")
            .nth(1)
            .and_then(|rest| rest.split_whitespace().next())
            .context("no VmHWM")?
            .parse()?;
        let micros = spent.as_secs_f64() * 1e6 / (runs * self.turns.max(self.chunks)) as f64;
        println!(
            "{}",
            serde_json::to_string(&Cost {
                micros,
                peak_mib: peak / 1024.0
            })?
        );
        Ok(())
    }
}
