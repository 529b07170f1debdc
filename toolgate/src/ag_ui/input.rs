//! What a client sends, and how a request is refused.

use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::RunError;
use crate::guard::{MAX_INPUT, MAX_NAME};
use crate::record::{Image, Message};

/// The protocol's `RunAgentInput`. A client's tools, context and state are not read, since they would be the user's
/// words passing for the application's.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Input {
    pub(super) thread_id: String,
    pub(super) run_id: String,
    messages: Vec<ClientMessage>,
    #[serde(default)]
    pub(super) resume: Vec<Resume>,
}

#[derive(Deserialize)]
struct ClientMessage {
    id: String,
    role: String,
    #[serde(default)]
    content: Value,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Part {
    Text { text: String },
    Image { source: Source },
}

/// A picture's address is not taken, since the provider would fetch it.
#[derive(Deserialize)]
#[serde(
    tag = "type",
    rename_all = "snake_case",
    rename_all_fields = "camelCase"
)]
enum Source {
    Data { value: String, mime_type: String },
}

/// What a client says of one interrupt.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Resume {
    pub(super) interrupt_id: String,
    status: ResumeStatus,
    #[serde(default)]
    payload: Value,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum ResumeStatus {
    Resolved,
    /// The call goes on waiting. A client must say this of each interrupt before it can send another message.
    Cancelled,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Decision {
    pub(super) approved: bool,
    pub(super) note: Option<String>,
}

impl Input {
    pub(super) async fn read(request: Request) -> Result<Self, Refusal> {
        // A form on another site cannot send this type.
        let media_type = request
            .headers()
            .get(CONTENT_TYPE)
            .and_then(|kind| kind.to_str().ok());
        if !media_type.is_some_and(|kind| kind.to_lowercase().starts_with("application/json")) {
            return Err(Refusal::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "send `Content-Type: application/json`",
            ));
        }
        let too_large = |_| {
            Refusal::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the limit is {MAX_INPUT} bytes"),
            )
        };
        let body = axum::body::to_bytes(request.into_body(), MAX_INPUT)
            .await
            .map_err(too_large)?;
        let input: Self = serde_json::from_slice(&body)
            .map_err(|error| Refusal::invalid("a RunAgentInput", error))?;
        if !(1..=MAX_NAME).contains(&input.thread_id.len()) || input.thread_id.contains('\0') {
            let problem = format!("`threadId` has 1 to {MAX_NAME} bytes, and no NUL");
            return Err(Refusal::new(StatusCode::BAD_REQUEST, problem));
        }
        Ok(input)
    }

    /// The last message and its id, if it is the user's.
    pub(super) fn last_message(&self) -> Result<Option<(&str, Message)>, Refusal> {
        let Some(last) = self.messages.last().filter(|last| last.role == "user") else {
            return Ok(None);
        };
        if let Some(text) = last.content.as_str() {
            return Ok(Some((&last.id, Message::user(text))));
        }
        let parts = Vec::<Part>::deserialize(&last.content);
        let mut texts = Vec::new();
        let mut images = Vec::new();
        for part in
            parts.map_err(|error| Refusal::invalid("a message of text and pictures", error))?
        {
            match part {
                Part::Text { text } => texts.push(text),
                Part::Image {
                    source: Source::Data { value, mime_type },
                } => {
                    let refuse = |problem| {
                        Refusal::new(
                            StatusCode::BAD_REQUEST,
                            format!("a picture cannot be taken: {problem}"),
                        )
                    };
                    Image::check_data(&value).map_err(refuse)?;
                    images.push(Image::Data {
                        media_type: mime_type,
                        base64: value.into(),
                    });
                }
            }
        }
        Ok(Some((
            &last.id,
            Message::user_with_images(texts.join("\n"), images),
        )))
    }
}

impl Resume {
    pub(super) fn is_answer(&self) -> bool {
        self.status == ResumeStatus::Resolved
    }

    pub(super) fn decision(&self) -> Result<Decision, Refusal> {
        Decision::deserialize(&self.payload)
            .map_err(|error| Refusal::invalid("`{\"approved\": true}` or `false`", error))
    }
}

pub(super) struct Refusal {
    status: StatusCode,
    message: String,
}

impl Refusal {
    pub(super) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
        }
    }

    fn invalid(wanted: &str, error: serde_json::Error) -> Self {
        Self::new(
            StatusCode::BAD_REQUEST,
            format!("expected {wanted}: {error}"),
        )
    }
}

impl<E: Into<RunError>> From<E> for Refusal {
    fn from(error: E) -> Self {
        let (status, _, message) = super::explain(error.into().kind());
        Self::new(status, message)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.status, axum::Json(json!({"error": self.message}))).into_response()
    }
}
