//! The text of every policy that has decided, and which edits to a policy file wait for a person.
//!
//! These tables are not divided by organisation, since one organisation's tool can edit the file that another's obey.

use std::time::Duration;

use toolgate_core::policy::PolicyText;

use super::effects::{Effect, End, effects_around, running_effects};
use super::marks::{HighWater, Marked};
use super::sql::{Access, Row, Sql, params};
use super::{Change, Settings, Store};
use crate::journal::StoreError;
use crate::record::{Digest, PolicyRef, Timestamp};

/// The organisation that the marks of policy files are kept under.
const EVERY_ORG: &str = "";
const MAX_NAME: usize = 256;
/// How far a file's time may lag behind the clock.
const FILE_TIME_LAG: Duration = Duration::from_millis(50);
/// How long an acceptance waits for the effects that were running when it was asked for.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(5);
const ACCEPT_POLL: Duration = Duration::from_millis(50);

/// What a process has found in a policy file.
pub(crate) struct PolicyEdit {
    pub(crate) file: String,
    pub(crate) text: PolicyText,
    pub(crate) changed_at: Timestamp,
    /// Whether that process could have written it.
    pub(crate) is_writable: bool,
}

/// Whether an edit is in force.
pub(crate) enum Standing {
    Accepted,
    /// It waits for a person, and this is the version that it would replace.
    Waits {
        accepted: PolicyText,
    },
}

/// What the store knows of one policy file.
struct FileRow {
    accepted: Digest,
    /// An effect that began before this has been accounted for.
    since: Timestamp,
    /// An edit waits. Any edit on top of it then waits too, since it may keep what the tool wrote.
    is_waiting: bool,
}

/// What a review finds before it takes the write lock.
enum Finding {
    /// The store has all that there is to know of this edit.
    OnRecord(Standing),
    /// The edit is to be recorded. It is suspect if an effect was running when the file changed.
    Unrecorded { is_suspect: bool },
}

impl Store {
    /// The text of the policy with this version, as decisions and runs name it.
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn policy_text(&self, version: &str) -> Result<Option<String>, StoreError> {
        let version = version.trim().to_ascii_lowercase();
        self.run_in(Access::Read, move |sql, _| {
            let statement =
                "SELECT digest FROM toolgate_policies WHERE version = ?1 ORDER BY seen_at DESC";
            let Some(mut row) = sql.first(statement, params![&version])? else {
                return Ok(None);
            };
            let found = find_text(sql, row.parsed()?)?;
            Ok(found
                .filter(|found| found.version == version)
                .map(|found| found.text))
        })
        .await
    }

    pub(crate) async fn record_policy(&self, text: PolicyText) -> Result<(), StoreError> {
        let digest = text.digest;
        if self
            .run_in(Access::Read, move |sql, _| find_text(sql, digest))
            .await?
            .is_some()
        {
            return Ok(());
        }
        self.run_in(Access::WriteAhead, move |sql, _| insert_text(sql, &text))
            .await
    }

    /// Notes that a policy file came to hold this text while an effect ran.
    pub(crate) async fn mark_policy_edit(
        &self,
        file: String,
        text: PolicyText,
    ) -> Result<(), StoreError> {
        self.run_on(Access::Write, move |sql, store| {
            sql.lock("policies")?;
            match file_row(sql, &file)? {
                Some(row) if row.accepted != text.digest => {
                    store.note_waiting(&file, row.accepted)?;
                    mark(sql, &file, &text, row.accepted)
                }
                _ => Ok(()),
            }
        })
        .await
    }

    /// Accepts an edit that no tool can have made, and marks any other as waiting.
    pub(crate) async fn review_policy_edit(
        &self,
        edit: PolicyEdit,
    ) -> Result<Standing, StoreError> {
        let file = edit.file.clone();
        let digest = edit.text.digest;
        let standing = self.review_in_tables(edit).await?;
        let marked = file.clone();
        let check = move |sql: &mut dyn Sql, store: &Self, settings: &Settings| {
            let standing = store.check_standing(sql, settings, &marked, digest, standing)?;
            // A text that is in force for this process alone is not one for others to fall back on.
            let is_news = matches!(standing, Standing::Accepted)
                && settings.policy_files.get(&marked) != Some(&digest)
                && file_row(sql, &marked)?.is_some_and(|row| row.accepted == digest);
            Ok((standing, is_news))
        };
        let (standing, is_news) = self.run_with_settings(check).await?;
        if is_news {
            let in_force = Change::PolicyInForce { file, digest };
            self.change(|_, _| Ok((vec![in_force], ()))).await?;
        }
        Ok(standing)
    }

