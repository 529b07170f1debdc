//! Serves a notebook to any MCP client. Reading is allowed, and each new note waits for a person.
//!
//! ```sh
//! cargo run --example mcp_server                                      # on standard input and output
//! MCP_TOKEN=$(openssl rand -hex 32) cargo run --example mcp_server    # on http://127.0.0.1:8931/mcp
//! ```
//!
//! Answer its calls with `toolgate approvals`, from the same folder.

use std::sync::Mutex;

use toolgate::mcp::Server;
use toolgate::prelude::*;

#[derive(Default)]
struct Notebook(Mutex<Vec<String>>);

/// List the notes.
#[function_tool(side_effects = [])]
fn list_notes(#[inject] notebook: State<Notebook>) -> Value {
    json!({"notes": *notebook.0.lock().unwrap()})
}

/// Add a note.
#[function_tool(side_effects = ["requires_approval"])]
fn add_note(#[inject] notebook: State<Notebook>, text: String) -> &'static str {
    notebook.0.lock().unwrap().push(text);
    "added"
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let runner = toolgate::RunnerBuilder::from_env()
        .await?
        .state(Notebook::default())
        .build()
        .await?;
    let server = Server::new(&runner, "notebook", tools![list_notes, add_note]).await?;
    match std::env::var("MCP_TOKEN") {
        Ok(token) => {
            let listener = server.listen(8931, &token).await?;
            eprintln!("listening on {}", listener.url());
            listener.serve().await?;
        }
        Err(_) => server.stdio().await?,
    }
    Ok(())
}
