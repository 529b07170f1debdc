//! What the log of changes adds up to. No table has a second copy of it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use serde_json::Value;

use super::change::Authority;
use super::entry::{LogEnd, StoredChange};
use super::{Author, Change};
use crate::journal::keys::Keys;
use crate::journal::seal::SignatureError;
use crate::journal::store::marks::HighWater;
use crate::journal::{
    EndpointEntry, Halt, HaltScope, KeyError, PinnedTool, PublicKey, SigningKey, StoreError, Token,
    TrustedKeys,
};
use crate::record::{Digest, Endpoint, RunId, Timestamp, fold_name};

/// Stands where an author's name was erased.
const NOBODY: &str = "someone whose name is not on record";

/// One organisation's settings, as one set of keys sees them.
#[derive(Clone, Default)]
pub(crate) struct Settings {
    /// The head after each entry.
    heads: Vec<Digest>,
    /// The time of the latest entry that verified.
    latest: Timestamp,
    /// The keys whose seals count.
    pub(crate) trusted: TrustedKeys,
    /// The keys whose approvals count.
    pub(crate) approving: TrustedKeys,
    pub(crate) retired: Vec<PublicKey>,
    /// Those, and the ones that a key which is unknown here has retired. Their own holders stop using them.
    said_to_be_retired: Vec<PublicKey>,
    /// The generation of high-water marks.
    pub(crate) generation: i64,
    /// By their text.
    pub(crate) endpoints: BTreeMap<String, EndpointEntry>,
    /// Those that were taken out and have not come back, likewise.
    pub(super) removed_endpoints: BTreeMap<String, Endpoint>,
    /// The log's head as of the last change to those.
    pub(crate) endpoints_changed_at: Digest,
    /// By the digests of their secrets.
    pub(crate) tokens: HashMap<Digest, Token>,
    /// The sign-ins that have ended, likewise.
    pub(crate) signed_out: HashSet<Digest>,
    /// By tenant and folded name, the position of the last entry that ended all of a person's sign-ins.
    pub(crate) signed_out_everywhere: HashMap<(Option<Arc<str>>, String), u64>,
    /// The digest of each definition that a tool has had, with the position of the entry that last recorded it.
    pub(crate) tools: BTreeMap<String, HashMap<Digest, u64>>,
    /// By server and tool.
    pub(crate) pins: BTreeMap<(String, String), Pin>,
    pub(crate) accepted_policies: HashSet<Digest>,
    /// By its path, the digest of the text that each policy file last had in force.
    pub(crate) policy_files: BTreeMap<String, Digest>,
    /// Who cancelled each run.
    pub(crate) cancelled: HashMap<RunId, Arc<str>>,
    pub(crate) halts: Vec<Halt>,
    /// The scopes whose latest halt has ended.
    pub(super) lifted: Vec<HaltScope>,
}

#[derive(Clone)]
pub(crate) struct Pin {
    pub(crate) pinned: PinnedTool,
    /// What the server lists instead, and since when.
    pub(crate) changed: Option<(Value, Timestamp)>,
}

impl Settings {
    pub(super) fn new(keys: &Keys) -> Self {
        Self {
            trusted: keys.trusted(),
            approving: keys.approving(),
            ..Self::default()
        }
    }

    pub(crate) fn end(&self) -> LogEnd {
        self.end_after(self.heads.len())
    }

    fn end_after(&self, entries: usize) -> LogEnd {
        LogEnd {
            entries: entries as u64,
            head: self.heads[..entries].last().copied().unwrap_or_default(),
        }
    }

    /// Whether this row is the last one that was folded.
    pub(super) fn ends_with(&self, row: &StoredChange) -> bool {
        let Some(before) = self.heads.len().checked_sub(1) else {
            return false;
        };
        row.seq == before as u64 && self.end_after(before).then(row) == self.end()
    }

    /// Whether the log still has all that it had when the mark was made.
    pub(crate) fn has_reached(&self, mark: &HighWater) -> bool {
        let index = usize::try_from(mark.count)
            .ok()
            .and_then(|count| count.checked_sub(1));
        let head = index.and_then(|index| self.heads.get(index));
        mark.generation < self.generation
            || head.is_some_and(|head| head.to_string() == mark.detail)
    }

    /// The digest of the definition that a tool was last offered with.
    pub(crate) fn latest_tool(&self, name: &str) -> Option<Digest> {
        let versions = self.tools.get(name)?.iter();
        versions
            .max_by_key(|(_, seq)| **seq)
            .map(|(digest, _)| *digest)
    }

    /// When the store was last put back from a backup.
    pub(crate) fn restored_at(&self) -> Option<Timestamp> {
        (self.generation > 0).then(|| Timestamp::from_millis(self.generation))
    }

    /// A halt that covers a call of `tool` that these agents have a hand in.
    pub(crate) fn halt_on(&self, agents: &[&str], tool: &str) -> Option<&Halt> {
        self.halts
            .iter()
            .find(|halt| halt.scope.covers(agents, tool))
    }

    /// Fails if nobody would believe what this key signs now.
    pub(crate) fn check_key(&self, key: &SigningKey, now: Timestamp) -> Result<(), KeyError> {
        if self.said_to_be_retired.contains(&key.public_key()) {
            return Err(KeyError::new(format!(
                "the key {} is retired, and signs nothing new; set {} to the current one",
                key.public_key(),
                SigningKey::VARIABLE
            )));
        }
        match key.expires_at() {
            Some(expiry) if expiry <= now.max(self.latest) => Err(KeyError::new(format!(
                "the working key lapsed at {expiry}, and the signer has certified no other; check the key service"
            ))),
            _ => Ok(()),
        }
    }

