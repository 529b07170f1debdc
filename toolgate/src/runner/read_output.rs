//! The tool with which a model reads more of an output that was cut or cleared.
//!
//! It shows only what is in the model's own conversation already, and what that tainted or made private counted when
//! it was returned. So it is put to no gate, and a policy need not name it.

use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::json;

use super::conversation::{ActiveRun, ConversationRef};
use crate::guard::{Needs, Tool};
use crate::record::{CallId, CallResult, Event, READ_OUTPUT, RunState};
use crate::tool::{ToolSpec, decode_value};

pub(super) static READER: LazyLock<Tool> = LazyLock::new(|| {
    let parameters = json!({
        "type": "object",
        "properties": {
            "output": {"type": "integer", "minimum": 0, "description": "The output's number, from its note."},
            "offset": {"type": "integer", "minimum": 0, "description": "The byte to start at."},
            "find": {"type": "string", "description": "Skip ahead to this exact text."},
        },
        "required": ["output"],
        "additionalProperties": false,
    });
    let description = "Read a part of an earlier tool output that was cut or cleared.";
    let spec = ToolSpec::new(READ_OUTPUT, description, parameters, &[]);
    Tool::untyped(spec, Needs::default(), None).expect("its spec is valid")
});

#[derive(Deserialize)]
struct Arguments {
    output: usize,
    #[serde(default)]
    offset: usize,
    find: Option<String>,
}

impl ActiveRun {
    /// Gives a call of that tool its result.
    pub(super) fn read_output(&self, conversation: ConversationRef<'_>, call: CallId) {
        let read = |state: &RunState| -> Result<String, String> {
            let request = &state.open.get(&call).ok_or("the call has ended")?.request;
            let arguments = READER.definition().schema().read(&request.arguments)?;
            let Arguments {
                output,
                offset,
                find,
            } = decode_value(&arguments)?;
            state
                .conversation(conversation.thread)
                .and_then(|recorded| recorded.read_output(output, offset, find.as_deref()))
                .ok_or_else(|| format!("there is no output {output}; use the number in its note"))
        };
        self.caller.record(match self.caller.log.read(read) {
            Ok(text) => Event::ReadOn { call, text },
            Err(problem) => Event::Returned {
                call,
                result: CallResult::Invalid(problem),
            },
        });
    }
}