    /// Nobody signs the tables, so what they say of the text with this digest is held against the marks and the log.
    fn check_standing(
        &self,
        sql: &mut dyn Sql,
        settings: &Settings,
        file: &str,
        digest: Digest,
        standing: Standing,
    ) -> Result<Standing, StoreError> {
        let noted = self.marks.get(EVERY_ORG, Marked::PolicyFile(file), 0)?;
        match (noted.and_then(|noted| noted.detail.parse().ok()), standing) {
            // What this machine has seen waiting goes on waiting until the log accepts it.
            (Some(accepted), _)
                if accepted != digest && !settings.accepted_policies.contains(&digest) =>
            {
                check_was_in_force(settings, file, accepted)?;
                Ok(Standing::Waits {
                    accepted: get_text(sql, accepted)?,
                })
            }
            (_, Standing::Waits { accepted }) => {
                check_was_in_force(settings, file, accepted.digest)?;
                self.note_waiting(file, accepted.digest)?;
                Ok(Standing::Waits { accepted })
            }
            (Some(_), Standing::Accepted) => {
                self.marks.remove(EVERY_ORG, Marked::PolicyFile(file))?;
                Ok(Standing::Accepted)
            }
            (None, Standing::Accepted) => Ok(Standing::Accepted),
        }
    }

    fn note_waiting(&self, file: &str, accepted: Digest) -> Result<(), StoreError> {
        let mark = HighWater {
            detail: accepted.to_string(),
            ..HighWater::default()
        };
        self.marks
            .raise(EVERY_ORG, &[(Marked::PolicyFile(file), mark)])
    }

    async fn review_in_tables(&self, edit: PolicyEdit) -> Result<Standing, StoreError> {
        // The journal is read first and the marks second. An effect that ends in between has left its mark by then.
        let spans_machines = self.spans_machines();
        let read = move |sql: &mut dyn Sql, _: &str| {
            let finding = examine(sql, &edit, spans_machines)?;
            Ok((finding, edit))
        };
        let (finding, edit) = self.run_in(Access::Read, read).await?;
        let is_suspect = match finding {
            Finding::OnRecord(standing) => return Ok(standing),
            Finding::Unrecorded { is_suspect } => is_suspect,
        };
        self.run_in(Access::Write, move |sql, _| {
            sql.lock("policies")?;
            insert_text(sql, &edit.text)?;
            let accepted = match waits_to_replace(sql, &edit)? {
                Some(accepted) => Some(accepted),
                // It is in force for this process alone. Another, which can write the file, must still ask.
                None if is_suspect && !edit.is_writable => return Ok(Standing::Accepted),
                None if is_suspect => file_row(sql, &edit.file)?.map(|row| row.accepted),
                None => None,
            };
            match accepted.filter(|accepted| *accepted != edit.text.digest) {
                Some(accepted) => {
                    mark(sql, &edit.file, &edit.text, accepted)?;
                    Ok(Standing::Waits {
                        accepted: get_text(sql, accepted)?,
                    })
                }
                None => {
                    // Putting the accepted text back accounts for no effect: one that is running may edit it again.
                    let restored =
                        file_row(sql, &edit.file)?.filter(|row| row.accepted == edit.text.digest);
                    let since =
                        restored.map_or(edit.changed_at.minus(FILE_TIME_LAG), |row| row.since);
                    put_file(sql, &edit.file, edit.text.digest, since)?;
                    Ok(Standing::Accepted)
                }
            }
        })
        .await
    }

    /// The version that an edit would wait to replace. It changes nothing.
    pub(crate) async fn preview_policy_edit(
        &self,
        edit: PolicyEdit,
    ) -> Result<Option<PolicyText>, StoreError> {
        let spans_machines = self.spans_machines();
        self.run_in(Access::Read, move |sql, _| {
            let accepted = match waits_to_replace(sql, &edit)? {
                None if overlaps_an_effect(sql, &edit, spans_machines)? => {
                    file_row(sql, &edit.file)?.map(|row| row.accepted)
                }
                marked => marked,
            };
            accepted.map(|accepted| get_text(sql, accepted)).transpose()
        })
        .await
    }