    /// Takes in the next row. One that would widen and has no signature that counts changes nothing.
    pub(super) fn fold(&mut self, org: &str, row: &StoredChange) -> Result<(), StoreError> {
        let broken = || {
            StoreError::damaged(format_args!(
                "the log of changes was edited, at or before entry {}",
                row.seq
            ))
        };
        if row.seq != self.heads.len() as u64 {
            return Err(broken());
        }
        let before = self.end();
        self.heads.push(before.then(row).head);
        let Some(body) = row.parse() else {
            return Ok(());
        };
        if let Change::KeyRetired(key) = body.change {
            self.said_to_be_retired.push(key);
        }
        let keys = match body.change.authority() {
            Authority::Anyone => None,
            Authority::Trusted => Some(&self.trusted),
            Authority::Approver => Some(&self.approving),
        };
        // A working key that has lapsed must gain nothing by giving an earlier time.
        let at = body.at.max(self.latest);
        match keys.map(|keys| row.verify(org, before, at, keys)) {
            None => {}
            Some(Ok(_)) => self.latest = at,
            Some(Err(SignatureError::Mismatch)) => return Err(broken()),
            Some(Err(_)) => return Ok(()),
        }
        let author = row.author(&body);
        self.apply(row.seq, body.at, author, body.change);
        Ok(())
    }

    fn apply(&mut self, seq: u64, at: Timestamp, author: Option<Author>, change: Change) {
        let by = author.as_ref().map_or(NOBODY, |author| &author.name);
        match change {
            Change::LogBegan | Change::Erased { .. } => {}
            Change::EndpointDeclared(endpoint) => {
                self.endpoint(endpoint, at);
            }
            Change::EndpointAdded(endpoint) => {
                let entry = self.endpoint(endpoint, at);
                entry.revoked_at = None;
                entry.is_only_declared = false;
            }
            Change::EndpointRevoked(endpoint) => self.endpoint(endpoint, at).revoked_at = Some(at),
            Change::EndpointRemoved(endpoint) => {
                self.endpoints_changed_at = self.end().head;
                self.endpoints.remove(&endpoint.to_string());
                self.removed_endpoints
                    .insert(endpoint.to_string(), endpoint);
            }
            Change::TokenAdded {
                name,
                tenant,
                role,
                groups,
                digest,
            } => {
                let token = Token {
                    name,
                    role,
                    groups,
                    tenant,
                    created_at: at,
                    revoked_at: None,
                };
                self.tokens.entry(digest).or_insert(token);
            }
            Change::TokenRevoked { digest, .. } => {
                if let Some(token) = self.tokens.get_mut(&digest) {
                    token.revoked_at.get_or_insert(at);
                }
            }
            Change::SignedOut(id) => {
                self.signed_out.insert(id);
            }
            Change::SignedOutEverywhere { name, tenant } => {
                self.signed_out_everywhere
                    .insert((tenant, fold_name(&name)), seq);
            }
            Change::ToolRecorded { name, digest } => {
                self.tools.entry(name).or_default().insert(digest, seq);
            }
            Change::ToolListed {
                server,
                tool,
                definition,
            } => match self.pins.get_mut(&(server.clone(), tool.clone())) {
                Some(pin) => {
                    pin.changed = (definition != pin.pinned.definition).then_some((definition, at))
                }
                None => self.pin(server, tool, definition, None, at),
            },
            Change::ToolPinned {
                server,
                tool,
                definition,
                accepted_by,
            } => self.pin(server, tool, definition, accepted_by, at),
            Change::PolicyAccepted { digest } => {
                self.accepted_policies.insert(digest);
            }
            Change::PolicyInForce { file, digest } => {
                self.policy_files.insert(file, digest);
            }
            Change::RunCancelled(run) => {
                self.cancelled.entry(run).or_insert_with(|| by.into());
            }
            Change::Halted(scope) => {
                let halt = Halt {
                    scope,
                    by: by.to_owned(),
                    reason: author.and_then(|author| author.reason),
                    since: at,
                };
                self.halts.retain(|known| known.scope != halt.scope);
                self.lifted.retain(|scope| *scope != halt.scope);
                self.halts.push(halt);
            }
            Change::HaltLifted(scope) => {
                self.halts.retain(|halt| halt.scope != scope);
                if !self.lifted.contains(&scope) {
                    self.lifted.push(scope);
                }
            }
            Change::KeyRetired(key) => {
                self.retired.push(key);
                self.trusted = self.trusted.without(&self.retired);
                self.approving = self.approving.without(&self.retired);
            }
            Change::Restored { generation } => self.generation = self.generation.max(generation),
        }
    }

    fn endpoint(&mut self, endpoint: Endpoint, at: Timestamp) -> &mut EndpointEntry {
        self.endpoints_changed_at = self.end().head;
        self.removed_endpoints.remove(&endpoint.to_string());
        self.endpoints
            .entry(endpoint.to_string())
            .or_insert(EndpointEntry {
                endpoint,
                added_at: at,
                revoked_at: None,
                is_only_declared: true,
            })
    }

    fn pin(
        &mut self,
        server: String,
        tool: String,
        definition: Value,
        accepted_by: Option<String>,
        at: Timestamp,
    ) {
        let pinned = PinnedTool {
            tool: tool.clone(),
            definition,
            pinned_at: at,
            accepted_by,
        };
        self.pins.insert(
            (server, tool),
            Pin {
                pinned,
                changed: None,
            },
        );
    }
}
