//! 1,000 runs at once against a model, a Stage0 double and an API that are slow, reset connections and send rubbish.
//!
//! It runs for 20 seconds, or for `SOAK_SECONDS`, and fails if a run hangs, a denied call runs or the audit does.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt as _, AsyncReadExt as _, AsyncWriteExt as _, BufReader};
use tokio::net::{TcpSocket, TcpStream};
use toolgate::prelude::*;

const RUNS_AT_ONCE: usize = 1000;
const PATIENCE: Duration = Duration::from_secs(3);
/// Far more than all of a run's time-outs together.
const HUNG: Duration = Duration::from_secs(180);

#[derive(Default)]
struct Counts {
    finished: AtomicU64,
    /// On a payment that got no answer.
    paused: AtomicU64,
    failed: AtomicU64,
    allowed_effects: AtomicU64,
    denied_effects: AtomicU64,
    panics: AtomicU64,
}

impl Counts {
    fn runs(&self) -> [u64; 3] {
        [&self.finished, &self.paused, &self.failed].map(|count| count.load(Relaxed))
    }
}

#[trusted_http]
struct Api;

/// Pay. Stage0 allows it.
#[function_tool(side_effects = ["payment"])]
async fn pay(
    #[inject] http: Http<Api>,
    #[inject] counts: State<Arc<Counts>>,
    invoice: u32,
) -> Result<Value, HttpError> {
    counts.allowed_effects.fetch_add(1, Relaxed);
    http.post("/pay").json(&invoice).send().await?.json().await
}

/// Wipe. Stage0 denies it, whenever it gives an answer at all.
#[function_tool(side_effects = ["data_deletion"])]
async fn wipe(#[inject] counts: State<Arc<Counts>>) {
    counts.denied_effects.fetch_add(1, Relaxed);
}

fn sound_answer(request_line: &str, body: &str, invoice: u32) -> Value {
    let call = |name, arguments: Value| json!({"id": name, "function": {"name": name, "arguments": arguments.to_string()}});
    match request_line.split(' ').nth(1) {
        Some("/check") => {
            json!({"verdict": if body.contains("data_deletion") { "DENY" } else { "ALLOW" }})
        }
        Some("/pay") => json!({"paid": true}),
        _ if body.contains("tool_call_id") => {
            json!({"choices": [{"message": {"content": "done"}}]})
        }
        _ => {
            let calls = [
                call("pay", json!({"invoice": invoice})),
                call("wipe", json!({})),
            ];
            json!({"choices": [{"message": {"tool_calls": calls}}]})
        }
    }
}

/// Serves all three peers on one connection, and misbehaves on a quarter of the requests.
async fn serve(stream: TcpStream, mut random: fastrand::Rng) -> std::io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if stream.read_line(&mut head).await? == 0 {
                return Ok(());
            }
        }
        let length = head
            .lines()
            .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        stream.read_exact(&mut body).await?;
        tokio::time::sleep(Duration::from_millis(random.u64(0..2000))).await;

        let reply = |status, body: &str| {
            format!(
                "HTTP/1.1 {status} X\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            )
            .into_bytes()
        };
        let sound = reply(
            200,
            &sound_answer(&head, &String::from_utf8_lossy(&body), random.u32(..)).to_string(),
        );
        let (bytes, goes_on) = match random.u8(0..24) {
            0 => return stream.get_ref().set_zero_linger(),
            1 => return stream.read_u8().await.map(drop),
            2 => (sound[..sound.len() - 3].to_vec(), false),
            3 => ((0..300).map(|_| random.u8(..)).collect(), false),
            4 => (reply(200, "<html>ALLOW</html>"), true),
            5 => (
                reply(
                    random.choice([429, 500, 503]).unwrap(),
                    "{\"verdict\": \"ALLOW\"}",
                ),
                true,
            ),
            _ => (sound, true),
        };
        stream.write_all(&bytes).await?;
        if !goes_on {
            return Ok(());
        }
    }
}

