//! Decides whether the model's last words are the run's answer.

use super::RunErrorKind;
use super::agent::Role;
use super::conversation::{Running, Strand};
use super::error::problems;
use super::output::Claim;
use crate::claims::{HandoffClaim, HandoffPayload, evaluate_handoff};
use crate::guard::Guardrail;
use crate::record::{CallId, ClaimOutcome, Event, Json, Message, Reply, VerificationMode};

impl Running {
    /// The answer, if it has the right form, its claims pass and no guardrail objects. `None` once the model has been
    /// told what to put right.
    pub(super) async fn accept(
        &self,
        strand: Strand<'_>,
        role: &Role,
        reply: &Reply,
    ) -> Result<Option<Json>, RunErrorKind> {
        let contract = &strand.owner.contract;
        let (answer, claims) = match contract.read(&reply.text) {
            Ok(read) => read,
            Err(problem) => {
                let text =
                    format!("That answer does not fit the schema: {problem}. Answer again, with only the JSON object.");
                return self.correct(strand, text, true, RunErrorKind::InvalidOutput(problem));
            }
        };
        if contract.claims {
            let payload = HandoffPayload::new(self.listeners.run, self.cite(strand, claims));
            let evaluation = evaluate_handoff(&payload, &self.runner).await;
            self.caller.record(Event::Checked(evaluation.clone()));
            if evaluation.outcome != ClaimOutcome::Pass {
                // The recorded values are left out. They are a third party's, and this message is the user's to the model.
                let text = format!(
                    "Your claims gave {}: {}. Read the results again, and correct your answer.",
                    evaluation.outcome,
                    problems(&evaluation)
                );
                return self.correct(strand, text, false, RunErrorKind::ClaimsFailed(Box::new(evaluation)));
            }
        }
        for role in strand.roles(role) {
            Guardrail::all_pass(&role.guardrails.output, self.runner.guardrail_timeout(), || {
                answer.to_text().into_owned()
            })
            .await
            .map_err(RunErrorKind::OutputGuardrail)?;
        }
        Ok(Some(answer))
    }

    fn correct(
        &self,
        strand: Strand<'_>,
        text: String,
        form_only: bool,
        failure: RunErrorKind,
    ) -> Result<Option<Json>, RunErrorKind> {
        let corrections = self
            .caller
            .log
            .read(|state| state.conversation(strand.thread).map_or(0, |conversation| conversation.corrections));
        if corrections >= strand.owner.limits.retries {
            return Err(failure);
        }
        self.caller.record(Event::Corrected { thread: strand.thread, text, form_only });
        Ok(None)
    }

    /// Ties each claim to the call that it cites, by the runner's id or failing that by the model's own.
    fn cite(&self, strand: Strand<'_>, claims: Vec<Claim>) -> Vec<HandoffClaim> {
        let messages = self
            .caller
            .log
            .read(|state| state.conversation(strand.thread).map(|conversation| conversation.messages.clone()))
            .unwrap_or_default();
        let (mut calls, mut asked): (Vec<(CallId, &str, &str)>, _) = (Vec::new(), [].iter());
        // Results follow their turn in the order of its calls.
        for message in messages.iter() {
            match message {
                Message::Assistant(reply) => asked = reply.calls.iter(),
                Message::Tool(result) => calls.extend(
                    result.call.zip(asked.next()).map(|(call, asked)| (call, asked.id.as_str(), asked.name.as_str())),
                ),
                Message::User { .. } => {}
            }
        }
        let cite = |Claim { call: cited, path, value }| {
            let id = cited.trim_matches(['[', ']', ' ']).parse::<CallId>().ok();
            let found = calls
                .iter()
                .find(|(call, ..)| Some(*call) == id)
                .or_else(|| calls.iter().rfind(|(_, theirs, _)| *theirs == cited));
            HandoffClaim {
                action_name: found.map_or("(no such call)", |(.., tool)| tool).to_owned(),
                call: found.map(|(call, ..)| *call).or(id),
                verification_mode: Some(VerificationMode::FieldExtraction),
                json_path: path,
                claimed_value: Some(value),
                ..HandoffClaim::default()
            }
        };
        claims.into_iter().map(cite).collect()
    }
}
