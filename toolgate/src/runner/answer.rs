//! Decides whether the model's last words are the run's answer.

use toolgate_core::policy::Form;

use super::RunErrorKind;
use super::agent::AgentConfig;
use super::conversation::{ActiveRun, ConversationRef};
use super::error::problems;
use super::output::Claim;
use crate::claims::{HandoffClaim, HandoffPayload, evaluate_unrecorded};
use crate::guard::Guardrail;
use crate::record::{
    CallId, ClaimOutcome, Evaluation, Event, Json, Message, Reply, VerificationMode,
};

/// What is wrong with an answer that goes back to the model.
enum Correction {
    /// It does not fit the schema.
    Form(String),
    Claims(Evaluation),
}

/// A call that has a result, and that a claim can cite.
struct CitableCall<'a> {
    id: CallId,
    /// The id that the model gave it.
    model_id: &'a str,
    tool: &'a str,
}

impl ActiveRun {
    /// The answer, if it has the right form, its claims pass and no guardrail objects. `None` once the model has been
    /// told what to put right.
    pub(super) async fn check_answer(
        &self,
        conversation: ConversationRef<'_>,
        agent: &AgentConfig,
        reply: &Reply,
    ) -> Result<Option<Json>, RunErrorKind> {
        let format = &conversation.owner.output_format;
        let (mut answer, claims) = match format.read(&reply.text) {
            Ok(read) => read,
            Err(problem) => {
                self.send_back(conversation, Correction::Form(problem))?;
                return Ok(None);
            }
        };
        // Reading a typed answer may decode a string once more, and so bring out an address that was not there before.
        if format.schema.is_some()
            && let Some(disarmed) = self.disarm(answer.get(), Form::Json)
        {
            answer = Json::parse(&disarmed)
                .map_err(|error| RunErrorKind::InvalidOutput(error.to_string()))?;
        }
        if format.claims {
            let payload = HandoffPayload::new(self.listeners.run, self.cite(conversation, claims));
            let evaluation = evaluate_unrecorded(&payload, &self.runner).await;
            self.caller.record(Event::Checked(evaluation.clone()));
            if evaluation.outcome != ClaimOutcome::Pass {
                self.send_back(conversation, Correction::Claims(evaluation))?;
                return Ok(None);
            }
        }
        let timeout = self.runner.guardrail_timeout();
        for agent in conversation.agents(agent) {
            let verdict = Guardrail::all_pass(&agent.guardrails.output, timeout, || {
                answer.to_text().into_owned()
            });
            verdict.await.map_err(RunErrorKind::OutputGuardrail)?;
        }
        Ok(Some(answer))
    }

    /// Tells the model what to put right, or fails if it has had all its retries.
    fn send_back(
        &self,
        conversation: ConversationRef<'_>,
        correction: Correction,
    ) -> Result<(), RunErrorKind> {
        let thread = conversation.thread;
        let corrections = self.caller.log.read(|state| {
            state
                .conversation(thread)
                .map_or(0, |recorded| recorded.corrections)
        });
        if corrections >= conversation.owner.limits.retries {
            return Err(match correction {
                Correction::Form(problem) => RunErrorKind::InvalidOutput(problem),
                Correction::Claims(evaluation) => RunErrorKind::ClaimsFailed(Box::new(evaluation)),
            });
        }
        let text = match &correction {
            Correction::Form(problem) => {
                format!(
                    "That answer does not fit the schema: {problem}. Answer again, with only the JSON object."
                )
            }
            // The recorded values are left out. They are a third party's, and this message is the user's to the model.
            Correction::Claims(evaluation) => format!(
                "Your claims gave {}: {}. Read the results again, and correct your answer.",
                evaluation.outcome,
                problems(evaluation)
            ),
        };
        let form_only = matches!(correction, Correction::Form(_));
        self.caller.record(Event::Corrected {
            thread,
            text,
            form_only,
        });
        Ok(())
    }

    /// Ties each claim to the call that it cites.
    fn cite(&self, conversation: ConversationRef<'_>, claims: Vec<Claim>) -> Vec<HandoffClaim> {
        let messages = self
            .caller
            .log
            .read(|state| Some(state.conversation(conversation.thread)?.messages.clone()));
        let messages = messages.unwrap_or_default();
        let calls = citable_calls(&messages);
        claims
            .into_iter()
            .map(|claim| cite(claim, &calls))
            .collect()
    }
}

fn citable_calls(messages: &[Message]) -> Vec<CitableCall<'_>> {
    let mut calls = Vec::new();
    // Results follow their turn in the order of its calls.
    let mut requests = [].iter();
    for message in messages {
        match message {
            Message::Assistant(reply) => requests = reply.calls.iter(),
            Message::Tool(result) => {
                let request = requests.next();
                if let (Some(id), Some(request)) = (result.call, request) {
                    calls.push(CitableCall {
                        id,
                        model_id: &request.id,
                        tool: &request.name,
                    });
                }
            }
            Message::User { .. } => {}
        }
    }
    calls
}

/// Finds a claim's call by the runner's id, or failing that by the model's own.
fn cite(claim: Claim, calls: &[CitableCall<'_>]) -> HandoffClaim {
    let id = claim
        .call
        .trim_matches(['[', ']', ' '])
        .parse::<CallId>()
        .ok();
    let by_runner_id = calls.iter().find(|call| Some(call.id) == id);
    let found = by_runner_id.or_else(|| calls.iter().rfind(|call| call.model_id == claim.call));
    HandoffClaim {
        action_name: found.map_or("(no such call)", |call| call.tool).to_owned(),
        call: found.map(|call| call.id).or(id),
        verification_mode: Some(VerificationMode::FieldExtraction),
        json_path: claim.path,
        claimed_value: Some(claim.value),
        ..HandoffClaim::default()
    }
}