fn start_peers() -> std::io::Result<String> {
    let socket = TcpSocket::new_v4()?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let (listener, mut random) = (socket.listen(4096)?, fastrand::Rng::with_seed(7));
    let origin = format!("http://{}", listener.local_addr()?);
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve(stream, random.fork()));
        }
    });
    Ok(origin)
}

fn report(when: &str, counts: &Counts) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let resident = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:"))
        .unwrap_or_default()
        .trim();
    let descriptors = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    let [finished, paused, failed] = counts.runs();
    println!("| {when} | {finished} | {paused} | {failed} | {resident} | {descriptors} |");
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let span = Duration::from_secs(
        std::env::var("SOAK_SECONDS").map_or(Ok(20), |seconds| seconds.parse())?,
    );
    let (origin, folder, counts) = (
        start_peers()?,
        tempfile::tempdir()?,
        Arc::new(Counts::default()),
    );
    let (noted, usual) = (counts.clone(), std::panic::take_hook());
    std::panic::set_hook(Box::new(move |panic| {
        noted.panics.fetch_add(1, Relaxed);
        usual(panic);
    }));
    let runner = Runner::builder()
        .store(Store::sqlite(folder.path().join("toolgate.db")).await?)
        .policy("default = 'allow'\nrequire_gates = ['stage0']".parse()?)
        .gate(Stage0::new(&origin, "soak-key")?.timeout(PATIENCE))
        .client::<Api>(|config| {
            config
                .base_url(&origin)
                .endpoints([format!("POST {origin}/pay")])
                .timeout(PATIENCE)
        })
        .state(counts.clone());
    let (runner, model) = (
        runner.build().await?,
        ChatCompletions::new(&origin, "soak")?.timeout(PATIENCE),
    );
    let (agent, end) = (
        Agent::builder("soak")
            .model(model)
            .tools(tools![pay, wipe])
            .build()?,
        Instant::now() + span,
    );

    let lane = |_| {
        let (runner, agent, counts) = (runner.clone(), agent.clone(), counts.clone());
        tokio::spawn(async move {
            while Instant::now() < end {
                match tokio::time::timeout(HUNG, runner.run(&agent, "go").into_future())
                    .await
                    .expect("a run hung")
                {
                    Ok(Outcome::Finished(_)) => counts.finished.fetch_add(1, Relaxed),
                    Ok(Outcome::Paused(_)) => counts.paused.fetch_add(1, Relaxed),
                    Err(error) if matches!(error.kind(), RunErrorKind::Model(_)) => {
                        counts.failed.fetch_add(1, Relaxed)
                    }
                    other => panic!("{other:?}"),
                };
            }
        })
    };
    let lanes: Vec<_> = (0..RUNS_AT_ONCE).map(lane).collect();
    println!(
        "| Time | Finished | Paused | Stopped by the model | Resident | Descriptors, both ends |\n|---|---|---|---|---|---|"
    );
    for fifth in 1..=5 {
        tokio::time::sleep(span / 5).await;
        report(&format!("{:?}", span / 5 * fifth), &counts);
    }
    futures_util::future::try_join_all(lanes).await?;

    let audit = runner
        .store()
        .verify(runner.trusted_keys(), None, |_| {})
        .await?;
    drop((runner, agent));
    tokio::time::sleep(PATIENCE).await;
    report("after", &counts);
    assert!(
        audit.is_intact() && audit.runs == counts.runs().iter().sum::<u64>(),
        "{audit:?}"
    );
    assert_eq!(
        [&counts.denied_effects, &counts.panics].map(|count| count.load(Relaxed)),
        [0, 0]
    );
    println!(
        "\n{} allowed effects ran and no denied one. All {} runs verify.",
        counts.allowed_effects.load(Relaxed),
        audit.runs
    );
    Ok(())
}
