//! A stand-in for a model. It knows two sentences, and writes its answers a word at a time.

use std::time::Duration;

use toolgate::model::{Model, ModelError, ModelRequest};
use toolgate::prelude::*;
use toolgate::record::{Reply, ToolCall};

const HELP: &str = "I can show you one of your orders, or refund some of it. Try \"Show A-1\" or \"Refund 250 on A-1\". \
                    A refund above 100 a day waits for a manager, and you can go on writing to me meanwhile. You can \
                    also reload this page at any time, even while I am answering, and nothing is lost.";

pub(crate) struct Script;

impl Model for Script {
    fn name(&self) -> &str {
        "scripted-stand-in"
    }

    async fn respond(&self, request: ModelRequest<'_>) -> Result<Reply, ModelError> {
        let reply = match request.messages().last() {
            Some(Message::Tool(result)) => Reply::text(result.content.to_text()),
            Some(Message::User { text, .. }) => answer(text),
            _ => Reply::text(HELP),
        };
        for word in reply
            .text
            .split_inclusive(' ')
            .filter(|_| request.is_streaming())
        {
            request.emit(word);
            tokio::time::sleep(Duration::from_millis(60)).await;
        }
        Ok(reply)
    }
}

fn answer(prompt: &str) -> Reply {
    let prompt = prompt.to_uppercase();
    let call = |tool: &str, args: Value| Reply::calls([ToolCall::new("scripted", tool, args)]);
    match prompt.split_whitespace().collect::<Vec<_>>()[..] {
        ["SHOW", order] => call("get_order", json!({"order": order})),
        ["REFUND", amount, "ON", order] if let Ok(amount) = amount.parse::<u32>() => {
            call("refund", json!({"order": order, "amount": amount}))
        }
        _ => Reply::text(HELP),
    }
}
