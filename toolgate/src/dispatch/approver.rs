//! Asks a person without pausing the run.

use std::fmt::Write as _;
use std::io::{IsTerminal as _, Write as _};

use futures_util::future::BoxFuture;

use crate::record::{Answer, PendingCall, PendingKind};

/// Answers pending calls inside the process, for programs that have a person at hand.
pub trait Approver: Send + Sync + 'static {
    /// The answer, or `None` to let the run pause. It is recorded like any other, and the first answer stands.
    fn review(&self, call: &PendingCall) -> impl Future<Output = Option<Answer>> + Send;
}

impl<F: Fn(&PendingCall) -> Option<Answer> + Send + Sync + 'static> Approver for F {
    async fn review(&self, call: &PendingCall) -> Option<Answer> {
        self(call)
    }
}

pub(crate) trait AnyApprover: Send + Sync {
    fn ask<'a>(&'a self, call: &'a PendingCall) -> BoxFuture<'a, Option<Answer>>;
}

impl<A: Approver> AnyApprover for A {
    fn ask<'a>(&'a self, call: &'a PendingCall) -> BoxFuture<'a, Option<Answer>> {
        Box::pin(self.review(call))
    }
}

/// Asks on the terminal, one call at a time. Without a terminal on standard input, the run pauses.
#[derive(Debug, Clone, Copy, Default)]
pub struct TerminalApprover;

impl Approver for TerminalApprover {
    async fn review(&self, call: &PendingCall) -> Option<Answer> {
        let call = call.clone();
        tokio::task::spawn_blocking(move || ask(&call)).await.ok()?
    }
}

fn ask(call: &PendingCall) -> Option<Answer> {
    type Give = fn(String) -> Answer;
    // Piped input is the program's data, and a line of it must never pass for a yes.
    let mut input = Some(std::io::stdin().lock()).filter(|input| input.is_terminal())?;
    let mut prompt = format!("\n{} calls {}({})\n", visible(&call.agent), call.tool, visible(&call.args.to_string()));
    let _ = writeln!(prompt, "  side effects: {}", call.side_effects.join(", "));
    let lines = call.reasons.iter().map(|reason| ("reason", &reason.text));
    let lines = lines
        .chain(call.questions.iter().map(|text| ("question", text)))
        .chain(call.unvouched.iter().map(|text| ("not vouched for", text)));
    prompt.extend(lines.map(|(label, text)| format!("  {label}: {}\n", visible(text))));
    let (question, yes, no): (_, Give, Give) = match call.kind {
        PendingKind::Approval => ("Approve?", Answer::approve, Answer::reject),
        PendingKind::UnknownOutcome => ("Did it happen?", Answer::happened, Answer::did_not_happen),
    };
    let by = crate::env("USER").or_else(|| crate::env("USERNAME")).unwrap_or_else(|| "terminal".into());
    loop {
        write!(std::io::stderr(), "{prompt}{question} [y]es, [n]o with an optional note, [l]ater: ").ok()?;
        let mut line = String::new();
        std::io::BufRead::read_line(&mut input, &mut line).ok().filter(|read| *read > 0)?;
        let (word, note) = line.trim().split_once(' ').unwrap_or((line.trim(), ""));
        let answer = match word.trim_end_matches(',').to_lowercase().as_str() {
            "y" | "yes" => yes(by),
            "n" | "no" => no(by),
            "l" | "later" => return None,
            _ => {
                prompt.clear();
                continue;
            }
        };
        return Some(if note.is_empty() { answer } else { answer.note(note.trim()) });
    }
}

/// Text for a person to act on: control, invisible and direction-changing characters are spelt out as escapes.
///
/// ```
/// assert_eq!(toolgate::visible("café\u{202e}\n"), "café\\u{202e}\\n");
/// ```
pub fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        // Fillers and variation selectors count as printable, and show nothing.
        let is_blank = matches!(c, '\u{34f}' | '\u{115f}' | '\u{1160}' | '\u{17b4}' | '\u{17b5}' | '\u{180b}'..='\u{180f}' | '\u{2800}' | '\u{3164}' | '\u{ffa0}' | '\u{fe00}'..='\u{fe0f}' | '\u{e0100}'..='\u{e01ef}');
        match c {
            ' '..='~' => shown.push(c),
            _ if is_blank => shown.extend(c.escape_unicode()),
            // After a first character, `escape_debug` leaves combining marks alone.
            _ => shown.extend(format!(" {c}").escape_debug().skip(1)),
        }
    }
    shown
}
