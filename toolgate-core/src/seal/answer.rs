//! Signs an answer together with all that its giver was shown.

use serde_json::json;

use super::{SignatureError, Signed, SigningKey, TrustedKeys};
use crate::record::{Answer, AnswerSignature, Digest, PendingCall};

impl SigningKey {
    /// Signs that `answer` was given to this question.
    pub fn sign_answer(&self, org: &str, asked: &PendingCall, answer: &mut Answer) {
        let note = note_digest(answer);
        let Signed { key, signature } = self.sign(&statement(org, asked, answer, note));
        answer.signed = Some(AnswerSignature {
            key,
            signature,
            note,
        });
    }
}

impl TrustedKeys {
    /// Checks that one of these keys signed that `answer` was given to this question.
    ///
    /// A worker takes secrets out of a note as it seals it, so that is checked apart, by [`Answer::has_its_signed_note`].
    ///
    /// # Errors
    ///
    /// None did.
    pub fn verify_answer(
        &self,
        org: &str,
        asked: &PendingCall,
        answer: &Answer,
    ) -> Result<(), SignatureError> {
        let signed = answer.signed.as_ref().ok_or(SignatureError::Missing)?;
        let statement = statement(org, asked, answer, signed.note);
        // A working key that lapsed before the question was asked must gain nothing by giving an earlier time.
        let at = answer.at.max(asked.created_at);
        self.verify(&statement, &signed.key, &signed.signature, at)?;
        Ok(())
    }
}

impl Answer {
    /// Whether its note is the one that its signature names.
    pub fn has_its_signed_note(&self) -> bool {
        self.signed
            .as_ref()
            .is_some_and(|signed| signed.note == note_digest(self))
    }
}

fn note_digest(answer: &Answer) -> Digest {
    Digest::of(answer.note.as_deref().unwrap_or_default().as_bytes())
}

/// The fields are listed one by one, so that a later release can add to those types and still verify this.
fn statement(org: &str, asked: &PendingCall, answer: &Answer, note: Digest) -> Vec<u8> {
    let reasons = asked
        .reasons
        .iter()
        .map(|reason| json!([reason.gate, reason.rule, reason.text]));
    let mut facts = json!({
        "org": org,
        "tenant": asked.tenant,
        "actor": asked.actor.as_ref().map(|actor| &actor.id),
        "question": asked.id,
        "run": asked.run_id,
        "call": asked.call,
        "tool": asked.tool,
        "definition": asked.definition,
        "args": asked.args,
        "reasons": reasons.collect::<Vec<_>>(),
        "expires_at": asked.expires_at,
        "choice": answer.choice,
        "by": answer.by,
        "known_by": answer.known_by,
        "groups": answer.groups,
        "meets": answer.meets,
        "edited_args": answer.args,
        "remember": answer.remember,
        "note": note,
        "at": answer.at,
    });
    // These are there only where they are set, so that an answer which was signed without them still verifies.
    if let Some(leak) = &asked.leak {
        let read = leak.read.iter().map(|read| json!([read.call, read.tool]));
        facts["leak"] = json!([read.collect::<Vec<_>>(), leak.readers, leak.outsiders]);
    }
    if answer.vouch {
        let vouched = asked.vouchable.iter().map(|shown| {
            let source = shown.first_seen.as_ref();
            json!([
                shown.value,
                shown.kind,
                source.map(|seen| (seen.call, &seen.tool))
            ])
        });
        facts["vouch"] = vouched.collect();
    }
    // Another crate in the program may have made serde_json keep the order of keys.
    facts.sort_all_objects();
    format!("toolgate-answer-1 {facts}").into_bytes()
}
