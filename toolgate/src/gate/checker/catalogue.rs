//! Turns what a caller says of a tool, and what the store knows of it, into a definition.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::RwLock;

use super::CheckError;
use crate::gate::policy::UNLABELLED;
use crate::journal::Store;
use crate::tool::{Definition, ToolSpec};

/// How long the store's word on a tool is used before it is asked again.
const FRESH: Duration = Duration::from_secs(1);
/// The definitions are forgotten past this many, in case a caller makes up tools without end.
const MAX_KEPT: usize = 4096;

/// A definition, and whether it comes from a spec in the store.
type Defined = (Arc<Definition>, bool);
/// A tool's name and declared side effects, if any word on them is given.
type Key = (String, Option<Vec<String>>);

pub(super) struct Catalogue {
    store: Store,
    defined: RwLock<HashMap<Key, (Defined, Instant)>>,
    /// The store's specs. Callers that need them anew at the same time share one read.
    stored: tokio::sync::Mutex<Option<(Vec<ToolSpec>, Instant)>>,
}

impl Catalogue {
    pub(super) fn new(store: Store) -> Self {
        Self { store, defined: RwLock::default(), stored: tokio::sync::Mutex::default() }
    }

    pub(super) async fn define(&self, name: &str, side_effects: Option<&[String]>) -> Result<Defined, CheckError> {
        let (key, asked_at) = ((name.to_owned(), side_effects.map(<[_]>::to_vec)), Instant::now());
        match self.kept(&key) {
            Some(defined) => Ok(defined),
            None => Box::pin(self.look_up(key, asked_at)).await,
        }
    }

    fn kept(&self, key: &Key) -> Option<Defined> {
        self.defined
            .read()
            .get(key)
            .filter(|(_, read_at)| read_at.elapsed() < FRESH)
            .map(|(defined, _)| defined.clone())
    }

    async fn look_up(&self, key: Key, asked_at: Instant) -> Result<Defined, CheckError> {
        let mut stored = self.stored.lock().await;
        if let Some(defined) = self.kept(&key) {
            return Ok(defined);
        }
        let (specs, read_at) = match stored.take().filter(|(_, read_at)| *read_at >= asked_at) {
            Some(recent) => stored.insert(recent),
            None => {
                let read_at = Instant::now();
                stored.insert((self.store.tools().await?, read_at))
            }
        };
        let (name, declared) = &key;
        // Another letter case must not shed the side effects that the store has for the name.
        let known =
            specs.iter().filter(|spec| spec.name.eq_ignore_ascii_case(name)).max_by_key(|spec| spec.name == *name);
        let mut spec =
            known.cloned().unwrap_or_else(|| ToolSpec::new(name, "", serde_json::json!({"type": "object"}), &[]));
        if known.is_none() && declared.is_none() {
            spec.side_effects.push(UNLABELLED.into());
        }
        for label in declared.iter().flatten() {
            if !spec.side_effects.contains(label) {
                spec.side_effects.push(label.clone());
            }
        }
        let defined = (Definition::new(spec)?, known.is_some());

        let mut all = self.defined.write();
        if all.len() == MAX_KEPT {
            all.clear();
        }
        all.insert(key, (defined.clone(), *read_at));
        Ok(defined)
    }
}
