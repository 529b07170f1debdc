//! Puts a pending call to the person at the terminal.

use std::io::{self, BufRead as _, IsTerminal as _, StdinLock, Write as _};

use super::Approver;
use crate::record::{Answer, Choice, KnownBy, PendingCall, PendingKind};

/// Asks on the terminal, one call at a time. Without a terminal on standard input, the run pauses.
#[derive(Debug, Clone, Copy, Default)]
pub struct TerminalApprover;

impl Approver for TerminalApprover {
    async fn review(&self, call: &PendingCall) -> Option<Answer> {
        let call = call.clone();
        tokio::task::spawn_blocking(move || ask(&call, &mut io::stdin().lock()))
            .await
            .ok()?
            .ok()?
    }
}

fn ask(call: &PendingCall, input: &mut StdinLock<'_>) -> io::Result<Option<Answer>> {
    let mut screen = io::stderr();
    // Piped input is the program's data, and a line of it must never pass for a yes.
    if !input.is_terminal() {
        writeln!(
            screen,
            "`{}` waits for a person, and standard input is not a terminal to ask on.",
            call.tool
        )?;
        return Ok(None);
    }
    // Nor must a line that was typed before the call was shown.
    #[cfg(unix)]
    rustix::termios::tcflush(&*input, rustix::termios::QueueSelector::IFlush)?;
    write!(screen, "{}", describe(call))?;

    let (question, yes, no) = match call.kind {
        PendingKind::Approval => ("Approve?", Choice::Approved, Choice::Rejected),
        PendingKind::UnknownOutcome => ("Did it happen?", Choice::Happened, Choice::DidNotHappen),
    };
    let by = crate::env("USER")
        .or_else(|| crate::env("USERNAME"))
        .unwrap_or_else(|| "terminal".into());
    let typed = |choice| Answer::new(choice, by).known_by(KnownBy::TypedName);
    loop {
        write!(
            screen,
            "{question} [y]es, [n]o with an optional note, [l]ater: "
        )?;
        let mut line = String::new();
        if input.read_line(&mut line)? == 0 {
            return writeln!(screen).map(|()| None);
        }
        let (word, note) = line.trim().split_once(' ').unwrap_or((line.trim(), ""));
        return Ok(
            match (
                word.trim_end_matches(',').to_lowercase().as_str(),
                note.trim(),
            ) {
                // "yes, if ..." is not a yes.
                ("y" | "yes", "") => Some(typed(yes)),
                ("n" | "no", "") => Some(typed(no)),
                ("n" | "no", note) => Some(typed(no).note(note)),
                ("l" | "later", _) => None,
                _ => continue,
            },
        );
    }
}

fn describe(call: &PendingCall) -> String {
    let run = call.run_id.to_string();
    let effects = call.side_effects.join(", ");
    let leak = call
        .leak
        .as_ref()
        .map(ToString::to_string)
        .unwrap_or_default();
    let facts = [
        ("run", &run),
        ("side effects", &effects),
        ("private data", &leak),
    ]
    .into_iter()
    .chain(call.actor.iter().map(|actor| ("for", &actor.id)))
    .chain(call.reasons.iter().map(|reason| ("reason", &reason.text)))
    .chain(call.questions.iter().map(|text| ("question", text)))
    .chain(call.unvouched.iter().map(|text| ("not vouched for", text)))
    .filter(|(_, text)| !text.is_empty());
    let mut text = format!(
        "\n{} calls {}({})\n",
        visible(&call.agent),
        call.tool,
        visible(&call.args.to_string())
    );
    text.extend(facts.map(|(label, text)| format!("  {label}: {}\n", visible(text))));
    text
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_approver_is_shown_the_characters_that_would_print_as_nothing() {
        assert_eq!(
            visible("Zoë\u{3164}\u{fe0f}\u{202e}"),
            r"Zoë\u{3164}\u{fe0f}\u{202e}"
        );
    }
}
