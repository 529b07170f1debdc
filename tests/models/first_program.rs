//! The README's program, run as a process against doubles that refuse what the vendors refuse.

use tempfile::TempDir;
use toolgate::prelude::*;

use super::stage::{Case, Stage};
use super::wire::{Api, Turn, call, say};
use crate::examples::{example, exits};

const KEY: &str = "sk-test-0123456789abcdef";

#[test]
fn the_example_is_the_readmes_program() {
    let program = include_str!("../../README.md")
        .split("```")
        .nth(1)
        .unwrap()
        .strip_prefix("rust,no_run\n")
        .unwrap();
    assert_eq!(
        include_str!("../../examples/first_program.rs")
            .split_once("\n\n")
            .unwrap()
            .1,
        program
    );
}

/// Runs it with these variables, in which `URL` stands for the double's. The model reads one file, and cannot read another.
async fn run(api: Api, variables: &[(&str, &str)]) -> Stage {
    let reads = Turn {
        text: "Reading it.".into(),
        ..call("a", "read_file", json!({"path": "main.rs"}))
    };
    let reads = reads.and("b", "read_file", json!({"path": "../notes.txt"}));
    let stage = Case {
        api,
        streamed: false,
    }
    .enforce(&[reads.reasoned("c2ln"), say("It does nothing.")])
    .await;
    let folder = TempDir::new().unwrap();
    std::fs::create_dir(folder.path().join("src")).unwrap();
    std::fs::write(folder.path().join("src/main.rs"), "fn main() {}").unwrap();
    std::fs::write(folder.path().join("notes.txt"), "private").unwrap();
    let variables = variables
        .iter()
        .map(|(name, value)| (name, value.replace("URL", &stage.server.url)));

    let (printed, _) = exits(example(folder.path(), "first_program").envs(variables), 0).await;
    assert_eq!(printed, "It does nothing.\n");
    let results = stage.results(stage.server.requests().len() - 1);
    assert_eq!(results[0].1, "fn main() {}");
    assert!(results[1].1.starts_with("Error"), "{results:?}");
    stage
}

#[tokio::test]
async fn with_only_a_key_it_runs_on_a_current_model_and_no_request_is_refused() {
    for (api, key, url, path) in [
        (
            Api::Responses,
            "OPENAI_API_KEY",
            "OPENAI_BASE_URL",
            "/v1/responses",
        ),
        (
            Api::Anthropic,
            "ANTHROPIC_API_KEY",
            "ANTHROPIC_BASE_URL",
            "/v1/messages",
        ),
    ] {
        let requests = run(api, &[(key, KEY), (url, "URL/v1")])
            .await
            .server
            .requests();
        assert_eq!((requests.len(), requests[0].uri.path()), (2, path));
    }
}

#[tokio::test]
async fn toolgate_model_picks_the_api_the_model_and_the_providers_own_key() {
    let bearer = format!("Bearer {KEY}");
    let bearer = Some(("authorization", bearer.as_str()));
    let chat = "/v1/chat/completions";
    let azure = "/openai/v1/responses";
    let rows = [
        (
            "openai:m",
            Api::Responses,
            ("OPENAI_BASE_URL", "URL/v1"),
            "OPENAI_API_KEY",
            "/v1/responses",
            bearer,
        ),
        (
            "chat:gpt-next",
            Api::Chat,
            ("OPENAI_BASE_URL", "URL/v1"),
            "OPENAI_API_KEY",
            chat,
            bearer,
        ),
        (
            "anthropic:m",
            Api::Anthropic,
            ("ANTHROPIC_BASE_URL", "URL"),
            "ANTHROPIC_API_KEY",
            "/v1/messages",
            Some(("x-api-key", KEY)),
        ),
        (
            "azure:m",
            Api::Responses,
            ("AZURE_OPENAI_ENDPOINT", "URL/"),
            "AZURE_OPENAI_API_KEY",
            azure,
            Some(("api-key", KEY)),
        ),
        (
            "azure:m",
            Api::Responses,
            ("AZURE_OPENAI_ENDPOINT", "URL"),
            "AZURE_OPENAI_AD_TOKEN",
            azure,
            bearer,
        ),
        (
            "gemini:m",
            Api::Chat,
            ("GEMINI_BASE_URL", "URL/v1"),
            "GEMINI_API_KEY",
            chat,
            bearer,
        ),
        // Another provider's key is not sent.
        (
            "ollama:m:3b",
            Api::Chat,
            ("OLLAMA_HOST", "URL"),
            "OPENAI_API_KEY",
            chat,
            None,
        ),
    ];
    for (name, api, url, key, path, header) in rows {
        let request = run(api, &[("TOOLGATE_MODEL", name), url, (key, KEY)])
            .await
            .server
            .requests()
            .remove(0);
        assert_eq!(
            (request.uri.path(), &request.json()["model"]),
            (path, &json!(name.split_once(':').unwrap().1))
        );
        let sent = ["authorization", "x-api-key", "api-key"]
            .map(|name| request.header(name).map(|value| (name, value)));
        assert_eq!(
            Vec::from_iter(sent.into_iter().flatten()),
            Vec::from_iter(header),
            "{name}"
        );
    }
}

#[tokio::test]
async fn a_model_that_is_not_set_up_is_an_error_that_names_the_fix() {
    let rows: [(&[(&str, &str)], &str); 6] = [
        (&[], "set OPENAI_API_KEY or ANTHROPIC_API_KEY"),
        (&[("TOOLGATE_MODEL", "some-model")], "write PROVIDER:NAME"),
        (
            &[("TOOLGATE_MODEL", "antropic:m")],
            "did you mean `anthropic`",
        ),
        (&[("TOOLGATE_MODEL", "ollama")], "write `ollama:NAME`"),
        (
            &[("TOOLGATE_MODEL", "azure:m")],
            "AZURE_OPENAI_ENDPOINT is not set",
        ),
        (&[("TOOLGATE_MODEL", "groq:m")], "GROQ_API_KEY is not set"),
    ];
    for (variables, fix) in rows {
        let folder = TempDir::new().unwrap();
        let (_, error) = exits(
            example(folder.path(), "first_program").envs(variables.iter().copied()),
            1,
        )
        .await;
        assert!(error.contains(fix), "{error}");
    }
}
