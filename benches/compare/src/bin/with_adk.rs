//! adk-rust, with no gate and no record. Its agent always asks for a stream, which this turns into a plain request.

use std::sync::Arc;

use adk_rust::prelude::*;
use adk_rust::session::{CreateRequest, DeleteRequest};
use adk_rust::{LlmResponseStream, SessionId, UserId, async_trait};
use compare::{DESCRIPTION, INSTRUCTIONS, Job, PROMPT, TOOLS};
use futures_util::StreamExt as _;
use serde_json::Value;

const APP: &str = "shop";
const USER: &str = "ann";

#[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
struct Arguments {
    path: String,
    limit: u32,
    weight: f64,
    archived: bool,
}

struct Plain(OpenAICompatible);

#[async_trait]
impl Llm for Plain {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn schema_adapter(&self) -> &dyn adk_rust::SchemaAdapter {
        self.0.schema_adapter()
    }

    async fn generate_content(
        &self,
        request: LlmRequest,
        _stream: bool,
    ) -> Result<LlmResponseStream> {
        self.0.generate_content(request, false).await
    }
}

fn tool(number: usize) -> FunctionTool {
    let call = |_, args: Value| async move {
        let args: Arguments =
            serde_json::from_value(args).map_err(|error| AdkError::tool(error.to_string()))?;
        Ok(compare::work(&args.path, args.limit, args.weight, args.archived).into())
    };
    FunctionTool::new(format!("tool_{number}"), DESCRIPTION, call)
        .with_parameters_schema::<Arguments>()
}

async fn run(runner: Arc<Runner>) -> anyhow::Result<String> {
    let sessions = runner.session_service();
    let session = sessions.create(CreateRequest {
        app_name: APP.into(),
        user_id: USER.into(),
        session_id: None,
        state: Default::default(),
    });
    let id = session.await?.id().to_owned();
    let prompt = Content::new("user").with_text(PROMPT);
    let mut events = runner
        .run(UserId::new(USER)?, SessionId::new(&id)?, prompt)
        .await?;
    let mut answer = String::new();
    while let Some(event) = events.next().await {
        for part in event?
            .llm_response
            .content
            .into_iter()
            .flat_map(|content| content.parts)
        {
            if let Part::Text { text } = part {
                answer = text;
            }
        }
    }
    sessions
        .delete(DeleteRequest {
            app_name: APP.into(),
            user_id: USER.into(),
            session_id: id,
        })
        .await?;
    Ok(answer)
}

async fn start(job: Job) -> anyhow::Result<()> {
    let config =
        OpenAICompatibleConfig::new("benchmark-key", "scripted").with_base_url(job.base_url());
    let mut agent = LlmAgentBuilder::new("keeper")
        .model(Arc::new(Plain(OpenAICompatible::new(config)?)))
        .instruction(INSTRUCTIONS)
        .max_iterations(u32::try_from(job.turns)? + 2);
    for number in 0..TOOLS {
        agent = agent.tool(Arc::new(tool(number)));
    }
    let runner = Runner::builder()
        .app_name(APP)
        .agent(Arc::new(agent.build()?))
        .session_service(Arc::new(InMemorySessionService::new()))
        .build()?;
    let runner = Arc::new(runner);
    job.measure(move || run(runner.clone())).await
}

fn main() -> anyhow::Result<()> {
    Job::main(start)
}