    /// Accepts a text on a person's word, for this file and for any other at which the same text waits.
    pub(crate) async fn accept_policy(
        &self,
        file: String,
        text: PolicyText,
        by: &str,
    ) -> Result<(), StoreError> {
        let by = by.trim().to_owned();
        if by.is_empty() || by.len() > MAX_NAME || by.contains('\0') {
            return Err(StoreError::Refused(format!(
                "say who accepts the policy, in up to {MAX_NAME} bytes"
            )));
        }
        self.check_unconfined("accepting a policy")?;
        self.wait_for_running_effects().await?;
        let store = self.clone();
        self.named(&by).change(move |sql, _| {
            sql.lock("policies")?;
            let now = sql.now()?;
            let digest = text.digest.to_string();
            insert_text(sql, &text)?;
            sql.execute(
                "UPDATE toolgate_policies SET replaces = NULL, accepted_by = ?1, accepted_at = ?2 WHERE digest = ?3",
                params![&by, now, &digest],
            )?;
            sql.execute(
                "UPDATE toolgate_policy_files SET accepted = ?1, since = ?2, waiting = NULL WHERE waiting = ?1",
                params![&digest, now],
            )?;
            put_file(sql, &file, text.digest, now)?;
            store.marks.remove(EVERY_ORG, Marked::PolicyFile(&file))?;
            let digest = text.digest;
            Ok((vec![Change::PolicyAccepted { digest }, Change::PolicyInForce { file, digest }], ()))
        })
        .await
    }

    /// Waits until the effects that are running now have ended. A tool that runs the command itself never does.
    async fn wait_for_running_effects(&self) -> Result<(), StoreError> {
        let running = || self.run_in(Access::Read, |sql, _| running_effects(sql));
        let deadline = tokio::time::Instant::now() + ACCEPT_TIMEOUT;
        let mut awaited = running().await?;
        while let Some(Effect { run, call, .. }) = awaited.first() {
            if tokio::time::Instant::now() >= deadline {
                return Err(StoreError::Refused(format!(
                    "{call} of run {run} is still running, and its tool may be the one that asks; accept the policy \
                     once that call has ended"
                )));
            }
            tokio::time::sleep(ACCEPT_POLL).await;
            let still_running = running().await?;
            awaited.retain(|effect| {
                still_running
                    .iter()
                    .any(|other| (other.run, other.call) == (effect.run, effect.call))
            });
        }
        Ok(())
    }
}

/// A process that starts while an edit waits takes its rules from the store, so a trusted key must have named them.
fn check_was_in_force(settings: &Settings, file: &str, accepted: Digest) -> Result<(), StoreError> {
    let was_in_force = match settings.policy_files.get(file) {
        Some(latest) => *latest == accepted,
        // The file was moved here while its edit waited.
        None => settings
            .policy_files
            .values()
            .any(|latest| *latest == accepted),
    };
    if was_in_force {
        return Ok(());
    }
    Err(StoreError::Refused(format!(
        "an edit to {file} waits, and no trusted key put the version that it would replace into force; read the file, \
         then run `toolgate policy accept`"
    )))
}

fn examine(
    sql: &mut dyn Sql,
    edit: &PolicyEdit,
    spans_machines: bool,
) -> Result<Finding, StoreError> {
    let row = file_row(sql, &edit.file)?;
    let file_is_waiting = row.as_ref().is_some_and(|row| row.is_waiting);
    let is_accepted_text = row
        .as_ref()
        .is_some_and(|row| row.accepted == edit.text.digest);
    if is_accepted_text && !file_is_waiting {
        return Ok(Finding::OnRecord(Standing::Accepted));
    }
    let Some(accepted) = waits_to_replace(sql, edit)? else {
        return Ok(Finding::Unrecorded {
            is_suspect: overlaps_an_effect(sql, edit, spans_machines)?,
        });
    };
    if file_is_waiting && is_marked(sql, &edit.text)? {
        return Ok(Finding::OnRecord(Standing::Waits {
            accepted: get_text(sql, accepted)?,
        }));
    }
    Ok(Finding::Unrecorded { is_suspect: false })
}

/// The version that an edit waits to replace, if its file or its text is marked.
fn waits_to_replace(sql: &mut dyn Sql, edit: &PolicyEdit) -> Result<Option<Digest>, StoreError> {
    let row = file_row(sql, &edit.file)?;
    match row {
        Some(row) if row.accepted == edit.text.digest => Ok(None),
        Some(row) if row.is_waiting => Ok(Some(row.accepted)),
        // A marked text waits under any path, so moving or copying the file does not help it.
        _ => {
            let Some(replaced) = replaces(sql, edit.text.digest)? else {
                return Ok(None);
            };
            Ok(Some(row.map_or(replaced, |row| row.accepted)))
        }
    }
}

/// Whether the text is on record as waiting, so that nothing is left to write.
fn is_marked(sql: &mut dyn Sql, text: &PolicyText) -> Result<bool, StoreError> {
    let statement = "SELECT 1 FROM toolgate_policy_files WHERE waiting = ?1";
    Ok(sql
        .first(statement, params![&text.digest.to_string()])?
        .is_some())
}

