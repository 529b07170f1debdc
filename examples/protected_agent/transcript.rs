//! Prints a run as it goes.

use toolgate::prelude::*;
use toolgate::visible;

/// One labelled line. What a model or a tool wrote cannot steer the terminal, or pass for a line of ours.
pub(crate) fn show(label: &str, text: impl AsRef<str>) {
    println!("{label:>9}  {}", visible(text.as_ref()));
}

/// Text of several lines, with the label on the first.
pub(crate) fn lines(label: &str, text: &str) {
    text.lines()
        .enumerate()
        .for_each(|(index, line)| show(if index == 0 { label } else { "" }, line));
}

pub(crate) fn event(event: &RunEvent) {
    match event {
        RunEvent::Reply(reply) => lines("model", &reply.text),
        RunEvent::Decision(judged) => {
            let label = if judged.ruling.is_fault() {
                "FAULT"
            } else {
                judged.ruling.verdict.as_str()
            };
            show(label, format!("{} {}", judged.tool, judged.args));
            for opinion in judged
                .ruling
                .opinions
                .iter()
                .filter(|opinion| &*opinion.gate == "stage0")
            {
                match opinion.decision() {
                    Some(decided) => decision(&opinion.gate, decided),
                    None => show("", opinion.reason()),
                }
            }
        }
        RunEvent::ToolResult { result, .. } => {
            let text = result.content.to_text();
            match text
                .strip_prefix("Error: ")
                .filter(|error| error.starts_with("BLOCKED"))
            {
                Some(refusal) => lines("refused", refusal),
                None => lines("result", &text),
            }
        }
        RunEvent::Pending(pending) => pending
            .questions
            .iter()
            .for_each(|question| show("question", question)),
        _ => {}
    }
}

pub(crate) fn decision(gate: &str, decision: &Decision) {
    let Decision {
        verdict,
        reason,
        request_id,
        policy_version,
        risk_score,
        ..
    } = decision;
    show("", format!("{gate} says {verdict}. {reason}").trim_end());
    if let Some(risk) = risk_score {
        show(
            "",
            format!("risk {risk}, policy {policy_version}, request {request_id}"),
        );
    }
}
