//! Verifies a bundle, a line at a time.

use std::collections::HashSet;
use std::io::{BufRead, Read as _};

use serde::Deserialize;
use toolgate_core::policy::PolicyText;

use super::{Line, statement};
use crate::journal::seal::{Chain, SealedRun, Tombstone};
use crate::journal::store::{LogReader, spec_digest};
use crate::journal::{Audit, AuditFailure, FORMAT_VERSION, StoreError, TrustedKeys};
use crate::record::{Digest, PolicyRef, RunId, Seal};

/// Above any event that a run takes.
const MAX_LINE: u64 = 1 << 30;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Whether a file that starts with these bytes is a bundle, and not one exported run.
pub fn is_bundle(start: &[u8]) -> bool {
    trim(start).starts_with(br#"{"bundle":"#)
}

fn trim(line: &[u8]) -> &[u8] {
    line.strip_prefix(BYTE_ORDER_MARK)
        .unwrap_or(line)
        .trim_ascii()
}

/// Checks a file from [`Store::export_bundle`](crate::Store::export_bundle), with no store.
///
/// Each run and the log must verify with `keys`, and so must the signature over the whole, which shows if anything was
/// taken out. `progress` is called after each run.
///
/// # Errors
///
/// It cannot be read, is no bundle, or a later release wrote it. What does not verify is no error: it is in the audit.
pub fn verify_bundle(
    from: impl BufRead,
    keys: &TrustedKeys,
    mut progress: impl FnMut(&Audit),
) -> Result<Audit, StoreError> {
    let mut lines = Lines {
        from,
        line: Vec::new(),
        number: 0,
    };
    let (org, head) = read_header(lines.next()?.unwrap_or_default())?;
    let mut verifier = Verifier {
        org: &org,
        log: LogReader::new(&org, keys),
        head,
        run: None,
        found: HashSet::new(),
        has_ended: false,
        audit: Audit::default(),
    };
    while let Some(line) = lines.next()? {
        let runs = verifier.audit.runs;
        if let Err(problem) = verifier.read(line) {
            verifier
                .audit
                .problems
                .push(format!("line {}: {problem}", lines.number));
            // Each later line would fail for the same cause.
            return Ok(verifier.audit);
        }
        if verifier.audit.runs > runs {
            progress(&verifier.audit);
        }
    }
    verifier.end_run();
    let Verifier {
        mut audit,
        log,
        has_ended,
        ..
    } = verifier;
    if !has_ended {
        audit
            .problems
            .push("the file is cut short, and has no signature".into());
    }
    audit.changes = log.end().entries;
    audit.problems.extend(log.into_problems());
    Ok(audit)
}

struct Lines<R> {
    from: R,
    line: Vec<u8>,
    number: u64,
}

impl<R: BufRead> Lines<R> {
    /// The next line that is not blank, without the space around it.
    fn next(&mut self) -> Result<Option<&[u8]>, StoreError> {
        loop {
            self.line.clear();
            self.number += 1;
            let read = (&mut self.from)
                .take(MAX_LINE)
                .read_until(b'\n', &mut self.line);
            match read
                .map_err(|error| StoreError::Refused(format!("cannot read the bundle: {error}")))?
            {
                0 => return Ok(None),
                _ if trim(&self.line).is_empty() => {}
                _ => return Ok(Some(trim(&self.line))),
            }
        }
    }
}

fn read_header(line: &[u8]) -> Result<(String, Digest), StoreError> {
    // A later format's header may have other fields than these.
    #[derive(Deserialize)]
    struct Header {
        bundle: Known,
    }
    #[derive(Deserialize)]
    struct Known {
        format: u32,
        #[serde(default)]
        org: String,
    }
    let Header { bundle } = serde_json::from_slice(line).map_err(|error| {
        StoreError::Refused(format!(
            "this is not a bundle from `toolgate audit export`: {error}"
        ))
    })?;
    if bundle.format > FORMAT_VERSION {
        return Err(StoreError::Newer {
            found: bundle.format.into(),
        });
    }
    Ok((bundle.org, Digest::default().then(line)))
}

/// The run whose events are being read.
struct OpenRun<'a> {
    id: RunId,
    chain: Chain<'a>,
    seal: Seal,
    tombstone: Option<Tombstone>,
    session: Option<String>,
}

struct Verifier<'a> {
    org: &'a str,
    log: LogReader,
    head: Digest,
    run: Option<OpenRun<'a>>,
    found: HashSet<RunId>,
    has_ended: bool,
    audit: Audit,
}

impl Verifier<'_> {
    fn read(&mut self, bytes: &[u8]) -> Result<(), String> {
        if self.has_ended {
            return Err("it comes after the signature".into());
        }
        let signed_head = self.head;
        self.head = self.head.then(bytes);
        if bytes.starts_with(br#"{"at":"#) {
            let run = self.run.as_mut().ok_or("it is an event outside any run")?;
            run.chain.link(bytes);
            self.audit.events += 1;
            return Ok(());
        }
        let line =
            serde_json::from_slice(bytes).map_err(|error| format!("it does not read: {error}"))?;
        self.end_run();
        match line {
            Line::Bundle { .. } => return Err("it is a second header".into()),
            Line::Change(row) => drop(self.log.read(&row)),
            Line::Run {
                id,
                seal,
                tombstone,
                session,
            } => {
                self.found.insert(id);
                let chain = Chain::new(self.org, id);
                self.run = Some(OpenRun {
                    id,
                    chain,
                    seal,
                    tombstone,
                    session,
                });
            }
            Line::Answer { .. } => {}
            Line::Problems(count) => self.audit.problems.push(format!(
                "the store failed its audit when this was exported, so runs may be missing (problems: {count})"
            )),
            Line::Policy { version, text } => {
                if version != PolicyRef::BUILTIN && PolicyText::of(&text).version != version {
                    self.audit
                        .problems
                        .push(format!("the text of the policy {version} was changed"));
                }
            }
            Line::Tool { digest, spec } => {
                if spec_digest(spec) != digest {
                    self.audit
                        .problems
                        .push(format!("the definition {digest:.12} of a tool was changed"));
                }
            }
            Line::Contents(ids) => {
                for run in ids.into_iter().filter(|id| !self.found.contains(id)) {
                    let problem = "it was exported, and has been taken out".into();
                    self.audit.failures.push(AuditFailure { run, problem });
                }
            }
            Line::End { at, key, signature } => {
                self.has_ended = true;
                if let Err(error) =
                    self.log
                        .keys()
                        .verify(&statement(signed_head, at), &key, &signature, at)
                {
                    self.audit
                        .problems
                        .push(format!("the file as a whole: {error}"));
                }
            }
        }
        Ok(())
    }

    fn end_run(&mut self) {
        let Some(OpenRun {
            id,
            chain,
            seal,
            tombstone,
            session,
        }) = self.run.take()
        else {
            return;
        };
        self.audit.runs += 1;
        let keys = self.log.keys();
        let verified = match tombstone.filter(|_| chain.events() == 0) {
            Some(tombstone) => {
                self.audit.pruned += 1;
                let run = SealedRun {
                    org: self.org,
                    id,
                    session: session.as_deref(),
                    seal: &seal,
                };
                tombstone.verify(run, keys)
            }
            None => chain.verify(&seal, keys),
        };
        if let Err(error) = verified {
            self.audit.failures.push(AuditFailure {
                run: id,
                problem: error.problem.to_string(),
            });
        }
    }
}