/// Whether the journal has an effect that was running when the file changed.
fn overlaps_an_effect(
    sql: &mut dyn Sql,
    edit: &PolicyEdit,
    spans_machines: bool,
) -> Result<bool, StoreError> {
    let Some(row) = file_row(sql, &edit.file)?.filter(|row| row.accepted != edit.text.digest)
    else {
        return Ok(false);
    };
    let earliest = edit.changed_at;
    let latest = earliest.plus(FILE_TIME_LAG);
    let overlaps = |effect: &Effect| match effect.end {
        // If its worker follows this file, it has left a mark. This finds the effects of workers that follow another,
        // and across machines it would find every deploy.
        End::Seen(end) => !spans_machines && effect.began <= earliest && latest <= end,
        End::Unseen(end) | End::Open(end) => {
            (row.since..=latest).contains(&effect.began) && earliest <= end
        }
    };
    Ok(effects_around(sql, earliest, latest)?.iter().any(overlaps))
}

fn mark(
    sql: &mut dyn Sql,
    file: &str,
    text: &PolicyText,
    accepted: Digest,
) -> Result<(), StoreError> {
    let digest = text.digest.to_string();
    let accepted = accepted.to_string();
    let now = sql.now()?;
    insert_text(sql, text)?;
    // The built-in rules stand for a file that is gone, and are not suspect anywhere else.
    if text.version != PolicyRef::BUILTIN {
        sql.execute(
            "UPDATE toolgate_policies SET replaces = ?1 WHERE digest = ?2",
            params![&accepted, &digest],
        )?;
    }
    sql.execute(
        "INSERT INTO toolgate_policy_files (path, accepted, since, waiting) VALUES (?1, ?2, ?3, ?4)
         ON CONFLICT (path) DO UPDATE SET waiting = ?4",
        params![file, &accepted, now, &digest],
    )?;
    Ok(())
}

fn put_file(
    sql: &mut dyn Sql,
    file: &str,
    accepted: Digest,
    since: Timestamp,
) -> Result<(), StoreError> {
    sql.execute(
        "INSERT INTO toolgate_policy_files (path, accepted, since) VALUES (?1, ?2, ?3)
         ON CONFLICT (path) DO UPDATE SET accepted = ?2, since = ?3, waiting = NULL",
        params![file, &accepted.to_string(), since],
    )?;
    Ok(())
}

fn file_row(sql: &mut dyn Sql, file: &str) -> Result<Option<FileRow>, StoreError> {
    let statement = "SELECT accepted, since, waiting FROM toolgate_policy_files WHERE path = ?1";
    let Some(mut row) = sql.first(statement, params![file])? else {
        return Ok(None);
    };
    Ok(Some(FileRow {
        accepted: row.parsed()?,
        since: row.time()?,
        is_waiting: row.optional(Row::text)?.is_some(),
    }))
}

fn replaces(sql: &mut dyn Sql, digest: Digest) -> Result<Option<Digest>, StoreError> {
    let statement =
        "SELECT replaces FROM toolgate_policies WHERE digest = ?1 AND replaces IS NOT NULL";
    sql.first(statement, params![&digest.to_string()])?
        .map(|mut row| row.parsed())
        .transpose()
}

fn insert_text(sql: &mut dyn Sql, text: &PolicyText) -> Result<(), StoreError> {
    let now = sql.now()?;
    // Postgres cannot store a NUL. No valid policy has one, but a tool's edit may.
    let storable = text.text.replace('\0', "\u{fffd}");
    sql.execute(
        "INSERT INTO toolgate_policies (digest, version, text, seen_at) VALUES (?1, ?2, ?3, ?4)
         ON CONFLICT (digest) DO UPDATE SET text = ?3",
        params![&text.digest.to_string(), &text.version, &storable, now],
    )?;
    Ok(())
}

fn find_text(sql: &mut dyn Sql, digest: Digest) -> Result<Option<PolicyText>, StoreError> {
    let statement = "SELECT version, text FROM toolgate_policies WHERE digest = ?1";
    let Some(mut row) = sql.first(statement, params![&digest.to_string()])? else {
        return Ok(None);
    };
    let version = row.text()?;
    let found = PolicyText::of(&row.text()?);
    // A text that was changed in the table is not there.
    let is_genuine =
        found.digest == digest && (version == found.version || version == PolicyRef::BUILTIN);
    Ok(is_genuine.then_some(PolicyText { version, ..found }))
}

fn get_text(sql: &mut dyn Sql, digest: Digest) -> Result<PolicyText, StoreError> {
    find_text(sql, digest)?
        .ok_or_else(|| StoreError::damaged("the text of the accepted policy is missing"))
}
