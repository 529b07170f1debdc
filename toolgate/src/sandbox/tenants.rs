//! Keeps the folders of tenants out of what a program sees whichever tenant it runs for.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use super::place::Place;
use super::plan::is_in_every_sandbox;
use crate::gate::OwnPaths;

/// All that a runner has handed out so far. Tools are prepared in any order, so each side is checked against the other.
#[derive(Default)]
pub(super) struct TenantFolders(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// The folders that have a subfolder for each tenant.
    roots: BTreeSet<Place>,
    /// What programs are given beside their own folder. `None` until there is a program.
    shared: Option<BTreeSet<Place>>,
}

impl TenantFolders {
    pub(super) fn add_root(&self, root: Place, own: &OwnPaths) -> Result<(), String> {
        let mut known = self.0.lock();
        if let Some(shared) = &known.shared {
            check_apart(&root, shared, own)?;
        }
        known.roots.insert(root);
        Ok(())
    }

    /// Adds a program that is given these places.
    pub(super) fn add_program(&self, places: Vec<Place>, own: &OwnPaths) -> Result<(), String> {
        let places = BTreeSet::from_iter(places);
        let mut known = self.0.lock();
        for root in &known.roots {
            check_apart(root, &places, own)?;
        }
        known.shared.get_or_insert_default().extend(places);
        Ok(())
    }
}

fn check_apart(root: &Place, shared: &BTreeSet<Place>, own: &OwnPaths) -> Result<(), String> {
    let root = root.path();
    let mut shared = shared.iter().map(Place::path);
    let through = match shared.find(|path| root.starts_with(path) || path.starts_with(root)) {
        Some(path) => format!("a program is given {}", path.display()),
        None if is_in_every_sandbox(root, own) => "every program sees the system's folders".into(),
        None => return Ok(()),
    };
    Err(format!(
        "{} is `per_tenant`, and {through}, so one tenant could read another's files; move that folder elsewhere",
        root.display()
    ))
}
